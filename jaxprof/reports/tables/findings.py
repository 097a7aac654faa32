"""Sentences on what stands out in a case. Each comes from measured figures, and gives them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from jaxprof.analysis.fixes import NOTABLE_SHARE, Diagnosis, has_enough_samples
from jaxprof.analysis.fusion import slow_fusions
from jaxprof.analysis.roofline import FAR_BELOW, LAUNCH, Roofline, on_one_device
from jaxprof.analysis.views import repeated_labels
from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.sheet import Finding
from jaxprof.reports.tables import sharding_findings
from jaxprof.reports.tables.fix_findings import fix_findings
from jaxprof.results.profile import LAYOUT_KIND, LAYOUT_ROW, Case, Kernel, Row

# The least share of the model's time of a layer that is named, with its like in other blocks.
_NOTABLE_LAYER = 0.03
_MOSTLY = 0.5
_MOST_NAMED = 3


def findings(
    cases: Mapping[str, Case], names_tune: bool = False, command: str | None = None
) -> list[str]:
    """For each kind of finding, the sentence of the case with most at stake. Keys are titles.

    A finding that has a fix always names `tune`, and the others do so only with `names_tune`.
    `command` is what tunes a job's program.
    """
    found: dict[tuple[int, str], list[tuple[Finding, str]]] = defaultdict(list)
    for title, case in cases.items():
        if has_enough_samples(case):
            for topic, finding in _findings_of(case, names_tune):
                found[topic].append((finding, title))
    sentences = []
    for topic in sorted(found, key=lambda topic: (topic[0], -max(found[topic])[0].share)):
        finding, title = max(found[topic])
        sentence = f"{title}: {finding.text}" if len(cases) > 1 else finding.text
        if finding.remedy:
            given = "Given this function, " if cases[title].program and not command else ""
            sentence += f" {given}`{command or 'jaxprof tune'}` tries {finding.remedy}."
        sentences.append(f"{sentence} {finding.by_hand}".rstrip())
    return sentences


def _findings_of(case: Case, names_tune: bool) -> Iterator[tuple[tuple[int, str], Finding]]:
    """Each finding, after its place in the order and its topic."""
    for place, find in enumerate(sharding_findings.FINDERS):
        if finding := find(case):
            yield (place, ""), finding
    first, diagnosis = len(sharding_findings.FINDERS), Diagnosis(case)
    for topic, finding in fix_findings(case, diagnosis):
        yield (first, topic), finding
    general = [
        _launch_overhead(case),
        _below_roofline(case, diagnosis.explained),
        _slow_fusion(case, diagnosis.explained),
        _layout_changes(case, diagnosis),
    ]
    can_tune = names_tune and case.inputs and not case.tool
    for place, finding in enumerate(general, start=first + 1):
        if finding and finding.share >= NOTABLE_SHARE:
            yield (place, ""), finding if can_tune else Finding(finding.share, finding.text)


def _launch_overhead(case: Case) -> Finding | None:
    model_ms, floor_ms = case.model_ms, case.dispatch_floor.median_ms
    if not model_ms:
        return None
    start, whole = "The model is bound by launch overhead:", units.duration(model_ms)
    if case.mesh and case.mesh.shares_cores:  # Such devices are idle while they wait for a core.
        return None
    traced_ms = case.tracing.whole_model.typical_ms if case.tracing else None
    if traced_ms and traced_ms < _MOSTLY * model_ms:  # The traced calls did less work than others.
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


class _Loss(NamedTuple):
    """The time that a layer loses below the roofline."""

    time_ms: float
    label: str
    own_ms: float
    bound: str | None
    reached: float  # as a part of the peak


def _losses(case: Case, explained: Collection[str] = ()) -> list[list[_Loss]]:
    """A list for each layer and its like in the other blocks. The largest losses come first."""
    if not case.model_ms or _launch_overhead(case):  # Faster kernels would then save nothing.
        return []
    roofline, repeated = Roofline(case), repeated_labels(case.rows)
    alike: dict[str, list[_Loss]] = defaultdict(list)
    for row, cost_ms in _costs_in_model(case, case.model_ms):
        place = roofline.place_of(row)
        if not (row.own_ms and place.share) or row.label in explained:
            continue
        lost_ms = cost_ms - place.share * row.own_ms
        if place.share < FAR_BELOW and place.bound != LAUNCH and lost_ms > 0:
            loss = _Loss(lost_ms, row.label, row.own_ms, place.bound, place.share)
            alike[repeated[row.label]].append(loss)
    return sorted((sorted(same, reverse=True) for same in alike.values()), key=_lost_ms)[::-1]


def _lost_ms(losses: list[_Loss]) -> float:
    return sum(loss.time_ms for loss in losses)


def _worst(case: Case, losses: list[list[_Loss]]) -> list[list[_Loss]]:
    return [same for same in losses if _lost_ms(same) >= _NOTABLE_LAYER * (case.model_ms or 0)]


def _below_roofline(case: Case, explained: Collection[str]) -> Finding | None:
    losses = _losses(case, explained)
    if not (case.model_ms and (worst := _worst(case, losses))):
        return None
    repeated = repeated_labels(case.rows)

    def describe(same: list[_Loss]) -> str:
        name = same[0].label
        if len(same) > 1:
            name = f"the {len(same)} layers {repeated[name]}"
        reached = sum(x.reached * x.own_ms for x in same) / sum(x.own_ms for x in same)
        return f"{name} at {units.share_of_peak(reached)} of the {same[0].bound} peak"

    *others, last = map(describe, worst[:_MOST_NAMED])
    names = f"{', '.join(others)} and {last}" if others else last
    rest = sum(map(len, losses[len(others) + 1 :]))
    with_rest = f"With these and {plural(rest, 'more layer')} at" if rest else "At"
    return Finding(
        sum(map(_lost_ms, worst)) / case.model_ms,
        f"The most time lost below the roofline is in {names}. {with_rest} the peak, the model's "
        f"{units.duration(case.model_ms)} would be up to "
        f"{units.duration(sum(map(_lost_ms, losses)))} less.",
        "threads and quantisation" if case.method.per_kernel else "compiler options and bfloat16",
    )


def _slow_fusion(case: Case, explained: Collection[str]) -> Finding | None:
    # A layer may be faster alone for another reason than fusion, such as the loop around it.
    fusions = [
        fusion
        for fusion in slow_fusions(case)
        if fusion.is_fenced or not any(row.label in explained for row in fusion.rows)
    ]
    if not (case.model_ms and fusions):
        return None
    worst, loss_ms = fusions[0], sum(fusion.loss_ms for fusion in fusions)
    text = (
        f"One kernel takes {units.duration(worst.time_ms)} for "
        f"{first_few([row.label for row in worst.rows])}, which take "
        f"{units.duration(worst.apart_ms)} when run separately."
    )
    if len(fusions) > 1:
        text += f" In all, {len(fusions)} such kernels lose {units.duration(loss_ms)}."
    return Finding(loss_ms / case.model_ms, text, "a barrier between them")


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


def _layout_changes(case: Case, diagnosis: Diagnosis) -> Finding | None:
    rows = [r for r in case.rows if r.layer == LAYOUT_ROW or (case.tool and r.kind == LAYOUT_KIND)]
    if not (case.rows_ms and (time_ms := sum(case.time_of(row) or 0 for row in rows))):
        return None
    changes = "Layout changes"
    if case.method.per_kernel:
        changes = "Conversions and copies between layers"
    if saving_ms := sum(stake.time_ms for stake in diagnosis.scans):
        changes, time_ms = "Other layout changes", time_ms - saving_ms
    saved = {size for stake in diagnosis.scans for size in stake.pattern.sizes}
    example = _most_served(case, [x for x in rows[0].kernels if x.elements not in saved])
    share = time_ms / case.rows_ms
    return Finding(
        share, f"{changes} take {units.duration(time_ms)}, {share:.0%} of all rows{example}."
    )


def _most_served(case: Case, copies: list[Kernel]) -> str:
    """Names the layer that needs the longest copies, counted with its like in the other blocks."""
    repeated = repeated_labels(case.rows)
    alike: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in copies:
        alike[repeated.get(kernel.serves or "", kernel.serves or kernel.name)].append(kernel)
    times = {name: sum(kernel.time_ms for kernel in same) for name, same in alike.items()}
    name = max(times, key=times.__getitem__, default="")
    served = {kernel.serves for kernel in alike[name] if kernel.serves}
    if not served:
        return ""
    layers = f"the {len(served)} layers {name}" if len(served) > 1 else served.pop()
    part = "largest" if len(alike[name]) == 1 else "largest part"
    return f"; the {part}, {units.duration(times[name])}, is for {layers}"
