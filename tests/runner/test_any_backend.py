"""What the runner and the reports do for a back end that they have never heard of."""

import threading
from dataclasses import replace
from pathlib import Path

import pytest
from support.commands import NET, NET_ARGS, write
from support.commands import jaxprof as command
from support.runs import timing

import jaxprof
from jaxprof.backends.protocol import CutShort
from jaxprof.errors import OutOfMemory, RequestError, RunError
from jaxprof.request import parse_request
from jaxprof.results.machine import cpu_name
from jaxprof.runner.plan import plan
from jaxprof.sources.model_spec import Variant

LAYERS = ["conv", "mean", "head"]


@pytest.fixture(autouse=True)
def net(in_scratch_folder, toy):
    write("net.py", NET)


def layers(*options):
    return command("layers", *NET_ARGS, *options)


def raising(error, **when):
    def before(spec, case):
        if all(getattr(case, name) == value for name, value in when.items()):
            raise error(case) if callable(error) else error

    return before


def test_a_request_is_expanded_once_into_specs():
    request = parse_request(
        "net.py:Net",
        device=["cpu", "ssh://pi", "CPU:0"],
        batch="1,2",
        size=(6, 10),
        quantize=[None, "int8"],
        ssh_config="config",
    )
    specs = plan(request)
    assert [(s.runtime, s.device, s.host, s.variant.batch, s.quantize) for s in specs] == [
        *(("xla", "cpu", None, batch, None) for batch in (1, 2)),
        *(("tflite", "ssh://pi", "pi", batch, q) for batch in (1, 2) for q in (None, "int8")),
    ]
    assert specs[0].variant == Variant(1, (6, 10))


def test_every_report_takes_its_runs():
    done = layers("--device=toy", "--batch=2")
    assert done.code == 0 and done.err.count("warning") == 0
    assert "Abacus" in done.out and "Sum of 3 layers" in done.out
    assert "XLA" not in done.out and "TFLite" not in done.out
    rows = command("show", "--format=csv").rows
    assert [(row["layer"], row["alone_ms"], float(row["share"])) for row in rows] == [
        (name, "2", pytest.approx(1 / 3, abs=1e-4)) for name in LAYERS
    ]
    for format in ("md", "json", "chrome"):
        assert "head" in command("show", "--format", format).out
    assert command("report").code == 0 and "Abacus" in Path("report.html").read_text()
    assert len(list(Path("traces").rglob("*.xplane.pb"))) == 1

    assert layers("--device=toy", "--batch=3").code == 0
    compared = command("compare", "previous", "latest", "--budget=8ms")
    assert compared.code == 1 and "+50" in compared.out


def test_tune_takes_it_through_its_own_bench_and_experiments():
    done = command("tune", *NET_ARGS, "--device=toy")
    assert done.code == 0 and "rods = 'oil'" in done.out, done.err
    assert "Glue the rods" in done.out and "rejected: its error is more than" in done.out
    original, tuned = jaxprof.load("previous"), jaxprof.load("latest")
    assert (original.cases[0].model_ms, tuned.cases[0].model_ms) == (8, 4)
    assert tuned.command[:2] == ["jaxprof", "tune"] and tuned.settings["tuned"] == "Oil the rods"


def test_it_stands_beside_the_others_under_the_same_names():
    done = layers("--device=toy", "--device=cpu", "--runs=1", "--no-in-model")
    assert done.code == 0 and "toy" in done.out
    assert [[row.layer for row in case.rows] for case in jaxprof.load().cases] == [LAYERS] * 2


def test_each_case_is_saved_as_it_finishes(toy):
    saved = []
    toy.before = lambda *_: saved.append(jaxprof.load() if Path("traces").exists() else None)
    assert layers("--batch=1,2", "--size=8,12").code == 0
    assert [run and (len(run.cases), run.partial) for run in saved] == [
        None,
        *((count, True) for count in (1, 2, 3)),
    ]
    assert not jaxprof.load().partial


def test_a_sweep_goes_on_past_a_case_that_is_too_large_unless_all_are(toy):
    toy.before = raising(OutOfMemory("Too few beads."), batch=2)
    done = layers("--batch=1,2,3")
    assert done.code == 0 and "Too few beads." in done.err
    assert [case.model_ms for case in jaxprof.load().cases] == [3, None, 9]
    assert layers("--batch=2").code == 3
    assert "No case fits" in layers("--batch=2", "--size=8,9").err


@pytest.mark.parametrize(
    ("reason", "code"), [(KeyboardInterrupt(), 130), (RunError("A rod broke."), 3)]
)
def test_a_case_that_is_cut_short_is_kept_and_ends_the_sweep(toy, reason, code):
    toy.before = raising(lambda case: CutShort(case, reason), batch=2)
    assert layers("--batch=1,2,3").code == code
    assert jaxprof.load().partial and [case.batch for case in jaxprof.load().cases] == [1, 2]


def test_a_device_that_fails_costs_only_its_own_cases(toy):
    def connect(spec):
        if spec.host == "gone":
            raise RequestError("Nobody is there.")

    toy.connect, toy.before = connect, raising(RunError("A rod broke."), location="broken")
    done = layers(*(f"--device=toy://{host}" for host in ("gone", "broken", "sound")))
    assert done.code == 3 and "Nobody is there." in done.err and "A rod broke." in done.err
    assert [case.location for case in jaxprof.load().cases] == ["sound"]


def test_other_machines_run_at_once_and_each_case_records_its_own(toy):
    both = threading.Barrier(2, timeout=30)
    toy.before = lambda spec, case: spec.host and both.wait()
    assert layers("--device=toy://a", "--device=toy", "--device=toy://b").code == 0
    run = jaxprof.load()
    assert {case.device: case.machine["cpu"] for case in run.cases} == {
        "toy://a": "Beads of a",
        "toy://b": "Beads of b",
        "toy": cpu_name(),
    }
    assert all(case.versions == run.versions and "jax" in case.versions for case in run.cases)


def test_its_results_get_the_warnings_that_all_get_with_their_data(toy):
    def measure(*arguments):
        case = type(toy).measure(toy, *arguments)
        unsteady = replace(case.rows[0], alone=timing(0.5, 0.5, 1, 1.5, 1.5))
        return replace(case, rows=[unsteady, *case.rows[1:]])

    toy.measure = measure
    assert "times uncertain" in layers("--power=5").err
    (case,) = jaxprof.load().cases
    assert [(w.code, w.layers, w.value) for w in case.warnings] == [("noisy", ("conv",), 0.5)]
    assert case.rows[0].noisy and case.energy_mj == 15
