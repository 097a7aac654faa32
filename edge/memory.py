"""This process's memory and the board's, in bytes."""

import mmap
import os
import resource
import sys
from contextlib import suppress
from typing import Iterator, Optional, Tuple

from . import sensors

_CGROUPS, _OWN_CGROUPS = "/sys/fs/cgroup", "/proc/self/cgroup"
# By the controller's name, which version 2 leaves empty.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available(with_swap: bool = True) -> Optional[int]:
    """The least that the machine, this process's container and its own limit leave."""
    free, swap = (sensors.table_entry("/proc/meminfo", n) for n in ("MemAvailable", "SwapFree"))
    rooms = [left for _, left in _cgroups()]
    if free is not None:
        if with_swap and swap:
            free += swap
        rooms.append(1024 * free)
    limit, mapped = resource.getrlimit(resource.RLIMIT_AS)[0], _status_bytes("VmSize")
    if limit != resource.RLIM_INFINITY and mapped is not None:
        rooms.append(limit - mapped)
    return max(min(rooms), 0) if rooms else None


def total() -> Optional[int]:
    """The machine's memory, or the limit of this process's container if that is lower."""
    kilobytes = sensors.table_entry("/proc/meminfo", "MemTotal")
    if kilobytes is None:
        return None
    return min([1024 * kilobytes, *(limit for limit, _ in _cgroups())])


def _cgroups() -> Iterator[Tuple[int, int]]:
    """The limit of each group that this process is in or below, and what is left of it.

    Cached files give way, so count as free.
    """
    for line in (sensors.text(_OWN_CGROUPS) or "").splitlines():
        _, controllers, path = (line + "::").split(":")[:3]
        if controllers not in _CGROUP_FILES:
            continue
        limit_file, used_file, prefix = _CGROUP_FILES[controllers]
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts) + 1):
            folder = os.path.join(_CGROUPS, controllers, *parts[:depth])
            limit, used = (sensors.number(f"{folder}/{name}") for name in (limit_file, used_file))
            if limit is not None and used is not None:
                names = (f"{prefix}inactive_file", f"{prefix}active_file")
                cached = [sensors.table_entry(f"{folder}/memory.stat", n) or 0 for n in names]
                yield limit, limit - used + sum(cached)


def _status_bytes(name: str) -> Optional[int]:
    kilobytes = sensors.table_entry("/proc/self/status", name)
    return None if kilobytes is None else 1024 * kilobytes


def can_take(size: int) -> bool:
    try:
        mmap.mmap(-1, size).close()
    except (OSError, OverflowError):
        return False
    return size <= (available() or size)


def peak() -> int:
    highest = _status_bytes("VmHWM")
    if highest is not None:
        return highest
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release() -> None:
    """Returns freed memory to the system. glibc would keep what a closed interpreter used."""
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
