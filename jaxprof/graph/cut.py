"""Cuts a traced model into layers. Every operation lands in exactly one layer."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from jaxprof.errors import RequestError
from jaxprof.graph import internals, naming, primitives
from jaxprof.graph.internals import Program
from jaxprof.graph.layers import Block, ControlFlow, Layer, LayerGraph, Piece, Step, pieces_of
from jaxprof.graph.marks import ModuleCall, ModulePath
from jaxprof.graph.ops import Body, Flattener, Frame, Frames, Op, Value, nested_ops
from jaxprof.graph.shardings import sharding_of, written_shardings


def cut(
    program: Program,
    weight_count: int,
    keeps_derivatives: bool = False,
    output_count: int | None = None,
    donations: Mapping[int, int] | None = None,
    given: Sequence[Any] = (),
) -> LayerGraph:
    """Makes the layer graph of a program whose first `weight_count` arguments are weights.

    Results after the first `output_count` are state, and count only if they changed.
    `donations` has the result that takes over each donated argument's memory, by position.
    `given` has the arguments' shapes, which may have shardings.
    """
    avals = [variable.aval for variable in program.variables[len(program.constants) :]]
    inputs = [*map(Value.weight, avals[:weight_count]), *map(Value, avals[weight_count:])]
    flattener = Flattener(keeps_derivatives, arguments=dict.fromkeys(inputs))
    body = flattener.flatten(program, inputs)
    arrays = {**dict(zip(inputs, given, strict=False)), **flattener.constants}
    requested = {value: sharding_of(array) for value, array in arrays.items()}
    requested |= {value: sharding for value, sharding in flattener.arguments.items() if sharding}
    requested |= _take_out_shardings(body, flattener.constraints)
    aliases = {inputs[at]: body.outputs[new] for at, new in (donations or {}).items()}
    for back in range(1, program.refs + 1):
        aliases[flattener.constant(program.constants[-back], None)] = body.outputs[-back]
    for value in body.outputs:  # What is handed back as it came keeps its memory.
        aliases.pop(value, None)
    if output_count is not None:
        old = {*inputs, *flattener.constants}
        body.outputs[output_count:] = [v for v in body.outputs[output_count:] if v not in old]
    (whole,) = pieces_of([body.ops], body.outputs)
    block = Cutter(body).block(body, calls=1)
    shardings = written_shardings(body.ops, requested)
    return LayerGraph(block, whole.donating(aliases), flattener.constants, shardings=shardings)


def _take_out_shardings(body: Body, constraints: Mapping[Op, Any]) -> dict[Value, Any]:
    """A constraint on a result of the whole program is one of its `out_shardings`, and no work."""
    made = {value for op in body.ops for value in op.outputs}
    read = {value for op in body.ops for value in op.inputs}
    results, found, last = set(body.outputs), dict[Value, Any](), dict[Value, Value]()
    for op in body.ops:
        if op in constraints and op.outputs[0] in results and op.outputs[0] not in read:
            (value,) = op.inputs
            if value in made and value not in found and value not in results:
                found[value], last[op.outputs[0]] = constraints[op], value
    body.ops = [op for op in body.ops if last.keys().isdisjoint(op.outputs)]
    body.outputs = [last.get(value, value) for value in body.outputs]
    return found


class Cutter:
    def __init__(self, model: Body, taken: Iterable[str] = ()) -> None:
        """`taken` has the names of the model's layers that are cut already."""
        self._namer = naming.Namer(taken)
        outermost = (
            next((f.call for f in op.frames if f.call), None) for op in nested_ops(model.ops)
        )
        roots = {call.label for call in outermost if call and not call.path}
        self._has_several_roots = len(roots) > 1

    def block(self, body: Body, calls: int, left_out: Container[Op] = ()) -> Block:
        kept = [op for op in body.ops if op not in left_out]
        # What only a backward pass reads is saved by a layer, and is not its output.
        later = [op for op in body.ops if op in left_out and not op.is_transposed]
        read = [value for op in later for value in op.inputs]
        groups = list(_groups(replace(body, ops=kept)))
        pieces = pieces_of(groups, [*body.outputs, *read])
        return Block(body.inputs, [self._step(p, calls, left_out) for p in pieces], body.outputs)

    def _step(self, piece: Piece, calls: int, left_out: Container[Op]) -> Step:
        last = piece.ops[-1]
        if last.primitive == "scan" and last.body and has_layers_inside(last):
            inner_calls = calls * last.equation.params["length"]
            return ControlFlow(piece, [self.block(last.body, inner_calls, left_out)])
        return self.layer(piece, calls)

    def layer(self, piece: Piece, calls: int) -> Layer:
        frames, is_layer = _enclosing_layer(piece.ops[-1])
        path = self._path(frames)
        kind = naming.kind_of(piece.ops, _call_that_sets_kind(frames, is_layer))
        operation = None if is_layer else naming.operation_name(piece.ops)
        if not path and not operation:  # The model is a single layer.
            operation = kind
        name, occurrence = self._namer.name(path, operation)
        if not all(internals.is_array_type(v.aval) for v in (*piece.inputs, *piece.outputs)):
            raise RequestError(
                f"Layer '{name}' shares a value that is not an array, such as a token, with "
                "another layer.",
                "Put the layers that share it in one named scope.",
            )
        return Layer(
            piece,
            path=path,
            operation=operation,
            occurrence=occurrence,
            name=name,
            kind=kind,
            calls=calls,
        )

    def _path(self, frames: Frames) -> ModulePath:
        """A module's path comes from its model's root; a scope extends the path around it."""
        root: ModulePath = ()
        path: ModulePath = ()
        inside_module = False
        for frame in frames:
            if frame.call is None:
                path += tuple(filter(None, frame.name.split("/")))
                continue
            if frame.call.is_named_by_scope:
                continue
            if not frame.call.path:
                # A second model, applied inside the first or beside it, goes by its label.
                named = inside_module or self._has_several_roots
                root = (*path, frame.call.label) if named else path
            path = root + frame.call.path
            inside_module = True
        return path


