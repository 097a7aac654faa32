"""The JSON that ONNX Runtime writes with `enable_profiling`, as a row for each node."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from jaxprof.errors import RequestError, first_few, plural
from jaxprof.importers.onnx_events import CPU_PROVIDER, ModelRun, NodeCall, is_profile, read_runs
from jaxprof.importers.reading import Reading, doubt, layer, number_rows, with_input
from jaxprof.importers.text import TextLine
from jaxprof.results.profile import OTHER_ROW, Case, Kernel, Notice, Row, format_shape, parse_shape
from jaxprof.results.timing import FEWEST_FOR_P99, Burst, Timing

# These providers queue a node's work on a GPU, and return without waiting for it.
_ON_GPU = {"cuda", "rocm", "tensorrt", "nvtensorrtrtx", "migraphx", "dml", "webgpu", "js"}
_ON_CPU = {CPU_PROVIDER, "xnnpack", "dnnl", "acl"}
# After one of these, shapes differ from run to run on inputs of one shape.
_SHAPED_BY_DATA = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
_TIME_FIRST = {"LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"}
# More would be the steps of a decoder, each with a shape of its own.
_MOST_CASES = 8
_ITEM_BYTES = {"float": 4, "float16": 2, "double": 8, "int64": 8, "int32": 4, "uint8": 1, "int8": 1}


@dataclass(frozen=True)
class _Spent:
    """What one node took in one run, over all of its calls."""

    call: NodeCall  # the first
    calls: int
    micros: float
    kernels: dict[str, float]  # microseconds by name
    launches: list[str]  # the name of each


def read(lines: Sequence[TextLine]) -> Reading | None:
    if not is_profile(lines):
        return None
    cases, is_partial = [], False
    for session in read_runs(lines):
        runs = [run for run in session.runs if run.calls]
        if not runs:
            raise _no_runs(session.is_cut_short)
        warnings = []
        if session.is_cut_short:
            message = f"The profile is cut short, after {plural(len(runs), 'whole run')}."
            advice = "The rest is left out. Copy the file again, or profile fewer runs."
            warnings.append(doubt("no-end", message, advice))
        if empty := len(session.runs) - len(runs):
            message = f"The profile has no nodes for {plural(empty, 'run')}, which are left out."
            advice = "A replayed CUDA graph has none. Profile with enable_cuda_graph off."
            warnings.append(doubt("rows-missing", message, advice))
        if stopped := len(runs) - len(runs := _whole(runs)):
            message = f"The profile has {plural(stopped, 'run')} that stopped before the last node."
            advice = "A run that fails or is terminated does so. Such runs are left out."
            warnings.append(doubt("rows-missing", message, advice))
        groups: dict[Hashable, list[ModelRun]] = {}
        for run in runs:
            groups.setdefault(_shapes_of(run), []).append(run)
        if len(groups) > _MOST_CASES:
            message = f"The runs have {len(groups)} sets of shapes, and these times mix them all."
            warnings.append(doubt("mixed-shapes", message, "Profile one shape at a time."))
            groups = {None: runs}
        has_kernels = any(call.kernels for run in runs for call in run.calls)
        notes = []
        if len(groups) > 1:
            notes.append("Runs with other shapes, or that took other branches, are other cases.")
        cases += [_case(own, has_kernels, notes, warnings) for own in groups.values()]
        is_partial |= session.is_cut_short
    return Reading(_with_sizes(cases), is_partial=is_partial)


def _whole(runs: list[ModelRun]) -> list[ModelRun]:
    """Whatever its shapes and branches, a run that ends well calls all of the outer graph."""
    inner = {(x.name, x.op, x.index) for run in runs for x in run.calls if x.outer}
    outer = [{(x.name, x.op, x.index) for x in run.calls} - inner for run in runs]
    most = max(outer, key=len)
    return [run for run, own in zip(runs, outer, strict=True) if not own < most]


def _with_sizes(cases: list[Case]) -> list[Case]:
    """Cases that differ in more than the batch, as in a sequence's length, are no batch sweep."""
    sizes = []
    for case in cases:
        axes = list(parse_shape(case.inputs[0])) if case.inputs else []
        if case.batch in axes:
            axes.remove(case.batch)
        sizes.append(case.size or (format_shape(axes) if axes else None))
    if len(set(sizes)) == 1:
        return cases
    return [replace(case, size=size) for case, size in zip(cases, sizes, strict=True)]


