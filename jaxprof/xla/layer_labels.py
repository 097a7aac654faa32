"""Finds a graph's layers in the HLO of its `ScopedModel`, also where XLA dropped their labels."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from jaxprof.attribution.credit import Credit
from jaxprof.attribution.hlo import Instruction, Program
from jaxprof.attribution.tally import Source
from jaxprof.graph import primitives
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.ops import nested_ops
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

    def hidden_members(self, credits: Mapping[Source, Credit[Layer]]) -> dict[Layer, Layer]:
        """The layers whose work went into another's kernel and left no label there."""
        members = {layer for credit in credits.values() for layer in credit.members}
        largest: Counter[Layer] = Counter()
        libraries = set()
        for source, credit in credits.items():
            largest |= Counter(credit.products)
            if isinstance(source, Instruction) and source.is_product and source.target:
                libraries.add(credit.layer)

        # Matmuls of one input, such as a query, a key and a value, may become one larger matmul.
        merged = {
            value: layer
            for layer, size in largest.items()
            if size > max(self._products[layer], default=size)
            for value in layer.piece.inputs
            if not value.weights
        }
        hosts = {}
        for layer in self._layers:
            if self._products[layer] and layer not in largest:
                found = [merged[value] for value in layer.piece.inputs if value in merged]
            elif layer not in members:  # cuDNN and cuBLAS take in a bias, a sum and a ReLU.
                earlier = self._upstream([layer], lambda each: each not in members)
                found = [each for each in earlier if each in libraries]
            else:
                continue
            if found:
                hosts[layer] = max(found, key=self._order.__getitem__)
        return hosts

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
