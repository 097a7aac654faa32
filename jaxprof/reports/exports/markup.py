"""A sheet as Markdown, and as HTML for a notebook. Users' text stays text in both."""

import html
import re
from collections.abc import Iterable, Sequence

from jaxprof.reports.sheet import Sheet, printable
from jaxprof.results.profile import Notice

_MARKDOWN_BAR = 10
_HTML_BAR_PIXELS = 120


def render_markdown(sheet: Sheet) -> str:
    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    columns = [
        list(map(markdown_text, [c.title, *c.marked_cells()])) for c in sheet.columns_with_remarks()
    ]
    alignments = ["---:" if column.numeric else ":---" for column in sheet.columns_with_remarks()]
    if sheet.bars:
        columns.append(["", *("█" * round((bar or 0) * _MARKDOWN_BAR) for bar in sheet.bars)])
        alignments.append(":---")
    titles, *body = zip(*columns, strict=True) if columns else [()]
    blocks = [
        [f"### {markdown_text(sheet.title)}"] if sheet.title else [],
        [f"- {markdown_text(' · '.join(facts))}" for facts in sheet.header if facts],
        *([markdown_text(text)] for text in sheet.lead),
        [row(titles), row(alignments), *map(row, body)] if columns else [],
        [f"- **{markdown_text(label)}:** {markdown_text(text)}" for label, text in sheet.totals],
        *([markdown_text(finding)] for finding in sheet.findings),
        *([markdown_text(note.full_text)] for note in sheet.notes),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def markdown_text(text: str) -> str:
    escaped = html.escape(printable(text), quote=False)
    # An underscore between letters or digits is plain text, and most layer names have one.
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escaped)


def render_html(sheet: Sheet, warnings: Sequence[Notice]) -> str:
    def cell(tag: str, text: str, numeric: bool) -> str:
        style = f"text-align:{'right' if numeric else 'left'};white-space:pre;padding:2px 8px"
        return f'<{tag} style="{style}">{text}</{tag}>'

    def bar(fraction: float | None) -> str:
        pixels = (fraction or 0) * _HTML_BAR_PIXELS
        box = f'<div style="background:#4a90d9;height:10px;width:{pixels:.0f}px"></div>'
        return cell("td", box, numeric=False)

    titles = [
        cell("th", _html_text(column.title), column.numeric)
        for column in sheet.columns_with_remarks()
    ]
    columns = [
        [cell("td", _html_text(text), column.numeric) for text in column.marked_cells()]
        for column in sheet.columns_with_remarks()
    ]
    if sheet.bars:
        titles.append("<th></th>")
        columns.append([bar(fraction) for fraction in sheet.bars])
    body = "".join(f"<tr>{''.join(cells)}</tr>\n" for cells in zip(*columns, strict=True))
    paragraphs = [
        [f"<b>{_html_text(label)}:</b> {_html_text(text)}" for label, text in sheet.totals],
        [_html_text(finding) for finding in sheet.findings],
        [_html_text(note.full_text) for note in sheet.notes],
        [f"<b>Warning:</b> {_html_text(f'{w.message} {w.advice}')}" for w in warnings],
    ]
    header = [
        f"<b>{_html_text(sheet.title)}</b>",
        *(_html_text(" · ".join(f)) for f in sheet.header if f),
        *map(_html_text, sheet.lead),
    ]
    return (
        f'<div class="jaxprof tex2jax_ignore mathjax_ignore"><p>{"<br>".join(header)}</p>\n'
        f"<table><thead><tr>{''.join(titles)}</tr></thead>\n<tbody>{body}</tbody></table>\n"
        + "".join(f"<p>{'<br>'.join(lines)}</p>\n" for lines in paragraphs if lines)
        + "</div>\n"
    )


def _html_text(text: str) -> str:
    # As character references, so that a saved file reads the same in any encoding.
    return html.escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()
