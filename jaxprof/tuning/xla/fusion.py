"""Puts barriers between layers whose shared kernel is slower than they are apart."""

import ast
import math
import re
from collections.abc import Sequence

from jaxprof.analysis.fusion import SlowFusion, slow_fusions
from jaxprof.errors import first_few
from jaxprof.reports import units
from jaxprof.tuning.change import Change
from jaxprof.tuning.search import Search
from jaxprof.tuning.source_code import JAX, Edit
from jaxprof.tuning.xla.outline import LayerSite, XlaOutline

NAME = "fusion"
_JAX_FUNCTION = re.compile(r"(jax|jnp|lax|nn|nnx|linen)(\.\w+)+")


def share_at_stake(search: Search[XlaOutline]) -> float:
    lost_ms = sum(each.loss_ms for each in slow_fusions(search.case))
    return lost_ms / (search.case.model_ms or math.inf)


def run(search: Search[XlaOutline]) -> None:
    if not (fusions := slow_fusions(search.case)):
        return search.leave_out("no fused kernel was found to be slower than its layers unfused")
    changes = [barriers(search.outline, each) for each in (fusions, fusions[:1])]
    if not any(changes):
        search.leave_out("the fused layers' lines were not found, or other code runs them too")
    for change in filter(None, changes):
        search.attempt(change)


def barriers(outline: XlaOutline, fusions: Sequence[SlowFusion]) -> Change | None:
    edits: dict[str, list[Edit]] = {}
    for fusion in fusions:
        heavy = [row for row in fusion.rows if row.mnk]
        # Several products get a barrier before each. Otherwise a barrier follows each layer.
        goes_before = len(heavy) > 1
        for row in heavy if goes_before else fusion.rows[:-1]:
            if (found := outline.layers.get(row.layer)) and _holds_for_all_callers(found):
                edits[row.layer] = _barrier(found, goes_before)
    if not edits:
        return None
    fused = sum(fusion.time_ms for fusion in fusions)
    apart = sum(fusion.apart_ms for fusion in fusions)
    return Change(
        f"barriers at {first_few(list(edits))}",
        f"These layers take {units.duration(fused)} fused, and {units.duration(apart)} unfused.",
        compiler_options=outline.options_to_keep_barriers(),
        edits=[edit for own in edits.values() for edit in own],
    )


def _holds_for_all_callers(layer: LayerSite) -> bool:
    """Another caller may give the line NumPy's arrays or numbers, which a barrier would convert."""
    node = layer.site.node
    calls_jax = isinstance(node, ast.Call) and _JAX_FUNCTION.fullmatch(ast.unparse(node.func))
    return bool(layer.framework or calls_jax or not layer.other_caller)


def _barrier(layer: LayerSite, goes_before: bool) -> list[Edit]:
    """A barrier before a heavy layer leaves that layer fused with the activation after it."""
    site, node = layer.site, layer.site.node
    if goes_before and layer.framework and isinstance(node, ast.Call) and node.args:
        argument = site.at(node.args[0])
        # A tuple that is an argument has brackets of its own.
        if argument.can_be_wrapped or isinstance(argument.node, ast.Tuple):
            site = argument
    return site.wrap("jax.lax.optimization_barrier(", ")", JAX)
