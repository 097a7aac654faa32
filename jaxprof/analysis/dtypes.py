"""The one dtype that stands for a case whose layers have several."""

import math
from collections import Counter
from collections.abc import Sequence

from jaxprof.results.profile import Row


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
