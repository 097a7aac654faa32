"""What the table of one case says."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from jaxprof.analysis.views import View, rows_in, select
from jaxprof.errors import plural
from jaxprof.reports import units
from jaxprof.reports.case_titles import devices_of, program_of
from jaxprof.reports.job.commands import program_option, tune_command
from jaxprof.reports.sheet import Note, Sheet
from jaxprof.reports.tables import deployment_facts, footer, largest_facts
from jaxprof.reports.tables.columns import Columns, key_columns, names_in_view
from jaxprof.reports.tables.findings import findings
from jaxprof.reports.tables.notes import about_the_run, about_the_view, notes_on, shown_of
from jaxprof.reports.tables.time_columns import fusion_remarks, with_kernels
from jaxprof.results.profile import WAITING_ROWS, Case, Profile, total

_FRAMEWORKS = {
    "linen": "Linen",
    "nnx": "NNX",
    "equinox": "Equinox",
    "keras": "Keras",
    "haiku": "Haiku",
    "tflite": "TFLite file",
}
_WEIGHTS = {"random": "random weights", "model": "its own weights", "given": "given weights"}
_MOST_INPUTS = 4


@dataclass(frozen=True)
class Header:
    """The short facts above the table of a case, by subject."""

    model: list[str]
    setting: list[str]  # the device first, and then how the model ran on it
    board: list[list[str]]  # a line for the runtime and a line for the board, if there is one
    versions: list[str]

    def lines(self) -> list[list[str]]:
        return [self.model, self.setting, *self.board, self.versions]


def layer_sheet(profile: Profile, case: Case, view: View) -> Sheet:
    lines, available = select(case, view)
    rows, all_rows = [line.row for line in lines], rows_in(case, view)
    names = names_in_view(case, view)
    if view.group:  # A group has the shapes of only one of its rows.
        if not view.columns:
            names = [name for name in names if name not in ("input", "output", "spread")]
        names = ["count", *names]
        if "time" in names:
            names.insert(names.index("time") + 1, "range")
    is_by_time = any(line.cumulative_share is not None for line in lines)
    if "share" in names and is_by_time:
        names.insert(names.index("share") + 1, "cumulative_share")
    columns = list(map(Columns(case, lines, all_rows).column, names))
    if view.columns:  # What was asked for is never hidden.
        columns = [replace(column, hide_rank=None) for column in columns]
    # The gaps and the call can dwarf every layer.
    shares = [line.share if line.row.layer not in WAITING_ROWS else None for line in lines]
    longest = max((share or 0 for share in shares), default=0) if "share" in names else 0
    notes = [*shown_of(len(rows), available), *about_the_view(case, view, available)]
    if case.tracing and is_by_time and "time" not in names:
        notes.append(Note("Rows are in the order of their in-model time."))
    notes += [*(notes_on(case, rows, names) if case.is_built else ()), *about_the_run(profile)]
    totals = list(footer.totals(case, names))
    if profile.largest:
        totals += largest_facts.totals(profile.largest)
        notes += largest_facts.notes(profile.largest, case)
    sheet = Sheet(
        [*key_columns(rows, case.has_backward), *columns],
        title=program_of(case) if any(x.program for x in profile.cases) else title_of(profile),
        header=header(profile, case).lines(),
        bars=[share / longest if share else None for share in shares] if longest else None,
        remarks=fusion_remarks(rows, all_rows) if "time" in names else None,
        totals=totals,
        findings=findings(
            {"": case},
            names_tune=not profile.job and "tuned" not in profile.settings,
            command=tune_command(profile, program_option(profile, case.program)),
        ),
        notes=notes,
    )
    return with_kernels(sheet, case, lines) if view.kernels else sheet


def title_of(profile: Profile) -> str:
    if profile.job and (capture := profile.job[0].capture):
        kind = "partial capture" if profile.partial else "capture"
        return f"{profile.model} ({kind} at step {capture.first_step:,})"
    return f"{profile.model} (partial run)" if profile.partial else profile.model


def header(profile: Profile, case: Case) -> Header:
    return Header(
        model=_known(_model_facts(case)),
        setting=_known(_setting_facts(case)),
        board=[_known(facts) for facts in deployment_facts.header_lines(case)],
        versions=_version_facts(profile, case),
    )


def _known(facts: Iterable[str | None]) -> list[str]:
    return [fact for fact in facts if fact]


def _model_facts(case: Case) -> list[str | None]:
    parameters = total(row.params for row in case.rows)
    weights = case.weights if case.runtime and case.weights != "none" else None
    return [
        case.swept,
        _FRAMEWORKS.get(case.framework or "", case.framework),
        None if parameters is None else f"{parameters:,} parameters",
        _WEIGHTS.get(weights, f"weights from {weights}") if weights else None,
        f"{case.mode} mode" if case.mode else None,
        "forward and backward" if case.has_backward and (case.inputs or case.tool) else None,
        case.preprocessing,
        f"imported from {case.tool}" if case.tool else None,
    ]


def _setting_facts(case: Case) -> list[str | None]:
    inputs = [text.removesuffix(f":{case.dtype}") for text in case.inputs]
    if len(inputs) > _MOST_INPUTS:
        inputs = [*inputs[:_MOST_INPUTS], "..."]
    threads = plural(case.threads, "thread") if case.threads else None
    device = devices_of(case)
    if case.device_name:
        device += f" ({', '.join(_known([case.device_name, threads]))})"
    return [
        device if case.device else None,
        f"mesh {case.mesh.shape}" if case.mesh and case.mesh.axes else None,
        f"lower bounds for {case.chip.name}" if case.chip else None,
        case.runtime if case.tool else None,
        None if case.device_name else threads,
        f"on {case.location}" if case.location not in (None, "local") and not case.board else None,
        f"signature {case.signature}" if case.signature else None,
        deployment_facts.number_types(case),
        "float32 products in TF32" if case.tf32 else None,
        *(f'{name}="{value}"' for name, value in case.compiler_options.items()),
        f"batch {case.batch or units.UNKNOWN}" if case.batch or inputs else None,
        f"input {', '.join(inputs)}" if inputs else None,
    ]


def _version_facts(profile: Profile, case: Case) -> list[str]:
    library = case.framework if case.framework in ("equinox", "keras", "haiku") else "flax"
    versions = case.versions or profile.versions
    facts = [f"{name} {versions[name]}" for name in ("jax", library, "jaxprof") if name in versions]
    if profile.id:
        facts.append(f"run {profile.id}")
    return facts
