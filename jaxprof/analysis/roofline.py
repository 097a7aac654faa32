"""Holds each layer against what its device can do. See docs/reading-the-table.md."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxprof.results.profile import Case, Row
from jaxprof.results.timing import Timing

COMPUTE, MEMORY, LAUNCH = "compute", "memory", "launch"
# Good kernels reach half of the roofline, and hardly any reaches all of it.
FAR_BELOW = 0.5


@dataclass(frozen=True)
class RooflinePoint:
    """Where a layer is under the roofline. None is unknown."""

    flops_per_byte: float | None = None
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    compute_share: float | None = None  # of the peak for its dtype
    bandwidth_share: float | None = None
    bound: str | None = None

    @property
    def share(self) -> float | None:
        """The time that the peaks allow, as a part of the time that the layer takes."""
        if self.compute_share is None or self.bandwidth_share is None:
            return None
        return max(self.compute_share, self.bandwidth_share)


class Roofline:
    def __init__(self, case: Case) -> None:
        self._peaks = case.peaks
        # On a GPU, a row's time is the device's own. What a launch adds shows in the whole model.
        self._launch_ms = 0.0
        if case.is_on_gpu and case.model_ms and case.busy_ms and case.launches:
            waiting_ms = case.model_ms - case.busy_ms - (case.dispatch_floor.median_ms or 0)
            self._launch_ms = waiting_ms / case.launches

    def place_of(self, row: Row) -> RooflinePoint:
        if not row.is_layer:
            return RooflinePoint()
        row = on_one_device(row)
        intensity = row.flops / row.bytes if row.flops is not None and row.bytes else None
        if not row.own_ms:
            return RooflinePoint(flops_per_byte=intensity)
        flop_rate, byte_rate = flops_per_s(row), bytes_per_s(row)
        peak = bandwidth = None
        if self._peaks:
            peak = self._peaks.compute(arithmetic_of(row))
            bandwidth = self._peaks.bandwidth((row.bytes or 0) // (row.calls or 1))
        compute = flop_rate / peak if flop_rate and peak else None
        if row.flops == 0:
            compute = 0.0
        memory = byte_rate / bandwidth if byte_rate is not None and bandwidth else None

        launches = sum(kernel.launches for kernel in row.kernels) or row.calls or 1
        bound = None
        if row.on_floor or row.own_ms < launches * self._launch_ms:
            bound = LAUNCH
        elif compute is not None and memory is not None:
            bound = COMPUTE if compute > memory else MEMORY
        return RooflinePoint(
            flops_per_byte=intensity,
            flops_per_s=flop_rate,
            bytes_per_s=byte_rate,
            compute_share=compute,
            bandwidth_share=memory,
            bound=bound,
        )


def on_one_device(row: Row) -> Row:
    """The row with one device's work, and with its time without communication."""
    if row.device_flops is not None or row.device_bytes is not None:
        row = replace(row, flops=row.device_flops, bytes=row.device_bytes)
    if row.comm_ms:  # The time alone holds the collectives too.
        return replace(row, alone=Timing(), in_model_ms=row.compute_ms, comm_ms=None, on_floor=None)
    return row


def arithmetic_of(row: Row) -> str | None:
    """The dtype of the row's arithmetic. A dynamically quantised op multiplies integers."""
    if {row.weight_dtype, row.compute_dtype} & {"int8", "uint8"}:
        return "int8"
    return row.compute_dtype


def flops_per_s(row: Row) -> float | None:
    return _per_second(row.flops, row.own_ms)


def bytes_per_s(row: Row) -> float | None:
    return _per_second(row.bytes, row.own_ms)


def _per_second(amount: int | None, milliseconds: float | None) -> float | None:
    return 1000 * amount / milliseconds if amount is not None and milliseconds else None


def main_dtype(rows: Sequence[Row]) -> str | None:
    """The dtype of most matmuls and convolutions, by FLOPs, or else of most of the model's work.

    Work on the weights alone does not grow with the batch, and would split a sweep in two.
    """
    model = [row for row in rows if not row.is_update]
    work: Counter[str | None] = Counter()
    heavy = [row for row in model if row.mnk and row.flops != 0]
    for row in heavy or model:
        # Until a loop's calls are counted, the FLOPs of one call must do.
        work[row.compute_dtype] += row.flops or (2 * math.prod(row.mnk) if row.mnk else 0)
    return max(work, key=work.__getitem__, default=None)
