"""The per-layer profiler for JAX and Flax. Importing it does not import JAX."""

import importlib
from typing import TYPE_CHECKING

from jaxprof.own_imports import OwnImports
from jaxprof.version import __version__

if TYPE_CHECKING:
    from jaxprof.api import compare, convert, load, profile, record, summary, tune
    from jaxprof.comparing.comparison import Comparison
    from jaxprof.errors import JaxprofError
    from jaxprof.results.profile import Profile

__all__ = [
    "Comparison",
    "JaxprofError",
    "Profile",
    "__version__",
    "compare",
    "convert",
    "load",
    "profile",
    "record",
    "summary",
    "tune",
]

_CLASSES = {
    "Comparison": "jaxprof.comparing.comparison",
    "JaxprofError": "jaxprof.errors",
    "Profile": "jaxprof.results.profile",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # Or mypy would accept any name.

    def __getattr__(name: str) -> object:
        """Loads a public name at its first use, so that a job under `run` loads no reports."""
        if name not in __all__:
            raise AttributeError(f"module 'jaxprof' has no attribute '{name}'")
        with OwnImports():
            module = importlib.import_module(_CLASSES.get(name, "jaxprof.api"))
        return globals().setdefault(name, getattr(module, name))
