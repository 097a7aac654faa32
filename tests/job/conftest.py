import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles(request, monkeypatch):
    """LLVM's optimising is most of a compile. Only `test_time.py` needs steps of a known length."""
    if request.path.name == "test_time.py":
        yield
        return
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
