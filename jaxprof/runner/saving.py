"""Saves a run together with the traces that TensorBoard opens."""

from dataclasses import replace
from typing import TYPE_CHECKING

from jaxprof.analysis.shown_cases import average_devices
from jaxprof.errors import JaxprofError
from jaxprof.reports.exports.job_tracks import job_tracks
from jaxprof.reports.exports.tracks import tracks_of
from jaxprof.reports.exports.xplane import xplane, xplane_name
from jaxprof.reports.terminal.messages import say
from jaxprof.results.file_format.json_file import from_json, to_json
from jaxprof.results.masking import mask_profile
from jaxprof.results.profile import Case, Profile
from jaxprof.results.store import RunStore

if TYPE_CHECKING:
    from jaxprof.runner.model_record import ModelRecord


def save(
    store: RunStore,
    profile: Profile,
    traces: dict[str, Case] | None = None,
    record: "ModelRecord | None" = None,
) -> Profile:
    """Returns the run with its ID. `traces` keeps each trace file's case between saves."""
    saved = replace(profile, id=profile.id or store.new_id())
    add_traces(store, str(saved.id), profile, traces)
    if record:  # First, so that no saved case was built from a file that the record lacks.
        record.save(str(saved.id))
    store.save(saved)
    return saved


def save_again(store: RunStore, profile: Profile) -> None:
    """Adds what was learnt after a run was saved. If that fails, the run stays as it was."""
    if not profile.id:
        return
    try:
        from_json(to_json(profile), "the result")  # A figure past the limits would spoil the run.
        store.save(profile)
    except (JaxprofError, ValueError) as error:
        cause = error.cause if isinstance(error, JaxprofError) else f"{error}."
        say("warning", f"`jaxprof report` will lack this result. {cause}")


def add_traces(
    store: RunStore, run_id: str, profile: Profile, written: dict[str, Case] | None = None
) -> None:
    written = {} if written is None else written
    wanted = {
        xplane_name(index, case): case for index, case in average_devices(profile.cases).items()
    }
    for name, case in wanted.items():
        if written.get(name) is not case:
            trace = xplane(tracks_of(case), name.partition(".")[0], case.is_on_gpu)
            store.write(run_id, name, trace)
            written[name] = case
    # A case moves down when one that was planned before it comes later.
    for file in store.folder(run_id).glob("*.xplane.pb") if profile.plan else ():
        if file.name not in wanted:
            file.unlink(missing_ok=True)
            written.pop(file.name, None)
    if profile.job:
        store.write(run_id, "job.xplane.pb", xplane(job_tracks(mask_profile(profile).job), "job"))
