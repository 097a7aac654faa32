"""Cuts a function that takes a gradient itself, such as a training step.

JAX gives a backward operation the scopes and the call site of the forward operation it came from.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from jaxprof.graph import internals, primitives
from jaxprof.graph.cost import RECOMPUTED_SCOPE
from jaxprof.graph.cut import Cutter
from jaxprof.graph.internals import Equation
from jaxprof.graph.layers import Block, Layer, LayerGraph, pieces_of
from jaxprof.graph.ops import Body, Op, Value, nested_ops, primitive_ops
from jaxprof.graph.passes import cut_passes
from jaxprof.results.profile import LOSS_ROW, OPTIMIZER_ROW

# JAX's own scopes, around what a remat computes again.
_REMAT_SCOPES = ("checkpoint", RECOMPUTED_SCOPE)


def takes_gradient(graph: LayerGraph) -> bool:
    return any(op.is_transposed for op in nested_ops(graph.whole.ops))


def hidden_gradient(graph: LayerGraph) -> str | None:
    """The primitive that holds a gradient, if that primitive stays a single row."""
    inside = nested_ops(op for layer in graph.layers for op in layer.piece.ops)
    ops = (op for op in inside if not op.body and not op.transformations)
    return next((op.primitive for op in ops if holds_gradient(op.equation)), None)


def holds_gradient(equation: Equation) -> bool:
    inner = (each for program in internals.inner_programs(equation) for each in program.equations)
    return "transpose" in internals.transformations(equation) or any(map(holds_gradient, inner))


def trains(graph: LayerGraph, parameters: Collection[Value]) -> bool:
    """Whether the graph returns some parameters' gradients, or parameters updated with them."""
    is_backward = _made_by("transpose")
    from_gradient = _reached(
        graph.whole.ops, lambda op: is_backward(op) or holds_gradient(op.equation)
    )
    shapes = {value.shape for value in graph.block.outputs if value in from_gradient}
    # A vector's shape is too easily that of something else.
    distinctive = [value for value in parameters if len(value.shape) > 1] or parameters
    return any(value.shape in shapes for value in distinctive)


def cut_train_step(graph: LayerGraph, parameters: Collection[Value]) -> LayerGraph:
    body = Body(graph.block.inputs, graph.whole.ops, graph.block.outputs)
    return replace(graph, block=cut_gradient(body, Cutter(body), trains(graph, parameters)))


def cut_gradient(body: Body, cutter: Cutter, is_training: bool) -> Block:
    """Only training has a loss and an optimizer."""
    transposed = [op for op in nested_ops(body.ops) if op.is_transposed]
    steps = list(_steps_in(body)) if is_training else []
    loss = [op for step in steps for op in _loss_of(step)]
    update = [op for step in steps for op in _update_of(step)]
    hoisted = [op for step in steps for op in _hoisted(step)]
    known = cutter.block(body, 1, left_out={*transposed, *loss, *update, *hoisted}).layers
    if loss:
        known.append(_row_for(loss, LOSS_ROW, "loss"))

    layers = {op: layer for layer in known for op in nested_ops(layer.piece.ops)}
    layers |= dict.fromkeys(update, _row_for(update, OPTIMIZER_ROW, "update"))
    find_origin = _BackwardMatcher(known).match
    layers |= {op: layer for op in hoisted if (layer := find_origin(op))}
    layers |= _BackwardMatcher(known, cutter).layers_of(body.ops)
    return cut_passes(body, layers, {*transposed, *update})


def cut_forward(body: Body, cutter: Cutter) -> Block:
    """Cuts a body whose backward pass, if there is one, is in another body."""
    is_mapped = any(op.region and "jvp" in op.transformations for op in body.ops)
    hoisted = _hoisted(body) if is_mapped else []
    if not hoisted:
        return cutter.block(body, calls=1)
    known = cutter.block(body, 1, left_out=set(hoisted)).layers
    layers = {op: layer for layer in known for op in nested_ops(layer.piece.ops)}
    find_origin = _BackwardMatcher(known).match
    layers |= {op: layer for op in hoisted if (layer := find_origin(op))}
    return cut_passes(body, layers, set())


