"""LiteRT's C API, which has the profiler and the GPU that its Python classes lack."""

import ctypes
import os
import re
import tempfile
from contextlib import contextmanager
from ctypes import byref, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import IO, Any, Dict, Iterator, List, NamedTuple, Sequence

import numpy as np

# The API has no version, and has changed. The declarations here fit these releases, and
# pyproject.toml allows no others.
TESTED = ("2.3.0", "2.4.1")
LIBRARY = "libLiteRt.so"
CPU, GPU = 1, 2

_LIBRARY_FOLDER, _ACCELERATORS_TO_LOAD, _TEXT, _INTEGER = 22, 24, 8, 2
_NODE, _INSIDE_A_DELEGATE = 2, 8  # kinds of event
_READ, _WRITE = 0, 1
_LAYOUT_WORDS, _RANK_BITS = 17, 0x7F  # A layout is a rank, eight lengths and eight strides.
_DTYPES = {1: "f4", 2: "i4", 3: "u1", 4: "i8", 6: "?", 7: "i2", 8: "c8", 9: "i1", 10: "f2"}
_DTYPES.update({11: "f8", 12: "c16", 13: "u8", 16: "u4", 17: "u2"})
_NO_DESTRUCTOR = ctypes.CFUNCTYPE(None, c_void_p)(lambda payload: None)  # Python frees the options.


class _Option(ctypes.Structure):
    _fields_ = (("tag", c_int64), ("type", c_int64), ("value", c_void_p))


class _RawEvent(ctypes.Structure):
    _fields_ = (
        *(("tag", c_char_p), ("type", c_int), ("start_us", c_uint64), ("us", c_uint64)),
        *(("memory", c_size_t * 6), ("index", c_uint64), ("subgraph", c_uint64), ("source", c_int)),
    )


class ProfilerEvent(NamedTuple):
    name: str
    node: int  # the op's position in the file, or -1 inside a delegate
    microseconds: int


class LiteRt:
    def __init__(self, folder: str, hardware: int) -> None:
        """Loads no other accelerator: merely loading the GPU's kills an ARMv8.0 process."""
        self.library = ctypes.CDLL(os.path.join(folder, LIBRARY))
        self._folder = c_char_p(os.fsencode(folder))
        options = (_Option * 2)(
            _Option(_LIBRARY_FOLDER, _TEXT, ctypes.cast(self._folder, c_void_p)),
            _Option(_ACCELERATORS_TO_LOAD, _INTEGER, hardware),
        )
        with _capture_log([]):
            self.environment = self.get("CreateEnvironment", 2, options)

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self.library, "LiteRt" + name)(*arguments)
        if status:
            raise RuntimeError(f"LiteRt{name} failed with status {status}")

    def get(self, name: str, *arguments: Any, kind: Any = c_void_p) -> Any:
        """Calls a function whose last argument is its result."""
        result = kind()
        self.call(name, *arguments, byref(result))
        return result


