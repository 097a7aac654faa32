"""Measures from this process: it reaches every device, checks every case, and only then times."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from jaxprof.backends.protocol import Backend, CaseSpec, Progress
from jaxprof.backends.registry import RUNTIMES
from jaxprof.errors import JaxprofError, OutOfMemory
from jaxprof.runner.executors.at_once import at_once
from jaxprof.runner.executors.outcomes import Outcome, Outcomes, Share
from jaxprof.runner.executors.sweep import by_device, sweep
from jaxprof.runner.new_run import files_used, model_facts, with_this_machine
from jaxprof.runner.program_digests import programs_of
from jaxprof.sources.models_of_run import Models
from jaxprof.workers.protocol import prefixed


@dataclass(frozen=True)
class ThisProcess:
    progress: Progress
    share: Share

    def run(self, specs: Sequence[CaseSpec]) -> Outcomes:
        with ExitStack() as in_use:
            variants = [*(spec.variant for spec in specs), self.share.saved_variant]
            models = in_use.enter_context(closing(Models(specs[0].model, filter(None, variants))))
            backends = {
                name: in_use.enter_context(RUNTIMES[name].start(specs, models))
                for name in dict.fromkeys(spec.runtime for spec in specs)
            }
            # One after another, since ssh may ask for a password, and before any long conversion.
            reached: list[CaseSpec] = []
            for own in by_device(specs):
                try:
                    backends[own[0].runtime].connect(own[0])
                    reached += own
                except JaxprofError as failure:
                    yield Outcome(own[0], failure=failure)
            if not reached:
                return

            self.progress("Tracing", 0.0)
            model, planned = model_facts(models), self._check(reached, backends)
            if model.files:
                model = replace(model, programs=programs_of(models))
            yield from (Outcome(spec) for spec in reached if spec not in planned.values())
            for outcome in self._measure(list(planned), backends):
                case = outcome.case and with_this_machine(outcome.case)
                model = replace(model, files=files_used(models))  # A call may have written one.
                yield replace(outcome, spec=planned[outcome.spec], case=case, model=model)

    def _check(
        self, specs: Sequence[CaseSpec], backends: Mapping[str, Backend]
    ) -> dict[CaseSpec, CaseSpec]:
        """Returns each spec as it will really run, with the first that was planned for it."""
        planned: dict[CaseSpec, CaseSpec] = {}
        for done, spec in enumerate(specs):

            def progress(stage: str, part: float, done: int = done) -> None:
                self.progress(stage, (done + part) / len(specs))

            try:
                planned.setdefault(backends[spec.runtime].check(spec, progress), spec)
            except OutOfMemory:  # A sweep records that when it comes to the case.
                is_only_case = sum(each.device == spec.device for each in specs) == 1
                if is_only_case and not self.share.is_part:
                    raise
                planned[spec] = spec
        return planned

    def _measure(
        self, specs: Sequence[CaseSpec], backends: Mapping[str, Backend]
    ) -> Iterator[Outcome]:
        """This machine is measured while it does nothing else, and the others all at once."""
        devices, elsewhere = by_device(specs), [spec for spec in specs if spec.host]
        for own in devices:
            if not own[0].host:
                prefix = f"{own[0].device}: " if len(devices) > 1 else ""
                progress = prefixed(prefix, self.progress)
                yield from sweep(backends[own[0].runtime], own, progress, self.share.is_part)
            elif own[0] is elsewhere[0]:
                boards = [
                    _BoardRun(backends[of_board[0].runtime], of_board, self.share)
                    for of_board in by_device(elsewhere)
                ]
                yield from at_once(boards, self.progress)


@dataclass(frozen=True)
class _BoardRun:
    """The cases of one board, which the back end has connected to and has checked them for."""

    backend: Backend
    specs: list[CaseSpec]
    share: Share

    def outcomes(self, progress: Progress) -> Iterator[Outcome]:
        progress = prefixed(f"{self.specs[0].device}: ", progress)
        return sweep(self.backend, self.specs, progress, self.share.is_part)

    def stop(self) -> None:
        self.backend.disconnect(self.specs[0])
