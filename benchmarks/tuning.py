"""What `tune` claims against what its lines give, its false alarms, and its cost."""

import importlib.util
import json
import shlex
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxprof
from benchmarks.figure import Figure, folders, known, ratio_of
from benchmarks.processes import HERE, command, python, test_support
from jaxprof.sources.catalog import BUILT_INS

# Only options that change nothing are tried, each of which makes a compile of its own.
_WITHOUT_EFFECT = """
import jaxprof
from jaxprof.tuning.registry import TUNERS, Tuner
from jaxprof.tuning.xla.compiler_options import OPTIONS
OPTIONS["cpu"] = [(f"nothing {n}", "", {"xla_dump_max_hlo_modules": n}) for n in range(1, 6)]
TUNERS["xla"] = Tuner("jaxprof.tuning.xla", ["compiler_options"])
found = jaxprof.tune("squeezenet", size=67, runs=3, alone=False, save=False)
assert all(each.speedup for each in found.candidates)
print(int(found.best is not None))
"""
_SEARCHES = 20


def _tuned(*arguments: str, folder: Path) -> Any:
    return json.loads(command("tune", *arguments, "--format=json", folder=folder).output)


def tune_gains() -> Iterator[Figure]:
    gains = []
    for name, folder in zip(BUILT_INS, folders(len(BUILT_INS)), strict=True):
        if not (best := _tuned(name, folder=folder)["best"]):
            gains.append(1.0)
            yield Figure(f"{name}: the pasted lines against the claim", 0.0, 0.1, "nothing helped")
            continue
        gains.append(actual := _with_pasted_lines(name, best, folder))
        detail = f"{best['change']}: claimed {best['speedup']:.2f}, and gave {actual:.2f}"
        off = abs(actual / best["speedup"] - 1)
        yield Figure(f"{name}: the pasted lines against the claim", off, 0.1, detail)
    mean = statistics.geometric_mean(gains)
    yield Figure("1.3 / the geometric mean of those gains", 1.3 / mean, 1, f"{mean:.2f}")


def _with_pasted_lines(name: str, best: dict[str, Any], folder: Path) -> float:
    found, network = importlib.util.find_spec(f"jaxprof.models.{name}"), BUILT_INS[name]
    assert found and found.origin
    edited = shutil.copy(found.origin, folder / "edited.py")
    if best["patch"]:
        subprocess.run(["patch", "--silent", edited], input=best["patch"], text=True, check=True)
    job = {"class": network.class_name, "framework": network.framework, "lines": best["lines"]}
    job |= {"shape": network.input_shape, "dtype": network.input_dtype}
    (folder / "job.json").write_text(json.dumps(job))
    script = "-P", HERE / "pasted.py"
    return float(python(*script, found.origin, edited, "job.json", folder=folder).output)


def tune_false_alarms() -> Iterator[Figure]:
    for folder in folders(1):
        alarms = [python("-c", _WITHOUT_EFFECT, folder=folder).output for _ in range(_SEARCHES)]
    name = f"Recommendations in {_SEARCHES} searches of five changes that do nothing"
    yield Figure(name, sum(map(int, alarms)), 1, "SqueezeNet at 67 pixels")


def tune_outlier() -> Iterator[Figure]:
    from ai_edge_litert.interpreter import Interpreter

    for folder in folders(1):
        shutil.copy(test_support("samples").sample("../faults/int8_outlier.py"), folder)
        in_float = float(python("int8_outlier.py", folder=folder).output.split()[-1])
        model = "int8_outlier.py:Net --input test.npy --weights w.msgpack --calibration calib.npy"
        options = "--device tflite --quantize int8 --max-error 10%"
        best = _tuned(*model.split(), *options.split(), folder=folder)["best"]
        convert = shlex.split(best["lines"].splitlines()[0])
        command(*convert[1:], folder=folder)
        interpreter = Interpreter(str(folder / convert[-1]))
        interpreter.allocate_tensors()
        (given,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
        images, (scale, zero) = np.load(folder / "test.npy"), given["quantization"]
        images = np.clip(np.round(images / scale + zero), -128, 127) if scale else images
        interpreter.set_tensor(given["index"], images.astype(given["dtype"]))
        interpreter.invoke()
        answers = interpreter.get_tensor(output["index"]).argmax(-1)
        accuracy = float(np.mean(answers == np.load(folder / "labels.npy")))
    detail = f"{accuracy:.1%} against {in_float:.1%} in float"
    yield Figure("int8_outlier.py: points of accuracy lost", 100 * (in_float - accuracy), 1, detail)
    kept = best["keep_float"]
    yield Figure("int8_outlier.py: layers in float", len(kept), 2, ", ".join(kept))


def tune_time() -> Iterator[Figure]:
    def seconds(name: str) -> float:
        return next(command(name, "squeezenet", folder=folder).seconds for folder in folders(1))

    pairs = [(seconds("tune"), seconds("layers")) for _ in range(2)]
    yield ratio_of("`tune squeezenet` / `layers squeezenet`, both cold", pairs, 10, "s")


def peak_buffers() -> Iterator[Figure]:
    """Forward at batch 1, and backward at batch 8."""
    names = [name + ending for name in BUILT_INS for ending in ("", "+backward")]
    for folder in folders(1):
        on_cpu = {name: _held_on_cpu(name, folder) for name in names}
        for_h100 = {
            name: sum(sum(kinds.values()) for kinds in found["held"].values()) / found["total"]
            for name, found in test_support("h100").peaks_on_h100(names, folder).items()
        }
    for device, parts in (("a CPU", on_cpu), ("an H100", for_h100)):
        errors = {name: part - 1 for name, part in parts.items()}
        notable = ", ".join(f"{name} {x:+.1%}" for name, x in errors.items() if abs(x) >= 0.01)
        name = f"Buffers at the peak against XLA's figure, for {device}: the worst of {len(names)}"
        yield Figure(name, max(map(abs, errors.values())), 0.05, notable or "all within 1%")


def _held_on_cpu(name: str, folder: Path) -> float:
    model, _, backward = name.partition("+")
    options = ["--backward", "--batch=8"] if backward else []
    command("summary", model, *options, "-o", "summary.json", folder=folder)
    (case,) = jaxprof.load(folder / "summary.json").cases
    return sum(known(row.at_peak_bytes) for row in case.rows) / known(case.memory_bytes)
