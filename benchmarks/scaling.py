"""Time and memory at ten times the usual number of layers, samples and trace events."""

from collections.abc import Iterator

from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import HERE, command

# At a fixed number of samples, so that the time budget hides nothing.
_CHAIN = [f"{HERE / 'chains.py'}:Chain", "--input", "8x64", "--runs", "25"]
_SCAN = [f"{HERE / 'chains.py'}:Recurrent", "--input", "8x64", "--runs", "25"]
_TRIALS = {
    "1,000 layers / 100, equal": ([*_CHAIN, "--arg", "layers={}"], 100),
    "1,000 layers / 100, all different": (
        [*_CHAIN, "--arg", "distinct=True", "--arg", "layers={}"],
        100,
    ),
    "500 samples / 50, `squeezenet`": (["squeezenet", "--runs", "{}"], 50),
    "Trace events of 5,000 steps / 500": ([*_SCAN, "--arg", "steps={}"], 500),
}


def scaling() -> Iterator[Figure]:
    """Three pairs from cold, with 25 samples unless those are what grows. The layers are a chain of
    dense ones and ReLUs, and the events come from a scan of one, three in each step.
    """
    for name, (arguments, usual) in _TRIALS.items():
        pairs = [
            [
                command("layers", *arguments[:-1], arguments[-1].format(count), folder=folder)
                for count, folder in zip((10 * usual, usual), folders(2), strict=True)
            ]
            for _ in range(3)
        ]
        yield ratio_of(f"{name}: time", [(a.seconds, b.seconds) for a, b in pairs], 12, "s")
        sizes = [(a.peak_bytes / 1e9, b.peak_bytes / 1e9) for a, b in pairs]
        yield ratio_of(f"{name}: memory", sizes, 12, "GB")
