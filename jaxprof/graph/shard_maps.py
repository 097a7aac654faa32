"""Runs a part of a shard_map by itself, on arrays that stack each device's part."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from jaxprof.graph import internals
from jaxprof.graph.layers import Piece
from jaxprof.graph.ops import Op, Value
from jaxprof.graph.shardings import stacked_along


def function_of(piece: Piece) -> Callable[..., list[Any]]:
    """The piece's `evaluate`, inside a copy of the shard_map that it came from, if any."""
    if not (region := piece.region):
        return piece.evaluate

    def on_each_device(*arrays: Any) -> list[Any]:
        own = [x[0] if value.region else x for value, x in zip(piece.inputs, arrays, strict=True)]
        return [result[None] for result in piece.evaluate(*own)]

    def evaluate(*arrays: Any) -> list[Any]:
        specs = {"in_specs": _specs(piece.inputs), "out_specs": _specs(piece.outputs)}
        return internals.call_shard_map(region.equation, on_each_device, arrays, **specs)

    return evaluate


def entry_function(shard_map: Op) -> Callable[..., list[Any]]:
    """A function from the shard_map's operands to the stacked inputs of its body."""
    (body,) = shard_map.bodies

    def enter(*arrays: Any) -> list[Any]:
        return internals.call_shard_map(
            shard_map.equation,
            lambda *own: [array[None] for array in own],
            arrays,
            out_specs=_specs(body.inputs),
        )

    return enter


def _specs(values: Sequence[Value]) -> list[PartitionSpec]:
    return [PartitionSpec(axes) if axes else PartitionSpec() for axes in map(stacked_along, values)]
