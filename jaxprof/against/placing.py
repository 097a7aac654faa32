"""Sets up the two sides, and has their pairs measured here or in one task of a place."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from jaxprof import in_revision
from jaxprof.against.model_in_revision import request_in_copy
from jaxprof.against.revision import (
    Revision,
    copy_permissions,
    copy_revision,
    original_path,
    path_in_copy,
)
from jaxprof.against.session import Goal, Pair, measure_pairs
from jaxprof.against.side import Side, SideProcess, TimeIsUp
from jaxprof.backends.protocol import CaseSpec, Progress
from jaxprof.cache_folder import make_private_folder
from jaxprof.errors import RequestError, RunError
from jaxprof.interrupts import postponing_interrupts
from jaxprof.options.groups import EdgeOptions, RemoteOptions
from jaxprof.request import Request
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore, id_for_now
from jaxprof.results.user_input import exists, expand_user
from jaxprof.runner.executors.tasks import at_site, task_for
from jaxprof.runner.new_run import as_requested
from jaxprof.runner.plan import plan
from jaxprof.sources.files.option_paths import ON_HOST, absolute
from jaxprof.sources.files.upload import ModelFiles, ProjectCopy, files_of
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.workers.places.local import HERE
from jaxprof.workers.portable_model import make_portable
from jaxprof.workers.protocol import Failure, Lost, Site

WORKING_TREE = "the working tree"


@dataclass(frozen=True)
class _Layout:
    """Where the sides' files are. Paths are texts, since each Python pickles them its own way."""

    revision: str  # its name
    tree: str
    copy: str
    start: str  # the working folder, from either of those
    scratch: str
    packages: list[str]  # of the revision

    def sides(self, base: Request, new: Request, path_of: Callable[[str], Path]) -> list[Side]:
        tree, copy = path_of(self.tree), path_of(self.copy)
        variables = {in_revision.VARIABLE: json.dumps([str(tree), str(copy), *self.packages])}
        return [
            Side(self.revision, base, copy / self.start, variables),
            Side(WORKING_TREE, new, tree / self.start, {}),
        ]


@dataclass(frozen=True)
class PairReply:
    """A pair, or else why the time was up."""

    pair: Pair | None = None
    time_is_up: Failure | None = None


def measure_somewhere(
    request: Request,
    revision: Revision,
    goal: Goal,
    store: RunStore,
    send: Callable[[Pair], None],
    progress: Progress,
) -> None:
    """As `measure_pairs`, where --on says."""
    request = replace(request, measuring=replace(request.measuring, repeat=1))
    specs = plan(request)
    if len(addresses := {spec.on for spec in specs}) > 1:
        cause = "--against measures both versions on one machine."
        raise RequestError(cause, "Give one --on, and only devices that it has.")
    (address,), jobs_folder = addresses, store.jobs_folder(id_for_now())
    has_lost_job = False
    try:
        with _scratch_folder(jobs_folder if address.SHARES_FILES else None) as folder:
            layout = _copy(revision, folder)
            in_copy = request_in_copy(request, revision, Path(layout.copy))
            sides = layout.sides(in_copy, request, Path)
            if address == HERE:
                return measure_pairs(sides, goal, folder, send, progress)
            loss = _in_a_place(sides, layout, goal, jobs_folder, send, progress)
        if loss:
            has_lost_job = True
            raise RunError(f"The task {loss.verb}: {loss.reason}.", loss.fix or "Run it again.")
    finally:
        if address.SHARES_FILES and not has_lost_job:  # A lost job's log is in the folder.
            store.remove_jobs_folder(jobs_folder)


@contextmanager
def _scratch_folder(parent: Path | None) -> Iterator[Path]:
    try:
        if parent:
            make_private_folder(parent)
        temporary = tempfile.TemporaryDirectory(prefix="jaxprof-", dir=parent)
    except OSError as error:
        cause = f"The revision cannot be copied to {error.filename}: {error.strerror}."
        raise RequestError(cause, "Choose another --logdir." if parent else "Set TMPDIR.") from None
    try:
        yield Path(temporary.name).resolve()
    finally:
        with postponing_interrupts():
            temporary.cleanup()


