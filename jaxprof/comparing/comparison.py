"""A comparison as data. Reports turn it into text."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxprof.analysis.programs import to_compare
from jaxprof.analysis.views import View
from jaxprof.comparing.changes import ComparedRow, Table
from jaxprof.comparing.gate import Breach, Gate
from jaxprof.comparing.job_steps import STEP, with_steps
from jaxprof.comparing.pairing import Side, pair_cases
from jaxprof.comparing.tabulating import table_of
from jaxprof.errors import RequestError
from jaxprof.results.masking import masked
from jaxprof.results.profile import Profile


@dataclass(frozen=True, repr=False)
class Comparison:
    """Runs side by side. It prints as its table, and renders as one in a notebook."""

    tables: list[Table]
    left_out: list[Side]
    gate: Gate
    candidates: list[Side]  # the cases that the gate looks at
    breaches: list[Breach]

    @property
    def rows(self) -> list[ComparedRow]:
        """Those of every set of cases, each set's ending with `(model)`."""
        return [row for table in self.tables for row in (*table.rows, table.model)]

    @property
    def failures(self) -> list[str]:
        """Why the gate fails. It is empty if the gate passes, or if there is none."""
        from jaxprof.reports.comparison.sentences import failures_of

        return failures_of(self)

    def render(self, format: str = "table", *, sort: str = "change", top: int | None = None) -> str:
        """The comparison as `table`, `csv`, `json`, `md` or `html` text."""
        from jaxprof.reports.comparison.formats import render_comparison

        return render_comparison(self, format, sort, top)

    def __repr__(self) -> str:
        return self.render().rstrip()

    def _repr_html_(self) -> str:
        return self.render("html")


def compare_runs(
    profiles: Sequence[Profile], gate: Gate, alone: bool = False, view: View | None = None
) -> Comparison:
    """Of `view`, it takes the depth, the grouping and the filters."""
    profiles = [masked(profile) for profile in profiles]
    _check(with_steps(profiles), gate, alone)
    pairing = pair_cases(with_steps(to_compare(profiles)))
    sets = [[side for side in sides if not side.case.out_of_memory] for sides in pairing.sets]
    tables = [
        table_of(fitting, alone, view or View())
        for sides, fitting in zip(pairing.sets, sets, strict=True)
        if fitting[1:] and fitting[0] is sides[0]
    ]
    if view and view.filters and tables and not any(table.rows for table in tables):
        cause = f"No layer's name or kind matches '{view.filters[0]}'."
        raise RequestError(cause, "`jaxprof show` lists the layers.")
    compared = {id(side) for table in tables for side in table.sides}
    everything = [*(side for sides in pairing.sets for side in sides), *pairing.left_out]
    candidates = [side for side in everything if side.letter != "A" or len(profiles) == 1]

    # A job's budget is for its step.
    candidates = [side for side in candidates if side.case.program == STEP] or candidates

    breaches: list[Breach] = []
    for table in tables:
        gate.check_can_judge(table)
        breaches += [*gate.regressions(table), *gate.growths(table)]
    ran = [side for sides in pairing.sets if not sides[0].case.out_of_memory for side in sides]
    must_fit = candidates if gate.has_limit else ran * gate.is_set
    breaches += [Breach(side) for side in must_fit if side.case.out_of_memory]
    if not (tables or breaches) and (gate.needs_baseline or not gate.is_set):
        cause = "No two cases can be compared, since the baseline or all others ran out of memory."
        raise RequestError(cause, "Choose cases that were measured, as in latest@batch=1.")
    breaches += [
        Breach(side, after_ms=side.case.whole_model.typical_ms)
        for side in candidates
        if gate.is_over_budget(side.case)
    ]
    breaches += gate.too_large(candidates)
    left_out = [side for side in everything if id(side) not in compared]
    return Comparison(tables, left_out if everything[1:] else [], gate, candidates, breaches)


def _check(profiles: Sequence[Profile], gate: Gate, alone: bool) -> None:
    is_single = sum(len(profile.cases) for profile in profiles) < 2
    is_single |= len(profiles) == 1 and bool(profiles[0].job)  # Its programs are not variants.
    if not profiles or (is_single and (gate.needs_baseline or not gate.has_limit)):
        raise RequestError(
            "There is nothing to compare this run with.",
            "Give two runs, as in `jaxprof compare previous latest`, or one with several cases.",
        )
    for profile in profiles:
        name, cases = profile.id or profile.model, [c for c in profile.cases if not c.out_of_memory]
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
