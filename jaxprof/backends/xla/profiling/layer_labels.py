"""Finds a graph's layers in the HLO of its `ScopedModel`, also where XLA dropped their labels."""

import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from jaxprof.attribution.credit import Credits, KernelCredit
from jaxprof.attribution.hlo import HloProgram, Instruction
from jaxprof.attribution.tally import KernelSource
from jaxprof.graph import cost, internals, primitives
from jaxprof.graph.device_costs import automatic_split
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.ops import Value
from jaxprof.graph.scoped import FLOW_PREFIX, SCOPE_PREFIX
from jaxprof.graph.shardings import Shardings
from jaxprof.results.profile import OPTIMIZER_ROW

_SCOPE = re.compile(rf"{SCOPE_PREFIX}(\d+)")
_FLOW = re.compile(rf"{FLOW_PREFIX}(\d+)")
_KEPT = (
    primitives.ELEMENTWISE
    | primitives.LIGHT_MOVES
    | primitives.HEAVY_MOVES
    | primitives.CONTRACTIONS
)


class _Product(NamedTuple):
    """A matmul or a convolution."""

    size: int  # the elements of the result
    flops: int  # 0 for a convolution, which keeps its label


class LayerLabels:
    def __init__(self, graph: LayerGraph, program: HloProgram) -> None:
        """On a mesh, `graph` has the sharding of every array between layers."""
        self._layers = graph.layers
        self._order = {layer: index for index, layer in enumerate(graph.layers)}
        makers = {value: layer for layer in graph.layers for value in layer.piece.outputs}
        self._producers = {
            layer: [makers[value] for value in layer.piece.inputs if value in makers]
            for layer in graph.layers
        }
        self._products = {
            layer: Counter(_products_of(layer, graph.shardings)) for layer in graph.layers
        }
        self._unclaimed = {layer: products.copy() for layer, products in self._products.items()}
        self._labelled: set[Layer] = set()
        for instruction in program.by_name.values():
            if instruction.flops and (layer := self.label(instruction.op_name)):
                self._labelled.add(layer)
                if instruction.is_product:
                    self._claim(layer, instruction)

    def label(self, op_name: str) -> Layer | None:
        """The layer of the outermost layer scope, or else of the innermost control flow."""
        if scopes := _SCOPE.findall(op_name):
            number = int(scopes[0])
        elif flows := _FLOW.findall(op_name):
            number = int(flows[-1])
        else:
            return None
        return self._layers[number] if number < len(self._layers) else None

    def spans_model(self, label: Layer) -> bool:
        return label.name == OPTIMIZER_ROW or label.kind == "shard_map"

    def recover(
        self, instruction: Instruction, before: Sequence[Layer], after: Sequence[Layer]
    ) -> Layer | None:
        """The layer of an instruction that may have lost its label, between labelled layers."""
        labelled = self.label(instruction.op_name)
        if labelled and self._products[labelled]:
            return labelled
        for outer in instruction.outwards():  # A loop in a layer is that layer, with all inside.
            if outer.is_control_flow and _SCOPE.search(outer.op_name):
                return self.label(outer.op_name)

        if not _SCOPE.search(instruction.op_name):  # XLA gives a loop's label to what has none.
            labelled = None
        after = [labelled] if labelled else after
        first = min(map(self._order.__getitem__, before), default=0)
        last = max(map(self._order.__getitem__, after), default=len(self._layers))
        between = self._layers[first : last + 1]
        if instruction.is_product:
            return self._owner_of_product(instruction, before, between) or labelled
        # XLA splits an operation into steps, and labels the last. Of some, such as a cumulative
        # sum, it labels none.
        near = self._upstream(after, lambda each: each not in before) if after else between
        nameless = (each for each in near if each not in self._labelled and _is_rewritten(each))
        return next(chain(nameless, after, before), None)

    def _owner_of_product(
        self, product: Instruction, before: Sequence[Layer], between: Sequence[Layer]
    ) -> Layer | None:
        """A layer's matmul is known again by its size and FLOPs, and is given out once."""
        exact = _Product(product.elements, product.flops)

        def likelihood(layer: Layer) -> tuple[bool, ...]:
            unclaimed = +self._unclaimed[layer]
            return (
                exact in unclaimed,
                any(each.size == product.elements for each in unclaimed),
                exact in self._products[layer],  # An unrolled loop has a product several times.
                bool(unclaimed),
                any(each in before for each in (layer, *self._producers[layer])),
            )

        owner = max(
            (each for each in between if self._products[each]), key=likelihood, default=None
        )
        if owner is None or not any(likelihood(owner)[:-1]):
            return None
        self._claim(owner, product)
        return owner

    def _claim(self, layer: Layer, product: Instruction) -> None:
        def likeness(each: _Product) -> tuple[bool, bool]:
            return each.size == product.elements, each.flops == product.flops

        if unclaimed := +self._unclaimed[layer]:
            self._unclaimed[layer][max(unclaimed, key=likeness)] -= 1

    def with_hidden_members(self, credits: Credits[Layer]) -> Credits[Layer]:
        """Adds the layers whose work went into another's kernel and left no label there."""
        credits = dict(credits)
        members = {layer for credit in credits.values() for layer in credit.members}
        with_products = {layer for credit in credits.values() for layer in credit.products}
        libraries: dict[Layer, KernelSource] = {}
        merged: dict[Value, KernelSource] = {}
        for source, credit in credits.items():
            if (owner := credit.layer) is None or owner not in credit.products:
                continue
            if isinstance(source, Instruction) and source.target:
                libraries[owner] = source
            # Matmuls of one input, such as a query, a key and a value, may become one larger one.
            if self._products[owner] and credit.products[owner] > max(self._products[owner]).size:
                merged |= {value: source for value in owner.piece.inputs if not value.weights}

        for layer in self._layers:
            if self._products[layer] and layer not in with_products:
                sources = [merged[value] for value in layer.piece.inputs if value in merged]
                if sources:
                    size = max(self._products[layer]).size
                    credits[sources[0]] = _split_product(credits[sources[0]], layer, size)
            elif layer not in members and cost.flops(layer.piece.ops):
                # cuDNN and cuBLAS take in the bias, the sum and the activation that follow them.
                earlier = self._upstream([layer], lambda each: each not in members)
                if hosts := [each for each in earlier if each in libraries]:
                    source = libraries[max(hosts, key=self._order.__getitem__)]
                    credit = credits[source]
                    credits[source] = replace(credit, members=credit.members | {layer: 1})
        return credits

    def _upstream(
        self, starts: Sequence[Layer], continues_past: Callable[[Layer], bool]
    ) -> Iterator[Layer]:
        """`starts` and the layers that feed them, nearest first."""
        seen, queue = set(starts), deque(starts)
        while queue:
            yield (layer := queue.popleft())
            if continues_past(layer):
                queue += [
                    each for each in dict.fromkeys(self._producers[layer]) if each not in seen
                ]
                seen.update(self._producers[layer])