def _copy(revision: Revision, folder: Path) -> _Layout:
    copy, start = copy_revision(revision, folder), Path.cwd().relative_to(revision.tree)
    (copy / start).mkdir(parents=True, exist_ok=True)
    packages = in_revision.packages_in(copy, copy / start)
    return _Layout(revision.name, str(revision.tree), str(copy), str(start), str(folder), packages)


def _in_a_place(
    sides: Sequence[Side],
    layout: _Layout,
    goal: Goal,
    jobs_folder: Path,
    send: Callable[[Pair], None],
    progress: Progress,
) -> Lost | None:
    """All pairs are one task, so that they have one machine."""
    base, request = sides[0], sides[1].request
    specs, model = plan(request), make_portable(base.request.model, lambda: Path(layout.scratch))
    base = replace(base, request=replace(base.request, model=model))
    copy = ProjectCopy(model, base.folder, partial(_files_of_revision, base, layout, goal.seconds))
    setup = replace(request.setup(jobs_folder, can_be_resumed=False), copy=copy)
    work = partial(_measure_at_site, _without_what_stays_here(request), layout, goal)
    place = specs[0].on.open(setup)
    try:
        for _, result in place.run([task_for(specs, work, PairReply, name="against")], progress):
            if isinstance(result, Failure):
                raise place.explain(result)
            if isinstance(result, Lost):
                return result
            if result.time_is_up:
                raise TimeIsUp(result.time_is_up.cause, result.time_is_up.fix)
            if result.pair:
                send(_with_runs(result.pair, partial(_as_here, request)))
    finally:
        place.stop()
    return None


def _without_what_stays_here(request: Request) -> Request:
    """The place sends the model itself, with the paths that its files have there."""
    return replace(
        request,
        model=ModelSpec(None),
        model_options=replace(request.model_options, weights=None),
        edge=EdgeOptions(),
        remote=RemoteOptions(),
        places=(),
        command=None,
    )


def _as_here(request: Request, run: Profile) -> Profile:
    return replace(as_requested(run, request), model=str(request.model.target))


def _with_runs(pair: Pair, change: Callable[[Profile], Profile]) -> Pair:
    return replace(pair, base=change(pair.base), new=change(pair.new))


def _measure_at_site(
    request: Request,
    layout: _Layout,
    goal: Goal,
    specs: Sequence[CaseSpec],
    site: Site,
    send: Callable[[PairReply], None],
    progress: Progress,
) -> None:
    def located(run: Profile) -> Profile:
        return replace(run, cases=[at_site(case, site) for case in run.cases])

    def send_pair(pair: Pair) -> None:
        send(PairReply(_with_runs(pair, located)))

    assert site.model_in_copy
    models = (replace(x, records_files=False) for x in (site.model_in_copy, site.model))
    base, new = (replace(request, model=model) for model in models)
    sides, folder = layout.sides(base, new, site.path_of), site.path_of(layout.scratch)
    try:
        measure_pairs(sides, goal, folder, send_pair, progress)
    except TimeIsUp as error:
        send(PairReply(time_is_up=Failure.of(error)))


def _files_of_revision(side: Side, layout: _Layout, seconds: float) -> ModelFiles:
    """Only a process that is inside the copy finds the revision's imports."""
    tree, copy, scratch = Path(layout.tree), Path(layout.copy), Path(layout.scratch)
    copy_permissions(tree, copy)
    extra = [
        own for text in side.request.remote.send if (own := _send_in_copy(text, tree, scratch))
    ]
    work = partial(_list_files, extra, partial(original_path, scratch))
    with closing(SideProcess(side, work, scratch, time.monotonic() + seconds)) as process:
        return process.result("being searched for its files")


def _send_in_copy(text: str, tree: Path, scratch: Path) -> str | None:
    """A value of --send as it is for the revision. None if the revision has no such file."""
    prefix = ON_HOST if text.startswith(ON_HOST) else ""
    path = expand_user(text.removeprefix(prefix))
    own = path_in_copy(scratch, absolute(path))
    is_near = path.is_relative_to(tree) or not path.is_absolute()  # Any other is shared.
    return f"{prefix}{own}" if is_near and exists(own) else None


def _list_files(
    extra: Sequence[str], original: Callable[[Path], Path], request: Request
) -> ModelFiles:
    return files_of(request.model, extra, original)
