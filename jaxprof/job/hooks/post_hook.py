"""JAX has room for one hook after a jitted call, and `jax_debug_nans` sets and clears its own."""

import sys
from collections.abc import Callable
from typing import Any

# A thread may keep its hook after a recording, and the hook then serves the next recording.
_listeners: list[Callable[..., None]] = []


class SharedPostHook:
    """Stands in for the setting that holds the hook, whether for all threads or for one."""

    def __init__(self, setting: Any, unset: Any, listener: Callable[..., None]) -> None:
        self._setting, self._unset = setting, unset
        _listeners[:] = [listener]
        self.set_global(setting.get_global())
        if (own := setting.get_local()) is not unset:  # JAX's functions leave a local value.
            self.set_local(own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._setting, name)

    def set_global(self, theirs: Any) -> None:
        self._setting.set_global(_PostHook(_without_ours(theirs)))

    def set_local(self, theirs: Any) -> None:
        self._setting.set_local(_PostHook(_without_ours(theirs)))

    def leave(self) -> None:
        _listeners.clear()
        self._setting.set_global(_without_ours(self._setting.get_global()))
        if (own := self._setting.get_local()) is not self._unset:
            self._setting.set_local(_without_ours(own))


class _PostHook:
    def __init__(self, theirs: Callable[..., None] | None) -> None:
        self.theirs = theirs

    def __call__(self, *call: Any) -> None:
        if self.theirs:
            self.theirs(*call)
        for listener in _listeners:
            listener(*call, sys._getframe().f_back)


def _without_ours(hook: Any) -> Any:
    return hook.theirs if isinstance(hook, _PostHook) else hook
