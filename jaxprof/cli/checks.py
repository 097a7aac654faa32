"""One line of what `jaxprof doctor` reports."""

from dataclasses import dataclass

OK, ABSENT, WARNING, FAILED = "ok", "absent", "warning", "failed"


@dataclass(frozen=True)
class Check:
    check: str
    status: str
    detail: str
    fix: str = ""
