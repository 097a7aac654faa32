"""Gets the peaks that a case's rows need: from the cache, or else from small kernels."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from jaxprof import turns
from jaxprof.analysis.roofline import arithmetic_of, bytes_per_s, flops_per_s
from jaxprof.backends.protocol import Progress
from jaxprof.cache_folder import cache_folder, is_intact, seal
from jaxprof.results.profile import Case, most
from jaxprof.results.resources import Bandwidth, Peaks

# A layer is held against a kernel of about its own size, which lies in the same cache. No kernel is
# larger than the model's largest layer, so none needs more memory than that.
_SIZES = tuple(2**20 * 4**step for step in range(5))
# A layer's bytes are a count of its arrays, and it may move somewhat fewer.
_BYTES_MARGIN = 1.25
_RATES = "rates.json"


class PeakKernels(Protocol):
    """A back end's small kernels. Each measurement is None where the device cannot run it."""

    @property
    def identity(self) -> Sequence[object]:
        """All that the peaks depend on."""

    @property
    def least_size(self) -> int:
        """The fewest bytes to move. A smaller kernel shows the cost of a call, not bandwidth."""

    def flops_per_s(self, dtype: str) -> float | None: ...

    def bytes_per_s(self, size: int) -> float | None: ...


def peaks_for(case: Case, kernels: PeakKernels, progress: Progress) -> Peaks:
    reached: dict[str, float] = {}
    for row in case.rows:
        if row.flops and (dtype := arithmetic_of(row)):
            reached[dtype] = max(reached.get(dtype, 0), flops_per_s(row) or 0)
    largest = max((row.bytes or 0) // (row.calls or 1) for row in case.rows)
    sizes = [s for s in _SIZES if kernels.least_size <= s <= max(largest, kernels.least_size)]

    entry = _entry_for(kernels)
    known = _read(entry)
    # A layer that beats the peak shows that the peak was measured while the machine was busy.
    dtypes = [dtype for dtype, rate in reached.items() if known.get(dtype, -1) < rate]
    doubted = [
        size for size in sizes if _BYTES_MARGIN * known.get(str(size), -1) < _rate_at(size, case)
    ]
    wanted = {dtype: partial(kernels.flops_per_s, dtype) for dtype in dtypes}
    wanted |= {str(size): partial(kernels.bytes_per_s, size) for size in doubted}
    for done, (key, measure) in enumerate(wanted.items()):
        progress("Measuring the device's peak rates", done / len(wanted))
        turns.pass_on()
        if rate := measure():
            known[key] = max(known.get(key, 0), float(round(rate)))
    if wanted and entry:
        with suppress(OSError):
            entry.mkdir(exist_ok=True)
            (entry / _RATES).write_text(json.dumps(known))
            seal(entry)
    return Peaks(
        {dtype: known[dtype] for dtype in reached if dtype in known},
        [Bandwidth(size, known[str(size)]) for size in sizes if str(size) in known],
    )


def _rate_at(size: int, case: Case) -> float:
    """The highest bandwidth among the layers that move at least `size` bytes in a call.

    Those layers are too large for a nearer cache.
    """
    rates = [bytes_per_s(row) for row in case.rows if (row.bytes or 0) >= size * (row.calls or 1)]
    return most(rates) or 0.0


def _entry_for(kernels: PeakKernels) -> Path | None:
    folder = cache_folder("peaks")
    if folder is None:
        return None
    return folder / hashlib.sha256(repr(kernels.identity).encode()).hexdigest()[:32]


def _read(entry: Path | None) -> dict[str, float]:
    with suppress(OSError, ValueError):  # Another run may be writing the entry.
        if entry and is_intact(entry):
            return dict(json.loads((entry / _RATES).read_bytes()))
    return {}
