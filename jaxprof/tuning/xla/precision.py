"""bfloat16 and lower matmul precisions, for the whole model or for the layers that gain."""

import ast
from collections import Counter
from collections.abc import Mapping, Sequence

from jaxprof.errors import first_few
from jaxprof.tuning.change import Change
from jaxprof.tuning.search import Search
from jaxprof.tuning.source_code import JAX, JNP, Edit, SourceSite
from jaxprof.tuning.xla.outline import DTYPE, PRECISION, XlaOutline

NAME = "precision"
_BFLOAT16_PRODUCTS = "BF16_BF16_F32"
_WHY = "bfloat16 halves the bytes, and has faster matmuls on GPUs, TPUs and some CPUs."


def run(search: Search[XlaOutline]) -> None:
    if search.limits.max_error is None:
        return search.leave_out("it changes results, so it needs --max-error, as in 1%")
    if search.case.dtype != "float32":
        return search.leave_out("the model does not compute in float32")
    if reason := search.outline.comparability.obstacle_to_lower_precision:
        return search.leave_out(f"its error could not be measured, since {reason}")
    changes = []
    if search.outline.calling.is_gradient:
        search.leave_out(
            "bfloat16 weights can lose an optimizer's updates, which --backward does not run. "
            "Tune your training step to try them"
        )
    else:
        words = "bfloat16 weights and inputs"
        changes.append(Change(words, _WHY, settings={DTYPE: "bfloat16"}, is_for_memory=True))
    words = "bfloat16 matmuls, summed in float32"
    changes.append(Change(words, _WHY, settings={PRECISION: _BFLOAT16_PRODUCTS}))
    if search.outline.has_exact_products and search.outline.platform != "cpu":
        why = "The default is TF32 on a GPU, and bfloat16 on a TPU."
        changes.append(Change("the default matmul precision", why, settings={PRECISION: "default"}))
    gains: Counter[str] = Counter()
    for change in changes:
        gains |= Counter(search.attempt(change).candidate.gains_ms)
    _try_some_layers(search, gains)


def _try_some_layers(search: Search[XlaOutline], gains: Mapping[str, float]) -> None:
    """Tries the layers that gain most, and then ever fewer, until the error is within its limit."""
    layers, sites = _layers_by_gain(search, gains), search.outline.layers
    if shared := [name for name in layers if name in sites and sites[name].other_caller]:
        caller = sites[shared[0]].other_caller
        search.leave_out(f"bfloat16 in {first_few(shared)} would also change what {caller} gets")
        layers = [name for name in layers if name not in shared]
    while layers and (some := in_bfloat16(search.outline, layers)):
        trial = search.attempt(some).trial
        if not trial or search.is_accurate(trial):
            return
        layers = layers[: len(layers) // 2]


def _layers_by_gain(search: Search[XlaOutline], gains: Mapping[str, float]) -> list[str]:
    rows = [row for row in search.case.rows if row.mnk and row.label in gains]
    return list(dict.fromkeys(row.layer for row in sorted(rows, key=lambda row: -gains[row.label])))


def in_bfloat16(outline: XlaOutline, layers: Sequence[str]) -> Change | None:
    """One line may make several layers, which then all change."""
    found = (outline.layers[name] for name in layers if name in outline.layers)
    chosen = {each for each in found if not each.other_caller}
    edits = [edit for each in chosen for edit in _bfloat16_edits(each.site, each.framework)]
    names = [name for name, each in outline.layers.items() if each in chosen]
    return Change(f"bfloat16 in {first_few(names)}", _WHY, edits=edits) if edits else None


def _bfloat16_edits(site: SourceSite, framework: str | None) -> list[Edit]:
    """A Linen layer that is made where it is called gets a dtype, which convolutions heed too."""
    node = site.node
    maker = node.func if framework == "linen" and isinstance(node, ast.Call) else None
    # A dtype that is already passed on is the caller's to choose.
    if isinstance(maker, ast.Call) and not any(x.arg in ("dtype", None) for x in maker.keywords):
        typed = site.at(maker).set_keyword("dtype", "jnp.bfloat16", JNP)
        return [*typed, *site.wrap("", ".astype(jnp.float32)")]
    return site.wrap(f'jax.default_matmul_precision("{_BFLOAT16_PRODUCTS}")(lambda: ', ")()", JAX)
