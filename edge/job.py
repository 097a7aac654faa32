"""Runs a plan from the host: a whole model, and its slices one after another.

One interpreter is open at a time, and only the tensors that a later slice reads are kept.
"""

import io
import json
import os
import time
from contextlib import contextmanager
from typing import Any, Dict, Iterator, List, Optional, Tuple, Union

import numpy as np

from . import memory
from .caches import Caches
from .counters import Counter
from .deviation import deviation
from .power import Meter
from .runtime import Runtime, is_delegated, outputs_of
from .stopwatch import burst, net_burst, warm_up
from .wire import Fault, Message, Send

Tensors = Dict[int, Any]

_CHUNK = 2**20
_NO_MEMORY = ("bad_alloc", "out of memory", "failed to allocate", "cannot allocate", "mmap of")


class Job:
    def __init__(self, runtime: Runtime, files: Dict[str, str]) -> None:
        self._runtime, self._files = runtime, files
        with open(files["plan"]) as file:
            self._plan = json.load(file)
        self._whole = self._plan["whole"]
        self._expected: Tensors = {}  # The whole model's outputs, until the slices' come.

    def run_once(self, is_first_job: bool) -> Message:
        needed, available = os.path.getsize(self._files["model"]), memory.available()
        if available is not None and needed > available:
            detail = (
                f"the model alone is {needed / 1e6:.1f} MB, and {available / 1e6:.1f} MB are free"
            )
            raise Fault("memory", detail)
        knows_peak = is_first_job or memory.reset_peak()
        before, inputs = memory.peak(), self._inputs(self._whole)
        with _blamed_on("model"), self._short_of_memory(inputs):
            model = self._model(self._whole)
            start = time.perf_counter()
            interpreter = self._runtime.load(model, inputs)
            load_ms = 1000 * (time.perf_counter() - start)
            (first_ms,) = burst(interpreter.invoke, 1)
            peak = memory.peak()
            self._expected = dict(zip(self._whole["outputs"], outputs_of(interpreter)))
            (second_ms,) = burst(interpreter.invoke, 1)
        return {
            "load_ms": load_ms,
            "first_call_ms": first_ms,
            "second_call_ms": second_ms,
            "memory_before": before if knows_peak else None,
            "memory_peak": peak if knows_peak else None,
        }

    def round(self, pace: Message, send: Send) -> None:
        """The first round also says what ran each slice, and how far off its outputs are."""
        is_first, count = pace["number"] == 0, len(self._plan["slices"])
        turns = max(min(pace["turns"], count), 1)
        sizes = [len(range(turn, pace["size"], turns)) for turn in range(turns)]
        with _blamed_on("model"):
            send({"whole": self._time_alone(self._whole, pace, sizes[0])})
            probes = self._plan["probes"]
            send({"probes": [self._time_alone(probe, pace, pace["size"]) for probe in probes]})

        held_back: List[Message] = []  # Sending wakes other processes.
        report = send if is_first else held_back.append
        alive = self._first_tensors()
        for turn in range(turns):
            if turn:
                with _blamed_on("model"):
                    report({"whole": self._time_alone(self._whole, pace, sizes[turn])})
            indices = range(count * turn // turns, count * (turn + 1) // turns)
            self._time_slices(indices, alive, pace, report)
        for result in held_back:
            send(result)

    def _time_slices(self, indices: range, alive: Tensors, pace: Message, report: Send) -> None:
        is_first = pace["number"] == 0
        empty_call = self._load(self._plan["probes"][0]).invoke
        # Other threads would fall asleep meanwhile, and have caches of their own.
        caches = Caches(self._plan["working_bytes"] * (self._runtime.threads == 1))
        for index, interpreter, outputs, is_external in self._walk(indices, alive, is_first):
            with _blamed_on("slice", index):
                own_bytes = sum(size for _, _, size in self._plan["slices"][index]["parts"])
                prepare = caches.preparer(interpreter, own_bytes)
                warm_up(interpreter.invoke, pace)
                samples = net_burst(interpreter.invoke, pace["size"], prepare, empty_call)
                del prepare
            facts = self._facts(interpreter, outputs, is_external) if is_first else {}
            report({"slice": index, "samples": samples, **facts})
            del interpreter

    def _facts(self, interpreter: Any, outputs: Tensors, is_external: Optional[bool]) -> Message:
        is_taken = is_delegated(interpreter)
        name = "external" if is_external else "xnnpack" if is_taken else "builtin"
        finals = [(outputs[i], self._expected.pop(i)) for i in outputs if i in self._expected]
        return {
            "ran_by": None if is_taken is None else name,
            "shapes": {tensor: array.shape for tensor, array in outputs.items()},
            "errors": self._errors(outputs),
            "is_finite": all(map(_is_finite, outputs.values())),
            "against_whole": [deviation(*pair) for pair in finals if _are_floats(*pair)],
        }

    def power(self, meter: Union[Meter, Counter], wanted: List[int], send: Send) -> None:
        send({"idle_w": meter.watts_during(lambda: time.sleep(meter.lag_s))})
        with _blamed_on("model"):
            send({"model_w": meter.watts_during(self._load(self._whole).invoke)})
        alive = self._first_tensors()
        for index, interpreter, _, _ in self._walk(range(len(self._plan["slices"])), alive, False):
            if index in wanted:
                send({"slice": index, "watts": meter.watts_during(interpreter.invoke)})
            del interpreter

    @contextmanager
    def _short_of_memory(self, inputs: List[Any]) -> Iterator[None]:
        """XNNPACK fails in the same words for a bad shape as for a failed allocation."""
        try:
            yield
        except RuntimeError as error:
            needed = self._plan["working_bytes"] + sum(array.nbytes for array in inputs)
            if "XNNP" in str(error) and not memory.can_take(needed):
                raise Fault("memory", "the model's activations do not fit") from error
            raise

    def _walk(
        self, indices: range, alive: Tensors, ask_external: bool
    ) -> Iterator[Tuple[int, Any, Tensors, Optional[bool]]]:
        """Each slice runs on what the slices before it produced, here, and left in `alive`."""
        for index in indices:
            piece = self._plan["slices"][index]
            memory.release()
            with _blamed_on("slice", index):
                model, inputs = self._model(piece), [alive[i] for i in piece["inputs"]]
                is_external = ask_external and self._runtime.is_external(model, inputs)
                interpreter = self._runtime.load(model, inputs)
                interpreter.invoke()
                outputs = dict(zip(piece["outputs"], outputs_of(interpreter)))
            alive.update(outputs)
            for tensor in piece["frees"]:
                del alive[tensor]
            del model, inputs
            yield index, interpreter, outputs, is_external
            del interpreter, outputs

    def _time_alone(self, piece: Message, pace: Message, size: int) -> List[float]:
        interpreter = self._load(piece)
        interpreter.invoke()
        warm_up(interpreter.invoke, pace)
        samples = burst(interpreter.invoke, size)
        del interpreter
        memory.release()
        return samples

    def _load(self, piece: Message) -> Any:
        memory.release()
        return self._runtime.load(self._model(piece), self._inputs(piece))

    def _model(self, piece: Message) -> Union[str, bytes]:
        """A slice's weights are not sent again: it is put together from parts of the files."""
        if piece["parts"] is None:
            return self._files["model"]
        content = io.BytesIO()
        for name, offset, size in piece["parts"]:
            with open(self._files[name], "rb") as file:
                file.seek(offset)
                for start in range(0, size, _CHUNK):
                    content.write(file.read(min(_CHUNK, size - start)))
        return content.getvalue()

    def _first_tensors(self) -> Tensors:
        return dict(zip(self._whole["inputs"], self._inputs(self._whole)))

    def _inputs(self, piece: Message) -> List[Any]:
        return [self._array(each) for each in piece["arrays"]]

    def _array(self, where: Message) -> Any:
        with open(self._files[where["file"]], "rb") as file:
            file.seek(where["offset"])
            data = file.read(where["size"])
        return np.frombuffer(data, where["dtype"]).reshape(where["shape"])

    def _errors(self, tensors: Tensors) -> Dict[int, Message]:
        errors = {}
        for tensor, array in tensors.items():
            reference = self._plan["references"].get(str(tensor))
            if reference:
                actual, expected = array.reshape(-1)[:: reference["stride"]], self._array(reference)
                errors[tensor] = deviation(actual, expected, reference["scale"], reference["zero"])
        return errors


def _is_finite(array: Any) -> bool:
    """Attention masks with minus infinity on purpose."""
    with np.errstate(invalid="ignore"):
        return bool(array.dtype.kind != "f" or not array.size or array.max() < np.inf)


def _are_floats(chained: Any, whole: Any) -> bool:
    return bool(whole.dtype.kind == "f" and chained.shape == whole.shape)


@contextmanager
def _blamed_on(kind: str, index: Optional[int] = None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        said = " ".join(str(error).split())
        if any(words in said.lower() for words in _NO_MEMORY):
            raise Fault("memory", said) from error
        raise Fault(kind, said, index) from error
