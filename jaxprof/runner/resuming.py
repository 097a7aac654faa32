"""`--resume`: whether a saved run is the one that a request describes."""

from collections.abc import Sequence

from jaxprof.errors import RequestError, first_few
from jaxprof.request import Request
from jaxprof.results.profile import Case, Profile, total
from jaxprof.results.store import RunStore

# These say where and how its cases are reached, which may change.
_OF_THE_PLACE = {"on", "sbatch", "ssh_config", "board_python", "cpu_devices", "matmul_precision"}
_START_AGAIN = "Drop --resume to start a new run."


def run_to_resume(name: str, store: RunStore) -> Profile:
    run = store.load(name)
    if run.id not in store.ids():
        cause = f"{name} is not in the log folder {store.logdir}, where a run is resumed."
        raise RequestError(cause, "Name its folder with --logdir.")
    if not (run.plan and run.plan.fingerprint):
        raise RequestError(
            f"{name} cannot be resumed: it has no record of its cases and its model's files.",
            "Only runs that this version of `jaxprof layers` made of a named model can be "
            "resumed. " + _START_AGAIN,
        )
    return store.read_as_saved(str(run.id))


def check_is_the_same(
    run: Profile, request: Request, keys: Sequence[str], files: str | None
) -> None:
    assert run.plan
    if files != run.plan.fingerprint:
        raise RequestError(
            f"The model has changed since run {run.id}: its name, its source, its inputs or its "
            "weights differ.",
            f"Undo that, or run this from the same folder as before. {_START_AGAIN}",
        )
    ours, theirs = request.settings(), run.settings
    names = [x for x in {*ours, *theirs} - _OF_THE_PLACE if ours.get(x) != theirs.get(x)]
    if names or set(keys) != set(run.plan.keys):
        cases = first_few(sorted(set(keys) ^ set(run.plan.keys)))
        what = f"{first_few(sorted(names))} differ" if names else f"only one of them has {cases}"
        raise RequestError(
            f"These options are not those of run {run.id}: {what}.",
            "Give only --resume, to reuse the run's own options. A run in one place may also "
            "take a new --on.",
        )


def check_has_the_same_parameters(case: Case, earlier: Sequence[Case]) -> None:
    """The fingerprint leaves out files that lie on another machine, or in a package."""
    alike = (x for x in earlier if (x.runtime, x.size) == (case.runtime, case.size))
    counts = {total(row.params for row in each.rows) for each in alike}
    if counts and total(row.params for row in case.rows) not in counts:
        raise RequestError(
            "The model has changed: its number of parameters is different.", _START_AGAIN
        )
