"""Gathers a run's cases and failures, and saves the run whenever it grows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from jaxprof.analysis.energy import assuming
from jaxprof.analysis.trust import assess
from jaxprof.backends.protocol import CaseSpec
from jaxprof.errors import JaxprofError, RunError
from jaxprof.interrupts import postponing_interrupts
from jaxprof.request import Request
from jaxprof.results.merging import merged
from jaxprof.results.profile import Case, Notice, Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.executors.protocol import Outcome
from jaxprof.runner.new_run import new_run
from jaxprof.runner.saving import save


@dataclass(frozen=True)
class RunResult:
    """A run, and what cut it short if anything did."""

    profile: Profile
    failure: JaxprofError | KeyboardInterrupt | None = None
    unreached: Sequence[str] = ()  # the devices that gave nothing


class Collector:
    def __init__(self, request: Request, plan: Sequence[CaseSpec], store: RunStore | None) -> None:
        self._request, self._store, self._started = request, store, datetime.now(UTC)
        self._awaited = len(plan) * request.repeat
        self._unreached = dict.fromkeys(spec.device for spec in plan)
        self._measured: dict[CaseSpec, list[Case]] = {}  # by each process
        self._profile: Profile | None = None
        self._errors: list[JaxprofError] = []
        self._interrupt: KeyboardInterrupt | None = None

    def collect(self, outcomes: Iterable[Outcome]) -> RunResult:
        """A failure before any result is raised."""
        try:
            for outcome in outcomes:
                with postponing_interrupts():
                    self._add(outcome)
        except (JaxprofError, KeyboardInterrupt) as failure:
            self._fail(failure)
        return self._result()

    def _fail(self, failure: JaxprofError | KeyboardInterrupt) -> None:
        if isinstance(failure, KeyboardInterrupt):
            self._interrupt = failure
        else:
            self._errors.append(failure)

    def _add(self, outcome: Outcome) -> None:
        if outcome.failure:
            self._fail(outcome.failure)
        else:
            self._awaited -= 1
        if outcome.case or not outcome.failure:
            self._unreached.pop(outcome.spec.device, None)
        if not outcome.case:
            return
        assert outcome.model
        profile = self._profile or new_run(
            self._request, outcome.model, outcome.case, self._started
        )
        self._measured.setdefault(outcome.spec, []).append(outcome.case)
        at, cases = list(self._measured).index(outcome.spec), list(profile.cases)
        cases[at : at + 1] = [self._finished(merged(self._measured[outcome.spec]))]
        self._profile = replace(profile, cases=cases, partial=self._awaited > 0)
        try:
            self._profile = save(self._store, self._profile, at) if self._store else self._profile
        except JaxprofError as error:
            self._errors.append(error)
            self._store = None

    def _finished(self, case: Case) -> Case:
        """With the marks and warnings that every back end's cases get."""
        case = assuming(case, self._request.sampling.assumed_watts)
        if not case.out_of_memory:
            return assess(case)
        message = f"Out of memory, so it was left out: {case.out_of_memory}"
        advice = "Try a smaller type, or a device with more memory."
        return replace(case, warnings=[*case.warnings, Notice("out-of-memory", message, advice)])

    def _result(self) -> RunResult:
        profile = self._profile
        errors = [*self._errors, *_nothing_fits(profile.cases if profile else ())]
        failure = self._interrupt or (_as_one(errors) if errors else None)
        if profile is None:
            assert failure
            raise failure
        if isinstance(failure, JaxprofError):
            failure.profile = profile
        return RunResult(profile, failure, list(self._unreached))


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
