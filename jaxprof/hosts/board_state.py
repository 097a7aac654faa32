"""A machine's state over one case, from what its agent reported."""

from collections.abc import Sequence

from jaxprof.hosts.replies import Condition, Description, Platform
from jaxprof.results.resources import Board


def board_of(platform: Platform, found: Description, conditions: Sequence[Condition]) -> Board:
    """The first condition is from before the model ran."""
    before, during = conditions[0], conditions[1:]
    clusters = list(zip(*(each.clocks for each in during or conditions), strict=False))
    governors = dict.fromkeys(clock.governor for clock in before.clocks if clock.governor)
    throttled = None  # unless the board has some way to tell
    if slowdowns(conditions):
        throttled = True
    elif before.slowed_by is not None or before.events:
        throttled = False
    return Board(
        machine=platform.machine,
        python=platform.python,
        model=found.model,
        os=found.os,
        cpu=found.cpu,
        cores=found.cores,
        power_mode=found.power_mode,
        governor=" + ".join(governors) or None,
        clocks_mhz=[_lowest_mhz([clock.khz for clock in each]) for each in clusters],
        most_clocks_mhz=[_lowest_mhz([clock.most_khz for clock in each]) for each in clusters],
        temperature_before_c=before.temperature_c,
        temperature_after_c=during[-1].temperature_c if during else None,
        throttled=throttled,
    )


def slowdowns(conditions: Sequence[Condition]) -> list[str]:
    """The causes of any throttling between the first condition and the last."""
    first, last = conditions[0], conditions[-1]
    causes = [cause for each in conditions for cause in each.slowed_by or ()]
    causes += [name for name, count in last.events.items() if count > first.events.get(name, count)]
    # A governor moves the clock, but only the system lowers its limit.
    for each in conditions[1:]:
        for was, now in zip(first.clocks, each.clocks, strict=False):
            if was.most_khz and now.most_khz and now.most_khz < was.most_khz:
                causes.append("a lowered clock limit")
    return list(dict.fromkeys(causes))


def _lowest_mhz(readings: Sequence[int | None]) -> float | None:
    return min((khz / 1000 for khz in readings if khz), default=None)


def machine_of(found: Description) -> dict[str, str]:
    """A board's facts, under the names that `machine_facts` gives to this machine's."""
    facts = {"os": found.os, "cpu": found.cpu, "cores": found.cores}
    return {name: str(value) for name, value in facts.items() if value}
