"""The commands about a model. JAX is imported only once the request has been checked."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from jaxprof.analysis.column_names import need_power, parse_columns
from jaxprof.analysis.views import View
from jaxprof.cli import options
from jaxprof.cli.output import Output
from jaxprof.reports.terminal.messages import say
from jaxprof.request import EdgeOptions, parse_request
from jaxprof.results.paths import expanded
from jaxprof.results.sampling import Sampling
from jaxprof.results.store import RunStore
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.sources.notation import parse_pairs, parse_settings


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
    cpu_devices: options.CpuDevices = None,
    devices: options.Devices = None,
    data_parallel: options.DataParallel = None,
    runs: options.Runs = None,
    warmup: options.Warmup = None,
    repeat: options.Repeat = 1,
    threads: options.Threads = None,
    energy: options.Energy = False,
    power: options.Power = None,
    no_alone: options.NoAlone = False,
    no_in_model: options.NoInModel = False,
    accelerator: options.Accelerator = None,
    quantize: options.Quantize = None,
    keep_float: options.KeepFloat = None,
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
    request = parse_request(
        _model_spec(model, inputs, weights, args, call_args, method, backward, cpu_devices),
        devices=devices or ["auto"],
        batch=batch,
        size=size,
        dtype=dtype,
        threads=threads,
        data_parallel=data_parallel,
        quantize=quantize,
        accelerator=accelerator,
        sampling=Sampling(
            runs, warmup, not no_alone, not no_in_model, energy or need_power(view.columns), power
        ),
        repeat=repeat,
        edge=EdgeOptions(
            calibration or (),
            delegate,
            parse_pairs(delegate_args or (), "--delegate-arg"),
            ssh_config,
            board_python,
            keep_float or (),
        ),
        command=["jaxprof", *sys.argv[1:]],
    )
    try:
        # What the model prints must not end up among the results.
        with redirect_stdout(sys.stderr):
            from jaxprof.runner.run import run

            result = run(request, None if no_save else RunStore(logdir))
    except KeyboardInterrupt:
        say("interrupted", "Nothing had been measured yet.")
        raise
    output.show_profile(result.profile, view)
    if isinstance(result.failure, KeyboardInterrupt):
        say("interrupted", _what_is_left(result.profile.id, result.unreached))
    if result.failure:
        raise result.failure


def _model_spec(
    model: str,
    inputs: list[str] | None,
    weights: str | None,
    args: list[str] | None,
    call_args: list[str] | None,
    method: str | None,
    backward: bool = False,
    cpu_devices: int | None = None,
) -> ModelSpec:
    settings = parse_settings(args or (), "--arg"), parse_settings(call_args or (), "--call-arg")
    return ModelSpec(model, (), inputs or (), weights, *settings, method, backward, cpu_devices)


def _what_is_left(run_id: str | None, unreached: Sequence[str]) -> str:
    saved = f" and is saved as {run_id}" if run_id else ""
    lacks = f" Nothing was measured on {', '.join(unreached)}." if unreached else ""
    return f"The run is partial{saved}.{lacks}"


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
    cpu_devices: options.CpuDevices = None,
    sort: options.Sort = options.SortKey.order,
    top: options.Top = None,
    depth: options.Depth = None,
    columns: options.Columns = None,
    format: options.OutputFormat = None,
    file: options.OutputFile = None,
) -> None:
    """List the layers with their shapes, parameters, FLOPs and bytes, without running them."""
    view, output = View(sort, top, depth, columns=parse_columns(columns)), Output(format, file)
    request = parse_request(
        _model_spec(model, inputs, weights, args, call_args, method, backward, cpu_devices),
        batch=batch,
        size=size,
        dtype=dtype,
        command=["jaxprof", *sys.argv[1:]],
    )
    with redirect_stdout(sys.stderr):
        from jaxprof.runner.run import summarise

        profile = summarise(request)
    output.show_profile(profile, view)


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
    cpu_devices: options.CpuDevices = None,
    quantize: options.Quantize = None,
    keep_float: options.KeepFloat = None,
    calibration: options.Calibration = None,
) -> None:
    """Convert a model to TFLite, check it against JAX, and write the file."""
    from jaxprof.cli.convert import write_tflite

    request = parse_request(
        _model_spec(model, inputs, weights, args, call_args, method, False, cpu_devices),
        devices=["tflite"],
        batch=batch,
        size=size,
        quantize=quantize,
        edge=EdgeOptions(calibration or (), keep_float=keep_float or ()),
    )
    write_tflite(request, expanded(file))


def models(format: options.OutputFormat = None, file: options.OutputFile = None) -> None:
    """List the built-in networks."""
    from jaxprof.cli.listings import list_models

    list_models(Output(format, file))
