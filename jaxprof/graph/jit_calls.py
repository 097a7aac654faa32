"""The settings of the outermost `jax.jit` calls in a trace. JAX ignores an inner call's."""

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
    """One outermost `jax.jit` call. Its arrays are tracers, which are known by identity."""

    donated: Sequence[Any]
    results: Sequence[Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    places_arrays: bool = False  # in the host's memory, or in a given layout
    constants: Sequence[Any] = ()  # the arrays that the function closes over
    wrapper: str | None = None  # the framework's own jit that made the call


_calls: ContextVar[list[JitCall]] = ContextVar("jit_calls")


def jit_calls() -> list[JitCall]:
    """The calls so far, inside `recording_jit_calls`."""
    return _calls.get()


@contextmanager
def recording_jit_calls() -> Iterator[None]:
    """Records the outermost jit calls, and lets them have compiler options.

    Enter this context inside the traced function.
    """
    rules = importlib.import_module("jax._src.interpreters.partial_eval").custom_staging_rules
    stage, calls = rules[jit_p], list[JitCall]()
    with core.take_current_trace() as outermost:
        pass

    def record(trace: Any, source: Any, *operands: Any, **settings: Any) -> Any:
        if trace is not outermost:
            return stage(trace, source, *operands, **settings)
        results = stage(trace, source, *operands, **settings | {"compiler_options_kvs": ()})
        calls.append(
            JitCall(
                donated=list(compress(operands, settings["donated_invars"])),
                results=results,
                options=dict(settings["compiler_options_kvs"]),
                places_arrays=_places_arrays(settings),
                constants=settings["jaxpr"].consts,
                wrapper=_wrapper_of(source),
            )
        )
        return results

    token = _calls.set(calls)
    rules[jit_p] = record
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
    aliases: dict[int, Any] = {}
    for call in calls:
        donated, results_left = call.donated, call.results
        # As JAX pairs them: in order, among arrays of one type, then among arrays of one size.
        for key in (attrgetter("shape", "dtype"), attrgetter("size")):
            waiting: dict[Hashable, deque[Any]] = defaultdict(deque)
            for array in donated:
                waiting[key(array)].append(array)
            unpaired = []
            for result in results_left:
                if queue := waiting[key(result)]:
                    aliases[id(queue.popleft())] = result
                else:
                    unpaired.append(result)
            donated, results_left = [x for queue in waiting.values() for x in queue], unpaired

    places, found = {id(result): at for at, result in enumerate(results)}, {}
    for at, array in enumerate(arguments):
        while id(array) in aliases:
            array = aliases.pop(id(array))
            if id(array) in places:
                found[at] = places[id(array)]
    return found
