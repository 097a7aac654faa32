"""Measures TFLite models on several machines at once. One that fails costs the others nothing."""

import queue
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxprof.errors import JaxprofError, RunError
from jaxprof.remote import replies
from jaxprof.remote.agent import Agent
from jaxprof.remote.board_state import board_of
from jaxprof.remote.faults import AgentFault, explain
from jaxprof.remote.measuring import Readings, measure
from jaxprof.remote.readying import File, Setup
from jaxprof.results.deployment import Deployment, Power
from jaxprof.results.profile import Case, Notice
from jaxprof.results.sampling import Sampling
from jaxprof.runner.edge_case import edge_case
from jaxprof.runner.edge_options import EdgeOptions
from jaxprof.tflite.credit import Credit
from jaxprof.tflite.deployable import Deployable
from jaxprof.tflite.plan import write_plan

Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Job:
    deployable: Deployable
    files: dict[str, File]


@dataclass
class Visit:
    """What one machine gave."""

    cases: list[Case] = field(default_factory=list)
    failure: BaseException | None = None


@contextmanager
def jobs_for(deployables: Sequence[Deployable]) -> Iterator[list[Job]]:
    with tempfile.TemporaryDirectory(prefix="jaxprof-") as root:
        jobs = []
        for deployable in deployables:
            known = deployable.conversion.digests if deployable.conversion else {}
            try:
                paths = write_plan(deployable, Path(tempfile.mkdtemp(dir=root)))
            except OSError as error:
                cause = f"Cannot write to the temporary folder: {error.strerror}."
                raise RunError(cause, "Make room, or set TMPDIR to another.") from error
            files = {
                name: File(path, known[path.name]) if path.name in known else File.at(path)
                for name, path in paths.items()
            }
            jobs.append(Job(deployable, files))
        yield jobs


def visit_all(
    agents: Sequence[Agent],
    jobs: Sequence[Job],
    options: EdgeOptions,
    sampling: Sampling,
    progress: Progress,
) -> Iterator[Visit]:
    """Yields in the agents' order. After Ctrl-C, each has what it had measured."""
    news: queue.Queue[tuple[Agent, str, float] | None] = queue.Queue()
    visitors = [_Visitor(agent, options, sampling, news.put) for agent in agents]
    threads = [threading.Thread(target=each.run, args=[jobs], daemon=True) for each in visitors]
    stages: dict[Agent, tuple[float, str]] = {}
    for thread in threads:
        thread.start()
    yielded = 0
    try:
        while yielded < len(visitors):
            if visitors[yielded].is_done:
                yielded += 1
                yield visitors[yielded - 1].visit
            elif update := news.get():
                agent, stage, done = update
                stages[agent] = done, f"{agent.target.label}: {stage}"
                going = [stages[v.agent] for v in visitors if v.agent in stages and not v.is_done]
                if going:  # The one that is furthest behind.
                    progress(min(going)[1], min(going)[0])
    except KeyboardInterrupt as interrupt:
        for visitor in visitors:
            visitor.agent.close()
        for visitor, thread in list(zip(visitors, threads, strict=True))[yielded:]:
            thread.join(5)
            yield Visit(visitor.visit.cases, interrupt)


class _Visitor:
    def __init__(
        self,
        agent: Agent,
        options: EdgeOptions,
        sampling: Sampling,
        tell: Callable[[tuple[Agent, str, float] | None], None],
    ) -> None:
        self.agent, self._options, self._sampling, self._tell = agent, options, sampling, tell
        self._setup = Setup(agent, lambda stage: self._progress(stage, 0.0))
        self.visit, self.is_done = Visit(), False

    def run(self, jobs: Sequence[Job]) -> None:
        try:
            self._measure_all(jobs)
        except AgentFault as fault:
            self.visit.failure = explain(self.agent.target, fault)
        except Exception as error:  # It is raised again in the main thread.
            self.visit.failure = error
        finally:
            self.agent.close()
            self.is_done = True
            self._tell(None)

    def _progress(self, stage: str, done: float) -> None:
        self._tell((self.agent, stage, done))

    def _measure_all(self, jobs: Sequence[Job]) -> None:
        agent, options = self.agent, self._options
        self._setup.take_turn()
        description = agent.ask("describe", replies.Description)
        runtime = self._setup.import_runtime(description, may_install=True)
        delegate = options.delegate and {"path": options.delegate, "options": options.delegate_args}
        for job in jobs:
            paths = self._setup.upload(job.files.values())
            files = {name: paths[file.digest] for name, file in job.files.items()}
            for threads in options.thread_counts():
                readings = Readings(len(job.deployable.slices))
                work = {"files": files, "threads": threads, "delegate": delegate}
                try:
                    measure(
                        agent, work, self._sampling, description.meter, readings, self._progress
                    )
                except AgentFault as fault:
                    raise self._named(fault, job.deployable) or fault from None
                finally:
                    if readings.slices:
                        deployment = Deployment(str(runtime), delegate=options.delegate)
                        setting = self._setting(job.deployable, description, readings)
                        setting = replace(setting, threads=threads, deployment=deployment)
                        self.visit.cases.append(edge_case(job.deployable, setting, readings))

    def _setting(
        self, deployable: Deployable, description: replies.Description, readings: Readings
    ) -> Case:
        target, case = self.agent.target, deployable.case
        notes = [f"{reason}, so another was used." for reason in self._setup.rejected]
        warnings = list(case.warnings)
        if description.has_unreadable_sensors:
            warnings.append(Notice("unreadable-sensors", *replies.UNREADABLE_SENSORS))
        return replace(
            case,
            device=target.label,
            device_name=description.model or description.cpu,
            location=target.host or "local",
            runtime="tflite",
            board=board_of(self.agent.platform, description, readings.conditions),
            power=Power(description.meter.source) if description.meter else None,
            notes=[*case.notes, *notes],
            warnings=warnings,
        )

    def _named(self, fault: AgentFault, deployable: Deployable) -> JaxprofError | None:
        """The failure of one slice, with its layer's name."""
        number, _, said = fault.detail.partition(" ")
        owners = Credit(deployable, {}, None).owners
        if fault.kind != "slice" or number not in map(str, range(len(owners))):
            return None
        return RunError(
            f"The whole model runs on {self.agent.target.name}, but {owners[int(number)]} does not "
            f"run by itself: {said:.300}",
            "With --delegate, try without it. Otherwise, please report this with the model.",
        )
