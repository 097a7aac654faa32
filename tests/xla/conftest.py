import pytest

from jaxprof.backends.xla.timing import roofline_kernels


@pytest.fixture(autouse=True)
def small_peak_kernels(request, monkeypatch):
    """A CPU that stands in for an accelerator would take seconds over an accelerator's sizes."""
    if request.path.name != "test_gpu.py":
        monkeypatch.setattr(
            roofline_kernels, "_LEAST_ACCELERATOR_BYTES", roofline_kernels._LEAST_CPU_BYTES
        )
        monkeypatch.setattr(roofline_kernels, "_QUEUED_CALLS", 2)
