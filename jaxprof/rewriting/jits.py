"""What `tuned` needs of a jit, beyond `jax.jit`."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

Function = Callable[..., Any]


def nestable(jit: Callable[..., Function], function: Function, **options: Any) -> Function:
    """`jit(function, **options)`, which may also be called inside another jit or a gradient."""
    outermost = jit(function, **options)

    @functools.wraps(outermost)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return outermost(*args, **kwargs)
        except ValueError as error:
            if "top-level" not in str(error):
                raise
        message = "Only the outermost jit has compiler options, so this call runs without them."
        warnings.warn(f"{message} For the whole gain, tune the outer function.", stacklevel=2)
        return inner(*args, **kwargs)

    inner = jit(function, **options | {"compiler_options": None})
    vars(call).update({x: getattr(outermost, x) for x in ("lower", "trace") if hasattr(inner, x)})
    return call


def without_lost_updates(function: Function) -> Function:
    """A jit would silently drop what a function writes into its NNX arguments."""

    def nnx_variables(tree: Any) -> list[Any]:
        leaves = jax.tree.leaves(tree, lambda x: hasattr(x, "get_metadata"))
        return [leaf for leaf in leaves if hasattr(leaf, "get_metadata")]

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        given = nnx_variables((args, kwargs))
        before = jax.tree.leaves(given)
        results = function(*args, **kwargs)
        known = set(map(id, jax.tree.leaves((before, nnx_variables(results)))))
        if not known.issuperset(map(id, jax.tree.leaves(given))):
            raise TypeError(
                "This function updates NNX variables in place, and the one that was tuned did not. "
                "Put the model in the mode that was tuned, or run `jaxprof tune` on this function."
            )
        return results

    return call


@jax.tree_util.register_static
@dataclass(frozen=True)
class Unjitted:
    """A Python value that passes through a jit as it is."""

    value: Any
    kind: type | None = None  # 1 and 1.0 are equal, but may give other programs.


def places_of(function: Function, numbers: Any, names: Any) -> set[str]:
    """The arguments that a jit's `argnums` and `argnames` mean, both by position and by name."""
    own = inspect.signature(function).parameters.values()
    positional = [each.name for each in own if each.kind <= each.POSITIONAL_OR_KEYWORD]
    given = {str(at if at >= 0 else at + len(positional)) for at in jax.tree.leaves(numbers)}
    given.update(jax.tree.leaves(names))
    pairs = ({str(at), name} for at, name in enumerate(positional))
    return given.union(*(pair for pair in pairs if pair & given))


def nnx_jit(
    function: Function,
    transform: Callable[[Function], Function] = lambda function: function,
    *,
    static_argnums: Any = (),
    static_argnames: Any = (),
    donate_argnums: Any = (),
    donate_argnames: Any = (),
    compiler_options: Any = None,
) -> Function:
    """Updates NNX objects in place as `nnx.jit` does, and also takes compiler options."""
    from flax import nnx

    static = places_of(function, static_argnums, static_argnames)
    donated_places = places_of(function, donate_argnums, donate_argnames)

    def is_object(node: Any) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    def holds_objects(argument: Any) -> bool:
        leaves = jax.tree.leaves(argument, lambda x: is_object(x) or isinstance(x, nnx.State))
        return any(map(is_object, leaves))

    def identities(node: Any) -> list[int]:
        return list(map(id, jax.tree.leaves(node)))

    def settings(nodes: dict[Any, Any]) -> set[tuple[Any, str, Any]]:
        """The modules' plain attributes, such as those that `model.eval()` sets."""
        modules = [(path, x) for path, x in nodes.items() if isinstance(x, nnx.Pytree)]
        found = [(path, *item) for path, module in modules for item in vars(module).items()]
        return {each for each in found if isinstance(each[2], int | float | str | None)}

    def pure(graphdef: Any, donated: Any, kept: Any) -> Any:
        """Each of the last two has the objects' state and the other arguments, by their places."""
        objects = nnx.merge(graphdef, donated[0], kept[0], copy=True)
        others = {**donated[1], **kept[1]}
        given = {at: x.value if at in static else x for at, x in others.items()} | objects
        nodes = {path: node for path, node in nnx.iter_graph(objects) if is_object(node)}
        before = {path: identities(node) for path, node in nnx.to_flat_state(kept[0])}
        old_settings, paths = settings(nodes), {id(x): Unjitted(path) for path, x in nodes.items()}
        args = [given.pop(str(at)) for at in range(len(given)) if str(at) in given]
        output = function(*args, **given)
        # An object that was given is returned as its path, so that the caller gets its own back.
        output = jax.tree.map(lambda x: paths.get(id(x), x), output, is_leaf=is_object)
        # Returning the rest of the state too would copy the weights in every call.
        updated = nnx.state(objects, lambda path, node: identities(node) != before.get(path))
        return output, updated, Unjitted(frozenset(settings(nodes) - old_settings))

    compiled = jax.jit(transform(pure), donate_argnums=1, compiler_options=compiler_options)
    # A function of plain trees needs none of the splitting, which takes Python's time.
    plain = jax.jit(
        transform(without_lost_updates(function)),
        static_argnums=[int(at) for at in static if at.isdigit()],
        static_argnames=[at for at in static if not at.isdigit()],
        donate_argnums=[int(at) for at in donated_places if at.isdigit()],
        donate_argnames=[at for at in donated_places if not at.isdigit()],
        compiler_options=compiler_options,
    )

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not holds_objects((args, kwargs)):
            return plain(*args, **kwargs)
        given = {str(at): x for at, x in enumerate(args)} | kwargs
        given |= {at: Unjitted(x, type(x)) for at, x in given.items() if at in static}
        objects = {at: x for at, x in given.items() if holds_objects(x)}
        graphdef, state = nnx.split(objects)
        donated: Any = nnx.State({}), {}
        kept: Any = nnx.State({}), {}
        for at, argument in given.items():
            own_state, others = donated if at in donated_places else kept
            if at not in objects:
                others[at] = argument
            elif at in state:
                own_state[at] = state[at]
        output, updated, new_settings = compiled(graphdef, donated, kept)
        nnx.update(objects, updated)
        nodes = functools.cache(lambda: dict(nnx.iter_graph(objects)))
        for path, name, value in new_settings.value:
            setattr(nodes()[path], name, value)
        leaves, structure = jax.tree.flatten(output, lambda x: isinstance(x, Unjitted))
        leaves = [nodes()[x.value] if isinstance(x, Unjitted) else x for x in leaves]
        return jax.tree.unflatten(structure, leaves)

    vars(call).update(lower=plain.lower, trace=plain.trace)
    return call


def donating_filter_jit(
    function: Function, donate_argnums: Sequence[int], **options: Any
) -> Function:
    """Equinox's `filter_jit`, which by itself cannot donate chosen arguments."""
    import equinox

    def regrouped(kept: tuple[dict[int, Any], Any], donated: dict[int, Any]) -> Any:
        args = kept[0] | donated
        return function(*(args[at] for at in sorted(args)), **kept[1])

    compiled = equinox.filter_jit(regrouped, donate="all-except-first", **options)

    def call(*args: Any, **kwargs: Any) -> Any:
        kept = {at: x for at, x in enumerate(args) if at not in donate_argnums}
        return compiled((kept, kwargs), {at: x for at, x in enumerate(args) if at not in kept})

    return call


def untuned(function: Any) -> Any:
    """The function that `tuned` rewrote, or None if `function` did not come from `tuned`."""
    inner = inspect.unwrap(function, stop=lambda each: hasattr(each, "untuned"))
    return getattr(inner, "untuned", None)
