"""The agent's modules that are of use here too. They lie outside this package's folder."""

import importlib
from typing import Any


def agent_module(name: str) -> Any:
    return importlib.import_module(f"jaxprof.edge.{name}")
