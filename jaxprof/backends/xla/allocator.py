"""Keeps the C allocator from giving memory back to the system between calls of a model."""

import numpy as np

# glibc maps a larger block afresh each time, whatever has been freed before.
_LARGEST_KEPT = 32 * 2**20 - 2**16


def keep_freed_memory() -> None:
    """Keeps the C allocator from giving memory back to the system between calls of a model.

    Once glibc has freed a block, it keeps twice that much, as it does in any long job. Until then,
    whether a call must fault its memory in again depends on what else is on the heap. The
    profiler's own allocations would decide that, for traced and untraced calls differently.
    """
    np.empty(_LARGEST_KEPT, np.uint8)
