"""A case's rows, flat and folded by module, as the report's JavaScript is given them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxprof.analysis.roofline import LAUNCH, Roofline
from jaxprof.analysis.views import (
    View,
    ViewRow,
    furthest_below_first,
    is_deeper,
    lines_of,
    name_at,
    repeated_labels,
    roll_up,
    select,
)
from jaxprof.comparing.matching import family_of
from jaxprof.reports import units
from jaxprof.reports.exports.csv_format import Records, layers_csv
from jaxprof.reports.tables.columns import kind_cell
from jaxprof.reports.tables.time_columns import alone_mark, fusion_remarks, in_model_mark
from jaxprof.results.profile import BACKWARD, WAITING_ROWS, Case, Profile, Row, RowKey
from jaxprof.results.timing import Timing

_BINS = 24
# Past this many interquartile ranges above the median, samples share the last bin.
_FAR_OUT = 5
_MOST_LABELS = 4
# A layer that takes less of the time than this, with its like in other blocks, gets no label.
_TINY_SHARE = 0.001

_Data = dict[str, Any]


def rows_data(profile: Profile, view: View) -> Iterator[_Data]:
    """The rows of each case, their tree of modules, and the rows to label on the roofline."""
    records = _RecordsByDepth(profile, view)
    for number, case in enumerate(profile.cases):
        lines, _ = select(case, view)
        row_data = partial(_row, case, Roofline(case), case.communicates)
        yield {
            "rows": list(map(row_data, lines, _hosts([line.row for line in lines]))),
            "folded": _folded(case, number, lines, records, row_data),
            "furthestBelow": _furthest_below(case, lines),
        }


class _RecordsByDepth(dict[int, Records]):
    def __init__(self, profile: Profile, view: View) -> None:
        self._profile, self._view = profile, view

    def __missing__(self, depth: int) -> Records:
        view = self._view if self._view.group else replace(self._view, depth=depth)
        return self.setdefault(depth, Records(self._profile, view))


def _hosts(rows: Sequence[Row]) -> list[str | None]:
    """For each row, the row that it was fused into, as a table names it."""
    remarks = fusion_remarks(rows, rows) or [None] * len(rows)
    return [remark.text if remark else None for remark in remarks]


def _folded(
    case: Case,
    number: int,
    lines: Sequence[ViewRow],
    records: _RecordsByDepth,
    row_data: Callable[[ViewRow, str | None], _Data],
) -> list[_Data]:
    """A tree whose level N has the rows of `show --depth N`. `number` is the case's.

    A layer is given by its position `at` in `lines`. Only a module, or a layer whose host is
    folded away, has figures and a line of CSV of its own.
    """
    rows = [line.row for line in lines]
    top: list[_Data] = []
    # For each row that is not in the tree yet, the children of its deepest module so far.
    pending, depth = dict.fromkeys(range(len(rows)), top), 0
    while pending:
        depth += 1
        level = roll_up(replace(case, rows=rows), depth)
        members: dict[RowKey, list[int]] = {}
        for at in pending:
            members.setdefault((rows[at].direction, name_at(rows[at], depth)), []).append(at)
        changed: list[tuple[_Data, ViewRow]] = []
        for line, host in zip(lines_of(case, level), _hosts(level), strict=True):
            if not (own := members.get(line.row.key)):
                continue
            siblings, first = pending[own[0]], rows[own[0]]
            if len(own) == 1 and first.layer == line.row.layer:
                node: _Data = {"at": own[0]}
                line = replace(line, members=lines[own[0]].members)
                del pending[own[0]]
            elif not any(is_deeper(rows[at], depth) for at in own):  # They have one name.
                node = {"children": [{"at": at} for at in own]}
                for at in own:
                    del pending[at]
            elif line.row.layer:
                children: list[_Data] = []
                node = {"children": children}
                pending |= dict.fromkeys(own, children)
            else:  # A name that starts with a slash has a nameless first module.
                continue
            siblings.append(node)
            if "children" in node or line.row.host_key != first.host_key:
                node |= row_data(line, host)
                changed.append((node, line))
        if changed:
            text = layers_csv(records[depth].of(number, [line for _, line in changed], level))
            for (node, _), csv in zip(changed, text.split("\n")[1:-1], strict=True):
                node["csv"] = csv
    return top


def _furthest_below(case: Case, lines: Sequence[ViewRow]) -> list[int]:
    """The positions of the lowest dots under the roofline, one for each repeated layer."""
    roofline, repeated = Roofline(case), repeated_labels(line.row for line in lines)
    positions = {id(line): at for at, line in enumerate(lines)}
    shares: dict[str | None, float] = defaultdict(float)
    for line in lines:
        shares[repeated.get(line.row.label)] += line.share or 0
    lowest: dict[str, int] = {}
    for line in furthest_below_first(case, lines):
        place = roofline.place_of(line.rated)
        # A layer that is bound by its launch would gain nothing from a better kernel.
        if place.flops_per_s and place.share and place.share < 1 and place.bound != LAUNCH:
            lowest.setdefault(repeated[line.row.label], positions[id(line)])
    return [at for name, at in lowest.items() if shares[name] >= _TINY_SHARE][:_MOST_LABELS]


def _row(
    case: Case, roofline: Roofline, communicates: bool, line: ViewRow, fused: str | None
) -> _Data:
    row, place, is_layer = line.row, roofline.place_of(line.rated), line.row.is_layer
    return {
        "index": row.index,
        "count": len(line.members) or None,
        "name": row.layer,
        "label": row.label if row.label != row.layer else None,
        "modules": list(filter(None, row.path if row.operation else row.path[:-1])),
        "source": row.source,
        "backward": True if is_layer and not row.is_update and row.direction == BACKWARD else None,
        "kind": None if row.kind == "unknown" else kind_cell(row),
        "isWaiting": row.layer in WAITING_ROWS or None,
        "family": _family(row),
        "shape": units.shapes(row.output_shapes) if row.output_shapes else None,
        "params": row.params if is_layer or row.params else None,
        "flops": row.flops if is_layer else None,
        "leastFlops": row.least_flops,
        "ms": case.time_of(row),
        "compute": row.compute_ms if communicates and row.layer not in WAITING_ROWS else None,
        "computeMark": "^" if row.compute_estimated else None,
        "comm": row.comm_ms or None,
        "exposed": row.comm_exposed_ms if row.comm_ms else None,
        "sent": row.comm_bytes or None,
        "commMark": "^" if row.comm_estimated else None,
        "calls": row.calls if is_layer and row.calls != 1 else None,
        "perCall": case.time_per_call(row) if row.calls != 1 else None,
        "mark": (in_model_mark(row) if case.tracing else alone_mark(row)) or None,
        "alone": row.alone_ms if case.tracing else None,
        "aloneMark": (alone_mark(row) or None) if case.tracing else None,
        "fused": fused,
        "error": row.error,
        "ownError": row.own_error,
        "mj": row.energy_mj if is_layer else None,
        "mjMark": "^" if row.watts_estimated else None,
        "live": None if row.at_peak_bytes is not None else row.live_bytes,
        "atPeak": row.at_peak_bytes,
        "held": row.at_peak or None,
        "intensity": place.flops_per_byte,
        "rate": place.flops_per_s,
        "ofPeak": place.share,
        "bound": place.bound,
        "spread": _distribution(row.in_model, "in the model")
        or _distribution(row.alone, "" if case.tool else "alone"),
    }


def _family(row: Row) -> str:
    if not row.is_layer:
        return "overhead"
    return family_of(row) or ("dense" if row.mnk else "other")


def _distribution(timing: Timing, where: str) -> _Data | None:
    marks = [
        ("min", timing.min_ms),
        ("median", timing.median_ms),
        ("mean", timing.mean_ms),
        ("p90", timing.supported_p90_ms),
        ("p99", timing.supported_p99_ms),
        ("max", timing.max_ms),
    ]
    known = [(name, ms) for name, ms in marks if ms is not None]
    if len({ms for _, ms in known}) < 2:
        return None
    data: _Data = {"where": where, "marks": known, "samples": timing.samples}
    samples = [sample for burst in timing.bursts for sample in burst.samples_ms]
    if samples and (low := min(samples)) < max(samples):
        far = (timing.median_ms or 0) + _FAR_OUT * (timing.iqr_ms or 0)
        high = min(max(samples), far) if far > low else max(samples)
        bins = [0] * _BINS
        for sample in samples:
            bins[min(int(_BINS * (sample - low) / (high - low)), _BINS - 1)] += 1
        data |= {"low": low, "high": high, "bins": bins}
    return data
