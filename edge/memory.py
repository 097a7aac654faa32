"""This process's memory and the board's, in bytes."""

import mmap
import resource
import sys
from contextlib import suppress
from typing import Optional

from . import sensors


def available() -> Optional[int]:
    free, swap = (sensors.table_entry("/proc/meminfo", n) for n in ("MemAvailable", "SwapFree"))
    return None if free is None else 1024 * (free + (swap or 0))


def can_take(size: int) -> bool:
    try:
        mmap.mmap(-1, size).close()
    except (OSError, OverflowError):
        return False
    return size <= (available() or size)


def peak() -> int:
    kilobytes = sensors.table_entry("/proc/self/status", "VmHWM")
    if kilobytes is not None:
        return 1024 * kilobytes
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release() -> None:
    """glibc keeps what a closed interpreter freed, and the next would come on top of it."""
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)


def reset_peak() -> bool:
    release()
    with suppress(OSError):
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        return True
    return False
