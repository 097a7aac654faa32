"""Asks XLA's partitioner how it shards the arrays between layers, so that they can run alone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxprof.graph.interpreter import Environment
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import Body, Op, Value
from jaxprof.graph.scoped import ScopedModel, outermost_loops
from jaxprof.graph.shardings import Shardings, divides, partitions_of, sharding_of, stacked_along

# This program never runs, and is infer_shardings long before these options matter.
_QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_gpu_autotune_level": 0}


def infer_shardings(graph: LayerGraph, written: Shardings) -> Shardings:
    """Compiles the model once more, with the arrays between layers among its results."""
    model, inputs = _Inspected(graph), graph.whole.inputs
    jitted = jax.jit(
        model,
        in_shardings=tuple(map(written.known.get, inputs)),
        out_shardings=list(map(written.known.get, model.results)),
        keep_unused=True,
        compiler_options={**graph.compiler_options, **_QUICK_COMPILE},
    )
    with jax.set_mesh(written.mesh):
        compiled = jitted.lower(*map(written.argument, inputs)).compile()
    found = written.adding(dict(zip(inputs, compiled.input_shardings[0], strict=True)))
    seen = dict(zip(model.results, compiled.output_shardings, strict=True)) | model.seen
    return found.adding(
        {x: _sharding_between_layers(x, seen.get(x)) for x in (*model.results, *model.inner)}
    )


def _sharding_between_layers(value: Value, seen: Any) -> Any:
    """XLA may pad an array to split it, but pads no argument, so such a split is dropped."""
    traced = None if value.region else sharding_of(value.aval)
    if traced and not traced.mesh.auto_axes:
        return traced
    seen = seen if seen and divides(seen, value.shape) else None
    if value.region:
        spec = PartitionSpec(stacked_along(value) or None, *partitions_of(seen))
        return NamedSharding(value.region.equation.params["mesh"], spec)
    return seen


class _Inspected(ScopedModel):
    """No array can be returned from inside a loop, so compiling it notes those in `seen`."""

    def __init__(self, graph: LayerGraph) -> None:
        super().__init__(graph)
        made = (value for step in graph.block.steps for value in step.piece.outputs)
        # A loop may be timed by itself, even if it is only a part of a layer.
        loops = (value for op in outermost_loops(graph) for value in (*op.inputs, *op.outputs))
        given = set(graph.whole.inputs)
        around = (value for value in loops if value.literal is None and value not in given)
        self.results = list(dict.fromkeys([*graph.whole.outputs, *made, *around]))
        blocks = [block for flow in graph.control_flow for block in flow.blocks]
        self.inner = {value for block in blocks for value in block.inputs}
        self.inner.update(x for block in blocks for step in block.steps for x in step.piece.outputs)
        self.seen: dict[Value, Any] = {}

    def __call__(self, *arrays: Any) -> list[Any]:
        whole = self._graph.whole
        return self.run_body(Body(whole.inputs, whole.ops, self.results), *arrays)

    def run_op(self, op: Op, environment: Environment) -> None:
        super().run_op(op, environment)
        self._inspect(op.outputs, [environment[value] for value in op.outputs])

    def run_body(self, body: Body, *arrays: Any) -> list[Any]:
        self._inspect(body.inputs, arrays)
        return super().run_body(body, *arrays)

    def _inspect(self, values: Sequence[Value], arrays: Sequence[Any]) -> None:
        for value, array in zip(values, arrays, strict=True):
            if value in self.inner and value.shape and value.size:
                callback = partial(self.seen.__setitem__, value)
                jax.debug.inspect_array_sharding(array, callback=callback)
