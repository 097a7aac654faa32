"""Reports the files that safetensors and h5py open in compiled code, where Python cannot see."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from jaxprof.after_import import AfterImport

# Told the file's name, and flags as `os.open` takes them.
OnOpen = Callable[[Any, int], None]


@contextmanager
def reporting_opens(on_open: OnOpen) -> Iterator[None]:
    """Imports neither library, and leaves both as they were."""
    with ExitStack() as undo:
        for name, wrap in (("safetensors", _wrap_safetensors), ("h5py", _wrap_h5py)):
            start = functools.partial(wrap, on_open, undo)
            if name in sys.modules:
                start()
            else:
                hook = AfterImport(name, start)
                sys.meta_path.insert(0, hook)
                undo.callback(_remove_hook, hook)
        yield


def _remove_hook(hook: AfterImport) -> None:
    if hook in sys.meta_path:
        sys.meta_path.remove(hook)


def _wrap_safetensors(on_open: OnOpen, undo: ExitStack) -> None:
    original = sys.modules["safetensors"].safe_open

    def safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
        on_open(filename, os.O_RDONLY)
        return original(filename, *args, **kwargs)

    rebind("safe_open", original, safe_open)
    undo.callback(rebind, "safe_open", safe_open, original)


def rebind(name: str, old: object, new: object) -> None:
    """In every module that has imported `old` by that name."""
    for module in list(sys.modules.values()):
        if inspect.getattr_static(module, name, None) is old:
            setattr(module, name, new)


def _wrap_h5py(on_open: OnOpen, undo: ExitStack) -> None:
    file_class = sys.modules["h5py"].File
    original = file_class.__init__
    flags = {"r": os.O_RDONLY, "r+": os.O_RDWR, "a": os.O_RDWR}

    @functools.wraps(original)
    def init(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        on_open(name, flags.get(mode, os.O_WRONLY))
        original(self, name, mode, *args, **kwargs)

    file_class.__init__ = init
    undo.callback(setattr, file_class, "__init__", original)
