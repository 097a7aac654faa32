"""The log folder. A run is `LOGDIR/plugins/profile/ID/profile.json`, where TensorBoard looks."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from jaxprof.errors import RequestError, RunError, did_you_mean
from jaxprof.results import published
from jaxprof.results.case_selection import select_cases
from jaxprof.results.file_format.json_file import read_json, to_json
from jaxprof.results.masking import mask_profile
from jaxprof.results.profile import Profile
from jaxprof.results.user_input import exists, expand_user
from jaxprof.whole_files import write_whole

DEFAULT_LOGDIR = "traces"
RUN_FILE, _PART_FILE = "profile.json", "part-{}.json"
_FROM_THE_END = {"latest": 1, "previous": 2}


def id_for_now() -> str:
    """IDs sort by time: the UTC date and time, then the fraction of a second."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond * 0x10000 // 1_000_000:04x}"


def _read_folder(folder: Path) -> Profile:
    """The parts that a job's processes saved are newer than the run that one of them joined."""
    parts = [read_json(file) for file in sorted(folder.glob(_PART_FILE.format("*")))]
    if parts and all(part.job for part in parts):
        return _join_parts(parts)
    return read_json(folder / RUN_FILE)


def _join_parts(parts: Sequence[Profile]) -> Profile:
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

    def jobs_folder(self, run_id: str) -> Path:
        """Where a cluster's jobs leave their logs and results."""
        return self.logdir / "slurm" / run_id

    def remove_jobs_folder(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # Another run's folder may be there.
            folder.parent.rmdir()

    def save(self, profile: Profile) -> None:
        profile = mask_profile(profile, keeps_paths_of_request=profile.plan is not None)
        self.write(str(profile.id), RUN_FILE, to_json(profile).encode())

    def save_part(self, part: Profile, process: int) -> None:
        """Any of a job's processes may be the first to save."""
        run_id, content = str(part.id), to_json(mask_profile(part)).encode()
        with suppress(OSError):  # `write` reports the failure.
            self.folder(run_id).mkdir(parents=True, exist_ok=True)
        self.write(run_id, _PART_FILE.format(process), content)
        if not (self.folder(run_id) / RUN_FILE).exists():
            self.save(_join_parts([part]))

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
        if len(ids) < from_the_end:
            count = "is only one saved run" if ids else "are no saved runs"
            raise RequestError(
                f"There {count} in {self.logdir}.",
                "Make one with `jaxprof layers squeezenet`, or name another folder with --logdir.",
            )
        return self.read(ids[-from_the_end])

    def _cannot_save(self, error: OSError) -> RunError:
        return RunError(
            f"Could not save the run in {self.logdir}: {error.strerror}.",
            "Free some space there, or choose another folder with --logdir.",
        )
