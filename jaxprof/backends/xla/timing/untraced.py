"""What tracing cannot show, or would slow: the call itself, the program's pace, and short loops."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp

from jaxprof.backends.xla.compiling.compiler import CompileJob, Executable, compile_all
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.timing.feed import Feed, Run
from jaxprof.backends.xla.timing.stopwatch import Stopwatch
from jaxprof.graph.in_place import updated_inputs
from jaxprof.graph.layers import LayerGraph, Piece, pieces_of
from jaxprof.graph.ops import Op
from jaxprof.results.sampling import Sampling
from jaxprof.results.timing import Burst, Timing

# Each turn of a slow model could otherwise take ten times as long.
_MOST_QUEUED, _FEWEST_QUEUED, _QUEUE_S = 8, 2, 0.05
# These times are differences, so even with --runs 1, one delay must not decide them.
_FEWEST_IN_A_TURN = 3
# Queued calls that take this much longer than it takes to queue one are waiting for the device.
_DEVICE_SETS_PACE = 1.1


def empty_job(piece: Piece) -> CompileJob:
    """A program that takes the same arguments, returns as many results, and does no work."""

    def nothing(*_: Any) -> list[Any]:
        # One result has an element, so that there is something on the device to wait for.
        results = [jnp.zeros(1 if at == 0 else 0) for at in range(len(piece.outputs))]
        if results and any(op.has_callback for op in piece.ops):
            results[0] = _with_unused_callback(results[0])
        return results

    return CompileJob(Piece([], piece.inputs, []), nothing)


def _with_unused_callback(array: Any) -> Any:
    """JAX launches a program that holds a callback through Python, even if it never runs."""
    return jax.lax.cond(False, lambda: jax.pure_callback(abs, array, array), lambda: array)


@dataclass
class UntracedPace:
    """How long the host takes to launch a program, and how often queued calls of it end."""

    program: Executable
    empty: Executable
    launching_ms: list[float] = field(default_factory=list)  # beyond the empty program's time
    returning_ms: list[float] = field(default_factory=list)
    period_ms: list[float] = field(default_factory=list)

    def turn(self, feed: Feed) -> None:
        for _ in range(_FEWEST_IN_A_TURN):
            returned_s, one_s = _time_queued_calls(self.program.run, feed, 1)
            count = max(min(round(_QUEUE_S / one_s), _MOST_QUEUED), _FEWEST_QUEUED)
            if feed.can_queue:
                several_s = _time_queued_calls(self.program.run, feed, 1 + count)[1]
                self.period_ms.append(1000 * (several_s - one_s) / count)
            empty_s = _time_queued_calls(self.empty.run, Feed(feed.given), 1)[0]
            self.returning_ms.append(1000 * returned_s)
            self.launching_ms.append(1000 * (returned_s - empty_s))

    @property
    def period(self) -> Timing:
        return _timing_of(self.period_ms)

    @property
    def launching(self) -> Timing:
        return _timing_of(self.launching_ms)

    @property
    def is_set_by_device(self) -> bool:
        returning_ms = statistics.median(self.returning_ms)
        return (self.period.median_ms or 0) > _DEVICE_SETS_PACE * returning_ms


def _time_queued_calls(run: Run, feed: Feed, count: int) -> tuple[float, float]:
    """The seconds until the last call returns, and until its results are ready."""
    feed.take()
    start = perf_counter()
    for _ in range(count):
        outputs = feed.call(run)
    returned = perf_counter()
    for output in outputs:
        output.block_until_ready()
    return returned - start, perf_counter() - start


class LoopTimer:
    """Times one of a model's outermost loops by itself, on the arrays that reach it."""

    def __init__(
        self, graph: LayerGraph, loop: Op, arrays: Sequence[Any], device: Device, sampling: Sampling
    ) -> None:
        whole, at = graph.whole, graph.whole.ops.index(loop)
        _, piece, _ = pieces_of([whole.ops[:at], [loop], whole.ops[at + 1 :]], whole.outputs)
        piece = piece.donating(
            updated_inputs(piece)
        )  # In the model, a copy would come before the loop.
        given = dict(zip(whole.inputs, arrays, strict=True))
        before = Piece(whole.ops[:at], whole.inputs, [v for v in piece.inputs if v not in given])
        jobs = [
            *(CompileJob(p, options=graph.compiler_options) for p in (before, piece)),
            empty_job(piece),
        ]
        first, itself, empty = compile_all(jobs, device, lambda _: None).values()
        given.update(zip(before.outputs, jax.block_until_ready(first.run(*arrays)), strict=True))
        operands = [given[value] for value in piece.inputs]
        self._timed = [
            (Stopwatch(itself, sampling), Feed(operands, piece)),
            (Stopwatch(empty, sampling), Feed(operands)),
        ]

    def turn(self, size: int) -> None:
        for stopwatch, feed in self._timed:
            stopwatch.warm_up(feed)
            stopwatch.burst(feed, max(size, _FEWEST_IN_A_TURN))

    def timing(self) -> Timing:
        """The loop's time without the cost of a call, which a loop in the model does not have."""
        loop, empty = (stopwatch.timing() for stopwatch, _ in self._timed)
        call_ms = empty.median_ms or 0.0
        samples = [ms - call_ms for burst in loop.bursts for ms in burst.samples_ms]
        return _timing_of(samples)


def _timing_of(samples_ms: list[float]) -> Timing:
    return Timing.of([Burst(process=0, round=0, samples_ms=samples_ms)])
