"""Measures each of a run's TFLite models on one machine, in a thread of its own."""

import platform
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jaxprof.backends.peaks import peaks_for
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.timing.cases import edge_case
from jaxprof.backends.tflite.timing.credit import Credit
from jaxprof.backends.tflite.timing.peak_kernels import EdgeKernels
from jaxprof.backends.tflite.timing.rounds import Readings, measure
from jaxprof.errors import JaxprofError, OutOfMemory, RunError
from jaxprof.hosts import replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.board_setup import File, Setup
from jaxprof.hosts.board_state import board_of
from jaxprof.hosts.faults import AgentFault, explain
from jaxprof.request import Request
from jaxprof.results.deployment import Deployment
from jaxprof.results.profile import Case, Notice
from jaxprof.results.resources import Power

_SAVING_S = 5.0


@dataclass(frozen=True)
class Job:
    deployable: Deployable
    files: dict[str, File]


@dataclass(frozen=True)
class _Machine:
    description: replies.Description
    runtime: str
    at_rest: replies.Condition


class Visitor:
    def __init__(
        self,
        agent: Agent,
        request: Request,
        tell: Callable[[tuple[Agent, str, float] | None], None],
    ) -> None:
        """`tell` is given its progress, and None when it has a case or is done."""
        self.agent, self._request, self._tell = agent, request, tell
        self._setup = Setup(agent, lambda stage: self._progress(stage, 0.0))
        self._cases: deque[Case] = deque()
        self._place = ""  # in a sweep
        self.saved = threading.Event()
        self.failure: BaseException | None = None
        self.is_done = False

    def take_cases(self) -> list[Case]:
        return [self._cases.popleft() for _ in range(len(self._cases))]

    def run(self, jobs: Sequence[Job | Case]) -> None:
        try:
            self._measure_all(jobs)
        except AgentFault as fault:
            self.failure = explain(self.agent.target, fault)
        except Exception as error:  # It is raised again in the main thread.
            self.failure = error
        finally:
            self.agent.close()
            self.is_done = True
            self._tell(None)

    def _progress(self, stage: str, done: float) -> None:
        self._tell((self.agent, self._place + stage, done))

    def _measure_all(self, jobs: Sequence[Job | Case]) -> None:
        machine = self._readied()
        cases = [(job, threads) for job in jobs for threads in self._request.thread_counts() or [1]]
        for number, (job, threads) in enumerate(cases, start=1):
            self._place = f"Case {number} of {len(cases)}: " if cases[1:] else ""
            self.saved.clear()
            try:
                if isinstance(job, Case):
                    self._cases.append(self._setting(job, machine, threads))
                else:
                    self._measure(job, machine, threads)
            except AgentFault as fault:
                assert isinstance(job, Job)
                error = self._named(fault, job.deployable) or explain(self.agent.target, fault)
                if not (cases[1:] and isinstance(error, OutOfMemory)):
                    raise error from None
                case = self._setting(job.deployable.case, machine, threads)
                self._cases.append(replace(case, out_of_memory=error.cause))
                if cases[number:]:
                    self.agent.connect()  # The system may have killed the last one.
                    machine = self._readied()
            self._tell(None)
            if cases[number:] and not self.agent.target.host:  # Saving would disturb the next.
                self.saved.wait(_SAVING_S)

    def _readied(self) -> _Machine:
        self._setup.take_turn()
        wants_rapl = self._request.sampling.energy
        description = self.agent.ask("describe", replies.Description, wants_rapl=wants_rapl)
        runtime = self._setup.import_runtime(description, may_install=True)
        if self._request.power is not None:
            description = replace(description, meter=None, has_unreadable_sensors=False)
        return _Machine(description, str(runtime), self.agent.ask("condition", replies.Condition))

    def _measure(self, job: Job, machine: _Machine, threads: int) -> None:
        """It keeps what it has if the agent fails, unless a sweep will record a lack of memory."""
        options, sampling = self._request.edge, self._request.sampling
        paths = self._setup.upload(job.files.values())
        files = {name: paths[file.digest] for name, file in job.files.items()}
        delegate = options.delegate and {"path": options.delegate, "options": options.delegate_args}
        work = {"files": files, "threads": threads, "delegate": delegate}
        readings = Readings(len(job.deployable.slices))

        def measured() -> Case:
            setting = self._setting(job.deployable.case, machine, threads, readings.conditions)
            return edge_case(job.deployable, setting, readings)

        try:
            measure(self.agent, work, sampling, machine.description.meter, readings, self._progress)
            case = measured()
            kernels = EdgeKernels(self.agent, self._identity(case))
            self._cases.append(replace(case, peaks=peaks_for(case, kernels, self._progress)))
        except AgentFault as fault:
            if readings.slices and not (self._place and fault.kind == "memory"):
                self._cases.append(measured())
            raise

    def _setting(
        self,
        case: Case,
        machine: _Machine,
        threads: int,
        conditions: Sequence[replies.Condition] = (),
    ) -> Case:
        """Without `conditions`, it is that of a case which did not run."""
        target, description = self.agent.target, machine.description
        notes = [
            f"{reason}, so another was used." for reason in dict.fromkeys(self._setup.rejected)
        ]
        warnings = list(case.warnings)
        if description.has_unreadable_sensors:
            warnings.append(Notice("unreadable-sensors", *replies.UNREADABLE_SENSORS))
        return replace(
            case,
            device=target.label,
            device_name=description.model or description.cpu,
            location=target.host or "local",
            runtime="tflite",
            threads=threads,
            deployment=Deployment(machine.runtime, delegate=self._request.edge.delegate),
            board=board_of(self.agent.platform, description, conditions or [machine.at_rest]),
            power=Power(description.meter.source) if description.meter and conditions else None,
            energy_missing=description.no_meter,
            notes=[*case.notes, *notes],
            warnings=warnings,
        )

    def _identity(self, case: Case) -> Sequence[object]:
        """All that the machine's peaks depend on."""
        board, options = case.board, self._request.edge
        assert board and case.deployment
        return (
            *(platform.node(), case.device, board.model, board.cpu, board.machine, case.threads),
            *(board.power_mode, board.governor, board.most_clocks_mhz, board.throttled),
            *(case.deployment.runtime, options.delegate, dict(options.delegate_args)),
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
