"""Measures cases in other processes, in any place: those of --repeat, and all of --on."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from jaxprof.backends.protocol import CaseSpec
from jaxprof.errors import JaxprofError, RequestError, RunError
from jaxprof.results.pooling import is_same_model
from jaxprof.runner.executors.interim import InterimCase
from jaxprof.runner.executors.outcomes import Outcome, Share
from jaxprof.runner.executors.tasks import CaseReply, job_name, measuring_task
from jaxprof.workers.protocol import Failure, Lost, Place, Progress, Task

_ATTEMPTS = 2


class InWorkers:
    """The cases of one place."""

    def __init__(self, place: Place, specs: Sequence[CaseSpec], share: Share) -> None:
        self._place, self._specs, self._share = place, specs, share
        self._processes = specs[0].measuring.repeat
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True
        self._place.stop()

    def outcomes(self, progress: Progress) -> Iterator[Outcome]:
        """A failure of the place itself ends all of its cases, and those of no other place."""
        measure = self._side_by_side if self._place.is_parallel else self._in_turn
        try:
            yield from measure(progress)
        except JaxprofError as error:
            self.stop()
            yield Outcome(self._specs[0], failure=error)

    def _side_by_side(self, progress: Progress) -> Iterator[Outcome]:
        """Each case has a task for each of its processes. One that fails costs only itself."""
        share = self._share.split(len(self._specs))
        specs = {job_name(x, number): x for x in self._specs for number in range(self._processes)}
        tasks = [measuring_task([spec], share, name=name) for name, spec in specs.items()]
        for task, result in self._place.run(tasks, progress):
            spec = specs[task.name]
            if isinstance(result, Lost):
                outcome = Outcome(spec, lost=result)
            elif isinstance(result, Failure):
                outcome = Outcome(spec, failure=self._place.explain(result))
            else:
                outcome = result.as_outcome(spec, self._place)
            if isinstance(outcome.failure, RequestError):  # The other tasks would meet it too.
                raise outcome.failure
            yield outcome

    def _in_turn(self, progress: Progress) -> Iterator[Outcome]:
        """Each process measures all the cases that have not failed in an earlier one."""
        first: list[Outcome] = []
        for outcome in self._in_one_process(self._specs, 1, progress):
            first.append(outcome)
            yield outcome
        outcomes = first
        for number in range(2, self._processes + 1):
            specs = [each.spec for each in _of_sound_devices(outcomes) if not each.lost]
            # A later process counts once it is done, so that a device's cases get like samples.
            outcomes = list(self._in_one_process(specs, number, progress))
            _check_alike(first, sound := _of_sound_devices(outcomes))
            yield from sound
            yield from (
                Outcome(each.spec, failure=each.failure) for each in outcomes if each.failure
            )

    def _in_one_process(
        self, specs: Sequence[CaseSpec], number: int, progress: Progress
    ) -> Iterator[Outcome]:
        """If the process or the link to it is lost, another goes on from the case in hand."""
        waiting, losses = list(specs), Counter[CaseSpec]()
        title = f"Process {number} of {self._processes}: " if self._processes > 1 else ""
        while waiting and not self._is_stopped:
            # The loss may have come from tracing a later case, so a retry has only its own.
            given = {spec.key: spec for spec in (waiting[:1] if losses[waiting[0]] else waiting)}
            share = self._share
            if len(given) < len(self._specs):
                share = share.split(len(self._specs))
            task = measuring_task(
                list(given.values()), share, name=str(number), title=title, sends_interim=True
            )
            loss = Lost("its process ended without a result")
            for result in self._results(task, given, progress):
                if isinstance(result, Lost):
                    loss = result
                elif (spec := result.spec) in waiting:
                    waiting.remove(spec)
                    if result.failure:
                        waiting = [each for each in waiting if each.device != spec.device]
                    yield result
            if waiting and waiting[0].key in given and not self._is_stopped:
                losses[waiting[0]] += 1
                if losses[waiting[0]] == _ATTEMPTS:
                    yield Outcome(waiting.pop(0), lost=replace(loss, attempts=_ATTEMPTS))

    def _results(
        self, task: Task[CaseReply], specs: Mapping[str, CaseSpec], progress: Progress
    ) -> Iterator[Outcome | Lost]:
        """A sustained run that does not end is kept as far as it got, and is not tried again."""
        running: InterimCase | None = None
        reason = "its process ended"
        try:
            for _, result in self._place.run([task], progress):
                if isinstance(result, Failure):
                    raise self._place.explain(result)
                if isinstance(result, Lost):
                    reason = result.reason
                    yield result
                elif (spec := specs.get(result.key)) and not result.interim:
                    running = None
                    yield result.as_outcome(spec, self._place)
                elif spec and result.case and spec.measuring.schedule:
                    running = InterimCase(result.as_outcome(spec, self._place))
                elif running and result.interim and spec == running.spec:
                    running.add(result.interim)
        except (JaxprofError, KeyboardInterrupt) as failure:
            if not running:
                raise
            self.stop()
            yield running.cut_short(failure)
            if isinstance(failure, KeyboardInterrupt):
                raise
        else:
            if running:
                cause = f"The sustained run on {running.spec.where} was cut short: {reason}."
                yield running.cut_short(RunError(cause, "The measurements so far are kept."))


def _of_sound_devices(outcomes: Sequence[Outcome]) -> list[Outcome]:
    failed = {outcome.spec.device for outcome in outcomes if outcome.failure}
    return [outcome for outcome in outcomes if outcome.spec.device not in failed]


def _check_alike(first: Sequence[Outcome], later: Sequence[Outcome]) -> None:
    cases = {outcome.spec: outcome.case for outcome in first}
    for outcome in later:
        earlier = cases.get(outcome.spec)
        if earlier and outcome.case and not is_same_model(earlier, outcome.case):
            raise RunError(
                "The model had different layers when it was built in another process.",
                "Make the model's structure deterministic, or drop --repeat.",
            )


def left_by_jobs(
    specs: Sequence[CaseSpec], folder: Path, cancels_the_rest: bool
) -> Iterator[Outcome]:
    """The cases whose queued jobs all finished well while no command was waiting for them."""
    from jaxprof.workers.places.slurm import LeftJobs

    jobs = LeftJobs(folder, cancels_the_rest)
    for spec in specs:
        outcomes = []
        for number in range(spec.measuring.repeat):
            task = measuring_task([spec], Share(), name=job_name(spec, number))
            replies = jobs.replies(task)
            if replies and replies[0].case and not replies[0].failure:
                outcomes.append(replies[0].as_outcome(spec, None))
            elif replies is not None:
                jobs.forget(task)
        if len(outcomes) == spec.measuring.repeat:
            yield from outcomes
