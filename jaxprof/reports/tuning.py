"""What `tune` found, in each format. CSV's columns and JSON's keys are a contract."""

import html
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from jaxprof.analysis.views import check_count
from jaxprof.errors import RequestError, first_few
from jaxprof.reports import units
from jaxprof.reports.exports.csv_format import records_csv
from jaxprof.reports.exports.markup import markdown_text, render_html, render_markdown
from jaxprof.reports.sheet import Column, Note, Sheet, printable
from jaxprof.reports.tables.layer_sheet import header
from jaxprof.reports.tables.notes import shown_of
from jaxprof.reports.terminal.layout import Screen, render_terminal
from jaxprof.results.masking import masked
from jaxprof.results.tuning import FASTER, Candidate, Tuning

COLUMNS = (
    *("change", "experiment", "verdict", "reason", "best", "speedup", "low", "high", "time_ms"),
    *("error", "memory_bytes", "compiler_options", "keep_float", "gains_ms"),
)
_RANDOM_MARK = "*"
_WIDE = Screen()
_Block = tuple[str, str, str]  # a sentence, and the language and text of the code below it


def render_tuning(result: Tuning, format: str, top: int | None, screen: Screen = _WIDE) -> str:
    check_count("top", top)
    if format == "json":
        return _json(result)
    shown = result.candidates[:top]
    if format == "csv":
        return records_csv(COLUMNS, (_record(each, each is result.best) for each in shown))
    sheet, blocks = _sheet(result, shown), list(_advice(result))
    if format == "table":
        return render_terminal(sheet, screen) + "".join(_in_terminal(x, screen) for x in blocks)
    if format == "md":
        return render_markdown(sheet) + "".join(map(_in_markdown, blocks))
    if format == "html":
        return render_html(sheet, ()) + "".join(
            f"<p>{html.escape(text)}</p>" + f"<pre>{html.escape(code)}</pre>\n" * bool(code)
            for text, _, code in blocks
        )
    raise RequestError(f"Unknown format '{format}'.", "Choose table, csv, json, md or html.")


