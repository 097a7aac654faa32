"""Makes the outline of a traced model, for XLA's experiments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax

from jaxprof.backends.xla.devices import Device
from jaxprof.errors import first_line
from jaxprof.graph import internals, primitives
from jaxprof.graph.ops import Value
from jaxprof.graph.rewrite_sites import RewriteSite, SiteKey, find_sites, layers_with_work_on
from jaxprof.rewriting.engine import IN_A_LOOP
from jaxprof.sources.tracing.call_arguments import arguments_sharing_arrays, call_arguments
from jaxprof.sources.tracing.carried_state import arrays_of
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.tuning.bench import Trial
from jaxprof.tuning.xla.calling_convention import convention_of, held_params
from jaxprof.tuning.xla.lines_to_paste import CallingConvention
from jaxprof.tuning.xla.outline import RuleSite, XlaOutline
from jaxprof.tuning.xla.reference import Reference
from jaxprof.tuning.xla.sites import SiteFinder


@dataclass(frozen=True)
class RuleTargets:
    """What the bench keeps for the rules, since it cannot be sent to the experiments."""

    sites: Mapping[SiteKey, RewriteSite]
    fixed_weights: Sequence[int]  # the places of their arrays in `arrays_of`


def build_outline(
    traced: TracedModel,
    device: Device,
    original: Trial,
    reference: Reference,
    checked_batch: int | None,
) -> tuple[XlaOutline, RuleTargets]:
    sites, calling = SiteFinder(traced), convention_of(traced)
    position, weights = _fixed_weights(traced, calling, reference)
    rules_failure = None
    try:
        found = find_sites(traced.graph, device.platform, weights)
        with_weights_work = layers_with_work_on(traced.graph, weights)
    except Exception as error:  # The other experiments can still be tried.
        found, with_weights_work, rules_failure = [], [], first_line(error)
    comparability = reference.comparability
    if calling.makes_state:  # Only the first call is checked, and errors build up in later ones.
        reason = "the model makes its state in its first call; give it variables that hold it"
        comparability = replace(comparability, for_lower_precision=reason)
    outline = XlaOutline(
        original=original,
        rounding=reference.rounding,
        random=traced.random,
        comparability=comparability,
        checked_batch=checked_batch,
        platform=device.platform,
        calling=calling,
        compiler_options=dict(traced.graph.compiler_options),
        has_exact_products=_has_exact_products(traced),
        layers=sites.layers(),
        blocks=list(sites.blocks()),
        scans=list(sites.scans()),
        donatable=_donatable(traced, calling, reference),
        rule_sites=list(map(_rule_site, found)),
        fixed_weights=position,
        layers_with_weights_work=[x.label for x in with_weights_work],
        rules_failure=rules_failure,
        measured_with=f"jax {jax.__version__} on a {device.platform.upper()}",
    )
    places = [at for at, value in enumerate(arrays_of(traced.graph)) if value in weights]
    return outline, RuleTargets({site.key: site for site in found}, places)


def _rule_site(site: RewriteSite) -> RuleSite:
    labels = dict.fromkeys(layer.label for place in site.places for layer in place)
    calls = sum(place[-1].calls if place else 1 for place in site.places)
    return RuleSite(
        *site.key,
        site.key[0].removesuffix(IN_A_LOOP),
        site.kind,
        tuple(site.matches),
        tuple(labels),
        len(site.places),
        calls,
    )


def _fixed_weights(
    traced: TracedModel, calling: CallingConvention, reference: Reference
) -> tuple[int | None, set[Value]]:
    """The argument whose weights can be prepared, and its arrays. A call must not change them."""
    is_training = traced.is_train_step or calling.is_gradient
    if is_training or calling.makes_state or any(each.is_nnx for each in calling.parameters):
        return None, set()
    graph = traced.graph
    changed = {arrays_of(graph)[at] for at in reference.state.successors}
    changed.update(graph.whole.input_output_aliases)
    holders = {x.position: list(x.values) for x in call_arguments(traced) if x.holds_weights}
    if not calling.function:
        if calling.updates_state or (calling.has_state and calling.framework != "nnx"):
            return None, set()
        holders = {0: graph.block.inputs[: len(traced.model.weights.items)] or held_params(traced)}
    fixed = {at: values for at, values in holders.items() if values and changed.isdisjoint(values)}
    position = max(fixed, key=lambda at: sum(x.nbytes for x in fixed[at]), default=None)
    return position, set(fixed.get(position, ()))


def _donatable(
    traced: TracedModel, calling: CallingConvention, reference: Reference
) -> dict[int, str]:
    """--backward has no step of the user's. A `filter_jit` that donates has chosen already."""
    if not calling.function or calling.is_gradient or calling.filter_donate not in (None, "none"):
        return {}
    left_alone = {*calling.donated, *arguments_sharing_arrays(traced)}
    replaced = reference.state.replaced
    return {at: calling.parameters[at].name for at in replaced if at not in left_alone}


def _has_exact_products(traced: TracedModel) -> bool:
    return any(
        "HIGH" in str(equation.params["precision"])
        for op in traced.graph.whole.ops
        for equation in internals.nested_equations(op.equation)
        if equation.primitive.name in primitives.CONTRACTIONS
    )