def cut_backward(body: Body, forward: Sequence[Layer], otherwise: Layer) -> Block:
    """Cuts a cond's branch, or a shard_map's body, that is the backward pass of `forward`."""
    layers = _BackwardMatcher(forward).layers_of(body.ops) or dict.fromkeys(body.ops, otherwise)
    # A shard_map itself adds up the gradients of what several devices were given.
    layers |= {
        op: otherwise
        for op in body.ops
        if op.region and (op.site.place, op.frames) == (op.region.site.place, op.region.frames)
    }
    if not layers:
        return Block(body.inputs, [], body.outputs)
    return cut_passes(body, layers, set(nested_ops(body.ops)))


def _steps_in(body: Body) -> Iterator[Body]:
    """The step, and each of its loops that takes a gradient, as over micro-batches."""
    yield body
    for op in body.ops:
        is_loop = op.primitive == "scan" and op.transformations.isdisjoint({"jvp", "transpose"})
        if is_loop and op.body and _made_by("transpose")(op):
            yield from _steps_in(op.body)


def _hoisted(body: Body) -> list[Op]:
    """The constants and views of weights, such as a reshaped bias, that JAX lifts out of a scan.

    These are no layers, and as rows they would take the names of the layers that they came from.
    """
    in_scans = {
        frame.name
        for scan in body.ops
        if scan.primitive == "scan"
        for op in nested_ops([scan])
        for frame in op.frames[len(scan.frames) :]
        if frame.call or op.region
    }
    given = set(body.inputs)
    varying = _reached(body.ops, lambda op: not given.isdisjoint(op.inputs))
    hoisted: set[Op] = set()
    read_by_scans: set[Value] = set()
    read_by_others = set(body.outputs)
    for op in (op for op in reversed(body.ops) if not op.is_transposed):
        is_view = all(value.weights and value in read_by_scans for value in op.outputs)
        is_constant = varying.isdisjoint(op.outputs) and op.primitive != "scan"
        is_lifted = is_constant and any(frame.name in in_scans for frame in op.frames)
        if (is_view or is_lifted) and op.frames and read_by_others.isdisjoint(op.outputs):
            hoisted.add(op)
        if op.primitive == "scan" or op in hoisted:
            read_by_scans.update(op.inputs)
        else:
            read_by_others.update(op.inputs)
    return [op for op in reversed(body.ops) if op in hoisted]


def _row_for(ops: list[Op], name: str, kind: str) -> Layer:
    (piece,) = pieces_of([ops], ())
    return Layer(piece, path=(), operation=name, occurrence=1, name=name, kind=kind, calls=1)


def _made_by(transformation: str) -> Callable[[Op], bool]:
    return lambda op: any(transformation in each.transformations for each in nested_ops([op]))


def _reached(ops: Sequence[Op], is_source: Callable[[Op], bool]) -> set[Value]:
    """The values that depend on an operation for which `is_source` is true."""
    reached: set[Value] = set()
    for op in ops:
        if not reached.isdisjoint(op.inputs) or is_source(op):
            reached.update(op.outputs)
    return reached


def _loss_of(body: Body) -> Iterator[Op]:
    """What each differentiated function does after its model.

    A part of the loss that comes before the model, or lies outside the model's shard_map, is not
    found, and keeps rows named after its operations.
    """
    inside = (op for op in body.ops if not op.transformations.isdisjoint({"jvp", "transpose"}))
    for is_backward, ops in groupby(inside, key=lambda op: op.is_transposed):
        if not is_backward:
            yield from _after_the_model(list(ops))


def _after_the_model(forward: Sequence[Op]) -> list[Op]:
    has_modules = any(frame.call for op in nested_ops(forward) for frame in op.frames)

    def is_models(op: Op) -> bool:
        if has_modules:
            return any(frame.call for frame in op.frames)
        is_bias = op.primitive == "add" and any(value.weights for value in op.inputs)
        return bool(op.frames) or is_bias or op.primitive in primitives.CONTRACTIONS

    ends = [i for i, op in enumerate(forward) if any(map(is_models, nested_ops([op])))]
    return [op for op in forward[ends[-1] + 1 :] if not op.frames] if ends else []


def _update_of(body: Body) -> list[Op]:
    """What follows the gradient, but for metrics, which need only the model's output."""
    from_gradient, from_model = (_reached(body.ops, _made_by(x)) for x in ("transpose", "jvp"))
    update, has_begun = [], False
    for op in body.ops:
        if any("jvp" in each.transformations or each.is_transposed for each in nested_ops([op])):
            has_begun |= not from_gradient.isdisjoint(op.outputs)
            continue
        is_needed = not from_gradient.isdisjoint(op.inputs) or from_model.isdisjoint(op.inputs)
        if has_begun and is_needed and not any(frame.call for frame in op.frames):
            update.append(op)
    return update


