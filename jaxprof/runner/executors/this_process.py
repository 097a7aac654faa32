"""Measures from this process: it reaches every device, checks every case, and only then times."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial

from jaxprof.backends.protocol import Backend, CaseSpec, Progress
from jaxprof.backends.registry import RUNTIMES
from jaxprof.backends.sustained import Interim
from jaxprof.errors import JaxprofError, OutOfMemory
from jaxprof.runner.executors.at_once import at_once
from jaxprof.runner.executors.outcomes import Outcome, Outcomes, Share
from jaxprof.runner.executors.sweep import Sweep, by_device
from jaxprof.runner.new_run import ModelFacts, files_used, model_facts, with_this_machine
from jaxprof.runner.program_digests import programs_of
from jaxprof.sources.models_of_run import Models
from jaxprof.workers.protocol import prefixed


@dataclass(frozen=True)
class ThisProcess:
    progress: Progress
    share: Share
    # In a worker: takes a sustained run's news. The first of a case comes with its outcome so far.
    on_interim: Callable[[Outcome, Interim], None] | None = None

    def run(self, specs: Sequence[CaseSpec]) -> Outcomes:
        with ExitStack() as in_use:
            variants = [self.share.saved_variant, *(spec.variant for spec in specs)]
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
            yield from self._in_stages(reached, backends, models)

    def _in_stages(
        self, specs: Sequence[CaseSpec], backends: Mapping[str, Backend], models: Models
    ) -> Outcomes:
        """Checks and then measures each stage. Most runs have only one.

        A stage ends at a swept model that holds real weights. The next is built only once that is
        measured, so the two are never in memory together.
        """
        model = _with_programs(model_facts(models), models, specs)
        waiting, counts = list(specs), Counter[str]()
        while waiting:
            stage, planned = self._check_stage(waiting, specs, backends, models)
            waiting = [spec for spec in waiting if spec not in stage]
            model = _with_programs(model, models, specs)
            yield from (Outcome(spec) for spec in stage if spec not in planned.values())
            sweeps = []
            for own in by_device(planned):
                device = planned[own[0]].device
                after = sum(spec.device == device for spec in waiting)
                sweeps.append(
                    Sweep(backends[own[0].runtime], own, self.share.is_part, counts[device], after)
                )
                counts[device] += len(own)
            for backend in backends.values() if self.on_interim else ():
                backend.send_interim_to(partial(self._pass_on, planned, model, models))
            for outcome in self._measure(sweeps):
                spec, case = planned[outcome.spec], outcome.case and with_this_machine(outcome.case)
                model = replace(model, files=files_used(models))  # A call may have written one.
                if outcome.failure:
                    waiting = [each for each in waiting if each.device != spec.device]
                yield replace(outcome, spec=spec, case=case, model=model)

    def _pass_on(
        self,
        planned: Mapping[CaseSpec, CaseSpec],
        model: ModelFacts,
        models: Models,
        spec: CaseSpec,
        interim: Interim,
    ) -> None:
        assert self.on_interim
        outcome = Outcome(planned[spec])
        if interim.case:
            facts = replace(model, files=files_used(models))
            outcome = replace(outcome, case=with_this_machine(interim.case), model=facts)
        self.on_interim(outcome, replace(interim, case=None))

    def _check_stage(
        self,
        waiting: Sequence[CaseSpec],
        specs: Sequence[CaseSpec],
        backends: Mapping[str, Backend],
        models: Models,
    ) -> tuple[set[CaseSpec], dict[CaseSpec, CaseSpec]]:
        """Returns the stage's specs, and each as it will run with the first planned for it."""
        builds: dict[Hashable, list[CaseSpec]] = {}
        for spec in waiting:
            builds.setdefault(spec.variant.arg_texts, []).append(spec)
        stage, planned = set[CaseSpec](), dict[CaseSpec, CaseSpec]()
        for build in builds.values():
            if build[0].variant.args:  # A back end need not trace a model to check it.
                with suppress(OutOfMemory):
                    models.traced(build[0].variant)
            for spec in build:
                done = len(specs) - len(waiting) + len(stage)

                def progress(step: str, part: float, done: int = done) -> None:
                    self.progress(step, (done + part) / len(specs))

                stage.add(spec)
                try:
                    planned.setdefault(backends[spec.runtime].check(spec, progress), spec)
                except OutOfMemory:  # A sweep records that when it comes to the case.
                    is_only_case = sum(each.device == spec.device for each in specs) == 1
                    if is_only_case and not self.share.is_part:
                        raise
                    planned[spec] = spec
            if models.holds_weights:
                break
        return stage, planned

    def _measure(self, sweeps: Sequence[Sweep]) -> Iterator[Outcome]:
        """This machine is measured while it does nothing else, and the others all at once."""
        boards = [each for each in sweeps if each.specs[0].host]
        for each in sweeps:
            if not each.specs[0].host:
                prefix = f"{each.specs[0].device}: " if len(sweeps) > 1 else ""
                yield from each.outcomes(prefixed(prefix, self.progress))
            elif each is boards[0]:
                yield from at_once(list(map(_BoardRun, boards)), self.progress)


def _with_programs(model: ModelFacts, models: Models, specs: Sequence[CaseSpec]) -> ModelFacts:
    """The digests hold a run to one model, and show whether a swept argument changes it."""
    if not (model.files or specs[0].variant.args):
        return model
    return replace(model, programs=programs_of(models, model.programs))


@dataclass(frozen=True)
class _BoardRun:
    """The cases of one board, which the back end has connected to and has checked them for."""

    sweep: Sweep

    def outcomes(self, progress: Progress) -> Iterator[Outcome]:
        return self.sweep.outcomes(prefixed(f"{self.sweep.specs[0].device}: ", progress))

    def stop(self) -> None:
        self.sweep.backend.disconnect(self.sweep.specs[0])
