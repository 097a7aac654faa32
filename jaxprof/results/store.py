"""The log folder. A run is `LOGDIR/plugins/profile/ID/profile.json`, where TensorBoard looks."""

import os
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from jaxprof.errors import RequestError, RunError, did_you_mean
from jaxprof.results.json_format import read_json, to_json
from jaxprof.results.profile import Profile

DEFAULT_LOGDIR = "traces"
RUN_FILE = "profile.json"


class RunStore:
    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self.logdir = Path(logdir).expanduser()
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
        """An ID that sorts by time: the UTC date and time, then the fraction of a second."""
        while True:
            now = datetime.now(UTC)
            run_id = f"{now:%Y%m%d-%H%M%S}-{now.microsecond * 0x10000 // 1_000_000:04x}"
            try:
                (self._runs / run_id).mkdir(parents=True)
            except OSError as error:
                if not (self._runs / run_id).exists():
                    raise self._cannot_save(error) from error
            else:
                return run_id

    def folder(self, run_id: str) -> Path:
        return self._runs / run_id

    def save(self, profile: Profile) -> None:
        self.write(str(profile.id), RUN_FILE, to_json(profile).encode())

    def write(self, run_id: str, name: str, content: bytes) -> None:
        """Writes by rename, so that a reader never sees half of a file."""
        draft = self.folder(run_id) / f".{name}.draft"
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.folder(run_id) / name)
        except OSError as error:
            raise self._cannot_save(error) from error

    def ids(self) -> list[str]:
        """Oldest first."""
        return sorted(file.parent.name for file in self._runs.glob(f"*/{RUN_FILE}"))

    def read(self, run_id: str) -> Profile:
        return read_json(self._runs / run_id / RUN_FILE)

    def load(self, run: str | os.PathLike[str]) -> Profile:
        """`run` is `latest`, an ID or its start, a run's folder or a JSON file."""
        run, path, ids = os.fspath(run), Path(run).expanduser(), self.ids()
        if run in ids:
            return self.read(run)
        if run != "latest" and os.path.exists(path):  # noqa: PTH110 - False for too long a name
            return read_json(path / RUN_FILE if path.is_dir() else path)
        matches = ids[-1:] if run == "latest" else [i for i in ids if i.startswith(run)]
        if len(matches) == 1:
            return self.read(matches[0])
        if matches:
            raise RequestError(
                f"{len(matches)} runs start with '{run}', the latest being {matches[-1]}.",
                "Give more of the ID. `jaxprof runs` lists them.",
            )
        if run == "latest":
            raise RequestError(
                f"There are no saved runs in {self.logdir}.",
                "Make one with `jaxprof layers squeezenet`, or name another folder with --logdir.",
            )
        raise RequestError(
            f"'{run}' is neither a file nor a run in {self.logdir}.",
            f"{did_you_mean(run, ['latest', *ids])}`jaxprof runs` lists the saved runs.",
        )

    def _cannot_save(self, error: OSError) -> RunError:
        return RunError(
            f"Could not save the run in {self.logdir}: {error.strerror}.",
            "Free some space there, or choose another folder with --logdir.",
        )
