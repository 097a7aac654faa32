"""How often the gate is right, and what reading saved runs costs."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import jaxprof
from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import HERE, command, test_support

_PAIRS = 20
_MODEL = [f"{HERE / 'chains.py'}:Blocks", "--input", "256x384"]
_WIDER = "widened=1.3"


def gate() -> Iterator[Figure]:
    """Each pair is of two fresh processes, and no run is in two pairs of one figure."""
    alarms, hits, slowdowns = 0, 0, []
    for folder in folders(1):
        for _ in range(_PAIRS):
            base, same, slowed = (_run(folder, x) for x in ("widened=1", "widened=1", _WIDER))
            alarms += bool(jaxprof.compare(base, same, fail_above="10%").failures)
            found = jaxprof.compare(base, slowed, fail_above="10%")
            hits += any(failure.startswith("block3") for failure in found.failures)
            slowdowns += [
                row.changes[0].net_ratio or 0 for row in found.rows if row.layer == "block3"
            ]
    yield Figure("Gates that fire on an unchanged model", alarms, 1, f"of {_PAIRS} pairs")
    detail = f"of {_PAIRS} pairs; its time rose by {statistics.median(slowdowns) - 1:.0%}"
    yield Figure("Gates that miss a layer with 30% more work", _PAIRS - hits, 2, detail)


def _run(folder: Path, argument: str) -> jaxprof.Profile:
    command("layers", *_MODEL, "--arg", argument, folder=folder)
    return jaxprof.load(logdir=folder / "traces")


def reading() -> Iterator[Figure]:
    """Made-up runs with 36 samples a layer; three pairs."""
    commands = {"compare": ["a.json", "b.json"], "import": ["a.csv"], "report": ["a.json"]}
    for small, large in zip(folders(1), folders(1), strict=True):
        for folder, layers in ((small, 1000), (large, 10_000)):
            _write_runs(folder, layers)
        for name, files in commands.items():
            pairs = [
                (
                    command(name, *files, folder=large).seconds,
                    command(name, *files, folder=small).seconds,
                )
                for _ in range(3)
            ]
            yield ratio_of(f"`{name}`, 10,000 layers / 1,000", pairs, 12, "s")


def _write_runs(folder: Path, layers: int) -> None:
    times = {f"block{index // 10}/layer{index}": 1.0 + index % 7 for index in range(layers)}
    for seed, name in enumerate("ab"):
        run = test_support("runs").noisy_run(times, seed)
        (folder / f"{name}.json").write_text(run.render("json"))
        (folder / f"{name}.csv").write_text(run.render("csv"))


def report() -> Iterator[Figure]:
    """Made-up runs with 36 samples a layer. In Chromium, the time from the event to the next frame,
    nine times.
    """
    for folder in folders(1):
        command("layers", "squeezenet", folder=folder)
        command("report", folder=folder)
        size = (folder / "report.html").stat().st_size
        yield Figure("A SqueezeNet report / 2 MB", size / 2e6, 1, f"{size / 1000:.0f} kB")

        _write_runs(folder, 5000)
        command("report", "a.json", folder=folder)
        browsing = test_support("browser")
        with (
            browsing.chromium() as browser,
            browsing.opened(browser, folder / "report.html") as page,
        ):
            for name, action in _ACTIONS.items():
                times = [page.evaluate(_TIMED % action, f"layer{turn}") for turn in range(9)]
                label = f"{name} in a report of 5,000 rows / 100 ms"
                yield ratio_of(label, [(ms, 100) for ms in times], 1, "ms")


_ACTIONS = {
    "A search": "const box = one('input'); box.value = text; box.dispatchEvent(new Event('input'))",
    "A sort": "const box = one('input'); box.value = ''; box.dispatchEvent(new Event('input')); "
    "await painted(); start = performance.now(); one('th.name button').click()",
}
_TIMED = """async (text) => {
    const one = (selector) => document.querySelector(`#layers ${selector}`);
    const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    one('input').scrollIntoView();
    await painted();
    let start = performance.now();
    %s;
    await painted();
    return performance.now() - start;
}"""
