"""The agent's modules that the rest of jaxprof uses too. Each is imported on first use.

They are installed as `jaxprof.edge`, but a type checker finds them where they lie, as `edge`.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["counters", "deviation", "identity", "memory", "monitor", "pacing", "wire"]

if TYPE_CHECKING:
    from edge import counters, deviation, identity, memory, monitor, pacing, wire
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(name)
        return importlib.import_module(f"jaxprof.edge.{name}")
