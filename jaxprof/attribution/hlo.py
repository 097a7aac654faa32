"""A compiled program's instructions: their names, how they connect, and how much work each does."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jaxprof.attribution.messages import CollectiveMessage, bytes_of, message_of, named_mesh

# These opcodes run their computations instruction by instruction. Others call only a reducer.
CONTAINERS = frozenset({"while", "conditional", "call", "async-start"})

# Each of these opcodes goes on with what its operand started.
ENDINGS = frozenset(
    {"async-update", "async-done", "copy-done"}
    | {"all-gather-done", "all-reduce-done", "collective-permute-done"}
)
# These opcodes launch nothing, and move nothing.
_FREE = ENDINGS | frozenset(
    {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
    | {"after-all", "add-dependency", "domain"}
)
_MOVES = frozenset(
    {"copy", "copy-start", "transpose", "reshape", "broadcast", "convert", "bitcast-convert"}
    | {"slice", "dynamic-slice", "dynamic-update-slice", "pad", "concatenate", "gather"}
    | {"reverse", "iota"}
)
_LIBRARY_PRODUCT = re.compile(r"cudnn\$conv|cublas|onednn\$(matmul|conv)")
# A library call hides its work, and always outweighs what is fused around it.
_HIDDEN_FLOPS = 10**18


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    op_name: str  # the scopes and the primitive that it came from; empty if the compiler made it
    elements: int  # of its first result
    target: str = ""  # of a custom call
    flops: int = 0
    trips: int | None = None  # of a loop, if the compiler knows them
    is_condition: bool = False  # of a loop, which the runtime skips if it knows the trips
    operands: list["Instruction"] = field(default_factory=list, repr=False)
    users: list["Instruction"] = field(default_factory=list, repr=False)
    inner: list["Instruction"] = field(default_factory=list, repr=False)
    outer: "Instruction | None" = field(default=None, repr=False)
    # For a container, the results of its computations. For a parameter, what it is given.
    sources: list["Instruction"] = field(default_factory=list, repr=False)
    tuple_index: int = 0
    message: CollectiveMessage | None = None  # if it is a collective
    op_names: Sequence[str] = ()  # of all that XLA merged into it, where it lists them
    same_kernel_as: str = ""  # On a GPU, fusions that are alike share the first one's kernel.
    # For a cond, the instructions of each branch, in the order in which they run.
    branches: list[list["Instruction"]] = field(default_factory=list, repr=False)

    @property
    def is_free(self) -> bool:
        return self.opcode in _FREE

    @property
    def is_control_flow(self) -> bool:
        return self.opcode in ("while", "conditional")

    @property
    def operation(self) -> str:
        """The opcode, or for a custom call, its target."""
        return self.target or self.opcode

    @property
    def is_product(self) -> bool:
        """Whether the instruction is a matmul or a convolution."""
        return self.opcode in ("dot", "convolution") or bool(_LIBRARY_PRODUCT.search(self.target))

    @cached_property
    def collective(self) -> "Instruction | None":
        """The collective that this kernel runs, perhaps with some light work fused around it."""
        if self.opcode != "fusion":
            return self if self.message else None
        found = (leaf for leaf in self.leaves() if leaf.message)
        return None if any(leaf.is_product for leaf in self.leaves()) else next(found, None)

    @cached_property
    def communicator(self) -> "Instruction | None":
        """The collective kernel that this instruction is, starts or ends."""
        if self.opcode in ENDINGS and self.operands:
            return self.operands[0].communicator
        kernels = self.inner if self.opcode == "async-start" else [self]
        return next((kernel for kernel in kernels if kernel.collective), None)

    @property
    def moved(self) -> int:
        """The elements that a move writes. An update writes only its own part of the array."""
        is_update = self.opcode == "dynamic-update-slice" and len(self.operands) > 1
        return self.operands[1].elements if is_update else self.elements

    def outwards(self) -> Iterator["Instruction"]:
        """This instruction, and then each instruction that holds it, the innermost first."""
        yield self
        if self.outer:
            yield from self.outer.outwards()

    def leaves(self) -> Iterator["Instruction"]:
        """This instruction, or all that a fusion or a container holds. Producers come first."""
        if self.inner:
            for instruction in self.inner:
                yield from instruction.leaves()
        elif not self.is_free:
            yield self


class HloProgram:
    """Reads an `HloModule` message. Raises ValueError if its parts do not fit together."""

    def __init__(self, module: Any) -> None:
        self.name: str = module.name
        self.by_name: dict[str, Instruction] = {}
        self._computations = {computation.id: computation for computation in module.computations}
        self._schedule = {x.key: x.value.instruction_ids for x in module.schedule.sequences}
        self._arguments: set[str] = set()
        self.mesh: dict[str, int] = {}  # if it is named
        try:
            entry = self._computations[module.entry_computation_id].instructions
            # An array's path is the `op_name` of its parameter, and of the copies made of it.
            self._arguments = {i.metadata.op_name for i in entry if i.opcode == "parameter"}
            self.entry = self._read(module.entry_computation_id, None)[0]
            self.argument_bytes = sum(bytes_of(i.shape) for i in entry if i.opcode == "parameter")
            self.replicated = {  # the bytes of each argument that every device holds whole
                i.metadata.op_name or i.name: bytes_of(i.shape)
                for i in entry
                if i.opcode == "parameter" and i.HasField("sharding") and not i.sharding.type
                if not i.shape.layout.memory_space  # such as the host's
            }
        except (KeyError, IndexError, RecursionError) as error:
            raise ValueError(f"the HLO of {self.name or 'a program'} is damaged") from error

    def launched(self) -> Iterator[tuple[Instruction, int | None]]:
        """Each instruction that would launch a kernel, and how often if no data decides that."""
        return _launched(self.entry, 1)

    def _read(self, key: int, outer: Instruction | None) -> tuple[list[Instruction], Instruction]:
        """A computation's instructions, and its root."""
        computation = self._computations[key]
        by_id: dict[int, Instruction] = {}
        for message in computation.instructions:
            op_name, *others = merged_names(message.metadata.op_name)
            shape = message.shape.tuple_shapes[0] if message.shape.tuple_shapes else message.shape
            instruction = Instruction(
                name=message.name,
                opcode=message.opcode,
                op_name="" if op_name in self._arguments or "/" not in op_name else op_name,
                elements=math.prod(shape.dimensions),
                target=message.custom_call_target,
                outer=outer,
                tuple_index=message.tuple_index,
                same_kernel_as=message.metadata.deduplicated_name,
            )
            instruction.op_names = (instruction.op_name, *others) if others else ()
            by_id[_local(message.id)] = self.by_name[message.name] = instruction

        messages = {_local(message.id): message for message in computation.instructions}
        for number, message in messages.items():
            instruction = by_id[number]
            for operand in map(_local, message.operand_ids):
                _connect(by_id[operand], instruction)
            if message.opcode == "fusion" or message.opcode in CONTAINERS:
                self._read_inner(message, instruction)
            else:
                operands = [messages[_local(operand)] for operand in message.operand_ids]
                instruction.message = message_of(message, operands)
                instruction.flops = _flops(message, instruction, operands)
                if instruction.message:
                    self.mesh = self.mesh or named_mesh(message)
        if outer and outer.opcode in ("fusion", "call"):
            for number, message in messages.items():
                if message.opcode == "parameter":
                    _connect(outer.operands[message.parameter_number], by_id[number])
        if outer and outer.opcode == "conditional":
            outer.branches.append([by_id[_local(each)] for each in self._schedule.get(key, by_id)])
        return list(by_id.values()), by_id[_local(computation.root_id)]

    def _read_inner(self, message: Any, outer: Instruction) -> None:
        known = re.search(rb'"known_trip_count":\s*\{\s*"n":\s*"?(\d+)', message.backend_config)
        outer.trips = int(known[1]) if known else None
        for number, key in enumerate(message.called_computation_ids):
            instructions, root = self._read(key, outer)
            outer.inner += instructions
            root.users.append(outer)
            is_condition = outer.opcode == "while" and number == 1
            if not is_condition:
                outer.sources.append(root)
            for instruction in instructions:
                instruction.is_condition = is_condition
            inner_messages = self._computations[key].instructions
            for parameter, inner in zip(instructions, inner_messages, strict=False):
                if parameter.opcode != "parameter":
                    continue
                # A cond's first operand is its predicate, and each branch has one more.
                at = number + 1 if outer.opcode == "conditional" else inner.parameter_number
                carried = outer.sources[:1] if outer.opcode == "while" else []
                parameter.sources = [*carried, *outer.operands[at : at + 1]]


