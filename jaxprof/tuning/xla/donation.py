"""Donates the arguments that a function returns new versions of."""

from jaxprof.errors import first_few
from jaxprof.tuning.change import Change
from jaxprof.tuning.search import Search
from jaxprof.tuning.xla.outline import DONATE, XlaOutline

NAME = "donation"
_WHY = "The new arrays then take over the memory of the old ones, which are deleted by the call."


def run(search: Search[XlaOutline]) -> None:
    outline = search.outline
    if not outline.donatable:
        return search.leave_out("every argument that the call replaces, if any, is already donated")
    positions = tuple(sorted([*outline.calling.donated, *outline.donatable]))
    words = f"donate {first_few(list(outline.donatable.values()))}"
    search.attempt(Change(words, _WHY, settings={DONATE: positions}, is_for_memory=True))
