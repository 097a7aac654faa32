"""How a job and its supervisor speak: through files, so that the job holds no descriptor."""

import os
import pickle
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from jaxprof.errors import JaxprofError
from jaxprof.job.options import JobOptions
from jaxprof.results.profile import Profile

# `startup/sitecustomize.py` reads it, and takes it out again.
_VARIABLE = "JAXPROF_JOB"


@dataclass(frozen=True)
class Start:
    options: JobOptions
    started: float  # by `time.monotonic`


@dataclass(frozen=True)
class Report:
    """What the job's process knows so far. Only the supervisor knows how it ends."""

    profile: Profile | None = None  # None if nothing was seen of JAX
    is_finishing: bool = False
    is_final: bool = False
    exception: str | None = None  # the type of the one that ended the script
    problems: list[JaxprofError] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)  # all so far, for whoever is waiting


class Channel:
    """A folder that only its owner can open, since its files are pickles and are not masked."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def environment(self, usual: dict[str, str]) -> dict[str, str]:
        """With it, Python starts a recording before its script."""
        paths = [str(Path(__file__).with_name("startup"))]
        if usual.get("PYTHONPATH"):
            paths.append(usual["PYTHONPATH"])
        return usual | {_VARIABLE: str(self.folder), "PYTHONPATH": os.pathsep.join(paths)}

    def write_start(self, start: Start) -> None:
        (self.folder / "start").write_bytes(pickle.dumps(start))

    def read_start(self) -> Start:
        start: Start = pickle.loads((self.folder / "start").read_bytes())
        return start

    def write_report(self, report: Report) -> None:
        """If it fails, the supervisor still has the report before this one."""
        draft = self.folder / f"draft-{id(report)}"
        with suppress(OSError):
            draft.write_bytes(pickle.dumps(report))
            draft.replace(self.folder / "report")

    def take_report(self) -> Report | None:
        """None if there is no new one."""
        try:
            taken = (self.folder / "report").replace(self.folder / "taken")
            report: Report = pickle.loads(taken.read_bytes())
        except OSError:
            return None
        return report

    def ask_to_finish(self) -> None:
        with suppress(OSError):
            (self.folder / "finish").touch()

    def is_asked_to_finish(self) -> bool:
        return os.access(self.folder / "finish", os.F_OK)