def _local(identifier: int) -> int:
    """An instruction's ID in its computation, whose own ID some XLAs put in the upper half."""
    return identifier & 0xFFFFFFFF


def _connect(producer: Instruction, consumer: Instruction) -> None:
    consumer.operands.append(producer)
    producer.users.append(consumer)


def _launched(
    instructions: list[Instruction], outer_times: int | None
) -> Iterator[tuple[Instruction, int | None]]:
    for instruction in instructions:
        times = None if instruction.is_condition else outer_times
        if instruction.opcode in CONTAINERS:
            trips = {"while": instruction.trips, "conditional": None}.get(instruction.opcode, 1)
            inside = None if times is None or trips is None else times * trips
            yield from _launched(instruction.inner, inside)
        elif not instruction.is_free:
            yield instruction, times


def _flops(message: Any, instruction: Instruction, operands: list[Any]) -> int:
    """A rough count, to rank the members of one fusion. A table's FLOPs come from the jaxpr."""
    opcode, elements = message.opcode, instruction.elements
    if opcode in _FREE or opcode in _MOVES or instruction.message:
        return 0
    if opcode == "custom-call":
        return _HIDDEN_FLOPS
    if opcode == "dot":
        axes = message.dot_dimension_numbers.lhs_contracting_dimensions
        return 2 * elements * math.prod(int(operands[0].shape.dimensions[axis]) for axis in axes)
    if opcode == "convolution":
        kernel = list(map(int, operands[1].shape.dimensions))
        del kernel[message.convolution_dimension_numbers.kernel_output_feature_dimension]
        return 2 * elements * math.prod(kernel)
    if opcode == "reduce":
        return instruction.operands[0].elements
    if opcode == "reduce-window":
        return elements * math.prod(int(axis.size) for axis in message.window.dimensions)
    return elements


# An `op_name` has the scopes of an instruction, and then its primitive.


def split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, depth, start = [], 0, 0
    for index, char in enumerate(text):
        if char in "([":
            depth += 1
        elif char in ")]":
            depth -= 1
        if char == separator and depth <= 0:
            parts.append(text[start:index])
            start = index + 1
    return [*parts, text[start:]]


def merged_names(op_name: str) -> list[str]:
    """The names in a combined collective's name: `a/(b/x:c/y)` has `a/b/x` and `a/c/y`."""
    if op_name.endswith(")"):
        *shared, last = split_outside_brackets(op_name, "/")
        if last.startswith("(") and "/" in op_name:
            ends = split_outside_brackets(last[1:-1], ":")
            return [name for end in ends for name in merged_names("/".join([*shared, end]))]
    return [op_name]


def primitive_of(op_name: str) -> str:
    return op_name.partition("[")[0].rpartition("/")[2]
