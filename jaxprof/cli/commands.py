"""The list of commands, with the examples that `--help` shows."""

from collections.abc import Callable
from typing import Annotated

import typer

from jaxprof.cli import (
    capture_command,
    compare_commands,
    job_command,
    machine_commands,
    model_commands,
    run_commands,
    tune_command,
)
from jaxprof.cli.option_groups import with_groups_expanded
from jaxprof.cli.script_options import TakesAScript
from jaxprof.version import __version__

_TAKE_A_SCRIPT = ("layers", "summary", "tune")


def _epilog(*examples: str) -> str:
    # Typer may join lines that have no blank one between them.
    return "\n\n".join(["Examples:", *(f"jaxprof {example}" for example in examples)])


app = typer.Typer(
    help="The per-layer profiler for JAX and Flax: which layer of your model costs what.",
    epilog=_epilog(
        "layers squeezenet",
        "layers net.py:Net --input 8x224x224x3",
        "run train.py --lr 3e-4",
        "tune net.py:Net --input 8x224x224x3",
        "show --sort time --top 10",
        "compare previous latest",
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxprof {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            metavar="",
            callback=_print_version,
            is_eager=True,
            help="Print the version.",
        ),
    ] = False,
) -> None:
    pass


def _add(command: Callable[..., None], *examples: str, **settings: bool) -> None:
    name = command.__name__.rstrip("_")
    app.command(
        name,
        cls=TakesAScript if name in _TAKE_A_SCRIPT else None,
        epilog=_epilog(*examples),
        context_settings=settings,
    )(with_groups_expanded(command))


_add(
    model_commands.layers,
    "layers squeezenet --device gpu --sort time --top 10",
    "layers net.py:Net --input 8x224x224x3 --call-arg train=False",
    "layers resnet50 --backward --columns memory --depth 1",
    "layers --script train.py --program eval_step -- --lr 3e-4",
    "layers vgg16 --batch 1,2,4,...,32",
    "layers net.py:Net --input 8x224x224x3 --sweep width=16,32,64",
    "layers net.py:Net --input 1x224x224x3 --largest width --budget 30ms",
    "layers mobilenetv2 --device cpu --device ssh://jetson --quantize int8",
    "layers net.py:Net --input 8x224x224x3 --device gpu --on ssh://gpubox",
)
_add(
    job_command.run,
    "run train.py --lr 3e-4",
    "run --steps 100 --top 10 -m package.train",
    allow_interspersed_args=False,  # All that follows the script's name is the script's.
)
_add(
    capture_command.capture,
    "capture",
    "capture latest --steps 50 --sort time --top 10",
    "capture localhost:9999 --duration 5s",
)
_add(
    tune_command.tune,
    "tune squeezenet",
    "tune --script train.py -- --lr 3e-4",
    "tune train.py:step --max-memory 16GB --max-error 1%",
    "tune mobilenetv2 --device ssh://jetson --max-error 5%",
)
_add(
    model_commands.summary,
    "summary resnet50 --depth 1",
    "summary net.py:Net --input 8x224x224x3 --sort flops --top 10",
    "summary gpt --backward --batch 64 --for h100 --depth 1",
    "summary --script train.py --largest batch --max-memory 4GB",
)
_add(
    model_commands.convert,
    "convert squeezenet -o squeezenet.tflite --quantize fp16",
    "convert vgg16 -o vgg16.tflite --quantize int8 --calibration images.npy",
    "convert lm.py:prefill lm.py:decode -o lm.tflite --quantize dynamic",
)
_add(
    run_commands.show,
    "show --depth 1 --sort time",
    "show previous --columns roofline --top 10",
    "show --format chrome -o trace.json",
)
_add(
    compare_commands.compare,
    "compare previous latest",
    "compare base.json new.json --fail-above 10% --format md",
    "compare latest published:squeezenet-jetson-tx1",
)
_add(compare_commands.report, "report", "report previous latest -o change.html")
_add(run_commands.import_, "import /tmp/jax-trace --sort time --top 20", "import caffe_time.log")
_add(run_commands.view, "view", "view --port 6007 --logdir experiments")
_add(run_commands.runs, "runs", "runs --published", "runs -o runs.csv")
_add(model_commands.models, "models", "models --format json")
_add(machine_commands.doctor, "doctor", "doctor gpu", "doctor ssh://jetson")
_add(machine_commands.clean, "clean", "clean ssh://jetson")
