"""How long a file that is past its limit takes to be refused."""

import os
from collections.abc import Iterator

from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import python, test_support
from jaxprof.importers.formats import MOST_ROWS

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
    yield from long_csv()


def long_csv() -> Iterator[Figure]:
    """The rows have all of jaxprof's columns, and there is one too many."""
    header, row, *_ = test_support("runs").small_run().render("csv").splitlines(keepends=True)
    for folder in folders(1):
        (folder / "run.csv").write_text(header + row * (MOST_ROWS + 1))
        arguments = ("-m", "jaxprof", "import", "run.csv")
        runs = [python(*arguments, folder=folder, error="rows") for _ in range(5)]
        name = f"Refusing a CSV of {MOST_ROWS + 1:,} rows"
        yield ratio_of(f"{name} / 2 s", [(run.seconds, 2.0) for run in runs], 1, "s")
        yield ratio_of(f"{name} / 100 MB", [(run.peak_bytes / 1e6, 100) for run in runs], 1, "MB")
