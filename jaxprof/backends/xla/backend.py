"""Measures traced models on JAX's devices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from jaxprof.analysis.roofline import on_one_device
from jaxprof.backends.peaks import peaks_for
from jaxprof.backends.protocol import Backend, CaseSpec, CutShort, Progress, WholeModel
from jaxprof.backends.sustained import Interim
from jaxprof.backends.xla.cases import measured_case, on_device, unmeasured_case
from jaxprof.backends.xla.compiling.partitioning import infer_shardings
from jaxprof.backends.xla.devices import (
    Device,
    check_threads,
    find_device,
    has_nvidia_driver,
    how_to_get,
    limiting_threads,
)
from jaxprof.backends.xla.memory.memory_check import memory_of
from jaxprof.backends.xla.memory.peak_memory import (
    COMPILE_ERRORS,
    compile_without_running,
    with_compiled_memory,
    with_peak_memory,
)
from jaxprof.backends.xla.meshes import with_case_mesh
from jaxprof.backends.xla.numerics import References
from jaxprof.backends.xla.patterns import with_patterns
from jaxprof.backends.xla.runtime import NAME
from jaxprof.backends.xla.timing.roofline_kernels import XlaKernels
from jaxprof.backends.xla.timing.rounds import measure
from jaxprof.backends.xla.timing.sustained import with_sustained_run
from jaxprof.backends.xla.timing.whole import time_whole
from jaxprof.errors import (
    NO_MEMORY,
    OutOfMemory,
    RequestError,
    RunError,
    first_line,
    is_out_of_memory,
)
from jaxprof.free_memory import release_memory
from jaxprof.results.profile import Case, Notice
from jaxprof.results.sampling import Sampling
from jaxprof.results.timing import Timing
from jaxprof.sources.models_of_run import Models
from jaxprof.sources.tracing.static_case import static_case
from jaxprof.sources.tracing.tracer import TracedModel


class XlaBackend(Backend):
    def __init__(self, plan: Sequence[CaseSpec], models: Models) -> None:
        own = [spec for spec in plan if spec.runtime == NAME]
        devices = list(dict.fromkeys(map(find_device, dict.fromkeys(s.device for s in own))))
        if most := max(spec.threads or 0 for spec in own):
            if any(device.platform == "cpu" for device in devices):
                check_threads(most)
            elif len(own) == len(plan):
                fix = "Drop it, or add --device cpu."
                raise RequestError("--threads is for a CPU or for TFLite.", fix)
        self._models = models
        models.jax_device = devices[0].jax_device
        self._is_left_to_jax = all(spec.device == "auto" for spec in plan)
        dtypes = {spec.variant.dtype for spec in own}
        self._references = References() if len(devices) > 1 or len(dtypes) > 1 else None
        self._has_measured = False
        self._listener: Callable[[CaseSpec, Interim], None] = lambda *_: None

    def send_interim_to(self, listener: Callable[[CaseSpec, Interim], None]) -> None:
        self._listener = listener

    def check(self, spec: CaseSpec, progress: Progress) -> CaseSpec:
        device = find_device(spec.device)
        threads = spec.threads if device.platform == "cpu" else None
        spec = replace(spec, device=device.label, threads=threads)
        with suppress(OutOfMemory):  # Measuring the case reports that.
            with_case_mesh(spec, self._models.traced(spec.variant), device)
        return spec

    def unmeasured(self, spec: CaseSpec) -> Case:
        try:
            traced = self._models.traced(spec.variant)
        except OutOfMemory:
            device = replace(find_device(spec.device), threads=spec.threads)
            case = on_device(spec.variant.unbuilt_case(), device)
            return replace(case, devices=spec.data_parallel or 1)
        return self.too_large(traced, spec)

    def too_large(self, traced: TracedModel, spec: CaseSpec) -> Case:
        """The case without times, but with what compiling shows of its memory."""
        device = replace(find_device(spec.device), threads=spec.threads)
        case = unmeasured_case(traced, with_case_mesh(spec, traced, device))
        with suppress(*COMPILE_ERRORS), self.placed(traced, spec, lambda *_: None) as placed:
            return with_compiled_memory(case, *placed)
        return case

    def measure(self, spec: CaseSpec, sampling: Sampling, progress: Progress) -> Case:
        traced = self._models.traced(spec.variant)
        case = self.measured(traced, spec, sampling, progress)
        try:
            case = with_patterns(case, traced)
            if not (schedule := spec.measuring.schedule):
                return case
            tell = partial(self._listener, spec)
            with self._running(traced, spec, progress) as placed:
                return with_sustained_run(case, *placed, schedule, sampling, progress, tell)
        except KeyboardInterrupt as interrupt:
            raise CutShort(case, interrupt) from None

    def measured(
        self, traced: TracedModel, spec: CaseSpec, sampling: Sampling, progress: Progress
    ) -> Case:
        with self._running(traced, spec, progress) as placed:
            return self._measure_placed(*placed, sampling, progress)

    def measure_whole(self, spec: CaseSpec, is_enough: Callable[[Timing], bool]) -> WholeModel:
        with self._running(self._models.traced(spec.variant), spec, lambda *_: None) as placed:
            return time_whole(*placed, spec.measuring.sampling, is_enough)

    def compiled_memory(self, spec: CaseSpec) -> int | None:
        with self._running(self._models.traced(spec.variant), spec, lambda *_: None) as placed:
            memory = compile_without_running(*placed).memory
        if memory is None:
            raise RunError(
                f"XLA does not report memory use on {spec.device}.", "Use another device."
            )
        return memory.total

    @contextmanager
    def _running(
        self, traced: TracedModel, spec: CaseSpec, progress: Progress
    ) -> Iterator[tuple[TracedModel, Device]]:
        """As `placed`, and turns the block's failures into OutOfMemory and RunError."""
        if self._has_measured:  # Otherwise this case's arrays would add to the last case's.
            release_memory()
        self._has_measured = True
        try:
            with self.placed(traced, spec, progress) as placed:
                yield placed
        except COMPILE_ERRORS as error:
            if is_out_of_memory(error):
                raise _out_of_memory(spec.device, error) from error
            raise RunError(
                f"The model failed on {spec.device}: {first_line(error)}",
                "Check that it runs there under jax.jit.",
            ) from error

    @contextmanager
    def placed(
        self, traced: TracedModel, spec: CaseSpec, progress: Progress
    ) -> Iterator[tuple[TracedModel, Device]]:
        """Gives the model with its shardings, and the case's device with its threads and mesh."""
        with limiting_threads(find_device(spec.device), spec.threads) as device:
            device = with_case_mesh(spec, traced, device)
            if device.shardings:
                progress("Partitioning", 0.0)
                device = replace(device, shardings=infer_shardings(traced.graph, device.shardings))
                traced = replace(traced, graph=replace(traced.graph, shardings=device.shardings))
            yield traced, device

    def _measure_placed(
        self, traced: TracedModel, device: Device, sampling: Sampling, progress: Progress
    ) -> Case:
        references, device_memory = self._references, memory_of(device)
        found = measure(
            traced.graph,
            traced.loaders(),
            device,
            sampling,
            progress,
            keeps_values=references is not None,
        )
        errors, reference = {}, None
        if references:
            label = ", ".join(filter(None, [device.label, static_case(traced).dtype]))
            errors = dict(references.errors(traced, found.values))
            reference = references.add(traced, label, found.values)
        case = measured_case(traced, device, found, errors, reference)
        warnings = [*self._unused_gpu_notices(device), *case.warnings]
        case = replace(case, warnings=warnings, device_memory=device_memory)
        if found.interrupted:
            raise CutShort(case, KeyboardInterrupt())
        try:
            case = with_peak_memory(case, traced, found.program)
            release_memory()  # Otherwise the peak kernels' arrays would add to the weights.
            per_device = replace(case, rows=list(map(on_one_device, case.rows)))
            peaks = case.peaks or peaks_for(per_device, XlaKernels(device.without_mesh), progress)
            if case.mesh and case.mesh.shares_cores:
                peaks = peaks.shared_by(len(device.members))
            return replace(case, peaks=peaks)
        except KeyboardInterrupt as interrupt:
            raise CutShort(case, interrupt) from None

    def _unused_gpu_notices(self, device: Device) -> Iterator[Notice]:
        if self._is_left_to_jax and device.platform == "cpu" and has_nvidia_driver():
            message = "This ran on the CPU: the machine has an NVIDIA driver, but JAX finds no GPU."
            yield Notice("gpu-unused", message, how_to_get("gpu"))


def _out_of_memory(device: str, error: Exception) -> OutOfMemory:
    """A GPU's autotuner says first that it found no kernel, and only further down says why."""
    _, code, rest = str(error).partition(NO_MEMORY)
    shortage = (code + rest).splitlines()[0].partition(" [")[0] if code else first_line(error)
    fix = "Lower --batch or --size, or try --dtype bfloat16."
    return OutOfMemory(f"Out of memory on {device}: {shortage}", fix, shortage)
