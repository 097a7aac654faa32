"""The data that the report's JavaScript is given about a whole job."""

from collections.abc import Iterator
from typing import Any

from jaxprof.reports import units
from jaxprof.reports.job.findings import job_findings
from jaxprof.reports.job.serving import serving_cards
from jaxprof.reports.job.sheets import job_sheets
from jaxprof.reports.page.sheets import sheet_data
from jaxprof.results.job import COMPILING, PYTHON, STARTUP, JobPart, Steps, shown_part
from jaxprof.results.profile import Profile

# The page has six colours, and the last is for all the rest.
_NAMED_PHASES = 5


def job_data(profile: Profile) -> dict[str, Any]:
    part, sheets = shown_part(profile.job), job_sheets(profile, draws=False)
    device_facts = sheets["time"].header[0]
    return {
        "header": [" · ".join(device_facts)] if device_facts else [],
        "cards": list(_cards(part)),
        "findings": job_findings(profile),
        "sheets": {name: sheet_data(sheet, has_header=False) for name, sheet in sheets.items()},
        "wallMs": part.wall_ms,
        "sliceMs": part.slice_ms,
        "timeline": _timeline(part),
        "steps": _steps(part, part.steps) if part.steps else None,
    }


def _cards(part: JobPart) -> Iterator[tuple[str, str, str]]:
    yield "Wall time", units.duration(part.wall_ms), ""
    if part.serving:
        yield from serving_cards(part.serving)
    elif steps := part.steps:
        # The median leaves out the first step, and those that were traced.
        sampled = steps.timing.samples or steps.count
        of = f"{sampled:,} of {steps.count:,}" if sampled < steps.count else f"{steps.count:,}"
        yield "Step", units.duration(steps.timing.median_ms), f"median of {of}"
    phases = {"Compiling": COMPILING, PYTHON: PYTHON}
    if not part.capture:  # A capture's window comes after the start.
        phases["Start-up"] = STARTUP
    whole = "window" if part.capture else "job"
    for title, phase in phases.items():
        share = units.percent(part.time_in(phase) / (part.wall_ms or 1), 0)
        yield title, units.duration(part.time_in(phase)), f"{share} of the {whole}"


def _timeline(part: JobPart) -> list[tuple[str, list[float]]]:
    length = max(map(len, part.timeline.values()), default=0)
    padded = [(name, own + [0.0] * (length - len(own))) for name, own in part.timeline.items()]
    padded.sort(key=lambda pair: -sum(pair[1]))
    rest = [sum(same) for same in zip(*(own for _, own in padded[_NAMED_PHASES:]), strict=True)]
    named = padded[:_NAMED_PHASES]
    return [*named, ("the rest", rest)] if rest else named


def _steps(part: JobPart, steps: Steps) -> dict[str, Any]:
    points, done, slowest = [], part.steps_before, part.lone_slow_steps()
    for group in steps.groups:
        slow = [step for step in slowest if done < step.number <= done + group.count]
        worst = max(slow, key=lambda step: step.time_ms, default=None)
        points.append(
            {
                "first": done + 1,
                "last": done + group.count,
                "ms": group.total_ms / max(group.count, 1),
                "traced": group.is_traced or None,
                "held": group.is_held or None,
                "slow": (worst.number, worst.time_ms, worst.cause or "unknown") if worst else None,
            }
        )
        done += group.count
    slowed_at = [each.since_step for each in part.slowdowns]
    return {"points": points, "medianMs": steps.timing.median_ms, "slowedAt": slowed_at}
