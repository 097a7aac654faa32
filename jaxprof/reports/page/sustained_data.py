"""A sustained run, as the report's JavaScript is given it."""

from collections.abc import Iterator
from typing import Any

from jaxprof.reports import units
from jaxprof.reports.page.sheets import note_texts, sheet_data
from jaxprof.reports.tables import sustained
from jaxprof.results.sustained import Sustained


def sustained_data(run: Sustained) -> dict[str, Any]:
    layers = sustained.slower_layers(run)
    return {
        "header": " · ".join(sustained.header(run)),
        "totals": list(sustained.totals(run)),
        "notes": note_texts(sustained.notes(run)),
        "spans": [(each.start_s, each.end_s) for each in run.periods],
        "throttled": [bool(each.is_throttled) for each in run.periods],
        "deadlineMs": 1000 / run.rate if run.rate else None,
        "curves": {
            curve.field: (curve.name, [getattr(each, curve.field) for each in run.periods])
            for curve in sustained.curves_of(run)
            if curve.values(run.periods)
        },
        "layers": sheet_data(layers, has_header=False) if layers else None,
    }


def sustained_cards(run: Sustained) -> Iterator[tuple[str, str, str]]:
    yield "p99", units.duration(run.calls.p99_ms), "of the sustained run's calls"
    if run.missed is not None:
        yield "Missed deadlines", f"{run.missed:,}", f"at {run.rate or 0:g} a second"
