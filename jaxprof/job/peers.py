"""Which process of a `jax.distributed` job this is, and the run ID that they all save under."""

import itertools
from contextlib import suppress
from typing import NamedTuple

from jaxprof.job.hooks.jax_hooks import distributed_state
from jaxprof.results.store import id_for_now

_KEY, _TIMEOUT_MS = "jaxprof/run", 5000
_recordings = itertools.count(1)


class Peers(NamedTuple):
    process: int = 0
    processes: int = 1
    run_id: str | None = None


def join_peers() -> Peers:
    """The ID is that of whichever process comes first, so none waits for another."""
    state = distributed_state()
    if state.client is None or state.num_processes < 2:
        return Peers()
    key = f"{_KEY}/{next(_recordings)}"
    with suppress(RuntimeError):  # Another process has set the key.
        state.client.key_value_set(key, id_for_now())
    run_id = state.client.blocking_key_value_get(key, _TIMEOUT_MS)
    return Peers(state.process_id, state.num_processes, run_id)
