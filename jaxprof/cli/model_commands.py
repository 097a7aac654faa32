"""The commands about a model. JAX is imported only once the request has been checked."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxprof.analysis.bounds import find_chip
from jaxprof.analysis.column_names import need_power, parse_columns
from jaxprof.analysis.views import View, as_filters
from jaxprof.cli import options
from jaxprof.cli.output import Output
from jaxprof.errors import RequestError
from jaxprof.reports.terminal.messages import say
from jaxprof.request import EdgeOptions, RemoteOptions, parse_request
from jaxprof.results.paths import expanded
from jaxprof.results.profile import Profile
from jaxprof.results.sampling import Sampling
from jaxprof.results.secrets import MASK, mask_command
from jaxprof.results.store import RunStore
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.sources.notation import parse_pairs, parse_settings

_NEVER_REUSED = {"file", "format", "logdir"}


def layers(
    context: typer.Context,
    model: options.ModelUnlessResumed = None,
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
    on: options.On = None,
    remote_python: options.RemotePython = None,
    send: options.Send = None,
    sbatch: options.Sbatch = None,
    resume: options.Resume = None,
    sort: options.Sort = options.SortKey.order,
    top: options.Top = None,
    depth: options.Depth = None,
    group: options.Group = None,
    filters: options.Filters = None,
    columns: options.Columns = None,
    kernels: options.Kernels = False,
    format: options.OutputRunFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
    no_save: options.NoSave = False,
) -> None:
    """Time each layer inside the compiled model and alone, print the table, and save the run."""
    from jaxprof.runner.resuming import run_to_resume

    store = RunStore(logdir)
    resumed = None if resume is None else run_to_resume(resume, store)
    if model is None:
        return _as_before(context, resumed)
    if resumed and not resumed.partial:
        _say_it_is_complete(resumed)
    view = View(sort, top, depth, kernels, parse_columns(columns), group, as_filters(filters))
    output = Output(format, file)
    output.check_measurable(alone=not no_alone)
    request = parse_request(
        model_spec(model, inputs, weights, args, call_args, method, backward, cpu_devices),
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
        edge=edge_options(
            calibration, delegate, delegate_args, ssh_config, board_python, keep_float
        ),
        command=["jaxprof", *sys.argv[1:]],
        remote=remote_options(on, remote_python, send, sbatch),
    )
    try:
        # What the model prints must not end up among the results.
        with redirect_stdout(sys.stderr):
            from jaxprof.runner.run import run

            result = run(request, store, not no_save, resumed)
    except KeyboardInterrupt:
        say("interrupted", "Nothing had been measured yet.")
        raise
    output.show_profile(result.profile, view)
    if isinstance(result.failure, KeyboardInterrupt):
        say("interrupted", _what_is_left(result.profile, result.unreached))
    if result.failure:
        raise result.failure


def _as_before(context: typer.Context, run: Profile | None) -> None:
    """Runs `layers` with the run's own options, but for those that are given now."""
    if not run:
        raise RequestError("No model was given.", "Name one, as in `jaxprof layers squeezenet`.")
    if not run.command or run.command[1:2] != ["layers"]:
        cause = f"Run {run.id} was not made by `jaxprof layers`, so its options are not known."
        raise RequestError(cause, "Give the model and its options too, or resume it from Python.")
    command, now = context.command, context.params
    given = {
        name
        for name in now
        if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
    }
    # Its file could be anywhere, and must not be overwritten unasked.
    given |= _NEVER_REUSED
    if "on" in given:
        is_over_ssh = any(place.startswith("ssh:") for place in now["on"])
        given |= {"remote_python", "sbatch"}
        if not is_over_ssh:
            given |= {"send"} if _has_boards(run) else {"send", "ssh_config"}
    before = _options_of(run, context)
    assert command.callback
    context.invoke(command.callback, **before | {name: now[name] for name in given})


def _options_of(run: Profile, context: typer.Context) -> dict[str, Any]:
    """Raises RequestError if the saved command has lost a value that the run needs."""
    words = run.command or []
    try:
        options = context.command.make_context("layers", words[2:], parent=context.parent).params
        if not any(MASK in str(x) for name, x in options.items() if name not in _NEVER_REUSED):
            return options
    except typer.BadParameter:
        if not any(MASK in word for word in words):
            raise
    if not run.partial:
        _say_it_is_complete(run)
        raise typer.Exit
    whole = shlex.join([*(mask_command(words)), "--resume", str(run.id)])
    raise RequestError(
        f"Run {run.id} had an argument that looked like a secret, so that was saved as {MASK}.",
        f"Give the whole command again, with the real value in place of {MASK}: {whole}",
    )


def _say_it_is_complete(run: Profile) -> None:
    say("note", f"Run {run.id} is already complete, so there is nothing to measure.")


def _has_boards(run: Profile) -> bool:
    return any("ssh://" in key.partition(",")[0] for key in (run.plan.keys if run.plan else ()))


def remote_options(
    on: list[str] | None,
    pythons: list[str] | None,
    send: list[str] | None,
    sbatch: list[str] | None,
) -> RemoteOptions:
    settings = dict(text.partition("=")[::2] for text in sbatch or ())
    return RemoteOptions(on or (), pythons or (), send or (), settings)


def model_spec(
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


def edge_options(
    calibration: list[str] | None,
    delegate: str | None,
    delegate_args: list[str] | None,
    ssh_config: str | None,
    board_python: str | None,
    keep_float: list[str] | None,
) -> EdgeOptions:
    pairs = parse_pairs(delegate_args or (), "--delegate-arg")
    return EdgeOptions(
        calibration or (), delegate, pairs, ssh_config, board_python, keep_float or ()
    )


def _what_is_left(run: Profile, unreached: Sequence[str]) -> str:
    lacks = f" Nothing was measured on {', '.join(unreached)}." if unreached else ""
    if not run.id:
        return f"The run is partial.{lacks}"
    resuming = f"`jaxprof layers --resume {run.id}`"
    if any(MASK in word for word in mask_command(run.command or ())):
        resuming = f"The same command with `--resume {run.id}`"
    return f"The run is partial and is saved as {run.id}.{lacks} {resuming} measures the rest."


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
    group: options.Group = None,
    filters: options.Filters = None,
    columns: options.Columns = None,
    chip: options.Chip = None,
    format: options.OutputFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """List the layers with their shapes, parameters, FLOPs and bytes, without running them."""
    view = View(sort, top, depth, False, parse_columns(columns), group, as_filters(filters))
    output = Output(format, file)
    request = parse_request(
        model_spec(model, inputs, weights, args, call_args, method, backward, cpu_devices),
        batch=batch,
        size=size,
        dtype=dtype,
        command=["jaxprof", *sys.argv[1:]],
    )
    target = None if chip is None else find_chip(chip, RunStore(logdir))
    # Compiling takes much longer than tracing, so it is done only for what needs it.
    shows_all = output.format in ("csv", "json") and not view.columns
    compiles = shows_all or not {"memory", "at_peak"}.isdisjoint(view.columns)
    with redirect_stdout(sys.stderr):
        from jaxprof.runner.run import summarise

        profile = summarise(request, compiles, target)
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
        model_spec(model, inputs, weights, args, call_args, method, False, cpu_devices),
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
