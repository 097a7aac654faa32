"""A table with its surrounding text, before it is laid out for any one medium."""

import unicodedata
from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True)
class Remark:
    """What a row was fused into. A terminal shows it where the row's bar would be."""

    text: str
    short: str  # for a narrow terminal


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    _: KW_ONLY
    numeric: bool = False
    # In a narrow terminal, columns with a rank are hidden, lowest first.
    hide_rank: int | None = None
    wraps: bool = False
    # A character after each cell, kept out of the alignment of its digits.
    marks: list[str] | None = None
    is_key: bool = False  # A table too wide for a terminal repeats a key column in each part.
    links: list[str | None] | None = None  # for each cell, FILE:LINE
    remarks: list[Remark | None] | None = None  # for each cell that points to a row by its number

    def marked_cells(self) -> list[str]:
        marks = self.marks or [""] * len(self.cells)
        return [cell + mark for cell, mark in zip(self.cells, marks, strict=True)]


@dataclass(frozen=True)
class Note:
    """A sentence below a table."""

    text: str
    is_legend: bool = False  # A legend explains a mark or a column, and so holds for every case.
    topic: str | None = None  # the same for notes that differ only in their figures
    hint: str = ""  # how to see more with a command, which the HTML report leaves out

    @property
    def full_text(self) -> str:
        return " ".join(filter(None, [self.text, self.hint]))


@dataclass(frozen=True, order=True)
class Finding:
    share: float  # of the model's time, or of whatever else is at stake
    text: str
    remedy: str = ""  # what `tune` tries for it
    by_hand: str = ""  # a sentence on how to make that change in the model's code


@dataclass(frozen=True)
class Sheet:
    columns: list[Column]
    title: str = ""
    header: list[list[str]] = field(default_factory=list)  # lines of short facts
    lead: list[str] = field(default_factory=list)  # what is said before the table
    bars: list[float | None] | None = None  # for each row, a part of the longest bar
    remarks: list[Remark | None] | None = None
    totals: list[tuple[str, str]] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    row_keys: list[tuple[str, str]] = field(default_factory=list)  # each row's `Row.key`, if known

    def columns_with_remarks(self) -> list[Column]:
        """The columns, and one more for the remarks, for a medium that has room for it."""
        texts = [f"→ {remark.text}" if remark else "" for remark in self.remarks or ()]
        return [*self.columns, Column("Fused into", texts)] if texts else self.columns


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot move the cursor or break a row."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") else char
        for char in text
    )
