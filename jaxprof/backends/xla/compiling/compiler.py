"""Compiles pieces of a graph: equal ones once, all in parallel, and before any timing."""

import threading
import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax

from jaxprof.backends.xla.compiling.cache import caching_compilations
from jaxprof.backends.xla.devices import Device
from jaxprof.graph import internals
from jaxprof.graph.cut import cut
from jaxprof.graph.layers import Piece
from jaxprof.graph.ops import nested_ops
from jaxprof.graph.shard_maps import function_of
from jaxprof.graph.shardings import shape_on_mesh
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
    compiled: Any = None  # JAX's own `Compiled`
    lowered: Any = None


@dataclass(frozen=True, eq=False)
class CompileJob:
    """A function to compile, which takes and donates what its piece does."""

    piece: Piece
    function: Callable[..., list[Any]] | None = None  # if not the piece's own `evaluate`
    options: Mapping[str, Any] = field(default_factory=dict)  # for XLA
    is_local: bool = False  # whether to run on one device, even if the case has a mesh
    is_cached: bool = True  # False if the time that compiling takes is to be measured

    def signature(self, device: Device) -> Hashable:
        if self.function or self.is_local:
            return self
        arrays = (*self.piece.inputs, *self.piece.outputs) if device.shardings else ()
        cuts = tuple(op.shortening[:3] for op in nested_ops(self.piece.ops) if op.shortening)
        return self.piece.signature, cuts, *self.options.items(), *map(device.sharding_of, arrays)


def compile_one(job: CompileJob, device: Device) -> Executable:
    return compile_all([job], device, lambda _: None)[job]


def compile_all(
    jobs: Sequence[CompileJob], device: Device, on_progress: Callable[[float], None]
) -> dict[CompileJob, Executable]:
    first_alike: dict[Hashable, CompileJob] = {}
    compiled_as = {job: first_alike.setdefault(job.signature(device), job) for job in jobs}
    futures: dict[CompileJob, Future[Executable]] = {}
    this_thread = threading.local()

    def on_event(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            this_thread.hit = True

    def finish(job: CompileJob, jitted: Any, lowered: Any, lowering_s: float) -> Executable:
        this_thread.hit, start = False, time.perf_counter()
        compiled = lowered.compile()
        seconds = lowering_s + time.perf_counter() - start
        # With jax 0.10, a compiled function refuses the layout of int4 and its like.
        run = jitted if any(value.is_packed for value in job.piece.inputs) else compiled
        compile_ms = round(seconds * 1000, 3)
        return Executable(
            run=run,
            compile_ms=compile_ms,
            from_cache=this_thread.hit,
            memory=memory_of(compiled),
            compiled=compiled,
            lowered=lowered,
        )

    if len(first_alike) > 1:
        _start_llvm(device.jax_device)
    pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
    jax.monitoring.register_event_listener(on_event)
    try:
        with caching_compilations() if all(x.is_cached for x in jobs) else nullcontext():
            # Lowering holds Python's lock and compiling does not, so only compiling is shared out.
            for job in first_alike.values():
                start = time.perf_counter()
                lowered = _lower(job, device)
                futures[job] = pool.submit(finish, job, *lowered, time.perf_counter() - start)
                if device.platform == "gpu" and len(futures) == 1:
                    # The first job is the whole model. If a layer autotuned the same convolution
                    # meanwhile, XLA could keep that winner for all later versions of the model.
                    # XLA's log line `Delay kernel timed out` is about the autotuner's own trials.
                    futures[job].result()
                on_progress(len(futures) / len(first_alike) / 2)
            for done, future in enumerate(futures.values(), start=1):
                future.result()
                on_progress(0.5 + done / len(futures) / 2)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        jax.monitoring.unregister_event_listener(on_event)
    return {job: futures[alike].result() for job, alike in compiled_as.items()}


@cache
def _start_llvm(device: Any) -> None:
    """jaxlib 0.12.1 can crash in LLVM's options if its first compile runs beside another."""
    shape = jax.ShapeDtypeStruct((2,), "float32", sharding=internals.only_on(device))
    jax.jit(lambda x: x + x).lower(shape).compile()


def _lower(job: CompileJob, device: Device) -> tuple[Any, Any]:
    """The jitted function, and its lowered form."""
    piece, function = job.piece, job.function or function_of(job.piece)
    device = device.without_mesh if job.is_local else device
    here = internals.only_on(device.jax_device)
    shapes = [
        jax.ShapeDtypeStruct(shape_on_mesh(x), x.aval.dtype, sharding=here) for x in piece.inputs
    ]
    placed: dict[str, Any] = {"out_shardings": here}
    if shardings := device.shardings:
        shapes = list(map(shardings.argument, piece.inputs))
        placed["in_shardings"] = tuple(map(shardings.of, piece.inputs))
        placed["out_shardings"] = list(map(shardings.of, piece.outputs)) or None
    if device.threads:
        # XLA splits work by threads. Its cache ignores the threads, but heeds the function's name.
        renamed: Any = partial(function)
        renamed.__name__ = f"{function.__name__}_{device.threads}"
        function = renamed
    jitted = jax.jit(
        function,
        **placed,
        donate_argnums=range(piece.donated),
        keep_unused=True,
        compiler_options=dict(job.options),
    )
    with device.mesh_context(), warnings.catch_warnings():
        # The user has had this warning from their own program.
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return jitted, jitted.lower(*shapes)


def memory_of(compiled: Any) -> Memory | None:
    found = compiled.memory_analysis()
    if found is None:
        return None
    donated = found.alias_size_in_bytes
    outputs = found.output_size_in_bytes - donated
    return Memory(found.argument_size_in_bytes, outputs, found.temp_size_in_bytes, donated=donated)


def piece_of(function: Callable[..., Any], *shapes: Sequence[int], dtype: str = "float32") -> Piece:
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return cut(internals.trace(function, *arguments), 0).whole
