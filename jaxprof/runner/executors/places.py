"""Sends each case to where `--on` says, and measures the others from here."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from jaxprof.backends.protocol import CaseSpec, Progress
from jaxprof.errors import JaxprofError
from jaxprof.request import SLURM, Request
from jaxprof.runner.executors.at_once import at_once
from jaxprof.runner.executors.protocol import Executor, Line, Outcome, Outcomes, Share


@dataclass(frozen=True)
class Places:
    request: Request
    here: Executor
    progress: Progress
    share: Share
    jobs_folder: Path  # for a cluster's files

    def run(self, specs: Sequence[CaseSpec]) -> Outcomes:
        """Every place is reached before anything is measured. Then all run at once."""
        lines = []
        with ExitStack() as in_use:
            for place in filter(None, dict.fromkeys(spec.on for spec in specs)):
                own = [spec for spec in specs if spec.on == place]
                try:
                    lines.append(self._line(place, own))
                    in_use.callback(lines[-1].stop)
                except JaxprofError as failure:
                    yield Outcome(own[0], failure=failure)
            if local := [spec for spec in specs if not spec.on]:
                yield from self.here.run(local)
            yield from at_once(lines, self.progress)

    def _line(self, place: str, specs: Sequence[CaseSpec]) -> Line:
        if place.startswith(SLURM):
            from jaxprof.runner.executors.on_slurm import OnSlurm

            return OnSlurm(place, self.request, specs, self.share, self.jobs_folder)
        from jaxprof.runner.executors.over_ssh import OverSsh

        return OverSsh(place, self.request, specs, self.share)
