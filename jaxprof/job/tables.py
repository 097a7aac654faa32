"""What passes between the job and the copy of it in which layers are named."""

from typing import NamedTuple

from jaxprof.results.profile import Case

MOST_CALLS = 50  # of a program, in its table


class TwinRequest(NamedTuple):
    number: int  # of the program's mark
    needs_legend: bool


class Table(NamedTuple):
    number: int  # of the program's mark
    function: str
    case: Case | str  # or why there is none
    is_usual: bool  # Most of the function's calls ran this program.
