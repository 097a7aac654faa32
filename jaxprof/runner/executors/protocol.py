"""What an executor must do."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

from jaxprof.backends.protocol import CaseSpec
from jaxprof.errors import JaxprofError
from jaxprof.results.profile import Case
from jaxprof.runner.new_run import ModelFacts


@dataclass(frozen=True)
class Outcome:
    """With a case and a failure, it was cut short. With neither, another spec was the same case."""

    spec: CaseSpec
    case: Case | None = None
    failure: JaxprofError | KeyboardInterrupt | None = None
    model: ModelFacts | None = None  # with any case


Outcomes = Generator[Outcome, None, None]


class Executor(Protocol):
    def run(self, specs: Sequence[CaseSpec]) -> Outcomes:
        """Yields each outcome as soon as it has it. A failure ends the cases of its device.

        What ends the whole run, an interrupt included, is raised after what was measured.
        """
