"""How right the roofline and the memory columns are, and what a sweep costs."""

from collections.abc import Iterator

from benchmarks.figure import Figure, folders, known, ratio_of
from benchmarks.processes import HERE, command, measured
from jaxprof.analysis.roofline import Roofline
from jaxprof.sources.catalog import BUILT_INS

_BATCHES = ("1", "2", "3", "4", "6", "8", "12", "16")


def peaks() -> Iterator[Figure]:
    """One cold run of each network: all eight on XLA, and two or three in other settings."""
    settings = {
        "XLA": (BUILT_INS, ["--no-in-model"]),
        "XLA in bfloat16": (["squeezenet", "vit"], ["--no-in-model", "--dtype", "bfloat16"]),
        "TFLite": (["squeezenet", "resnet50", "vit"], ["--device", "tflite"]),
        "TFLite in int8": (
            ["squeezenet", "resnet50"],
            ["--device=tflite", "--quantize=int8"],
        ),
    }
    for setting, (networks, options) in settings.items():
        shares = {}
        for network, folder in zip(networks, folders(len(networks)), strict=True):
            case = measured(network, *options, folder=folder)
            for row in case.rows:
                if share := Roofline(case).place_of(row).compute_share:
                    shares[f"`{network}` {row.layer}"] = share
        highest = max(shares, key=shares.__getitem__)
        name = f"Highest share of the compute peak, {setting}"
        yield Figure(name, shares[highest], 1.1, f"{highest}, of {len(shares):,} layers")


def temporaries() -> Iterator[Figure]:
    """A layer that takes the argmin of a 5,000×5,000 product."""
    for folder in folders(1):
        case = measured(f"{HERE / 'chains.py'}:Gram", "--input", "5000x16", folder=folder)
    found = known(case.rows[0].temp_bytes)
    name = "A layer's temporaries against its 100 MB intermediate"
    yield Figure(name, abs(found / 1e8 - 1), 0.1, f"{found / 1e6:.1f} MB")


def sweep() -> Iterator[Figure]:
    """SqueezeNet at eight batches from cold, in one command and in eight; three pairs. Most of a
    case's time is compiling and measuring, which a sweep cannot save.
    """
    seconds, peak_gb = [], []
    for together, apart in zip(folders(3), folders(3), strict=True):
        swept = command("layers", "squeezenet", "--batch", ",".join(_BATCHES), folder=together)
        singles = [command("layers", "squeezenet", "--batch", n, folder=apart) for n in _BATCHES]
        seconds.append((swept.seconds, sum(each.seconds for each in singles)))
        peak_gb.append((swept.peak_bytes / 1e9, singles[-1].peak_bytes / 1e9))
    yield ratio_of("Peak memory, a sweep of eight batches / its largest case", peak_gb, 1.2, "GB")
    yield ratio_of("A sweep of eight batches / eight commands", seconds, 1, "s")


def swept_weights() -> Iterator[Figure]:
    """Two pairs of commands, for a model that holds its weights."""
    model, peak_gb = f"{HERE / 'chains.py'}:with_weights", []
    for together, apart in zip(folders(2), folders(2), strict=True):
        swept = command("layers", model, "--sweep", "width=3584,3712,...,4096", folder=together)
        largest = command("layers", model, "--arg", "width=4096", folder=apart)
        peak_gb.append((swept.peak_bytes / 1e9, largest.peak_bytes / 1e9))
    yield ratio_of("Peak memory, a sweep of five widths / its largest case", peak_gb, 1.2, "GB")
