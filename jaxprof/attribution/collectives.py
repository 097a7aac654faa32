"""Whose each collective is. See "Whose a collective is" in docs/sharding.md."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Generic

from jaxprof.attribution.dataflow import Array, Dataflow
from jaxprof.attribution.hlo import Instruction
from jaxprof.attribution.op_names import primitive_of
from jaxprof.attribution.origins import Label, Naming, Origins
from jaxprof.results.communication import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER

_REDUCTIONS = (ALL_REDUCE, REDUCE_SCATTER)
# With one of these, the model itself asked for it. Otherwise the partitioner added it.
_ASKED_FOR = re.compile(
    r"(?P<constraint>sharding_constraint|reshard|device_put)|p(sum|max|min|permute|broadcast)\w*"
    r"|\w*(all_gather|all_to_all|reduce_scatter)\w*"
)
# They combine elements, so how an array is split matters to them.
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
        self._turns = {kernel: turn for turn, kernel in enumerate(kernels)}

    def bytes_by_layer(self, collective: Instruction) -> Counter[Label | None]:
        assert collective.message
        found: Counter[Label | None] = Counter()
        for part, size in enumerate(collective.message.sizes):
            if joint := self._joint((collective, part)):
                for at, operand in enumerate(joint.operands):
                    owner = next(self._made_by((joint, ~at)), None)
                    found[owner] += size * operand.elements // joint.elements
            else:
                found[next(filter(None, self._owners((collective, part))), None)] += size
        return found

    def _joint(self, array: Array) -> Instruction | None:
        """For a GPU, XLA also combines reductions by concatenating their operands."""

        def is_joint(each: Instruction) -> bool:
            is_its_own = primitive_of(each.op_name) == "concatenate"
            return each.opcode == "concatenate" and each.elements > 0 and not is_its_own

        message = array[0].message
        if not (message and message.kind in _REDUCTIONS):
            return None
        makers = self._flow.makers(array, lambda each: bool(each.flops) or is_joint(each))
        return makers[0] if len(makers) == 1 and is_joint(makers[0]) else None

    def _made_by(self, array: Array) -> Iterator[Label | None]:
        return map(self._origins.of, filter(self._works, self._flow.makers(array, self._works)))

    def undone_by(self, collective: Instruction) -> Instruction | None:
        """The kernel that reshards its result again, if nothing before that needs it as it is."""
        message = collective.message
        if not message or message.kind not in (ALL_GATHER, ALL_TO_ALL) or message.sizes[1:]:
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
        """The likeliest first."""
        collective, part = array
        assert collective.message
        names, count = collective.op_names or [collective.op_name], len(collective.message.sizes)
        name = names[part] if len(names) == count else ""
        own, is_asked_for = self._naming.label(name), _ASKED_FOR.fullmatch(primitive_of(name))
        is_constraint = is_asked_for and is_asked_for["constraint"]
        # Newer versions of XLA label it after what made its operand, which may be a constraint
        # that it only follows.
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
        def turn(leaf: Instruction) -> int:
            kernel = self._kernel_of(leaf)
            return self._turns[kernel] if kernel else len(self._turns)

        readers, now = filter(self._works, self._flow.readers(array, self._works)), turn(array[0])
        first = min(readers, key=lambda leaf: (turn(leaf) < now, turn(leaf)), default=None)
        return self._origins.of(first) if first else None

    def _works(self, leaf: Instruction) -> bool:
        return bool(leaf.flops or leaf.opcode == "gather") and self._origins.of(leaf) is not None

    def _kernel_of(self, leaf: Instruction) -> Instruction | None:
        return next((each for each in leaf.outwards() if each in self._turns), None)

    @cached_property
    def _flow(self) -> Dataflow:
        """Of all that the kernels depend on, since a bitcast, say, is in no trace."""
        found, pending = dict.fromkeys(self._turns), list(self._turns)
        while pending:
            each = pending.pop()
            fresh = [x for x in (*each.operands, *each.sources) if x not in found]
            found |= dict.fromkeys(fresh)
            pending += fresh
        return Dataflow(found)
