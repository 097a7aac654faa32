"""A text file as people save it, and the tables in it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

# With a decimal point or, as some locales print it, a comma.
NUMBER = r"\d{1,15}(?:[.,]\d{1,20})?(?:[eE][-+]?0{0,2}\d)?"
# No row is this long, and a pattern could take very long over such a line.
LONGEST_ROW = 2000

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19]")
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\ufeff\u200b\x1a]")
_ODD_SPACE = re.compile(r"[\xa0\u2009\u202f]")
_LEVEL = r"(?:INFO|DEBUG|VERBOSE|WARN(?:ING)?|ERROR)"
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?"
_DATE = r"(?:\d{2,4}[-/]\d\d(?:[-/]\d{2,4})?[-T ]|[A-Z][a-z]{2} [ \d]\d )"
_LOG_PREFIXES = (
    rf"[IWEF]\d{{4,8}} {_CLOCK}\s+\d+ \S+\]",  # glog
    rf"{_DATE}{_CLOCK}\s+\d+\s+\d+ [VDIWE] [^:]{{1,40}}:",  # logcat
    r"[VDIWE]/[\w.]+ *\( *\d+\):",
    rf"{_DATE}?{_CLOCK}: [IWE] \S+\]",  # TensorFlow
    rf"{_DATE}?{_CLOCK} \S+ [\w.-]+\[\d+\]:",  # syslog
    rf"{_DATE}?{_CLOCK} {_LEVEL} +[\w.]+:(?=\s|$)",
    rf"[^\t]{{1,80}}\t[^\t]{{1,80}}\t{_DATE}{_CLOCK}",  # gh run view --log
    rf"{_DATE}?{_CLOCK}(?: - [\w.]+ - {_LEVEL} -| -|:)?(?=\s|$)",
    rf"\[(?:{_DATE}?{_CLOCK}|{_LEVEL}|[IWEV]|TRT| *\d+\.\d{{6}})\]:?",
    rf"{_LEVEL}(?::[\w.]+:(?!\s)|:| -|(?=\s))",
    r"[\w.-]+ +\|(?=\s|$)",  # docker compose
    r">(?=\s|$)",  # a quoted email
)
_LOG_PREFIX = re.compile(rf"(?:\s*(?:{'|'.join(_LOG_PREFIXES)})){{1,6}}")

_CRASH = (
    r"(?i).*(?:\bassertion\b.*\bfailed|\bcheck failed|terminate called|terminating (?:with|due)"
    r"|segmentation fault|core dumped|illegal instruction|bus error|\b(?:aborted|killed)$).*"
)
_ERROR = r"(?i)(.*\b(?:fail(?:ed|s|ure)?|error|could not|cannot|unable)\b.*)"


@dataclass(frozen=True)
class TextLine:
    number: int
    text: str
    with_margins: str = field(default="", compare=False)  # A tab there is an empty cell.

    def match(self, pattern: str) -> re.Match[str] | None:
        """Matches the whole line. A space in the pattern stands for any run of spaces or tabs."""
        if len(self.text) > LONGEST_ROW:
            return None
        return re.fullmatch(pattern, self._single_spaced)

    @cached_property
    def _single_spaced(self) -> str:
        return " ".join(self.text.split())


def decode_text(data: bytes) -> str:
    return data.decode(encoding_of(data), "replace")


def encoding_of(data: bytes) -> str:
    import chardet

    # chardet takes a log's colour codes for binary data, and its only accent may come last.
    plain = data.replace(b"\x1b", b" ")
    found = chardet.detect(plain, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    return found["encoding"] or "utf-8"


def is_binary(text: str) -> bool:
    """Colours, backspaces and bells are a terminal's, and do not count."""
    return len(_CONTROL.findall(text[:4000])) > 2


def lines_of(text: str) -> list[TextLine]:
    """The lines that are not blank, each without the prefix that a logger gave it."""
    text = _ODD_SPACE.sub(" ", _INVISIBLE.sub("", text))
    lines = []
    for number, line in enumerate(re.split(r"\r*\n|\r", text), start=1):
        prefix = _LOG_PREFIX.match(line[:LONGEST_ROW])
        rest = line[prefix.end() if prefix else 0 :]
        if stripped := rest.strip():
            lines.append(TextLine(number, stripped, rest))
    return lines


def number(text: str) -> float:
    return float(text.replace(",", "."))


def matches(lines: Sequence[TextLine], pattern: str) -> Iterator[re.Match[str]]:
    return filter(None, (line.match(pattern) for line in lines))


def fact(lines: Sequence[TextLine], pattern: str) -> str | None:
    """The pattern's group, from the first line that matches."""
    return next((found[1] for found in matches(lines, pattern)), None)


def integer_fact(lines: Sequence[TextLine], pattern: str) -> int | None:
    digits = fact(lines, pattern)
    return None if digits is None else int(digits)


def crash_in(lines: Sequence[TextLine]) -> str | None:
    """The line in which a program's runtime, or its shell, says that the program died."""
    at = next((at for at, line in enumerate(lines) if line.match(_CRASH)), None)
    if at is None:
        return None
    # An uncaught exception's message is in the next line.
    return " ".join(
        [lines[at].text, *(x.text for x in lines[at + 1 : at + 2] if "what()" in x.text)]
    )


def failure_in(lines: Sequence[TextLine]) -> str | None:
    """The line that best says why a tool's run failed. A verbose log has harmless errors too."""
    return crash_in(lines) or fact(lines, _ERROR)


def sections(lines: Sequence[TextLine], start: str) -> list[Sequence[TextLine]]:
    """Each section runs from a line that matches `start` up to the next such line."""
    starts = [at for at, line in enumerate(lines) if line.match(start)]
    return [lines[first:end] for first, end in pairwise([*starts, len(lines)])]


def until(lines: Sequence[TextLine], end: str) -> Sequence[TextLine]:
    return lines[: next((at for at, line in enumerate(lines) if line.match(end)), len(lines))]


@dataclass(frozen=True)
class TextTable:
    rows: list[re.Match[str]]
    unread: list[TextLine]


def table(lines: Sequence[TextLine], row: str, resembles: str) -> TextTable:
    """Reads the lines below a header. Past the last row, only lines like rows count as unread."""
    found = [line.match(row) for line in lines]
    end = max((at for at, each in enumerate(found) if each), default=0)
    unread = [
        line
        for at, (line, each) in enumerate(zip(lines, found, strict=True))
        if not each and (at < end or re.search(resembles, line.text[:LONGEST_ROW]))
    ]
    return TextTable([each for each in found if each], unread)
