"""What --script costs beside a factory, and what `tune --script` gains for a job."""

import json
import statistics
from collections.abc import Iterator

from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import HERE, command, python

SCRIPT = str(HERE.resolve() / "without_jaxprof" / "depthwise_training.py")
_RUNS = 5


def script_step() -> Iterator[Figure]:
    """A small training script and its factory, from cold; five pairs. The script's own time is
    that of plain Python for three steps.
    """
    for name, options in (("summary", ["--format=csv"]), ("layers", ["--runs=5", "--no-save"])):
        pairs = []
        for folder in folders(_RUNS):
            own_s = python(SCRIPT, "--steps=3", folder=folder).seconds
            factory_s = command(name, f"{SCRIPT}:make", *options, folder=folder).seconds
            (cold := folder / "cold").mkdir()
            script_s = command(name, "--script", SCRIPT, *options, folder=cold).seconds
            pairs.append((script_s - factory_s, own_s))
        title = f"`{name} --script` less a factory's time / the script's own time to its step"
        yield ratio_of(title, pairs, 1, "s")


def tuned_script() -> Iterator[Figure]:
    """One search on a small training script, then five pairs of runs by its own clock. Each of
    100 states of the original goes through the tuned step, and the next loss is compared, since
    training amplifies rounding. The control is the worst of eight runs.
    """
    for folder in folders(1):
        command("tune", "--script", SCRIPT, "--emit", "faster.py", folder=folder)
        runs = [
            [json.loads(python(SCRIPT, *x, folder=folder).output) for x in ([], ["--tuned"])]
            for _ in range(_RUNS)
        ]
        errors = json.loads(python(SCRIPT, "--check", folder=folder).output)
    pairs = [[statistics.median(each["times_ms"]) for each in pair] for pair in runs]
    gain = ratio_of(
        "A depthwise job's step / after `tune --script`", [(a, b) for a, b in pairs], 3, "ms"
    )
    yield Figure(gain.name, gain.ratio, gain.target, gain.detail, is_minimum=True)
    name = "Its loss after a tuned step from the same state: the largest relative difference / 1e-4"
    detail = "{each_step:.0e}; {whole_run:.0e} over a whole run, and {control:.0e} for the control"
    yield Figure(name, errors["each_step"] / 1e-4, 1, detail.format(**errors))
