"""The commands. JAX is imported only inside those that need it."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from jaxprof.analysis.column_names import NEED_POWER, parse_columns
from jaxprof.analysis.energy import assuming, check_watts
from jaxprof.analysis.views import View
from jaxprof.cli import compare, options
from jaxprof.cli.output import Output
from jaxprof.reports.messages import say
from jaxprof.results.store import RunStore
from jaxprof.runner.edge_options import EdgeOptions
from jaxprof.runner.request import Request
from jaxprof.sources.notation import parse_pairs, parse_settings
from jaxprof.version import __version__

app = typer.Typer(
    help="The per-layer profiler for JAX and Flax: which layer of your model costs what.",
    epilog="Start with: jaxprof layers squeezenet",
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
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


@app.command(
    epilog="jaxprof layers squeezenet --device gpu --sort time --top 10\n\n"
    "jaxprof layers net.py:Net --input 8x224x224x3 --call-arg train=False\n\n"
    "jaxprof layers resnet50 --backward --columns memory --depth 1\n\n"
    "jaxprof layers vgg16 --batch 1,2,4,...,32\n\n"
    "jaxprof layers mobilenetv2 --device cpu --device ssh://jetson --quantize int8"
)
def layers(
    model: options.Model,
    inputs: options.Inputs = None,
    batch: options.Batch = None,
    size: options.Size = None,
    dtype: options.Dtype = None,
    weights: options.Weights = None,
    args: options.Args = None,
    call_args: options.CallArgs = None,
    method: options.Method = None,
    backward: options.Backward = False,
    devices: options.Devices = None,
    runs: options.Runs = None,
    warmup: options.Warmup = None,
    repeat: options.Repeat = 1,
    threads: options.Threads = None,
    energy: options.Energy = False,
    power: options.Power = None,
    no_alone: options.NoAlone = False,
    no_in_model: options.NoInModel = False,
    quantize: options.Quantize = None,
    calibration: options.Calibration = None,
    delegate: options.Delegate = None,
    delegate_args: options.DelegateArgs = None,
    ssh_config: options.SshConfig = None,
    board_python: options.BoardPython = None,
    sort: options.Sort = options.SortKey.order,
    top: options.Top = None,
    depth: options.Depth = None,
    columns: options.Columns = None,
    kernels: options.Kernels = False,
    format: options.OutputRunFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
    no_save: options.NoSave = False,
) -> None:
    """Time each layer inside the compiled model and alone, print the table, and save the run."""
    view, output = View(sort, top, depth, kernels, parse_columns(columns)), Output(format, file)
    output.check_measurable(alone=not no_alone)
    request = Request(
        model,
        input_texts=inputs or (),
        devices=devices or ["auto"],
        batch=batch,
        size=size,
        dtype=dtype,
        weights=weights,
        args=parse_settings(args or (), "--arg"),
        call_args=parse_settings(call_args or (), "--call-arg"),
        method=method,
        backward=backward,
        threads=threads,
        energy=energy or not set(view.columns).isdisjoint(NEED_POWER),
        power=power,
        runs=runs,
        warmup=warmup,
        repeat=repeat,
        alone=not no_alone,
        in_model=not no_in_model,
        edge=EdgeOptions(
            quantize,
            calibration or (),
            delegate,
            parse_pairs(delegate_args or (), "--delegate-arg"),
            ssh_config,
            board_python,
        ),
        command=["jaxprof", *sys.argv[1:]],
    )
    try:
        # What the model prints must not end up among the results.
        with redirect_stdout(sys.stderr):
            from jaxprof.runner.starting import start

            outcome = start(request, None if no_save else RunStore(logdir))
    except KeyboardInterrupt:
        say("interrupted", "Nothing had been measured yet.")
        raise
    output.show_profile(outcome.profile, view)
    if isinstance(outcome.failure, KeyboardInterrupt):
        saved = f" and is saved as {outcome.profile.id}" if outcome.profile.id else ""
        lacks = f" Nothing was measured on {', '.join(outcome.unreached)}." * bool(
            outcome.unreached
        )
        say("interrupted", f"The run is partial{saved}.{lacks}")
    if outcome.failure:
        raise outcome.failure


@app.command(epilog="jaxprof summary resnet50 --depth 1")
def summary(
    model: options.Model,
    inputs: options.Inputs = None,
    batch: options.Batch = None,
    size: options.Size = None,
    dtype: options.Dtype = None,
    weights: options.Weights = None,
    args: options.Args = None,
    call_args: options.CallArgs = None,
    method: options.Method = None,
    backward: options.Backward = False,
    sort: options.Sort = options.SortKey.order,
    top: options.Top = None,
    depth: options.Depth = None,
    columns: options.Columns = None,
    format: options.OutputFormat = None,
    file: options.OutputFile = None,
) -> None:
    """List the layers with their shapes, parameters, FLOPs and bytes, without running them."""
    view, output = View(sort, top, depth, columns=parse_columns(columns)), Output(format, file)
    request = Request(
        model,
        input_texts=inputs or (),
        batch=batch,
        size=size,
        dtype=dtype,
        weights=weights,
        args=parse_settings(args or (), "--arg"),
        call_args=parse_settings(call_args or (), "--call-arg"),
        method=method,
        backward=backward,
        command=["jaxprof", *sys.argv[1:]],
    )
    with redirect_stdout(sys.stderr):
        from jaxprof.runner.run import summarise

        profile = summarise(request)
    output.show_profile(profile, view)


@app.command(epilog="jaxprof convert squeezenet -o squeezenet.tflite --quantize fp16")
def convert(
    model: options.Model,
    file: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="The .tflite file.", readable=False),
    ],
    inputs: options.Inputs = None,
    batch: options.Batch = None,
    size: options.Size = None,
    weights: options.Weights = None,
    args: options.Args = None,
    call_args: options.CallArgs = None,
    method: options.Method = None,
    quantize: options.Quantize = None,
    calibration: options.Calibration = None,
) -> None:
    """Convert a model to TFLite, check it against JAX, and write the file."""
    from jaxprof.cli import convert

    request = Request(
        model,
        input_texts=inputs or (),
        devices=["tflite"],
        batch=batch,
        size=size,
        weights=weights,
        args=parse_settings(args or (), "--arg"),
        call_args=parse_settings(call_args or (), "--call-arg"),
        method=method,
        edge=EdgeOptions(quantize, calibration=calibration or ()),
    )
    convert.convert(request, file.expanduser())


@app.command(
    epilog="jaxprof show --depth 1 --sort time\n\njaxprof show --columns roofline --top 10\n\n"
    "jaxprof show --format chrome -o trace.json"
)
def show(
    run: Annotated[
        str,
        typer.Argument(metavar="[RUN]", help=f"{options.RUN} RUN@N is one case."),
    ] = "latest",
    sort: options.Sort = options.SortKey.order,
    top: options.Top = None,
    depth: options.Depth = None,
    columns: options.Columns = None,
    kernels: options.Kernels = False,
    power: options.Power = None,
    format: options.OutputRunFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """Print a saved run again; the latest by default."""
    check_watts(power)
    view = View(sort, top, depth, kernels, parse_columns(columns))
    output = Output(format, file, [run])
    profile = RunStore(logdir).load(run)
    cases = [assuming(case, power) for case in profile.cases]
    output.show_profile(replace(profile, cases=cases), view)


app.command(
    epilog="jaxprof compare previous latest\n\n"
    "jaxprof compare base.json new.json --fail-above 10% --format md\n\n"
    "jaxprof compare latest published:squeezenet-jetson-tx1"
)(compare.compare)
app.command(epilog="jaxprof report\n\njaxprof report previous latest -o change.html")(
    compare.report
)


@app.command(
    "import",
    epilog="jaxprof import /tmp/jax-trace --sort time --top 20\n\njaxprof import caffe_time.log",
)
def import_(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A trace or log folder of jax.profiler, a profile from trtexec, benchmark_model, "
            "caffe time or another tool, or jaxprof's own CSV. - reads standard input.",
            show_default=False,
        ),
    ],
    sort: options.Sort = options.SortKey.order,
    top: options.Top = None,
    depth: options.Depth = None,
    columns: options.Columns = None,
    kernels: options.Kernels = False,
    format: options.OutputRunFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
    no_save: options.NoSave = False,
) -> None:
    """Make a run of a job's trace or of another tool's profile, print its table, and save it."""
    from jaxprof.importers.formats import import_run
    from jaxprof.runner.saving import save

    view = View(sort, top, depth, kernels, parse_columns(columns))
    output, store = Output(format, file, [source]), RunStore(logdir)
    if not no_save:
        store.check_writable()
    profile = import_run(source)
    profile = replace(profile, command=profile.command or ["jaxprof", *sys.argv[1:]])
    output.show_profile(profile if no_save else save(store, profile), view)


@app.command(epilog="jaxprof view --port 6007")
def view(
    port: Annotated[
        int | None,
        typer.Option(metavar="N", help="By default, the first free one from 6006."),
    ] = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """Start TensorBoard on the saved runs, on loopback, and print its address."""
    from jaxprof.cli.view import serve

    serve(RunStore(logdir), port)


@app.command()
def runs(
    published: Annotated[
        bool, typer.Option("--published", help="List the reference runs that come with jaxprof.")
    ] = False,
    format: options.OutputFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """List the saved runs, newest first."""
    from jaxprof.cli.listings import list_runs

    list_runs(RunStore(logdir), Output(format, file), published)


@app.command()
def models(format: options.OutputFormat = None, file: options.OutputFile = None) -> None:
    """List the built-in networks."""
    from jaxprof.cli.listings import list_models

    list_models(Output(format, file))


@app.command(epilog="jaxprof doctor gpu\n\njaxprof doctor ssh://jetson")
def doctor(
    device: Annotated[
        str | None, typer.Argument(metavar="[DEVICE]", help="Fail unless this device works.")
    ] = None,
    ssh_config: options.SshConfig = None,
    board_python: options.BoardPython = None,
    format: options.OutputFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """Check what works here or on a board, and say how to mend what does not."""
    from jaxprof.cli.doctor import examine
    from jaxprof.remote.ssh import Ssh

    examine(device, Ssh.of(ssh_config, board_python), RunStore(logdir), Output(format, file))


@app.command(epilog="jaxprof clean ssh://jetson")
def clean(
    device: Annotated[
        str | None, typer.Argument(metavar="[BOARD]", help="ssh://host; this machine by default.")
    ] = None,
    ssh_config: options.SshConfig = None,
    board_python: options.BoardPython = None,
) -> None:
    """Remove what jaxprof put on a board, or its caches here. Saved runs stay."""
    from jaxprof.cli import clean
    from jaxprof.remote.ssh import Ssh

    clean.clean(device, Ssh.of(ssh_config, board_python))