def _equations_of(layer: Layer) -> Iterator[internals.Equation]:
    for op in layer.piece.ops:
        yield from internals.nested_equations(op.equation)


def _products_of(layer: Layer, shardings: Shardings | None) -> Iterator[_Product]:
    """A layer's products as one device has them, supposing that their results are split."""
    parts = automatic_split(layer.piece, shardings) if shardings else 1
    for equation in _equations_of(layer):
        if equation.primitive.name in primitives.CONTRACTIONS:
            size, depth = math.prod(equation.outvars[0].aval.shape), 0
            if equation.primitive.name == "dot_general":
                (axes, _), _ = equation.params["dimension_numbers"]
                depth = math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
            yield _Product(size // parts, 2 * size * depth // parts)


def _is_rewritten(layer: Layer) -> bool:
    """Whether the layer has work that XLA may replace, and that no library call takes in."""
    return any(
        equation.primitive.name not in _KEPT and not internals.inner_programs(equation)
        for equation in _equations_of(layer)
    )


def _split_product(credit: KernelCredit[Layer], layer: Layer, size: int) -> KernelCredit[Layer]:
    """Moves the part of a merged matmul that has `size` results from its owner to `layer`."""
    owner = credit.layer
    assert owner is not None
    size = min(size, credit.products[owner] - 1)
    work = credit.members[owner] * size // credit.products[owner]
    return replace(
        credit,
        members=credit.members | {owner: credit.members[owner] - work, layer: work},
        products=credit.products | {owner: credit.products[owner] - size, layer: size},
    )
