"""Saves a run together with the traces that TensorBoard opens."""

from dataclasses import replace

from jaxprof.reports.exports.job_tracks import job_tracks
from jaxprof.reports.exports.tracks import tracks_of
from jaxprof.reports.exports.xplane import xplane, xplane_name
from jaxprof.results.combining import combined
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore


def save(store: RunStore, profile: Profile, changed: int | None = None) -> Profile:
    """Returns the run with its ID. `changed` is the one case that is not saved as it is now."""
    saved = replace(profile, id=profile.id or store.new_id())
    add_traces(store, str(saved.id), profile, changed)
    store.save(saved)
    return saved


def add_traces(store: RunStore, run_id: str, profile: Profile, only: int | None = None) -> None:
    for index, case in combined(profile.cases).items():
        if only in (None, index):
            name = xplane_name(index, case)
            store.write(
                run_id, name, xplane(tracks_of(case), name.partition(".")[0], case.is_on_gpu)
            )
    if profile.job:
        store.write(run_id, "job.xplane.pb", xplane(job_tracks(profile.job), "job"))
