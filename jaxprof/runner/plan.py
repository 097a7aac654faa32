"""Expands a request into its cases. This is the one place where the axes of a sweep multiply."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from jaxprof.backends.protocol import CaseSpec
from jaxprof.backends.registry import RUNTIMES, runtime_for
from jaxprof.request import Request
from jaxprof.sources.model_spec import Variant


def plan(request: Request) -> list[CaseSpec]:
    """In the order of the devices. It starts none of them."""
    model, devices = request.model, request.devices
    names = [runtime_for(device, model) for device in devices]
    axes = {
        name: runtime.axes(request, [d for d, n in zip(devices, names, strict=True) if n == name])
        for name, runtime in RUNTIMES.items()
    }
    changes: list[Sequence[Any]] = [request.batches, request.sizes, request.dtypes]
    variants = [Variant(*each) for each in product(*(axis or [None] for axis in changes))]
    specs = [
        CaseSpec(
            model, variant, name, on.device, on.host, threads, mode, signature, request.edge, split
        )
        for name, on in ((name, axes[name].pop(0)) for name in names)
        for signature, variant, mode, threads, split in product(
            on.signatures, variants, on.quantizations, on.threads, on.data_parallel
        )
    ]
    return list(dict.fromkeys(specs))
