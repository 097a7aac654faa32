"""Writes the lines to paste, which give the model a jit of its own with a change's settings.

The lines leave the user's own jit and JAX's global settings alone, so no other caller is affected.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxprof.results.tuning import MODULE_NAME

_WIDEST = 90
_CAST = """\
def cast(leaf):
    is_float = hasattr(leaf, "dtype") and jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating)
    return leaf.astype("{}") if is_float else leaf
"""
# An `Embed` notes its table's dtype when it is built, and would undo the cast.
_CAST_EMBEDDINGS = """\
for _, layer in nnx.iter_graph({}):
    if isinstance(layer, nnx.Embed) and layer.dtype == layer.param_dtype:
        layer.dtype = layer.embedding.dtype"""
# Returning the rest of the state too would copy the weights in every call.
_NNX_CHANGES = """\
def changes(old, objects):
    ids = lambda node: [id(leaf) for leaf in jax.tree.leaves(node)]
    before = {path: ids(node) for path, node in nnx.to_flat_state(old)}
    return nnx.state(objects, lambda path, node: ids(node) != before.get(path))
"""
_KERAS_BODY = """\
    pairs = [(model.variables[at], value) for at, value in values.items()]
    with keras.StatelessScope(pairs) as scope:
        before = [scope.get_current_value(variable) for variable, _ in pairs]
        output = {}
    after = [scope.get_current_value(variable) for variable, _ in pairs]
    return output, {{at: new for at, old, new in zip(values, before, after) if new is not old}}
