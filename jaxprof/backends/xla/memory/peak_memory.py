"""A compiled model's memory: which layer owns each buffer at the peak, and what it holds."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jaxprof.attribution.buffers import Buffer, Schedule, buffers_at_peak
from jaxprof.attribution.credit import credit_each
from jaxprof.attribution.hlo import HloProgram
from jaxprof.backends.xla.compiling.compiler import CompileJob, Executable, compile_one
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.profiling.layer_labels import LayerLabels
from jaxprof.errors import first_line
from jaxprof.graph import internals
from jaxprof.graph.layers import Layer
from jaxprof.graph.ops import Value
from jaxprof.graph.scoped import ScopedModel
from jaxprof.protos import BufferAssignment, HloModule, HloProto
from jaxprof.results.profile import BACKWARD, FORWARD, OPTIMIZER_ROW, Case, Row
from jaxprof.results.resources import Held
from jaxprof.sources.pytrees import TreePath
from jaxprof.sources.tracing.caches import cache_values
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.sources.weights.weight_args import is_optimizer_state
from jaxprof.sources.weights.weight_tree import PARAMETERS

BUFFERS_UNREAD = "XLA's buffers could not be read"
_OPTIMIZER_NAMES = {"optimizer", "opt_state"}
# The user's own XLA_FLAGS must not filter, compress or cut short the dump.
_DUMP_OPTIONS = {
    "xla_dump_hlo_as_proto": True,
    "xla_dump_hlo_module_re": ".*",
    "xla_dump_compress_protos": False,
    "xla_dump_max_hlo_modules": -1,
}


def with_peak_memory(case: Case, traced: TracedModel, model: Executable) -> Case:
    """`model` is the compiled `ScopedModel`. Where XLA keeps no record, the rows stay unknown."""
    case = replace(case, memory=case.memory or model.memory)
    try:
        found = bytes_at_peak(traced, *buffer_assignment_of(model.lowered, model.compiled))
    except (RuntimeError, ValueError, LookupError) as error:
        note = f"{BUFFERS_UNREAD}: {first_line(error)}"
        return replace(case, notes=[*case.notes, note])

    def with_held_bytes(row: Row) -> Row:
        held = {kind.value: size for kind in Held if (size := found[row.label][kind])}
        return replace(row, at_peak=held, at_peak_bytes=sum(held.values()))

    return replace(case, rows=list(map(with_held_bytes, case.rows)))


def buffer_assignment_of(
    lowered: Any, compiled: Any, options: Mapping[str, Any] | None = None
) -> tuple[Any, Any]:
    """The optimised HLO and its buffer assignment. A GPU's compiler may only dump the latter."""
    stated = getattr(compiled.memory_analysis(), "serialized_buffer_assignment_proto", b"")
    if stated:
        module = compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()
        return HloModule.FromString(module), BufferAssignment.FromString(stated)
    with tempfile.TemporaryDirectory(prefix="jaxprof-") as folder:
        with internals.bypassing_compilation_cache():  # A program from the cache dumps nothing.
            lowered.compile({**(options or {}), **_DUMP_OPTIONS, "xla_dump_to": folder})
        if not (dumps := list(Path(folder).glob("*after_optimizations.hlo.pb"))):
            raise LookupError("the compiler neither states nor dumps them")
        # An autotuner dumps small programs of its own.
        proto = HloProto.FromString(max(map(Path.read_bytes, dumps), key=len))
    return proto.hlo_module, proto.buffer_assignment


def bytes_at_peak(
    traced: TracedModel,
    module: Any,
    assignment: Any,
    renumber: Callable[[list[Buffer]], list[Buffer]] = list,
) -> dict[str, Counter[Held]]:
    """The bytes of each kind at the memory peak, by the rows' labels.

    `renumber` is for a program whose arguments and results are not in the order of the graph's.
    """
    schedule, found = Schedule(module), defaultdict[str, Counter[Held]](Counter)
    if not (buffers := buffers_at_peak(schedule, assignment)):
        raise LookupError("the buffers are not those of this program")
    owners = _BufferOwners(traced, schedule, HloProgram(module))
    for buffer in renumber(buffers):
        label, kind = owners.of(buffer)
        found[label][kind] += buffer.size
    return found


