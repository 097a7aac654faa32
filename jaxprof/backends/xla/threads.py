"""Gives XLA's CPU back end a chosen number of threads."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from jaxprof.backends.xla.devices import Device
from jaxprof.errors import RequestError, plural
from jaxprof.graph import internals
from jaxprof.results.machine import usable_cores

_POOL_SIZE = "PJRT_NPROC"


def check_threads(count: int) -> None:
    if count > usable_cores():
        raise RequestError(
            f"XLA cannot have {count} threads on {plural(usable_cores(), 'core')}.",
            f"Pass --threads {usable_cores()} or fewer.",
        )


@contextmanager
def limited_to(device: Device, threads: int | None) -> Iterator[Device]:
    """XLA sizes its pools once, so each count gets a client of its own. On Linux it is also held
    to that many cores, since the compiler counts those, and the caller's thread works too.
    """
    if threads is None:
        yield device
        return
    with ExitStack() as restore:
        if hasattr(os, "sched_setaffinity"):  # It binds this thread, and those that it starts.
            cores = os.sched_getaffinity(0)
            restore.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, sorted(cores)[:threads])
        yield replace(device, jax_device=_cpu_with(threads), threads=threads)


@cache
def _cpu_with(threads: int) -> Any:
    previous = os.environ.get(_POOL_SIZE)
    os.environ[_POOL_SIZE] = str(threads)
    try:
        return internals.new_cpu_device()
    finally:
        del os.environ[_POOL_SIZE]
        os.environ.update({} if previous is None else {_POOL_SIZE: previous})
