"""Measures prepared models on one of JAX's devices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from jaxprof.errors import RunError, first_line
from jaxprof.results.profile import Case, Notice
from jaxprof.runner.cases import measured_case
from jaxprof.runner.request import Request
from jaxprof.runner.tracing import Prepared
from jaxprof.xla.devices import Device, has_nvidia_driver, how_to_get
from jaxprof.xla.rounds import Progress, measure


def cases_on(
    device: Device, variants: Sequence[Prepared], request: Request, progress: Progress
) -> Iterator[tuple[Case, bool]]:
    """Each case, and whether Ctrl-C cut it short."""
    for prepared in variants:
        with _running_on(device):
            found = measure(prepared.graph, prepared.loaders(), device, request.sampling, progress)
        case = measured_case(prepared, device, found)
        warnings = [*_idle_gpu(request, device), *case.warnings]
        yield replace(case, warnings=warnings), found.interrupted


@contextmanager
def _running_on(device: Device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, ValueError, NotImplementedError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise RunError(
                f"Out of memory on {device.label}: {first_line(error)}",
                "Lower --batch or --size, or try --dtype bfloat16.",
            ) from error
        raise RunError(
            f"The model failed on {device.label}: {first_line(error)}",
            "Check that it runs under jax.jit on that one device.",
        ) from error


def _idle_gpu(request: Request, device: Device) -> Iterator[Notice]:
    if list(request.devices) == ["auto"] and device.platform == "cpu" and has_nvidia_driver():
        message = "This ran on the CPU: the machine has an NVIDIA driver, but JAX finds no GPU."
        yield Notice("gpu-unused", message, how_to_get("gpu"))
