"""The false alarms of `tune`, its int8 on a network with an outlier, and the memory's peak."""

import json
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxprof
from benchmarks.figure import Figure, folders, known
from benchmarks.processes import command, python, test_support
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


def tune_false_alarms() -> Iterator[Figure]:
    """Twenty fresh processes, whose candidates set only an option for dumps."""
    for folder in folders(1):
        alarms = [python("-c", _WITHOUT_EFFECT, folder=folder).output for _ in range(_SEARCHES)]
    name = f"Recommendations in {_SEARCHES} searches of five changes that do nothing"
    yield Figure(name, sum(map(int, alarms)), 1, "SqueezeNet at 67 pixels")


def tune_outlier() -> Iterator[Figure]:
    """A small trained network with an outlier, in int8 with `--max-error 10%`. The `convert`
    command that `tune` gives is run, and its file is scored in a plain interpreter.
    """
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


def peak_buffers() -> Iterator[Figure]:
    """Each network forward at batch 1, and backward at batch 8. The H100's programs need `make
    h100-compiler`. ViT's backward pass is compiled without Triton, which needs a GPU to tune on.
    XLA's figure includes the gaps between buffers, which belong to no layer.
    """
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
