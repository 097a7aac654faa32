"""Loads models onto LiteRT's GPU accelerator, and says which ops the GPU refuses."""

import re
from typing import Any, Dict, List, Optional, Sequence, Union

import numpy as np

from . import sensors, vulkan
from .litert import CPU, GPU, Compiled, ProfilerEvent
from .runtime import Runtime
from .wire import Fault, FaultKind, Message

_PRECISIONS = {"float16": 1, "float32": 2}


class OnGpu(Compiled):
    def ran_by(self) -> Optional[str]:
        return "gpu"

    def views(self) -> List[Any]:
        return []

    def refusals(self) -> List[str]:
        """A line for each refused op, with its kind and the reason."""
        listed = re.search(
            r"not supported by GPU delegate:\n(.*?)\n\w+ operations will", self._log_text, re.S
        )
        return listed.group(1).splitlines() if listed else []

    def ops_on_gpu(self) -> Optional[int]:
        """How many ops the GPU took. None if the log does not say, as when it took all."""
        count = sensors.first_match(r"^(No|\d+) operations will run on the GPU", self._log_text)
        if count is None:
            return None
        return 0 if count == "No" else int(count)

    @property
    def _log_text(self) -> str:
        return "\n".join(self.log)


class Gpu:
    def __init__(self, runtime: Runtime) -> None:
        vulkan.allow_every_driver()
        self._runtime, self._litert = runtime, runtime.litert(GPU | CPU)
        self._adapter: Optional[str] = None
        self._dtype = "float32"

    def configure(self, dtype: str, small_sum: bytes) -> Message:
        """`small_sum` adds to each of four ones what float16 would round away."""
        self._dtype = dtype
        try:
            model = self.load(small_sum, [np.ones((1, 1, 1, 4), "<f4")])
            model.invoke()
        except RuntimeError as error:
            raise Fault(FaultKind.GPU, str(error)) from error
        # The log names the adapter only once in a process.
        self._adapter = self._adapter or sensors.first_match(
            "Selected adapter: (.+)", "\n".join(model.log)
        )
        if not (self._adapter and model.is_all_on_gpu()):
            raise Fault(FaultKind.GPU, " ".join(model.refusals()) or "it did not load")
        return {
            "name": self._adapter.partition(", arch=")[0],
            "is_software": "adapterType=CPU" in self._adapter,
            "dtype": "float16" if (model.outputs()[0] == 1).all() else "float32",
        }

    def load(self, model: Union[str, bytes], inputs: Sequence[Any], **settings: str) -> OnGpu:
        assert isinstance(model, bytes)
        # Without benchmark_mode, a call returns before the GPU is done.
        gpu = f"precision = {_PRECISIONS[self._dtype]}\nbenchmark_mode = true\n"
        own: Dict[str, str] = {"gpu_options": gpu, **self._runtime.cpu_settings(), **settings}
        return OnGpu(self._litert, model, inputs, GPU | CPU, own)

    def profiled(self, model: bytes, inputs: Sequence[Any]) -> OnGpu:
        return self.load(model, inputs, runtime_options_string="enable_profiling = true\n")

    def verdict(self, model: bytes, inputs: Sequence[Any], with_kernels: bool) -> Message:
        """Why the GPU refuses a slice, or else the names of the slice's kernels."""
        events: List[ProfilerEvent] = []
        try:
            loaded = self.profiled(model, inputs) if with_kernels else self.load(model, inputs)
            if not loaded.is_all_on_gpu():
                return {"refusal": " ".join(loaded.refusals()) or "It gave no reason."}
            if with_kernels:
                with loaded.profiling(events):
                    loaded.invoke()
        except RuntimeError as error:
            return {"refusal": str(error)}
        return {"kernels": [each.name for each in events if each.node < 0]}
