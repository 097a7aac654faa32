"""Finds a TFLite runtime, and loads models into it."""

import importlib
import importlib.util
import inspect
import os
import sys
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional, Sequence, Union

from . import identity, sensors
from .wire import Fault, FaultKind, Message

if TYPE_CHECKING:
    from .litert import Compiled, LiteRt

_PACKAGES = ("ai_edge_litert", "tflite_runtime")


def installed() -> List[str]:
    return [name for name in (*_PACKAGES, "numpy") if importlib.util.find_spec(name)]


def installed_litert() -> Optional[str]:
    """The installed ai-edge-litert's version. It is not imported: a process can load only one."""
    found = importlib.util.find_spec(_PACKAGES[0])
    source = sensors.text(found.origin) if found and found.origin else None
    return sensors.first_match(r"^__version__ = .([\w.]+)", source)


class Loaded:
    """A model in an interpreter."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter
        self.invoke: Callable[[], None] = interpreter.invoke

    def outputs(self) -> List[Any]:
        details = self._interpreter.get_output_details()
        return [self._interpreter.get_tensor(each["index"]) for each in details]

    def views(self) -> List[Callable[[], Any]]:
        """For each numeric output and input, a function that gives its memory as an array."""
        import numpy as np  # NumPy may have come with the runtime.

        details = self._interpreter.get_output_details() + self._interpreter.get_input_details()
        numbers = [d for d in details if np.issubdtype(d["dtype"], np.number)]
        return [self._interpreter.tensor(each["index"]) for each in numbers]

    def ran_by(self) -> Optional[str]:
        """Which kernels run the model, if known. An external delegate looks just like XNNPACK."""
        try:
            kinds = [op["op_name"] for op in self._interpreter._get_ops_details()]
        except (AttributeError, ValueError):
            return None
        return "xnnpack" if "DELEGATE" in kinds else "builtin"


class Runtime:
    def __init__(self, package: str, folder: Optional[str]) -> None:
        if folder:
            sys.path.insert(0, folder)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Idle BLAS threads would spin beside the model.
        if identity.platform_facts()["machine"] == "aarch64":
            # NumPy 1.19.5 dies of an illegal instruction on a Jetson without this.
            os.environ.setdefault("OPENBLAS_CORETYPE", "ARMV8")
        try:
            numpy = importlib.import_module("numpy")
            self._module = importlib.import_module(f"{package}.interpreter")
        except Exception as error:  # A library built for another system fails in many ways.
            raise Fault(FaultKind.IMPORT, str(error).strip() or type(error).__name__) from error
        if package == "tflite_runtime" and not numpy.__version__.startswith("1."):
            raise Fault(FaultKind.IMPORT, f"it needs NumPy 1, and finds {numpy.__version__}")
        if "num_threads" not in inspect.signature(self._module.Interpreter).parameters:
            raise Fault(FaultKind.IMPORT, "it is too old to be given a number of threads")
        self._version = getattr(sys.modules[package], "__version__", "")
        self._folder = os.path.dirname(self._module.__file__ or "")
        self.name = f"{package.replace('_', '-')} {self._version}".strip()
        self._litert: Optional[LiteRt] = None
        self.threads = 1
        self._delegate: Optional[Message] = None

    def configure(self, threads: int, delegate: Optional[Message]) -> None:
        self.threads, self._delegate = threads, delegate
        self._load_delegates()

    def load(self, model: Union[str, bytes], inputs: Sequence[Any], **options: Any) -> Loaded:
        """Loads a model from its path or its bytes, and sets its inputs without running it."""
        options["model_path" if isinstance(model, str) else "model_content"] = model
        interpreter = self._module.Interpreter(
            num_threads=self.threads, experimental_delegates=self._load_delegates(), **options
        )
        details = interpreter.get_input_details()
        for detail, array in zip(details, inputs):
            if tuple(detail["shape"]) != array.shape:
                interpreter.resize_tensor_input(detail["index"], array.shape)
        interpreter.allocate_tensors()
        for detail, array in zip(details, inputs):
            interpreter.set_tensor(detail["index"], array)
        return Loaded(interpreter)

    def profiled(self, model: bytes, inputs: Sequence[Any]) -> "Compiled":
        from .litert import CPU, Compiled

        # Clustering would move ops across those that XNNPACK leaves, out of the file's order.
        own = "enable_profiling = true\ndisable_delegate_clustering = true\n"
        settings = {"runtime_options_string": own, **self.cpu_settings()}
        return Compiled(self.litert(), model, inputs, CPU, settings)

    def cpu_settings(self) -> Dict[str, str]:
        return {"xnnpack": f"num_threads = {self.threads}\n"}

    def litert(self, hardware: Optional[int] = None) -> "LiteRt":
        """LiteRT's C API. The first call decides which accelerators are loaded."""
        from .litert import CPU, LIBRARY, TESTED, LiteRt

        if self._delegate:
            raise Fault(
                FaultKind.PROFILER, "LiteRT's profiler cannot be given an external delegate"
            )
        if not os.path.exists(os.path.join(self._folder, LIBRARY)):
            raise Fault(FaultKind.PROFILER, f"{self.name} has no profiler on this system")
        if self._version not in TESTED:
            known = " and ".join(TESTED)
            raise Fault(
                FaultKind.PROFILER,
                f"jaxprof knows the profiler of {known}, not that of {self.name}",
            )
        self._litert = self._litert or LiteRt(self._folder, hardware or CPU)
        return self._litert

    def is_external(self, model: Union[str, bytes], inputs: Sequence[Any]) -> bool:
        """Whether the external delegate takes the model."""
        if not self._delegate:
            return False
        resolvers, options = getattr(self._module, "OpResolverType", None), {}
        if resolvers:  # A runtime without them is too old to have XNNPACK.
            options["experimental_op_resolver_type"] = resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        return self.load(model, inputs, **options).ran_by() == "xnnpack"

    def _load_delegates(self) -> Optional[List[Any]]:
        """Loads the external delegate anew, since a delegate keeps the graph that it was given."""
        if not self._delegate:
            return None
        path = os.path.expanduser(self._delegate["path"])
        try:
            return [self._module.load_delegate(path, self._delegate["options"])]
        except (OSError, ValueError, AttributeError, RuntimeError) as error:
            raise Fault(FaultKind.DELEGATE, " ".join(str(error).split())) from error
