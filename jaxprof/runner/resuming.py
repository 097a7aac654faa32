"""`--resume`: whether a saved run is the one that a request describes."""

from collections.abc import Sequence
from datetime import datetime

from jaxprof.errors import RequestError, first_few
from jaxprof.request import Request
from jaxprof.results.profile import Case, Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.model_record import START_AGAIN, ModelRecord, refuse_to_resume
from jaxprof.runner.new_run import ModelFacts
from jaxprof.runner.older_runs import files_proved_unchanged
from jaxprof.runner.option_digests import MAY_CHANGE
from jaxprof.runner.plan import CaseName
from jaxprof.runner.program_digests import (
    figure_difference,
    flops_difference,
    flops_of,
    parameters_of,
)
from jaxprof.sources.model_spec import Variant

_OF_THE_MODEL = {"model": "its name", "inputs": "its inputs", "weights": "its weights"}


def run_to_resume(name: str, store: RunStore) -> Profile:
    run = store.load(name)
    if run.id not in store.ids():
        cause = f"{name} is not in the log folder {store.logdir}, where a run is resumed."
        raise RequestError(cause, "Name its folder with --logdir.")
    if not (run.plan and run.plan.fingerprint and run.created):
        raise RequestError(
            f"{name} cannot be resumed: it has no record of its cases and its model's files.",
            "Only runs that `jaxprof layers` made of a named model can be resumed. " + START_AGAIN,
        )
    return store.read_as_saved(str(run.id))


def record_to_resume(
    run: Profile, request: Request, cases: Sequence[CaseName], store: RunStore
) -> ModelRecord:
    """Raises RequestError unless the options, the cases and the files are those of the run."""
    assert run.plan and run.plan.fingerprint and run.created and run.id
    if not request.model.is_named:
        raise RequestError(f"Run {run.id} is of a named model, and this one is not.", START_AGAIN)
    record = ModelRecord(request, store)
    started = datetime.fromisoformat(run.created).timestamp() + 1  # It was rounded down.
    if run.plan.has_model_record:
        _check_options(run, cases, record.load(run.id, started))
        record.check_files_here()
    else:
        ours, theirs = request.settings(), run.settings
        names = {*ours, *theirs} - MAY_CHANGE - {"matmul_precision"}  # The model sets that one.
        _check_options(run, cases, sorted(x for x in names if ours.get(x) != theirs.get(x)))
        unchanged = files_proved_unchanged(request.model, run.id, run.plan.fingerprint, started)
        record.adopt(run.id, started, unchanged)
    return record


def _check_options(run: Profile, cases: Sequence[CaseName], differing: Sequence[str]) -> None:
    assert run.plan
    titles = run.plan.titles | dict(cases)
    unshared = {case.key for case in cases} ^ set(run.plan.keys)
    if of_the_model := [_OF_THE_MODEL[name] for name in differing if name in _OF_THE_MODEL]:
        refuse_to_resume(str(run.id), of_the_model)
    if differing:
        what = f"{first_few(differing)} differ"
    elif unmatched := sorted(titles.get(key, key) for key in unshared):
        what = f"only one of them has {first_few(unmatched)}"
    else:
        return
    raise RequestError(
        f"These options differ from those of run {run.id}: {what}.",
        "Give the options that the run had. A run in one place may also take a new --on.",
    )


def difference_from_saved(
    variant: Variant, case: Case, model: ModelFacts, saved: Sequence[tuple[Variant, Case]]
) -> str | None:
    """Holds a new case and its model to the saved cases' own rows, which every run has."""
    if not case.is_built:
        return None
    saved = [(its, x) for its, x in saved if x.runtime == case.runtime and x.is_built]
    counts = [
        parameters_of(each)
        for its_variant, each in saved
        if each.size == case.size and its_variant.arg_texts == variant.arg_texts
    ]
    if counts and parameters_of(case) not in counts:
        return figure_difference("parameters", parameters_of(case), counts[0])
    traced = model.programs.get(repr(variant))
    if not traced or traced.flops != flops_of(case):
        return None  # This back end's rows have other FLOPs than the traced program.
    for its_variant, each in saved:
        program = model.programs.get(repr(its_variant))
        if not program or (each.quantize, each.devices) != (case.quantize, case.devices):
            continue
        is_exact = all(case.versions.get(x) == each.versions.get(x) for x in ("jax", "flax"))
        if difference := flops_difference(program.flops, flops_of(each), is_exact):
            return difference
    return None
