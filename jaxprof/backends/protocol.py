"""What a back end is given, and what it must do. docs/architecture.md says how to add one."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import urlencode

from jaxprof.errors import JaxprofError, RequestError
from jaxprof.options.declaring import Option
from jaxprof.options.groups import EdgeOptions, MeasuringOptions
from jaxprof.request import Request
from jaxprof.results.profile import Case
from jaxprof.results.sampling import Sampling
from jaxprof.results.timing import Timing
from jaxprof.sources.model_spec import ModelSpec, Variant
from jaxprof.sources.models_of_run import Models
from jaxprof.workers.places.local import HERE
from jaxprof.workers.protocol import Address
from jaxprof.workers.protocol import Progress as Progress

if TYPE_CHECKING:
    from jaxprof.backends.sustained import Interim


@dataclass(frozen=True)
class Accelerator:
    """The processor of a device that has several."""

    name: str
    dtype: str | None = None  # what it computes a float model in, if it has a choice

    @property
    def is_gpu(self) -> bool:
        return self.name == "gpu"

    @property
    def label(self) -> str:
        return f"{self.name} {self.dtype}" if self.dtype else self.name


@dataclass(frozen=True, kw_only=True)
class CaseSpec:
    """One case, before it runs. The fields that are not compared are the same in a whole run."""

    model: ModelSpec = field(compare=False)
    variant: Variant
    runtime: str  # its name in the registry
    device: str  # as --device takes it
    host: str | None = None  # if the device is on another machine
    on: Address = HERE  # where its back end runs
    threads: int | None = None
    quantize: str | None = None
    signature: str | None = None  # of a file
    data_parallel: int | None = None  # how many devices its batch is split over
    accelerator: Accelerator | None = None
    # The run's options, with those that this runtime does not heed at their defaults.
    measuring: MeasuringOptions = field(default_factory=MeasuringOptions, compare=False)
    edge: EdgeOptions = field(default_factory=EdgeOptions, compare=False)

    def _settings(self) -> dict[str, Any]:
        """What sets the case apart from the others of its device."""
        accelerator = self.accelerator
        settings = {
            "batch": self.variant.batch,
            "size": self.variant.size,
            "dtype": self.variant.dtype,
            "signature": self.signature,
            "quantize": self.quantize,
            "threads": self.threads,
            "data_parallel": self.data_parallel,
            "accelerator": accelerator.label if accelerator else None,
        }
        return {name: value for name, value in settings.items() if value}

    @property
    def key(self) -> str:
        """Identifies the case in its place. Saved runs are resumed by it, so it must not change."""
        settings = [*sorted(self._settings().items()), ("sweep", self.variant.arg_keys)]
        return urlencode([("device", self.device), *settings], doseq=True)

    @property
    def title(self) -> str:
        """Names the case in a message."""
        settings = (f"{name} {value}" for name, value in self._settings().items())
        return ", ".join(filter(None, [self.device, self.variant.swept, *settings]))

    @property
    def where(self) -> str:
        return self.device if self.on == HERE else f"{self.device} on {self.on.label}"


@dataclass(frozen=True)
class Axes:
    """What a runtime sweeps on one device, beside the model's batches, sizes and dtypes."""

    device: str
    host: str | None = None
    threads: Sequence[int | None] = (None,)
    quantizations: Sequence[str | None] = (None,)
    signatures: Sequence[str | None] = (None,)
    data_parallel: Sequence[int | None] = (None,)
    accelerators: Sequence[Accelerator | None] = (None,)
    dtypes: Sequence[str] | None = None  # those to cast the model to, if not the request's


@dataclass(frozen=True)
class Sharing:
    """How two processes can use one device, and take short turns on it."""

    variables: Mapping[str, str] = field(default_factory=dict)  # for both processes
    variables_of_second: Mapping[str, str] = field(default_factory=dict)
    # Whether loading and compiling use the device too, so that only one process may work at a time.
    loads_in_turn: bool = False


@dataclass(frozen=True)
class WholeModel:
    """A case's figures, without those of its layers."""

    timing: Timing
    memory_bytes: int | None


class CutShort(Exception):
    """A measurement ended early, and `case` has what it got."""

    def __init__(self, case: Case, reason: JaxprofError | KeyboardInterrupt) -> None:
        super().__init__(reason)
        self.case, self.reason = case, reason


class Backend(Protocol):
    """Measures cases, for the length of one run. Each host's are given in a thread of its own."""

    def connect(self, spec: CaseSpec) -> None:
        """Called once for each device, before any check. A failure costs only that device."""
        return

    def check(self, spec: CaseSpec, progress: Progress) -> CaseSpec:
        """Called for every case before any is measured. A failure ends the run.

        Returns the case as it will really run. Those that come out equal are measured once.
        """
        return spec

    def send_interim_to(self, listener: "Callable[[CaseSpec, Interim], None]") -> None:
        """Called in a worker, which may be lost. A back end that takes --on then sends its news."""
        return

    def measure(self, spec: CaseSpec, sampling: Sampling, progress: Progress) -> Case:
        """Raises OutOfMemory for a case that is too large, and CutShort to keep a part of one."""

    def measure_whole(self, spec: CaseSpec, is_enough: Callable[[Timing], bool]) -> WholeModel:
        """Times the whole model in bursts, until `is_enough`. Raises OutOfMemory."""
        case = self.measure(spec, spec.measuring.sampling, lambda *_: None)
        return WholeModel(case.whole_model, case.memory_bytes)

    def compiled_memory(self, spec: CaseSpec) -> int | None:
        """The bytes that a case needs on each device, or None if only running it shows that."""
        return None

    def unmeasured(self, spec: CaseSpec) -> Case:
        """All that is known of a case that ran out of memory."""

    def disconnect(self, spec: CaseSpec) -> None:
        """Frees a device, also from another thread, which ends what is being measured there."""
        return


class Runtime(Protocol):
    """What planning needs to know of a back end. It must not start a device, or import JAX."""

    def takes(self, device: str, model: ModelSpec) -> bool: ...

    def heeds(self, device: str) -> Set[str]:
        """The names of the options that have an effect on this device, beside those that always do.

        An option that nothing in a run heeds is refused.
        """

    def refusal(self, name: str, option: Option) -> RequestError | None:
        """For an option that nothing heeds, if one of this runtime's devices would."""

    def axes(self, request: Request, device: str) -> Axes:
        """Raises RequestError for values of the options that the device cannot take."""

    def sharing(self, spec: CaseSpec, scratch: Path) -> Sharing | None:
        """None if the device takes only one process. `scratch` lasts as long as the processes."""

    def start(self, plan: Sequence[CaseSpec], models: Models) -> AbstractContextManager[Backend]:
        """`plan` has the other runtimes' cases too."""
