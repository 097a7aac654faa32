"""Names the kernels of a job's calls that ran in command buffers (CUDA graphs), which hide them.

As `layers` does, it traces the same program without command buffers, here once and on zeros.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import jax

from jaxprof.attribution.command_buffers import Legend
from jaxprof.attribution.events import Event
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.recorder import recording
from jaxprof.errors import RunError
from jaxprof.graph import internals
from jaxprof.job.functions import Outline
from jaxprof.job.jax_hooks import Lowering

_HIDDEN = (
    "Command buffers (CUDA graphs) hide its kernels' names. Run the job with "
    "XLA_FLAGS=--xla_gpu_enable_command_buffer= (an empty value)."
)


def named_calls(
    windows: Sequence[Mapping[str, Sequence[Event]]], plain: Any, lowering: Lowering, device: Device
) -> list[list[Event]]:
    """Each window has the program's events by device. Raises RunError."""
    has_while = Outline.of(internals.as_program(lowering.jaxpr)).has_while
    # On zeros a loop may never end, a callback would reach the user's code, and no peer would come.
    if has_while or lowering.has_callbacks or jax.process_count() > 1:
        raise RunError(_HIDDEN)
    try:
        arguments = jax.block_until_ready(lowering.zeros())
        with recording(device) as traced:
            jax.block_until_ready(plain.unsafe_call(*arguments))
    except (RuntimeError, RunError) as error:  # Most likely there is no room for a second state.
        raise RunError(_HIDDEN) from error
    keys = {name: [x for x in own if x.module] for name, own in traced.trace.events.items()}
    calls = []
    for window in windows:
        each = [_calls_of(events, keys.get(name, [])) for name, events in window.items()]
        calls += [list(chain(*parts)) for parts in zip(*each, strict=False) if all(parts)]
    if not calls:
        raise RunError(_HIDDEN)
    return calls


def _calls_of(events: Sequence[Event], plain: Sequence[Event]) -> list[list[Event]]:
    """A window begins and ends between calls."""
    legend, starts = Legend(plain), range(0, len(events), len(plain)) if plain else ()
    return [legend.named(events[start : start + len(plain)]) for start in starts]
