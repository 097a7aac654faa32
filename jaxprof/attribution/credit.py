"""Credits each kernel's time to a layer. See "From kernels to layers" in docs/method.md."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic

from jaxprof.attribution.collectives import Collectives
from jaxprof.attribution.hlo import Instruction
from jaxprof.attribution.origins import Label, Naming, Origins
from jaxprof.attribution.tally import KernelSource, Stray, collective_in
from jaxprof.results.profile import LAYOUT_ROW, OTHER_ROW

# Work is counted in elements moved. Arithmetic decides, unless it touches few of the elements.
_MOVES_IN_A_FLOP = 4


@dataclass(frozen=True)
class KernelCredit(Generic[Label]):
    """Where one kernel's time goes. Its members are the layers that have work in the kernel."""

    layer: Label | None = None
    bracket: str = OTHER_ROW  # the kernel's row, if it has no layer
    members: dict[Label, int] = field(default_factory=dict)  # each layer's work in the kernel
    # For each member with a matmul or a convolution, the size of its result and its operation.
    products: dict[Label, int] = field(default_factory=dict)
    product_kinds: dict[Label, str] = field(default_factory=dict)  # as in `dot`
    serves: frozenset[Label] = frozenset()  # the layers that need a layout change
    order: tuple[Label, ...] = ()  # the members, in the order in which they finish
    # What each heavy member took in a program that keeps them apart, if there was one.
    fenced_ms: dict[Label, float] = field(default_factory=dict)
    message_bytes: dict[Label | str, int] = field(default_factory=dict)  # a collective's, by row
    undone_by: Instruction | None = None

    @property
    def parts(self) -> Mapping[Label | str, float]:
        """Each row's part of the time."""
        if whole := sum(self.message_bytes.values()):
            return {row: size / whole for row, size in self.message_bytes.items()}
        return dict(self.shares.items()) or {self.row: 1.0}

    @property
    def shares(self) -> dict[Label, float]:
        """Each heavy member's part of the time, if several have a matmul or a convolution."""
        if len(self.products) < 2:
            return {}
        weights = self.fenced_ms or {each: self.members[each] for each in self.products}
        return {each: weight / sum(weights.values()) for each, weight in weights.items()}

    def hosts(self, heavy: Collection[Label]) -> dict[Label, Label]:
        """Maps each heavy member to itself, and each light member to the heavy one before it."""
        order = list(dict.fromkeys([*self.order, *self.members]))
        host = next(each for each in order if each in heavy)
        hosts = {}
        for member in order:
            if member in heavy:
                host = member
            hosts[member] = host
        return hosts

    @property
    def row(self) -> Label | str:
        return self.bracket if self.layer is None else self.layer


Credits = Mapping[KernelSource, KernelCredit[Label]]


def credit_each(sources: Iterable[KernelSource], naming: Naming[Label]) -> Credits[Label]:
    """`sources` come in the order in which they ran."""
    origins, unique = Origins(naming), dict.fromkeys(sources)
    copies: Counter[Hashable] = Counter()
    # Equal matmuls are told apart by their order, so none may be looked up ahead of its turn.
    for kernel in unique:
        leaves = kernel.leaves() if isinstance(kernel, Instruction) else ()
        copies.update({_work_of(leaf, origins.of(leaf)) for leaf in leaves})
    collectives = Collectives([x for x in unique if isinstance(x, Instruction)], naming, origins)
    credits = {}
    for source in unique:
        if collective := collective_in(source):
            credits[source] = _credit_collective(collective, collectives)
        else:
            credits[source] = _credit_kernel(source, origins, copies)
    return credits


def _credit_collective(
    collective: Instruction, collectives: Collectives[Label]
) -> KernelCredit[Label]:
    sizes = collectives.bytes_by_layer(collective)
    return KernelCredit(
        layer=max(sizes, key=sizes.__getitem__, default=None),
        message_bytes={OTHER_ROW if layer is None else layer: x for layer, x in sizes.items()},
        undone_by=collectives.undone_by(collective),
    )


def _work_of(leaf: Instruction, label: Hashable) -> Hashable:
    return label, leaf.op_name, leaf.opcode, leaf.flops


def _credit_kernel(
    source: KernelSource, origins: Origins[Label], copies: Counter[Hashable]
) -> KernelCredit[Label]:
    """`copies` counts the kernels that do each piece of work."""
    if isinstance(source, Stray):
        return KernelCredit(bracket=LAYOUT_ROW if source.is_copy else OTHER_ROW)
    computed: Counter[Label] = Counter()
    moved: Counter[Label] = Counter()
    products: dict[Label, int] = {}
    kinds: dict[Label, str] = {}
    repeats: dict[Label, int] = {}
    last_seen: dict[Label | None, int] = {}
    unnamed = copied = 0
    for place, leaf in enumerate(source.leaves()):
        label = origins.of(leaf)
        last_seen[label] = place
        if label is None and leaf.flops:
            unnamed += _MOVES_IN_A_FLOP * leaf.flops
        elif label is None:
            copied = max(copied, leaf.moved)
        elif leaf.flops:
            computed[label] += _MOVES_IN_A_FLOP * leaf.flops
            count = copies[_work_of(leaf, label)]
            repeats[label] = min(repeats.get(label, count), count)
            if leaf.is_product:
                products[label] = max(products.get(label, 0), leaf.elements)
                kinds[label] = leaf.operation
        else:
            moved[label] += leaf.moved

    members = {label: computed[label] + moved[label] for label in (*computed, *moved)}
    most = max(members.values(), default=0)
    # A kernel that works out an index or a scale, and copies a whole array, is a copy.
    if not (members or unnamed) or (copied > max(most, unnamed) and not moved):
        return KernelCredit(bracket=LAYOUT_ROW, members=members, serves=origins.served_by(source))
    if unnamed > most:
        return KernelCredit(bracket=OTHER_ROW, members=members)
    # XLA repeats a chain of cheap layers in each kernel that needs its end, so of equals the least
    # repeated wins. Then the first does: a convolution holds its bias and the ReLU after it.
    layer = max(members, key=lambda label: (members[label], -repeats.get(label, 1)))
    order = tuple(sorted(members, key=last_seen.__getitem__))
    return KernelCredit(layer, members=members, products=products, product_kinds=kinds, order=order)
