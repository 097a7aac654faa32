"""What `tune` and `layers --against` concluded, as the report's JavaScript is given it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxprof.comparing.pairing import LETTERS
from jaxprof.reports.page.sheets import sheet_data
from jaxprof.reports.sheet import printable
from jaxprof.reports.tuning import Block, advice, candidates_csv, candidates_sheet, printable_code
from jaxprof.results.profile import GateResult, Profile
from jaxprof.results.search import SearchResult
from jaxprof.results.secrets import MASK
from jaxprof.results.tuning import MODULE_NAME, Tuning

_Data = dict[str, Any]

_GATE_TITLES = {True: "The gate passes", False: "The gate fails", None: "No verdict"}


def verdicts_data(profiles: Sequence[Profile]) -> list[_Data]:
    """One for each run that ended a search, or was gated. Its code has line ends and tabs."""
    found = []
    letters = {run.id: letter for run, letter in zip(profiles, LETTERS, strict=False) if run.id}
    for run, letter in zip(profiles, LETTERS, strict=False):
        if run.search:
            baseline = next((x for x in profiles if x.id and x.id == run.baseline), None)
            data = _search(run, run.search, baseline)
        elif run.gate:
            data = _gate(run.gate)
        else:
            continue
        if run.baseline in letters:
            data["sides"] = f"Below, {letters[run.baseline]} is before and {letter} is after."
            if run.search:
                data["sides"] += " Those two runs were timed apart, so their ratio is less exact."
        elif run.baseline:
            data["sides"] = printable(
                f"The layers before are in run {run.baseline}, which is not in this report."
            )
        found.append(data | {"letter": letter, "name": printable(run.id or run.model)})
    return found


def is_before_and_after(profiles: Sequence[Profile]) -> bool:
    return len(profiles) == 2 and bool(profiles[0].id) and profiles[1].baseline == profiles[0].id


def _gate(gate: GateResult) -> _Data:
    blocks = [_block(Block(text)) for text in gate.sentences]
    return {"title": _GATE_TITLES[gate.passed], "blocks": blocks}


def _search(run: Profile, search: SearchResult, baseline: Profile | None) -> _Data:
    # The table asks the original only what the tuned run can answer too.
    original = baseline or replace(run, id=run.baseline or run.id)
    result = Tuning(**vars(search), original=original, tuned=run if run.baseline else None)
    sheet = candidates_sheet(result, result.candidates)
    columns = [replace(each, cells=list(map(printable, each.cells))) for each in sheet.columns]
    head, *lines = candidates_csv(result, result.candidates).splitlines()
    table = sheet_data(replace(sheet, columns=columns, totals=[]), has_header=False)
    return {
        "title": "What tune found" + (" so far" if search.partial else ""),
        "totals": [list(map(printable, pair)) for pair in sheet.totals],
        "blocks": list(_blocks(result)),
        "candidates": table
        | {
            "notes": list(map(printable, table["notes"])),
            "csvHead": head,
            "csvLines": [[line] for line in lines],
        },
    }


def _blocks(result: Tuning) -> Iterator[_Data]:
    yield from map(_block, advice(result))
    yield from (_block(Block(text)) for text in (result.failure, result.emit_failure) if text)
    if result.module_file and result.best:  # The page may be read far from that file.
        name = result.module_file.replace("\\", "/").rpartition("/")[2] or f"{MODULE_NAME}.py"
        block = Block(f"The text of {name}", "python", result.best.module)
        yield _block(block) | {"isFolded": True}


def _block(block: Block) -> _Data:
    data = {"text": printable(block.text)}
    if block.code:
        data |= {"language": block.language, "code": printable_code(block.code)}
    if MASK in block.code:
        data["note"] = f"{MASK} hides a secret or a home folder. Put it back before you use this."
    return data
