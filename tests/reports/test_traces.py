"""What TensorBoard and Perfetto are given, as XProf's own converters read it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.commands import jaxprof, write
from support.runs import named_run, row, run_of, small_run, steady, traced_run
from xprof.convert import raw_to_tool_data

from jaxprof import load
from jaxprof.results.store import RunStore
from jaxprof.runner.saving import save


def convert(run, tool):
    folder = RunStore("traces").folder(run.id or save(RunStore("traces"), run).id)
    files = [str(file) for file in sorted(folder.glob("*.xplane.pb"))]
    data, _ = raw_to_tool_data.xspace_to_tool_data(files[:1], tool, {"use_saved_result": False})
    return json.loads(data)


def tracks(trace):
    """Each track's slices as (name, start, end), in microseconds."""
    events = [event for event in trace["traceEvents"] if event]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    found = {name: [] for name in names.values()}
    for event in (event for event in events if event["ph"] == "X"):
        found[names[event["tid"]]].append((event["name"], event["ts"], event["ts"] + event["dur"]))
    return found


def op_stats(run):
    """Each operation's side, type and total microseconds."""
    cells = [
        [cell["v"] for cell in row["c"]] for row in convert(run, "framework_op_stats")[0]["rows"]
    ]
    return {name: (side, kind, us) for _, side, kind, name, _, us, *_ in cells if name != "IDLE"}


@pytest.mark.parametrize("viewer", ["tensorboard", "perfetto"])
@pytest.mark.parametrize("device", ["cpu", "gpu:1"])
def test_kernels_lie_beneath_layers_beneath_modules_at_their_measured_times(viewer, device):
    run = traced_run(device=device)
    trace = (
        convert(run, "trace_viewer")
        if viewer == "tensorboard"
        else json.loads(run.render("chrome"))
    )
    found = tracks(trace)
    assert found.pop("In model: measured call") == [
        *[(name, 0, 1000) for name in ("(layout)", "copy.1")],
        *[(name, 1200, 2200) for name in ("stem", "conv.1")],
        *[(name, 2400, 7600) for name in ("fire2", "fire2/left")],
        ("conv.2", 2400, 5900),
        ("fusion.1", 7100, 7600),
    ]
    assert found.pop("In model: measured call, lane 2") == [
        (name, 3900, 6900) for name in ("fire2", "fire2/right", "conv.3")
    ]
    assert list(found) == ["In model: laid out from means", "Alone: laid out from medians"]
    assert ("fire2/relu", 7000, 8000) in found["Alone: laid out from medians"]


@pytest.mark.parametrize(("device", "side"), [("cpu", "Host"), ("gpu:0", "Device")])
def test_op_stats_give_the_tables_times(device, side):
    assert op_stats(traced_run(device=device)) == {
        "fire2/left": (side, "conv", 3000),
        "fire2/right": (side, "conv", 2000),
        "stem": (side, "conv", 1000),
        "(layout)": (side, "copies", 1000),
    }


def test_a_run_without_in_model_times_opens_from_its_medians():
    assert list(tracks(convert(small_run(), "trace_viewer"))) == ["Alone: laid out from medians"]
    assert op_stats(small_run())["fire2/expand"] == ("Host", "conv", 4000)


def test_op_stats_name_a_steps_rows_as_the_table_does():
    rows = [row(i, n, steady(1), direction="backward") for i, n in enumerate(["a", "(optimizer)"])]
    assert set(op_stats(run_of(rows))) == {"a (backward)", "(optimizer)"}


def test_any_name_stays_one_row():
    names = ["a:b", "層/畳み込み", "<script>", "dense#2", "line\nbreak", "\ud800"]
    assert len(op_stats(named_run(*names))) == len(names)
    assert "a:b" in named_run(*names).render("chrome")


def test_each_case_is_a_file_of_its_own():
    (case,) = traced_run().cases
    cases = [case, replace(case, batch=8), replace(case, location="../evil/host")]
    run = save(RunStore("traces"), replace(traced_run(), cases=cases))
    assert sorted(file.name for file in Path("traces/plugins/profile", run.id).iterdir()) == [
        "case0-cpu-batch-2-float32.xplane.pb",
        "case1-cpu-batch-8-float32.xplane.pb",
        "case2-evil-host-cpu-batch-2-float32.xplane.pb",
        "profile.json",
    ]


FIRE_NET = """
import flax.linen as nn
from jaxprof.models.squeezenet import Fire

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Conv(10, (1, 1), name="conv10")(Fire(16, 64, name="fire2")(x))
"""


def test_a_real_cpu_run_has_its_layers_in_both_tools():
    write("net.py", FIRE_NET)
    options = ["--input=1x55x55x96", "--device=cpu", "--runs=2"]
    assert jaxprof("layers", "net.py:Net", *options).code == 0
    run = load()
    timed = {row.layer: row.in_model_ms * 1000 for row in run.rows[:-2] if row.in_model_ms}
    assert {name: us for name, (*_, us) in op_stats(run).items()} == pytest.approx(timed, abs=0.01)
    found = tracks(convert(run, "trace_viewer"))
    measured = {name for track in found if "measured" in track for name, *_ in found[track]}
    kernels = {kernel.name for row in run.rows for kernel in row.kernels}
    assert {"fire2", "fire2/squeeze1x1", "conv10", *kernels} <= measured

    assert jaxprof("show", "--format", "chrome", "-o", "trace.json").code == 0
    assert list(tracks(json.loads(Path("trace.json").read_text()))) == list(found)
