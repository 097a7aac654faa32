"""Expands a request into its cases. This is the one place where the axes of a sweep multiply."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from jaxprof.backends.protocol import Axes, CaseSpec
from jaxprof.backends.registry import RUNTIMES, runtime_for
from jaxprof.request import LOCAL, Request
from jaxprof.sources.model_spec import Variant


def plan(request: Request) -> list[CaseSpec]:
    """In the order of the devices. It starts none of them."""
    model, devices = request.model, request.devices
    names = [runtime_for(device, model) for device in devices]
    axes = {
        name: runtime.axes(request, [d for d, n in zip(devices, names, strict=True) if n == name])
        for name, runtime in RUNTIMES.items()
    }
    specs = [spec for name in names for spec in _cases(request, name, axes[name].pop(0))]
    return list(dict.fromkeys(specs))


def keys_of(request: Request, specs: Sequence[CaseSpec]) -> dict[CaseSpec, str]:
    """What a saved run's plan calls each case. In one place, the place may change on resuming."""
    if len(request.remote.places) > 1:
        return {spec: f"{spec.key}, on {spec.on or LOCAL}" for spec in specs}
    return {spec: spec.key for spec in specs}


def _cases(request: Request, runtime: str, on: Axes) -> Iterator[CaseSpec]:
    dtypes = request.dtypes if on.dtypes is None else on.dtypes
    changes: list[Sequence[Any]] = [request.batches, request.sizes, dtypes]
    variants = [Variant(*each) for each in product(*(axis or [None] for axis in changes))]
    for place, accelerator, signature, variant, mode, threads, split in product(
        on.places,
        on.accelerators,
        on.signatures,
        variants,
        on.quantizations,
        on.threads,
        on.data_parallel,
    ):
        where = runtime, on.device, on.host
        yield CaseSpec(
            request.model,
            variant,
            *where,
            threads,
            mode,
            signature,
            request.edge,
            split,
            accelerator,
            place,
        )
