"""Does the work that depends only on the weights once, ahead of the calls."""

import functools
import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxprof.rewriting.engine import (
    arrays_in,
    rewrite,
    rewritten,
    simplified,
    trace_call,
    without_unused,
)
from jaxprof.rewriting.loops import scan_like, scan_parts
from jaxprof.rewriting.program import Atom, Equation, Finder, Jaxpr, Match, Program, variables
from jaxprof.rewriting.recomputing import is_repeatable

# A result is stored if it has at most so many times as many values as the weights that make it.
MOST_GROWTH = 4
# These cost nothing in a call, so their results are not worth a second copy of a weight.
FREE_OF_COST = ("reshape", "squeeze", "broadcast_in_dim", "copy", "stop_gradient")


class Prepared(NamedTuple):
    """What `prepare` makes of the weights. A tuned function takes it in their place."""

    weights: list[Any]  # the leaves
    stored: list[Any]
    recipe: "Recipe"


@jax.tree_util.register_static
class Recipe:
    """How `Prepared.stored` was made. A call that would need other arrays uses the weights."""

    def __init__(self, structure: Any, digest: str) -> None:
        self.structure, self.digest = structure, digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, Recipe) and vars(other) == vars(self))


def made_of_weights(jaxpr: Jaxpr, weights: Collection[Atom]) -> set[Atom]:
    """The weights, and the values that only weights and constants go into, in loops' bodies too."""
    found, constants = set(weights), set[Atom]()
    for equation in jaxpr.eqns:
        for body, own in weights_in_loop(equation, found.__contains__):
            found.update(made_of_weights(body, list(own)))
        operands = variables(equation.invars)
        if not all(x in found or x in constants for x in operands):
            continue
        if is_repeatable(equation) and not holds_arrays(equation):
            if constants.issuperset(operands):
                constants.update(equation.outvars)
            else:
                most = MOST_GROWTH * sum(x.aval.size for x in operands if x in found)
                found.update(x for x in equation.outvars if x.aval.size <= most)
    return found


def holds_arrays(equation: Equation) -> bool:
    """Whether an equation has constants of its own, whose values a digest would not cover."""
    literals: list[Any] = [x.aval for x in equation.invars if isinstance(x, core.Literal)]
    if any(x.shape or not isinstance(x.dtype, np.dtype) for x in literals):
        return True
    bodies = core.jaxprs_in_params(equation.params)
    return any(body.constvars or any(map(holds_arrays, body.eqns)) for body in bodies)


def weights_in_loop(
    loop: Equation, is_weight: Callable[[Atom], bool]
) -> list[tuple[Jaxpr, dict[Atom, int]]]:
    """A loop's body with its constant weights, then with those of which a scan takes slices.

    Each weight is a variable of the body, with its place among the loop's operands.
    """
    places = range(len(loop.invars))
    if loop.primitive.name == "scan" and not loop.effects:
        body, start = loop.params["jaxpr"], 0
        constant, _, stacked = scan_parts(loop, places)
    elif loop.primitive.name == "while" and not loop.effects:
        if loop.params["cond_jaxpr"].out_avals[0].shape:  # Under vmap, each row has its own end.
            return []
        body, start = loop.params["body_jaxpr"], loop.params["cond_nconsts"]
        constant, stacked = list(places[start : start + loop.params["body_nconsts"]]), []
    else:
        return []  # Work is not taken out of a branch, a remat or a shard_map.
    body = getattr(body, "jaxpr", body)
    given = [at for at in places if isinstance(loop.invars[at], core.Var)]
    known = {at for at in given if is_weight(loop.invars[at])}
    parts = constant, stacked
    return [(body, {body.invars[at - start]: at for at in part if at in known}) for part in parts]


def hoisted_from_loop(loop: Equation, program: Program) -> Match | None:
    """Moves a body's work on weights to before its loop, from where it can be done ahead."""
    if not (parts := weights_in_loop(loop, program.is_prepared)):
        return None
    (body, constant), (_, stacked) = parts
    once, rest = separated(body, list(constant))
    for_slices, rest = separated(rest, list(stacked))
    if not (once.outvars or for_slices.outvars) or body.constvars:
        return None

    def compute(*arrays: Any) -> Any:
        fixed = jax.core.eval_jaxpr(once, [], *(arrays[at] for at in constant.values()))
        if loop.primitive.name == "while":
            start = loop.params["cond_nconsts"]
            stop = start + loop.params["body_nconsts"]
            test = core.jaxpr_as_fun(loop.params["cond_jaxpr"])
            return jax.lax.while_loop(
                lambda carry: test(*arrays[:start], *carry)[0],
                lambda carry: jax.core.eval_jaxpr(rest, [], *arrays[start:stop], *carry, *fixed),
                list(arrays[stop:]),
            )
        constants, first_carry, inputs = scan_parts(loop, arrays)

        def step(carry: Any, slices: Any) -> Any:
            operands = [*constants, *carry, *slices[0], *fixed, *slices[1]]
            results = jax.core.eval_jaxpr(rest, [], *operands)
            return results[: len(carry)], results[len(carry) :]

        def prepare_slices(_: None, slices: Any) -> Any:
            return None, jax.core.eval_jaxpr(for_slices, [], *slices)

        stacks = scan_like(loop, prepare_slices, None, [arrays[at] for at in stacked.values()])[1]
        return scan_like(loop, step, first_carry, (inputs, stacks))

    return Match("loop", "", (), loop.invars, loop.outvars, compute, states_shardings=True)


