"""Reads a Linux machine's sensors during a sustained run, in a process of its own.

A thread would hold Python's lock, and a call that had ended would have to wait for it.
"""

import json
import os
import select
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from typing import Iterator, List, Optional, Tuple

from . import condition, counters, power, sensors
from .wire import Message

_FIRST_READING_S = 10.0
# Where reading is slow, as on a server with hundreds of clocks, it takes this part of a core.
_MOST_LOAD = 0.05


class Monitor:
    """The end of the pipe at which readings arrive. Closing it ends the reader."""

    def __init__(self, pipe: int) -> None:
        self._pipe, self._unfinished = pipe, b""
        os.set_blocking(pipe, False)

    def wait_for_first(self) -> None:
        """The first reading is of the machine before the run, and shows what changes in it."""
        select.select([self._pipe], [], [], _FIRST_READING_S)

    def take(self, origin: float) -> List[Message]:
        """The readings since the last call, with their times from `origin`. It never waits."""
        with suppress(BlockingIOError):
            self._unfinished += os.read(self._pipe, 2**16)
        *lines, self._unfinished = self._unfinished.split(b"\n")
        readings = [json.loads(line.decode()) for line in lines]
        return [{**each, "at_s": round(max(each["at_s"] - origin, 0.0), 3)} for each in readings]


@contextmanager
def forked(interval_s: float, reads_power: bool) -> Iterator[Optional[Monitor]]:
    """For the agent, which has no file to start anew. Gives None if there can be no reader."""
    parent, (pipe, childs_end), child = os.getpid(), os.pipe(), None
    if sys.platform == "linux":
        with suppress(OSError):
            child = os.fork()
    if child == 0:
        try:
            _close_all_but(childs_end)
            read_until_closed(childs_end, parent, interval_s, reads_power)
        finally:
            os._exit(0)
    os.close(childs_end)
    try:
        yield Monitor(pipe) if child else None
    finally:
        os.close(pipe)
        if child:
            os.kill(child, signal.SIGKILL)
            # A driver that hangs can keep even a killed process.
            threading.Thread(target=os.waitpid, args=(child, 0), daemon=True).start()


def _close_all_but(kept: int) -> None:
    """The agent's pipes and its lock must not outlive the agent."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != kept:
            with suppress(OSError):
                os.close(descriptor)


def read_until_closed(pipe: int, pid: int, interval_s: float, reads_power: bool) -> None:
    """Writes a line of JSON for each reading. `pid` is the process that runs the model."""
    if sys.platform == "linux":
        with suppress(OSError):  # Then waking up does not take a core from a call.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    meter, closing = _PowerSensor(reads_power), select.poll()
    closing.register(pipe, select.POLLERR)
    is_first = True
    with suppress(BrokenPipeError), open(pipe, "wb") as lines:
        while True:
            cpu_before_s = time.process_time()
            kilobytes = sensors.table_entry(f"/proc/{pid}/status", "VmRSS")
            reading = {
                "condition": condition.snapshot(),
                "watts": meter.read(),
                "power_source": meter.source,
                "memory_bytes": None if kilobytes is None else 1024 * kilobytes,
                "at_s": time.perf_counter(),  # On Linux, all processes share this clock.
            }
            lines.write(json.dumps(reading).encode() + b"\n")
            lines.flush()
            cost_s = 0.0 if is_first else time.process_time() - cpu_before_s  # The first is cold.
            if closing.poll(1000 * max(interval_s, cost_s / _MOST_LOAD)):
                return
            is_first = False


class _PowerSensor:
    """A board's meter, or else the mean since the last reading by RAPL's counter."""

    def __init__(self, is_wanted: bool) -> None:
        self._meter = power.find_meter() if is_wanted else None
        self._counter: Optional[counters.Counter] = None
        self._last: Optional[Tuple[float, float]] = None
        if is_wanted and not self._meter:
            with suppress(OSError):
                self._counter = counters.rapl()
        sensor = self._meter or self._counter
        self.source = sensor.source if sensor else None

    def read(self) -> Optional[float]:
        if self._meter:
            return self._meter.read() or None
        joules = self._counter.joules() if self._counter else None
        last, self._last = self._last, None if joules is None else (time.perf_counter(), joules)
        if not (last and self._last and self._last[1] > last[1]):
            return None
        return (self._last[1] - last[1]) / (self._last[0] - last[0])