class _BackwardMatcher:
    """Finds the layer of each backward operation."""

    def __init__(self, layers: Sequence[Layer], cutter: Cutter | None = None) -> None:
        """With a `cutter`, a backward pass that has no forward pass gets a layer of its own."""
        self._cutter = cutter
        self._order = {layer: index for index, layer in enumerate(layers)}
        self._by_site: dict[Hashable, dict[Layer, set[str]]] = defaultdict(dict)
        self._touched: dict[Layer, set[Value]] = defaultdict(set)
        for layer in layers:
            for op in nested_ops(layer.piece.ops):
                self._touched[layer].update(op.inputs)
                for site in _sites(op, is_scope=layer.operation is None):
                    self._by_site[site][layer] = set(_scopes(op))
        self._functions = {op.site.place[0] for op in _all_ops(layers) if op.site.place}
        self._own_rows: dict[Hashable, Layer] = {}
        self._reached = len(layers)

    def layers_of(self, ops: Sequence[Op]) -> dict[Op, Layer]:
        found = {}
        for op in ops:
            layer = None
            if op.is_transposed:
                layer = self.match(op) or self._without_forward(op) or self._own_row(op)
            # The line that calls a scan also makes the transposes around it, which are a layer.
            if layer and (op.primitive != "scan" or _has_scan(layer)):
                found[op] = layer
            elif op.body:
                found |= self.layers_of(op.body.ops)
        return found

    def match(self, op: Op) -> Layer | None:
        scopes = set(_scopes(op))
        for site in _sites(op, is_scope=True):
            if fitting := [layer for layer, own in self._by_site[site].items() if own <= scopes]:
                break
        else:
            return None

        # One line of a Python loop makes several layers. The backward pass takes them last first.
        def likelihood(layer: Layer) -> tuple[bool, bool, int]:
            gone = self._reached - self._order[layer]
            return not self._touched[layer].isdisjoint(op.inputs), gone >= 0, -abs(gone)

        layer = max(fitting, key=likelihood)
        self._reached = self._order[layer]
        return layer

    def _without_forward(self, op: Op) -> Layer | None:
        """The gradient of a sum does not need the last layer's result, so JAX never computes it."""
        site = next(_sites(op, is_scope=False))
        if site not in self._own_rows:
            in_module = any(frame.call and frame.call.is_leaf for frame in op.frames)
            is_layer = in_module or op.primitive in primitives.CONTRACTIONS
            is_custom = internals.is_from_custom_vjp(op.equation)
            if not (self._cutter and is_layer) or is_custom or op.primitive == "scan":
                return None
            self._own_rows[site] = self._cutter.layer(pieces_of([[op]], op.outputs)[0], calls=1)
        return self._own_rows[site]

    def _own_row(self, op: Op) -> Layer | None:
        """The backward function of a custom_vjp does not name its forward one, so gets a row."""
        place = op.site.place
        is_sum = all(
            each.primitive in ("add_any", "broadcast_in_dim") for each in primitive_ops([op])
        )
        is_sum |= all(not value.shape for value in op.outputs)  # The loss's own cotangent.
        if not place or place[0] in self._functions or is_sum or op.primitive == "scan":
            return None
        calls = [frame.call for frame in op.frames if frame.call]
        path = calls[-1].path if calls else ()
        function = place[0].co_name
        name = "/".join((*path, function))
        (piece,) = pieces_of([[op]], op.outputs)
        row = Layer(
            piece,
            path=path,
            operation=function,
            occurrence=1,
            name=name,
            kind="custom_vjp",
            calls=1,
        )
        return self._own_rows.setdefault(name, row)


def _has_scan(layer: Layer) -> bool:
    return any(op.primitive == "scan" for op in nested_ops(layer.piece.ops))


def _all_ops(layers: Sequence[Layer]) -> Iterator[Op]:
    return (op for layer in layers for op in nested_ops(layer.piece.ops))


def _scopes(op: Op) -> list[str]:
    return [frame.name for frame in op.frames if frame.name not in _REMAT_SCOPES]


def _sites(op: Op, is_scope: bool) -> Iterator[Hashable]:
    """What an operation is known by, the most specific first."""
    if leaf := next((f.name for f in op.frames if f.call and f.call.is_leaf), None):
        yield leaf
        return
    innermost = tuple(_scopes(op)[-1:])
    yield innermost, op.site.place
    if is_scope and innermost:
        yield innermost
