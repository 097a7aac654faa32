"""A plugin: skips the tests that need a GPU, and with `--no-skips` fails any other skip."""

import pytest

NO_GPU = "needs a GPU"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Only a missing GPU may skip a test.")
    parser.addoption("--stand-in", action="store_true", help="Runs the GPU tests on the CPU.")
    parser.addoption(
        "--failures-at-once",
        action="store_true",
        help="For a run that may be killed before its end.",
    )


def pytest_configure(config):
    if config.option.failures_at_once and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_FailuresAtOnce(config))


class _FailuresAtOnce:
    def __init__(self, config):
        self._config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line(f"\n{report.nodeid} failed:\n{report.longreprtext}")
            terminal.flush()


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