"""
# The lines' own names, which the user's parameters must not hide.
OWN_NAMES = {
    *("graphdef", "donated", "kept", "objects", "merged", "changes", "call", "compiled", "apply"),
    *("output", "updated", "cast", "call_key", "prepared", "jax", "nnx", "eqx", "keras"),
}
# In place of a framework's name, for a model that is called as `model(x, params=model.params)`.
HOLDS_PARAMS = "holds params"
EACH_CALL = "# For each call:"


@dataclass(frozen=True)
class Parameter:
    name: str  # The name starts with a star if it stands for several arguments.
    keyword: str | None = None  # if the model takes the argument by keyword
    is_static: bool = False
    is_mapped: bool = True  # over the batch, by Equinox's vmap
    is_nnx: bool = False  # The argument has NNX modules or variables, which change in place.
    is_equinox_state: bool = False


@dataclass(frozen=True)
class CallingConvention:
    """How the user calls the model."""

    framework: str
    parameters: Sequence[Parameter]
    function: str | None = None  # the function's name; None for the method of a module
    is_unwrapped: bool = False  # The new jit takes the place of the function's own.
    own_name: str | None = None  # The function's `__name__`, which a variable's may not be.
    closes_over_weights: bool = False
    method: str = "__call__"  # For Linen this may be a function's name.
    keywords: Mapping[str, str] = field(default_factory=dict)  # constants, as they are written
    is_gradient: bool = False  # The gradient is that of --backward, and not the user's own.
    donated: tuple[int, ...] = ()
    filter_donate: str | None = None  # `donate` of `filter_jit`, if the arguments need that jit
    is_mapped: bool = False  # Equinox's model of one example, over a batch
    has_state: bool = False  # The model has state beside its weights, which a call may update.
    updates_state: bool = False  # The call that was measured updates that state.
    carried: Sequence[str] = ()  # the Linen collections that the next call needs
    makes_state: bool = False  # The first call adds variables, which later calls read.
    rngs: Sequence[str] = ()  # as in `Model.rngs`
    takes_rng: bool = False  # Haiku's `apply` has a parameter for a key, even if it needs none.
    has_embeddings: bool = False  # The model has an `nnx.Embed`.
    obstacle: str | None = None  # why a new jit would not be the program that was measured


@dataclass(frozen=True)
class JitSettings:
    compiler_options: Mapping[str, Any]
    donated: tuple[int, ...]
    matmul_precision: str | None
    uses_module: bool = False  # The emitted `tuned` makes the jit, and has the other settings.


def cast_lines(calling: CallingConvention, dtype: str) -> Iterator[str]:
    """The names are bound to copies, so other holders of the model keep its float32 weights."""
    yield _CAST.format(dtype)
    parameters = [each for each in calling.parameters if not each.is_static]
    names = [each.name.lstrip("*") for each in parameters if not each.is_nnx]
    objects = [each.name.lstrip("*") for each in parameters if each.is_nnx]
    if not calling.function and calling.framework == "nnx":
        objects = objects or ["model"]
    elif not calling.function and calling.framework != HOLDS_PARAMS:  # No dtype reaches those.
        names = [*_weights(calling), *names]
    if objects:
        yield f"graphdef, kept = nnx.split({_grouped(objects)})"
        yield f"{', '.join(objects)} = nnx.merge(graphdef, jax.tree.map(cast, kept))"
        if calling.has_embeddings:
            yield _CAST_EMBEDDINGS.format(_grouped(objects))
    if names:
        yield f"{', '.join(names)} = jax.tree.map(cast, {_grouped(names)})"
    yield "# Cast the inputs of later calls too."


def setup_lines(calling: CallingConvention) -> Iterator[str]:
    """What must come before the weights are cast."""
    if calling.framework == "keras" and not calling.function:
        yield "values = {at: variable.value for at, variable in enumerate(model.variables)}"
    if calling.framework == HOLDS_PARAMS:
        yield "params = model.params"


def jit_lines(calling: CallingConvention, settings: JitSettings) -> Iterator[str]:
    if calling.is_gradient:
        yield "# train_step is your function that takes the model's gradient, without its jit."
        yield "# If that jit has donated or static arguments, give this one the same."
    elif calling.function:
        yield f"# {calling.function} is the function that was tuned."
    if any(each.is_nnx for each in calling.parameters):
        yield from _nnx_lines(calling, settings)
    elif calling.function:
        yield from _function_lines(calling, settings)
    else:
        yield from _module_lines(calling, settings)
    yield from _caution_lines(calling, settings)


def tuned_lines(
    calling: CallingConvention, settings: JitSettings, prepared: int | None
) -> Iterator[str]:
    """The lines for a user of the emitted module.

    `prepared` is the position of the weights, if the module has a step for them.
    """
    name, given = _tuned_name(calling), [each.name for each in calling.parameters]
    if calling.is_gradient:
        yield "# train_step is your function that takes the model's gradient, without its jit."
        yield "# If that jit has donated or static arguments, give `tuned` the same."
    if calling.function:
        yield f"{name} = {MODULE_NAME}.tuned({calling.function})"
        given = [f"{x.keyword}={x.name}" if x.keyword else x.name for x in calling.parameters]
        given += map("=".join, calling.keywords.items())
        yield f"# Call {name} in place of {calling.function}."
    elif any(each.is_nnx for each in calling.parameters):
        signature = ", ".join([*given, "key"] if calling.rngs else given)
        function = f"lambda {signature}: {_callee(calling)}({_arguments(calling)})"
        static = tuple(at for at, each in enumerate(calling.parameters) if each.is_static)
        own = replace(settings, uses_module=True)
        yield from _jit_call_lines(name, function, calling, own, {"static_argnums": static})
        call = f"{name}({signature})"
        yield f"# Call {call} in place of {_callee(calling)}. It updates the same state."
    else:
        # `tuned` refuses a call that would lose an update, so state that stays needs no lines.
        is_pure = calling.framework == "nnx" and not calling.updates_state
        own_calling = replace(calling, has_state=False) if is_pure else calling
        yield from _module_lines(own_calling, replace(settings, uses_module=True))
        given = [*_weights(calling), *(["key"] if calling.rngs else []), *given]
    if prepared is not None:
        weights = given[prepared]
        yield f"\n# Do this once, and again whenever {weights} changes:"
        yield f"prepared = {MODULE_NAME}.prepare({name}, {', '.join(given)})"
        given[prepared] = "prepared"
        yield f"# For the whole gain, give it in place of {weights}: {name}({', '.join(given)})"
    yield from _caution_lines(calling, settings)


def _caution_lines(calling: CallingConvention, settings: JitSettings) -> Iterator[str]:
    if calling.closes_over_weights:
        yield (
            f"# {calling.function} closes over its weights, so a jit freezes their current values."
        )
        yield "# If they will change, make them an argument of it, and tune that."
    donated = [calling.parameters[at] for at in settings.donated]
    if calling.filter_donate == "all":
        donated = list(calling.parameters)
    elif calling.filter_donate == "all-except-first":
        donated = list(calling.parameters[1:])
    if donated:
        names = ", ".join(each.name for each in donated)
        yield f"# Each call deletes the old arrays of {names}: use only the new ones after it."


def _function_lines(calling: CallingConvention, settings: JitSettings) -> Iterator[str]:
    function, name = _callee(calling), _tuned_name(calling)
    if calling.filter_donate == "none" and settings.donated:
        yield from _filter_donation_lines(calling, settings)
    else:
        if calling.keywords or any(each.keyword for each in calling.parameters):
            function = f"lambda {_parameter_names(calling)}: {function}({_arguments(calling)})"
        static = [at for at, each in enumerate(calling.parameters) if each.is_static]
        keywords = {"static_argnums": tuple(static), "donate_argnums": settings.donated}
        yield from _jit_call_lines(name, function, calling, settings, keywords)
    yield f"# Call {name}({_parameter_names(calling)}) in place of {calling.function}."


def _filter_donation_lines(calling: CallingConvention, settings: JitSettings) -> Iterator[str]:
    """`filter_jit` can keep only its first argument, so all that is kept goes there."""
    donated = [calling.parameters[at].name for at in settings.donated]
    kept = [each.name for each in calling.parameters if each.name not in donated]
    yield f"def call(kept, {', '.join(donated)}):"
    if kept:
        yield f"    {_as_tuple(kept)} = kept"
    yield f"    return {_callee(calling)}({_arguments(calling)})\n"
    donating = replace(calling, filter_donate="all-except-first")
    yield from _jit_call_lines("compiled", "call", donating, settings, {})
    yield f"\ndef {_tuned_name(calling)}({_parameter_names(calling)}):"
    yield f"    return compiled({_as_tuple(kept)}, {', '.join(donated)})\n"


def _nnx_lines(calling: CallingConvention, settings: JitSettings) -> Iterator[str]:
    """Lines that split and merge as `nnx.jit` does, since `nnx.jit` takes no compiler options."""
    objects = [each.name for each in calling.parameters if each.is_nnx]
    others = [each for each in calling.parameters if not each.is_nnx]
    rest = [each.name for each in others]
    if calling.rngs:
        rest.append("key")
    group = "arguments" if objects == ["*arguments"] else _as_tuple(objects)
    donated = [calling.parameters[at].name for at in settings.donated]
    split, parts = f"nnx.split({group})", ["graphdef", "kept"]
    if numbers := tuple(at for at, name in enumerate(objects) if name in donated):
        split = f"nnx.split({group}, lambda path, _: path[0] in {numbers}, ...)"
        parts.insert(1, "donated")
    inner = [*parts, *rest]
    keywords = {
        "static_argnums": tuple(inner.index(each.name) for each in others if each.is_static),
        "donate_argnums": tuple(at for at, x in enumerate(inner) if x in ("donated", *donated)),
    }
    name = _tuned_name(calling)
    signature = _parameter_names(calling) + (", key" if calling.rngs else "")
    yield _NNX_CHANGES
    yield f"def call({', '.join(inner)}):"
    yield f"    {group} = objects = nnx.merge({', '.join(parts)}, copy=True)"
    yield f"    return {_callee(calling)}({_arguments(calling)}), changes(kept, objects)\n"
    yield from _jit_call_lines("compiled", "call", calling, settings, keywords)
    yield f"\ndef {name}({signature}):"
    yield f"    output, updated = compiled({', '.join([f'*{split}', *rest])})"
    yield f"    nnx.update({group}, updated)"
    yield "    return output\n"
    replaced = calling.function or _callee(calling)
    new_key = ", with a new key each time" if calling.rngs else ""
    yield f"# Call {name} in place of {replaced}{new_key}. It updates the same state."


def _module_lines(calling: CallingConvention, settings: JitSettings) -> Iterator[str]:
    first = _weights(calling)
    if calling.rngs:
        first.append("key")
    signature = ", ".join([*first, _parameter_names(calling)])
    static = [len(first) + at for at, each in enumerate(calling.parameters) if each.is_static]
    keywords = {"static_argnums": tuple(static)}
    framework, arguments = calling.framework, _arguments(calling)
    if framework == "nnx":
        yield "graphdef, state = nnx.split(model)"
    if framework == "nnx" and calling.has_state:
        yield f"\n{_NNX_CHANGES}"
        yield f"def call({signature}):"
        yield "    merged = nnx.merge(graphdef, state, copy=True)"
        yield f"    return merged{_method(calling)}({arguments}), changes(state, merged)\n"
        yield from _jit_call_lines("compiled", "call", calling, settings, keywords)
        yield f"\ndef apply({signature}):"
        yield f"    output, updated = compiled({signature})"
        yield "    nnx.update(model, updated)  # This updates `state` too: they share variables."
        yield "    return output"
    elif framework == "keras":
        yield f"\ndef call({signature}):"
        yield _KERAS_BODY.format(f"{_callee(calling)}({arguments})")
        yield from _jit_call_lines("apply", "call", calling, settings, keywords)
    else:
        call = _pure_call(calling)
        is_plain = call == f"model.apply({signature})"
        function = "model.apply" if is_plain else f"lambda {signature}: {call}"
        yield from _jit_call_lines("apply", function, calling, settings, keywords)
    yield from _each_call_lines(calling, first)


def _pure_call(calling: CallingConvention) -> str:
    arguments = _arguments(calling)
    if calling.framework == "nnx":
        return f"nnx.merge(graphdef, state){_method(calling)}({arguments})"
    if calling.framework == HOLDS_PARAMS:
        return f"model({arguments}, params=params)"
    if calling.framework == "linen":
        method = "" if calling.method == "__call__" else f", method={calling.method}"
        return f"model.apply(variables, {arguments}{method})"
    if calling.framework == "haiku":
        first = _weights(calling)
        if calling.takes_rng:
            first.append("key" if calling.rngs else "None")
        return f"model.apply({', '.join([*first, arguments])})"
    if not calling.is_mapped:
        return f"{_callee(calling)}({arguments})"
    given, names = _parameter_names(calling), _parameter_names(calling)
    axes = [0 if each.is_mapped else None for each in calling.parameters]
    if calling.rngs:  # With one key for all, every example would get the same dropout.
        batch = next(each.name for each in calling.parameters if each.is_mapped).lstrip("*")
        given = f"jax.random.split(key, len(jax.tree.leaves({batch})[0])), {given}"
        names, axes = f"key, {names}", [0, *axes]
    function = _callee(calling)
    if arguments != names:
        function = f"lambda {names}: {function}({arguments})"
    in_axes = f", in_axes={tuple(axes)}" if None in axes else ""
    out_axes = ", out_axes=(0, None)" if _equinox_state(calling) else ""
    return f'jax.vmap({function}{in_axes}{out_axes}, axis_name="batch")({given})'


def _each_call_lines(calling: CallingConvention, first: Sequence[str]) -> Iterator[str]:
    framework, results, after = calling.framework, "output", None
    if framework == "linen" and "mutable" in calling.keywords:
        results = "output, updated"
        if carried := ", ".join(f'"{name}": updated["{name}"]' for name in calling.carried):
            after = f"variables = {{**variables, {carried}}}"
    elif framework == "keras":
        results, after = "output, updated", "values = {**values, **updated}"
    elif framework == "haiku" and calling.has_state:
        results = "output, state"
    elif framework == "equinox" and (state := _equinox_state(calling)):
        results = f"output, {state}"
    elif not calling.rngs:
        if calling.has_state:  # NNX's `apply` carries the state itself.
            call = f"apply(state, {_parameter_names(calling)})"
            yield f"\n# Call {call} in place of {_callee(calling)}."
        return
    yield f"\n{EACH_CALL}"
    if calling.rngs:
        yield "key, call_key = jax.random.split(key)"
    given = ["call_key" if name == "key" else name for name in first]
    yield f"{results} = apply({', '.join([*given, _parameter_names(calling)])})"
    if after:
        yield after


def _jit_call_lines(
    name: str,
    function: str,
    calling: CallingConvention,
    settings: JitSettings,
    positions: Mapping[str, tuple[int, ...]],
) -> Iterator[str]:
    if settings.uses_module:
        static = () if calling.filter_donate else positions.get("static_argnums")
        keyword = f", static_argnums={static}" if static else ""
        yield f"{name} = {MODULE_NAME}.tuned({function}{keyword})"
        return
    if precision := settings.matmul_precision:
        function = f'jax.default_matmul_precision("{precision}")({function})'
    yield f"{name} = {'eqx.filter_jit' if calling.filter_donate else 'jax.jit'}("
    yield f"    {function},"
    if not calling.filter_donate:
        yield from (f"    {keyword}={given}," for keyword, given in positions.items() if given)
    elif calling.filter_donate != "none":
        yield f'    donate="{calling.filter_donate}",'
    options = [f'"{key}": {as_literal(value)}' for key, value in settings.compiler_options.items()]
    in_one_line = f"compiler_options={{{', '.join(options)}}}"
    if len(in_one_line) > _WIDEST:
        yield from ["    compiler_options={", *(f"        {x}," for x in options), "    },"]
    elif options:
        yield f"    {in_one_line},"
    yield ")"


def weight_names(framework: str, has_state: bool) -> list[str]:
    """What the lines call a module's weights and state."""
    if framework in ("haiku", "equinox"):
        weights = "params" if framework == "haiku" else "model"
        return [weights, "state"] if has_state else [weights]
    return [
        {"linen": "variables", "nnx": "state", "keras": "values", HOLDS_PARAMS: "params"}[framework]
    ]


