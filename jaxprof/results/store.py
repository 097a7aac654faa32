"""The log folder. A run is `LOGDIR/plugins/profile/ID/profile.json`, where TensorBoard looks."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from jaxprof.errors import RequestError, RunError, did_you_mean
from jaxprof.results import published
from jaxprof.results.case_selection import select_cases
from jaxprof.results.file_format.json_file import read_json, to_json
from jaxprof.results.file_format.outlines import read_outline
from jaxprof.results.masking import mask_profile
from jaxprof.results.profile import Profile
from jaxprof.results.user_input import exists, expand_user
from jaxprof.whole_files import write_whole

DEFAULT_LOGDIR = "traces"
RUN_FILE, _PART_FILE = "profile.json", "part-{}.json"
_FROM_THE_END = {"latest": 1, "previous": 2}
# In a job's folder, for each process: where it takes captures, and a mark if it was killed.
_MAILBOX, _KILLED_FILE = "running-{}", "killed-{}"
_JOB_FILE = "capture-of"  # In a capture's folder, this has its job's ID.
STILL_RUNNING = (
    "The job was running when this was saved, so it may lack per-layer tables. If it runs no "
    "more, it was killed outright before they were made."
)
_KILLED = (
    "The job was running when this was saved. It was then killed outright, along with jaxprof, "
    "before {} per-layer tables were made."
)


def id_for_now() -> str:
    """IDs sort by time: the UTC date and time, then the fraction of a second."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond * 0x10000 // 1_000_000:04x}"


def _read_folder(folder: Path, read: Callable[[Path], Profile] = read_json) -> Profile:
    """The parts that a job's processes saved are newer than the run that one of them joined."""
    parts = [read(file) for file in sorted(folder.glob(_PART_FILE.format("*")))]
    if parts and all(part.job for part in parts):
        return join_parts([_with_its_end(folder, part) for part in parts])
    return _with_its_end(folder, read(folder / RUN_FILE))


def _with_its_end(folder: Path, profile: Profile) -> Profile:
    """A supervisor that is killed outright cannot save, so its witness leaves a mark."""
    if len(profile.job) != 1 or STILL_RUNNING not in (part := profile.job[0]).notes:
        return profile
    if not exists(folder / _KILLED_FILE.format(part.process)):
        return profile
    killed = _KILLED.format("the rest of its" if profile.cases else "its")
    notes = [killed if note == STILL_RUNNING else note for note in part.notes]
    return replace(profile, job=[replace(part, notes=notes)])


def join_parts(parts: Sequence[Profile]) -> Profile:
    """One run of what a job's processes saved. It is partial if any part is partial or missing."""
    parts = sorted(parts, key=lambda part: part.job[0].process)
    first = parts[0]
    return replace(
        first,
        cases=[case for part in parts for case in part.cases],
        job=[part.job[0] for part in parts],
        partial=len(parts) < first.job[0].processes or any(part.partial for part in parts),
    )


