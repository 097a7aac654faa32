"""Traces and a run from real GPUs."""

import gzip
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from jax.profiler import ProfileData
from support.commands import jaxprof
from support.samples import ROOT

from jaxprof import load
from jaxprof.attribution.command_buffers import Legend, is_command_buffer, needs_legend
from jaxprof.attribution.slowdown import queued_gaps_ms
from jaxprof.attribution.tally import join, tally
from jaxprof.attribution.trace_reader import read_trace
from jaxprof.protos import XSpace

DATA = ROOT / "tests" / "data"


def marked_calls(name):
    content = gzip.decompress((DATA / f"{name}.xplane.pb.gz").read_bytes())
    trace = read_trace(XSpace.FromString(content))
    return [
        [event for event in trace.events["gpu:0"] if start <= event.launched <= end]
        for start, end in trace.marks.values()
    ]


def test_each_kernel_of_jaxs_trace_goes_to_its_layer():
    trace = DATA / "h100.xplane.pb.gz"
    assert jaxprof("import", str(trace)).code == 0
    (case,) = load().cases
    rows = {row.layer: row for row in case.rows}
    assert (case.device_name, case.tracing.calls) == ("NVIDIA H100 80GB HBM3", 5)
    assert [kernel.serves for kernel in rows["(layout)"].kernels] == ["conv1", "conv2"]
    assert rows["(other)"].kernels == [] and rows["fc"].kernels[0].name.startswith("gemm_fusion")

    space = ProfileData.from_serialized_xspace(gzip.decompress(trace.read_bytes()))
    lines = space.find_plane_with_name("/device:GPU:0").lines
    events = [event for line in lines if line.name.startswith("Stream") for event in line.events]
    first = [event.duration_ns for event in events if "convolve_common" in event.name]
    assert rows["conv1"].in_model_ms == pytest.approx(sum(first) / 5e6, rel=0.02)
    busy_ms = case.in_model_ms - rows["(idle)"].in_model_ms
    assert busy_ms == pytest.approx(sum(event.duration_ns for event in events) / 5e6, rel=0.02)


def test_the_gaps_that_tracing_widens_do_not_hide_the_layers():
    Path("run.json").write_bytes(gzip.decompress((DATA / "h100_tinyyolo.json.gz").read_bytes()))
    shown = jaxprof("show", "run.json").out
    (idle,) = [line for line in shown.splitlines() if "51.4%" in line]
    assert "(idle)" in idle and "█" not in idle
    assert "202 µs in kernels, 34% of the untraced model" in shown
    assert "(idle) is an upper bound" in " ".join(shown.split())


def test_a_real_command_buffer_runs_its_kernels_in_one_order_and_without_gaps():
    first, *calls = marked_calls("h200_command_buffer")
    assert len(first) == 204 and len(calls) == 11 and all(map(is_command_buffer, first))
    assert all(a.end <= b.start for a, b in pairwise(first))  # Nearly all overlap in the file.
    # Had the trace seen the graph recorded, they would have their names, and later traces not.
    assert needs_legend([replace(event, hlo_op="fusion.1") for event in first])
    legend = Legend([replace(event, hlo_op=f"op.{n}") for n, event in enumerate(first)])
    for call in calls:
        named = legend.named(call)
        assert [event.hlo_op for event in named] == [f"op.{n}" for n in range(204)]
        counted = tally([join(named, None)])
        assert counted.total == pytest.approx(0.585, rel=0.03) and counted.idle < 0.01
    assert legend.named(calls[0][1:]) == legend.named(calls[0][::-1]) == []


def test_the_wait_for_a_traced_graphs_launch_is_no_gap_of_the_devices():
    for call in marked_calls("h200_vit"):
        assert tally([join(call, None)]).idle > 0.2 and queued_gaps_ms(call) < 0.01


def test_a_trace_that_saw_its_graph_recorded_names_the_kernels_of_every_call():
    assert jaxprof("import", str(DATA / "h100_recorded_graph.xplane.pb.gz")).code == 0
    case = next(case for case in load().cases if case.program == "_layers")
    times = {row.layer: row.in_model_ms for row in case.rows if row.in_model_ms}
    assert case.tracing.calls == 4
    assert times == pytest.approx({f"layer{n}": 0.0022 for n in range(6)}, rel=0.15)
