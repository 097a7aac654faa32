"""Which slices the GPU runs inside the whole model. The accelerator says only how many."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.slices import Slice, unpacked_weights
from jaxprof.backends.tflite.timing.replies import Fallback, Verdict


@dataclass(frozen=True)
class Placement:
    order: list[int]  # in which the slices run
    on_gpu: frozenset[int]
    verdicts: Mapping[int, Verdict]
    is_certain: bool = True  # If not, some of `on_gpu` ran on the CPU.

    @cached_property
    def refused(self) -> dict[int, str]:
        """The GPU's reason for each slice that it refuses when given that slice alone."""
        return {index: each.refusal for index, each in self.verdicts.items() if each.refusal}


def place(
    deployable: Deployable, verdicts: Mapping[int, Verdict], fallback: Fallback | None
) -> Placement:
    slices, everything = deployable.slices, list(range(len(deployable.slices)))
    if fallback is None:
        return Placement(everything, frozenset(everything), verdicts)
    taken = frozenset(index for index, each in verdicts.items() if not each.refusal)
    unpackers = set(unpacked_weights(deployable.graph).values())

    def ops_of(partition: Sequence[int]) -> set[int]:
        return {op for index in partition for op in slices[index].ops}

    partitions = _partitions(slices, taken)
    candidates = [each for each in partitions if each[0] in taken]
    largest = max(candidates, key=lambda each: len(ops_of(each) - unpackers), default=[])
    if fallback.ops_on_gpu not in (len(ops_of(largest)), len(ops_of(largest) - unpackers)):
        return Placement(everything, taken, verdicts, is_certain=False)
    return Placement([i for each in partitions for i in each], frozenset(largest), verdicts)


def _partitions(slices: Sequence[Slice], taken: frozenset[int]) -> list[list[int]]:
    """Partitions as TFLite does: each has all that is ready to run on its first op's processor."""
    not_yet_made = {tensor for each in slices for tensor in each.outputs}
    waiting, partitions = list(range(len(slices))), []
    while waiting:
        is_taken, partition, later = waiting[0] in taken, [], []
        for index in waiting:
            is_ready = index == waiting[0] or not_yet_made.isdisjoint(slices[index].inputs)
            if is_ready and (index in taken) == is_taken:
                partition.append(index)
                not_yet_made.difference_update(slices[index].outputs)
            else:
                later.append(index)
        partitions.append(partition)
        waiting = later
    return partitions
