"""Checks that a model's constructor or factory takes the arguments that are swept."""

import inspect
from collections.abc import Mapping
from typing import Any

from jaxprof.errors import RequestError, did_you_mean, first_few
from jaxprof.sources.frameworks.detection import framework_of
from jaxprof.sources.importing import import_target
from jaxprof.sources.model import parameters_of, required_parameters
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.sources.notation import OWN_FLAGS

# The framework or jaxprof gives these.
_NOT_THE_MODELS = {"linen": ("parent", "name"), "nnx": ("rngs",), "equinox": ("key",)}
_WRITE_A_FACTORY = "Give the model's class, or a function that takes {} and returns the model."


def check_swept_arguments(spec: ModelSpec) -> None:
    if not spec.sweep:
        return
    is_named = isinstance(spec.target, str)
    target = import_target(spec.target) if is_named else spec.target
    model = spec.target if is_named else getattr(target, "__name__", type(target).__name__)
    is_class, first = inspect.isclass(target), next(iter(spec.sweep))
    is_built = framework_of(target) or framework_of(getattr(target, "__self__", None))
    if not is_class and (is_built or not callable(target)):
        raise RequestError(
            f"--sweep rebuilds the model for each value, and {model} is built already.",
            _flag_for(first) or _WRITE_A_FACTORY.format(first),
        )

    parameters = building_parameters(target)
    names = [name for name, x in parameters.items() if x.kind not in _WITHOUT_A_KEYWORD]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    unknown = None if takes_any else next((x for x in spec.sweep if x not in names), None)
    lacking = [] if is_class else required_parameters(target, {**spec.args, **spec.sweep})
    # A factory lacks an argument too if the wrong name was swept.
    has_inputs = spec.inputs or spec.input_texts
    is_wrong_name = unknown and (not has_inputs or did_you_mean(unknown, lacking))
    if lacking and not is_wrong_name:
        raise RequestError(
            f"--sweep is for a constructor or a factory, and {model} is neither: it also needs "
            f"{first_few(lacking)}.",
            _flag_for(unknown or "")
            or f"{_WRITE_A_FACTORY.format(first)} A factory gets its other arguments from --arg.",
        )
    if unknown:
        taken = f"It takes: {', '.join(names)}." if names else "It takes none."
        if is_class and unknown in parameters_of(target.__call__):
            hint = f"'{unknown}' is an argument of its call, which --call-arg sets to one value. "
        else:
            hint = _flag_for(unknown) or did_you_mean(unknown, names)
        kind = "constructor" if is_class else "factory"
        raise RequestError(f"The {kind} {model} has no argument '{unknown}'.", hint + taken)


_WITHOUT_A_KEYWORD = (
    inspect.Parameter.POSITIONAL_ONLY,
    inspect.Parameter.VAR_POSITIONAL,
    inspect.Parameter.VAR_KEYWORD,
)


def building_parameters(target: Any) -> Mapping[str, inspect.Parameter]:
    """Those of a constructor or factory that the user may set."""
    if not inspect.isclass(target):
        return parameters_of(target)
    if target.__init__ is object.__init__:
        return {}
    hidden = _NOT_THE_MODELS.get(framework_of(target) or "", ())
    _, *own = parameters_of(target.__init__).values()
    return {each.name: each for each in own if each.name not in hidden}


def _flag_for(name: str) -> str:
    flag = OWN_FLAGS.get(name)
    return f"To sweep that, give {flag} a list. " if flag else ""
