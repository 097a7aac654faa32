"""Measures prepared models on JAX's devices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxprof.backends.peaks import peaks_for
from jaxprof.backends.xla.cases import measured_case, static_case, unmeasured_case
from jaxprof.backends.xla.devices import Device, has_nvidia_driver, how_to_get
from jaxprof.backends.xla.memory_check import release_memory
from jaxprof.backends.xla.numerics import References
from jaxprof.backends.xla.peak_kernels import XlaKernels
from jaxprof.backends.xla.rounds import Progress, measure
from jaxprof.backends.xla.threads import limited_to
from jaxprof.errors import RunError, first_line
from jaxprof.request import Request
from jaxprof.results.profile import Case, Notice
from jaxprof.sources.tracing.tracer import Prepared

_NO_MEMORY = "RESOURCE_EXHAUSTED"


class XlaCases:
    def __init__(
        self,
        devices: Sequence[Device],
        variants: Sequence[Prepared],
        request: Request,
        progress: Progress,
    ) -> None:
        self._variants, self._request, self._progress = variants, request, progress
        dtypes = {prepared.variant.dtype for prepared in variants}
        self._references = References() if len(devices) > 1 or len(dtypes) > 1 else None

    def on(self, device: Device) -> Iterator[tuple[Case, bool]]:
        """Each case, and whether Ctrl-C cut it short."""
        counts = self._request.thread_counts() if device.platform == "cpu" else []
        cases = [(each, threads) for each in self._variants for threads in counts or (None,)]
        for number, (prepared, threads) in enumerate(cases, start=1):
            place = f"Case {number} of {len(cases)}: " if cases[1:] else ""
            with limited_to(device, threads) as limited:
                result = self._attempt(prepared, limited, place)
            yield result
            if cases[number:]:  # Or the next case's arrays would come on top of this one's.
                release_memory()

    def _attempt(self, prepared: Prepared, device: Device, place: str) -> tuple[Case, bool]:
        """`place` is empty outside a sweep."""
        try:
            return self._measured(prepared, device, lambda s, done: self._progress(place + s, done))
        except (RuntimeError, MemoryError, ValueError, NotImplementedError) as error:
            if not (isinstance(error, MemoryError) or _NO_MEMORY in str(error)):
                raise RunError(
                    f"The model failed on {device.label}: {first_line(error)}",
                    "Check that it runs under jax.jit on that one device.",
                ) from error
            if not place:
                raise RunError(
                    f"Out of memory on {device.label}: {_shortage(error)}",
                    "Lower --batch or --size, or try --dtype bfloat16.",
                ) from error
            return replace(unmeasured_case(prepared, device), out_of_memory=_shortage(error)), False

    def _measured(
        self, prepared: Prepared, device: Device, progress: Progress
    ) -> tuple[Case, bool]:
        sampling, references = self._request.sampling, self._references
        found = measure(
            prepared.graph, prepared.loaders(), device, sampling, progress, references is not None
        )
        errors, reference = {}, None
        if references:
            label = ", ".join(filter(None, [device.label, static_case(prepared).dtype]))
            errors = dict(references.errors(prepared, found.values))
            reference = references.add(prepared, label, found.values)
        case = measured_case(prepared, device, found, errors, reference)
        case = replace(case, warnings=[*_idle_gpu(self._request, device), *case.warnings])
        if found.interrupted:
            return case, True
        try:
            release_memory()  # Or the peaks' arrays would come on top of the weights.
            return replace(case, peaks=peaks_for(case, XlaKernels(device), progress)), False
        except KeyboardInterrupt:
            return case, True


def _shortage(error: Exception) -> str:
    """A GPU's autotuner says first that it found no kernel, and only further down why."""
    _, found, rest = str(error).partition(_NO_MEMORY)
    return (found + rest).splitlines()[0].partition(" [")[0] if found else first_line(error)


def _idle_gpu(request: Request, device: Device) -> Iterator[Notice]:
    if list(request.devices) == ["auto"] and device.platform == "cpu" and has_nvidia_driver():
        message = "This ran on the CPU: the machine has an NVIDIA driver, but JAX finds no GPU."
        yield Notice("gpu-unused", message, how_to_get("gpu"))
