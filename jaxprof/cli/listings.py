"""The tables of `models` and `runs`."""

from datetime import datetime

from jaxprof.analysis.shown_cases import main_and_minor, with_device_means
from jaxprof.cli.output import Output
from jaxprof.errors import RequestError
from jaxprof.reports import units
from jaxprof.reports.case_titles import devices_of
from jaxprof.reports.sheet import Column, Sheet
from jaxprof.reports.terminal.messages import say
from jaxprof.results import published
from jaxprof.results.profile import Case, Profile, format_shape
from jaxprof.results.store import RunStore
from jaxprof.sources.catalog import BUILT_INS

_MODEL_COLUMNS = ("name", "framework", "input", "params", "description")
_RUN_COLUMNS = (
    *("id", "created", "model", "case", "device", "batch", "size", "dtype", "model_ms", "partial"),
    *("program", "devices"),
)
_CASE_COLUMNS = [name for name in _RUN_COLUMNS[4:] if name != "partial"]


def list_models(output: Output) -> None:
    networks = BUILT_INS.values()
    inputs = [
        f"{format_shape(network.input_shape)}:{network.input_dtype}".removesuffix(":float32")
        for network in networks
    ]
    columns = [
        Column("Name", list(BUILT_INS)),
        Column("Written in", [network.framework for network in networks], hide_rank=1),
        Column("Input", inputs),
        Column("Parameters", [f"{network.parameters:,}" for network in networks], numeric=True),
        Column("Network", [network.description for network in networks], wraps=True),
    ]
    values = [
        (name, network.framework, shape, network.parameters, network.description)
        for (name, network), shape in zip(BUILT_INS.items(), inputs, strict=True)
    ]
    records = [dict(zip(_MODEL_COLUMNS, row, strict=True)) for row in values]
    output.show_listing(Sheet(columns), _MODEL_COLUMNS, records)


def list_runs(store: RunStore, output: Output, is_published: bool) -> None:
    """Newest first, with a line for each case. A damaged run is reported and passed over."""
    cases: list[tuple[str, Profile, int, Case]] = []
    for run_id in published.ids() if is_published else reversed(store.ids()):
        try:
            profile = published.load(run_id) if is_published else store.read_outline(run_id)
        except RequestError as error:
            say("warning", error.cause)
        else:
            # A job may have no table, and a cluster no result yet.
            own = profile.cases or [Case([])]
            cases += [(run_id, profile, index, case) for index, case in enumerate(own)]

    records = [
        {
            **{"id": run_id, "created": profile.created, "model": profile.model, "case": index},
            **{name: getattr(case, name) for name in _CASE_COLUMNS},
            "partial": profile.partial,
        }
        for run_id, profile, index, case in cases
    ]
    # People get a line for each table, and not for each device and each small program of a trace.
    cases = [
        (run_id, profile, index, case)
        for run_id, profile, index, first in cases
        if index == 0
        for case in main_and_minor(with_device_means(profile).cases)[0] or [first]
    ]
    models = [_name_of(run, case) + _remark_on(run) for _, run, _, case in cases]
    columns = [
        Column("ID", [run_id for run_id, *_ in cases]),
        Column(
            "Started", [_local_time(profile.created) for _, profile, _, _ in cases], hide_rank=1
        ),
        Column("Model", models, wraps=True),
        Column("Device", [devices_of(case) for *_, case in cases]),
        Column("Batch", [str(case.batch or units.UNKNOWN) for *_, case in cases], numeric=True),
        Column("Size", [case.size or "-" for *_, case in cases], hide_rank=3),
        Column("Dtype", [case.dtype or units.UNKNOWN for *_, case in cases], hide_rank=4),
        Column("Time", [_time_of(case) for *_, case in cases], numeric=True),
    ]
    output.show_listing(Sheet(columns), _RUN_COLUMNS, records)
    if not cases:
        say("note", f"There are no runs in {store.logdir}.", "Try `jaxprof layers squeezenet`.")


def _name_of(run: Profile, case: Case) -> str:
    if case.swept:
        return f"{run.model} {case.swept}"
    return f"{run.model}: {case.program}" if run.job and case.program else case.program or run.model


def _remark_on(run: Profile) -> str:
    if run.job and (capture := run.job[0].capture):
        return f" (capture at step {capture.first_step:,})"
    return " (partial)" if run.partial else ""


def _time_of(case: Case) -> str:
    return "out of memory" if case.out_of_memory else units.duration(case.whole_model.typical_ms)


def _local_time(created: str | None) -> str:
    try:
        return f"{datetime.fromisoformat(created or '').astimezone():%Y-%m-%d %H:%M}"
    except (ValueError, OverflowError):
        return units.UNKNOWN