def _weights(calling: CallingConvention) -> list[str]:
    return weight_names(calling.framework, calling.has_state)


def _equinox_state(calling: CallingConvention) -> str | None:
    given = next((each.name for each in calling.parameters if each.is_equinox_state), None)
    return "state" if calling.has_state else given


def _tuned_name(calling: CallingConvention) -> str:
    return f"tuned_{calling.function.rpartition('.')[2]}" if calling.function else "apply"


def _method(calling: CallingConvention) -> str:
    return "" if calling.method == "__call__" else f".{calling.method}"


def _callee(calling: CallingConvention) -> str:
    if not calling.function:
        return f"model{_method(calling)}"
    return f"{calling.function}.__wrapped__" if calling.is_unwrapped else calling.function


def _parameter_names(calling: CallingConvention) -> str:
    return ", ".join(each.name for each in calling.parameters)


def _arguments(calling: CallingConvention) -> str:
    """What the user's own function or method is given."""
    parameters = calling.parameters
    if not calling.function and any(each.is_nnx for each in parameters):
        parameters = parameters[1:]  # The first parameter is the model, whose method this is.
    given = [f"{each.keyword}={each.name}" if each.keyword else each.name for each in parameters]
    return ", ".join([*given, *map("=".join, calling.keywords.items())])


def _as_tuple(names: Sequence[str]) -> str:
    return f"({', '.join(names)}{',' if len(names) == 1 else ''})"


def _grouped(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else _as_tuple(names)


def as_literal(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else str(value)