def _enclosing_layer(op: Op) -> tuple[Frames, bool]:
    """The frames down to the layer that holds `op`, and True. Else all its frames, and False."""
    for depth, frame in enumerate(op.frames, start=1):
        if frame.call and frame.call.is_leaf and not _is_split_by_scopes(frame):
            return op.frames[:depth], True
    innermost = op.frames[-1] if op.frames else None
    return op.frames, bool(innermost and not innermost.call and not innermost.has_inner_frames)


def _is_split_by_scopes(frame: Frame) -> bool:
    """Where a framework's scopes name the layers, each innermost scope is a row."""
    return bool(frame.call and frame.call.is_named_by_scope and frame.has_inner_frames)


def _call_that_sets_kind(frames: Frames, is_layer: bool) -> ModuleCall | None:
    """The rows inside a framework's own layer, such as Haiku's batch norm, all have its kind."""
    calls = (frame.call for frame in frames if frame.call)
    around = next((call for call in calls if call.is_leaf and call.is_framework_layer), None)
    return around or (frames[-1].call if is_layer else None)


def has_layers_inside(op: Op) -> bool:
    """Whether a loop or a cond is worth opening. Inside a layer it is part of that layer."""
    if op.callee or _enclosing_layer(op)[1] or op.equation.params.get("length") == 0:
        return False
    inside = nested_ops(inner for body in op.bodies for inner in body.ops)
    return any(inner.is_heavy or inner.frames != op.frames for inner in inside)


def _groups(body: Body) -> Iterator[list[Op]]:
    views = _weight_views_by_reader(body)
    moved = {view for group in views.values() for view in group}

    def with_views(ops: Iterable[Op]) -> list[Op]:
        return [each for op in ops for each in (*with_views(views.get(op, ())), op)]

    for (_, is_layer), members in groupby(
        (op for op in body.ops if op not in moved), key=_enclosing_layer
    ):
        ops = list(members)
        yield from map(with_views, [ops] if is_layer else _split_parents_work(ops))


def _weight_views_by_reader(body: Body) -> dict[Op, list[Op]]:
    """A parent's views of weights that have one reader, whose layer they join.

    In `x @ w.T` the transpose is how the matmul reads its weights. Timed as a layer it would copy
    them, which the model never does. The same goes for an annotation, such as `checkpoint_name`.
    """
    readers: dict[Value, set[Op]] = defaultdict(set)
    for op in body.ops:
        for value in op.inputs:
            readers[value].add(op)
    results = set(body.outputs)
    views: dict[Op, list[Op]] = defaultdict(list)
    for op in body.ops:
        is_view = all(value.weights and value not in results for value in op.outputs)
        its_readers = {reader for value in op.outputs for reader in readers[value]}
        if len(its_readers) == 1 and not _enclosing_layer(op)[1]:
            (reader,) = its_readers
            if op.primitive in primitives.ANNOTATIONS and op.remats == reader.remats:
                is_view = results.isdisjoint(op.outputs)
            if is_view and reader.primitive != "scan":
                views[reader].append(op)
    return views


def _split_parents_work(ops: Iterable[Op]) -> Iterator[list[Op]]:
    """One group for each heavy operation, and one for each run of light operations."""
    light: list[Op] = []
    for unit in _units(ops):
        if not any(op.is_heavy for op in unit):
            light += unit
            continue
        if light:
            yield light
        yield unit
        light = []
    if light:
        yield light


def _units(ops: Iterable[Op]) -> Iterator[list[Op]]:
    """Keeps one call into JAX together, such as an average pool's sum and its division."""
    for place, members in groupby(ops, key=lambda op: op.site.place):
        call = list(members)
        heavy = [op for op in call if op.is_heavy]
        is_pool = all(op.site.functions[:1] == ("avg_pool",) for op in call)
        is_one_operation = len(heavy) == 1 and heavy[0].primitive != "scan"
        if place and (is_one_operation or (is_pool and len(heavy) == 2)):
            yield call
        else:
            yield from ([op] for op in call)
