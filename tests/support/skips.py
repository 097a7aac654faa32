"""A plugin: skips the tests that need a GPU, and with `--no-skips` fails any other skip."""

import pytest

NO_GPU = "needs a GPU"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Only a missing GPU may skip a test.")
    parser.addoption("--stand-in", action="store_true", help="Runs the GPU tests on the CPU.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import jax

        can_stand_in = not item.get_closest_marker("gpu").kwargs.get("hardware")
        if jax.default_backend() != "gpu" and not (can_stand_in and item.config.option.stand_in):
            pytest.skip(NO_GPU)


@pytest.fixture(autouse=True)
def stand_in(request, monkeypatch):
    if request.config.option.stand_in and request.node.get_closest_marker("gpu"):
        from support.stand_in import as_gpu

        as_gpu(monkeypatch.setattr)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def _judged(report, config):
    if config.getoption("no_skips") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason != NO_GPU:
            report.outcome, report.longrepr = "failed", f"It may not skip here: {reason}"
    return report