def _no_runs(is_cut_short: bool) -> RequestError:
    if is_cut_short:
        cause = "This profile of ONNX Runtime is cut short before the end of its first run."
        return RequestError(cause, "Copy the whole file, after end_profiling() has returned.")
    cause = "This is a profile of ONNX Runtime, but it has no times for the nodes."
    return RequestError(cause, "Run the session a few times before end_profiling().")


def _shapes_of(run: ModelRun) -> Hashable:
    """Equal for runs that called the same nodes on the same shapes."""
    shapes: dict[Hashable, Hashable] = {}
    for call in run.calls:
        shapes.setdefault(call.key, call.inputs)
        if call.op in _SHAPED_BY_DATA:
            break
    return frozenset(shapes.items())


def _case(
    runs: Sequence[ModelRun], has_kernels: bool, notes: list[str], warnings: list[Notice]
) -> Case:
    spent = [_spent_by_node(run, has_kernels) for run in runs]
    keys = list(dict.fromkeys(key for each in spent for key in each))
    rows = number_rows([_row([each.get(key) for each in spent]) for key in keys])
    nodes = {key: next(each[key].call for each in spent if key in each) for key in keys}
    names = {key: row.layer for key, row in zip(keys, rows, strict=True)}
    rows = [
        replace(row, within=names[node.outermost.key]) if node.outer else row
        for row, node in zip(rows, nodes.values(), strict=True)
    ]
    if any(run.stray_micros for run in runs):
        timing = _timing([run.stray_micros for run in runs])
        rows.append(replace(layer(OTHER_ROW, "kernels", timing), index=len(rows), calls=None))
    providers = {node.provider for node in nodes.values()}
    is_on_cpu = providers <= _ON_CPU
    case = Case(
        rows,
        device="gpu" if providers & _ON_GPU else "cpu" if is_on_cpu else None,
        runtime="onnx",
        tool="ONNX Runtime",
        whole_model=_timing([run.end - run.start for run in runs]),
        notes=[*notes, *_notes(runs, list(nodes.values()), has_kernels)],
        warnings=[*warnings, *_warnings(runs, providers, has_kernels)],
    )
    return _with_input(case, _input_shape(runs), list(nodes.values()))


def _with_input(case: Case, shape: tuple[int, ...] | None, nodes: Sequence[NodeCall]) -> Case:
    """The profile does not name an input's axes, so they are told by what reads it."""
    case = with_input(case, shape)
    readers = {node.op for node in nodes if node.inputs and node.inputs[0][1] == shape}
    if shape and readers & _TIME_FIRST:
        return replace(case, batch=shape[1])
    is_image = shape and len(shape) == 4 and (shape[1] <= 4 < shape[3] or "Conv" in readers)
    return case if is_image else replace(case, size=None)


def _spent_by_node(run: ModelRun, has_kernels: bool) -> dict[Hashable, _Spent]:
    by_node: dict[Hashable, list[NodeCall]] = {}
    for call in run.calls:
        by_node.setdefault(call.key, []).append(call)
    found = {}
    for key, calls in by_node.items():
        kernels: dict[str, float] = {}
        for name, micros in (kernel for call in calls for kernel in call.kernels):
            kernels[name] = kernels.get(name, 0) + micros
        is_by_kernels = has_kernels and (kernels or calls[0].provider in _ON_GPU)
        micros = sum(kernels.values() if is_by_kernels else (call.own_micros for call in calls))
        launches = [name for call in calls for name, _ in call.kernels]
        found[key] = _Spent(calls[0], len(calls), micros, kernels, launches)
    return found


