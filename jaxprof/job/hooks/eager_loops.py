"""A scan or a while loop outside any jit, as the call of a function. Uses JAX's privates.

JAX runs such a loop as one operation. The user's body and carry are still in the frames above it.
Under an eager `grad` or `vmap`, each pass is a function of its own, and its layers have only the
names of `jax.named_scope` and of Linen's modules.
"""

import inspect
import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import jax

from jaxprof.graph.jit_calls import JAX_FOLDER
from jaxprof.job.hooks.user_calls import EagerLoop, FunctionIdentity, UserCall

_LOOPS = str(Path(JAX_FOLDER, "lax", "control_flow", "loops.py"))
_OWN_FOLDER = str(Path(__file__).parent)
_TRANSFORMATIONS = str(Path(JAX_FOLDER, "interpreters"))
# For each primitive, the function that makes it and the setting that holds its body.
_PRIMITIVES = {"scan": ("scan", "jaxpr"), "while": ("while_loop", "body_jaxpr")}


class _Written(NamedTuple):
    body: Any
    run: Callable[..., Any]
    args: tuple[Any, ...]


def as_loop(call: UserCall, frame: FrameType | None) -> UserCall:
    """The user's loop, if `call` is the eager operation that runs one, and otherwise `call`."""
    operation = call.function
    if not hasattr(operation, "_apply_primitive") or operation.__name__ not in _PRIMITIVES:
        return call
    kind, setting = _PRIMITIVES[operation.__name__]
    body = inspect.getclosurevars(operation).nonlocals["params"][setting]
    source = getattr(body, "jaxpr", body).debug_info
    frames = _loop_frames(frame)
    if not frames:  # Under `grad` or `vmap`, only the transformed body says what runs.
        if (source.func_filename or JAX_FOLDER).startswith(JAX_FOLDER):
            return call
        key = kind, source.func_src_info, len(call.args)
        loop = EagerLoop(f"{kind}({source.func_name})", key)
        return replace(call, loop=loop, jitted_at=math.inf)
    kind, outermost = list(frames.items())[-1]
    written = _READERS[kind](outermost.f_locals)
    body_call = replace(call, function=written.body)
    if body_call.is_eager:  # One of JAX's own functions has the loop.
        return call
    written.run.__name__ = written.run.__qualname__ = name = f"{kind}({body_call.name})"
    return UserCall(
        function=written.run,
        make_jitted=partial(jax.jit, written.run),
        args=written.args,
        kwargs={},
        statics=(),
        identity=FunctionIdentity(written.body),
        loop=EagerLoop(name, (kind, body_call.key)),
    )


def _loop_frames(top: FrameType | None) -> dict[str, FrameType]:
    """The frames of JAX's loop functions, innermost first. None count under a transformation."""
    found: dict[str, FrameType] = {}
    for frame, _ in traceback.walk_stack(top):
        file = frame.f_code.co_filename
        if file.startswith(_TRANSFORMATIONS):
            return {}
        if not file.startswith((JAX_FOLDER, _OWN_FOLDER)):
            break
        if file == _LOOPS and frame.f_code.co_name in _READERS:
            found[frame.f_code.co_name] = frame
    return found


def _of_scan(known: Mapping[str, Any]) -> _Written:
    body = known["f"]
    settings = {name: known[name] for name in ("length", "reverse", "unroll")}
    args = known["init_flat"].unflatten(), known["xs_flat"].unflatten()
    return _Written(body, lambda carry, xs: jax.lax.scan(body, carry, xs, **settings), args)


def _of_while_loop(known: Mapping[str, Any]) -> _Written:
    condition, body = known["cond_fun"], known["body_fun"]
    args = (known["init_val_flat"].unflatten(),)
    return _Written(body, lambda carry: jax.lax.while_loop(condition, body, carry), args)


def _of_fori_loop(known: Mapping[str, Any]) -> _Written:
    body, unroll = known["body_fun"], known["unroll"]
    lower, upper = known["lower"], known["upper"]

    def run(carry: Any) -> Any:
        """Returns the index too, since the eager operation keeps it even if nothing reads it."""
        return jax.lax.fori_loop(
            lower, upper, lambda at, pair: (at, body(at, pair[1])), (lower, carry), unroll=unroll
        )

    return _Written(body, run, (known["init_val"],))


def _of_map(known: Mapping[str, Any]) -> _Written:
    body, size = known["f"], known["batch_size"]
    return _Written(body, lambda xs: jax.lax.map(body, xs, batch_size=size), (known["xs"],))


_READERS: dict[str, Callable[[Mapping[str, Any]], _Written]] = {
    "scan": _of_scan,
    "while_loop": _of_while_loop,
    "fori_loop": _of_fori_loop,
    "map": _of_map,
}
