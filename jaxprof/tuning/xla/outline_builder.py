"""Makes the outline of a traced model, for XLA's experiments."""

from dataclasses import replace

from jaxprof.backends.xla.devices import Device
from jaxprof.graph import internals, primitives
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.tuning.bench import Trial
from jaxprof.tuning.xla.arguments import arguments_sharing_arrays
from jaxprof.tuning.xla.calling_convention import convention_of
from jaxprof.tuning.xla.lines_to_paste import CallingConvention
from jaxprof.tuning.xla.outline import XlaOutline
from jaxprof.tuning.xla.reference import Reference
from jaxprof.tuning.xla.sites import SiteFinder


def build_outline(
    traced: TracedModel,
    device: Device,
    original: Trial,
    reference: Reference,
    checked_batch: int | None,
) -> XlaOutline:
    sites, calling = SiteFinder(traced), convention_of(traced)
    comparability = reference.comparability
    if calling.makes_state:  # Only the first call is checked, and errors build up in later ones.
        reason = "the model makes its state in its first call; give it variables that hold it"
        comparability = replace(comparability, for_lower_precision=reason)
    return XlaOutline(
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
    )


def _donatable(
    traced: TracedModel, calling: CallingConvention, reference: Reference
) -> dict[int, str]:
    """`filter_jit` cannot donate by position, and --backward has no step of the user's."""
    if not calling.function or calling.is_gradient or calling.filter_donate:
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
