"""What the command costs, and how its times alone agree with a hand-written loop's."""

import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jaxprof
from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import HERE, command, python
from jaxprof.analysis.trust import STEADY_ALLOCATOR

BY_HAND = HERE / "by_hand.py"


def speed() -> Iterator[Figure]:
    """Five pairs of fresh processes with default settings, so jaxprof measures both columns and the
    loop one. "From cold" has an empty compilation cache. The hand-written loop takes as many
    samples as jaxprof took. Much of its time goes into compiling the initialiser, which jaxprof
    avoids.
    """
    pairs: dict[str, list[tuple[float, float]]] = {"from cold": [], "run again": []}
    for folder in folders(5):
        for found in pairs.values():
            ours = command("layers", "squeezenet", folder=folder)
            samples = jaxprof.load(logdir=folder / "traces").cases[0].whole_model.samples
            theirs = python(BY_HAND, "squeezenet", str(samples), folder=folder)
            found.append((ours.seconds, theirs.seconds))
    for (name, found), target in zip(pairs.items(), (1.0, 0.5), strict=True):
        yield ratio_of(f"`layers squeezenet` {name} / the hand-written loop", found, target, "s")


def agreement() -> Iterator[Figure]:
    """jaxprof's times alone and a hand-written loop's alternate in one process, and a layer's ratio
    is the median over the turns. The control is the largest difference between the loop's own odd
    and even turns, so it shows the noise, on half as many pairs.
    """
    trials: Sequence[tuple[str, str, str, dict[str, str]]] = (
        ("squeezenet", "25", "25", {}),
        ("vgg16", "13", "10", {}),
        ("vgg16", "13", "10", STEADY_ALLOCATOR),
    )
    for network, turns, samples, settings in trials:
        with tempfile.TemporaryDirectory() as folder:
            done = python(
                "-m",
                "benchmarks.in_turn",
                network,
                turns,
                samples,
                folder=Path(folder),
                settings=settings,
            )
        ours, theirs = zip(*json.loads(done.output), strict=True)
        layers = [name for name in ours[0] if statistics.median(t[name] for t in theirs) > 1]
        differences = _differences(layers, ours, theirs)
        control = max(map(abs, _differences(layers, theirs[1::2], theirs[::2]).values()))
        worst = max(layers, key=lambda name: abs(differences[name]))
        within = sum(abs(difference) <= 0.1 for difference in differences.values())
        yield Figure(
            f"Largest difference from the loop, `{network}` layers above 1 ms"
            + (", steady allocator" if settings else ""),
            abs(differences[worst]),
            0.1,
            f"{worst} {differences[worst]:+.1%}; {within} of {len(layers)} within 10%; "
            f"control {control:.1%}",
        )


def _differences(
    layers: Sequence[str], ours: Sequence[dict[str, float]], theirs: Sequence[dict[str, float]]
) -> dict[str, float]:
    turns = list(zip(ours, theirs, strict=False))
    return {name: statistics.median(a[name] / b[name] for a, b in turns) - 1 for name in layers}


def memory() -> Iterator[Figure]:
    """Peak resident memory, in three pairs. The baseline runs once with constant weights, which is
    the leanest way, since `init` has large temporaries.
    """
    pairs: dict[str, list[tuple[float, float]]] = {"init": [], "lean": []}
    for folder in folders(3):
        ours = command("layers", "vgg16", folder=folder)
        for way, found in pairs.items():
            theirs = python(HERE / "run_once.py", way, folder=folder)
            found.append((ours.peak_bytes / 1e9, theirs.peak_bytes / 1e9))
    name = "Peak memory, `layers vgg16` / running it once"
    yield ratio_of(f"{name}, with `init`", pairs["init"], 1.5, "GB")
    yield ratio_of(f"{name}, with constant weights", pairs["lean"], 1.5, "GB")


def start_up() -> Iterator[Figure]:
    """Nine pairs, with five SqueezeNet runs in the log folder."""
    for folder in folders(1):
        for _ in range(5):
            command("layers", "squeezenet", folder=folder)
        for name in ("--help", "show", "runs"):
            pairs = [
                (
                    command(name, folder=folder).seconds,
                    python("-c", "import jax", folder=folder).seconds,
                )
                for _ in range(9)
            ]
            yield ratio_of(f"`{name}` / `import jax`", pairs, 1.0, "s")
