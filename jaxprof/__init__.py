"""The per-layer profiler for JAX and Flax. Importing it does not import JAX."""

from jaxprof.api import load, profile
from jaxprof.errors import JaxprofError
from jaxprof.results.profile import Profile
from jaxprof.version import __version__

__all__ = ["JaxprofError", "Profile", "__version__", "load", "profile"]
