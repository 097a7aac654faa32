"""Sentences on what stands out in a case. Each comes from measured figures, and gives them."""

from collections.abc import Callable, Mapping

from jaxprof.analysis.fusion import slow_fusions
from jaxprof.analysis.roofline import LAUNCH, Roofline, on_one_device
from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.sheet import Finding
from jaxprof.reports.tables import sharding_findings
from jaxprof.results.profile import LAYOUT_KIND, LAYOUT_ROW, Case, Row
from jaxprof.results.timing import FEWEST_SAMPLES

# As shares of the model's time: the least that a finding is about, and the least of a named layer.
_NOTABLE_SHARE, _NOTABLE_LAYER = 0.10, 0.03
# Good kernels reach half of the roofline, and hardly any reaches all of it.
_FAR_BELOW = 0.5
_MOSTLY = 0.5
_MOST_NAMED = 3


def findings(cases: Mapping[str, Case], names_tune: bool = False) -> list[str]:
    """For each kind of finding, the sentence of the case with most at stake. Keys are titles."""
    finders: list[Callable[[Case], Finding | None]] = [*sharding_findings.FINDERS]
    finders += [_launch_overhead, _below_roofline, _slow_fusion, _layout_changes]
    sentences = []
    for find in finders:
        found = [
            (finding, title)
            for title, case in cases.items()
            if (case.whole_model.samples or FEWEST_SAMPLES) >= FEWEST_SAMPLES
            and (finding := find(case))
            and (finding.share >= _NOTABLE_SHARE or find in sharding_findings.FINDERS)
        ]
        if not found:
            continue
        finding, title = max(found)
        sentence = f"{title}: {finding.text}" if len(cases) > 1 else finding.text
        if names_tune and finding.remedy and cases[title].inputs and not cases[title].tool:
            sentence += f" `jaxprof tune` tries {finding.remedy}."
        sentences.append(sentence)
    return sentences


def _launch_overhead(case: Case) -> Finding | None:
    model_ms, floor_ms = case.model_ms, case.dispatch_floor.median_ms
    if not model_ms:
        return None
    start, whole = "The model is bound by launch overhead:", units.duration(model_ms)
    if case.mesh and case.mesh.shares_cores:  # Such devices are idle while they wait for a core.
        return None
    # A run from a CSV has no kernels, and may have only some of its rows.
    if case.launches and case.busy_ms is not None and case.busy_ms < _MOSTLY * model_ms:
        busy = f"{units.duration(case.busy_ms)} of its {whole}"
        return Finding(
            1 - case.busy_ms / model_ms,
            f"{start} the device runs its {plural(case.launches, 'kernel')} in {busy}.",
            "command buffers and unrolled scans" if case.is_on_gpu else "",
        )
    if not case.tracing and floor_ms and floor_ms > _MOSTLY * model_ms:
        empty = f"an empty call takes {units.duration(floor_ms)}"
        return Finding(floor_ms / model_ms, f"{start} it takes {whole}, and {empty}.")
    return None


def most_at_stake(case: Case) -> list[tuple[float, str, str]]:
    """The layers that lose most below the roofline: the time lost, the label, the peak's share."""
    if not case.model_ms or _launch_overhead(case):  # Faster kernels would then save nothing.
        return []
    roofline, stakes = Roofline(case), []
    whole_ms = case.model_ms
    for row, cost_ms in _costs_in_model(case, whole_ms):
        place = roofline.place_of(row)
        if not (row.own_ms and place.share):
            continue
        stake_ms = cost_ms - place.share * row.own_ms
        is_far = place.share < _FAR_BELOW and place.bound != LAUNCH
        if is_far and stake_ms >= _NOTABLE_LAYER * whole_ms:
            reached = f"{place.share:.0%}" if place.share >= 0.01 else "under 1%"
            stakes.append((stake_ms, row.label, f"{reached} of the {place.bound} peak"))
    return sorted(stakes, reverse=True)[:_MOST_NAMED]


def _below_roofline(case: Case) -> Finding | None:
    if not (case.model_ms and (worst := most_at_stake(case))):
        return None
    stake_ms = sum(ms for ms, *_ in worst)
    *others, last = (f"{label} at {reached}" for _, label, reached in worst)
    names = f"{', '.join(others)} and {last}" if others else last
    return Finding(
        stake_ms / case.model_ms,
        f"The most time lost below the roofline is in {names}. At the peak, the model's "
        f"{units.duration(case.model_ms)} would be up to {units.duration(stake_ms)} less.",
        "threads and quantisation" if case.method.per_kernel else "compiler options and bfloat16",
    )


def _slow_fusion(case: Case) -> Finding | None:
    if not (case.model_ms and (fusions := slow_fusions(case))):
        return None
    worst = fusions[0]
    return Finding(
        worst.loss_ms / case.model_ms,
        f"One kernel takes {units.duration(worst.time_ms)} for "
        f"{first_few([row.label for row in worst.rows])}, which take "
        f"{units.duration(worst.apart_ms)} apart.",
        "a barrier between them",
    )


def _costs_in_model(case: Case, model_ms: float) -> list[tuple[Row, float]]:
    """The most that each layer can cost the model. The costs add up to at most `model_ms`."""
    sharing: dict[tuple[str, str], list[Row]] = {}
    rows = list(map(on_one_device, case.rows))
    for row in rows:
        # Fused, a light layer costs the model next to nothing, whatever it takes alone.
        if row.is_layer and row.own_ms and (row.mnk or not row.fused_into):
            sharing.setdefault(row.host_key or row.key, []).append(row)
    in_model = {row.key: row.in_model_ms for row in rows}
    costs = []
    for key, rows in sharing.items():
        alone_ms = sum(row.own_ms or 0 for row in rows)
        part = min(1, (in_model.get(key) or 0) / alone_ms) if case.tracing else 1
        costs += [(row, part * (row.own_ms or 0)) for row in rows]
    part = model_ms / max(model_ms, sum(ms for _, ms in costs))
    return [(row, part * ms) for row, ms in costs]


def _layout_changes(case: Case) -> Finding | None:
    rows = [r for r in case.rows if r.layer == LAYOUT_ROW or (case.tool and r.kind == LAYOUT_KIND)]
    if not (case.rows_ms and (time_ms := sum(case.time_of(row) or 0 for row in rows))):
        return None
    changes = "Layout changes"
    if case.method.per_kernel:
        changes = "Conversions and copies between layers"
    largest = max(rows[0].kernels, key=lambda kernel: kernel.time_ms, default=None)
    example = ""
    if largest and largest.serves:
        example = f"; the largest, {units.duration(largest.time_ms)}, is for {largest.serves}"
    share = time_ms / case.rows_ms
    return Finding(
        share, f"{changes} take {units.duration(time_ms)}, {share:.0%} of all rows{example}."
    )
