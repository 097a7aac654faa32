"""The table that gives a job's longest compile to the lines that made its operations."""

from jaxprof.errors import plural
from jaxprof.reports import units
from jaxprof.reports.sheet import Column, Note, Sheet
from jaxprof.results.job import JobPart, LineOperations, UnrolledLoop

_MOST_LINES, _MOST_MODULES = 6, 5
_NOTABLE_SHARE = 0.1  # of the wall time
_LONGEST_CODE = 48


def shorten_code(code: str) -> str:
    return code if len(code) <= _LONGEST_CODE else f"{code[: _LONGEST_CODE - 3]}..."


def describe_loop(loop: UnrolledLoop) -> str:
    times = f"{loop.iterations:,} times"
    if len(loop.places) > 1:
        lines = " and ".join(place.short for place in loop.places)
        return f"The nested Python loops at {lines} are together unrolled {times}"
    place = loop.places[0]
    code = f" ({shorten_code(place.text).removesuffix(':')})" if place.text else ""
    return f"The Python loop at {place.short}{code} is unrolled {times}"


def origins_sheet(part: JobPart) -> Sheet | None:
    # A line's eager compiles are of different programs, and the origins are of only one of them.
    whole_programs = (each for each in part.compiles if each.function or each.count == 1)
    analysed = [each for each in whole_programs if each.origins and each.origins.operations]
    longest = max(analysed, key=lambda each: each.time_ms, default=None)
    if not (longest and longest.origins) or longest.time_ms < _NOTABLE_SHARE * part.wall_ms:
        return None
    origins, whole = longest.origins, longest.origins.operations
    lines = origins.lines[:_MOST_LINES]
    names = [line.place.short if line.place else units.UNKNOWN for line in lines]
    if rest := whole - sum(line.operations for line in lines):
        lines, names = [*lines, LineOperations(None, rest)], [*names, "other lines"]
    shares = [line.operations / whole for line in lines]
    codes = [shorten_code(line.place.text) if line.place else "-" for line in lines]
    columns = [
        Column("Compiled from", names, is_key=True),
        Column("Function", [x.place.function if x.place else "-" for x in lines], hide_rank=2),
        Column("Code", codes, hide_rank=3, wraps=True),
    ]
    if any(line.module for line in lines):
        columns.append(Column("Module", [line.module or "-" for line in lines], hide_rank=4))
    times = [units.duration(share * longest.time_ms) for share in shares]
    columns += [
        Column("Operations", [f"{line.operations:,}" for line in lines], numeric=True),
        Column("Share", list(map(units.percent, shares)), numeric=True, hide_rank=1),
        Column("Time", times, numeric=True, marks=["~"] * len(lines)),
    ]
    totals = []
    if modules := list(origins.modules.items())[:_MOST_MODULES]:
        parts = (f"{name} {units.percent(count / whole, 0)}" for name, count in modules)
        totals.append(("By module", ", ".join(parts)))
    for loop in origins.loops:
        share = units.percent(loop.operations / whole, 0)
        totals.append(("Loop", f"{describe_loop(loop)}, with {share} of the operations."))
    took = "had taken" if longest.unfinished else "took"
    compiles = f" in {longest.count:,} compiles" if longest.count > 1 else ""
    return Sheet(
        columns,
        lead=[
            f"{longest.function or 'An eager operation'} has {plural(whole, 'operation')}, and "
            f"{took} {units.duration(longest.time_ms)} to trace and compile{compiles}."
        ],
        totals=totals,
        notes=[
            Note(
                "~ marks an estimate: the time is split by the count of operations. XLA does not "
                "say what each cost."
            )
        ],
    )
