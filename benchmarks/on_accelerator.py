"""Tries LiteRT's GPU accelerator on this machine's GPU, where it has Vulkan and the runtime."""

import importlib
import sys
from importlib.util import find_spec
from pathlib import Path

import jaxprof
from jaxprof.errors import RequestError
from jaxprof.results.profile import OTHER_ROW

_MOST_ERROR = {"float32": 1e-3, "float16": 0.05}
# These are lacks of the machine, and no faults of jaxprof's.
_CANNOT = ("The GPU needs", "Cannot download")


def main(folder: Path) -> None:
    try:
        for package in ("msgspec", "platformdirs", "ai_edge_litert"):
            importlib.import_module(package)
    except ImportError as error:
        print(f"Not tried: it needs {error.name}.")
        return
    if not find_spec("litert_converter"):
        print("Not tried: it needs the extra `edge`.")
        return
    try:
        run = jaxprof.profile(
            "squeezenet",
            device="tflite",
            size=67,
            accelerator="gpu",
            dtype=list(_MOST_ERROR),
            runs=5,
            save=False,
        )
    except RequestError as error:
        if not error.cause.startswith(_CANNOT):
            raise
        print(f"Not tried: {error.cause}")
        return
    table = run.render(kernels=True)
    (folder / "accelerator.txt").write_text(table)
    print(table)
    for case in run.cases:
        other_ms = sum(row.in_model_ms or 0 for row in case.rows if row.layer == OTHER_ROW)
        if not case.busy_ms or other_ms > 0.01 * case.busy_ms:
            sys.exit(f"In {case.dtype}, kernels are missing or went to no layer.")
        if max(row.error or 0 for row in case.rows) > _MOST_ERROR[case.dtype or ""]:
            sys.exit(f"In {case.dtype}, the GPU's values are not JAX's.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
