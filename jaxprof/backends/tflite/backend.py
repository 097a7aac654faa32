"""Measures TFLite models through an agent, on this machine or on boards."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from jaxprof.backends.protocol import Backend, CaseSpec, Progress, WholeModel
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.deployable_cache import DeployableCache
from jaxprof.backends.tflite.device import TFLiteDevice
from jaxprof.backends.tflite.timing.agent_files import write_agent_files
from jaxprof.backends.tflite.timing.replies import VulkanDevice, WholeModelTurn
from jaxprof.errors import OutOfMemory, RunError
from jaxprof.hosts.board_setup import File
from jaxprof.results.profile import Case
from jaxprof.results.sampling import Sampling
from jaxprof.results.timing import Burst, Timing
from jaxprof.sources.models_of_run import Models

_BURST_S = 0.2


class TFLiteBackend(Backend):
    def __init__(
        self, plan: Sequence[CaseSpec], models: Models, deployables: DeployableCache | None = None
    ) -> None:
        self._models, self._deployables = models, deployables or DeployableCache(models)
        if plan[0].model.tflite_file:  # A bad file is found more quickly than a connection is made.
            for spec in plan:
                self._deployables.of(spec)
        self._with_gpu = {x.device for x in plan if x.accelerator and x.accelerator.is_gpu}
        self._devices: dict[str, TFLiteDevice] = {}
        self._files: dict[Deployable, dict[str, File]] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def connect(self, spec: CaseSpec) -> None:
        device = self._devices[spec.device] = TFLiteDevice(spec)
        if spec.device in self._with_gpu:
            device.check_gpu()

    def check(self, spec: CaseSpec, progress: Progress) -> CaseSpec:
        progress("Converting", 0.0)
        if (deployable := self._deployables.of(spec)) not in self._files:
            self._files[deployable] = self._write_files(deployable)
        return spec

    def measure(self, spec: CaseSpec, sampling: Sampling, progress: Progress) -> Case:
        device = self._devices[spec.device]
        device.set_up(spec, sampling, progress)
        deployable = self._deployables.of(spec)
        return device.measure(deployable, self._files[deployable], spec, sampling, progress)

    def deployable(self, spec: CaseSpec) -> Deployable:
        return self._deployables.of(spec)

    def gpus(self, spec: CaseSpec) -> list[VulkanDevice]:
        """The device's GPUs. Raises RequestError if none can be used."""
        return self._devices[spec.device].check_gpu()

    def whole(
        self, spec: CaseSpec, sampling: Sampling, seconds: float, with_outputs: bool = False
    ) -> WholeModelTurn:
        """Times only the whole model of a case that was checked, for about that long."""
        device = self._devices[spec.device]
        device.set_up(spec, sampling, lambda *_: None)
        return device.whole(self._files[self.deployable(spec)], spec, seconds, with_outputs)

    def measure_whole(self, spec: CaseSpec, is_enough: Callable[[Timing], bool]) -> WholeModel:
        bursts: list[Burst] = []
        while not (bursts and is_enough(Timing.of(bursts))):
            turn = self.whole(spec, spec.measuring.sampling, _BURST_S)
            bursts.append(Burst(process=0, round=len(bursts), samples_ms=turn.samples))
        return WholeModel(Timing.of(bursts), turn.memory_peak)

    def unmeasured(self, spec: CaseSpec) -> Case:
        if spec.model.tflite_file:
            case = self._deployables.of(spec).case
        else:
            from jaxprof.sources.tracing.static_case import static_case

            try:
                case = static_case(self._models.traced(spec.variant).unopened())
            except OutOfMemory:
                case = spec.variant.unbuilt_case()
            case = replace(case, quantize=spec.quantize)
        return self._devices[spec.device].placed(case, spec)

    def disconnect(self, spec: CaseSpec) -> None:
        self._devices[spec.device].close()

    def close(self) -> None:
        for device in self._devices.values():
            device.close()
        if self._folder:
            self._folder.cleanup()

    def _write_files(self, deployable: Deployable) -> dict[str, File]:
        try:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="jaxprof-")
            paths = write_agent_files(deployable, Path(tempfile.mkdtemp(dir=self._folder.name)))
        except OSError as error:
            cause = f"Cannot write to the temporary folder: {error.strerror}."
            raise RunError(cause, "Free some space, or set TMPDIR to another folder.") from error
        return {name: File(path) for name, path in paths.items()}
