"""Compares each layer's output with that of the first case which had the same inputs."""

from collections.abc import Hashable, Iterator
from typing import Any

from jaxprof.agent_code import agent_module
from jaxprof.graph.layers import Layer
from jaxprof.runner.layer_rows import Errors
from jaxprof.runner.tracing import Prepared
from jaxprof.xla.layer_values import LayerValues

# A row's label, an output's shape, and how many such outputs came before it.
_Key = tuple[str, tuple[int, ...], int]


class References:
    def __init__(self) -> None:
        self._firsts: dict[Hashable, tuple[str, dict[_Key, Any]]] = {}

    def errors(self, prepared: Prepared, values: LayerValues) -> Errors:
        _, expected = self._firsts.get(_inputs_of(prepared), ("", {}))
        deviation = agent_module("deviation").deviation
        errors: dict[Layer, tuple[float, float]] = {}
        for layer, key, sample in _keyed(values):
            if key in expected and (found := deviation(sample, expected[key]))["rms"] is not None:
                errors[layer] = max(errors.get(layer, (0, 0)), (found["rms"], found["most"]))
        return errors

    def add(self, prepared: Prepared, label: str, values: LayerValues) -> str | None:
        """Returns the label of the case that this one was compared with."""
        if first := self._firsts.get(_inputs_of(prepared)):
            return first[0]
        if values.samples:
            samples = {key: sample for _, key, sample in _keyed(values)}
            self._firsts[_inputs_of(prepared)] = label, samples
        return None


def _inputs_of(prepared: Prepared) -> Hashable:
    return prepared.variant.batch, prepared.variant.size


def _keyed(values: LayerValues) -> Iterator[tuple[Layer, _Key, Any]]:
    seen: dict[tuple[str, tuple[int, ...]], int] = {}
    for layer, samples in values.samples.items():
        for shape, sample in samples:
            count = seen[layer.label, shape] = seen.get((layer.label, shape), -1) + 1
            yield layer, (layer.label, shape, count), sample
