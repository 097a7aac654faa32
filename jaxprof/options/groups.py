"""The options of the commands that take a model. docs/architecture.md says how to add one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from jaxprof.errors import RequestError
from jaxprof.options import values
from jaxprof.options.declaring import Option
from jaxprof.results.sampling import Sampling, Schedule
from jaxprof.sources import notation

_DEFAULT_DURATION_S = 60.0


@dataclass(frozen=True)
class ModelOptions:
    """How the model is built and called. An empty axis leaves that setting to the model."""

    PANEL: ClassVar[str] = "Model"

    # In Python, inputs are the positional arguments, so this has no keyword there.
    input_texts: Sequence[str] = Option(
        flag="--input",
        metavar="SHAPE",
        help="1x224x224x3, 1x128:int32 or FILE.npy. One for each positional input.",
        typed_as=list[str],
        parse=values.texts,
        saved_as=None,
        is_always_heeded=True,
    ).default(())
    batch: Sequence[int] = Option(
        flag="--batch",
        metavar="N",
        help="Resize axis 0 of the inputs. A list is a sweep: 1,2,4,...,64.",
        parse=values.axis(notation.parse_batch),
        is_axis=True,
        saved_as=None,
        is_always_heeded=True,
    ).default(())
    size: Sequence[notation.Size] = Option(
        flag="--size",
        metavar="N|HxW",
        help="Resize an image or a sequence. Takes a list.",
        parse=values.sizes,
        is_axis=True,
        saved_as=None,
        is_always_heeded=True,
    ).default(())
    dtype: Sequence[str] = Option(
        flag="--dtype",
        metavar="DTYPE",
        help="Cast weights and inputs: bfloat16. Takes a list.",
        parse=values.axis(partial(notation.parse_dtype, allowed=notation.FLOAT_DTYPES)),
        is_axis=True,
        saved_as=None,
        is_always_heeded=True,
    ).default(())
    weights: Any = Option(
        flag="--weights",
        metavar="PATH",
        help="An Orbax checkpoint, or a .msgpack, .safetensors or .npz file.",
        saved_as=None,
        is_always_heeded=True,
    ).default(None)
    args: Mapping[str, Any] = Option(
        flag="--arg",
        metavar="K=V",
        help="An argument for the constructor or factory.",
        typed_as=list[str],
        from_command_line=partial(notation.parse_settings, flag="--arg"),
        parse=dict,
        is_always_heeded=True,
    ).default({})
    sweep: Mapping[str, Sequence[Any]] = Option(
        flag="--sweep",
        metavar="K=V,V",
        help="Values for an argument of the constructor or factory: width=16,32,64.",
        typed_as=list[str],
        from_command_line=values.sweep_pairs,
        parse=values.swept_values,
        saved_as=None,
        is_always_heeded=True,
    ).default({})
    call_args: Mapping[str, Any] = Option(
        flag="--call-arg",
        metavar="K=V",
        help="An argument for the call: train=False.",
        typed_as=list[str],
        from_command_line=partial(notation.parse_settings, flag="--call-arg"),
        parse=dict,
        is_always_heeded=True,
    ).default({})
    method: str | None = Option(
        flag="--method",
        metavar="NAME",
        help="Call this method, or signature, and not __call__.",
        is_always_heeded=True,
    ).default(None)
    backward: bool = Option(
        flag="--backward",
        help="Add each layer's backward pass, as in training.",
        typed_as=bool,
        parse=bool,
        is_always_heeded=True,
    ).default(False)
    cpu_devices: int | None = Option(
        flag="--cpu-devices",
        metavar="N",
        help="Give JAX N CPU devices, to try a sharded model without a cluster.",
        typed_as=int,
        parse=values.at_least(1, "--cpu-devices"),
        may_change_on_resume=True,
        is_always_heeded=True,
    ).default(None)

    def __post_init__(self) -> None:
        if name := next((name for name in self.sweep if name in self.args), None):
            raise RequestError(
                f"{name} is given to both --arg and --sweep.",
                f"Drop --arg {name}, and list all of its values in --sweep.",
            )


@dataclass(frozen=True)
class MeasuringOptions:
    """On which devices to measure, and how thoroughly."""

    PANEL: ClassVar[str] = "Measuring"

    device: Sequence[str] = Option(
        flag="--device",
        metavar="DEVICE",
        help="auto (the default), cpu, gpu, gpu:N, tpu, tflite, ssh://host or "
        "ssh://user@host:port. Repeat it to get a column for each device.",
        typed_as=list[str],
        parse=values.devices,
        is_axis=True,
        saved_as=None,
        is_always_heeded=True,
    ).default(("auto",))
    data_parallel: Sequence[int] = Option(
        flag="--data-parallel",
        metavar="N",
        help="Split an unsharded model's batch over N devices. A list is a sweep: 1,2,4.",
        parse=values.axis(partial(notation.parse_count, "--data-parallel")),
        is_axis=True,
        saved_as=None,
    ).default(())
    runs: int | None = Option(
        flag="--runs",
        metavar="N",
        help="How many samples to take of each layer. By default, until the medians are steady or "
        "time is up.",
        typed_as=int,
        parse=values.at_least(1, "--runs"),
        is_always_heeded=True,
    ).default(None)
    warmup: int | None = Option(
        flag="--warmup",
        metavar="N",
        help="Untimed calls before each burst of samples.",
        typed_as=int,
        parse=values.at_least(0, "--warmup"),
        is_always_heeded=True,
    ).default(None)
    repeat: int = Option(
        flag="--repeat",
        metavar="N",
        help="Measure in N fresh processes, which gives `compare` firmer verdicts.",
        typed_as=int,
        parse=values.processes,
        is_always_heeded=True,
    ).default(1)
    threads: Sequence[int] = Option(
        flag="--threads",
        metavar="N",
        help="How many CPU threads to use. By default, XLA takes every core and TFLite one. Takes "
        "a list.",
        parse=values.axis(partial(notation.parse_count, "--threads")),
        is_axis=True,
        saved_as=None,
    ).default(())
    energy: bool = Option(
        flag="--energy",
        help="Measure power with NVML or RAPL, which takes up to half a minute.",
        typed_as=bool,
        parse=bool,
        saved_as=None,
        may_change_on_resume=True,
        is_always_heeded=True,
    ).default(False)
    power: float | None = Option(
        flag="--power",
        metavar="WATTS",
        help="Assume this power draw instead of reading a sensor.",
        typed_as=float,
        parse=values.watts,
        saved_as=None,
        may_change_on_resume=True,
        is_always_heeded=True,
    ).default(None)
    alone: bool = Option(
        flag="--no-alone",
        help="Do not time each layer by itself.",
        typed_as=bool,
        parse=bool,
        is_always_heeded=True,
    ).default(True)
    in_model: bool = Option(
        flag="--no-in-model",
        help="Do not trace the layers inside the compiled model.",
        typed_as=bool,
        parse=bool,
        is_always_heeded=True,
    ).default(True)
    rate: float | None = Option(
        flag="--rate",
        metavar="N",
        help="After the table, call the whole model N times a second, and count missed deadlines.",
        parse=values.rate,
    ).default(None)
    duration: float | None = Option(
        flag="--duration",
        metavar="TIME",
        help="How long that sustained run lasts, as in 10m; 1m by default. Without --rate, calls "
        "run back to back.",
        parse=values.duration,
    ).default(None)

    def __post_init__(self) -> None:
        if self.repeat > 1:
            self.refuse_sustained_run("--repeat", "For more calls, raise --duration.")
        if not (self.alone or self.in_model):
            raise RequestError(
                "--no-alone and --no-in-model leave no layer's time to measure.",
                "Pass at most one of them. `jaxprof summary` lists the layers without timing.",
            )

    def refuse_sustained_run(self, other: str, fix: str) -> None:
        if self.schedule:
            flag = "--rate" if self.rate else "--duration"
            raise RequestError(f"A sustained run ({flag}) cannot be combined with {other}.", fix)

    @property
    def schedule(self) -> Schedule | None:
        """The sustained run, if one is asked for."""
        if self.rate is None and self.duration is None:
            return None
        return Schedule(self.rate, self.duration or _DEFAULT_DURATION_S)

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            runs=self.runs,
            warmup=self.warmup,
            alone=self.alone,
            in_model=self.in_model,
            energy=self.energy,
            assumed_watts=self.power,
        )


@dataclass(frozen=True)
class EdgeOptions:
    """How a model is converted for TFLite, and how a board is reached."""

    PANEL: ClassVar[str] = "TFLite and boards"

    accelerator: Sequence[str] = Option(
        flag="--accelerator",
        metavar="NAME",
        help="cpu (the default) or gpu. cpu,gpu measures both.",
        parse=values.axis(notation.parse_accelerator),
        is_axis=True,
        saved_as=",".join,
    ).default(())
    quantize: Sequence[str | None] = Option(
        flag="--quantize",
        metavar="TYPE",
        help="fp16, dynamic, int8, int4 or none.",
        parse=values.axis(notation.parse_quantization),
        is_axis=True,
        saved_as=lambda modes: ",".join(mode or "none" for mode in modes),
    ).default(())
    keep_float: Sequence[str] = Option(
        flag="--keep-float",
        metavar="PATTERN",
        help="Do not quantise these: a layer, a module, or a pattern such as 'block*/conv1'.",
        typed_as=list[str],
        parse=values.texts,
        saved_as=", ".join,
    ).default(())
    rules: Sequence[str] = Option(
        flag="--rule",
        metavar="RULE",
        help="Apply one of tune's rules before converting: one_hot_gather, or phases:LAYER.",
        typed_as=list[str],
        parse=values.texts,
        saved_as=", ".join,
    ).default(())
    keep_int16: Sequence[str] = Option(
        flag="--keep-int16",
        metavar="PATTERN",
        help="In an int8 model, give these layers 16-bit activations.",
        typed_as=list[str],
        parse=values.texts,
        saved_as=", ".join,
    ).default(())
    ranges: str | None = Option(
        flag="--ranges",
        metavar="METHOD",
        help="How int8's ranges are found: min-max (the default), percentile or least-error.",
        parse=notation.parse_ranges,
    ).default(None)
    # These two hold arrays, mappings of arrays, and the paths of files and folders.
    calibration: Sequence[Any] = Option(
        flag="--calibration",
        metavar="PATH",
        help="Real examples for int8, as --data takes them. By default, a sample of --data.",
        typed_as=list[str],
        parse=values.several,
        saved_as=values.file_names,
    ).default(())
    data: Sequence[Any] = Option(
        flag="--data",
        metavar="PATH",
        help="Examples to evaluate the model on: a folder of pictures, a .npz file, or a .npy "
        "file for each input.",
        typed_as=list[str],
        parse=values.several,
        saved_as=values.file_names,
    ).default(())
    preprocess: Any = Option(
        flag="--preprocess",
        metavar="FILE.py:NAME",
        help="A function from a PIL image to one example, for the pictures of --data and "
        "--calibration.",
        parse=values.function_or_name,
        saved_as=values.function_name,
    ).default(None)
    delegate: str | None = Option(
        flag="--delegate",
        metavar="PATH",
        help="The path of an external delegate's library on the device.",
        parse=os.fspath,
    ).default(None)
    delegate_args: Mapping[str, str] = Option(
        flag="--delegate-arg",
        metavar="K=V",
        help="An option for the delegate.",
        typed_as=list[str],
        from_command_line=partial(notation.parse_pairs, flag="--delegate-arg"),
        parse=values.text_values,
    ).default({})
    ssh_config: str | None = Option(
        flag="--ssh-config",
        metavar="FILE",
        help="An SSH config file to use instead of ~/.ssh/config.",
        parse=os.fspath,
        may_change_on_resume=True,
    ).default(None)
    board_python: str | None = Option(
        flag="--board-python",
        metavar="PATH",
        help="The board's Python; python3 by default.",
        may_change_on_resume=True,
    ).default(None)


@dataclass(frozen=True)
class RemoteOptions:
    """Where XLA's cases run, if not on this machine."""

    PANEL: ClassVar[str] = "Servers and clusters"

    on: Sequence[str] = Option(
        flag="--on",
        metavar="PLACE",
        help="Measure with XLA on ssh://host, slurm or slurm:PARTITION. Repeat it to get a column "
        "for each machine; local is this machine.",
        typed_as=list[str],
        parse=values.texts,
        is_axis=True,
        saved_as=", ".join,
        may_change_on_resume=True,
    ).default(())
    remote_python: Sequence[str] = Option(
        flag="--remote-python",
        metavar="PATH",
        help="The Python on that host that has JAX. For several hosts, repeat it as HOST=PATH.",
        typed_as=list[str],
        parse=values.texts,
        saved_as=None,
        may_change_on_resume=True,
    ).default(())
    send: Sequence[str] = Option(
        flag="--send",
        metavar="PATH",
        help="An extra file or folder that the model needs on the host. With host:PATH, nothing "
        "is sent, and the model does without it.",
        typed_as=list[str],
        parse=values.texts,
        saved_as=None,
        may_change_on_resume=True,
    ).default(())
    sbatch: Mapping[str, str] = Option(
        flag="--sbatch",
        metavar="K=V",
        help="An sbatch option for each job: time=30, mem=32G.",
        typed_as=list[str],
        from_command_line=values.sbatch_pairs,
        parse=values.sbatch_values,
        may_change_on_resume=True,
    ).default({})

    def python_on(self, host: str) -> str | None:
        """The path that was given as HOST=PATH for this host, or else the one without a host."""
        for text in self.remote_python:
            name, _, path = text.partition("=")
            if name == host and path:
                return path
        return next((text for text in self.remote_python if "=" not in text), None)


GROUPS = (ModelOptions, MeasuringOptions, EdgeOptions, RemoteOptions)
