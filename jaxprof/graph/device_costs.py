"""One device's part of a layer's work, estimated from how the layer's arrays are sharded."""

import math
from collections import Counter

from jaxprof.graph import cost, internals
from jaxprof.graph.layers import Piece
from jaxprof.graph.ops import nested_ops
from jaxprof.graph.shardings import Shardings


def split_of(piece: Piece, shardings: Shardings) -> int:
    """Among how many devices the piece's FLOPs are divided. Work that all repeat is not divided."""
    maps = [op.repeats for op in nested_ops(piece.ops) if op.primitive == "shard_map"]
    manual = piece.region.repeats if piece.region else 1
    return max([manual * automatic_split(piece, shardings), *maps])


def automatic_split(piece: Piece, shardings: Shardings) -> int:
    """The split that the partitioner makes. Shapes inside a shard_map are already split by hand."""
    axes = [shardings.split_along(value) for value in piece.outputs]
    if cost.largest_product(piece):
        # A product is also split where both of its operands are, and is then summed.
        counts = Counter(axis for value in piece.inputs for axis in shardings.split_along(value))
        axes.append({axis for axis, count in counts.items() if count > 1})
    elif piece.inputs:
        axes.append(shardings.split_along(max(piece.inputs, key=lambda value: value.size)))
    sizes = dict(axis for each in axes for axis in each)
    manual = internals.manual_axes(piece.region.equation) if piece.region else {}
    return math.prod(size for name, size in sizes.items() if name not in manual)


def part_of_bytes(piece: Piece, shardings: Shardings) -> float:
    arrays = [*piece.inputs, *piece.outputs]
    whole = sum(value.nbytes for value in arrays) * (piece.region.repeats if piece.region else 1)
    return sum(map(shardings.device_bytes, arrays)) / (whole or 1)
