"""A case's memory from compiling alone, for a summary and for a model that is too large to run."""

from contextlib import suppress

from jaxprof.backends.xla.compiler import Executable, Job, compile_one
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.peak_memory import with_peak_memory
from jaxprof.graph.scoped import ScopedModel
from jaxprof.results.profile import Case
from jaxprof.sources.tracing.tracer import TracedModel

# What compiling raises for a program that this device cannot have.
COMPILE_ERRORS = (RuntimeError, ValueError, OverflowError, MemoryError, NotImplementedError)


def compiled_without_running(traced: TracedModel, device: Device) -> Executable:
    """Compiles without a GPU's autotuner, which would allocate each kernel's arrays to time it."""
    graph = traced.graph
    options = {"xla_gpu_autotune_level": 0} if device.platform == "gpu" else {}
    job = Job(graph.whole, ScopedModel(graph), {**graph.compiler_options, **options})
    return compile_one(job, device)


def with_compiled_memory(case: Case, traced: TracedModel, device: Device) -> Case:
    """Adds the memory that compiling shows, for a summary or a model that is too large to run."""
    with suppress(*COMPILE_ERRORS):
        return with_peak_memory(case, traced, compiled_without_running(traced, device))
    return case
