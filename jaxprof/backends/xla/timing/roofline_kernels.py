"""The small kernels that show what one of JAX's devices can do."""

import os
import platform
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprof.backends.xla.compiling.compiler import CompileJob, compile_one, piece_of
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.profiling.recorder import ProfilerError, recording
from jaxprof.backends.xla.timing.alone import DEVICE_CLOCK_PLATFORMS, busy_times_ms
from jaxprof.backends.xla.timing.feed import place
from jaxprof.graph import cost
from jaxprof.graph.layers import Piece
from jaxprof.results.machine import usable_cores

# A larger kernel gains nothing once a call takes this long.
_LONG_ENOUGH_S = 0.002
# The best of many short calls finds the moments in which nothing else had the machine.
_COMPUTE_S, _MEMORY_S, _FEWEST_CALLS = 0.15, 0.03, 3
# An accelerator's calls are queued, which hides the wait for each.
_QUEUED_CALLS = 8
# A kernel that moves less shows the cost of a call, and not the bandwidth.
_LEAST_CPU_BYTES, _LEAST_ACCELERATOR_BYTES = 2**20, 2**28
_ROW = 1024


class XlaKernels:
    def __init__(self, device: Device) -> None:
        self._device, self._is_cpu = device, device.platform == "cpu"
        self.least_size = _LEAST_CPU_BYTES if self._is_cpu else _LEAST_ACCELERATOR_BYTES
        self.identity: Sequence[object] = (
            *(platform.node(), device.label, device.name, jax.__version__),
            (device.threads or usable_cores()) if self._is_cpu else None,
            os.environ.get("XLA_FLAGS"),
            jax.config.values["jax_default_matmul_precision"],
        )

    def flops_per_s(self, dtype: str) -> float | None:
        if not jnp.issubdtype(dtype, jnp.floating):
            return None

        def matmul(scale: int) -> Piece:
            shape = (512 * scale, 512 * scale)
            return piece_of(jnp.dot, shape, shape, dtype=dtype)

        def convolution(scale: int) -> Piece:
            shapes = (scale**3, 28, 28, 128), (3, 3, 128, 256)
            return piece_of(_convolve, *shapes, dtype=dtype)

        rates = [self._best_of(matmul, (1, 2, 4, 8, 16)), self._best_of(convolution, (1, 2, 4, 8))]
        return max(rates) or None

    def bytes_per_s(self, size: int) -> float | None:
        rows = size // (4 * _ROW)
        read = piece_of(jnp.dot, (rows, _ROW), (_ROW,))
        read_and_write = piece_of(lambda x: x + 1, (rows // 2, _ROW))
        times = [self._time_kernel(piece, _MEMORY_S) for piece in (read, read_and_write)]
        return max((size / seconds for seconds in times if seconds), default=None)

    def _best_of(self, kernel: Callable[[int], Piece], scales: Sequence[int]) -> float:
        best = 0.0
        for scale in scales:
            piece = kernel(scale)
            if not (seconds := self._time_kernel(piece, _COMPUTE_S)):
                break
            best = max(best, (cost.flops(piece.ops) or 0) / seconds)
            if seconds > _LONG_ENOUGH_S and (scale > 1 or seconds > 4 * _LONG_ENOUGH_S):
                break
        return best

    def _time_kernel(self, piece: Piece, budget_s: float) -> float | None:
        try:
            run = compile_one(CompileJob(piece), self._device).run
            arrays = [place(np.ones(v.shape, v.aval.dtype), v, self._device) for v in piece.inputs]
            call = partial(run, *arrays)
            jax.block_until_ready(call())
            by_host = self._by_host_clock(call, budget_s)
            return self._by_device_clock(call) or by_host
        except (RuntimeError, MemoryError):  # Too large, or a dtype that the device lacks.
            return None

    def _by_host_clock(self, call: Callable[[], list[Any]], budget_s: float) -> float:
        calls = 1 if self._is_cpu else _QUEUED_CALLS
        times: list[float] = []
        while len(times) < _FEWEST_CALLS or sum(times) < budget_s:
            start = time.perf_counter()
            for _ in range(calls):
                (output,) = call()
            output.block_until_ready()
            times.append(time.perf_counter() - start)
        return min(times) / calls

    def _by_device_clock(self, call: Callable[[], list[Any]]) -> float | None:
        """Times by the same clock as the layers, which leaves out launches and other programs."""
        if self._device.platform not in DEVICE_CLOCK_PLATFORMS:
            return None
        try:
            with recording(self._device) as traced:
                for _ in range(_QUEUED_CALLS):
                    with traced.mark():
                        jax.block_until_ready(call())
            return min(busy_times_ms(traced.calls())) / 1000
        except ProfilerError:
            return None


def _convolve(image: Any, kernel: Any) -> Any:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(image, kernel, (1, 1), "SAME", dimension_numbers=layout)
