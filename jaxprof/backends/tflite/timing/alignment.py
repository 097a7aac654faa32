"""Finds where each of the profiler's events came from. An event has a name, and nothing else.

The legend is the same graph's events, run so that each one's slice is known. The two lists differ
where the runtime merges or drops ops across slices.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Legend = Sequence[tuple[str, int]]  # each name with its slice


@dataclass(frozen=True)
class Origin:
    """The slices that an event may have come from."""

    slices: tuple[int, ...] = ()
    # Whether the event does the work of all the slices. If not, it is one unknown slice's.
    is_all: bool = True


def align(legend: Legend, events: Sequence[str]) -> list[Origin]:
    origins = [Origin()] * len(events)
    waiting = [(range(len(legend)), range(len(events)))]
    while waiting:
        known, unknown = waiting.pop()
        anchors = _anchors({i: legend[i][0] for i in known}, {i: events[i] for i in unknown})
        if not anchors:
            gap = slice(unknown.start, unknown.stop)
            origins[gap] = _in_a_gap(legend[known.start : known.stop], events[gap])
            continue
        starts = known.start, unknown.start
        for entry, event in [*anchors, (known.stop, unknown.stop)]:
            if event < unknown.stop:
                origins[event] = Origin((legend[entry][1],))
            if event > starts[1]:
                waiting.append((range(starts[0], entry), range(starts[1], event)))
            starts = entry + 1, event + 1
    return origins


def _anchors(*sides: dict[int, str]) -> list[tuple[int, int]]:
    """Pairs the positions of the names that both sides have equally often and in one order."""
    ours, theirs = (Counter(side.values()) for side in sides)
    kept = [{i: name for i, name in side.items() if ours[name] == theirs[name]} for side in sides]
    is_in_order = list(kept[0].values()) == list(kept[1].values())
    return list(zip(kept[0], kept[1], strict=True)) if is_in_order else []


def _in_a_gap(legend: Legend, events: Sequence[str]) -> Iterator[Origin]:
    """The origins of the events between two anchors, given the legend between those anchors."""
    all_slices = tuple(dict.fromkeys(index for _, index in legend))
    named: dict[str, dict[int, None]] = {}
    for name, index in legend:
        named.setdefault(name, {})[index] = None
    slices_by_name = {name: tuple(indices) for name, indices in named.items()}
    for name in events:
        if len(events) > len(legend):  # Some are the work of no slice here.
            yield Origin()
        elif name in slices_by_name:
            yield Origin(slices_by_name[name], is_all=len(slices_by_name[name]) == 1)
        else:
            yield Origin(all_slices, is_all=len(events) == 1 or len(all_slices) == 1)
