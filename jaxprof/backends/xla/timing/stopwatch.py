"""Times one executable: its first call, then a burst of warm calls in each round."""

import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from time import perf_counter_ns
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprof.backends.xla.compiling.compiler import Executable
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.timing.feed import Feed
from jaxprof.results.profile import total
from jaxprof.results.sampling import Sampling
from jaxprof.results.timing import Burst, Timing

_CAN_COUNT_PAGE_FAULTS = sys.platform != "win32"


def counts_page_faults(device: Device) -> bool:
    return device.platform == "cpu" and _CAN_COUNT_PAGE_FAULTS


def page_faults() -> int:
    if not _CAN_COUNT_PAGE_FAULTS:
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class _Call(NamedTuple):
    returned_ns: int
    ready_ns: int
    outputs: list[Any]


@dataclass
class Stopwatch:
    executable: Executable
    sampling: Sampling
    calls: int = 1  # in a loop, one call is timed and stands for this many
    counts_page_faults: bool = False
    first_call_ms: float | None = None
    bursts: list[Burst] = field(default_factory=list)
    # For each sample, when the call returned. The rest of it was the wait for its results.
    returned_ms: list[float] = field(default_factory=list)

    def warm_up(self, feed: Feed) -> float | None:
        """Makes the warm-up calls. Returns the last call's seconds, or None if none was made."""
        nanoseconds = None
        if self.first_call_ms is None:
            nanoseconds = self._call(feed).ready_ns
            self.first_call_ms = nanoseconds / 1e6
        calls, spent = 0, 0
        while not self.sampling.is_warm(calls, spent / 1e9):
            nanoseconds = self._call(feed).ready_ns
            calls, spent = calls + 1, spent + nanoseconds
        return None if nanoseconds is None else nanoseconds / 1e9

    def burst(
        self,
        feed: Feed,
        size: int,
        mark: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> list[Any]:
        """Times `size` calls, each inside a `mark`, and returns the last one's outputs."""
        samples: list[float] = []
        outputs: list[Any] = []
        was_collecting = gc.isenabled()
        gc.disable()
        faults_before = page_faults()
        try:
            for _ in range(size):
                outputs.clear()  # Freeing the outputs is no part of the next call.
                feed.take()
                with mark():
                    returned_ns, nanoseconds, outputs = self._call(feed)
                self.returned_ms.append(returned_ns / 1e6)
                samples.append(nanoseconds * self.calls / 1e6)
        finally:
            if was_collecting:
                gc.enable()
            if samples:  # Also after Ctrl-C.
                faults = page_faults() - faults_before if self.counts_page_faults else None
                self.bursts.append(
                    Burst(process=0, round=len(self.bursts), samples_ms=samples, page_faults=faults)
                )
        return outputs

    def merge_bursts(self, first: int) -> None:
        """Merges the bursts from `first` on, which were taken in turn with other calls."""
        if parts := self.bursts[first:]:
            samples = [sample for part in parts for sample in part.samples_ms]
            faults = total(part.page_faults for part in parts)
            self.bursts[first:] = [
                Burst(process=0, round=first, samples_ms=samples, page_faults=faults)
            ]

    def timing(self, bursts: Sequence[Burst] | None = None) -> Timing:
        """The timing of this stopwatch's bursts, or of the same executable's by another clock."""
        return replace(
            Timing.of(self.bursts if bursts is None else bursts),
            compile_ms=self.executable.compile_ms,
            compile_cached=self.executable.from_cache,
            first_call_ms=self.first_call_ms,
        )

    def _call(self, feed: Feed) -> _Call:
        run, arrays = self.executable.run, feed.take()
        start = perf_counter_ns()
        outputs = run(*arrays)
        returned = perf_counter_ns()
        for output in outputs:
            output.block_until_ready()
        if not outputs:
            jax.effects_barrier()
        nanoseconds = perf_counter_ns() - start
        feed.give_back(outputs)
        return _Call(returned - start, nanoseconds, outputs)


# glibc maps a larger block afresh each time, whatever has been freed before.
_LARGEST_KEPT = 32 * 2**20 - 2**16


def keep_freed_memory() -> None:
    """Keeps the C allocator from giving memory back to the system between calls of a model.

    Once glibc has freed a block, it keeps twice that much, as it does in any long job. Until then,
    whether a call must fault its memory in again depends on what else is on the heap. The
    profiler's own allocations would decide that, for traced and untraced calls differently.
    """
    np.empty(_LARGEST_KEPT, np.uint8)
