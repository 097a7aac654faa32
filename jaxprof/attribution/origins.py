"""Which layer each instruction came from, also where XLA dropped its label."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from jaxprof.attribution.hlo import Instruction

Label = TypeVar("Label", bound=Hashable)

# The model asked for a move that came from one of these primitives. The compiler adds the others.
_MOVING_PRIMITIVES = frozenset(
    {"broadcast_in_dim", "concatenate", "convert_element_type", "bitcast_convert_type", "copy"}
    | {"dynamic_slice", "dynamic_update_slice", "gather", "iota", "pad", "reshape", "rev"}
    | {"scatter", "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"}
)
# How far to look for a labelled neighbour. Unlabelled runs are a few instructions long.
_MOST_VISITS = 200


class Naming(Protocol[Label]):
    """How the layers of a model show in its HLO."""

    def label(self, op_name: str) -> Label | None:
        """The layer that an `op_name` names."""

    def spans_model(self, label: Label) -> bool:
        """Whether the label's row works on the arrays of all layers, as an optimizer does."""

    def recover(
        self, instruction: Instruction, before: Sequence[Label], after: Sequence[Label]
    ) -> Label | None:
        """The layer of a matmul, a convolution or unlabelled work, given its nearest labels."""


class Origins(Generic[Label]):
    def __init__(self, naming: Naming[Label]) -> None:
        self._naming = naming
        self._known: dict[Instruction, Label | None] = {}

    def of(self, leaf: Instruction) -> Label | None:
        """The instruction's layer. None for a move that the compiler added, or unknown work."""
        if leaf not in self._known:
            self._known[leaf] = self._of_work(leaf) if leaf.flops else self._of_move(leaf)
        return self._known[leaf]

    def served_by(self, kernel: Instruction) -> frozenset[Label]:
        """The layers that need a layout change."""
        labels = {self._naming.label(leaf.op_name) for leaf in (kernel, *kernel.leaves())} - {None}
        if len(labels) != 1:
            ends = list(_search(kernel, _users, self._is_work))
            if not ends:  # A copy that nothing reads lays out a result, such as a gradient.
                ends = list(_search(kernel, _operands, self._is_work))
            labels = set(map(self.of, ends))
        return frozenset(label for label in labels if label is not None)

    def _is_work(self, instruction: Instruction) -> bool:
        return bool(instruction.flops) or self.of(instruction) is not None

    def _of_work(self, leaf: Instruction) -> Label | None:
        if leaf.op_name and not leaf.is_product:
            return self._naming.label(leaf.op_name)
        before, after = self._nearest(leaf, _operands), self._nearest(leaf, _users)
        return self._naming.recover(leaf, before, after)

    def _of_move(self, leaf: Instruction) -> Label | None:
        primitive = leaf.op_name.rpartition("/")[2].partition("[")[0]
        return self._naming.label(leaf.op_name) if primitive in _MOVING_PRIMITIVES else None

    def _nearest(
        self, start: Instruction, neighbours: Callable[[Instruction], list[Instruction]]
    ) -> list[Label]:
        def label_of(instruction: Instruction) -> Label | None:
            return None if instruction.is_free else self._naming.label(instruction.op_name)

        found = _search(start, neighbours, lambda each: label_of(each) is not None)
        return [label for label in map(label_of, found) if label is not None]


def _users(instruction: Instruction) -> list[Instruction]:
    """A fusion is entered by its parameters, which are users too. A loop is not looked past."""
    return [
        user
        for user in instruction.users
        if not user.inner or (user is instruction.outer and user.opcode in ("fusion", "call"))
    ]


def _operands(instruction: Instruction) -> list[Instruction]:
    return instruction.inner[-1:] if instruction.opcode == "fusion" else instruction.operands


def _search(
    start: Instruction,
    neighbours: Callable[[Instruction], list[Instruction]],
    is_wanted: Callable[[Instruction], bool],
) -> Iterator[Instruction]:
    """The first wanted instruction along each path from `start`, nearest first."""
    seen, queue = {start}, deque([start])
    while queue and len(seen) < _MOST_VISITS:
        for neighbour in neighbours(queue.popleft()):
            if neighbour not in seen:
                seen.add(neighbour)
                if not neighbour.inner and is_wanted(neighbour):
                    yield neighbour
                else:
                    queue.append(neighbour)
