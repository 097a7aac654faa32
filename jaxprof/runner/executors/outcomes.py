"""What measuring a case gives, wherever it was done."""

from collections.abc import Generator
from dataclasses import dataclass, replace

from jaxprof.backends.protocol import CaseSpec
from jaxprof.errors import JaxprofError
from jaxprof.results.profile import Case
from jaxprof.runner.new_run import ModelFacts
from jaxprof.sources.model_spec import Variant
from jaxprof.workers.protocol import Lost


@dataclass(frozen=True)
class Outcome:
    """What became of one spec.

    A case beside a failure was cut short. With no case, failure or loss, another spec turned out
    to be the same case.
    """

    spec: CaseSpec
    case: Case | None = None
    failure: JaxprofError | KeyboardInterrupt | None = None
    model: ModelFacts | None = None  # with any case
    lost: Lost | None = None  # why the case was given up. The other cases go on.


Outcomes = Generator[Outcome, None, None]


@dataclass(frozen=True)
class Share:
    """How the cases that a process is given stand to the rest of their run."""

    is_part: bool = False  # They are some of a sweep's, so one that is too large is recorded.
    # The variant of a saved case, which is traced again to show that the model is still the same.
    saved_variant: Variant | None = None

    def split(self, cases: int) -> "Share":
        """For a process that is given only some of so many cases."""
        return replace(self, is_part=self.is_part or cases > 1)
