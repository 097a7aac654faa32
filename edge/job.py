"""Runs a plan from the host: a whole model, and its slices one after another.

One model is loaded at a time, and only the tensors that a later slice reads are kept.
"""

import base64
import time
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Dict, Hashable, Iterator, List, Optional, Set, Tuple, Union

import numpy as np

from . import memory
from .caches import Caches
from .counters import Counter
from .deviation import deviation
from .pacing import OnWindow, Pacer
from .plan_files import PlanFiles
from .power import Meter
from .runtime import Runtime
from .stopwatch import Call, Step, burst, net_bursts, warm_up
from .wire import Fault, FaultKind, Message, Send

if TYPE_CHECKING:
    from .gpu import Gpu

Tensors = Dict[int, Any]

_MOST_VALUES = 2048
_NO_MEMORY = ("bad_alloc", "out of memory", "failed to allocate", "cannot allocate", "mmap of")


class Job:
    def __init__(self, runtime: Runtime, gpu: Optional["Gpu"], files: PlanFiles) -> None:
        self.runtime, self.gpu, self.files = runtime, gpu, files
        self._plan = files.plan
        self._whole = self._plan["bare" if gpu else "whole"]
        self._floor = self._plan["least_op" if gpu else "no_op"]  # A GPU is never given no op.
        self._expected: Tensors = {}  # the whole model's outputs, to check the slices' against
        self.on_gpu: Set[int] = set()  # the indices of the slices that run there

    def run_once(self, is_first_job: bool) -> Message:
        """Loads the whole model and calls it twice. Returns the times and the memory taken."""
        needed, available = self.files.model_bytes, memory.available()
        if available is not None and needed > available:
            detail = (
                f"the model alone is {needed / 1e6:.1f} MB, and {available / 1e6:.1f} MB are free"
            )
            raise Fault(FaultKind.OUT_OF_MEMORY, detail)
        knows_peak = is_first_job or memory.reset_peak()
        before, inputs = memory.peak(), self.files.inputs(self._whole)
        with _blame(FaultKind.MODEL), self._detect_out_of_memory(inputs):
            content = self.files.model(self._whole, inputs)
            start = time.perf_counter()
            model: Any = (self.gpu or self.runtime).load(content, inputs)
            load_ms = 1000 * (time.perf_counter() - start)
            (first_ms,) = burst(model.invoke, 1)
            peak = memory.peak()
            self._expected = dict(zip(self._whole["outputs"], model.outputs()))
            (second_ms,) = burst(model.invoke, 1)
        fallback = None
        if self.gpu and not model.is_all_on_gpu():
            fallback = {"ops_on_gpu": model.ops_on_gpu(), "refusals": model.refusals()}
        return {
            "load_ms": load_ms,
            "first_call_ms": first_ms,
            "second_call_ms": second_ms,
            "memory_before": before if knows_peak else None,
            "memory_peak": peak if knows_peak else None,
            "fallback": fallback,
        }

    def whole(self, pace: Message, with_outputs: bool) -> Message:
        """Times only the whole model. The outputs are the ones that `run_once` kept."""
        with _blame(FaultKind.MODEL):
            samples = self._time_alone(self._whole, pace, pace["size"])
        outputs = self._expected if with_outputs else {}
        return {
            "samples": samples,
            "errors": list(self._errors(outputs).values()),
            "outputs": list(map(_sample_values, outputs.values())),
        }

    def sustain(self, pacer: Pacer, pace: Message, on_window: OnWindow) -> None:
        with _blame(FaultKind.MODEL):
            model = self._load(self._whole)
            model.invoke()
            warm_up(model.invoke, pace)
            pacer.run(model.invoke, on_window)

    def survey(self, with_kernels: bool, send: Send) -> None:
        """Asks the GPU about each slice, while the CPU gives them their inputs."""
        assert self.gpu and not self.on_gpu
        alive = self._first_tensors()
        verdicts: Dict[Hashable, Message] = {}
        for index, piece in enumerate(self._plan["slices"]):
            inputs = [alive[i] for i in piece["inputs"]]
            key = self.files.without_weights(piece), tuple(array.shape for array in inputs)
            if key not in verdicts:
                content = self.files.content(piece, inputs)
                verdicts[key] = self.gpu.verdict(content, inputs, with_kernels)
            send({"slice": index, **verdicts[key]})
            self._run_slice(index, alive)

    def round(self, pace: Message, send: Send) -> None:
        """Times the slices, and among them the whole model, unless the profiler has done that.

        The first round also says what ran each slice, and how far off its outputs are.
        """
        is_first = pace["number"] == 0
        count = len(self._plan["slices"]) if is_first or pace["alone"] else 0
        turns = max(min(pace["turns"], count), 1) if pace["whole"] else 1
        sizes = [len(range(turn, pace["size"], turns)) for turn in range(turns)]
        with _blame(FaultKind.MODEL):
            if pace["whole"]:
                send({"whole": self._time_alone(self._whole, pace, sizes[0])})
            probes = self._floor, self._plan["calibration"]
            send({"probes": [self._time_alone(probe, pace, pace["size"]) for probe in probes]})

        held_back: List[Message] = []  # Sending wakes other processes.
        report = send if is_first else held_back.append
        alive = self._first_tensors()
        for turn in range(turns):
            if turn > 0:
                with _blame(FaultKind.MODEL):
                    report({"whole": self._time_alone(self._whole, pace, sizes[turn])})
            indices = range(count * turn // turns, count * (turn + 1) // turns)
            self._time_slices(indices, alive, pace, report)
        for result in held_back:
            send(result)

    def _time_slices(self, indices: range, alive: Tensors, pace: Message, report: Send) -> None:
        is_first, no_op = pace["number"] == 0, self._plan["no_op"]
        empty_calls = {False: self._load(no_op, on_gpu=False).invoke}
        if self.gpu:
            empty_calls[True] = self._load(self._floor).invoke
        # Other threads would fall asleep meanwhile, and have caches of their own.
        is_one_core = pace["alone"] and self.runtime.threads == 1 and not self.gpu
        caches = Caches(self._plan["working_bytes"] if is_one_core else 0)
        group: Dict[int, Step] = {}
        sizes: List[int] = []
        for index in indices:
            piece = self._plan["slices"][index]
            read_bytes = sum(alive[tensor].nbytes for tensor in piece["inputs"])
            model, outputs, is_external = self._run_slice(index, alive, is_first)
            if is_first:
                ran_by = "external" if is_external else model.ran_by()
                report({"slice": index, "ran_by": ran_by, **self._check_outputs(outputs)})
            if pace["alone"]:
                prepare = caches.preparer(model.views())
                group[index] = Step(prepare, model.invoke, empty_calls[index in self.on_gpu])
                own_bytes = sum(size for _, _, size in piece["parts"])
                sizes.append(own_bytes + read_bytes + sum(x.nbytes for x in outputs.values()))
                del prepare
            del model, outputs
            if group and (caches.is_full(sizes) or index == indices[-1]):
                _time_group(group, caches.filler(sizes), pace, report)
                group, sizes = {}, []

    def _check_outputs(self, outputs: Tensors) -> Message:
        finals = [(outputs[i], self._expected.pop(i)) for i in outputs if i in self._expected]
        return {
            "shapes": {tensor: array.shape for tensor, array in outputs.items()},
            "errors": self._errors(outputs),
            "is_finite": all(map(_is_finite, outputs.values())),
            "against_whole": [deviation(*pair) for pair in finals if _are_floats(*pair)],
        }

    def power(self, meter: Union[Meter, Counter], wanted: List[int], send: Send) -> None:
        send({"idle_w": meter.watts_during(lambda: time.sleep(meter.lag_s))})
        with _blame(FaultKind.MODEL):
            send({"model_w": meter.watts_during(self._load(self._whole).invoke)})
        alive = self._first_tensors()
        for index in range(max(wanted, default=-1) + 1):
            model = self._run_slice(index, alive)[0]
            if index in wanted:
                send({"slice": index, "watts": meter.watts_during(model.invoke)})
            del model

    @contextmanager
    def _detect_out_of_memory(self, inputs: List[Any]) -> Iterator[None]:
        """XNNPACK fails in the same words for a bad shape as for a failed allocation."""
        try:
            yield
        except RuntimeError as error:
            needed = self._plan["working_bytes"] + sum(array.nbytes for array in inputs)
            if "XNNP" in str(error) and not memory.can_take(needed):
                raise Fault(
                    FaultKind.OUT_OF_MEMORY, "the model's activations do not fit"
                ) from error
            raise

    def _run_slice(
        self, index: int, alive: Tensors, ask_external: bool = False
    ) -> Tuple[Any, Tensors, bool]:
        """Runs a slice on the tensors that earlier slices left in `alive`, and updates `alive`.

        Returns the loaded slice, its outputs, and whether the external delegate took it.
        """
        piece = self._plan["slices"][index]
        memory.release()
        with _blame(FaultKind.SLICE, index):
            inputs = [alive[i] for i in piece["inputs"]]
            content = self.files.model(piece, inputs)
            is_external = ask_external and self.runtime.is_external(content, inputs)
            model = self._loader(index in self.on_gpu).load(content, inputs)
            model.invoke()
            outputs = dict(zip(piece["outputs"], model.outputs()))
        alive.update(outputs)
        for tensor in piece["frees"]:
            del alive[tensor]
        return model, outputs, is_external

    def _time_alone(self, piece: Message, pace: Message, size: int) -> List[float]:
        model = self._load(piece)
        model.invoke()
        warm_up(model.invoke, pace)
        samples = burst(model.invoke, size)
        del model
        memory.release()
        return samples

    def _load(self, piece: Message, on_gpu: bool = True) -> Any:
        memory.release()
        inputs = self.files.inputs(piece)
        return self._loader(on_gpu).load(self.files.model(piece, inputs), inputs)

    def _loader(self, on_gpu: bool) -> Union[Runtime, "Gpu"]:
        return self.gpu if self.gpu and on_gpu else self.runtime

    def _first_tensors(self) -> Tensors:
        return dict(zip(self._whole["inputs"], self.files.inputs(self._whole)))

    def _errors(self, tensors: Tensors) -> Dict[int, Message]:
        errors = {}
        for tensor, array in tensors.items():
            reference = self._plan["references"].get(str(tensor))
            if reference:
                actual = array.reshape(-1)[:: reference["stride"]]
                expected = self.files.array(reference)
                errors[tensor] = deviation(actual, expected, reference["scale"], reference["zero"])
        return errors


def _time_group(group: Dict[int, Step], before_pass: Call, pace: Message, report: Send) -> None:
    def call_all() -> None:
        for index, step in group.items():
            with _blame(FaultKind.SLICE, index):
                step.call()

    warm_up(call_all, pace)
    with _blame(FaultKind.MODEL):
        samples = net_bursts(list(group.values()), pace["size"], before_pass)
    for index, own in zip(group, samples):
        report({"slice": index, "samples": own})


def _is_finite(array: Any) -> bool:
    """Attention masks with minus infinity on purpose."""
    with np.errstate(invalid="ignore"):
        return bool(array.dtype.kind != "f" or not array.size or array.max() < np.inf)


def _sample_values(array: Any) -> str:
    places = np.linspace(0, array.size - 1, min(array.size, _MOST_VALUES)).astype(int)
    return base64.b64encode(array.reshape(-1)[places].astype("<f4").tobytes()).decode()


def _are_floats(chained: Any, whole: Any) -> bool:
    return bool(whole.dtype.kind == "f" and chained.shape == whole.shape)


@contextmanager
def _blame(kind: FaultKind, index: Optional[int] = None) -> Iterator[None]:
    """Turns the runtime's errors into a fault of this kind, unless memory ran out."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        said = " ".join(str(error).split())
        if any(words in said.lower() for words in _NO_MEMORY):
            raise Fault(FaultKind.OUT_OF_MEMORY, said) from error
        raise Fault(kind, said, index) from error
