"""The time and the memory that a log folder of 1,000 runs costs."""

import gzip
from collections.abc import Iterator
from itertools import cycle

from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import HERE, command
from jaxprof.results.store import RUN_FILE, RunStore

_RUNS = 1000
_RECORDED = HERE.parent / "tests" / "data"


def many_runs() -> Iterator[Figure]:
    """Half are a default run of SqueezeNet, and half the runs of each kind that the tests pin."""
    earlier = cycle(gzip.decompress(x.read_bytes()) for x in sorted(_RECORDED.glob("runs/*.gz")))
    for folder in folders(1):
        command("layers", "squeezenet", folder=folder)
        store = RunStore(folder / "traces")
        measured = (store.folder(store.ids()[0]) / RUN_FILE).read_bytes()
        for number in range(1, _RUNS):
            (own := store.folder(f"20200101-{number:06}-0000")).mkdir()
            (own / RUN_FILE).write_bytes(next(earlier) if number % 2 else measured)
        size = sum(file.stat().st_size for file in folder.rglob(RUN_FILE))
        for arguments in (["runs"], ["show", "previous"]):
            runs = [command(*arguments, folder=folder) for _ in range(5)]
            name = f"`{' '.join(arguments)}` with {_RUNS:,} runs, of {size / 1e6:.0f} MB in all,"
            yield ratio_of(f"{name} / 2 s", [(run.seconds, 2.0) for run in runs], 1, "s")
            peaks = [(run.peak_bytes / 1e6, 100) for run in runs]
            yield ratio_of(f"{name} / 100 MB", peaks, 1, "MB")
