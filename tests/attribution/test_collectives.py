"""Collectives that XLA really compiled for four H100s. Only their times are made up."""

from pathlib import Path

import pytest
from jaxlib import _hlo
from support.commands import jaxprof
from support.xplanes import NvidiaTrace, Plane

from jaxprof import load
from jaxprof.analysis.shown_cases import with_device_means
from jaxprof.attribution.devices import DeviceLoad, find_straggler
from jaxprof.attribution.events import KernelEvent
from jaxprof.attribution.hlo import HloProgram, merged_names
from jaxprof.attribution.tally import join, tally
from jaxprof.protos import HloModule
from jaxprof.results.communication import Collective

LATE_US, SLOW_GPU = 300, 2


@pytest.fixture(scope="module")
def fsdp(h100):
    folder, models = h100
    return models["fsdp"][1], (folder / "fsdp").read_bytes()


def imported(program, module):
    """A transfer takes 100 µs on a stream of its own, of which the next kernel hides 10."""
    trace = NvidiaTrace(program.name)
    trace.embed(module)
    kernels = [each for each, _ in program.launched()]
    for gpu in range(4):
        trace.gpu, trace.now = Plane(trace.space, f"/device:GPU:{gpu}") if gpu else trace.gpu, 0
        for _ in range(6):
            for kernel in (each for each in kernels if not each.collective):
                trace.kernel(kernel.name, 10)
            for kernel in (each for each in kernels if each.collective):
                is_first = kernel is next(each for each in kernels if each.collective)
                late_us, wait_us = (LATE_US, 0) if gpu == SLOW_GPU else (0, LATE_US)
                trace.now += is_first * (late_us - 10)
                trace.kernel(kernel.name, 100 + is_first * wait_us, name="ncclDevKernel", stream=40)
            trace.now += 1000
    Path("job.xplane.pb").write_bytes(trace.space.SerializeToString())
    return jaxprof("import", "job.xplane.pb")


@pytest.mark.xdist_group("h100")
def test_combined_collectives_go_to_their_layers_and_the_slow_gpu_is_named(fsdp):
    result = imported(*fsdp)
    (case,) = with_device_means(load()).cases
    kernels = {"a": 64 * 128, "b": 128 * 256, "c": 256 * 64}
    gradients = {"a": kernels["a"] + 128, "b": kernels["b"] + 256, "c": kernels["c"] + 64}
    expected = kernels | {f"{name} (backward)": size for name, size in gradients.items()}
    assert {r.label: r.comm_bytes // 4 for r in case.rows if r.comm_bytes} == expected
    found = [k.collective for row in case.rows for k in row.kernels if k.collective]
    assert {each.kind for each in found} == {"all-gather", "all-reduce", "reduce-scatter"}
    assert [each.transfer_ms for each in found] == pytest.approx([0.1] * len(found), abs=1e-5)
    assert sum(row.comm_wait_ms for row in case.rows) == pytest.approx(0.3 * 3 / 4, abs=1e-4)
    hidden_ms = sum(row.comm_ms - row.comm_exposed_ms for row in case.rows)
    assert hidden_ms == pytest.approx(0.01 * 3 / 4, abs=1e-4)
    assert [each.name for each in case.mesh.members if each.lags] == ["gpu:2"]
    assert "gpu:2 lags" in result.out and result.out.count("Sum of all rows") == 1


def program_with(instruction):
    text = f"""HloModule m
    add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
    ENTRY e {{ x = f32[8] parameter(0)  y = f32[8] sine(x)  {instruction} }}"""
    module = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    return HloProgram(HloModule.FromString(module))


@pytest.mark.parametrize(
    ("groups", "members", "axes"),
    [
        ("{{0,1},{2,3},{4,5},{6,7}}", [0, 1], ["model"]),
        ("[4,2]<=[2,4]T(1,0)", [0, 4], ["data"]),
        ("[2,4]<=[8]", [0, 1, 2, 3], ["fsdp", "model"]),
        ("mesh['axis_0'=2,'axis_1'=2,'axis_2'=2] {'axis_1'}", [0, 2], ["fsdp"]),
        ("mesh['axis_0'=8] {'axis_0':(2)2}", [0, 2], ["fsdp"]),
        ("{}", [], ["data", "fsdp", "model"]),
    ],
)
def test_each_form_of_replica_groups_gives_its_mesh_axes(groups, members, axes):
    program = program_with(f"z = f32[8] all-reduce(x), replica_groups={groups}, to_apply=add")
    message = program.by_name["z"].message
    assert (message.group, message.sizes) == (members, [32])
    assert message.axes_in({"data": 2, "fsdp": 2, "model": 2}) == axes


def test_on_a_tpu_only_the_start_and_the_wait_for_the_end_are_exposed():
    program = program_with(
        "s = (f32[8], f32[16]) all-gather-start(x), dimensions={0}, replica_groups={{0,1}} "
        "d = f32[16] all-gather-done(s)"
    )
    spans = {"s": (0, 1), "y": (1, 7), "d": (7, 10)}
    events = [KernelEvent(n, a * 10**9, b * 10**9, 0, n, run_id=1) for n, (a, b) in spans.items()]
    call, gather = tally([join(events, program)]), program.by_name["s"]
    assert (call.times[gather], call.total, gather.message.sizes) == (4, 10, [64])
    assert call.exchanges[gather][:2] == (10, 1)


@pytest.mark.parametrize(
    ("kind", "factor"),
    [("all-reduce", 1.5), ("all-gather", 0.75), ("all-to-all", 0.75), ("collective-permute", 1)],
)
def test_bus_bandwidth_goes_by_the_transfer_and_not_the_wait(kind, factor):
    collective = Collective(kind, 10**6, 4, [], time_ms=5, wait_ms=3)
    assert collective.bus_bytes_per_s(launches=2) == factor * 1e9


@pytest.mark.parametrize(
    ("lasts", "wait_ms", "expected"),
    [([1] * 8, 2, 1), ([1] * 3, 2, None), ([0, 1] * 8, 2, None), ([1] * 8, 0.1, None)],
    ids=["always", "too-few-calls", "in-turn", "too-little"],
)
def test_a_device_lags_only_beyond_chance_and_by_enough(lasts, wait_ms, expected):
    calls = [[DeviceLoad(10, 8, wait_ms * (at != last)) for at in range(2)] for last in lasts]
    assert find_straggler(calls) == expected


def test_a_merged_name_is_taken_apart():
    assert merged_names("jit(f)/jvp(M)/(a/dot:(b/add:c/jit(g)/mul))") == [
        f"jit(f)/jvp(M)/{end}" for end in ("a/dot", "b/add", "c/jit(g)/mul")
    ]
    assert merged_names("jit(f)/(a:b)/add") == ["jit(f)/(a:b)/add"]
