"""Traces a taken call again, as its job traced it, and with none of its effects."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

from jaxprof.errors import RequestError, RunError
from jaxprof.job.tables.lasting_effects import tracing_again
from jaxprof.job.tables.twin_labels import check_same_operations
from jaxprof.job.taking.callbacks import replacing_callbacks
from jaxprof.job.taking.taken_call import TakenCall
from jaxprof.sources.model import Model
from jaxprof.sources.model_errors import ModelError
from jaxprof.sources.model_spec import Variant
from jaxprof.sources.tracing.batch_search import find_batch_axes
from jaxprof.sources.tracing.departures import departure
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.sources.tracing.variants import trace_call

_CALLBACKS = departure(
    "callbacks",
    "Its callbacks were not run, so that their side effects happen only in the job.",
    "Their time in Python is left out. `jaxprof run` measures the job with them.",
)


def trace_again(call: TakenCall, variant: Variant, backward: bool) -> TracedModel:
    if call.arguments.are_deleted:
        raise RunError(
            f"The job deleted or donated arrays of {call.name} after its call was taken.",
            "See what its `finally` blocks do with them.",
        )
    as_called = cache(partial(_trace, call, Variant(), backward and variant == Variant()))
    if (jaxpr := call.jobs_jaxpr()) is not None:
        _check(call, as_called(), jaxpr)
    if variant == Variant():
        return as_called()
    try:
        if variant.batch and not call.batch_axes and not as_called().is_one_example:
            call.batch_axes = find_batch_axes(
                as_called(),
                lambda axes, batch: _trace(replace(call, batch_axes=axes), Variant(batch), False),
            )
        return _trace(call, variant, backward)
    except RequestError as error:
        if variant.batch or variant.size:
            raise _cannot_be_resized(call, variant, error) from error.__cause__
        raise


def _trace(call: TakenCall, variant: Variant, backward: bool) -> TracedModel:
    arguments = call.arguments.on_devices()
    args, kwargs = arguments.skeleton.fill(arguments.arrays)
    with call.surroundings.entered(), tracing_again(), replacing_callbacks() as replaced:
        traced = trace_call(
            call.make_jitted(),
            args,
            kwargs,
            variant,
            is_backward=backward,
            name=call.name,
            variable=call.variable,
            is_inner_jit=call.is_inner_jit,
            batch_axes=call.batch_axes,
            shared_at_first=call.shared_at_first,
        )
    model = _with_keras_state(traced.model) if _is_keras(traced.source.function) else traced.model
    return replace(
        traced,
        model=replace(model, apply=_without_effects()(model.apply)),
        warnings=[*traced.warnings, _CALLBACKS] if replaced else traced.warnings,
    )


def _check(call: TakenCall, traced: TracedModel, jaxpr: Any) -> None:
    try:
        check_same_operations(jaxpr, traced.forward_graph or traced.graph)
    except RunError:
        raise RequestError(
            f"{call.name} gave different operations from the job's when it was retraced.",
            "It reads a variable that has changed since, or needs a `with` block that has "
            "ended. Make that an argument of the function, or set it inside the function.",
        ) from None
    call.jobs_jaxpr = lambda: None


def _cannot_be_resized(call: TakenCall, variant: Variant, error: RequestError) -> RequestError:
    what = "batch" if variant.batch else "size"
    where = "in the script's own arguments, after --"
    if isinstance(error, ModelError):
        return RequestError(
            f"{call.name} fixes its {what}, or takes only some values. {error.cause}",
            f"Make it read the {what} from its input's shape, or set the {what} {where}.",
        )
    cause = f"The {what} of {call.name} cannot be resized. {error.cause}"
    return RequestError(cause, f"Set the {what} {where}.")


def _is_keras(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("keras.")


def _with_keras_state(model: Model) -> Model:
    """Keras passes the parameters first, and all other variables in plain lists after them."""
    items = [
        weight if weight.path[:1] == ("0",) else replace(weight, collection="state")
        for weight in model.weights.items
    ]
    return replace(model, weights=replace(model.weights, items=items))


@contextmanager
def _without_effects() -> Iterator[None]:
    with tracing_again(), replacing_callbacks():
        yield
