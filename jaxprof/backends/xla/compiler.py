"""Compiles pieces of a graph: equal ones once, all in parallel, and before any timing."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from jaxprof.backends.xla.cache import caching_compilations
from jaxprof.backends.xla.devices import Device
from jaxprof.graph import internals
from jaxprof.graph.cut import cut
from jaxprof.graph.layers import Piece
from jaxprof.results.machine import usable_cores
from jaxprof.results.resources import Memory

# Each compilation holds memory of its own, and lowering cannot keep more threads than this fed.
_MOST_THREADS = 8


@dataclass(frozen=True)
class Executable:
    run: Callable[..., list[Any]]
    compile_ms: float
    from_cache: bool
    memory: Memory | None = None


def compile_pieces(
    pieces: Sequence[Piece],
    device: Device,
    on_progress: Callable[[float], None],
    functions: Mapping[Piece, Callable[..., list[Any]]] | None = None,
    options: Mapping[str, str] | None = None,
) -> dict[Piece, Executable]:
    """`functions` take the place of those pieces' own `evaluate`, and `options` are for XLA."""
    first_alike: dict[Hashable, Piece] = {}
    stand_ins = {piece: first_alike.setdefault(piece.signature, piece) for piece in pieces}
    jobs: dict[Piece, Future[Executable]] = {}
    this_thread = threading.local()

    def on_event(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            this_thread.hit = True

    def finish(lowered: Any, lowering_s: float) -> Executable:
        this_thread.hit, start = False, time.perf_counter()
        compiled = lowered.compile(dict(options) if options else None)
        seconds = lowering_s + time.perf_counter() - start
        return Executable(compiled, round(seconds * 1000, 3), this_thread.hit, _memory_of(compiled))

    pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
    jax.monitoring.register_event_listener(on_event)
    try:
        with caching_compilations():
            # Lowering holds Python's lock and compiling does not, so only compiling is shared out.
            for piece in first_alike.values():
                start = time.perf_counter()
                lowered = _lower(piece, (functions or {}).get(piece, piece.evaluate), device)
                jobs[piece] = pool.submit(finish, lowered, time.perf_counter() - start)
                on_progress(len(jobs) / len(first_alike) / 2)
            for done, job in enumerate(jobs.values(), start=1):
                job.result()
                on_progress(0.5 + done / len(jobs) / 2)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        jax.monitoring.unregister_event_listener(on_event)
    return {piece: jobs[stand_in].result() for piece, stand_in in stand_ins.items()}


def _lower(piece: Piece, function: Callable[..., list[Any]], device: Device) -> Any:
    here = internals.only_on(device.jax_device)
    shapes = [jax.ShapeDtypeStruct(v.shape, v.aval.dtype, sharding=here) for v in piece.inputs]
    if device.threads:  # XLA splits work by threads. Its cache ignores that, and heeds the name.
        renamed: Any = partial(function)
        renamed.__name__, function = f"{function.__name__}_{device.threads}", renamed
    return jax.jit(function, out_shardings=here).lower(*shapes)


def _memory_of(compiled: Any) -> Memory | None:
    found = compiled.memory_analysis()
    if found is None:
        return None
    outputs = found.output_size_in_bytes - found.alias_size_in_bytes
    return Memory(found.argument_size_in_bytes, outputs, found.temp_size_in_bytes)


def piece_of(function: Callable[..., Any], *shapes: Sequence[int], dtype: str = "float32") -> Piece:
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return cut(internals.trace(function, *arguments), 0).whole
