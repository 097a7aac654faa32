"""A comparison as data. Reports turn it into text."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxprof.analysis.views import View
from jaxprof.comparing.changes import ComparedRow, Table
from jaxprof.comparing.flops_gate import MoreFlops, more_flops
from jaxprof.comparing.gate import Breach, Gate, budgeted_ms
from jaxprof.comparing.job_steps import STEP, with_starts_of_jobs, with_steps
from jaxprof.comparing.pairing import Pairing, Side, pair_cases, with_comparable_cases
from jaxprof.comparing.recompiles import NewRecompile, new_recompiles
from jaxprof.comparing.tabulating import table_of
from jaxprof.errors import RequestError
from jaxprof.results import rendering
from jaxprof.results.masking import mask_profile
from jaxprof.results.profile import Profile

AnyBreach = Breach | MoreFlops | NewRecompile


@dataclass(frozen=True, repr=False)
class Comparison(rendering.Renderable):
    """Runs side by side. It prints as its table, and renders as one in a notebook."""

    tables: list[Table]
    left_out: list[Side]
    gate: Gate
    candidates: list[Side]  # the cases that the gate looks at
    breaches: list[AnyBreach]
    undecided: str | None = None  # why the gate neither passes nor fails

    @property
    def rows(self) -> list[ComparedRow]:
        """The rows of every table, each table's ending with `(model)`."""
        return [row for table in self.tables for row in (*table.rows, table.model)]

    @property
    def failures(self) -> list[str]:
        """Why the gate fails. It is empty if the gate passes, or if there is none."""
        return rendering.gate_failures(self)

    def render(self, format: str = "table", *, sort: str = "change", top: int | None = None) -> str:
        """The comparison as `table`, `csv`, `json`, `md` or `html` text."""
        return rendering.comparison_text(self, format, sort, top)


def compare_runs(
    profiles: Sequence[Profile], gate: Gate, alone: bool = False, view: View | None = None
) -> Comparison:
    """Only the depth, the grouping and the filters of `view` are used."""
    profiles, view = [mask_profile(profile) for profile in profiles], view or View()
    profiles = with_starts_of_jobs(profiles)
    _check(with_steps(profiles), gate, alone)
    pairing = pair_cases(with_steps(with_comparable_cases(profiles)))
    tables = []
    for sides in pairing.sets:
        fitting = [side for side in sides if not side.case.out_of_memory]
        if len(fitting) > 1 and fitting[0] is sides[0]:
            tables.append(table_of(fitting, alone, view))
    if view.filters and tables and not any(table.rows for table in tables):
        cause = f"No layer's name or kind matches '{view.filters[0]}'."
        raise RequestError(cause, "`jaxprof show` lists the layers.")

    everything = [*(side for sides in pairing.sets for side in sides), *pairing.left_out]
    candidates = [side for side in everything if side.letter != "A" or len(profiles) == 1]
    # A job's budget is for its step.
    candidates = [side for side in candidates if side.case.program == STEP] or candidates
    compared = {id(side) for table in tables for side in table.sides}
    left_out = [side for side in everything if id(side) not in compared]
    breaches: list[AnyBreach] = [*_find_breaches(gate, tables, pairing, candidates)]
    if gate.flops_above is not None:
        breaches += more_flops(tables, gate.flops_above)
    if gate.on_recompile:
        breaches += new_recompiles(profiles)
    return Comparison(
        tables=tables,
        left_out=left_out if len(everything) > 1 else [],
        gate=gate,
        candidates=candidates,
        breaches=breaches,
    )


def _find_breaches(
    gate: Gate, tables: Sequence[Table], pairing: Pairing, candidates: Sequence[Side]
) -> list[Breach]:
    breaches: list[Breach] = []
    for table in tables:
        gate.check_can_judge(table)
        breaches += [*gate.regressions(table), *gate.growths(table)]

    must_fit: Sequence[Side] = []
    if gate.has_limit:
        must_fit = candidates
    elif gate.is_set:  # A case that no longer fits is a regression if its baseline fitted.
        sets = [sides for sides in pairing.sets if not sides[0].case.out_of_memory]
        must_fit = [side for sides in sets for side in sides]
    breaches += [Breach(side) for side in must_fit if side.case.out_of_memory]
    if not (tables or breaches) and (gate.needs_baseline or not gate.is_set):
        cause = "No two cases can be compared, since the baseline or all others ran out of memory."
        raise RequestError(cause, "Choose cases that were measured, as in latest@batch=1.")

    breaches += [
        Breach(side, after_ms=budgeted_ms(side.case))
        for side in candidates
        if gate.is_over_budget(side.case)
    ]
    return [*breaches, *gate.too_large(candidates)]


def _check(profiles: Sequence[Profile], gate: Gate, alone: bool) -> None:
    is_one_job = len(profiles) == 1 and profiles[0].job  # A job's programs are not variants.
    is_single = is_one_job or sum(len(profile.cases) for profile in profiles) < 2
    if not profiles or (is_single and (gate.needs_baseline or not gate.has_limit)):
        raise RequestError(
            "There is nothing to compare this run with.",
            "Give two runs, as in `jaxprof compare previous latest`, or one with several cases.",
        )
    for profile in profiles:
        name = profile.id or profile.model
        cases = [case for case in profile.cases if not case.out_of_memory]
        if any(case.chip for case in cases):
            cause = f"{name} has lower bounds from --for, not measured times."
            raise RequestError(cause, "Measure it on the device with `jaxprof layers`.")
        if not profile.cases or any(case.runtime is None for case in cases):
            raise RequestError(f"{name} has no times.", "Measure it with `jaxprof layers`.")
        if gate.is_set and profile.partial:
            raise RequestError(
                f"{name} is a partial run, so the gate cannot judge it.", "Run it again."
            )
        if alone and not all(case.has_alone for case in cases):
            raise RequestError(f"{name} has no times for layers run alone.", "Drop --alone.")
