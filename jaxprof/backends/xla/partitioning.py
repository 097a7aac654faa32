"""Asks XLA's partitioner how it shards the arrays between layers, so that they can run alone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxprof.graph.layers import ControlFlow, LayerGraph
from jaxprof.graph.ops import Body, Op, Value
from jaxprof.graph.scoped import Arrays, ScopedModel
from jaxprof.graph.shardings import Shardings, divides, stacked_along

# This program never runs, and is partitioned long before these matter.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_autotune_level": 0}


def partitioned(graph: LayerGraph, written: Shardings) -> Shardings:
    whole, model = graph.whole, _Inspected(graph)
    written = _fed_back(graph, written)
    shapes = [
        jax.ShapeDtypeStruct(value.shape, value.aval.dtype, sharding=written.known.get(value))
        for value in whole.inputs
    ]
    results = list(map(written.known.get, whole.outputs))
    options = {**graph.compiler_options, **_QUICKLY}
    with jax.set_mesh(written.mesh):
        jitted = jax.jit(model, out_shardings=results, keep_unused=True, compiler_options=options)
        compiled = jitted.lower(*shapes).compile()
    found = written.adding(dict(zip(whole.inputs, compiled.input_shardings[0], strict=True)))
    found = _fed_back(graph, found)
    found = found.adding(dict(zip(whole.outputs, compiled.output_shardings, strict=True)))
    return found.adding({value: _between(value, model.seen.get(value)) for value in model.wanted})


def _fed_back(graph: LayerGraph, shardings: Shardings) -> Shardings:
    """What takes over a donated array's memory is the next call's argument, so is sharded alike."""
    heirs = [(old, new) for old, new in graph.whole.heirs.items() if old.is_like(new)]
    return shardings.adding({new: shardings.known.get(old) for old, new in heirs})


def _between(value: Value, seen: Any) -> Any:
    """Inside a program XLA may pad an array to split it, which no argument can be."""
    is_usable = isinstance(seen, NamedSharding) and divides(seen, value.shape)
    if not value.region:
        return seen if is_usable else None
    spec = PartitionSpec(stacked_along(value) or None, *(seen.spec if is_usable else ()))
    return NamedSharding(value.region.equation.params["mesh"], spec)


class _Inspected(ScopedModel):
    """Compiling it fills in `seen`."""

    def __init__(self, graph: LayerGraph) -> None:
        super().__init__(graph)
        steps = list(graph.block.nested_steps())
        blocks = [block for x in steps if isinstance(x, ControlFlow) for block in x.blocks]
        self.wanted = {value for step in steps for value in step.piece.outputs}
        self.wanted.update(value for block in blocks for value in block.inputs)
        self.seen: dict[Value, Any] = {}

    def _run(self, op: Op, values: Arrays) -> None:
        super()._run(op, values)
        self._inspect(op.outputs, [values[value] for value in op.outputs])

    def _body(self, body: Body, *arrays: Any) -> list[Any]:
        self._inspect(body.inputs, arrays)
        return super()._body(body, *arrays)

    def _inspect(self, values: Sequence[Value], arrays: Sequence[Any]) -> None:
        for value, array in zip(values, arrays, strict=True):
            if value in self.wanted and value.shape and value.size:
                callback = partial(self.seen.__setitem__, value)
                jax.debug.inspect_array_sharding(array, callback=callback)