class RunStore:
    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self.logdir = expand_user(logdir)
        self._runs = self.logdir / "plugins" / "profile"

    def check_writable(self) -> None:
        """Creates nothing, so that a request that fails later leaves no empty folder behind."""
        try:
            nearest = next(p for p in (self._runs, *self._runs.parents) if os.path.lexists(p))
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise RequestError(
                f"Cannot write to the log folder {self.logdir}: {error.strerror}.",
                "Choose another with --logdir, or pass --no-save.",
            ) from error

    def new_id(self) -> str:
        while True:
            run_id = id_for_now()
            try:
                (self._runs / run_id).mkdir(parents=True)
            except OSError as error:
                if not (self._runs / run_id).exists():
                    raise self._cannot_save(error) from error
            else:
                return run_id

    def folder(self, run_id: str) -> Path:
        return self._runs / run_id

    def remove(self, run_id: str) -> None:
        shutil.rmtree(self.folder(run_id), ignore_errors=True)

    def mailbox(self, run_id: str, process: int) -> Path:
        return self.folder(run_id) / _MAILBOX.format(process)

    def mailboxes(self, run_id: str | None = None) -> list[Path]:
        """Those of one job, or of all. A job has them while it runs, or if it was killed."""
        pattern = _MAILBOX.format("[0-9]*")
        with suppress(OSError):
            found = self.folder(run_id).glob(pattern) if run_id else self._runs.glob(f"*/{pattern}")
            return sorted(found, key=lambda each: (each.parent.name, len(each.name), each.name))
        return []

    def jobs_folder(self, run_id: str) -> Path:
        """Where a cluster's jobs leave their logs and results."""
        return self.logdir / "slurm" / run_id

    def remove_jobs_folder(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # Another run's folder may be there.
            folder.parent.rmdir()

    def save(self, profile: Profile) -> None:
        profile = mask_profile(profile, keeps_paths_of_request=profile.plan is not None)
        if profile.job and (capture := profile.job[0].capture) and capture.job:
            self.write(str(profile.id), _JOB_FILE, capture.job.encode())
        self.write(str(profile.id), RUN_FILE, to_json(profile).encode())

    def save_part(self, part: Profile, process: int) -> None:
        """Any of a job's processes may be the first to save."""
        run_id, content = str(part.id), to_json(mask_profile(part)).encode()
        with suppress(OSError):  # `write` reports the failure.
            self.folder(run_id).mkdir(parents=True, exist_ok=True)
        self.write(run_id, _PART_FILE.format(process), content)
        if not (self.folder(run_id) / RUN_FILE).exists():
            self.save(join_parts([part]))

    def write(self, run_id: str, name: str, content: bytes) -> None:
        try:
            write_whole(self.folder(run_id) / name, content)
        except OSError as error:
            raise self._cannot_save(error) from error

    def ids(self) -> list[str]:
        """The IDs of the saved runs, oldest first."""
        files = self._runs.glob(f"*/{RUN_FILE}") if exists(self._runs) else ()
        return sorted(file.parent.name for file in files)

    def read(self, run_id: str) -> Profile:
        return mask_profile(self.read_as_saved(run_id))

    def read_outline(self, run_id: str) -> Profile:
        """Only what a list of runs shows, which is far quicker to read."""
        return mask_profile(_read_folder(self._runs / run_id, read_outline))

    def read_as_saved(self, run_id: str) -> Profile:
        """For --resume, which needs the command's real paths. The result is not fit to show."""
        return _read_folder(self._runs / run_id)

    def load(self, run: str | os.PathLike[str]) -> Profile:
        """`run` is `latest`, `previous`, an ID or its start, `published:NAME`, a run's folder
        or a JSON file. `@` and a choice of cases may follow.
        """
        run = os.fspath(run)
        name, at, choice = run.rpartition("@")
        if at and name and "/" not in choice.replace("://", "") and not exists(run):
            return select_cases(self._load(name), choice)
        return self._load(run)

    def with_baseline(self, run: Profile) -> list[Profile]:
        """The run, after the one that it was measured against if that is in this folder."""
        if run.baseline and run.baseline in self.ids():
            with suppress(RequestError):  # The run is worth showing even if the other is damaged.
                return [self.read(run.baseline), run]
        return [run]

    def _load(self, run: str) -> Profile:
        if run.startswith(published.PREFIX):
            return published.load(run)
        path, ids = expand_user(run), self.ids()
        if run in ids:
            return self.read(run)
        if run not in _FROM_THE_END and exists(run):
            return mask_profile(_read_folder(path) if path.is_dir() else read_json(path))
        if run in _FROM_THE_END:
            return self._load_recent(ids, _FROM_THE_END[run])
        matches = [each for each in ids if each.startswith(run)]
        if len(matches) == 1:
            return self.read(matches[0])
        if matches:
            raise RequestError(
                f"{len(matches)} runs start with '{run}', the latest being {matches[-1]}.",
                "Give more of the ID. `jaxprof runs` lists them.",
            )
        raise RequestError(
            f"'{run}' is neither a file nor a run in {self.logdir}.",
            did_you_mean(run, [*_FROM_THE_END, *ids, *published.ids()])
            + "`jaxprof runs` lists the saved runs.",
        )

    def _load_recent(self, ids: Sequence[str], from_the_end: int) -> Profile:
        recent = self.latest_two(ids)
        if len(recent) < from_the_end:
            count = "is only one saved run" if ids else "are no saved runs"
            if len(ids) > 1:
                count += ", apart from its captures,"
            raise RequestError(
                f"There {count} in {self.logdir}.",
                "Make one with `jaxprof layers squeezenet`, or name another folder with --logdir.",
            )
        return self.read(recent[from_the_end - 1])

    def latest_two(self, ids: Sequence[str]) -> list[str]:
        """`latest` and `previous`, as far as there are any.

        A capture is the latest only while its job runs, and that job is then the previous.
        """
        found: list[str] = []
        for run_id in reversed(ids):
            if (job := self._job_of(run_id)) not in ids:
                found.append(run_id)
            elif not found and self.mailboxes(job):
                found += [run_id, job]
            if len(found) == 2:
                break
        return found

    def _job_of(self, run_id: str) -> str:
        """The ID of the job that a run is a capture of. For any other run it is empty."""
        with suppress(OSError, ValueError):
            return (self.folder(run_id) / _JOB_FILE).read_text()
        return ""

    def _cannot_save(self, error: OSError) -> RunError:
        return RunError(
            f"Could not save the run in {self.logdir}: {error.strerror}.",
            "Free some space there, or choose another folder with --logdir.",
        )
