"""Power from a counter of joules, such as RAPL's."""

import os
import threading
import time
from glob import glob
from typing import Callable, List, NamedTuple, Optional, Tuple

from . import sensors

_RAPL = "/sys/class/powercap/intel-rapl:*"  # AMD's has this name too.
_RAPL_LAG_S = 0.1
_POLL_S = 0.002


class Counter(NamedTuple):
    source: str
    joules: Callable[[], Optional[float]]
    lag_s: float

    def watts_during(self, step: Callable[[], object]) -> Optional[float]:
        """Repeats `step` until the draw has settled, and then from one tick to a later one."""
        ticks: List[Optional[Tuple[float, float]]] = []

        def read_ticks() -> None:
            for _ in range(2):
                time.sleep(self.lag_s)
                ticks.append(self._next_tick())

        reader = threading.Thread(target=read_ticks, daemon=True)
        reader.start()
        while reader.is_alive():
            step()
        first, last = ticks
        if not (first and last and last[1] > first[1]):
            return None
        return round((last[1] - first[1]) / (last[0] - first[0]), 3)

    def _next_tick(self) -> Optional[Tuple[float, float]]:
        """Waits for the counter to change, and returns the time and the new count."""
        before, deadline = self.joules(), time.perf_counter() + 2 * self.lag_s
        while before is not None and time.perf_counter() < deadline:
            time.sleep(_POLL_S)
            count = self.joules()
            if count is not None and count != before:
                return time.perf_counter(), count
        return None


def rapl() -> Counter:
    """A counter for all CPU packages. Raises OSError, with the reason, if there is none."""
    zones = [
        _Zone(z) for z in glob(_RAPL) if (sensors.text(z + "/name") or "").startswith("package")
    ]
    if not zones:
        raise OSError("this CPU has no RAPL counter; a virtual machine seldom has")

    def joules() -> Optional[float]:
        counts = [zone.joules() for zone in zones]
        return None if None in counts else sum(count or 0.0 for count in counts)

    if joules() is None:
        raise OSError(f"only root can read RAPL; run: sudo chmod a+r {_RAPL}/energy_uj")
    return Counter("RAPL's CPU packages", joules, _RAPL_LAG_S)


class _Zone:
    """One CPU package's counter, which starts again from 0 at the end of its range."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "energy_uj")
        self._range = sensors.number(os.path.join(folder, "max_energy_range_uj")) or 0
        self._last = self._wrapped = 0

    def joules(self) -> Optional[float]:
        count = sensors.number(self._path)
        if count is None:
            return None
        if count < self._last:
            self._wrapped += self._range
        self._last = count
        return (self._wrapped + count) / 1e6
