"""What `tune` found, in each format. CSV's columns and JSON's keys are a contract."""

import html
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from jaxprof.analysis.views import check_count
from jaxprof.errors import RequestError, first_few
from jaxprof.reports import units
from jaxprof.reports.exports.csv_format import records_csv
from jaxprof.reports.exports.markup import markdown_text, render_html, render_markdown
from jaxprof.reports.sheet import Column, Note, Sheet, printable
from jaxprof.reports.tables import quality_facts
from jaxprof.reports.tables.layer_sheet import header
from jaxprof.reports.tables.notes import shown_of
from jaxprof.reports.terminal.layout import Screen, render_terminal
from jaxprof.results.masking import mask_profile
from jaxprof.results.search import Candidate
from jaxprof.results.tuning import FASTER, Tuning

COLUMNS = (
    *("change", "experiment", "verdict", "reason", "best", "speedup", "low", "high", "time_ms"),
    *("error", "memory_bytes", "compiler_options", "keep_float", "gains_ms"),
    *("compile_ms", "rules"),
    *("agreement", "agreement_low", "agreement_high", "held_out", "file_bytes"),
)
_RANDOM_MARK, _HELD_OUT_MARK = "*", "†"
_WIDE = Screen()


class Block(NamedTuple):
    """A sentence of advice, and perhaps code below the sentence."""

    text: str
    language: str = ""
    code: str = ""


def render_tuning(result: Tuning, format: str, top: int | None, screen: Screen = _WIDE) -> str:
    check_count("top", top)
    if format == "json":
        return _json(result)
    shown = result.candidates[:top]
    if format == "csv":
        return candidates_csv(result, shown)
    sheet, blocks = candidates_sheet(result, shown), list(advice(result))
    if format == "table":
        return render_terminal(sheet, screen) + "".join(_in_terminal(x, screen) for x in blocks)
    if format == "md":
        return render_markdown(sheet) + "".join(map(_in_markdown, blocks))
    if format == "html":
        return render_html(sheet, ()) + "".join(map(_in_html, blocks))
    raise RequestError(f"Unknown format '{format}'.", "Choose table, csv, json, md or html.")


def candidates_csv(result: Tuning, shown: Sequence[Candidate]) -> str:
    # In a saved search, the best is a copy, and alone has its module.
    best = result.best and result.best.without_module
    return records_csv(COLUMNS, (_record(x, x.without_module == best) for x in shown))


