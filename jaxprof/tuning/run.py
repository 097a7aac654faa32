"""Runs `tune` where --on says, and saves the original and the best as runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxprof.backends.protocol import CaseSpec
from jaxprof.errors import RequestError
from jaxprof.interrupts import postponing_interrupts
from jaxprof.job.taking.dispatch import WorkLost, run_with_news
from jaxprof.reports.terminal.messages import progress_bar
from jaxprof.request import Request
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore
from jaxprof.results.tuning import Tuning
from jaxprof.results.user_input import expand_user
from jaxprof.runner.new_run import as_requested
from jaxprof.runner.plan import plan
from jaxprof.runner.saving import save, save_again
from jaxprof.tuning.model_file import with_model_file
from jaxprof.tuning.module_file import check_module_file, with_module_file
from jaxprof.tuning.options import Limits
from jaxprof.tuning.registry import TUNERS
from jaxprof.tuning.remote import search_remotely
from jaxprof.tuning.session import run_search
from jaxprof.whole_files import check_writable
from jaxprof.workers.places.local import HERE


def tune(
    request: Request, limits: Limits, store: RunStore, saves: bool = True, emit: Path | None = None
) -> Tuning:
    """After Ctrl-C it returns what it has, as partial, unless that is nothing."""
    request.measuring.refuse_sustained_run("tune", "Give it to `jaxprof layers`, with the change.")
    spec = only_case(request)
    _check_agreement(spec, limits)
    if emit:
        emit = expand_user(emit)
        _check_emit(spec, emit)
        limits = replace(limits, wants_module=TUNERS[spec.runtime].can_emit)
    if saves:
        store.check_writable()
    if spec.on != HERE:
        with progress_bar() as progress:
            result = search_remotely(request, spec, limits, store, progress)
    else:
        try:
            result = run_with_news(request, partial(_search_here, limits))
        except WorkLost as loss:
            if not loss.so_far:
                raise
            result = replace(loss.so_far, failure=loss.cause)

    def finish(run: Profile) -> Profile:
        run = as_requested(replace(run, id=None), request)
        return save(store, run) if saves else run

    with postponing_interrupts():
        original = finish(result.original)
        result = replace(result, original=original, tuned=result.tuned and finish(result.tuned))
        result = with_model_file(with_module_file(result, emit, store), emit, store)
        save_again(store, result.last_run())
        return result


def _check_agreement(spec: CaseSpec, limits: Limits) -> None:
    if limits.min_agreement and spec.model.tflite_file:
        cause = "--min-agreement needs the float model, and a .tflite file cannot be quantised."
        raise RequestError(cause, "Give the JAX model that the file was made from.")
    if limits.min_agreement and not spec.edge.data:
        fix = "Give --data, with --device tflite or --device ssh://host."
        raise RequestError("--min-agreement needs examples to evaluate on.", fix)


def _check_emit(spec: CaseSpec, file: Path) -> None:
    tuner = TUNERS[spec.runtime]
    if tuner.can_emit:
        return check_module_file(file)
    if spec.model.tflite_file:
        raise RequestError("tune does not change a .tflite file.", "Drop --emit.")
    if file.suffix != tuner.file_suffix:
        cause = f"--emit {file.name} would be JAX code, which {spec.device} does not run."
        fix = f"Give a file such as model{tuner.file_suffix}." if tuner.file_suffix else "Drop it."
        raise RequestError(cause, fix)
    check_writable(file, "--emit")


def _search_here(limits: Limits, request: Request, on_news: Callable[[Tuning], None]) -> Tuning:
    with progress_bar() as progress:
        return run_search(only_case(request), limits, progress, on_news=on_news)[0]


def only_case(request: Request) -> CaseSpec:
    edge = request.edge
    # Calibration data is for the int8 that will be tried, whatever the original is.
    calibrates_later = bool(edge.calibration) and "int8" not in edge.quantize
    of_original = edge
    if calibrates_later:
        preprocess = edge.preprocess if edge.data else None
        of_original = replace(edge, calibration=(), preprocess=preprocess)
    spec, *others = plan(replace(request, edge=of_original))
    if others:
        fix = "Give one device, and one value for each option. For a .tflite file, give --method."
        raise RequestError(f"tune takes one case, and these options make {len(others) + 1}.", fix)
    if spec.runtime not in TUNERS:
        raise RequestError(
            f"tune has no changes to try on {spec.device}.", "Give another --device."
        )
    if not calibrates_later:
        return spec
    as_int8 = replace(request, edge=replace(edge, quantize=("int8",)))
    (calibrated,) = plan(as_int8)  # It refuses a device or a model that cannot be calibrated.
    return replace(spec, edge=replace(calibrated.edge, quantize=spec.edge.quantize))
