import jax
import pytest

from jaxprof.backends.xla import peak_kernels

# These tests compare times, for which the kernels must be as fast as a user's.
_OPTIMISED = ("test_estimates.py", "test_gpu.py")


@pytest.fixture(autouse=True)
def unoptimised_kernels(request, monkeypatch):
    """LLVM's optimising is much of a small model's time, and changes neither HLO nor fusion."""
    if request.path.name in _OPTIMISED:
        yield
        return
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def small_peak_kernels(request, monkeypatch):
    """A CPU that stands in for an accelerator would take seconds over an accelerator's sizes."""
    if request.path.name != "test_gpu.py":
        monkeypatch.setattr(peak_kernels, "_LEAST_ACCELERATOR_BYTES", peak_kernels._LEAST_CPU_BYTES)
        monkeypatch.setattr(peak_kernels, "_QUEUED_CALLS", 2)
