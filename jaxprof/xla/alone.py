"""Times each layer by itself, and the whole model, in rounds that walk the graph.

Rounds let drift in the machine's speed reach all layers alike, and only live activations are held.
"""

import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprof.graph import internals
from jaxprof.graph.cut import cut
from jaxprof.graph.layers import Layer, LayerGraph, Loop, Piece, Step
from jaxprof.graph.ops import Value
from jaxprof.graph.walk import Arrays, first_iteration, walk
from jaxprof.results.timing import Timing
from jaxprof.xla.compiler import compile_pieces
from jaxprof.xla.devices import Device
from jaxprof.xla.outputs import OutputCheck, check_outputs
from jaxprof.xla.sampling import Sampling
from jaxprof.xla.stopwatch import CAN_COUNT_PAGE_FAULTS, Stopwatch

# Told the stage, and how much of it is done. It is only called between bursts.
Progress = Callable[[str, float], None]

# Runs are compared by this kernel's time, so it may never change.
_CALIBRATION_SHAPE = (256, 256)


@dataclass(frozen=True)
class Measurement:
    layers: dict[Layer, Timing]
    whole_model: Timing
    dispatch_floor: Timing
    calibration: Timing
    outputs: OutputCheck | None
    interrupted: bool


def measure(
    graph: LayerGraph,
    loaders: Mapping[Value, Callable[[], Any]],
    device: Device,
    sampling: Sampling,
    progress: Progress,
) -> Measurement:
    """After Ctrl-C this returns what it has, unless that is nothing."""
    with jax.default_device(device.jax_device):
        rounds = _Rounds(graph, loaders, device, sampling, progress)
        try:
            rounds.run()
        except KeyboardInterrupt:
            if not rounds.whole_model.bursts:
                raise
            return rounds.measurement(interrupted=True)
        return rounds.measurement(interrupted=False)


def place(array: Any, value: Value, device: Device) -> Any:
    """Copies to the device. NumPy's own memory would time differently: it asks for huge pages."""
    if not isinstance(array, jax.Array):
        host = np.asarray(array, value.aval.dtype, order="C")
        return jax.device_put(host, device.jax_device, may_alias=False).block_until_ready()
    placed = jax.device_put(array, device.jax_device)
    if placed.dtype != value.aval.dtype:
        placed = placed.astype(value.aval.dtype)
    return placed.block_until_ready()


class _Rounds:
    def __init__(
        self,
        graph: LayerGraph,
        loaders: Mapping[Value, Callable[[], Any]],
        device: Device,
        sampling: Sampling,
        progress: Progress,
    ) -> None:
        self._graph, self._device = graph, device
        self._sampling, self._progress = sampling, progress

        # Largest first: each array is in memory twice while it is copied.
        self._given: dict[Value, Any] = {}
        for value in sorted(loaders, key=lambda value: -value.nbytes):
            progress("Loading weights", len(self._given) / len(loaders))
            self._given[value] = place(loaders[value](), value, device)

        floor = _probe(lambda x: x + 1, ())
        calibration = _probe(lambda x: jnp.dot(x, x, precision="highest"), _CALIBRATION_SHAPE)
        pieces = [graph.whole, *(s.piece for s in graph.block.nested_steps()), floor, calibration]
        self._executables = compile_pieces(pieces, device, lambda done: progress("Compiling", done))

        on_cpu = device.platform == "cpu" and CAN_COUNT_PAGE_FAULTS
        self.whole_model = Stopwatch(self._executables[graph.whole], sampling, 1, on_cpu)
        self._layers = {
            layer: Stopwatch(self._executables[layer.piece], sampling, layer.calls, on_cpu)
            for layer in graph.layers
        }
        self._probes = [
            (
                Stopwatch(self._executables[piece], sampling),
                [place(np.ones(value.shape), value, device) for value in piece.inputs],
            )
            for piece in (floor, calibration)
        ]
        self._outputs: OutputCheck | None = None
        self._burst_size = self._bursts_done = 0
        self._start = time.perf_counter()

    def run(self) -> None:
        arrays = [self._given[value] for value in self._graph.whole.inputs]
        model_s = 0.0
        while not self._is_done():
            warm_s = self.whole_model.warm_up(arrays)
            model_s = model_s or warm_s or 0.0
            self._burst_size = self._sampling.burst_size(len(self.whole_model.bursts), model_s)
            expected = self.whole_model.burst(arrays, self._burst_size)
            if self._outputs:
                expected.clear()
            for probe, operands in self._probes:
                probe.warm_up(operands)
                probe.burst(operands, self._burst_size)
            self._walk_and_check(expected)

    def measurement(self, interrupted: bool) -> Measurement:
        layers = {layer: stopwatch.timing() for layer, stopwatch in self._layers.items()}
        floor, calibration = (probe.timing() for probe, _ in self._probes)
        whole = self.whole_model.timing()
        return Measurement(layers, whole, floor, calibration, self._outputs, interrupted)

    def _walk_and_check(self, expected: list[Any]) -> None:
        graph = self._graph
        results = walk(graph.block, self._given, self._run_step)
        if self._outputs is None:
            chained = dict(zip(graph.block.outputs, results, strict=True))
            self._outputs = check_outputs([chained[v] for v in graph.whole.outputs], expected)
            expected.clear()

    def _run_step(self, step: Step, alive: Arrays) -> list[Any]:
        arrays = [alive[value] for value in step.piece.inputs]
        if isinstance(step, Loop):
            # The body's layers are timed on the first iteration. The loop then runs compiled.
            first = zip(step.body.inputs, first_iteration(step, alive), strict=True)
            inputs = {value: place(array, value, self._device) for value, array in first}
            walk(step.body, ChainMap(inputs, self._given), self._run_step)
            return list(jax.block_until_ready(self._executables[step.piece].run(*arrays)))

        rounds = self._bursts_done / len(self._layers)
        self._progress("Timing", self._sampling.progress(rounds, time.perf_counter() - self._start))
        self._bursts_done += 1
        self._layers[step].warm_up(arrays)
        return self._layers[step].burst(arrays, self._burst_size)

    def _is_done(self) -> bool:
        seconds = time.perf_counter() - self._start
        layers = [stopwatch.bursts for stopwatch in self._layers.values()]
        return self._sampling.is_done(seconds, self.whole_model.bursts, layers)


def _probe(function: Callable[[Any], Any], shape: tuple[int, ...]) -> Piece:
    return cut(internals.trace(function, jax.ShapeDtypeStruct(shape, "float32")), 0).whole
