"""Data-sheet figures of common accelerators, without sparsity. docs/planning.md has the sources."""

import math
import os
import re
from dataclasses import replace

from jaxprof.errors import RequestError
from jaxprof.results.resources import DEFAULT_GPU_FRACTION, Bandwidth, Chip, Peaks

# Every release reads the second. JAX refuses to start with both.
FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_ALLOCATOR_VARIABLE = "XLA_PYTHON_CLIENT_ALLOCATOR"

# The name that --for takes: the chip, its memory in GiB, its GB/s, and its TFLOP/s in float32,
# bfloat16, float16 and int8. float32 has the rate of JAX's default: TF32, or a TPU's bfloat16.
_FIGURES: dict[str, tuple[str, int, float, tuple[float | None, ...]]] = {
    "t4": ("NVIDIA T4", 16, 320, (8.1, None, 65, 130)),
    "l4": ("NVIDIA L4", 24, 300, (60, 121, 121, 242)),
    "v100": ("NVIDIA V100 SXM2 32 GB", 32, 900, (15.7, None, 125, None)),
    "a100-40gb": ("NVIDIA A100 SXM 40 GB", 40, 1555, (156, 312, 312, 624)),
    "a100": ("NVIDIA A100 SXM 80 GB", 80, 2039, (156, 312, 312, 624)),
    "h100-pcie": ("NVIDIA H100 PCIe", 80, 2000, (378, 756, 756, 1513)),
    "h100": ("NVIDIA H100 SXM", 80, 3350, (494.7, 989.4, 989.4, 1978.9)),
    "h200": ("NVIDIA H200 SXM", 141, 4800, (494.7, 989.4, 989.4, 1978.9)),
    "tpu-v4": ("TPU v4", 32, 1200, (275, 275, None, 275)),
    "tpu-v5e": ("TPU v5e", 16, 819, (197, 197, None, 393)),
    "tpu-v5p": ("TPU v5p", 95, 2765, (459, 459, None, 918)),
    "tpu-v6e": ("TPU v6e", 32, 1638, (918, 918, None, 1836)),
    "orin-nano": ("Jetson Orin Nano Super 8 GB", 8, 102, (8.25, 16.5, 16.5, 33)),
    "orin-nx": ("Jetson Orin NX Super 16 GB", 16, 102, (9.5, 19, 19, 38)),
    "agx-orin": ("Jetson AGX Orin 64 GB", 64, 204.8, (21.25, 42.5, 42.5, 85)),
}
_DTYPES = ("float32", "bfloat16", "float16", "int8")
# The chips as JAX names them. A TPU's trace states its own peaks.
_DEVICE_NAMES = {
    "Tesla T4": "t4",
    "NVIDIA L4": "l4",
    "Tesla V100-SXM2-32GB": "v100",
    "NVIDIA A100-SXM4-40GB": "a100-40gb",
    "NVIDIA A100-SXM4-80GB": "a100",
    "NVIDIA H100 PCIe": "h100-pcie",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H200": "h200",
}


def _chip(name: str, gib: int, gb_per_s: float, tflops: tuple[float | None, ...]) -> Chip:
    rates = {dtype: 1e12 * rate for dtype, rate in zip(_DTYPES, tflops, strict=True) if rate}
    peaks = Peaks(rates, [Bandwidth(0, 1e9 * gb_per_s)])
    fraction = None if name.startswith("TPU") else DEFAULT_GPU_FRACTION
    return Chip(name, "its data sheet", peaks, gib * 2**30, fraction)


CHIPS = {key: _chip(*figures) for key, figures in _FIGURES.items()}


def chip_named(text: str) -> Chip | None:
    """Takes `H100`, `nvidia-h100`, `v5e` or `Jetson Orin Nano` too."""

    def plain(name: str) -> str:
        return re.sub(r"nvidia|jetson|tpu|sxm|80gb|[\W_]", "", name.lower())

    return next((chip for key, chip in CHIPS.items() if plain(key) == plain(text)), None)


def chip_of(device_name: str | None) -> Chip | None:
    return CHIPS.get(_DEVICE_NAMES.get(device_name or "", ""))


def with_memory_settings(chip: Chip) -> Chip:
    """Gives a GPU the part of its memory that JAX would take in this environment."""
    if chip.memory_fraction is None:
        return chip
    if os.environ.get(_ALLOCATOR_VARIABLE, "").lower() == "platform":  # It has no pool.
        return replace(chip, memory_fraction=1.0, memory_variable=_ALLOCATOR_VARIABLE)
    for variable in FRACTION_VARIABLES:
        if text := os.environ.get(variable):
            return replace(
                chip, memory_fraction=_parse_fraction(variable, text), memory_variable=variable
            )
    return chip


def _parse_fraction(variable: str, text: str) -> float:
    try:
        fraction = float(text)
    except ValueError:
        fraction = math.nan
    if not fraction > 0:
        raise RequestError(
            f"{variable} is {text!r}, which is not a fraction of a GPU's memory.",
            "Set it to a number such as 0.9, or unset it.",
        )
    return min(fraction, 1.0)  # What unified memory gives beyond that is the host's.
