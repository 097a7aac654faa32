"""What to profile, as typed values. The command line and Python share `parse_request`."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from jaxprof.analysis.energy import check_watts
from jaxprof.errors import RequestError
from jaxprof.results.sampling import Sampling
from jaxprof.sources import notation
from jaxprof.sources.model_spec import ModelSpec

LOCAL, SLURM = "local", "slurm"
_MOST_PROCESSES = 100

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class EdgeOptions:
    """Those of TFLite and boards that are the same for every case."""

    calibration_data: Sequence[Any] = ()  # for each input, an array or a .npy file
    delegate: str | None = None  # a path on the device
    delegate_args: Mapping[str, str] = field(default_factory=dict)
    ssh_config: str | None = None
    board_python: str | None = None
    keep_float: Sequence[str] = field(default_factory=list)  # patterns of layers' names


@dataclass(frozen=True)
class RemoteOptions:
    """Where XLA's cases run, if not here."""

    places: Sequence[str] = ()  # as --on takes them
    pythons: Sequence[str] = ()  # each a path, or HOST=PATH
    extra_files: Sequence[str] = ()
    sbatch: Mapping[str, str] = field(default_factory=dict)

    def python_on(self, host: str) -> str | None:
        pairs = [text.partition("=") for text in self.pythons]
        own = [path for name, _, path in pairs if name == host and path]
        return next(iter([*own, *(name for name, equals, _ in pairs if not equals)]), None)


@dataclass(frozen=True)
class Submission:
    """The digests of a model's files, by their paths, when a cluster's job was submitted."""

    required: Mapping[str, str]  # its source, inputs and weights
    named: Mapping[str, str]  # other files that its source or its arguments name
    time: float


@dataclass(frozen=True)
class Request:
    model: ModelSpec
    # The axes of a sweep. An empty one leaves that setting to the model or the runtime.
    devices: Sequence[Any]
    batches: Sequence[int]
    sizes: Sequence[notation.Size]
    dtypes: Sequence[str]
    threads: Sequence[int]
    quantizations: Sequence[str | None]
    sampling: Sampling
    repeat: int  # processes
    edge: EdgeOptions
    command: list[str] | None
    data_parallel: Sequence[int] = ()  # an axis too: how many devices the batch is split over
    accelerators: Sequence[str] = ()  # likewise
    remote: RemoteOptions = field(default_factory=RemoteOptions)
    submission: Submission | None = None  # only inside a cluster's job

    def edge_flags(self) -> dict[str, Any]:
        """The options for TFLite and boards that were given, by their names on the command line."""
        edge = self.edge
        files = [x if isinstance(x, (str, os.PathLike)) else "array" for x in edge.calibration_data]
        values = {
            "quantize": ",".join(mode or "none" for mode in self.quantizations),
            "accelerator": ",".join(self.accelerators),
            "keep-float": ", ".join(edge.keep_float),
            "calibration": ", ".join(map(str, files)),
            "delegate": edge.delegate,
            "delegate-args": edge.delegate_args,
            "ssh-config": edge.ssh_config,
            "board-python": edge.board_python,
        }
        return {name: value for name, value in values.items() if value}

    def settings(self) -> dict[str, str]:
        """The options as a run saves them, for whoever repeats it."""
        return {name: f"{value!s:.500}" for name, value in self.options().items()}

    def options(self) -> dict[str, Any]:
        """The options that were given, and that are not in each case's own fields."""
        model, sampling = self.model, self.sampling
        given = {
            "args": dict(model.args),
            "call_args": dict(model.call_args),
            "method": model.method,
            "backward": model.backward or None,
            "cpu_devices": model.cpu_devices,
            "runs": sampling.runs,
            "warmup": sampling.warmup,
            "repeat": self.repeat if self.repeat > 1 else None,
            "on": ", ".join(self.remote.places) or None,
            "sbatch": dict(self.remote.sbatch),
            **{name: False for name in ("alone", "in_model") if not getattr(sampling, name)},
            **{name.replace("-", "_"): value for name, value in self.edge_flags().items()},
        }
        return {name: value for name, value in given.items() if value not in (None, {})}


