"""What a collective instruction sends, and among which devices."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from jaxprof.results import communication as kinds

_KINDS = {
    kinds.ALL_REDUCE: kinds.ALL_REDUCE,
    kinds.ALL_GATHER: kinds.ALL_GATHER,
    kinds.REDUCE_SCATTER: kinds.REDUCE_SCATTER,
    kinds.ALL_TO_ALL: kinds.ALL_TO_ALL,
    kinds.PERMUTE: kinds.PERMUTE,
    kinds.BROADCAST: kinds.BROADCAST,
    "ragged-all-to-all": kinds.ALL_TO_ALL,
}
# XLA's numbers for the element types of each width. All others have eight bits.
_TYPES = {
    1: (30, 31),
    2: (26, 27),
    4: (21, 22, 32),
    6: (35, 36),
    16: (3, 7, 10, 16),
    32: (4, 8, 11),
    64: (5, 9, 12, 15),
    128: (18,),
}
_BITS = {number: bits for bits, numbers in _TYPES.items() for number in numbers}
_MOST_DEVICES = 2**20


@dataclass(frozen=True)
class CollectiveMessage:
    kind: str
    sizes: list[int]  # in bytes, of each array that XLA combined in it
    group: list[int]  # the devices of its first group, by their place in the mesh; empty for all

    def axes_in(self, mesh: Mapping[str, int]) -> list[str]:
        """The mesh's axes along which the message's devices lie."""
        stride, found = math.prod(mesh.values()), []
        for name, size in mesh.items():
            stride //= size
            places = {device // stride % size for device in self.group or (0, stride)}
            if len(places) > 1:
                found.append(name)
        return found


def message_of(instruction: Any, operands: Sequence[Any]) -> CollectiveMessage | None:
    """Takes `HloInstruction` messages. Raises ValueError or IndexError if they are damaged."""
    if not (kind := _KINDS.get(instruction.opcode.removesuffix("-start"))):
        return None
    shapes = [operand.shape for operand in operands]
    if kind == kinds.ALL_GATHER:
        is_start = instruction.opcode.endswith("-start")  # A start gives its operands back first.
        result = instruction.shape.tuple_shapes[1] if is_start else instruction.shape
        shapes = list(result.tuple_shapes) or [result]
    sizes = list(map(bytes_of, shapes))
    if kind == kinds.ALL_TO_ALL:
        # The operands are the slices of one array, or a ragged array and then its offsets.
        sizes = [sum(sizes) if instruction.opcode == kind else sizes[0]]
    group = _first_group(instruction)
    # Over an axis of one device, nothing is sent.
    return (
        None if len(group) == 1 and kind != kinds.PERMUTE else CollectiveMessage(kind, sizes, group)
    )


class CollectiveOutline(NamedTuple):
    opcode: str
    bytes: int  # of its results
    devices: int  # in all of its groups, which is all that run the program; 0 if it does not say


def collectives_in(module: Any) -> Iterator[CollectiveOutline]:
    """Takes an `HloModule` message. Raises ValueError or IndexError if it is damaged."""
    for each in (each for computation in module.computations for each in computation.instructions):
        if each.opcode.removesuffix("-start") in _KINDS and len(_first_group(each)) != 1:
            size = sum(map(bytes_of, each.shape.tuple_shapes or [each.shape]))
            yield CollectiveOutline(each.opcode, size, _device_count(each))


def _device_count(instruction: Any) -> int:
    if listed := instruction.replica_groups or instruction.device_list.replica_groups:
        return sum(len(group.replica_ids) for group in listed)
    for iota in (instruction.iota_groups, instruction.device_list.iota_groups):
        if iota.dimensions:
            return int(math.prod(iota.dimensions))
    axes = instruction.mesh_groups.mesh.axes
    return math.prod(int(axis.size) for axis in axes) if axes else 0


def bytes_of(shape: Any) -> int:
    bits = math.prod(map(int, shape.dimensions)) * _BITS.get(shape.element_type, 8)
    if not 0 <= bits < 2**64:
        raise ValueError("no array has that size")
    return (bits + 7) // 8


def named_mesh(instruction: Any) -> dict[str, int]:
    """The program's own mesh, which newer versions of XLA name in some collectives."""
    mesh = instruction.mesh_groups.mesh
    is_made_up = any(re.fullmatch(r"axis_\d+", axis.name) or axis.size < 1 for axis in mesh.axes)
    is_reordered = mesh.device_ids or mesh.iota.dimensions
    return {} if is_made_up or is_reordered else {axis.name: axis.size for axis in mesh.axes}


def _first_group(instruction: Any) -> list[int]:
    if pairs := instruction.source_target_pairs:
        targets, group = {pair.source: pair.target for pair in pairs}, {pairs[0].source: None}
        while (following := targets.pop(next(reversed(group)), None)) is not None:
            group[following] = None
        return list(group)
    if listed := instruction.replica_groups or instruction.device_list.replica_groups:
        return list(listed[0].replica_ids)
    for iota in (instruction.iota_groups, instruction.device_list.iota_groups):
        if iota.dimensions:
            return _transposed_range(iota.dimensions, iota.order)[: iota.size]
    return _along_axes(instruction.mesh_groups) if instruction.mesh_groups.axes else []


def _transposed_range(dimensions: Sequence[int], order: Sequence[int]) -> list[int]:
    """`arange(n).reshape(dimensions).transpose(order).ravel()`"""
    return _offsets([(dimensions[at], math.prod(dimensions[at + 1 :])) for at in order])


def _along_axes(groups: Any) -> list[int]:
    mesh = groups.mesh
    sizes, steps = [axis.size for axis in mesh.axes], []
    for axis in groups.axes:
        size, before = axis.part.size or sizes[axis.index], axis.part.pre_size or 1
        steps.append((size, math.prod(sizes[axis.index :]) // (before * size or 1)))
    devices = mesh.device_ids
    if mesh.iota.dimensions:
        devices = _transposed_range(mesh.iota.dimensions, mesh.iota.order)
    return [devices[at] if devices else at for at in _offsets(steps)]


def _offsets(steps: Sequence[tuple[int, int]]) -> list[int]:
    """The offset of each element of an array, given each axis's length and stride."""
    if any(size < 1 for size, _ in steps) or math.prod(size for size, _ in steps) > _MOST_DEVICES:
        raise ValueError("no mesh has that size")
    return list(map(sum, product(*(range(0, size * x, x) for size, x in steps))))
