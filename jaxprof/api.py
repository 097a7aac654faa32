"""The functions that Python programs call."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from jaxprof.analysis.views import View, as_filters
from jaxprof.comparing.comparison import Comparison, compare_runs
from jaxprof.comparing.gate import Gate
from jaxprof.converting.result import ConvertedFile
from jaxprof.errors import RequestError
from jaxprof.interrupts import interruptible
from jaxprof.job.options import DEFAULT_SKIP, JobOptions
from jaxprof.largest.goal import LargestOptions
from jaxprof.options.declaring import check_keywords, options_of, parse_group
from jaxprof.options.groups import GROUPS, ModelOptions
from jaxprof.own_imports import OwnImports
from jaxprof.reports.terminal.messages import say, show_warnings
from jaxprof.results.profile import Profile
from jaxprof.results.store import DEFAULT_LOGDIR, RunStore
from jaxprof.results.tuning import Tuning
from jaxprof.results.user_input import expand_user, parse_seconds
from jaxprof.tuning.options import Limits

# Inputs are positional arguments here, so --input has no keyword.
_KEYWORDS = {name for group in GROUPS for name in options_of(group)} - {"input_texts"}


def profile(
    model: Any,
    *inputs: Any,
    device: Any = "auto",
    batch: int | Sequence[int] | None = None,
    size: int | str | Sequence[int | str] | None = None,
    dtype: Any = None,
    weights: Any = None,
    args: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    call_args: Mapping[str, Any] | None = None,
    method: str | None = None,
    backward: bool = False,
    threads: int | Sequence[int] | None = None,
    cpu_devices: int | None = None,
    data_parallel: int | Sequence[int] | None = None,
    energy: bool = False,
    power: float | None = None,
    runs: int | None = None,
    warmup: int | None = None,
    repeat: int = 1,
    alone: bool = True,
    in_model: bool = True,
    rate: float | None = None,
    duration: float | str | None = None,
    quantize: str | Sequence[str | None] | None = None,
    keep_float: str | Sequence[str] | None = None,
    rules: str | Sequence[str] | None = None,
    accelerator: str | Sequence[str] | None = None,
    keep_int16: str | Sequence[str] | None = None,
    ranges: str | None = None,
    calibration: Any = None,
    data: Any = None,
    preprocess: Any = None,
    delegate: str | os.PathLike[str] | None = None,
    delegate_args: Mapping[str, Any] | None = None,
    ssh_config: str | os.PathLike[str] | None = None,
    board_python: str | None = None,
    on: str | Sequence[str] | None = None,
    remote_python: str | Sequence[str] | None = None,
    send: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    sbatch: Mapping[str, Any] | None = None,
    largest: str | None = None,
    max_memory: int | str | None = None,
    budget: str | None = None,
    resume: str | None = None,
    logdir: str | os.PathLike[str] = DEFAULT_LOGDIR,
    save: bool = True,
) -> Profile:
    """Times each layer inside the compiled model and alone, as `jaxprof layers` does.

    Args:
        model: A Linen, NNX, Equinox, Keras or Haiku model or its class, a function, or a name such
            as "squeezenet", "file.py:Net" or "file.tflite". A run from `record` gives its step.
        *inputs: The positional arguments of the call. Arrays and pytrees of them are inputs, a
            `jax.ShapeDtypeStruct` gets random data, and anything else is static.
        device: "auto", "cpu", "gpu", "gpu:N", "tpu", one of `jax.devices()`, "tflite" or
            "ssh://[user@]host[:port]".
        batch: Resizes axis 0 of the inputs.
        size: Resizes an image (416, or "1024x2048") or a sequence.
        dtype: Casts floating weights and inputs.
        weights: A checkpoint's path, or a tree of arrays such as Linen's variables.
        args: Keyword arguments for the constructor or factory.
        sweep: Values for some of those arguments, as in `{"width": [16, 32, 64]}`.
        call_args: Keyword arguments for the call, such as `{"train": False}`.
        method: The method to call, if not `__call__`, or a .tflite file's signature.
        backward: Whether each layer's backward pass is added. A function that takes a gradient
            itself, such as a training step, needs no such option.
        threads: The number of CPU threads. By default, XLA takes every core and TFLite one.
        cpu_devices: Gives JAX that many CPU devices, if it has not started yet.
        data_parallel: Splits the batch of an unsharded model over that many devices.
        energy: Whether NVML or RAPL is read. A board's sensors always are.
        power: A draw in watts to assume, in place of any sensor's.
        runs: Samples of each layer. By default, until the medians are steady or time is up.
        warmup: Untimed calls before each burst of samples.
        repeat: The number of fresh processes to measure in. Above 1, `model` must be a name.
        alone: Whether each layer is timed by itself.
        in_model: Whether each layer is timed inside the compiled model.
        rate: Calls a second, for a sustained run of the whole model. Each case has it as
            `sustained`.
        duration: How long that lasts: seconds, or a time such as "10m". Without `rate`, it runs
            flat out.
        quantize: "fp16", "dynamic", "int8" or "int4". This and those up to `on` are for TFLite.
        keep_float: Layers, modules or patterns such as "block*/conv1", which are not quantised.
        rules: Those of `tune` to apply before converting: "one_hot_gather", or "phases:LAYER".
        accelerator: "cpu" or "gpu".
        keep_int16: As `keep_float`, for the layers that get 16-bit activations in an int8 model.
        ranges: How int8's ranges are found: "min-max", "percentile" or "least-error".
        calibration: Examples for int8, in any form of `data`. By default, a sample of `data`.
        data: Examples to judge the model on, which gives each case a `quality`: a folder of
            pictures, a .npy or .npz file, an array, a dict of arrays, or a list by input.
        preprocess: A function from a PIL image to one example, or its "file.py:name".
        delegate: An external delegate's library, by its path on the device.
        delegate_args: Its options.
        ssh_config: A file for ssh to read in place of ~/.ssh/config.
        board_python: The Python to use on boards.
        on: Where XLA's cases run: "ssh://host", "slurm", "slurm:PARTITION" or "local". Several give
            a column each. The model must then be a name.
        remote_python: The Python there that has JAX: a path, or "HOST=PATH" for each host.
        send: Further files or folders that the model needs on a host.
        sbatch: Further settings for each Slurm job, such as `{"time": 30, "mem": "32G"}`.
        largest: "batch", "size" or the name of one of `args`. The run has the largest value of it
            that meets the next two, and the run's `largest.value` is that value.
        max_memory: For `largest`: bytes on each device, or a size such as "16GB".
        budget: For `largest`: the whole model's time, such as "30ms". For a sustained run: its
            p99. If that is over it, a `JaxprofError` has the run as its `profile`.
        resume: A partial run of this same call. Only the cases that it lacks are measured.
        logdir: Where the run is saved.
        save: Whether it is saved.

    A list for `device`, `batch`, `size`, `dtype`, `quantize`, `accelerator`, `threads` or
    `data_parallel`, or in `sweep`, gives one case for each combination.

    Raises:
        JaxprofError: With the cause and the fix. If the model raised, that is its `__cause__`.
            Its `profile` holds what was measured all the same, as on other boards, or is None.
        KeyboardInterrupt: After saving what was measured, marked as partial.
        SystemExit: Likewise, for SIGTERM or SIGHUP, unless the program handles those itself.
    """
    options = {name: x for name, x in locals().items() if name in _KEYWORDS}
    from jaxprof.job.taking.dispatch import run_on_model
    from jaxprof.job.taking.recorded_steps import as_model
    from jaxprof.largest.run import run_largest
    from jaxprof.request import parse_request
    from jaxprof.runner.budget import hold_to_budget
    from jaxprof.runner.resuming import run_to_resume
    from jaxprof.runner.run import run

    request = parse_request(as_model(model), *inputs, **options)
    limits = {"largest": largest, "max_memory": max_memory, "budget": budget}
    search = parse_group(LargestOptions, limits)
    goal = search.for_layers(request, resumes=resume is not None)
    with interruptible():
        store = RunStore(logdir)
        resumed = None if resume is None else run_to_resume(resume, store)
        work = partial(run, store=store, saves=save, resumed=resumed)
        if goal:
            work = partial(run_largest, goal=goal, store=store, saves=save)
        result = run_on_model(request, work)
        if result.failure:
            if result.profile.id:
                print(f"What was measured is saved as run {result.profile.id}.", file=sys.stderr)
            raise result.failure
    if "ipykernel" not in sys.modules:  # A notebook shows them under the table.
        show_warnings(result.profile)
    if search.budget and not goal:
        hold_to_budget(result.profile, search.budget)
    return result.profile


def summary(
    model: Any,
    *inputs: Any,
    memory: bool = False,
    chip: str | None = None,
    largest: str | None = None,
    max_memory: int | str | None = None,
    logdir: str | os.PathLike[str] = DEFAULT_LOGDIR,
    **options: Any,
) -> Profile:
    """Lists a model's layers without running them, as `jaxprof summary` does. Nothing is saved.

    Args:
        model: As `profile` takes it.
        *inputs: Likewise.
        memory: Whether to compile the model, for the memory that it needs.
        chip: A chip such as "h100", or a saved run, for lower bounds on time.
        largest: As `profile` takes it. The search only compiles.
        max_memory: Its limit. By default, the memory that JAX can use on `chip`.
        logdir: Where that run is.
        **options: Those of `profile` that describe the model, such as `batch` and `backward`,
            and for `largest` also `data_parallel`.

    Raises:
        JaxprofError: If the model cannot be traced, or if no value of `largest` fits.
    """
    from jaxprof.analysis.bounds import find_chip
    from jaxprof.job.taking.dispatch import run_on_model
    from jaxprof.job.taking.recorded_steps import as_model
    from jaxprof.largest.run import summarise_largest
    from jaxprof.request import parse_request
    from jaxprof.runner.run import summarise

    limits = {"largest": largest, "max_memory": max_memory, "budget": options.pop("budget", None)}
    check_keywords("summary", options, _KEYWORDS & {*options_of(ModelOptions), "data_parallel"})
    target = None if chip is None else find_chip(chip, RunStore(logdir))
    request = parse_request(as_model(model), *inputs, **options)
    work = partial(summarise, compiles=memory, chip=target)
    if goal := parse_group(LargestOptions, limits).for_summary(request, target):
        work = partial(summarise_largest, goal=goal, chip=target)
    found = run_on_model(request, work)
    show_warnings(found)
    return found


def tune(
    model: Any,
    *inputs: Any,
    max_error: float | str | None = None,
    min_agreement: float | str | None = None,
    max_memory: int | str | None = None,
    time: float | str | None = None,
    emit: str | os.PathLike[str] | None = None,
    logdir: str | os.PathLike[str] = DEFAULT_LOGDIR,
    save: bool = True,
    **options: Any,
) -> Tuning:
    """Tries changes to a model, and measures each against the original, as `jaxprof tune` does.

    A model that is given by name is tuned in another process, so a candidate that crashes or hangs
    is only rejected. A live object is tuned in this one.

    Args:
        model: As `profile` takes it.
        *inputs: Likewise.
        max_error: The largest error to allow, such as 0.01 or "1%". By default, only rounding.
        min_agreement: On TFLite, the least share of `data` whose top class must stay the float
            model's, such as "99%". The result's `model_file` is the fastest file that meets it.
        max_memory: Bytes, or a size such as "16GB".
        time: The limit for the experiments: seconds, or a time such as "5m".
        emit: A file for the best change, as a module that needs no jaxprof, or a .tflite file.
        logdir: Where the original and the best are saved as runs.
        save: Whether they are saved.
        **options: Those of `profile`, with one value each. A search cannot be resumed.

    Returns:
        Its `best` is None if nothing helped. Otherwise `faster.tuned(function)` is the faster
        function. After Ctrl-C it is `partial`, with what was tried.

    Raises:
        JaxprofError: If the original cannot be measured.
    """
    from jaxprof.job.taking.recorded_steps import as_model
    from jaxprof.request import parse_request
    from jaxprof.tuning import run

    check_keywords("tune", options, _KEYWORDS)
    limits = Limits.of(max_error, max_memory, time, min_agreement)
    request = parse_request(as_model(model), *inputs, **options)
    with interruptible():
        result = run.tune(request, limits, RunStore(logdir), save, Path(emit) if emit else None)
    if result.emit_failure:
        warnings.warn(result.emit_failure, stacklevel=2)
    return result


def convert(
    model: Any, *inputs: Any, output: str | os.PathLike[str], **options: Any
) -> ConvertedFile:
    """Writes a checked .tflite file, as `jaxprof convert` does.

    Args:
        model: As `profile` takes it. For a file with several signatures that share their weights,
            a list of names, or a dict such as `{"prefill": (f, prompt), "decode": (f, token)}`.
        *inputs: As `profile` takes them, for each model that has none of its own.
        output: The file.
        **options: Those of `jaxprof convert`, such as `quantize` and `weights`. A dict by
            signature, as in `calibration={"decode": tokens}`, gives each its own value, except for
            `args`, `call_args` and `weights`.

    Returns:
        Each signature's inputs, outputs, states, errors and costs. It prints as the command does.

    Raises:
        JaxprofError: If a model cannot be converted. The file is then left as it was.
    """
    from jaxprof.converting.models import from_python
    from jaxprof.converting.options import EDGE_OPTIONS
    from jaxprof.converting.run import convert_to_file

    known = {*options_of(ModelOptions), *EDGE_OPTIONS} - {"dtype", "backward"}
    check_keywords("convert", options, _KEYWORDS & known)
    with interruptible():
        written = convert_to_file(from_python(model, inputs, options), expand_user(output))
    for warning in written.warnings:
        say("warning", warning.message, warning.advice)
    return written


def record(
    *,
    skip: int = DEFAULT_SKIP,
    logdir: str | os.PathLike[str] = DEFAULT_LOGDIR,
    save: bool = True,
) -> AbstractContextManager[Profile]:
    """Profiles a block of code as `jaxprof run` does a script, and prints the tables at its end.

    `with jaxprof.record() as job:` gives a run, which is empty until the block has ended.

    Args:
        skip: How many steps to run before tracing starts.
        logdir: Where the run is saved.
        save: Whether it is saved.

    Raises:
        JaxprofError: Before the block starts, if an argument is wrong.
    """
    with OwnImports():
        from jaxprof.job.block import recorded_block

    store = RunStore(logdir)
    if save:
        store.check_writable()
    caller = sys._getframe(1).f_code
    name = Path(caller.co_filename).name if caller.co_name == "<module>" else caller.co_name
    name = "cell" if "ipykernel" in sys.modules and caller.co_name == "<module>" else name
    return recorded_block(JobOptions(name, str(store.logdir.absolute()) if save else None, skip))


def load(
    run: str | os.PathLike[str] = "latest", *, logdir: str | os.PathLike[str] = DEFAULT_LOGDIR
) -> Profile:
    """Opens a saved run: by its ID or the start of it, its folder, a JSON file, "latest",
    "previous" or "published:NAME". "RUN@1" and "RUN@batch=8" give only some of its cases.
    """
    return RunStore(logdir).load(run)


def compare(
    *runs: Any,
    against: str | None = None,
    fail_above: str | None = None,
    budget: str | None = None,
    fail_memory_above: str | None = None,
    max_memory: int | str | None = None,
    fail_flops_above: str | None = None,
    fail_on_recompile: bool = False,
    alone: bool | None = None,
    depth: int | None = None,
    group: str | None = None,
    filter: str | Sequence[str] | None = None,
    logdir: str | os.PathLike[str] = DEFAULT_LOGDIR,
    **options: Any,
) -> Comparison:
    """Compares runs with the first, layer by layer, as `jaxprof compare` does.

    With `against`, it first measures a model in the working tree and in a git revision, as
    `jaxprof layers --against` does: `compare("net.py:Net", x, against="main", fail_above="5%")`.

    Args:
        *runs: Runs, or anything that `load` takes. One run compares its own cases. With `against`,
            a model's name and its inputs, as `profile` takes them.
        against: A branch, a tag or a commit.
        fail_above: A percentage, such as "10%". What is clearly slower by more is in `failures`.
        budget: A time, such as "30ms". A model that takes longer is in `failures`.
        fail_memory_above: A percentage. A model whose memory grows by more is in `failures`.
        max_memory: Bytes, or a size such as "16GB". A model that needs more is in `failures`.
        fail_flops_above: A percentage. A model or layer whose FLOPs grow by more is in `failures`.
        fail_on_recompile: Whether a job's new recompiles are in `failures`.
        alone: Whether the times alone are compared, and not those in the model. With `against`,
            whether they are measured, as for `profile`.
        depth: Rolls rows up to blocks this many levels deep.
        group: Adds up numbered siblings ("pattern"), or the layers of each kind ("kind").
        filter: Only the layers of this kind, or with this in their name, are shown and gated.
        logdir: Where runs that are given by their IDs are kept, and where `against` saves its two.
        **options: With `against`: `time` (seconds, or a time such as "5m"), `save`, and the options
            of `profile` other than `largest` and `resume`.

    Raises:
        JaxprofError: With `against`, also if the time is up before there is a verdict.
    """
    gate = Gate.of(
        fail_above, budget, fail_memory_above, max_memory, fail_flops_above, fail_on_recompile
    )
    view = View(depth=depth, group=group, filters=as_filters(filter))
    if against is not None:
        return _compare_against(runs, against, gate, view, logdir, {**options, "alone": alone})
    check_keywords("compare", options, ())
    profiles = [run if isinstance(run, Profile) else load(run, logdir=logdir) for run in runs]
    return compare_runs(profiles, gate, bool(alone), view)


def _compare_against(
    model_and_inputs: Sequence[Any],
    revision: str,
    gate: Gate,
    view: View,
    logdir: str | os.PathLike[str],
    options: dict[str, Any],
) -> Comparison:
    from jaxprof.against.options import DEFAULT_TIME_S
    from jaxprof.against.run import run_against
    from jaxprof.request import parse_request

    seconds = parse_seconds(options.pop("time", None), "--time") or DEFAULT_TIME_S
    saves = options.pop("save", True)
    check_keywords("compare", options, _KEYWORDS)
    if not model_and_inputs or gate.on_recompile:
        raise RequestError(
            "against takes a model, and no job's options.",
            'Call it as in compare("net.py:Net", x, against="main", fail_above="5%").',
        )
    request = parse_request(*model_and_inputs, **options)
    with interruptible():
        result = run_against(request, revision, gate, view, seconds, RunStore(logdir), saves)
        if result.failure:
            if saves:
                print("What was measured is saved as the two latest runs.", file=sys.stderr)
            raise result.failure
    return result.comparison