def rewrite_prepared(jaxpr: Jaxpr, weights: Collection[Atom], find: Finder) -> Jaxpr:
    """As `rewrite`, for rules that ask which values are prepared."""
    # The first pass only inlines the jits in loops' bodies, whose variables are then known.
    jaxpr = rewrite(simplified(jaxpr), lambda *_: None)
    return rewrite(jaxpr, find, prepared=made_of_weights(jaxpr, weights))


def split(jaxpr: Jaxpr, weights: Sequence[Atom], find: Finder) -> tuple[Jaxpr, Jaxpr]:
    """Rewrites a jaxpr, and gives the part that runs ahead and the part that each call runs.

    The first takes `weights`. The second takes the jaxpr's own arguments, then the first's results.
    """
    jaxpr = rewrite_prepared(jaxpr, weights, find)
    return separated(rewrite_prepared(jaxpr, weights, hoisted_from_loop), weights)


def separated(jaxpr: Jaxpr, weights: Sequence[Atom]) -> tuple[Jaxpr, Jaxpr]:
    """The two parts that `split` gives, of a jaxpr as it is."""
    ahead = made_of_weights(jaxpr, weights)
    needed, stored, each_call = set(variables(jaxpr.outvars)), [], []
    for equation in reversed(jaxpr.eqns):
        wanted = [x for x in equation.outvars if x in needed]
        if wanted and ahead.issuperset(wanted) and equation.primitive.name not in FREE_OF_COST:
            stored += wanted
        elif wanted or equation.effects:
            each_call.append(equation)
            needed.update(variables(equation.invars))
    first = jaxpr.replace(
        constvars=[],
        invars=list(weights),
        outvars=stored,
        eqns=[each for each in jaxpr.eqns if not each.effects],
        effects=core.no_effects,
    )
    second = jaxpr.replace(invars=[*jaxpr.invars, *stored], eqns=each_call[::-1])
    return without_unused(first), second


def split_call(
    function: Callable[..., Any], find: Finder, position: int, args: Any, kwargs: Any
) -> tuple[Callable[[], list[Any]], str, Callable[[Sequence[Any]], Any]]:
    """Gives the work ahead, a digest of that work, and the rest of the call."""
    closed, arrays, restore = trace_call(function, args, kwargs)
    leaves, start = jax.tree.leaves(args[position]), len(arrays_in(args[:position])[0])
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
    # Whether a Python number among the weights is traced depends on the jit, so it is left out.
    weights = {
        at: x
        for at, x in zip(places, closed.jaxpr.invars[start:], strict=False)
        if x.aval.shape or not x.aval.weak_type
    }
    first, second = split(closed.jaxpr, list(weights.values()), find)
    return (
        lambda: jax.core.eval_jaxpr(first, [], *(leaves[at] for at in weights)),
        hashlib.sha256(f"{list(weights)} {first}".encode()).hexdigest(),
        lambda stored: restore(jax.core.eval_jaxpr(second, closed.consts, *arrays, *stored)),
    )


def prepared_weights(
    function: Callable[..., Any], find: Finder, position: int, args: Any, kwargs: Any
) -> Prepared:
    """Prepares `args[position]`. Of the other arguments, only the shapes count."""

    def as_array(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.numpy.zeros_like(leaf)
        # A NumPy array could be changed in place afterwards, so it is copied.
        return jax.numpy.array(leaf) if isinstance(leaf, np.ndarray | np.number) else leaf

    args, kwargs = jax.tree.map(as_array, (args, kwargs))
    arrays, with_arrays = arrays_in((args, kwargs))
    digests = []

    def ahead(*arrays: Any) -> list[Any]:
        work, digest, _ = split_call(function, find, position, *with_arrays(arrays))
        digests.append(digest)
        return work()

    stored = jax.jit(ahead)(*arrays)
    weights, structure = jax.tree.flatten(args[position])
    return Prepared(weights, stored, Recipe(structure, digests[0]))


@jax.custom_jvp
def without_gradient(stored: list[Any]) -> list[Any]:
    return stored


@without_gradient.defjvp
def refuse_gradient(primals: Any, tangents: Any) -> Any:
    """The gradient would end at the stored arrays, and that of the weights would be zero."""
    raise TypeError("Prepared weights have no gradient. Pass the weights themselves.")


def taking_prepared(
    function: Callable[..., Any], find: Finder, position: int
) -> Callable[..., Any]:
    """`function` with its matches replaced. `args[position]` may be weights, or a `Prepared`."""

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        given = args[position] if position < len(args) else None
        if not isinstance(given, Prepared):
            return rewritten(function, find)(*args, **kwargs)
        weights = jax.tree.unflatten(given.recipe.structure, given.weights)
        args = (*args[:position], weights, *args[position + 1 :])
        _, digest, rest = split_call(function, find, position, args, kwargs)
        if digest == given.recipe.digest:
            return rest(without_gradient(given.stored))
        return rewritten(function, find)(*args, **kwargs)

    return call