def parse_request(
    model: ModelSpec,
    *,
    devices: Sequence[Any] = ("auto",),
    batch: Any = None,
    size: Any = None,
    dtype: Any = None,
    threads: Any = None,
    quantize: Any = None,
    data_parallel: Any = None,
    accelerator: Any = None,
    sampling: Sampling | None = None,
    repeat: int = 1,
    edge: EdgeOptions | None = None,
    command: list[str] | None = None,
    remote: RemoteOptions | None = None,
) -> Request:
    """Each axis is a value or a list of them, and a text may hold several with commas."""
    request = Request(
        model,
        devices,
        _axis(batch, notation.parse_batch),
        # A tuple is a height and a width, as everywhere else in Python.
        _axis([size] if isinstance(size, tuple) else size, notation.parse_size),
        _axis(dtype, lambda text: notation.parse_dtype(text, notation.FLOAT_DTYPES)),
        _axis(threads, partial(notation.parse_count, "--threads")),
        _axis(quantize, notation.parse_quantization),
        sampling or Sampling(),
        repeat,
        edge or EdgeOptions(),
        command,
        _axis(data_parallel, partial(notation.parse_count, "--data-parallel")),
        _axis(accelerator, notation.parse_accelerator),
        _with_places(remote or RemoteOptions()),
    )
    if model.cpu_devices is not None:
        notation.parse_count("--cpu-devices", str(model.cpu_devices))
    _check_sampling(request.sampling)
    _check_repeat(request)
    _check_remote(request)
    _check_size(request)
    return request


def _axis(given: Any, parse: Callable[[str], _Value]) -> list[_Value]:
    return list(dict.fromkeys(map(parse, notation.parse_list(given))))


def _check_sampling(sampling: Sampling) -> None:
    for name, value, least in (("runs", sampling.runs, 1), ("warmup", sampling.warmup, 0)):
        if value is not None and (not isinstance(value, int) or value < least):
            raise RequestError(f"--{name} cannot be {value!r}.", f"Give {least} or more.")
    if not (sampling.alone or sampling.in_model):
        raise RequestError(
            "--no-alone and --no-in-model leave no layer's time to measure.",
            "Pass at most one of them. `jaxprof summary` lists the layers without timing.",
        )
    check_watts(sampling.assumed_watts)


def _check_repeat(request: Request) -> None:
    if not isinstance(request.repeat, int) or not 1 <= request.repeat <= _MOST_PROCESSES:
        fix = f"Give a number from 1 to {_MOST_PROCESSES}."
        raise RequestError(f"--repeat cannot be {request.repeat!r}.", fix)
    if request.repeat > 1 and not request.model.is_named:
        raise RequestError(
            "repeat builds the model anew in each process, so it needs the model's name.",
            'Give "file.py:name" or "package.module:name".',
        )


def _with_places(remote: RemoteOptions) -> RemoteOptions:
    def place(text: str) -> str:
        text = text.strip()
        if found := re.fullmatch(r"(?i:slurm)(:[\w.,+-]+)?", text):
            return SLURM + (found[1] or "")
        if text.lower() == LOCAL or text.lower().startswith("ssh:"):
            return LOCAL if text.lower() == LOCAL else f"ssh:{text[4:].rstrip('/')}"
        fix = f"Give ssh://host, {SLURM}, {SLURM}:PARTITION or {LOCAL}."
        raise RequestError(f"--on cannot be '{text}'.", fix)

    return replace(remote, places=list(dict.fromkeys(map(place, remote.places))))


def _check_remote(request: Request) -> None:
    remote = request.remote
    elsewhere = [place for place in remote.places if place != LOCAL]
    clusters = [place for place in elsewhere if place.startswith(SLURM)]
    for flag, is_needless, wanted in (
        ("remote-python", remote.pythons and not elsewhere, "ssh://host"),
        ("send", remote.extra_files and clusters == elsewhere, "ssh://host"),
        ("sbatch", remote.sbatch and not clusters, SLURM),
    ):
        if is_needless:
            raise RequestError(f"--{flag} is for --on {wanted}.", f"Add that, or drop --{flag}.")
    if clusters[1:]:
        raise RequestError("--on names Slurm twice.", "Give one, as in --on slurm:gpu,debug.")
    if elsewhere and not request.model.is_named:
        raise RequestError(
            f"A live Python object cannot be sent to {elsewhere[0]}, which builds its own model.",
            'Put it in a file, and give its name: "net.py:Net", or "net.py:make" for a function '
            "that returns (model, *inputs).",
        )


def _check_size(request: Request) -> None:
    if not request.devices:
        raise RequestError("No device was given.", f"Choose {notation.DEVICES}.")
    axes = [request.batches, request.sizes, request.dtypes, request.threads, request.quantizations]
    axes += [request.data_parallel, request.accelerators]
    count = (
        len(request.devices)
        * (len(request.remote.places) or 1)
        * math.prod(len(each) or 1 for each in axes)
    )
    if count > notation.MOST_CASES:
        raise RequestError(
            f"This sweep has at least {count:,} cases, and the limit is {notation.MOST_CASES}.",
            "Each combination of the lists is a case. Shorten one, or make several runs.",
        )
