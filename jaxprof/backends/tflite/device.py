"""One machine that TFLite runs on, and the agent there."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxprof.analysis.hot_layers import aftermath, sampling_when_hot
from jaxprof.backends.peaks import peaks_for
from jaxprof.backends.protocol import CaseSpec, CutShort, Progress
from jaxprof.backends.sustained import SustainedLog
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.runtime import NAME, target_of
from jaxprof.backends.tflite.timing.cases import measured_case
from jaxprof.backends.tflite.timing.faults import explain
from jaxprof.backends.tflite.timing.gpu_setup import start_gpu, vulkan_devices
from jaxprof.backends.tflite.timing.peak_kernels import AgentKernels
from jaxprof.backends.tflite.timing.readings import NoProfiler, Readings
from jaxprof.backends.tflite.timing.replies import VulkanDevice, WholeModelTurn
from jaxprof.backends.tflite.timing.rounds import Rounds, time_whole
from jaxprof.backends.tflite.timing.runtime_setup import RuntimeSetup
from jaxprof.backends.tflite.timing.slice_rows import SliceRows
from jaxprof.backends.tflite.timing.sustained import sustain
from jaxprof.errors import JaxprofError, RunError
from jaxprof.hosts import replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.board_setup import File, take_turn, upload
from jaxprof.hosts.board_state import board_of, machine_of
from jaxprof.hosts.faults import AgentFault, FaultKind
from jaxprof.hosts.ssh import Ssh
from jaxprof.results.method import SLICES_ON_TFLITE
from jaxprof.results.profile import Case, Notice
from jaxprof.results.resources import Deployment, DeviceMemory, Power
from jaxprof.results.sampling import Sampling


@dataclass(frozen=True)
class _Machine:
    description: replies.Description
    runtime: str
    rejected_runtimes: list[str]
    at_rest: replies.Condition


class TFLiteDevice:
    def __init__(self, spec: CaseSpec) -> None:
        target = target_of(spec.device)
        assert target
        self._agent = Agent(target, Ssh.of(spec.edge.ssh_config, spec.edge.board_python))
        self._machine: _Machine | None = None
        self._ready_for: str | None = None  # the name of the accelerator that is set up
        self._is_fresh = True

    def close(self) -> None:
        self._agent.close()

    def check_gpu(self) -> list[VulkanDevice]:
        # The driver stays loaded, and would count as the CPU's memory.
        self._is_fresh, self._ready_for = False, None
        try:
            return vulkan_devices(self._agent)
        except AgentFault as fault:
            raise explain(self._agent.target, fault) from None

    def set_up(self, spec: CaseSpec, sampling: Sampling, progress: Progress) -> None:
        """Takes the machine's lock and imports a runtime. Each accelerator gets its own process."""
        agent, accelerator = self._agent, spec.accelerator
        assert accelerator
        if self._ready_for == accelerator.name:
            return

        def report(stage: str) -> None:
            progress(stage, 0.0)

        try:
            if not self._is_fresh:
                agent.connect()
            self._is_fresh, self._ready_for = False, None
            take_turn(agent, report)
            found = agent.ask("describe", replies.Description, wants_rapl=sampling.reads_power)
            setup = RuntimeSetup(agent, report)
            runtime = (
                setup.import_gpu_runtime(found, has_turn=True)
                if accelerator.is_gpu
                else setup.import_runtime(found, may_install=True)
            )
            at_rest = agent.ask("condition", replies.Condition)
        except AgentFault as fault:
            error = explain(agent.target, fault)
            raise RunError(error.cause, error.fix) from None  # No smaller case would fare better.
        if sampling.assumed_watts is not None:
            found = replace(found, meter=None, has_unreadable_sensors=False)
        self._machine = _Machine(
            description=found,
            runtime=str(runtime),
            rejected_runtimes=list(dict.fromkeys(setup.rejected)),
            at_rest=at_rest,
        )
        self._ready_for = accelerator.name

    def measure(
        self,
        deployable: Deployable,
        files: Mapping[str, File],
        spec: CaseSpec,
        sampling: Sampling,
        progress: Progress,
    ) -> Case:
        case = self._measure_layers(deployable, files, spec, sampling, progress)
        if not (schedule := spec.measuring.schedule):
            return case
        agent, log = self._agent, SustainedLog(schedule, "CPU")
        try:
            job = self._job(files, spec, progress)
            sustain(agent, schedule, sampling, log, progress)
            if not (hot_sampling := sampling_when_hot(case, sampling)):
                return log.added_to(case)
            readings = Readings(len(deployable.slices), hot_sampling.alone)
            if case.adapter:
                readings.adapter = start_gpu(agent, _dtype_on_gpu(spec))
            Rounds(agent, deployable, hot_sampling, readings, progress).measure(job, meter=None)
            hot = measured_case(deployable, self.placed(deployable.case, spec), readings)
            return log.added_to(case, aftermath(case, hot))
        except AgentFault as fault:
            self._ready_for = None
            error = explain(agent.target, fault)
            # Never OutOfMemory, for which the case would be recorded as one that did not run.
            raise CutShort(log.added_to(case), RunError(error.cause, error.fix)) from None
        except KeyboardInterrupt as interrupt:
            raise CutShort(log.added_to(case), interrupt) from None

    def _measure_layers(
        self,
        deployable: Deployable,
        files: Mapping[str, File],
        spec: CaseSpec,
        sampling: Sampling,
        progress: Progress,
        no_profiler: NoProfiler | None = None,
    ) -> Case:
        self.set_up(spec, sampling, progress)
        assert self._machine and spec.accelerator
        agent = self._agent
        readings = Readings(len(deployable.slices), sampling.alone, no_profiler=no_profiler)

        def make_case() -> Case:
            setting = self.placed(deployable.case, spec, readings.conditions)
            return measured_case(deployable, setting, readings)

        reason: JaxprofError | KeyboardInterrupt
        try:
            if spec.accelerator.is_gpu:
                readings.adapter = start_gpu(agent, _dtype_on_gpu(spec))
            job = self._job(files, spec, progress)
            rounds = Rounds(agent, deployable, sampling, readings, progress)
            rounds.measure(job, self._machine.description.meter)
            case = make_case()
            if readings.adapter:  # The small kernels show only what a CPU can do.
                return case
            kernels = AgentKernels(agent, _identity(case, spec))
            return replace(case, peaks=peaks_for(case, kernels, progress))
        except AgentFault as fault:
            self._ready_for = None  # The system may have killed the agent for memory.
            if readings.has_used_profiler and (why := _blame_profiler(fault)):
                return self._measure_layers(deployable, files, spec, sampling, progress, why)
            reason = explain(agent.target, fault, SliceRows(deployable, {}, None).owners)
        except KeyboardInterrupt as interrupt:
            reason = interrupt
        if readings.first_events:
            raise CutShort(make_case(), reason)
        raise reason

    def whole(
        self, files: Mapping[str, File], spec: CaseSpec, seconds: float, with_outputs: bool
    ) -> WholeModelTurn:
        assert spec.accelerator
        try:
            if spec.accelerator.is_gpu:
                start_gpu(self._agent, _dtype_on_gpu(spec))
            job = self._job(files, spec, lambda *_: None)
            return time_whole(self._agent, job, seconds, with_outputs)
        except AgentFault as fault:
            self._ready_for = None
            raise explain(self._agent.target, fault) from None

    def _job(self, files: Mapping[str, File], spec: CaseSpec, progress: Progress) -> dict[str, Any]:
        edge, paths = spec.edge, upload(self._agent, files, lambda stage: progress(stage, 0.0))
        delegate = {"path": edge.delegate, "options": edge.delegate_args} if edge.delegate else None
        return {"files": paths, "threads": spec.threads, "delegate": delegate}

    def placed(
        self, case: Case, spec: CaseSpec, conditions: Sequence[replies.Condition] = ()
    ) -> Case:
        """Adds what is known of the machine to a case. A case with no `conditions` never ran."""
        machine, target = self._machine, self._agent.target
        assert machine and spec.accelerator
        found, warnings = machine.description, list(case.warnings)
        free = found.memory_free
        if found.has_unreadable_sensors:
            warnings.append(Notice("unreadable-sensors", *replies.UNREADABLE_SENSORS))
        notes = [f"{reason}, so another was used." for reason in machine.rejected_runtimes]
        return replace(
            case,
            device=target.label,
            device_name=found.model or found.cpu,
            location=target.host or "local",
            runtime=NAME,
            method=SLICES_ON_TFLITE,
            threads=spec.threads,
            accelerator=spec.accelerator.name,
            dtype="float16" if _dtype_on_gpu(spec) == "float16" else case.dtype,
            deployment=Deployment(machine.runtime, delegate=spec.edge.delegate),
            board=board_of(self._agent.platform, found, conditions or [machine.at_rest]),
            machine=machine_of(found) if target.host else {},
            power=Power(found.meter.source) if found.meter and conditions else None,
            energy_missing=found.no_meter,
            device_memory=DeviceMemory(free, found.memory_total) if free else None,
            notes=[*case.notes, *notes],
            warnings=warnings,
        )


def _dtype_on_gpu(spec: CaseSpec) -> str:
    assert spec.accelerator
    is_half = spec.accelerator.dtype == "float16" or spec.quantize == "fp16"
    return "float16" if spec.accelerator.is_gpu and is_half else "float32"


def _blame_profiler(fault: AgentFault) -> NoProfiler | None:
    """Why to try again without the profiler, or None if the fault cannot be the profiler's.

    A profiler can damage memory, so that the crash comes later.
    """
    if fault.is_crash:
        return NoProfiler(
            f"the agent crashed with the profiler on ({fault.brief})", has_crashed=True
        )
    if fault.kind is FaultKind.OUT_OF_MEMORY:
        return NoProfiler("there is too little memory for the profiler", has_crashed=True)
    return NoProfiler(fault.brief) if fault.kind is FaultKind.PROFILER else None


def _identity(case: Case, spec: CaseSpec) -> Sequence[object]:
    """All that the machine's peaks depend on."""
    board = case.board
    assert board
    return (
        *(platform.node(), case.device, board.model, board.cpu, board.machine, case.threads),
        *(board.power_mode, board.governor, board.most_clocks_mhz, board.throttled),
        *(case.runtime_version, case.delegate, dict(spec.edge.delegate_args)),
    )
