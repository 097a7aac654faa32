"""Judging on a folder of pictures: what `tune --min-agreement` writes, and what many cost."""

import json
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import HERE, command

# The colour photographs in the wheels of scikit-image and scikit-learn.
_PHOTOGRAPHS = (
    *("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"),
    *("china.jpg", "flower.jpg"),
)
_UNSEEN = 500
# How many pictures tune gets, and its limits. Where int8 is no faster, only the last needs it.
_SEARCHES = {
    "95": (400, "--min-agreement 95% --time 4m"),
    "99": (800, "--min-agreement 99% --time 6m"),
    "small": (400, "--min-agreement 95% --max-memory 120MB --time 6m"),
}
_TINY = """
import flax.linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(10)(nn.relu(nn.Conv(8, (4, 4), 4)(x)).reshape(len(x), -1))
"""


def _photographs(folder: Path) -> list[Any]:
    download = ["-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run(
        [sys.executable, *download, "scikit-image", "scikit-learn"], cwd=folder, check=True
    )
    found = {}
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.namelist():
                if (name := Path(member).name) in _PHOTOGRAPHS:
                    found[name] = Image.open(archive.open(member)).convert("RGB")
    return [found[name] for name in _PHOTOGRAPHS]


def _write_crops(photographs: list[Any], folder: Path, count: int, side: int, seed: int) -> None:
    """Squares of 30% to 100% of a photograph's shorter side, half of them mirrored."""
    generator = np.random.default_rng(seed)
    folder.mkdir()
    for number in range(count):
        photograph = photographs[generator.integers(len(photographs))]
        size = generator.uniform(0.3, 1) * min(photograph.size)
        left, top = (generator.uniform(0, length - size) for length in photograph.size)
        crop = photograph.resize((side, side), box=(left, top, left + size, top + size))
        if generator.integers(2):
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        crop.save(folder / f"{number}.jpg", quality=92)


def _classes_in_interpreter(file: Path, images: list[Any]) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(file)).get_signature_runner()
    detail = runner.get_input_details()["input_0"]
    scale, zero = detail["quantization"]
    fed = (np.clip(np.round(x / scale) + zero, -128, 127) if scale else x for x in images)
    return np.array([runner(input_0=x.astype(detail["dtype"]))["output_0"].argmax() for x in fed])


def shipped_resnet(*limits: str) -> Iterator[Figure]:
    """`tune` gets 400 crops, or 800 at 99%, of seven photographs that scikit-image and
    scikit-learn ship. A plain interpreter evaluates its file on 500 other crops of those
    photographs. The target is the low end of `tune`'s interval. Takes some of the searches, as
    in `shipped_resnet:95`.
    """
    import jax

    from benchmarks import trained_resnet
    from jaxprof.results.quality import share_estimate

    for folder in folders(1):
        photographs = _photographs(folder)
        _write_crops(photographs, folder / "unseen", _UNSEEN, 224, seed=1)
        shutil.copy(HERE / "trained_resnet.py", folder / "net.py")
        pictures = map(Image.open, sorted((folder / "unseen").iterdir()))
        images = [trained_resnet.preprocess(picture)[None] for picture in pictures]
        model = jax.jit(trained_resnet.make()[0])
        in_float = np.array([model(x).argmax() for x in images])
        for limit in limits or _SEARCHES:
            count, wanted = _SEARCHES[limit]
            _write_crops(photographs, folder / limit, count, 224, seed=0)
            options = f"--device tflite --data {limit} --preprocess net.py:preprocess"
            options += f" {wanted} --emit net.tflite --format json"
            done = command("tune", "net.py:make", *options.split(), folder=folder)
            result = json.loads(done.output)
            for each in result["candidates"]:
                share = (each["quality"] or {}).get("agreement") or {}
                facts = each["change"], each["speedup"], share.get("value"), each["reason"]
                print(*facts, sep="; ", file=sys.stderr)
            original = result["original"]
            best = result["best"] or original | {"change": "the original"}
            stated = best["quality"]["agreement"]
            same = _classes_in_interpreter(folder / "net.tflite", images) == in_float
            found = share_estimate(int(same.sum()), len(same))
            detail = (
                f"{found.low:.1%} to {found.high:.1%}; tune stated {stated['value']:.1%} "
                f"({stated['low']:.1%} to {stated['high']:.1%}). {best['change']}: "
                f"{best['time_ms']:.1f} ms against {original['time_ms']:.1f} ms, "
                f"{best['file_bytes'] / 1e6:.1f} MB against {original['file_bytes'] / 1e6:.1f} MB; "
                f"tune took {done.seconds:.0f} s"
            )
            name = f"ResNet-18, {wanted}: agreement on {len(same)} unseen pictures"
            yield Figure(name, found.value, round(stated["low"], 3), detail, is_minimum=True)


def many_pictures() -> Iterator[Figure]:
    """`convert` calibrates and evaluates a tiny network on a folder of 96-pixel crops. int8 is
    calibrated on all of the pictures and judged on all, so both must stream.
    """
    for folder in folders(1):
        photographs, runs = _photographs(folder), []
        (folder / "net.py").write_text(_TINY)
        for count in (10_000, 1_000):
            _write_crops(photographs, folder / f"{count}", count, 96, seed=count)
            options = f"--input 1x96x96x3 --quantize int8 --data {count} --calibration {count}"
            runs.append(
                command(
                    "convert", "net.py:Net", *options.split(), "-o", "net.tflite", folder=folder
                )
            )
            assert f"Evaluated on: {count:,} examples" in runs[-1].output
    many, few = runs
    yield ratio_of("10,000 pictures against 1,000: time", [(many.seconds, few.seconds)], 11, "s")
    peaks = [(many.peak_bytes / 1e6, few.peak_bytes / 1e6)]
    yield ratio_of("10,000 pictures against 1,000: memory", peaks, 1.2, "MB")
