"""Saves a job's run. Each process of a `jax.distributed` job writes its part under one ID."""

import socket
import time
from contextlib import suppress
from dataclasses import replace

from jaxprof.job.jax_hooks import distributed_state
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore, id_for_now
from jaxprof.runner.saving import add_traces

_KEY, _TIMEOUT_MS = "jaxprof/run", 5000
# The first process shows the run, once the others have saved or this long has passed.
_LONGEST_WAIT_S, _POLL_S = 20.0, 0.1
_runs_so_far = 0


class JobSaver:
    def __init__(self, logdir: str | None) -> None:
        self._store = None if logdir is None else RunStore(logdir)
        self._id: str | None = None
        self._process, self._processes = 0, 1

    def join_other_processes(self) -> None:
        """The ID is that of whichever comes first, so none waits for another."""
        global _runs_so_far
        state = distributed_state()
        if state.client is None or state.num_processes < 2:
            return
        self._process, self._processes = state.process_id, state.num_processes
        _runs_so_far += 1
        with suppress(RuntimeError):  # Another has set it.
            state.client.key_value_set(f"{_KEY}/{_runs_so_far}", id_for_now())
        self._id = state.client.blocking_key_value_get(f"{_KEY}/{_runs_so_far}", _TIMEOUT_MS)

    def save(self, profile: Profile, is_last: bool) -> Profile:
        """Raises RunError. Returns this process's part, or at last for the first, the whole run."""
        store = self._store
        if self._processes > 1:
            host = socket.gethostname()
            part = replace(
                profile.job[0], process=self._process, processes=self._processes, host=host
            )
            cases = [replace(x, location=f"process {self._process}") for x in profile.cases]
            profile = replace(profile, cases=cases, job=[part])
        if store is None:
            return profile
        self._id = self._id or store.new_id()
        profile = replace(profile, id=self._id)
        if self._processes == 1:
            if is_last:
                add_traces(store, self._id, profile)
            store.save(profile)
            return profile
        store.save_part(replace(profile, partial=profile.partial or not is_last), self._process)
        if not is_last or self._process:
            return profile
        whole = self._with_other_parts(store, self._id, profile)
        add_traces(store, self._id, whole)
        store.save(whole)
        return whole

    def _with_other_parts(self, store: RunStore, run_id: str, own: Profile) -> Profile:
        end = time.monotonic() + (1.0 if own.partial else _LONGEST_WAIT_S)
        while (whole := store.read(run_id)).partial and time.monotonic() < end:
            time.sleep(_POLL_S)
        return whole
