"""Decides whose time each kernel is. See "From kernels to layers" in docs/method.md."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from jaxprof.attribution.hlo import Instruction
from jaxprof.attribution.tally import Source, Stray
from jaxprof.results.profile import LAYOUT_ROW, OTHER_ROW

Label = TypeVar("Label", bound=Hashable)

# If one of these is what a move came from, the model asked for it. Otherwise the compiler did.
_MOVING_PRIMITIVES = frozenset(
    {"broadcast_in_dim", "concatenate", "convert_element_type", "bitcast_convert_type", "copy"}
    | {"dynamic_slice", "dynamic_update_slice", "gather", "iota", "pad", "reshape", "rev"}
    | {"scatter", "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"}
)
# Work is counted in elements moved. Arithmetic decides, unless it is next to nothing.
_MOVES_IN_A_FLOP = 100
# How far to look for a labelled neighbour. Unlabelled runs are a few instructions long.
_MOST_VISITS = 200


class Naming(Protocol[Label]):
    """How the layers of a model show in its HLO."""

    def label(self, op_name: str) -> Label | None:
        """The layer that an instruction came from."""

    def owner_of_product(
        self, product: Instruction, before: Sequence[Label], after: Sequence[Label]
    ) -> Label | None:
        """The layer of a matmul or a convolution, whose label XLA may have dropped or replaced."""


@dataclass(frozen=True)
class Credit(Generic[Label]):
    layer: Label | None = None
    bracket: str = OTHER_ROW  # its row, if it has no layer
    members: dict[Label, int] = field(default_factory=dict)  # each layer's work in it
    products: dict[Label, int] = field(default_factory=dict)  # the size of each one's result
    serves: frozenset[Label] = frozenset()  # the layers that need a layout change

    @property
    def row(self) -> Label | str:
        return self.bracket if self.layer is None else self.layer


Credits = Mapping[Source, Credit[Label]]


def credit_each(sources: Iterable[Source], naming: Naming[Label]) -> Credits[Label]:
    judge = _Judge(naming)
    return {source: judge.decide(source) for source in dict.fromkeys(sources)}


class _Judge(Generic[Label]):
    def __init__(self, naming: Naming[Label]) -> None:
        self._naming = naming

    def decide(self, source: Source) -> Credit[Label]:
        if isinstance(source, Stray):
            return Credit(bracket=LAYOUT_ROW if source.is_copy else OTHER_ROW)
        work: Counter[Label | None] = Counter()
        moved: Counter[Label | None] = Counter()
        products: dict[Label, int] = {}
        for leaf in source.leaves():
            if leaf.flops:
                work[label := self._computed_for(leaf, source)] += _MOVES_IN_A_FLOP * leaf.flops
                if leaf.is_product and label is not None:
                    products[label] = max(products.get(label, 0), leaf.elements)
            else:
                moved[self._moved_for(leaf)] += leaf.elements
        unnamed_work, compilers_moves = work.pop(None, 0), moved.pop(None, 0)
        work.update(moved)
        members = {label: amount for label, amount in work.items() if label is not None}

        # A kernel that works out an index or a scale, and copies a whole array, is a copy.
        is_copy = compilers_moves and max(unnamed_work, *work.values(), 0) < source.elements
        if (is_copy and not moved) or not (members or unnamed_work):
            return Credit(None, LAYOUT_ROW, members, serves=self._served_by(source))
        if not members:
            return Credit()
        # Of equals, the first wins: a convolution holds its bias and the ReLU after it.
        return Credit(max(members, key=members.__getitem__), members=members, products=products)

    def _computed_for(self, leaf: Instruction, kernel: Instruction) -> Label | None:
        if leaf.is_product:
            before, after = self._nearest(leaf, _operands), self._nearest(leaf, _users)
            if (owner := self._naming.owner_of_product(leaf, before, after)) is not None:
                return owner
        if leaf.op_name:
            return self._naming.label(leaf.op_name)
        # XLA splits an operation into steps, and labels the last.
        nearest = self._nearest(leaf, _users) or self._nearest(leaf, _operands)
        return nearest[0] if nearest else self._naming.label(kernel.op_name)

    def _moved_for(self, leaf: Instruction) -> Label | None:
        op_name = leaf.op_name
        is_asked_for = op_name.rpartition("/")[2].partition("[")[0] in _MOVING_PRIMITIVES
        return self._naming.label(op_name) if is_asked_for else None

    def _served_by(self, kernel: Instruction) -> frozenset[Label]:
        labels = {self._naming.label(leaf.op_name) for leaf in (kernel, *kernel.leaves())} - {None}
        if len(labels) != 1:
            labels = set(map(self._reader, _search(kernel, _users, self._is_work)))
        return frozenset(label for label in labels if label is not None)

    def _is_work(self, instruction: Instruction) -> bool:
        return bool(instruction.flops) or self._moved_for(instruction) is not None

    def _reader(self, leaf: Instruction) -> Label | None:
        return self._computed_for(leaf, leaf) if leaf.flops else self._moved_for(leaf)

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
