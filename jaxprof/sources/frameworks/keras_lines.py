"""Notes the line that made each Keras layer, since a functional model runs no user's code."""

import functools
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from jaxprof.after_import import AfterImport
from jaxprof.graph import user_code

MADE_AT: weakref.WeakKeyDictionary[Any, user_code.CodeLocation | None] = weakref.WeakKeyDictionary()


@contextmanager
def noting_lines() -> Iterator[None]:
    """Keras is not imported here, since the user's file may choose its back end first."""
    with ExitStack() as undo:

        def start() -> None:
            undo.enter_context(_hooking_new(sys.modules["keras"].Layer))

        hook = AfterImport("keras", start)
        if "keras" in sys.modules:
            start()
        else:
            sys.meta_path.insert(0, hook)
        try:
            yield
        finally:
            if hook in sys.meta_path:
                sys.meta_path.remove(hook)


@contextmanager
def _hooking_new(base: Any) -> Iterator[None]:
    new = base.__new__

    @functools.wraps(new)
    def new_noting_line(*args: Any, **kwargs: Any) -> Any:
        layer = new(*args, **kwargs)
        MADE_AT[layer] = user_code.caller()
        return layer

    base.__new__ = staticmethod(new_noting_line)
    try:
        yield
    finally:
        base.__new__ = staticmethod(new)
