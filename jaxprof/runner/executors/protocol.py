"""What an executor must do."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from jaxprof.backends.protocol import CaseSpec, Progress
from jaxprof.errors import JaxprofError
from jaxprof.results.profile import Case
from jaxprof.runner.new_run import ModelFacts
from jaxprof.sources.model_spec import Variant


@dataclass(frozen=True)
class Outcome:
    """With a case and a failure, it was cut short. With neither, another spec was the same case."""

    spec: CaseSpec
    case: Case | None = None
    failure: JaxprofError | KeyboardInterrupt | None = None
    model: ModelFacts | None = None  # with any case
    lost: str | None = None  # why it was given up. The other cases go on.


Outcomes = Generator[Outcome, None, None]


@dataclass(frozen=True)
class Share:
    """How the cases that an executor is given stand to the rest of their run."""

    is_part: bool = False  # They are some of a sweep's, so one that is too large is recorded.
    # That of a saved case. It is traced again, to show that the model is still the same.
    saved_variant: Variant | None = None

    def split(self, cases: int) -> "Share":
        """For a process that is given only some of so many cases."""
        return replace(self, is_part=self.is_part or cases > 1)


class Line(Protocol):
    """Cases on another machine, which are waited for in a thread."""

    def outcomes(self, progress: Progress) -> Iterable[Outcome]: ...

    def stop(self) -> None:
        """Called from another thread. `outcomes` then gives what it has, and ends."""


class Executor(Protocol):
    def run(self, specs: Sequence[CaseSpec]) -> Outcomes:
        """Yields each outcome as soon as it has it. A failure ends the cases of its device.

        What ends the whole run, an interrupt included, is raised after what was measured.
        """
