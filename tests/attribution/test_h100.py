"""Programs that XLA really compiled for an H100. Only the times of their kernels are made up."""

from collections import Counter
from types import SimpleNamespace

import pytest
from support.thunks import planned_kernels
from support.xplanes import NvidiaTrace

from jaxprof.attribution.losses import Expectation
from jaxprof.attribution.trace_reader import read_trace
from jaxprof.backends.xla.profiling.in_model import layer_parts
from jaxprof.backends.xla.profiling.profiled_calls import ProfiledCalls

pytestmark = pytest.mark.xdist_group("h100")
MODELS = ["squeezenet", "resnet50", "gpt", "scanned"]
SCAN_LENGTH = 3


@pytest.fixture(scope="module")
def compiled(h100):
    folder, models = h100
    return {
        name: SimpleNamespace(
            graph=graph,
            program=program,
            kernels=planned_kernels(folder / f"{name}.dump", SCAN_LENGTH),
        )
        for name, (graph, program) in models.items()
        if graph
    }


def call_of(model, without=(), extra=lambda trace: None):
    """Each kernel takes 10 µs, and starts 1 µs after the one before."""
    trace = NvidiaTrace(model.program.name)
    for name in model.kernels:
        if name not in without:
            trace.kernel(name, 10, gap_us=1)
    extra(trace)
    return read_trace(trace.space).events["gpu:0"]


def result_of(model, *calls, complaints=()):
    traced = ProfiledCalls(model.graph, model.program, {})
    traced.add(0, calls or [call_of(model)], complaints)
    kernels = traced.kernels()
    breakdown = layer_parts(model.graph, kernels, {})
    parts = {layer.name: part for layer, part in breakdown.layers.items()}
    return parts | breakdown.brackets, kernels


def convolutions_of(model):
    return [name for name in model.kernels if name.startswith("cudnn-conv")]


@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_that_a_call_should_have_are_those_that_xla_planned(compiled, name):
    model = compiled[name]
    expected = {each.name: times for each, times in Expectation(model.program).regular.items()}
    assert expected == Counter(model.kernels)


@pytest.mark.parametrize("name", MODELS[:3])
def test_every_kernel_lands_on_a_layer_or_on_layout(compiled, name):
    model = compiled[name]
    parts, result = result_of(model)
    kernels = len(model.kernels)
    assert kernels > 60 and not result.warnings
    assert parts["(other)"].kernels == []
    assert sum(part.time_ms or 0 for part in parts.values()) == pytest.approx(
        0.011 * kernels - 0.001
    )
    assert [
        name for name, part in parts.items() if part.time_ms is None and not part.fused_into
    ] == []
    heavy = [
        layer.name for layer in model.graph.layers if layer.kind in ("conv", "dense", "matmul")
    ]
    assert len(heavy) > 20
    assert [name for name in heavy if parts[name].fused_into or not parts[name].time_ms] == []


def test_cudnn_swallows_each_relu_and_each_weight_transpose_names_its_layer(compiled):
    model = compiled["squeezenet"]
    parts, _ = result_of(model)
    convolutions = [layer.name for layer in model.graph.layers if layer.kind == "conv"]
    assert len(convolutions) == 26
    for name in convolutions:
        module, slash, own = name.rpartition("/")
        relu = f"{module}{slash}relu_{own}"
        (kernel,) = parts[name].kernels
        assert kernel.operation == "__cudnn$convBiasActivationForward"
        assert (kernel.also_holds, parts[relu].fused_into) == ([relu], name)
        assert parts[relu].time_ms is None
    assert Counter(kernel.serves for kernel in parts["(layout)"].kernels) == Counter(convolutions)


def test_a_scan_counts_each_iteration_and_merged_matmuls_share_their_time(compiled):
    parts, result = result_of(compiled["scanned"])
    assert not result.warnings
    assert {kernel.launches for kernel in parts["blocks/dense"].kernels} == {3}
    projections = [f"blocks/attn/{name}" for name in ("query", "key", "value")]
    (merged,) = [kernel for name in projections for kernel in parts[name].kernels if kernel.shares]
    assert merged.shares == pytest.approx(dict.fromkeys(projections, 1 / 3), abs=0.01)
    assert all(parts[name].is_estimate and not parts[name].fused_into for name in projections)


def test_fences_part_the_matmuls_that_xla_merged(compiled):
    parts, result = result_of(compiled["fenced"])
    assert not any(credit.shares for credit in result.credits.values())
    assert all(parts[f"blocks/attn/{name}"].time_ms for name in ("query", "key", "value"))


def test_the_kernels_of_a_while_loop_go_to_its_layers_and_its_gaps_to_its_own_row(compiled):
    parts, _ = result_of(compiled["sampler"])
    assert parts["proj"].time_ms and parts["while"].time_ms and not parts["(other)"].kernels
    assert [k.operation for k in parts["while"].kernels if not k.launches] == ["gaps"]
    assert {kernel.launches for kernel in parts["proj"].kernels} == {SCAN_LENGTH}


def test_streams_copies_and_unlabelled_kernels(compiled):
    model = compiled["squeezenet"]
    first = convolutions_of(model)[0]

    def extra(trace):
        trace.copy(4)
        trace.kernel("", 6, name="mystery")
        trace.kernel(first, 6, name="void nchwToNhwc<float>(float*)", stream=15, gap_us=-6)

    parts, _ = result_of(model, call_of(model, extra=extra))
    assert parts["(other)"].time_ms == pytest.approx(0.003)
    assert parts["(layout)"].time_ms == pytest.approx(0.264)
    (kernel,) = parts["conv1"].kernels
    assert (kernel.launches, kernel.time_ms) == (2, pytest.approx(0.013))
    assert "void nchwToNhwc<float>(float*)" in kernel.device_kernels


def test_calls_that_lost_events_are_left_out(compiled):
    model = compiled["squeezenet"]
    whole = call_of(model)
    parts, result = result_of(model, whole, whole[:40], [], complaints=["Activity buffer is full"])
    assert parts["conv10"].time_ms == pytest.approx(0.01) and len(result.bursts[0]) == 1
    (warning,) = result.warnings
    assert "2 of 3 traced calls" in warning.message and "buffer is full" in warning.message


def test_one_call_with_an_extra_kernel_does_not_make_the_others_lost(compiled):
    model = compiled["squeezenet"]
    first = convolutions_of(model)[0]
    longer = call_of(model, extra=lambda trace: trace.kernel(first, 5))
    _, result = result_of(model, longer, call_of(model), call_of(model))
    assert len(result.bursts[0]) == 3 and not result.warnings


def test_a_kernel_that_every_call_lost_is_unknown_and_not_zero(compiled):
    model = compiled["squeezenet"]
    last = convolutions_of(model)[-1]
    parts, result = result_of(model, call_of(model, without=[last]))
    assert parts["conv10"].time_ms is parts["(idle)"].time_ms is None
    assert parts["conv1"].time_ms == pytest.approx(0.01) and not result.is_complete
    assert "conv10, (idle) is unknown" in result.warnings[0].message


def test_a_loop_that_was_cut_short_is_noticed(compiled):
    model = compiled["scanned"]
    parts, _ = result_of(model)
    events = call_of(model)
    dense = {kernel.name for kernel in parts["blocks/dense"].kernels}
    events.remove(next(event for event in events if event.hlo_op in dense))
    assert not result_of(model, events)[1].is_complete