def _json(result: Tuning) -> str:
    tuned_run = result.tuned.id if result.tuned else None
    document = {
        "model": result.original.model,
        "original": {
            "run": result.original.id,
            "time_ms": result.original_ms,
            "error": result.original_error,
            "memory_bytes": result.original_memory_bytes,
            "compile_ms": result.original_compile_ms,
            "quality": result.original_quality and asdict(result.original_quality),
            "file_bytes": result.original_file_bytes,
        },
        "candidates": list(map(asdict, result.candidates)),
        "best": asdict(result.best) | {"run": tuned_run} if result.best else None,
        "nearest": asdict(result.nearest) if result.nearest else None,
        "module_file": result.module_file,
        "model_file": result.model_file,
        "min_agreement": result.min_agreement,
        "meets_limits": result.meets_limits,
        "max_error": result.max_error,
        "max_memory_bytes": result.max_memory_bytes,
        "random": result.random,
        "not_tried": result.not_tried,
        "partial": result.partial,
        "inconclusive": result.inconclusive,
        "suggested_time_s": result.suggested_time_s,
        "unchecked": result.unchecked,
        "checked_batch": result.checked_batch,
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _record(each: Candidate, is_best: bool) -> dict[str, object]:
    judged: dict[str, object] = {}
    if each.quality and (share := each.quality.agreement):
        judged = {"agreement": share.value, "agreement_low": share.low}
        judged |= {"agreement_high": share.high, "held_out": each.quality.is_held_out}
    return asdict(each) | {
        **judged,
        "best": is_best,
        "error": None if each.error is None else f"{each.error:.6g}",
        "compiler_options": json.dumps(each.compiler_options) if each.compiler_options else None,
        "keep_float": "; ".join(each.keep_float),
        "rules": "; ".join(each.rules),
        "gains_ms": "; ".join(f"{layer}={ms}" for layer, ms in each.gains_ms.items()),
    }


def candidates_sheet(result: Tuning, shown: Sequence[Candidate]) -> Sheet:
    def cells(texts: Iterator[str]) -> list[str]:
        """A candidate that was rejected or skipped shows a dash in place of an unknown figure."""
        pairs = zip(shown, texts, strict=True)
        return ["-" if each.reason and text == units.UNKNOWN else text for each, text in pairs]

    marks = [_RANDOM_MARK if result.random and each.error is not None else "" for each in shown]
    gains = [_gainers(list(each.gains_ms) if (each.low or 0) > 1 else []) for each in shown]
    columns = [
        Column(
            "#", [str(number) for number in range(1, len(shown) + 1)], numeric=True, is_key=True
        ),
        Column("Change", [_change_text(each, shown) for each in shown], wraps=True, is_key=True),
        Column("Speed-up", cells(_speedup_text(each.speedup) for each in shown), numeric=True),
        Column("Interval", cells(map(_interval, shown)), numeric=True),
        Column(
            "Error", cells(units.error(each.error) for each in shown), numeric=True, marks=marks
        ),
        Column(
            "Memory", cells(units.byte_count(each.memory_bytes) for each in shown), numeric=True
        ),
        Column("Verdict", [each.verdict for each in shown]),
    ]
    if any(each.file_bytes for each in shown):
        times = cells(units.duration(each.time_ms) for each in shown)
        sizes = cells(units.byte_count(each.file_bytes) for each in shown)
        columns.insert(2, Column("Time", times, numeric=True, hide_rank=1))
        columns.insert(-2, Column("File", sizes, numeric=True))
    if any(each.quality and each.quality.agreement for each in shown):
        held_out = [_HELD_OUT_MARK if _is_held_out(each) else "" for each in shown]
        shares = cells(map(_agreement, shown))
        columns.insert(-3, Column("Agreement", shares, numeric=True, marks=held_out))
    if any(each.compile_ms for each in shown):
        times = cells(units.duration(each.compile_ms, 2) for each in shown)
        columns.insert(-1, Column("Compile", times, numeric=True))
    if any(gains):
        columns.append(Column("Gained", gains, hide_rank=3))
    failures: dict[str, list[str]] = {}
    for number, each in enumerate(shown, start=1):
        if each.reason:
            failures.setdefault(f"{each.verdict}: {each.reason}.", []).append(f"#{number}")
    notes = [f"{', '.join(numbers)} {text}" for text, numbers in failures.items()]
    profile = mask_profile(result.original)
    return Sheet(
        columns if shown else [],
        title=f"{profile.model} (partial search)" if result.partial else profile.model,
        header=header(profile, profile.cases[0]).lines(),
        totals=list(_totals(result)),
        notes=[
            *shown_of(len(shown), len(result.candidates)),
            *map(Note, [*notes, *_notes(result)]),
        ],
    )


def _is_held_out(candidate: Candidate) -> bool:
    return bool(candidate.quality and candidate.quality.is_held_out)


def _agreement(candidate: Candidate) -> str:
    share = candidate.quality.agreement if candidate.quality else None
    return quality_facts.percent(share.value) if share else units.UNKNOWN


def _change_text(candidate: Candidate, shown: Sequence[Candidate]) -> str:
    """Rules have long names, so a row that adds to another row says only what it adds."""
    bases = [x for x in shown if set(x.parts) < set(candidate.parts)]
    if not (bases and candidate.rules) or candidate is shown[0]:
        return candidate.change
    base = max(bases, key=lambda each: len(each.parts))
    added = "; ".join(part for part in candidate.parts if part not in base.parts)
    return f"#{shown.index(base) + 1} + {added}"


def _gainers(layers: Sequence[str]) -> str:
    """The layer that gained most, and how many others gained."""
    if len(layers) > 1:
        return f"{layers[0]} +{len(layers) - 1}"
    return layers[0] if layers else ""


def _speedup_text(ratio: float | None) -> str:
    return units.UNKNOWN if ratio is None else f"{units.ratio(ratio)}x"


def _interval(each: Candidate) -> str:
    if each.low is None:
        return units.UNKNOWN
    return f"{units.ratio(each.low)} to {units.ratio(each.high)}"


def _totals(result: Tuning) -> Iterator[tuple[str, str]]:
    def facts(
        time_ms: float | None, size: int | None, error: float | None, compile_ms: float | None
    ) -> str:
        parts = []
        if time_ms:
            parts.append(units.duration(time_ms))
        if size:
            parts.append(units.byte_count(size))
        if compile_ms:
            parts.append(f"{units.duration(compile_ms, 2)} to compile")
        if error:
            parts.append(f"error {units.error(error)}")
        return ", ".join(parts)

    def file_size(size: int | None) -> str:
        return f", a file of {units.byte_count(size)}" if size else ""

    original = facts(
        result.original_ms,
        result.original_memory_bytes,
        result.original_error,
        result.original_compile_ms,
    )
    if result.original.cases[0].out_of_memory:
        original += ", which does not fit"
    yield "Original", original + file_size(result.original_file_bytes)
    if best := result.best:
        afresh = ", measured again" if best.speedup else ""
        figures = facts(best.time_ms, best.memory_bytes, best.error, best.compile_ms)
        yield "Best", figures + file_size(best.file_bytes) + afresh
        if best.verdict == FASTER and best.gains_ms:
            gains = [f"{layer} {units.duration(ms, 2)}" for layer, ms in best.gains_ms.items()]
            yield "Gained", f"an estimated {first_few(gains)}"
    if result.meets_limits:
        yield from quality_facts.totals(result.quality)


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
        if result.max_error is None:
            limit = "It has no limit"
        has_backward = any(case.has_backward for case in result.original.cases)
        compared = "outputs or gradients" if has_backward else "outputs"
        yield f"Error is the RMS difference of the {compared}, over their RMS. {limit}."
    yield from _data_notes(result)
    if result.random and any(each.error is not None for each in result.candidates):
        flags = {"weights": "--weights PATH", "inputs": "--input FILE.npy"}
        fix = f"pass {' and '.join(flags[name] for name in result.random)}"
        fix = "give the script real ones" if _is_of_a_script(result) else fix
        yield (
            f"{_RANDOM_MARK} From synthetic {' and '.join(result.random)}, so your own errors may "
            f"be larger. To measure those, {fix}."
        )
    yield from (f"Not tried, {reason}." for reason in result.not_tried)


def _data_notes(result: Tuning) -> Iterator[str]:
    judged = [each.quality for each in result.candidates if each.quality]
    if searched := [each for each in judged if not each.is_held_out]:
        text = (
            f"Candidates were evaluated on {searched[0].examples:,} examples of {searched[0].data}"
        )
        if calibrated := max(each.calibrated for each in searched):
            text += f", and int8 was also calibrated on {calibrated:,} of those"
        yield f"{text}. The CSV has each agreement's interval."
    if any(map(_is_held_out, result.candidates)):
        yield f"{_HELD_OUT_MARK} On the held-out examples."
    if result.best and any(_is_held_out(each) and each.reason for each in result.candidates):
        yield (
            "Another file failed on the held-out examples first, so the best's interval is "
            "slightly optimistic."
        )


def _agreement_blocks(result: Tuning) -> Iterator[Block]:
    least, quality = result.min_agreement, result.quality
    if least and result.meets_limits and quality and quality.is_held_out and quality.agreement:
        who = "It" if result.best else "The original"
        text = (
            f"{who} agrees with the float model on "
            f"{quality_facts.with_interval(quality.agreement)} of {quality.examples:,} examples "
            "that the search did not see."
        )
        if quality.agreement.low < least:
            text += (
                f" That interval reaches below {100 * least:g}%. For more confidence, give more "
                "examples or a higher limit."
            )
        yield Block(text)
    if result.model_file:
        which = "the file that was measured" if result.best else "the original, converted"
        yield Block(f"Wrote {result.model_file}, which is {which}.")


def verdict_of(result: Tuning) -> str:
    if best := result.best:
        speed = "" if best.speedup is None else f"{units.ratio(best.speedup)} times as fast"
        if best.verdict == FASTER:
            return f"Make this change: {best.change}. The model is then {speed}."
        gives = f"needs {units.byte_count(best.memory_bytes)}"
        if best.error:
            gives += f", has an error of {units.error(best.error)}"
        if speed:
            gives += f", and is {speed}"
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


def _is_of_a_script(result: Tuning) -> bool:
    return any(word.partition("=")[0] == "--script" for word in result.original.command or ())


def _why_inconclusive(result: Tuning) -> str:
    if result.unchecked:
        fix = "Give it real data and weights, with --input FILE.npy and --weights PATH."
        if _is_of_a_script(result):
            fix = "Give the script real data and weights, or take a later call with --call."
        if result.original.cases[0].out_of_memory and not result.checked_batch:
            fix = "Tune it with smaller inputs, or on a device with more memory."
        return f"no change could be checked, since {result.unchecked}. {fix}"
    if result.suggested_time_s:
        return f"it ran out of time. Give it --time {result.suggested_time_s / 60:.0f}m."
    if result.lost_jobs:
        fix = result.lost_jobs_fix or "Run it again."
        return f"the jobs for {first_few(result.lost_jobs)} failed. {fix}"
    return "no change could be tried on this model, however much time it is given."


def advice(result: Tuning) -> Iterator[Block]:
    yield Block(verdict_of(result))
    yield from _agreement_blocks(result)
    if not (chosen := result.best or result.nearest):
        return
    if result.best and result.inconclusive and not result.partial:
        yield Block(f"A better change may have been missed: {_why_inconclusive(result)}")
    elif result.inconclusive and not result.best:
        yield Block(f"The nearest is: {chosen.change}, but {chosen.reason}.")
    yield from map(Block, (chosen.why or "").splitlines())
    if chosen.patch:
        yield from _patch_blocks(chosen)
    if result.module_file:
        yield from _module_blocks(result, result.module_file, chosen)
    elif chosen.lines and result.original.cases[0].method.is_jaxs_own:
        yield Block("Paste this where you call the model:", "python", chosen.lines)
    elif chosen.lines:  # A model for another runtime is converted and measured by commands.
        yield Block("To make it again, run:" if result.model_file else "Run:", "sh", chosen.lines)
    yield from _edit_in_place_of_rules(result)
    if result.tuned and result.tuned.id:
        command = f"jaxprof compare {result.original.id} {result.tuned.id}\n"
        yield Block("Both are saved as runs. To see them layer by layer:", "sh", command)


def _module_blocks(result: Tuning, file: str, best: Candidate) -> Iterator[Block]:
    if result.is_emitted:
        holds = "the rest of the change" if best.patch else "the code that was measured"
        yield Block(
            f"{file} has {holds}, and needs no jaxprof. Use it like this:",
            "python",
            best.module_lines,
        )
        return
    text = "The code that was measured is a module that needs no jaxprof. Copy it beside your own:"
    yield Block(text, "sh", f"cp -i {shlex.quote(file)} .\n")
    yield Block("Paste this where you call the model:", "python", best.module_lines)


def _edit_in_place_of_rules(result: Tuning) -> Iterator[Block]:
    """A user may prefer a small edit of their own code to a module, even for a smaller gain."""
    if not (result.best and result.best.rules) or result.best.patch:
        return
    edits = (x for x in result.candidates if x.patch and not x.rules and x.verdict == FASTER)
    if edit := next(edits, None):
        speed = f"{units.ratio(edit.speedup)} times as fast"
        yield Block(f"Or, in place of the module: {edit.change}. The model is then {speed}.")
        yield from _patch_blocks(edit)
        if edit.lines:
            yield Block(
                "With that edit, paste this where you call the model:", "python", edit.lines
            )


def _patch_blocks(chosen: Candidate) -> Iterator[Block]:
    where = "" if chosen.patch_folder == "." else f" in {chosen.patch_folder}"
    shown = printable_code(chosen.patch)
    text = f"Edit these lines, or give them to `git apply` or `patch -p1`{where}:"
    yield Block(text, "diff", shown)
    if shown != chosen.patch or re.search("[\r\f\ufeff]", shown):
        text = "A copy would lose the file's line endings or encoding. This applies the exact diff:"
        yield Block(text, "sh", _patch_command(chosen))


def _patch_command(chosen: Candidate) -> str:
    """A shell command in plain ASCII, which any terminal, page or clipboard keeps as it is."""

    def escape(line: bytes) -> str:
        text = re.sub(rb"[^ -~]|[\\']", lambda byte: b"\\0%03o" % byte[0][0], line).decode()
        return text.replace("\\0015", "\\r")

    lines = chosen.patch.encode("utf-8", "surrogateescape").split(b"\n")[:-1]
    folder = "" if chosen.patch_folder == "." else f" -d {shlex.quote(chosen.patch_folder)}"
    quoted = "".join(f"  '{escape(line)}' \\\n" for line in lines)
    return f"printf '%b\\n' \\\n{quoted}  | patch -p1{folder}\n"


def _in_terminal(block: Block, screen: Screen) -> str:
    """Code is never wrapped or indented, so that it can be pasted."""
    lines = replace(screen, colour=False).wrap(printable(block.text), "  ")
    if block.code:
        lines += ["", printable_code(block.code).removesuffix("\n")]
    return "".join(f"{line}\n" for line in ["", *lines])


def printable_code(code: str) -> str:
    """Spells out control characters, except line ends, tabs, form feeds and byte-order marks."""
    parts = re.split("(\r?\n|[\t\f\ufeff])", code)
    return "".join(part if at % 2 else printable(part) for at, part in enumerate(parts))


def _in_markdown(block: Block) -> str:
    text = f"\n{markdown_text(block.text)}\n"
    if block.code:
        fence = "`" * max(3, block.code.count("`") + 1)
        text += f"\n{fence}{block.language}\n{block.code}{fence}\n"
    return text


def _in_html(block: Block) -> str:
    text = f"<p>{html.escape(block.text)}</p>"
    if block.code:
        text += f"<pre>{html.escape(block.code)}</pre>\n"
    return text
