"""What tracing cannot show, or would slow: the call itself, the program's pace, and short loops."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter, sleep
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
# A host that waits any longer falls asleep, and the deeper the longer it waits, up to a point.
_SHORTEST_SLEEP_S, _LONGEST_SLEEP_S = 0.0001, 0.01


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


class EmptyCall:
    """Times the part of the model's call that lies before its first kernel and after its last."""

    def __init__(
        self, empty: Executable, model: Stopwatch, arrays: Sequence[Any], device: Device
    ) -> None:
        self._model, self._feed, self._host_waits = model, Feed(arrays), device.platform != "cpu"
        self.stopwatch = Stopwatch(empty, model.sampling)
        self.stopwatch.warm_up(self._feed)

    def turn(self, size: int, round_number: int) -> None:
        """Comes straight after the model's untraced calls, and so finds the caches as cold.

        Waking the host after its wait for a GPU can take longer than all else in a call. So each
        empty call comes after a sleep as long as that wait.
        """
        pause_s = min(self._waiting_ms(size) / 1000, _LONGEST_SLEEP_S) if self._host_waits else 0
        self.stopwatch.burst(self._feed, size, partial(_after_sleeping, pause_s))
        self.stopwatch.merge_bursts(round_number)

    def launching(self) -> Timing:
        """How much longer the host takes to launch the model than the empty program."""
        empty_ms = statistics.median(self.stopwatch.returned_ms)
        return _timing_of([max(each - empty_ms, 0.0) for each in self._model.returned_ms])

    def _waiting_ms(self, calls: int) -> float:
        ready, returned = self._model.bursts[-1].samples_ms, self._model.returned_ms[-calls:]
        return statistics.median(ready) - statistics.median(returned)


@contextmanager
def _after_sleeping(seconds: float) -> Iterator[None]:
    if seconds > _SHORTEST_SLEEP_S:
        sleep(seconds)
    yield


@dataclass
class UntracedPace:
    """How often queued calls of a program end."""

    program: Executable
    period_ms: list[float] = field(default_factory=list)

    def turn(self, feed: Feed) -> None:
        for _ in range(_FEWEST_IN_A_TURN if feed.can_queue else 0):
            one_s = _time_queued_calls(self.program.run, feed, 1)
            count = max(min(round(_QUEUE_S / one_s), _MOST_QUEUED), _FEWEST_QUEUED)
            several_s = _time_queued_calls(self.program.run, feed, 1 + count)
            self.period_ms.append(1000 * (several_s - one_s) / count)

    @property
    def period(self) -> Timing:
        return _timing_of(self.period_ms)


def _time_queued_calls(run: Run, feed: Feed, count: int) -> float:
    """The seconds until the last call's results are ready."""
    feed.take()
    start = perf_counter()
    for _ in range(count):
        outputs = feed.call(run)
    for output in outputs:
        output.block_until_ready()
    return perf_counter() - start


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
