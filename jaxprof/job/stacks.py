"""Reads what a thread is doing from its Python stack."""

import os
import sysconfig
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from jaxprof.results.job import EAGER, FETCH, OWN, PUT, PYTHON, STARTUP

_USER, _OURS, _IMPORT, _JAX, _LIBRARY = range(5)
_OWN_FOLDER = __file__.rpartition(os.sep + "job" + os.sep)[0] + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = ("site-packages", "dist-packages")

# JAX's functions that are no eager operation.
_ACTIVITIES = {
    **dict.fromkeys(("_value", "__array__", "device_get", "block_until_ready"), FETCH),
    **dict.fromkeys(("effects_barrier", "process_allgather", "sync_global_devices"), FETCH),
    **dict.fromkeys(("device_put", "device_put_sharded", "device_put_replicated"), PUT),
    **dict.fromkeys(("_batched_device_put_impl", "make_array_from_callback"), PUT),
    **dict.fromkeys(("make_array_from_process_local_data",), PUT),
    **dict.fromkeys(("_init_backend", "discover_pjrt_plugins", "initialize"), STARTUP),
}
# Libraries call these to look at their arguments, and `pjit` is the way into any jitted function.
_NO_OPERATIONS = tuple(f"jax._src.{name}" for name in ("tree", "core", "config", "pjit", "prof"))
_WRAPPERS = ("jax._src.traceback_util", "jax._src.util")


class Doing(NamedTuple):
    """With the innermost line of the user's, and the package that this line has called."""

    activity: str
    file: str = ""
    line: int = 0
    function: str = ""
    library: str | None = None


class Stacks:
    def __init__(self, own_packages: Sequence[str] = ()) -> None:
        """`own_packages` are the user's, even if they are installed."""
        self._own_packages = tuple(own_packages)
        self._owners: dict[str, int] = {}

    def doing(self, top: FrameType | None) -> Doing:
        activity, library, frame = PYTHON, None, top
        while frame:
            code = frame.f_code
            if (owner := self._owners.get(code.co_filename)) is None:
                owner = self._owner_of(frame)
            if owner == _USER:
                return Doing(
                    activity, code.co_filename, frame.f_lineno or 0, code.co_qualname, library
                )
            if owner == _IMPORT:
                activity = STARTUP
            elif owner == _OURS:
                activity = OWN if code.co_qualname == "_PostHook.__call__" else activity
            else:
                module = _module_of(frame)
                library = module.partition(".")[0]
                if owner == _JAX and activity in (PYTHON, EAGER) and module not in _WRAPPERS:
                    plain = PYTHON if module.startswith(_NO_OPERATIONS) else EAGER
                    activity = _ACTIVITIES.get(code.co_name, plain)
            frame = frame.f_back
        return Doing(activity, library=library)

    def callers(self, top: FrameType | None) -> tuple[tuple[str, int], ...]:
        """The user's lines in a stack."""
        return tuple(
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_stack(top)
            if self._owner_of(frame) == _USER
        )

    def _owner_of(self, frame: FrameType) -> int:
        file, module = frame.f_code.co_filename, _module_of(frame)
        package = module.partition(".")[0]
        if file == "<string>":  # A script's own, or what a dataclass made.
            return _USER if module == "__main__" and frame.f_code.co_name[0] != "_" else _OURS
        if file.startswith("<frozen importlib"):
            owner = _IMPORT
        elif file.startswith(_OWN_FOLDER):
            owner = _OURS
        elif module == "__main__" or package in self._own_packages:
            owner = _USER
        elif package in ("jax", "jaxlib"):
            owner = _JAX
        elif file.startswith(("<frozen", "<@", _STANDARD_LIBRARY)) or any(
            folder in file for folder in _INSTALLED
        ):
            owner = _LIBRARY
        else:
            owner = _USER
        self._owners[file] = owner
        return owner


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
