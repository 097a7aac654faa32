"""Gives a traced model its backward pass: the pass of --backward, or the model's own."""

from dataclasses import replace

from jaxprof.errors import RequestError, first_line
from jaxprof.graph.control_flow import open_control_flow
from jaxprof.graph.gradient import gradient_of
from jaxprof.graph.op_flops import is_float
from jaxprof.graph.train_step import cut_train_step, hidden_gradient, takes_gradient, trains
from jaxprof.results.profile import Notice
from jaxprof.sources.catalog import BUILT_INS
from jaxprof.sources.frameworks.modes import ModeSwitch
from jaxprof.sources.model import mode_name
from jaxprof.sources.notation import TRAINING_SWITCHES
from jaxprof.sources.tracing.departures import departure
from jaxprof.sources.tracing.tracer import TracedModel


def with_passes(traced: TracedModel, backward: bool, switch: ModeSwitch | None) -> TracedModel:
    """Splits a training step into its passes, or adds the backward pass of --backward."""
    graph, parameters = traced.graph, traced.parameters()
    if hidden_gradient(graph) and trains(graph, parameters):
        traced = replace(_open_control_flow(traced), is_train_step=True)
        if not (holder := hidden_gradient(traced.graph)):
            return traced
        message = f"{traced.name} takes its gradient inside a {holder}, which is a single row."
        notice = Notice("hidden-gradient", message, f"Profile the function that the {holder} runs.")
        return replace(traced, warnings=[*traced.warnings, notice])
    if takes_gradient(graph) and (trains(graph, parameters) or not backward):
        return _open_control_flow(
            replace(traced, graph=cut_train_step(graph, parameters), is_train_step=True)
        )
    # An argument that the model's layers overrule is not what sets the mode.
    if switch and traced.layers_mode in (None, mode_name(switch.is_training)):
        model = replace(traced.model, mode=mode_name(switch.is_training))
        traced = replace(traced, model=model, switch=switch)
    if backward:
        traced = _differentiate(_with_backward_mode(traced))
    return _open_control_flow(traced)


def _open_control_flow(traced: TracedModel) -> TracedModel:
    graph = open_control_flow(traced.graph, traced.parameters())
    return replace(traced, graph=graph, unopened_graph=traced.graph)


def _with_backward_mode(traced: TracedModel) -> TracedModel:
    if traced.switch and not traced.switch.is_training:
        name = traced.switch.name
        message = (
            "The backward pass is that of inference mode, with no dropout or batch statistics."
        )
        advice = f"For training mode, pass --call-arg {name}={TRAINING_SWITCHES[name]}."
        warning = Notice("inference-mode", message, advice)
        return replace(traced, warnings=[*traced.warnings, warning])
    if traced.name in BUILT_INS:
        return replace(traced, model=replace(traced.model, mode="training"))
    return traced


def _differentiate(traced: TracedModel) -> TracedModel:
    graph, warnings = traced.graph, traced.warnings
    read, returned = set(graph.whole.inputs), set(graph.block.outputs[: traced.output_count])
    outputs = [value for value in graph.whole.outputs if value in returned and is_float(value)]
    variables = [value for value in traced.parameters() if value in read and is_float(value)]
    if not variables:
        variables = [v for v in graph.whole.inputs if is_float(v) and not v.weights]
        message = f"{traced.name} has no parameters, so the gradients are those of its inputs."
        warnings = [*warnings, Notice("no-parameters", message, "Check the header's inputs.")]
    if not (outputs and variables):
        lacks = "returns" if variables else "takes"
        raise RequestError(
            f"{traced.name} {lacks} no floating-point array, so it has no gradient.",
            "Drop --backward, or profile the part of it that is trained.",
        )
    try:
        gradient = gradient_of(graph, outputs, variables)
    except Exception as error:  # A derivative rule may be the user's own code.
        raise RequestError(
            f"JAX cannot differentiate {traced.name}: {first_line(error)}",
            "Check that jax.grad works on it, or drop --backward.",
        ) from error
    if gradient is None:
        raise RequestError(
            f"No gradient flows from the output of {traced.name} to its parameters.",
            "Look for a stop_gradient or an argmax at its end, or drop --backward.",
        )
    if graph.whole.donated:
        message = (
            "The gradient of --backward donates nothing, so it copies the state that it updates."
        )
        warnings = [*warnings, departure("donation", message, "Profile your own training step.")]
    return replace(
        traced, graph=gradient, cotangents=len(outputs), forward_graph=graph, warnings=warnings
    )
