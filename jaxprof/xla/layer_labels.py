"""Finds a graph's layers in the HLO of its `ScopedModel`, also where XLA dropped their labels."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from jaxprof.attribution.credit import Credit, Credits
from jaxprof.attribution.hlo import Instruction, Program
from jaxprof.attribution.tally import Source
from jaxprof.graph import cost, primitives
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.ops import Value, nested_ops
from jaxprof.graph.scoped import SCOPE_PREFIX

_SCOPE = re.compile(rf"{SCOPE_PREFIX}(\d+)")


class LayerLabels:
    def __init__(self, graph: LayerGraph, program: Program) -> None:
        self._layers = graph.layers
        self._order = {layer: index for index, layer in enumerate(graph.layers)}
        makers = {value: layer for layer in graph.layers for value in layer.piece.outputs}
        self._producers = {
            layer: [makers[value] for value in layer.piece.inputs if value in makers]
            for layer in graph.layers
        }
        # The sizes of each layer's matmul and convolution results, by which they are known again.
        self._products = {
            layer: Counter(
                op.outputs[0].size
                for op in nested_ops(layer.piece.ops)
                if op.primitive in primitives.CONTRACTIONS
            )
            for layer in graph.layers
        }
        self._unlabelled = {layer: sizes.copy() for layer, sizes in self._products.items()}
        for instruction in program.by_name.values():
            if instruction.is_product and (layer := self.label(instruction.op_name)):
                self._unlabelled[layer][instruction.elements] -= 1

    def label(self, op_name: str) -> Layer | None:
        found = _SCOPE.search(op_name)
        return self._layers[int(found[1])] if found and int(found[1]) < len(self._layers) else None

    def owner_of_product(
        self, product: Instruction, before: Sequence[Layer], after: Sequence[Layer]
    ) -> Layer | None:
        labelled = self.label(product.op_name)
        if labelled and self._products[labelled]:
            return labelled
        earlier = self._upstream([labelled] if labelled else after, lambda each: each not in before)
        return next(
            (each for each in earlier if self._unlabelled[each][product.elements] > 0), None
        )

    def with_hidden_members(self, credits: Credits[Layer]) -> Credits[Layer]:
        """Adds the layers whose work went into another's kernel and left no label there."""
        credits = dict(credits)
        members = {layer for credit in credits.values() for layer in credit.members}
        with_products = {layer for credit in credits.values() for layer in credit.products}
        libraries: dict[Layer, Source] = {}
        merged: dict[Value, Source] = {}
        for source, credit in credits.items():
            if (owner := credit.layer) is None or owner not in credit.products:
                continue
            if isinstance(source, Instruction) and source.target:
                libraries[owner] = source
            # Matmuls of one input, such as a query, a key and a value, may become one larger one.
            if self._products[owner] and credit.products[owner] > max(self._products[owner]):
                merged |= {value: source for value in owner.piece.inputs if not value.weights}

        for layer in self._layers:
            if self._products[layer] and layer not in with_products:
                for source in [merged[v] for v in layer.piece.inputs if v in merged][:1]:
                    credits[source] = _sharing(credits[source], layer, max(self._products[layer]))
            elif layer not in members and cost.flops(layer.piece.ops):
                # cuDNN and cuBLAS take in the bias, the sum and the activation that follow them.
                earlier = self._upstream([layer], lambda each: each not in members)
                if hosts := [each for each in earlier if each in libraries]:
                    source = libraries[max(hosts, key=self._order.__getitem__)]
                    credit = credits[source]
                    credits[source] = replace(credit, members=credit.members | {layer: 1})
        return credits

    def _upstream(
        self, starts: Sequence[Layer], goes_on: Callable[[Layer], bool]
    ) -> Iterator[Layer]:
        """`starts` and the layers that feed them, nearest first."""
        seen, queue = set(starts), deque(starts)
        while queue:
            yield (layer := queue.popleft())
            if goes_on(layer):
                queue += [
                    each for each in dict.fromkeys(self._producers[layer]) if each not in seen
                ]
                seen.update(self._producers[layer])


def _sharing(credit: Credit[Layer], layer: Layer, size: int) -> Credit[Layer]:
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
