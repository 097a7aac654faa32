"""The settings of the outermost `jax.jit` calls in a trace. JAX heeds those of no others."""

import importlib
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter
from pathlib import Path
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import jit_p

JAX_FOLDER = str(Path(jax.__file__).parent / "_src")
_WRAPPERS = {
    str(Path("nnx", "transforms", "compilation.py")): "nnx.jit",
    str(Path("equinox", "_jit.py")): "filter_jit",
}


@dataclass(frozen=True)
class JitCall:
    """Its arrays are tracers, which are known by identity."""

    donated: Sequence[Any]
    results: Sequence[Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    places_arrays: bool = False  # in the host's memory, or in a given layout
    constants: Sequence[Any] = ()  # the arrays that it closes over
    wrapper: str | None = None  # the framework's own jit that made it


_calls: ContextVar[list[JitCall]] = ContextVar("jit_calls")


def jit_calls() -> list[JitCall]:
    """Those so far, inside `noting_jit_calls`."""
    return _calls.get()


@contextmanager
def noting_jit_calls() -> Iterator[None]:
    """Enter it inside the traced function. It also lets these calls have compiler options."""
    rules = importlib.import_module("jax._src.interpreters.partial_eval").custom_staging_rules
    stage, calls = rules[jit_p], list[JitCall]()
    with core.take_current_trace() as outermost:
        pass

    def noted(trace: Any, source: Any, *operands: Any, **settings: Any) -> Any:
        if trace is not outermost:
            return stage(trace, source, *operands, **settings)
        results = stage(trace, source, *operands, **settings | {"compiler_options_kvs": ()})
        calls.append(
            JitCall(
                list(compress(operands, settings["donated_invars"])),
                results,
                dict(settings["compiler_options_kvs"]),
                _places_arrays(settings),
                settings["jaxpr"].consts,
                _wrapper_of(source),
            )
        )
        return results

    token, rules[jit_p] = _calls.set(calls), noted
    try:
        yield
    finally:
        rules[jit_p] = stage
        _calls.reset(token)


def _wrapper_of(source: Any) -> str | None:
    files = (
        [code.co_filename for code in source.traceback.raw_frames()[0]] if source.traceback else []
    )
    caller = next((file for file in files if not file.startswith(JAX_FOLDER)), "")
    return next((name for ending, name in _WRAPPERS.items() if caller.endswith(ending)), None)


def _places_arrays(settings: Mapping[str, Any]) -> bool:
    shardings = (*settings["in_shardings"], *settings["out_shardings"])
    return any((*settings["in_layouts"], *settings["out_layouts"])) or any(
        each.memory_kind == "pinned_host"
        for each in shardings
        if isinstance(each, jax.sharding.Sharding)
    )


def options_of(jitted: Any) -> dict[str, Any]:
    """The compiler options of what `jax.jit` returned."""
    return dict(jitted._jit_info.compiler_options_kvs)


def donations(
    calls: Sequence[JitCall], arguments: Sequence[Any], results: Sequence[Any]
) -> dict[int, int]:
    """For each donated argument, by position, the result that takes over its memory."""
    heirs: dict[int, Any] = {}
    for call in calls:
        donated, results_left = call.donated, call.results
        # As JAX pairs them: in order, among those of one type, and then among those of one size.
        for key in (attrgetter("shape", "dtype"), attrgetter("size")):
            waiting: dict[Hashable, deque[Any]] = defaultdict(deque)
            for array in donated:
                waiting[key(array)].append(array)
            unpaired = []
            for result in results_left:
                if queue := waiting[key(result)]:
                    heirs[id(queue.popleft())] = result
                else:
                    unpaired.append(result)
            donated, results_left = [x for queue in waiting.values() for x in queue], unpaired

    places, found = {id(result): at for at, result in enumerate(results)}, {}
    for at, array in enumerate(arguments):
        while id(array) in heirs:
            array = heirs.pop(id(array))
            if id(array) in places:
                found[at] = places[id(array)]
    return found
