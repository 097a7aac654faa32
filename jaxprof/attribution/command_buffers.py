"""Names the kernels of a command buffer (a CUDA graph), which a trace gives one name for all."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from jaxprof.attribution.events import KernelEvent
from jaxprof.attribution.hlo import CONTAINERS, HloProgram, Instruction


def is_command_buffer(event: KernelEvent) -> bool:
    return event.hlo_op.startswith("command_buffer")


def needs_legend(call: Sequence[KernelEvent]) -> bool:
    """A CUDA graph's kernels have their own names only in a trace that saw the graph recorded."""
    return any(event.in_graph or is_command_buffer(event) for event in call)


class Legend:
    """One call of the same program without command buffers, in which each kernel has its name."""

    def __init__(self, plain: Sequence[KernelEvent]) -> None:
        self._plain, self._kernels = plain, list(map(kernel_of, plain))

    def fits(self, call: Sequence[KernelEvent]) -> bool:
        return list(map(kernel_of, call)) == self._kernels

    def named(self, call: Sequence[KernelEvent]) -> list[KernelEvent]:
        """The call's events, named. A call that does not fit gives none, and counts as lost."""
        if not self.fits(call):
            return []
        return [
            replace(plain, start=event.start, end=event.end, launched=event.launched)
            for event, plain in zip(call, self._plain, strict=True)
        ]


def kernel_of(event: KernelEvent) -> str | None:
    """The kernel's name, or None for a copy or a fill, which CUDA makes a kernel in a graph."""
    return None if event.is_copy or event.name.startswith(("memcpy", "memset")) else event.name


# In a graph, XLA chooses a branch with a kernel of its own.
_CHOOSES_BRANCH = re.compile(r"set_\w*condition")
_MOST_KERNELS_OF_A_LIBRARY_CALL = 8

# A kernel's name, and the instruction that launches it. A library's kernel has no known name.
_Expected = tuple[str | None, str]


class BranchLegend:
    """A legend for a program whose calls take different branches.

    The call that is the legend took one branch of each cond. A fusion's kernel is named after its
    instruction, so the kernels of the other branches are known from the HLO and its schedule.
    """

    def __init__(self, plain: Sequence[KernelEvent], program: HloProgram) -> None:
        """`plain` is one call of the program without command buffers."""
        self._fusions = {_kernel_name(x) for x in program.by_name.values() if x.opcode == "fusion"}
        # A call is a sequence of stretches, and each stretch runs one of its alternatives.
        self._stretches: list[list[list[_Expected]]] = []
        for cond, events in groupby(plain, key=lambda event: _cond_around(event, program)):
            seen = [(_name_of(event), event.hlo_op) for event in events if _is_kernel(event)]
            own = [pair for pair in seen if cond and pair[1] == cond.name]
            others = [[*own, *_kernels_of(branch)] for branch in cond.branches] if cond else []
            self._stretches.append([list(seen), *others])

    def calls_in(self, events: Sequence[KernelEvent]) -> list[list[KernelEvent]]:
        """Splits the events into calls, and names their kernels.

        If any call does not fit, no calls are given: the rest would not stand for the job's.
        """
        positions = [at for at, event in enumerate(events) if _is_kernel(event)]
        names = [_name_of(events[at]) for at in positions]
        calls, reached = list[list[KernelEvent]](), 0
        while reached < len(names):
            if not (instructions := self._call_at(names, reached)):
                return []
            end = reached + len(instructions)
            named = dict(zip(positions[reached:end], instructions, strict=True))
            first = positions[reached] if calls else 0
            stop = positions[end] if end < len(positions) else len(events)
            span = range(first, stop)
            calls.append([self._name_event(events[at], named.get(at)) for at in span])
            reached = end
        return calls

    def _name_event(self, event: KernelEvent, instruction: str | None) -> KernelEvent:
        if instruction is None and (event.in_graph or is_command_buffer(event)):
            return replace(event, hlo_op="", is_copy=kernel_of(event) is None)
        return replace(event, hlo_op=instruction or event.hlo_op)

    def _call_at(self, names: Sequence[str], start: int) -> list[str] | None:
        """The instruction of each kernel, in the call that begins at `start`."""
        instructions: list[str] = []
        for at, alternatives in enumerate(self._stretches):
            following = self._stretches[(at + 1) % len(self._stretches)]
            here = start + len(instructions)
            matches = (self._match(each, names, here) for each in alternatives)
            fitting = [
                match
                for match in matches
                if match is not None
                and (
                    here + len(match) == len(names)
                    or any(self._match(x, names, here + len(match)) is not None for x in following)
                )
            ]
            if not fitting:
                return None
            longest = [match for match in fitting if len(match) == max(map(len, fitting))]
            if any(match != longest[0] for match in longest):  # Two branches look the same.
                return None
            instructions += longest[0]
        return instructions

    def _match(
        self, expected: Sequence[_Expected], names: Sequence[str], start: int
    ) -> list[str] | None:
        """The instruction of each kernel from `start` on, if the kernels are as expected."""
        found: list[str] = []
        groups = [list(own) for _, own in groupby(expected, key=lambda pair: pair[0] is None)]
        for group in groups:
            here = start + len(found)
            launched = list(names[here : here + len(group)])
            if group[0][0] is not None:
                if launched != [name for name, _ in group]:
                    return None
            elif len(launched) < len(group) or not self._fusions.isdisjoint(launched):
                return None
            elif len(group) == 1 and group is not groups[-1]:
                # One library call may launch several kernels, up to the next fusion.
                later = names[here : here + _MOST_KERNELS_OF_A_LIBRARY_CALL + 1]
                group *= next((n for n, name in enumerate(later) if name in self._fusions), 1)
            found += [instruction for _, instruction in group]
        return found


def _kernels_of(branch: Sequence[Instruction]) -> list[_Expected]:
    """The kernels that a branch launches. A call does not fit if its branch has a loop or cond."""
    return [
        (_kernel_name(each) if each.opcode in ("fusion", *CONTAINERS) else None, each.name)
        for each in branch
        if not each.is_free and each.opcode != "copy"
    ]


def _cond_around(event: KernelEvent, program: HloProgram) -> Instruction | None:
    instruction = program.by_name.get(event.hlo_op)
    outwards = instruction.outwards() if instruction else ()
    return next((x for x in reversed(list(outwards)) if x.opcode == "conditional"), None)


def _is_kernel(event: KernelEvent) -> bool:
    """Copies do not count, since they differ between a CUDA graph and plain launches."""
    name = kernel_of(event)
    return name is not None and not (name.startswith("copy") or _CHOOSES_BRANCH.match(name))


def _name_of(event: KernelEvent) -> str:
    return re.sub(r"\W", "_", event.name)


def _kernel_name(instruction: Instruction) -> str:
    return re.sub(r"\W", "_", instruction.same_kernel_as or instruction.name)
