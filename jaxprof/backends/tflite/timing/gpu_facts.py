"""What a case says of the GPU that ran it: the adapter, and the layers that it left to the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxprof.backends.tflite.timing.placement import Placement
from jaxprof.backends.tflite.timing.readings import Readings
from jaxprof.backends.tflite.timing.replies import Adapter
from jaxprof.errors import first_few
from jaxprof.results.profile import Case, Notice, Row


def add_to(case: Case, readings: Readings, owners: Sequence[str]) -> Case:
    """`case.dtype` is the type that was asked for, and `owners` has the row of each slice."""
    adapter, opened, placement = readings.adapter, readings.opened, readings.placement
    assert adapter and opened and placement and case.deployment
    slow_start_ms = opened.load_ms + max(opened.first_call_ms - opened.second_call_ms, 0)
    deployment = replace(
        case.deployment,
        adapter=adapter.name,
        adapter_is_software=adapter.is_software,
        shaders_ms=round(slow_start_ms, 6),
    )
    on_gpu = {row.layer for row in case.rows if row.ran_by == "gpu"}
    return replace(
        case,
        rows=[
            _with_gpu_dtype(row, adapter) if {row.layer, row.fused_into} & on_gpu else row
            for row in case.rows
        ],
        dtype=adapter.dtype if case.dtype == "float16" else case.dtype,
        deployment=deployment,
        warnings=[
            *case.warnings,
            *_adapter_warnings(case, adapter),
            *_fallback_warnings(placement, owners),
        ],
    )


def _with_gpu_dtype(row: Row, adapter: Adapter) -> Row:
    return replace(row, compute_dtype=adapter.dtype) if row.compute_dtype == "float32" else row


def _adapter_warnings(case: Case, adapter: Adapter) -> Iterator[Notice]:
    if adapter.is_software:
        yield Notice(
            "software-adapter",
            f"{adapter.name} is a software adapter: a CPU that acts as a GPU. These times say "
            "nothing about a real one.",
            "Install the GPU's Vulkan driver. `jaxprof doctor DEVICE` lists the adapters.",
        )
    if case.dtype == "float16" and adapter.dtype != "float16":
        yield Notice(
            "no-fp16",
            f"{adapter.name} computed in float32, though fp16 was asked for.",
            "A newer driver may offer 16-bit floats in shaders.",
        )


def _fallback_warnings(placement: Placement, owners: Sequence[str]) -> Iterator[Notice]:
    if placement.is_certain and len(placement.on_gpu) == len(owners):
        return
    on_cpu = [index for index in range(len(owners)) if index not in placement.on_gpu]
    refused, by_reason = placement.refused, dict[str, dict[str, None]]()
    for index in sorted(on_cpu, key=lambda index: index not in refused):
        by_reason.setdefault(refused.get(index, ""), {})[owners[index]] = None
    sentences = [
        f"The GPU does not support {first_few(list(layers))} ({reason.strip(' .'):.200})."
        if reason
        else "The GPU runs only its longest contiguous sequence of supported ops, which also "
        f"leaves out {first_few(list(layers))}."
        for reason, layers in by_reason.items()
    ]
    if not placement.is_certain:
        sentences.append("Other layers ran on the CPU too, but the runtime does not say which.")
    yield Notice(
        "cpu-fallback",
        " ".join(["A part of the model fell back to the CPU.", *sentences]),
        "The Ran by column says where each layer ran. Rewrite the unsupported layers with other "
        "operations.",
        layers=tuple(dict.fromkeys(owners[index] for index in on_cpu)),
    )