def _without_cold(values: Sequence[float]) -> Sequence[float]:
    """The first run at a shape allocates its memory and chooses its algorithms."""
    return values[1:] or values


def _timing(micros: Sequence[float]) -> Timing:
    """`micros` has a time for each run."""
    timing = Timing.of([Burst(0, 0, [each / 1000 for each in _without_cold(micros)])])
    if (timing.samples or 0) < FEWEST_FOR_P99:
        timing = replace(timing, p90_ms=None, p99_ms=None)
    return replace(timing, first_call_ms=micros[0] / 1000)


def _row(in_each_run: Sequence[_Spent | None]) -> Row:
    """A run that did not call the node spent no time on it."""
    known = [each for each in in_each_run if each]
    node, counts = known[0].call, {each.calls if each else 0 for each in in_each_run}
    row = layer(node.label, node.op, _timing([x.micros if x else 0 for x in in_each_run]))
    kernels = []
    for name, launches in Counter(known[-1].launches).items():
        micros = _without_cold([x.kernels.get(name, 0) if x else 0 for x in in_each_run])
        kernels.append(Kernel(name, node.op, statistics.median(micros) / 1000, launches))
    row = replace(
        row, calls=counts.pop() if len(counts) == 1 else None, ran_by=node.provider, kernels=kernels
    )
    if len({(each.call.inputs, each.call.outputs) for each in known}) > 1:
        return row
    return replace(
        row,
        input_shapes=[list(shape) for _, shape in node.inputs],
        output_shapes=[list(shape) for _, shape in node.outputs],
        output_bytes=node.output_bytes,
    )


def _input_shape(runs: Sequence[ModelRun]) -> tuple[int, ...] | None:
    """The shape of the first node's one input that is no weight, if all runs agree on it."""
    first = runs[0].calls[0]
    if any(run.calls[0].inputs != first.inputs for run in runs):
        return None
    for dtype, shape in first.inputs:
        size = math.prod(shape) * _ITEM_BYTES.get(dtype, 0)
        if size and size == first.activation_bytes and len(shape) > 1:
            return shape
    return None


def _notes(runs: Sequence[ModelRun], nodes: Sequence[NodeCall], has_kernels: bool) -> Iterator[str]:
    providers = {node.provider for node in nodes}
    if len(runs) > 1:
        yield (
            f"Times are of {plural(len(runs) - 1, 'run')}, without the cold first run, which took "
            f"{(runs[0].end - runs[0].start) / 1000:.4g} ms. --columns first_call shows its times."
        )
    if len(providers) == 1 and None not in providers:
        yield f"Every node ran on the {nodes[0].provider} provider."
    if has_kernels:
        yield "A node that ran on the GPU has the time of its kernels, without their launches."
    elif providers & _ON_GPU:
        yield "A node that ran on the GPU has the host's time to launch it, not the GPU's time."
    if any(run.stray_micros for run in runs):
        yield f"{OTHER_ROW} holds the kernels and copies that the profile gives to no node."
    if outer := list(dict.fromkeys(node.outer.label for node in nodes if node.outer)):
        yield f"The time of {first_few(outer)} leaves out the nodes inside, which have rows."


def _warnings(
    runs: Sequence[ModelRun], providers: set[str | None], has_kernels: bool
) -> Iterator[Notice]:
    if len(runs) == 1:
        message = "These times are of one run only. A first run is cold, and often much slower."
        yield doubt("cold-run", message, "Run the session several times before end_profiling().")
    if providers & _ON_GPU and not has_kernels:
        yield doubt(
            "launch-times",
            "The profile has no GPU kernels, so these times do not show which node is slow on the "
            "GPU: a node has its launch, and a node that waits has the work queued before it.",
            "Use a build of ONNX Runtime that profiles kernels (--enable_cuda_profiling), or "
            "trtexec.",
        )
    if any(run.overlaps_another for run in runs):
        message = "Some runs overlapped, so their times include waiting for each other."
        yield doubt("overlapping-runs", message, "Profile calls from one thread.")
