"""The functions that Python programs call."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from jaxprof.reports.messages import progress_bar, show_warnings
from jaxprof.results.profile import Profile
from jaxprof.results.store import DEFAULT_LOGDIR, RunStore
from jaxprof.runner.request import Request


def profile(
    model: Any,
    *inputs: Any,
    device: Any = "auto",
    batch: int | Sequence[int] | None = None,
    size: int | str | Sequence[int | str] | None = None,
    dtype: Any = None,
    weights: Any = None,
    args: Mapping[str, Any] | None = None,
    call_args: Mapping[str, Any] | None = None,
    method: str | None = None,
    runs: int | None = None,
    warmup: int | None = None,
    alone: bool = True,
    in_model: bool = True,
    logdir: str | os.PathLike[str] = DEFAULT_LOGDIR,
    save: bool = True,
) -> Profile:
    """Times each layer inside the compiled model and alone, as `jaxprof layers` does.

    Args:
        model: A Linen, NNX or Equinox module or its class, a function, or a name such as
            "squeezenet" or "file.py:Net".
        *inputs: The positional arguments of the call. Arrays and pytrees of them are inputs, a
            `jax.ShapeDtypeStruct` gets random data, and anything else is static.
        device: "auto", "cpu", "gpu", "gpu:N", "tpu", or one of `jax.devices()`.
        batch: Resizes axis 0 of the inputs.
        size: Resizes an image (416, or "1024x2048") or a sequence.
        dtype: Casts floating weights and inputs.
        weights: A checkpoint's path, or a tree of arrays such as Linen's variables.
        args: Keyword arguments for the constructor or factory.
        call_args: Keyword arguments for the call, such as `{"train": False}`.
        method: The method to call, if not `__call__`.
        runs: Samples of each layer. By default, until the medians are steady or time is up.
        warmup: Untimed calls before each burst of samples.
        alone: Whether each layer is timed by itself.
        in_model: Whether each layer is timed inside the compiled model.
        logdir: Where the run is saved.
        save: Whether it is saved.

    A list for `device`, `batch`, `size` or `dtype` gives one case for each combination.

    Raises:
        JaxprofError: With the cause and the fix. If the model raised, that is its `__cause__`.
        KeyboardInterrupt: After saving what was measured, marked as partial.
    """
    from jaxprof.runner.run import run

    request = Request(
        model,
        inputs,
        devices=device if isinstance(device, (list, tuple)) else [device],
        batch=_as_text(batch),
        size=_size_as_text(size),
        dtype=_as_text(dtype),
        weights=weights,
        args=args or {},
        call_args=call_args or {},
        method=method,
        runs=runs,
        warmup=warmup,
        alone=alone,
        in_model=in_model,
    )
    with progress_bar() as progress:
        outcome = run(request, RunStore(logdir) if save else None, progress)
    if outcome.failure:
        if outcome.profile.id:
            print(f"What was measured is saved as run {outcome.profile.id}.", file=sys.stderr)
        raise outcome.failure
    if "ipykernel" not in sys.modules:  # A notebook shows them under the table.
        show_warnings(outcome.profile)
    return outcome.profile


def load(
    run: str | os.PathLike[str] = "latest", *, logdir: str | os.PathLike[str] = DEFAULT_LOGDIR
) -> Profile:
    """Opens a saved run by its ID or the start of it, its folder, a JSON file, or "latest"."""
    return RunStore(logdir).load(run)


def _size_as_text(size: Any) -> str | None:
    """A tuple is a height and a width, as everywhere else in Python; a list is several sizes."""
    sizes = size if isinstance(size, list) else [size]
    texts = ["x".join(map(str, item)) if isinstance(item, tuple) else item for item in sizes]
    return None if size is None else _as_text(texts)


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    items = value if isinstance(value, (list, tuple, range)) else [value]
    return ",".join(item.__name__ if isinstance(item, type) else str(item) for item in items)
