"""Finds the calls whose traces lack events. The profiler drops them without a word."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jaxprof.attribution.hlo import HloProgram, Instruction
from jaxprof.attribution.tally import KernelSource


@dataclass(frozen=True)
class KernelCounts:
    missing: frozenset[Instruction]
    regular: int  # events of the instructions that run equally often in every call


class Expectation:
    """What a whole trace of one execution of a program holds."""

    def __init__(self, program: HloProgram, has_light_work: bool = True) -> None:
        """`has_light_work` is false for a TPU, whose trace may lack light instructions' events."""
        self.regular = {instruction: times for instruction, times in program.launched() if times}
        # The runtime may skip a copy, and a custom call may be a mere marker.
        self._certain = [
            instruction
            for instruction in self.regular
            if any(
                i.is_product or i.message or (has_light_work and i.flops and not i.target)
                for i in instruction.leaves()
                if i.flops or i.message
            )
        ]

    def counts_of(self, launches: Counter[KernelSource]) -> KernelCounts:
        def ran_as_one_kernel(instruction: Instruction) -> bool:
            outer = instruction.outer
            return outer is not None and (outer in launches or ran_as_one_kernel(outer))

        missing = frozenset(
            instruction
            for instruction in self._certain
            if launches[instruction] < self.regular[instruction]
            and not ran_as_one_kernel(instruction)
        )
        return KernelCounts(missing, sum(launches[instruction] for instruction in self.regular))


def most_complete_calls(calls: Sequence[KernelCounts]) -> list[int]:
    """The indices of the calls that lack the fewest events."""
    fewest = min(len(call.missing) for call in calls)
    best = {place: call.regular for place, call in enumerate(calls) if len(call.missing) == fewest}
    usual = usual_count(best.values())
    return [place for place, count in best.items() if count >= usual]


def usual_count(counts: Iterable[int]) -> int:
    """The commonest count. The largest may have one more kernel from a library's first call."""
    frequencies = Counter(count for count in counts if count)
    return max(frequencies, key=lambda count: (frequencies[count], count), default=0)
