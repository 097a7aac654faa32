"""Saves a run together with the traces that TensorBoard opens."""

from dataclasses import replace

from jaxprof.reports.exports.xplane import xplane, xplane_name
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore


def save(store: RunStore, profile: Profile, has_changed: bool = False) -> Profile:
    """Returns the run with its ID. `has_changed` is for cases that were saved before."""
    run_id = profile.id or store.new_id()
    add_traces(store, run_id, profile, has_changed)
    saved = replace(profile, id=run_id)
    store.save(saved)
    return saved


def add_traces(store: RunStore, run_id: str, profile: Profile, all_anew: bool = False) -> None:
    for index, case in enumerate(profile.cases):
        name = xplane_name(index, case)
        if all_anew or not (store.folder(run_id) / name).exists():
            store.write(run_id, name, xplane(case, name.partition(".")[0]))
