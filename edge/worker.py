"""Answers requests. Each is a line of JSON, and gets events and then `done` or `fault`."""

import base64
import os
import traceback
from io import BufferedReader
from typing import TYPE_CHECKING, Any, BinaryIO, Dict, List, Optional, Union

from . import condition, counters, identity, memory, power, runtime
from .lock import Lock
from .store import Store
from .wire import Fault, FaultKind, Message, Requests, encode

if TYPE_CHECKING:
    from .gpu import Gpu
    from .job import Job


def serve(source: BufferedReader, replies: BinaryIO) -> None:
    requests = Requests(source)
    worker = _Worker(requests, replies)
    try:
        for request in requests:
            action = request.pop("do")
            if not worker.answer(action, request) and action == "receive":
                break
    except Fault as fault:
        worker.send(fault.as_message())
    while source.read(2**16):  # The rest of a file or of a damaged line is no request.
        pass


class _Worker:
    def __init__(self, requests: Requests, replies: BinaryIO) -> None:
        self._requests, self._replies = requests, replies
        self._lock, self._store = Lock(), Store()
        self._runtime: Optional[runtime.Runtime] = None
        self._gpu: Optional[Gpu] = None
        self._job: Optional[Job] = None
        self._meter: Union[power.Meter, counters.Counter, None] = None

    def send(self, message: Message) -> None:
        self._replies.write(encode(message))
        self._replies.flush()

    def answer(self, action: str, arguments: Message) -> bool:
        """Runs the method `do_ACTION`, and sends its result or fault. Returns whether it worked."""
        try:
            self.send({"done": getattr(self, f"do_{action}")(**arguments)})
            return True
        except Fault as fault:
            self.send(fault.as_message())
        except MemoryError:
            self.send(Fault(FaultKind.OUT_OF_MEMORY, "an allocation failed").as_message())
        except Exception:
            self.send(Fault(FaultKind.BUG, traceback.format_exc()).as_message())
        return False

    def do_lock(self, wait: bool) -> bool:
        return self._lock.take(wait)

    def do_describe(self, wants_rapl: bool = False) -> Message:
        self._meter, no_meter = power.find_meter(), None
        if wants_rapl and not self._meter:
            try:
                self._meter = counters.rapl()
            except OSError as error:
                no_meter = str(error)
        meter = self._meter
        return {
            **identity.describe(),
            "packages": runtime.installed(),
            "litert": runtime.installed_litert(),
            "meter": {"source": meter.source, "lag_s": meter.lag_s} if meter else None,
            "has_unreadable_sensors": not self._meter and power.has_unreadable_sensors(),
            "no_meter": no_meter,
            "memory_total": memory.total(),
            "memory_free": memory.available(with_swap=False),
        }

    def do_resources(self) -> Message:
        busy = self._lock.is_held_elsewhere()
        return {**self._store.describe(), "memory": memory.available(), "is_busy": busy}

    def do_condition(self) -> Message:
        return condition.snapshot()

    def do_make_room(self, sizes: Dict[str, int], crcs: Dict[str, int]) -> Message:
        self._store.drop_damaged(crcs)
        missing = self._store.make_room(sizes)
        return {"missing": missing, "paths": {digest: self._store.path(digest) for digest in sizes}}

    def do_receive(self, digest: str, size: int) -> None:
        self._store.receive(digest, size, self._requests.read)

    def do_has_runtime(self, name: str) -> bool:
        return self._store.runtime_folder(name) is not None

    def do_unpack_runtime(self, name: str, wheels: List[str]) -> None:
        self._store.unpack_runtime(name, wheels)

    def do_import_runtime(self, package: str, name: Optional[str], folder: Optional[str]) -> str:
        """Imports from the store's runtime `name`, or from `folder`, or else what is installed."""
        folder = self._store.runtime_folder(name) if name else folder
        self._runtime = runtime.Runtime(package, folder)
        return self._runtime.name

    def do_gpu_support(self) -> Message:
        from . import vulkan

        return {"is_armv8_0": identity.is_armv8_0(), "devices": vulkan.devices()}

    def do_gpu(self, dtype: str, small_sum: str) -> Message:
        """From here on, models go to the GPU."""
        from .gpu import Gpu

        assert self._runtime
        self._gpu = self._gpu or Gpu(self._runtime)
        return self._gpu.configure(dtype, base64.b64decode(small_sum))

    def do_open(self, files: Dict[str, str], threads: int, delegate: Optional[Message]) -> Message:
        from .job import Job  # Job needs NumPy, which may have come with the runtime.
        from .plan_files import PlanFiles

        assert self._runtime
        self._runtime.configure(threads, delegate)
        is_first_job = self._job is None
        self._job = Job(self._runtime, self._gpu, PlanFiles(files))
        return self._job.run_once(is_first_job)

    def do_survey(self, with_kernels: bool) -> None:
        assert self._job
        self._job.survey(with_kernels, self.send)

    def do_place(self, on_gpu: List[int]) -> None:
        assert self._job
        self._job.on_gpu = set(on_gpu)

    def do_legend(self) -> List[List[str]]:
        from . import profiler

        assert self._job
        return profiler.legend(self._job.runtime, self._job.files)

    def do_profile(self, **pace: Any) -> Message:
        from . import profiler

        assert self._job
        return profiler.calls(self._job.runtime, self._job.gpu, self._job.files, pace)

    def do_round(self, **pace: Any) -> Message:
        assert self._job
        self._job.round(pace, self.send)
        return condition.snapshot()

    def do_whole(self, with_outputs: bool, **pace: Any) -> Message:
        assert self._job
        return self._job.whole(pace, with_outputs)

    def do_sustain(self, reads_power: bool, pace: Message, **schedule: Any) -> bool:
        """Returns whether the sensors were read."""
        from . import monitor
        from .pacing import Pacer

        assert self._job
        pacer = Pacer(**schedule)
        # Before the model is loaded: after a fork, the first write to each page is slow.
        with monitor.forked(schedule["window_s"], reads_power) as sensors:

            def send_window(window: Message, slack_s: float) -> None:
                readings = sensors.take(pacer.origin) if sensors else []
                self.send({"window": window, "readings": readings})

            if sensors:
                sensors.wait_for_first()
            self._job.sustain(pacer, pace, send_window)
        return sensors is not None

    def do_power(self, slices: List[int]) -> None:
        assert self._job and self._meter
        self._job.power(self._meter, slices, self.send)

    def do_kernel(self, **kernel: Any) -> float:
        from .kernels import best_seconds

        assert self._runtime
        try:
            return best_seconds(self._runtime, **kernel)
        except (RuntimeError, ValueError) as error:
            raise Fault(FaultKind.MODEL, str(error)) from error

    def do_versions(self, names: List[str]) -> Dict[str, str]:
        from . import programs

        return programs.versions(names)

    def do_jax_devices(self) -> Message:
        from . import programs

        return programs.jax_devices()

    def do_lay_out(self, files: Dict[str, str], folder: str, others: List[str]) -> str:
        return self._store.lay_out(files, folder, others)

    def do_set_environment(self, variables: Dict[str, str]) -> None:
        os.environ.update(variables)

    def do_run(
        self, entry: str, job: Message, runtimes: List[str], paths: List[str], folder: Optional[str]
    ) -> None:
        from . import programs

        own = [str(self._store.runtime_folder(name)) for name in runtimes]
        programs.run(entry, job, own + paths, folder, self.send)

    def do_remove(self) -> Message:
        found = self._store.describe()
        self._store.remove()
        self._lock.remove()
        return found
