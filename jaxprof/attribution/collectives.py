"""Which layer each collective belongs to. See "Collectives" in docs/method.md."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Generic

from jaxprof.attribution.dataflow import Array, Dataflow
from jaxprof.attribution.hlo import Instruction, primitive_of
from jaxprof.attribution.origins import Label, Naming, Origins
from jaxprof.results.communication import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER

_REDUCTIONS = (ALL_REDUCE, REDUCE_SCATTER)
# The model asked for a collective that came from these primitives. The partitioner adds the others.
_ASKED_FOR = re.compile(
    r"(?P<constraint>sharding_constraint|reshard|device_put)|p(sum|max|min|permute|broadcast)\w*"
    r"|\w*(all_gather|all_to_all|reduce_scatter)\w*"
)
# These opcodes combine elements, so how an array is split matters to them.
_NEED_A_SHARDING = frozenset(
    {"dot", "convolution", "custom-call", "reduce", "reduce-window", "select-and-scatter"}
    | {"gather", "scatter", "sort", "fft", "triangular-solve", "cholesky", "ragged-dot"}
)


class Collectives(Generic[Label]):
    def __init__(
        self, kernels: Sequence[Instruction], naming: Naming[Label], origins: Origins[Label]
    ) -> None:
        """`kernels` are those of one program, in the order in which they ran."""
        self._naming, self._origins = naming, origins
        self._run_order = {kernel: position for position, kernel in enumerate(kernels)}

    def bytes_by_layer(self, collective: Instruction) -> Counter[Label | None]:
        assert collective.message
        found: Counter[Label | None] = Counter()
        for part, size in enumerate(collective.message.sizes):
            if concatenation := self._concatenation_of((collective, part)):
                for at, operand in enumerate(concatenation.operands):
                    owner = next(self._made_by((concatenation, ~at)), None)
                    found[owner] += size * operand.elements // concatenation.elements
            else:
                found[next(filter(None, self._owners((collective, part))), None)] += size
        return found

    def _concatenation_of(self, array: Array) -> Instruction | None:
        """The concatenation that makes this array, if XLA combined reductions so, as on a GPU."""

        def is_concatenation(each: Instruction) -> bool:
            is_its_own = primitive_of(each.op_name) == "concatenate"
            return each.opcode == "concatenate" and each.elements > 0 and not is_its_own

        message = array[0].message
        if not (message and message.kind in _REDUCTIONS):
            return None
        makers = self._flow.makers(array, lambda each: bool(each.flops) or is_concatenation(each))
        return makers[0] if len(makers) == 1 and is_concatenation(makers[0]) else None

    def _made_by(self, array: Array) -> Iterator[Label | None]:
        return map(
            self._origins.of,
            filter(self._does_layer_work, self._flow.makers(array, self._does_layer_work)),
        )

    def undone_by(self, collective: Instruction) -> Instruction | None:
        """The kernel that reshards the collective's result again, before any work needs it."""
        message = collective.message
        if not message or message.kind not in (ALL_GATHER, ALL_TO_ALL) or len(message.sizes) > 1:
            return None

        def undoes(each: Instruction) -> bool:
            if message.kind == ALL_TO_ALL:
                return bool(each.message and each.message.kind == ALL_TO_ALL)
            # Each device cuts its own part out again.
            is_part = (
                each.opcode == "dynamic-slice" and each.elements == collective.operands[0].elements
            )
            return is_part and self._flow.depends_on(each, "partition-id")

        ends = self._flow.readers(
            (collective, 0), lambda x: bool(x.message) or x.opcode in _NEED_A_SHARDING or undoes(x)
        )
        return self._kernel_of(ends[0]) if ends and all(map(undoes, ends)) else None

    def _owners(self, array: Array) -> Iterator[Label | None]:
        """The layers that one array of a collective may belong to, the likeliest first."""
        collective, part = array
        assert collective.message
        names, count = collective.op_names or [collective.op_name], len(collective.message.sizes)
        name = names[part] if len(names) == count else ""
        own, is_asked_for = self._naming.label(name), _ASKED_FOR.fullmatch(primitive_of(name))
        is_constraint = is_asked_for and is_asked_for["constraint"]
        # Newer versions of XLA label a collective after what made its operand, which may be a
        # constraint that the collective only follows.
        is_passed_on = is_constraint and own == next(self._made_by(array), None)
        if own and is_asked_for and not (is_passed_on or self._naming.spans_model(own)):
            yield own
        if collective.message.kind not in _REDUCTIONS:
            yield self._first_reader(array)
        elif count == 1 and not is_asked_for:
            yield own
        yield from self._made_by(array)
        yield own
        yield self._first_reader(array)

    def _first_reader(self, array: Array) -> Label | None:
        def position(leaf: Instruction) -> int:
            kernel = self._kernel_of(leaf)
            return self._run_order[kernel] if kernel else len(self._run_order)

        readers, now = (
            filter(self._does_layer_work, self._flow.readers(array, self._does_layer_work)),
            position(array[0]),
        )
        first = min(readers, key=lambda leaf: (position(leaf) < now, position(leaf)), default=None)
        return self._origins.of(first) if first else None

    def _does_layer_work(self, leaf: Instruction) -> bool:
        return bool(leaf.flops or leaf.opcode == "gather") and self._origins.of(leaf) is not None

    def _kernel_of(self, leaf: Instruction) -> Instruction | None:
        return next((each for each in leaf.outwards() if each in self._run_order), None)

    @cached_property
    def _flow(self) -> Dataflow:
        """The dataflow of all that the kernels depend on, since a bitcast, say, is in no trace."""
        found, pending = dict.fromkeys(self._run_order), list(self._run_order)
        while pending:
            each = pending.pop()
            fresh = [x for x in (*each.operands, *each.sources) if x not in found]
            found |= dict.fromkeys(fresh)
            pending += fresh
        return Dataflow(found)
