"""Compares each layer's output with that of the first case which had the same inputs."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxprof.agent_code import deviation
from jaxprof.backends.xla.layer_values import LayerValues
from jaxprof.graph.layers import Layer
from jaxprof.results.profile import FORWARD
from jaxprof.sources.tracing.tracer import TracedModel

Errors = Mapping[Layer, tuple[float, float]]
# A row's label, an output's shape, and how many such outputs came before it.
_Key = tuple[str, tuple[int, ...], int]


class References:
    def __init__(self) -> None:
        self._firsts: dict[Hashable, tuple[str, dict[_Key, Any]]] = {}

    def errors(self, traced: TracedModel, values: LayerValues) -> Errors:
        _, expected = self._firsts.get(_inputs_of(traced), ("", {}))
        pairs: dict[Layer, tuple[list[Any], list[Any]]] = {}
        for layer, key, sample in _keyed(traced, values):
            if key in expected:
                ours, theirs = pairs.setdefault(layer, ([], []))
                ours.append(sample)
                theirs.append(expected[key])
        # Together, since a gradient that should be zero is all rounding, and so all error.
        found = {
            layer: deviation.deviation(np.concatenate(ours), np.concatenate(theirs))
            for layer, (ours, theirs) in pairs.items()
        }
        return {layer: (d["rms"], d["most"]) for layer, d in found.items() if d["rms"] is not None}

    def add(self, traced: TracedModel, label: str, values: LayerValues) -> str | None:
        """Returns the label of the case that this one was compared with."""
        if first := self._firsts.get(_inputs_of(traced)):
            return first[0]
        if values.samples:
            samples = {key: sample for _, key, sample in _keyed(traced, values)}
            self._firsts[_inputs_of(traced)] = label, samples
        return None


def _inputs_of(traced: TracedModel) -> Hashable:
    return traced.variant.batch, traced.variant.size


def _keyed(traced: TracedModel, values: LayerValues) -> Iterator[tuple[Layer, _Key, Any]]:
    """Without what a layer only saves for its backward pass, which differs with the dtype."""
    graph, seen = traced.graph, Counter[tuple[str, tuple[int, ...]]]()
    forward = [layer for layer in graph.layers if layer.direction == FORWARD]
    handed_on = {*graph.block.outputs, *(v for layer in forward for v in layer.piece.inputs)}
    for flow in graph.control_flow:
        handed_on |= {*flow.piece.inputs, *flow.blocks[-1].outputs[: len(flow.op.carried)]}
    for layer, samples in values.samples.items():
        for value, sample in samples.items():
            if layer.origin is None or layer.direction != FORWARD or value in handed_on:
                seen[layer.label, value.shape] += 1
                yield layer, (layer.label, value.shape, seen[layer.label, value.shape]), sample