class _BufferOwners:
    def __init__(self, traced: TracedModel, schedule: Schedule, program: HloProgram) -> None:
        self._traced, self._graph = traced, traced.graph
        self._labels = {layer.label for layer in self._graph.layers}
        given = self._graph.block.inputs
        self._cotangents = set(given[len(given) - traced.cotangents :])
        self._caches = cache_values(traced)
        self._arguments = dict(self._argument_owners())
        kernels = [kernel for kernel, _ in program.launched()]
        order = {each.name: place for place, each in enumerate(schedule.instructions)}
        kernels.sort(key=lambda kernel: order[kernel.name])
        self._writers: dict[int, Layer] = {}
        self._copies: set[int] = set()
        places: dict[Layer, list[int]] = defaultdict(list)
        for kernel, credit in credit_each(kernels, LayerLabels(self._graph, program)).items():
            place = order[kernel.name]
            # What a fused kernel writes is the output of its last layer.
            if layers := credit.order or sorted(credit.serves, key=lambda layer: layer.label):
                self._writers[place] = layers[-1]
            elif credit.layer is not None:  # A collective has a layer, but no members.
                self._writers[place] = credit.layer
            if credit.layer is None:
                self._copies.add(place)
            for layer in credit.products:
                places[layer].append(place)
        self._after_model = schedule.downstream(self._start_of_gradient(schedule, places))

    def _start_of_gradient(self, schedule: Schedule, products: dict[Layer, list[int]]) -> list[int]:
        """The cotangents of --backward, or else the last product of the forward pass."""
        inputs = self._graph.whole.inputs
        if self._cotangents:
            return [at for number, at in schedule.arguments() if inputs[number] in self._cotangents]
        forward = [x for x in self._graph.layers if x.direction == FORWARD and x in products]
        return products[forward[-1]] if forward else list(self._writers)

    def of(self, buffer: Buffer) -> tuple[str, Held]:
        if buffer.argument is not None:
            return self._arguments[self._graph.whole.inputs[buffer.argument]]
        layer = self._writer(buffer.writer)
        if buffer.is_held and _is_backward(layer):
            return layer.label, Held.GRADIENTS
        if buffer.is_held:
            return layer.label, Held.CACHES if self._is_new_cache(buffer) else Held.OUTPUTS
        # The backward pass also makes what needs no gradient, such as a ReLU's mask.
        if layer.direction == BACKWARD and buffer.writer in self._after_model:
            is_gradient = _is_backward(layer) and buffer.writer not in self._copies
            return layer.label, Held.GRADIENTS if is_gradient else Held.TEMPORARIES
        if _is_backward(self._writer(buffer.last_use)):
            return layer.name if layer.name in self._labels else layer.label, Held.SAVED
        return layer.label, Held.TEMPORARIES

    def _is_new_cache(self, buffer: Buffer) -> bool:
        results = self._graph.whole.outputs
        if buffer.result == () and len(results) == 1:  # An only result is in no tuple.
            return results[0] in self._caches
        return any(results[at] in self._caches for at in buffer.result or ())

    def _writer(self, place: int) -> Layer:
        """The layer of the instruction at this place, or else of the nearest that has a layer."""
        if place not in self._writers:
            place = min(self._writers, key=lambda other: abs(other - place), default=place)
        return self._writers.get(place, self._graph.layers[0])

    def _argument_owners(self) -> Iterator[tuple[Value, tuple[str, Held]]]:
        """An optimiser's moments go with the layer of the parameter that they are named after."""
        graph, first = self._graph, self._graph.layers[0]
        readers: dict[Value, Layer] = {}
        for flow in graph.control_flow:
            inside = [layer for block in flow.blocks for layer in block.layers]
            readers |= {x: inside[0] for x in flow.piece.inputs if inside and x not in readers}
        for layer in reversed(graph.layers):
            readers |= {x: layer for value in layer.piece.inputs for x in (value, *value.weights)}
        weights = dict(zip(graph.block.inputs, self._traced.model.weights.items, strict=False))
        by_ending: dict[tuple[Any, ...], Value] = {}
        for value, weight in weights.items():
            if weight.collection == PARAMETERS:
                for start in range(len(weight.path)):
                    by_ending.setdefault((value.shape, *weight.path[start:]), value)

        states = dict(_optimizer_state(self._traced))
        for value in graph.whole.inputs:
            owner, kind = value, Held.INPUTS
            if (path := states.get(value)) is not None:
                endings = ((value.shape, *path[start:]) for start in range(len(path)))
                owner = next((by_ending[x] for x in endings if x in by_ending), value)
                kind = Held.OPTIMIZER
            elif value in self._caches:
                kind = Held.CACHES
            elif value.weights:
                kind = Held.WEIGHTS
            elif value in self._cotangents:
                kind = Held.GRADIENTS
            yield value, (readers.get(owner, first).label, kind)


def _is_backward(layer: Layer) -> bool:
    return layer.direction == BACKWARD and layer.name != OPTIMIZER_ROW


def _optimizer_state(traced: TracedModel) -> Iterator[tuple[Value, TreePath]]:
    """The optimiser's state is among a function's weights, or its inputs if it takes a module."""
    values, weights = traced.graph.block.inputs, traced.model.weights.items
    for value, weight in zip(values, weights, strict=False):
        if not _OPTIMIZER_NAMES.isdisjoint((weight.collection, *weight.path)):
            yield value, weight.path
    shapes = traced.inputs.shapes
    arguments = traced.inputs.arguments(shapes)[0]
    own = set(map(id, jax.tree.leaves([x for x in arguments if is_optimizer_state("", x)])))
    given = zip(values[len(weights) :], shapes, traced.inputs.skeleton.paths, strict=False)
    yield from ((value, path) for value, shape, path in given if id(shape) in own)


# What compiling raises for a program that this device cannot have.
COMPILE_ERRORS = (RuntimeError, ValueError, OverflowError, MemoryError, NotImplementedError)


def compile_without_running(traced: TracedModel, device: Device) -> Executable:
    """Compiles without a GPU's autotuner, which would allocate each kernel's arrays to time it."""
    graph = traced.graph
    options = {"xla_gpu_autotune_level": 0} if device.platform == "gpu" else {}
    job = CompileJob(graph.whole, ScopedModel(graph), {**graph.compiler_options, **options})
    return compile_one(job, device)


def with_compiled_memory(case: Case, traced: TracedModel, device: Device) -> Case:
    """Adds the memory that compiling shows, for a summary or a model that is too large to run."""
    with suppress(*COMPILE_ERRORS):
        return with_peak_memory(case, traced, compile_without_running(traced, device))
    return case