class Compiled:
    """A model with no signature, which holds its inputs. `settings` are TOML texts, by reader."""

    def __init__(
        self,
        litert: LiteRt,
        content: bytes,
        inputs: Sequence[Any],
        hardware: int,
        settings: Dict[str, str],
    ) -> None:
        self._litert, self._held = litert, [content]
        self._handles: List[Any] = []  # each handle, with the name of its type
        self._output_types: List[Any] = []
        self.log: List[str] = []
        with _capture_log(self.log):
            self._compile(content, hardware, settings)
            self._inputs, self._outputs = self._buffers("Input"), self._buffers("Output")
            for buffer, array in zip(self._inputs, inputs):
                with self._locked(buffer, _WRITE) as memory:
                    if len(memory) != array.nbytes:
                        raise RuntimeError("it takes an input in another shape or type")
                    memory.raw = array.tobytes()
        counts = c_size_t(len(self._inputs)), c_size_t(len(self._outputs))
        self._run = self._handle, c_size_t(0), counts[0], self._inputs, counts[1], self._outputs

    def __del__(self) -> None:
        for kind, handle in reversed(self._handles):
            getattr(self._litert.library, "LiteRtDestroy" + kind)(handle)

    def invoke(self) -> None:
        self._litert.call("RunCompiledModel", *self._run)

    def outputs(self) -> List[Any]:
        arrays = []
        for buffer, (dtype, rank, *lengths) in zip(self._outputs, self._output_types):
            if dtype not in _DTYPES:
                raise RuntimeError("it gives an output that is not numbers")
            with self._locked(buffer, _READ) as memory:
                values = np.frombuffer(memory.raw, _DTYPES[dtype])
            arrays.append(values.reshape(lengths[: rank & _RANK_BITS]))
        return arrays

    def is_all_on_gpu(self) -> bool:
        name = "CompiledModelIsNonCpuFullyAccelerated"
        return bool(self._litert.get(name, self._handle, kind=c_bool).value)

    @contextmanager
    def profiling(self, events: List[ProfilerEvent]) -> Iterator[None]:
        """Appends the main graph's events, in order. A loop's own event includes its body's."""
        litert = self._litert
        profiler = litert.get("CompiledModelGetProfiler", self._handle)
        litert.call("StartProfiler", profiler)  # This drops the earlier events.
        yield
        litert.call("StopProfiler", profiler)
        count = litert.get("GetNumProfilerEvents", profiler, kind=c_int).value
        found = litert.get("GetProfilerEvents", profiler, count, kind=_RawEvent * (2 * count))
        for each in found[:count]:
            if each.type in (_NODE, _INSIDE_A_DELEGATE) and not each.subgraph:
                node = each.index if each.type == _NODE else -1
                events.append(ProfilerEvent(each.tag.decode(errors="replace"), node, each.us))

    def _create(self, kind: str, function: str, *arguments: Any) -> Any:
        """Makes a handle of the type `kind`, which is destroyed with this model."""
        self._handles.append((kind, self._litert.get(function, *arguments)))
        return self._handles[-1][1]

    def _compile(self, content: bytes, hardware: int, settings: Dict[str, str]) -> None:
        litert, size = self._litert, c_size_t(len(content))
        self._model = self._create(
            "Model", "CreateModelFromBuffer", litert.environment, content, size
        )
        options = self._create("Options", "CreateOptions")
        litert.call("SetOptionsHardwareAccelerators", options, hardware)
        for reader, text in settings.items():
            self._held.append(text.encode())
            opaque = litert.get(
                "CreateOpaqueOptions", reader.encode(), self._held[-1], _NO_DESTRUCTOR
            )
            litert.call("AddOpaqueOptions", options, opaque)
        arguments = litert.environment, self._model, options
        self._handle = self._create("CompiledModel", "CreateCompiledModel", *arguments)

    def _buffers(self, side: str) -> Any:
        litert, first, buffers = self._litert, c_size_t(0), []
        signature = litert.get("GetModelSignature", self._model, first)
        count = litert.get(f"GetNumSignature{side}s", signature, kind=c_size_t)
        layouts = (c_int32 * _LAYOUT_WORDS * count.value)()
        if side == "Output":  # The file's shapes may be too small, and the buffer would be overrun.
            litert.call(
                "GetCompiledModelOutputTensorLayouts", self._handle, first, count, layouts, 1
            )
        for position in map(c_size_t, range(count.value)):
            tensor = litert.get(f"GetSignature{side}TensorByIndex", signature, position)
            typed = litert.get("GetRankedTensorType", tensor, kind=c_int32 * (1 + _LAYOUT_WORDS))
            if side == "Output":
                typed[1:] = layouts[position.value][:]
                self._output_types.append(typed[:])
            needs = litert.get(
                f"GetCompiledModel{side}BufferRequirements", self._handle, first, position
            )
            maker = "CreateManagedTensorBufferFromRequirements"
            buffers.append(self._create("TensorBuffer", maker, litert.environment, typed, needs))
        return (c_void_p * len(buffers))(*buffers)

    @contextmanager
    def _locked(self, buffer: int, mode: int) -> Iterator[Any]:
        handle, address = c_void_p(buffer), c_void_p()
        size = self._litert.get("GetTensorBufferPackedSize", handle, kind=c_size_t).value
        self._litert.call("LockTensorBuffer", handle, byref(address), mode)
        try:
            yield (ctypes.c_char * size).from_address(address.value or 0)
        finally:
            self._litert.call("UnlockTensorBuffer", handle)


@contextmanager
def _capture_log(lines: List[str]) -> Iterator[None]:
    """Captures standard error, where alone LiteRT names its adapter, refusals and failures."""
    with tempfile.TemporaryFile() as file:
        usual = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            causes = re.findall(r"^ERROR: (?:\[\S+\] ?)?(.+)", _text_of(file), re.MULTILINE)
            raise RuntimeError(" ".join(causes[:2]) or str(error)) from error
        finally:
            os.dup2(usual, 2)
            os.close(usual)
        lines += _text_of(file).splitlines()


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