def _json(result: Tuning) -> str:
    document = {
        "model": result.original.model,
        "original": {
            "run": result.original.id,
            "time_ms": result.original_ms,
            "error": result.original_error,
            "memory_bytes": result.original_memory_bytes,
        },
        "candidates": list(map(asdict, result.candidates)),
        "best": result.best and asdict(result.best) | {"run": result.tuned and result.tuned.id},
        "nearest": result.nearest and asdict(result.nearest),
        **{
            name: getattr(result, name)
            for name in ("meets_limits", "max_error", "max_memory_bytes")
        },
        **{name: getattr(result, name) for name in ("random", "not_tried", "partial")},
        **{
            name: getattr(result, name)
            for name in ("inconclusive", "suggested_time_s", "unchecked", "checked_batch")
        },
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _record(each: Candidate, is_best: bool) -> dict[str, object]:
    return asdict(each) | {
        "best": is_best,
        "error": None if each.error is None else f"{each.error:.6g}",
        "compiler_options": json.dumps(each.compiler_options) if each.compiler_options else None,
        "keep_float": "; ".join(each.keep_float),
        "gains_ms": "; ".join(f"{layer}={ms}" for layer, ms in each.gains_ms.items()),
    }


def _sheet(result: Tuning, shown: Sequence[Candidate]) -> Sheet:
    def cells(texts: Iterator[str]) -> list[str]:
        """Of one that failed, nothing is missing."""
        pairs = zip(shown, texts, strict=True)
        return ["-" if each.reason and text == units.UNKNOWN else text for each, text in pairs]

    marks = [_RANDOM_MARK * bool(result.random and each.error is not None) for each in shown]
    gains = [_gainers(list(each.gains_ms) if (each.low or 0) > 1 else []) for each in shown]
    columns = [
        Column("#", [str(number) for number in range(1, len(shown) + 1)], True, is_key=True),
        Column("Change", [each.change for each in shown], wraps=True, is_key=True),
        Column("Speed-up", cells(_times(each.speedup) for each in shown), True),
        Column("Interval", cells(map(_interval, shown)), True),
        Column("Error", cells(units.error(each.error) for each in shown), True, marks=marks),
        Column("Memory", cells(units.byte_count(each.memory_bytes) for each in shown), True),
        Column("Verdict", [each.verdict for each in shown]),
        *[Column("Gained", gains, hide_rank=3)] * any(gains),
    ]
    failures: dict[str, list[str]] = {}
    for number, each in enumerate(shown, start=1):
        if each.reason:
            failures.setdefault(f"{each.verdict}: {each.reason}.", []).append(f"#{number}")
    notes = [f"{', '.join(numbers)} {text}" for text, numbers in failures.items()]
    profile = masked(result.original)
    return Sheet(
        columns if shown else [],
        title=profile.model + " (partial search)" * result.partial,
        header=header(profile, profile.cases[0]),
        totals=list(_totals(result)),
        notes=[
            *shown_of(len(shown), len(result.candidates)),
            *map(Note, [*notes, *_notes(result)]),
        ],
    )


def _gainers(layers: Sequence[str]) -> str:
    return "".join(layers[:1]) + f" +{len(layers) - 1}" * (len(layers) > 1)


def _times(ratio: float | None) -> str:
    return units.UNKNOWN if ratio is None else f"{units.ratio(ratio)}x"


def _interval(each: Candidate) -> str:
    return (
        units.UNKNOWN
        if each.low is None
        else f"{units.ratio(each.low)} to {units.ratio(each.high)}"
    )


def _totals(result: Tuning) -> Iterator[tuple[str, str]]:
    def facts(time_ms: float | None, size: int | None, error: float | None) -> str:
        parts = [units.duration(time_ms)] * bool(time_ms) + [units.byte_count(size)] * bool(size)
        return ", ".join(parts + [f"error {units.error(error)}"] * bool(error))

    original = facts(result.original_ms, result.original_memory_bytes, result.original_error)
    is_too_large = result.original.cases[0].out_of_memory
    yield "Original", original + ", which does not fit" * bool(is_too_large)
    if best := result.best:
        afresh = ", measured afresh" * bool(best.speedup)
        yield "Best", facts(best.time_ms, best.memory_bytes, best.error) + afresh
        if best.verdict == FASTER and best.gains_ms:
            gains = [f"{layer} {units.duration(ms, 2)}" for layer, ms in best.gains_ms.items()]
            yield "Gained", f"an estimated {first_few(gains)}"


def _notes(result: Tuning) -> Iterator[str]:
    if result.checked_batch:
        yield (
            "The original does not fit, so candidates were not timed, and their errors are those "
            f"of a batch of {result.checked_batch}."
        )
    if any(each.speedup for each in result.candidates):
        yield "Speed-up is the original's time over the change's, with its 95% interval."
    if any(each.error is not None for each in result.candidates):
        limit = units.error(result.max_error)
        limit = (
            f"Only rounding may differ: up to {limit}"
            if result.error_is_rounding
            else f"The limit is {limit}"
        )
        yield f"Error is the RMS difference of the outputs or gradients, over their RMS. {limit}."
    if result.random and any(each.error is not None for each in result.candidates):
        flags = {"weights": "--weights PATH", "inputs": "--input FILE.npy"}
        yield (
            f"{_RANDOM_MARK} From made-up {' and '.join(result.random)}, so your own errors may "
            "be larger. To measure those, pass "
            f"{' and '.join(map(flags.__getitem__, result.random))}."
        )
    yield from (f"Not tried, {reason}." for reason in result.not_tried)


def verdict_of(result: Tuning) -> str:
    if best := result.best:
        speed = "" if best.speedup is None else f"{units.ratio(best.speedup)} times as fast"
        if best.verdict == FASTER:
            return f"Make this change: {best.change}. The model is then {speed}."
        size = units.byte_count(best.memory_bytes)
        facts = [f"needs {size}", best.error and f"has an error of {units.error(best.error)}"]
        gives = ", ".join(str(fact) for fact in facts if fact) + f", and is {speed}" * bool(speed)
        return f"Make this change: {best.change}. The model then {gives}."
    if result.partial:
        return "The search was cut short, so no change was confirmed."
    if result.inconclusive:
        limits = "" if result.meets_limits else " Nothing so far meets the limits."
        return f"The search is inconclusive: {_why_inconclusive(result)}{limits}"
    if result.meets_limits:
        return "Nothing helped: no change was clearly faster within the limits."
    if nearest := result.nearest:
        return f"Nothing meets the limits. The nearest is: {nearest.change}, but {nearest.reason}."
    return "Nothing meets the limits, and no change comes nearer to them than the original."


def _why_inconclusive(result: Tuning) -> str:
    if result.unchecked:
        fix = "Give it real data and weights, with --input FILE.npy and --weights PATH."
        if result.original.cases[0].out_of_memory and not result.checked_batch:
            fix = "Tune it with smaller inputs, or on a device with more memory."
        return f"no change could be checked, since {result.unchecked}. {fix}"
    if result.suggested_time_s:
        return f"it ran out of time. Give it --time {result.suggested_time_s / 60:.0f}m."
    if result.lost_jobs:
        return f"the jobs for {first_few(result.lost_jobs)} failed. Run it again."
    return "no change could be tried on this model, however much time it is given."


def _advice(result: Tuning) -> Iterator[_Block]:
    yield verdict_of(result), "", ""
    if not (chosen := result.best or result.nearest):
        return
    if result.best and result.inconclusive and not result.partial:
        yield f"A better change may have been missed: {_why_inconclusive(result)}", "", ""
    elif result.inconclusive and not result.best:
        yield f"The nearest is: {chosen.change}, but {chosen.reason}.", "", ""
    if chosen.why:
        yield chosen.why, "", ""
    if chosen.patch:
        yield from _patch_blocks(chosen)
    if chosen.lines.startswith(("jaxprof ", "# Load")):
        yield "Run:", "sh", chosen.lines
    elif chosen.lines:
        yield "Paste this where you call the model:", "python", chosen.lines
    if result.tuned and result.tuned.id:
        command = f"jaxprof compare {result.original.id} {result.tuned.id}"
        yield "Both are saved as runs. To see them layer by layer:", "sh", command + "\n"


def _patch_blocks(chosen: Candidate) -> Iterator[_Block]:
    where = "" if chosen.patch_folder == "." else f" in {chosen.patch_folder}"
    shown = _as_typed(chosen.patch)
    yield f"Edit these lines, or give them to `git apply` or `patch -p1`{where}:", "diff", shown
    if shown != chosen.patch or re.search("[\r\f\ufeff]", shown):
        text = "A copy would lose the file's line endings or encoding. This applies the exact diff:"
        yield text, "sh", _patch_command(chosen)


def _patch_command(chosen: Candidate) -> str:
    """A shell command in plain ASCII, which any terminal, page or clipboard keeps as it is."""

    def escaped(line: bytes) -> str:
        text = re.sub(rb"[^ -~]|[\\']", lambda byte: b"\\0%03o" % byte[0][0], line).decode()
        return text.replace("\\0015", "\\r")

    lines = chosen.patch.encode("utf-8", "surrogateescape").split(b"\n")[:-1]
    folder = "" if chosen.patch_folder == "." else f" -d {shlex.quote(chosen.patch_folder)}"
    quoted = "".join(f"  '{escaped(line)}' \\\n" for line in lines)
    return f"printf '%b\\n' \\\n{quoted}  | patch -p1{folder}\n"


def _in_terminal(block: _Block, screen: Screen) -> str:
    """Code is never wrapped or indented, so that it can be pasted."""
    text, _, code = block
    lines = replace(screen, colour=False).wrap(printable(text), "  ")
    if code:
        lines += ["", _as_typed(code).removesuffix("\n")]
    return "".join(f"{line}\n" for line in ["", *lines])


def _as_typed(code: str) -> str:
    """Spells out control characters, but for those that a diff needs and that move no text."""
    parts = re.split("(\r?\n|[\t\f\ufeff])", code)
    return "".join(part if at % 2 else printable(part) for at, part in enumerate(parts))


def _in_markdown(block: _Block) -> str:
    text, language, code = block
    fence = "`" * max(3, code.count("`") + 1)
    return f"\n{markdown_text(text)}\n" + f"\n{fence}{language}\n{code}{fence}\n" * bool(code)
