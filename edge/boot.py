"""Starts the agent from sources that came with this file, so that none is written to the board."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Dict, Optional

_PACKAGE = "jaxprof_agent"


class _Sources:
    def __init__(self, sources: Dict[str, str]) -> None:
        self._sources = {f"{_PACKAGE}.{name}": text for name, text in sources.items()}
        self._sources[_PACKAGE] = ""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Optional[ModuleSpec]:
        if name not in self._sources:
            return None
        loader: Any = self
        return importlib.util.spec_from_loader(name, loader, is_package=name == _PACKAGE)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], module.__name__, "exec"), vars(module))


def start(sources: Dict[str, str], silence_s: float) -> None:
    sys.meta_path.insert(0, _Sources(sources))
    importlib.import_module(f"{_PACKAGE}.supervisor").main(silence_s)
