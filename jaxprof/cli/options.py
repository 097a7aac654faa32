"""The arguments that commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxprof.results.store import DEFAULT_LOGDIR

LOGDIR = Path(DEFAULT_LOGDIR)
RUN = "A run's ID or the start of it, latest, previous, published:NAME, a folder or a JSON file."


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    md = "md"


class RunFormat(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    md = "md"
    chrome = "chrome"
    deeppool = "deeppool"


class SortKey(StrEnum):
    order = "order"
    time = "time"
    flops = "flops"
    params = "params"
    comm = "comm"


def _option(panel: str, *names: str, metavar: str = "", help: str) -> object:
    """Typer drops [words in brackets] from `help`, and shows a type if `metavar` is None."""
    return Option(*names, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


_MODEL = "A built-in network, file.py:name, package.module:name or file.tflite."
Model = Annotated[str, Argument(metavar="MODEL", help=_MODEL, show_default=False)]
ModelUnlessResumed = Annotated[
    str | None, Argument(metavar="MODEL", help=_MODEL, show_default=False)
]
Inputs = Annotated[
    list[str] | None,
    _option(
        "Model",
        "--input",
        metavar="SHAPE",
        help="1x224x224x3, 1x128:int32 or FILE.npy. One for each positional input.",
    ),
]
Batch = Annotated[
    str | None,
    _option(
        "Model",
        "--batch",
        metavar="N",
        help="Resize axis 0 of the inputs. A list is a sweep: 1,2,4,...,64.",
    ),
]
Size = Annotated[
    str | None,
    _option(
        "Model", "--size", metavar="N|HxW", help="Resize an image or a sequence. Takes a list."
    ),
]
Dtype = Annotated[
    str | None,
    _option(
        "Model", "--dtype", metavar="DTYPE", help="Cast weights and inputs: bfloat16. Takes a list."
    ),
]
Weights = Annotated[
    str | None,
    _option(
        "Model",
        "--weights",
        metavar="PATH",
        help="An Orbax checkpoint, or a .msgpack, .safetensors or .npz file.",
    ),
]
Args = Annotated[
    list[str] | None,
    _option("Model", "--arg", metavar="K=V", help="An argument for the constructor or factory."),
]
CallArgs = Annotated[
    list[str] | None,
    _option("Model", "--call-arg", metavar="K=V", help="An argument for the call: train=False."),
]
Method = Annotated[
    str | None,
    _option(
        "Model",
        "--method",
        metavar="NAME",
        help="Call this method, or signature, and not __call__.",
    ),
]
Backward = Annotated[
    bool, _option("Model", "--backward", help="Add each layer's backward pass, as in training.")
]

Devices = Annotated[
    list[str] | None,
    _option(
        "Measuring",
        "--device",
        metavar="DEVICE",
        help="auto (the default), cpu, gpu, gpu:N, tpu, tflite, ssh://host or "
        "ssh://user@host:port. Repeat it to get a column for each device.",
    ),
]
CpuDevices = Annotated[
    int | None,
    _option(
        "Model",
        "--cpu-devices",
        metavar="N",
        help="Give JAX N CPU devices, to try a sharded model without a cluster.",
    ),
]
DataParallel = Annotated[
    str | None,
    _option(
        "Measuring",
        "--data-parallel",
        metavar="N",
        help="Split an unsharded model's batch over N devices. A list is a sweep: 1,2,4.",
    ),
]
Runs = Annotated[
    int | None,
    _option(
        "Measuring",
        "--runs",
        metavar="N",
        help="How many samples to take of each layer. By default, until the medians are steady or "
        "time is up.",
    ),
]
Warmup = Annotated[
    int | None,
    _option(
        "Measuring", "--warmup", metavar="N", help="Untimed calls before each burst of samples."
    ),
]
Repeat = Annotated[
    int,
    _option(
        "Measuring",
        "--repeat",
        metavar="N",
        help="Measure in N fresh processes, which gives `compare` firmer verdicts.",
    ),
]
Threads = Annotated[
    str | None,
    _option(
        "Measuring",
        "--threads",
        metavar="N",
        help="How many CPU threads to use. By default, XLA takes every core and TFLite one. Takes "
        "a list.",
    ),
]
Energy = Annotated[
    bool,
    _option(
        "Measuring",
        "--energy",
        help="Measure power with NVML or RAPL, which takes up to half a minute.",
    ),
]
Power = Annotated[
    float | None,
    _option(
        "Measuring",
        "--power",
        metavar="WATTS",
        help="Assume this power draw instead of reading a sensor.",
    ),
]
NoAlone = Annotated[
    bool, _option("Measuring", "--no-alone", help="Do not time each layer by itself.")
]
NoInModel = Annotated[
    bool,
    _option(
        "Measuring", "--no-in-model", help="Do not trace the layers inside the compiled model."
    ),
]

_ELSEWHERE = "Servers and clusters"
On = Annotated[
    list[str] | None,
    _option(
        _ELSEWHERE,
        "--on",
        metavar="PLACE",
        help="Measure with XLA on ssh://host, slurm or slurm:PARTITION. Repeat it to get a column "
        "for each machine; local is this machine.",
    ),
]
RemotePython = Annotated[
    list[str] | None,
    _option(
        _ELSEWHERE,
        "--remote-python",
        metavar="PATH",
        help="The Python on that host that has JAX. For several hosts, repeat it as HOST=PATH.",
    ),
]
Send = Annotated[
    list[str] | None,
    _option(
        _ELSEWHERE,
        "--send",
        metavar="PATH",
        help="A further file or folder that the model needs on the host. With host:PATH, nothing "
        "is sent, and the model does without it.",
    ),
]
Sbatch = Annotated[
    list[str] | None,
    _option(
        _ELSEWHERE,
        "--sbatch",
        metavar="K=V",
        help="An sbatch option for each job: time=30, mem=32G.",
    ),
]
Resume = Annotated[
    str | None,
    _option(
        "Measuring",
        "--resume",
        metavar="RUN",
        help="Measure only the cases that this run lacks. Without MODEL, the run's own options "
        "are used.",
    ),
]

_EDGE = "TFLite and boards"
Quantize = Annotated[
    str | None,
    _option(_EDGE, "--quantize", metavar="TYPE", help="fp16, dynamic, int8, int4 or none."),
]
KeepFloat = Annotated[
    list[str] | None,
    _option(
        _EDGE,
        "--keep-float",
        metavar="PATTERN",
        help="Do not quantise these: a layer, a module, or a pattern such as 'block*/conv1'.",
    ),
]
Accelerator = Annotated[
    str | None,
    _option(
        _EDGE,
        "--accelerator",
        metavar="NAME",
        help="cpu (the default) or gpu. cpu,gpu measures both.",
    ),
]
Calibration = Annotated[
    list[str] | None,
    _option(
        _EDGE,
        "--calibration",
        metavar="FILE.npy",
        help="Real examples for int8, stacked on axis 0. One file for each input.",
    ),
]
Delegate = Annotated[
    str | None,
    _option(
        _EDGE,
        "--delegate",
        metavar="PATH",
        help="The path of an external delegate's library on the device.",
    ),
]
DelegateArgs = Annotated[
    list[str] | None,
    _option(_EDGE, "--delegate-arg", metavar="K=V", help="An option for the delegate."),
]
SshConfig = Annotated[
    str | None,
    _option(
        _EDGE,
        "--ssh-config",
        metavar="FILE",
        help="An SSH config file to use instead of ~/.ssh/config.",
    ),
]
BoardPython = Annotated[
    str | None,
    _option(
        _EDGE, "--board-python", metavar="PATH", help="The board's Python; python3 by default."
    ),
]
HostPython = Annotated[
    str | None,
    _option(
        _EDGE,
        "--board-python",
        "--remote-python",
        metavar="PATH",
        help="The Python on that host; python3 by default.",
    ),
]

MaxError = Annotated[
    str | None,
    _option(
        "Limits",
        "--max-error",
        metavar="PERCENT",
        help="The largest error to allow in the outputs, as in 1%. By default only rounding may "
        "differ, which rules out bfloat16 and quantisation.",
    ),
]
MaxMemory = Annotated[
    str | None,
    _option(
        "Limits",
        "--max-memory",
        metavar="SIZE",
        help="The most memory that the model may need, as in 16GB.",
    ),
]
Time = Annotated[
    str | None,
    _option(
        "Limits",
        "--time",
        metavar="TIME",
        help="The time limit for the experiments, as in 90s or 5m. By default 75s, or more for a "
        "slow model.",
    ),
]
Chip = Annotated[
    str | None,
    _option(
        "Output",
        "--for",
        metavar="CHIP",
        help="Add lower bounds on time, and whether the model fits: on a chip such as h100, "
        "tpu-v5e or orin-nano, or on a saved run's device.",
    ),
]

Sort = Annotated[
    SortKey,
    _option(
        "Output", "--sort", metavar="KEY", help="order (the default), time, flops, params or comm."
    ),
]
Top = Annotated[
    int | None, _option("Output", "--top", metavar="N", help="Show only the N costliest rows.")
]
Depth = Annotated[
    int | None,
    _option("Output", "--depth", metavar="N", help="Roll rows up to blocks N levels deep."),
]
Group = Annotated[
    str | None,
    _option(
        "Output",
        "--group",
        metavar="BY",
        help="Add up numbered siblings (pattern), or the layers of each kind (kind).",
    ),
]
Filters = Annotated[
    list[str] | None,
    _option(
        "Output",
        "--filter",
        metavar="TEXT",
        help="Only layers of this kind, or with this in their name, as in 'block*/mlp'.",
    ),
]
Columns = Annotated[
    list[str] | None,
    _option(
        "Output",
        "--columns",
        metavar="NAMES",
        help="latency, memory, roofline, energy or communication, or single columns, as in "
        "time,flops,bound.",
    ),
]
Kernels = Annotated[
    bool, _option("Output", "--kernels", help="List each layer's kernels, with their times.")
]
OutputRunFormat = Annotated[
    RunFormat | None,
    _option(
        "Output",
        "--format",
        metavar="FORMAT",
        help="table, csv, json, md, deeppool, or chrome (a trace for Perfetto). "
        "By default, the file's extension, or else table.",
    ),
]
OutputFormat = Annotated[
    Format | None,
    _option(
        "Output",
        "--format",
        metavar="FORMAT",
        help="table, csv, json or md. By default, the file's extension, or else table.",
    ),
]
OutputFile = Annotated[
    Path | None,
    _option(
        "Output",
        "--output",
        "-o",
        metavar="FILE",
        help="Write to this file instead of standard output.",
    ),
]
Logdir = Annotated[
    Path,
    _option("Output", "--logdir", metavar="DIR", help="Where runs are kept; traces by default."),
]
NoSave = Annotated[bool, _option("Output", "--no-save", help="Do not save the run.")]
