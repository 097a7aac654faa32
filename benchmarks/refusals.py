"""How long a file that is past its limit takes to be refused."""

import os
from collections.abc import Iterator

from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import python

# Each one's command, first bytes, and limit.
_FILES = {
    "job.xplane.pb": ("import", b"\n", 2**31),
    "log.txt": ("import", b"Warming up\n" * 1000, 2**27),
    "run.json": ("show", b"{", 2**29),
    "model.tflite": ("layers", b"\0\0\0\0TFL3", 2**31),
}


def refusals() -> Iterator[Figure]:
    """A sparse file that is one byte past its limit; five processes, from start to exit."""
    for (name, (verb, start, most)), folder in zip(
        _FILES.items(), folders(len(_FILES)), strict=True
    ):
        (folder / name).write_bytes(start)
        os.truncate(folder / name, most + 1)
        runs = [python("-m", "jaxprof", verb, name, folder=folder, error="over") for _ in range(5)]
        pairs = [(run.seconds, 2.0) for run in runs]
        yield ratio_of(f"Refusing a `{name}` that is past its limit / 2 s", pairs, 1, "s")
