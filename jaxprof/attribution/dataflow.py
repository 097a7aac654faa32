"""Follows an array through tuples, fusions and loops, from what makes it to what reads it."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

from jaxprof.attribution.hlo import ENDINGS, Instruction

# An instruction, and for a combined collective, which of its arrays. Of a concatenation, ~k is the
# part that its operand k gives.
Array = tuple[Instruction, int]
_IsEnd = Callable[[Instruction], bool]

_PASS_ON = ENDINGS | {"opt-barrier", "add-dependency", "domain", "copy-start"}
# The operands that hold data, by opcode. The other operands are indices or padding.
_DATA_OPERANDS = {"dynamic-slice": [0], "gather": [0], "pad": [0], "dynamic-update-slice": [1, 0]}
_MOST_VISITS = 500


class Dataflow:
    def __init__(self, instructions: Iterable[Instruction]) -> None:
        self._readers: dict[Array, list[Array]] = defaultdict(list)
        for each in instructions:
            if not _is_plumbing(each):
                for part in range(len(each.message.sizes) if each.message else 1):
                    for array in _data_of((each, part)):
                        self._readers[array].append((each, part))

    def readers(self, start: Array, is_end: _IsEnd) -> list[Instruction]:
        """Downstream on each path, the first instruction that `is_end` takes or nothing reads."""
        return _ends(start, lambda array: self._readers.get(array, ()), is_end)

    def makers(self, start: Array, is_end: _IsEnd) -> list[Instruction]:
        """Upstream on each path, the first instruction that `is_end` takes, or the path's start.

        The nearest instruction comes first.
        """
        return _ends(start, _data_of, is_end)

    def depends_on(self, instruction: Instruction, opcode: str) -> bool:
        """Whether an instruction with this opcode feeds any operand, an index included."""

        def inputs(array: Array) -> Iterator[Array]:
            return (made for operand in array[0].operands for made in _makers_of(operand))

        found = _ends((instruction, 0), inputs, lambda x: x.opcode == opcode or bool(x.message))
        return any(each.opcode == opcode for each in found)


def _ends(
    start: Array, neighbours: Callable[[Array], Iterable[Array]], is_end: _IsEnd
) -> list[Instruction]:
    seen, queue, found = {start}, deque([start]), []
    while queue:
        array = queue.popleft()
        near = list(neighbours(array)) if len(seen) < _MOST_VISITS else []
        if not near and array != start:
            found.append(array[0])
        for each in near:
            if each not in seen:
                seen.add(each)
                if is_end(each[0]):
                    found.append(each[0])
                else:
                    queue.append(each)
    return found


def _is_plumbing(instruction: Instruction) -> bool:
    is_tuple = instruction.opcode in ("tuple", "get-tuple-element")
    return is_tuple or instruction.opcode in _PASS_ON or bool(instruction.sources)


def _data_of(array: Array) -> Iterator[Array]:
    instruction, part = array
    operands = instruction.operands
    chosen = _DATA_OPERANDS.get(instruction.opcode, range(len(operands)))
    if instruction.message and len(instruction.message.sizes) > 1:
        chosen = [part]
    elif part < 0:
        chosen = [~part]
    return (made for at in chosen if at < len(operands) for made in _makers_of(operands[at]))


def _makers_of(operand: Instruction) -> Iterator[Array]:
    """The arrays that an operand can be: several, if a loop carries it or a cond returns it."""
    pending: list[tuple[Instruction, tuple[int, ...]]] = [(operand, ())]  # with a place in a tuple
    seen = set(pending)
    while pending and len(seen) < _MOST_VISITS:
        instruction, place = pending.pop()
        if not _is_plumbing(instruction):
            is_combined = instruction.message and len(instruction.message.sizes) > 1
            yield instruction, place[0] if place and is_combined else 0
            continue
        origins = instruction.sources or instruction.operands[:1]
        if instruction.opcode == "get-tuple-element":
            place = (instruction.tuple_index, *place)
        elif instruction.opcode == "tuple":
            origins = instruction.operands
            if place:
                origins = origins[place[0] : place[0] + 1]
            place = place[1:]
        fresh = [(origin, place) for origin in origins if (origin, place) not in seen]
        seen.update(fresh)
        pending += reversed(fresh)
