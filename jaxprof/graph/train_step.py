"""Cuts a function that takes a gradient itself, such as a training step.

JAX gives a backward operation the scopes and the call site of the forward one that it came from.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

from jaxprof.graph import primitives
from jaxprof.graph.cut import Cutter
from jaxprof.graph.layers import Layer, LayerGraph, pieces_of
from jaxprof.graph.ops import Body, Op, Value, nested_ops, primitive_ops
from jaxprof.graph.passes import cut_passes
from jaxprof.results.profile import LOSS_ROW, OPTIMIZER_ROW

# JAX's own, around what a remat computes again.
_REMAT_SCOPES = ("checkpoint", "rematted_computation")


def takes_gradient(graph: LayerGraph) -> bool:
    return any(op.is_transposed for op in nested_ops(graph.whole.ops))


def trains(graph: LayerGraph, parameters: Collection[Value]) -> bool:
    """Whether it returns its parameters' gradients, or new parameters that are made with them."""
    from_gradient = _reached(graph.whole.ops, "transpose")
    shapes = {value.shape for value in graph.block.outputs if value in from_gradient}
    largest = max(parameters, key=lambda value: value.size, default=None)
    return largest is not None and largest.shape in shapes


def cut_train_step(graph: LayerGraph, parameters: Collection[Value]) -> LayerGraph:
    body = Body(graph.block.inputs, graph.whole.ops, graph.block.outputs)
    transposed = [op for op in nested_ops(body.ops) if op.is_transposed]
    loss, update = [], []
    if trains(graph, parameters):
        loss, update = _loss_of(body), _update_of(body)
    cutter = Cutter(body, left_out={*transposed, *loss, *update})
    known = [step for step in cutter.block(body, 1).nested_steps() if isinstance(step, Layer)]
    known += [_row_for(loss, LOSS_ROW, "loss")] if loss else []

    layers = {op: layer for layer in known for op in nested_ops(layer.piece.ops)}
    layers |= dict.fromkeys(update, _row_for(update, OPTIMIZER_ROW, "update"))
    layers |= _Matcher(known).layers_of(body.ops)
    block = cut_passes(body, layers, {*transposed, *update})
    return LayerGraph(block, graph.whole, graph.constants)


def _row_for(ops: list[Op], name: str, kind: str) -> Layer:
    return Layer(pieces_of([ops], ())[0], (), name, 1, name, kind, calls=1)


def _reached(ops: Sequence[Op], transformation: str) -> set[Value]:
    """The values that depend on any operation which the transformation made."""
    reached: set[Value] = set()
    for op in ops:
        is_own = any(transformation in each.transformations for each in nested_ops([op]))
        if is_own or not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached


def _loss_of(body: Body) -> list[Op]:
    """What the differentiated function does after its model."""
    forward = [op for op in body.ops if op.transformations & {"jvp", "transpose"} == {"jvp"}]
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
    from_gradient, from_model = _reached(body.ops, "transpose"), _reached(body.ops, "jvp")
    update, has_begun = [], False
    for op in body.ops:
        if any("jvp" in each.transformations or each.is_transposed for each in nested_ops([op])):
            has_begun |= not from_gradient.isdisjoint(op.outputs)
            continue
        is_needed = not from_gradient.isdisjoint(op.inputs) or from_model.isdisjoint(op.inputs)
        if has_begun and is_needed and not any(frame.call for frame in op.frames):
            update.append(op)
    return update


class _Matcher:
    """Finds the layer of each backward operation."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._order = {layer: index for index, layer in enumerate(layers)}
        self._by_site: dict[Hashable, dict[Layer, set[str]]] = defaultdict(dict)
        self._touched: dict[Layer, set[Value]] = defaultdict(set)
        for layer in layers:
            for op in nested_ops(layer.piece.ops):
                self._touched[layer].update(op.inputs)
                for site in _sites(op, is_scope=layer.operation is None):
                    self._by_site[site][layer] = set(_scopes(op))
        self._functions = {op.site.place[0] for op in _all_ops(layers) if op.site.place}
        self._own_rows: dict[str, Layer] = {}
        self._reached = len(layers)

    def layers_of(self, ops: Sequence[Op]) -> dict[Op, Layer]:
        found = {}
        for op in ops:
            if op.is_transposed and (layer := self._match(op) or self._own_row(op)):
                found[op] = layer
            elif op.body:
                found |= self.layers_of(op.body.ops)
        return found

    def _match(self, op: Op) -> Layer | None:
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

    def _own_row(self, op: Op) -> Layer | None:
        """The backward function of a custom_vjp says nothing of its forward one, so has a row."""
        place = op.site.place
        is_sum = all(
            each.primitive in ("add_any", "broadcast_in_dim") for each in primitive_ops([op])
        )
        if not place or place[0] in self._functions or is_sum or op.primitive == "scan":
            return None
        calls = [frame.call for frame in op.frames if frame.call]
        path, function = calls[-1].path if calls else (), place[0].co_name
        name = "/".join((*path, function))
        row = Layer(pieces_of([[op]], op.outputs)[0], path, function, 1, name, "custom_vjp", 1)
        return self._own_rows.setdefault(name, row)


def _all_ops(layers: Sequence[Layer]) -> Iterator[Op]:
    return (op for layer in layers for op in nested_ops(layer.piece.ops))


def _scopes(op: Op) -> list[str]:
    return [frame.name for frame in op.frames if frame.name not in _REMAT_SCOPES]


def _sites(op: Op, is_scope: bool) -> Iterator[Hashable]:
    """What an operation is known by, the most telling first."""
    if leaf := next((f.name for f in op.frames if f.call and f.call.is_leaf), None):
        yield leaf
        return
    innermost = tuple(_scopes(op)[-1:])
    yield innermost, op.site.place
    if is_scope and innermost:
        yield innermost
