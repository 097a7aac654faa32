"""Gathers a run's cases and failures, and saves the run whenever it grows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from jaxprof.analysis.energy import assuming
from jaxprof.errors import JaxprofError, RunError
from jaxprof.results.profile import Case, Notice, Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.saving import save


@dataclass(frozen=True)
class Outcome:
    """A run, and what cut it short if anything did. A failure before any result is raised."""

    profile: Profile
    failure: JaxprofError | KeyboardInterrupt | None = None
    unreached: Sequence[str] = ()  # the devices that gave nothing


@dataclass
class Results:
    store: RunStore | None
    assumed_watts: float | None
    devices: Sequence[str]
    profile: Profile | None = None
    planned: int = 0
    errors: list[JaxprofError] = field(default_factory=list)
    interrupt: KeyboardInterrupt | None = None

    def start(self, profile: Profile, planned: int) -> None:
        self.profile, self.planned = profile, planned

    def fail(self, failure: JaxprofError | KeyboardInterrupt) -> None:
        if isinstance(failure, KeyboardInterrupt):
            self.interrupt = failure
        else:
            self.errors.append(failure)

    def add(self, more: Sequence[Case], failure: JaxprofError | KeyboardInterrupt | None) -> None:
        assert self.profile
        if failure:
            self.fail(failure)
        if more:
            cases = [
                *self.profile.cases,
                *(_noted(assuming(case, self.assumed_watts)) for case in more),
            ]
            partial = bool(self.errors or self.interrupt) or len(cases) < self.planned
            self.profile = replace(self.profile, cases=cases, partial=partial)
            try:
                self.profile = save(self.store, self.profile) if self.store else self.profile
            except JaxprofError as error:
                self.errors.append(error)
                self.store = None

    def outcome(self) -> Outcome:
        errors = [*self.errors, *_nothing_fits(self.profile.cases if self.profile else ())]
        failure = self.interrupt or (_as_one(errors) if errors else None)
        if self.profile and self.profile.cases:
            if isinstance(failure, JaxprofError):
                failure.profile = self.profile
            reached = {case.device for case in self.profile.cases}
            return Outcome(self.profile, failure, [d for d in self.devices if d not in reached])
        assert failure
        raise failure


def _noted(case: Case) -> Case:
    if not case.out_of_memory:
        return case
    message = f"Out of memory, so it was left out: {case.out_of_memory}"
    notice = Notice("out-of-memory", message, "Try a smaller type, or a device with more memory.")
    return replace(case, warnings=[*case.warnings, notice])


def _as_one(errors: Sequence[JaxprofError]) -> JaxprofError:
    """The gravest, which carries the others."""
    gravest = max(reversed(errors), key=lambda error: error.exit_code)
    for error in errors:
        if error is not gravest:
            gravest.others.append(error)
            gravest.add_note(f"Also: {error}")
    return gravest


def _nothing_fits(cases: Sequence[Case]) -> Iterator[JaxprofError]:
    """A sweep goes on past a case that is too large, but fails if all are."""
    for device in dict.fromkeys(case.device for case in cases):
        if all(case.out_of_memory for case in cases if case.device == device):
            yield RunError(f"No case fits in the memory of {device}.", "Lower --batch or --size.")
