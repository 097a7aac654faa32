"""Which collections a Linen call may write, and which of those the next call must be given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax.core import DenyList
from flax.core.scope import intersect_filters

from jaxprof.graph import internals
from jaxprof.sources.frameworks.linen_model import LinenModel
from jaxprof.sources.pytrees import split_arrays
from jaxprof.sources.tracing.tracer import TracedModel


@dataclass(frozen=True)
class LinenState:
    mutable: Sequence[str] | bool = False  # the argument that `apply` needs
    carried: Sequence[str] = ()
    is_made_by_first_call: bool = False  # Later calls are then not the program that was measured.


def linen_state(traced: TracedModel) -> LinenState:
    model, shardings = traced.model, traced.graph.shardings
    if not isinstance(model, LinenModel) or not model.mutable_filter:
        return LinenState()
    try:
        return _state_of(traced, model)
    except (ValueError, RuntimeError):
        if not shardings:
            raise
        # A factory may have set a mesh only while it made the arrays.
        with jax.sharding.use_abstract_mesh(shardings.mesh.abstract_mesh):
            return _state_of(traced, model)


def _state_of(traced: TracedModel, model: LinenModel) -> LinenState:
    """A collection that comes back as it was given is state. Another may be `sow`'s output.

    Carried along, `sow`'s output would grow or add up, so such a collection is state only if the
    call needs it.
    """
    given = model.weights.tree([each.like for each in model.weights.items])
    calls = _Calls(traced, model)
    updated = calls.updates(given, model.mutable_filter)
    changed_form = [
        name
        for name in updated
        if len(jax.tree.leaves(updated[name])) != len(jax.tree.leaves(given.get(name)))
    ]
    made = [
        name
        for name in changed_form
        if calls.fails_without(name, given) or calls.output_reads(name, {**given, **updated})
    ]
    carried = [name for name in updated if name in made or name not in changed_form]
    # A DenyList cannot be pasted without an import, so what it lets through is named.
    named = model.mutable_filter if isinstance(model.mutable_filter, set) else ()
    return LinenState(
        mutable=True if model.mutable_filter is True else sorted({*updated, *named}),
        carried=carried,
        is_made_by_first_call=bool(made),
    )


@dataclass(frozen=True)
class _Calls:
    """Traces the model with other variables than its own. Nothing is computed."""

    traced: TracedModel
    model: LinenModel

    def updates(self, variables: Any, mutable: Any) -> dict[str, Any]:
        """The collections that a call returns. They may hold other objects beside arrays."""
        (skeleton, arrays), skeletons = split_arrays(variables), []

        def call(arrays: Any, inputs: Any) -> Any:
            own, results = split_arrays(self._call(skeleton.fill(arrays), mutable, inputs)[1])
            skeletons.append(own)
            return results

        results = jax.eval_shape(call, arrays, self.traced.inputs.shapes)
        return dict(skeletons[0].fill(results))

    def fails_without(self, name: str, variables: Any) -> bool:
        """`sow` skips a collection that is not mutable, where `variable` raises."""
        others = {key: value for key, value in variables.items() if key != name}
        try:
            self.updates(others, intersect_filters(self.model.mutable_filter, DenyList(name)))
        except Exception:  # The model's own code may raise anything.
            return True
        return False

    def output_reads(self, name: str, variables: Any) -> bool:
        skeleton, arrays = split_arrays(variables)

        def call(arrays: Any, inputs: Any) -> Any:
            output, _ = self._call(skeleton.fill(arrays), self.model.mutable_filter, inputs)
            return split_arrays(output)[1]

        program = internals.trace(call, arrays, self.traced.inputs.shapes)
        given = zip(skeleton.paths, program.variables[len(program.constants) :], strict=False)
        read = [*program.results, *(x for each in program.equations for x in each.invars)]
        return not {id(x) for path, x in given if path[0] == name}.isdisjoint(map(id, read))

    def _call(self, variables: Any, mutable: Any, inputs: Any) -> tuple[Any, Any]:
        return self.model.apply_to(variables, mutable, *self.traced.inputs.arguments(inputs))
