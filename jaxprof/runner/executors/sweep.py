"""Measures the cases of one device in turn, on any back end."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from jaxprof.backends.protocol import Backend, CaseSpec, CutShort, Progress
from jaxprof.errors import JaxprofError, OutOfMemory
from jaxprof.reports.tables import memory_facts
from jaxprof.runner.executors.outcomes import Outcome
from jaxprof.workers.protocol import prefixed


@dataclass(frozen=True)
class Sweep:
    backend: Backend
    specs: Sequence[CaseSpec]
    is_part: bool  # Other processes have more of the run's cases.
    # How many cases this process gives the device before these, and after them.
    before: int = 0
    after: int = 0

    def outcomes(self, progress: Progress) -> Iterator[Outcome]:
        """A case that is too large is recorded, if there are others. Other failures end all."""
        count, goes_on = self.before + len(self.specs) + self.after, False
        is_only_case = count == 1 and not self.is_part
        try:
            for number, spec in enumerate(self.specs, start=self.before + 1):
                prefix = f"Case {number} of {count}: " if count > 1 else ""
                outcome = _attempt(self.backend, spec, prefixed(prefix, progress))
                if isinstance(outcome.failure, OutOfMemory):
                    outcome = _too_large(self.backend, outcome, outcome.failure, is_only_case)
                yield outcome
                if isinstance(outcome.failure, KeyboardInterrupt):
                    raise outcome.failure
                if outcome.failure:
                    return
            goes_on = self.after > 0
        finally:
            if not goes_on:
                self.backend.disconnect(self.specs[0])


def _too_large(
    backend: Backend, outcome: Outcome, error: OutOfMemory, is_only_case: bool
) -> Outcome:
    """A device's only case is an error, which says what holds the memory if that is known."""
    case = replace(backend.unmeasured(outcome.spec), out_of_memory=error.shortage)
    if not is_only_case:
        return Outcome(outcome.spec, case)
    if not (facts := [f"  {title}: {text}" for title, text in memory_facts.at_peak(case)]):
        return outcome
    fix = f"{error.fix} `jaxprof summary` with --columns memory lists each layer's memory."
    explained = OutOfMemory("\n".join([error.cause, *facts]), fix, error.shortage)
    explained.__cause__ = error.__cause__
    return replace(outcome, failure=explained)


def _attempt(backend: Backend, spec: CaseSpec, progress: Progress) -> Outcome:
    try:
        return Outcome(spec, backend.measure(spec, spec.measuring.sampling, progress))
    except CutShort as cut:
        return Outcome(spec, cut.case, cut.reason)
    except JaxprofError as error:
        return Outcome(spec, failure=error)


def by_device(specs: Iterable[CaseSpec]) -> list[list[CaseSpec]]:
    groups: dict[str, list[CaseSpec]] = {}
    for spec in specs:
        groups.setdefault(spec.device, []).append(spec)
    return list(groups.values())
