"""The one table of a row's fields. Saving, adding up, and the CSV's writer and reader go by it.

A new field of `Row` needs an entry here, and nothing else.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxprof.results import aggregation as rules
from jaxprof.results import csv_columns
from jaxprof.results.aggregation import (
    ANY,
    COMMON,
    DEFAULT,
    FIRST,
    HEAVIEST,
    LAST,
    MAX,
    MEAN_MS,
    MOST_CALLED,
    SUM,
    SUM_MS,
    Rows,
    Rule,
    among,
)
from jaxprof.results.csv_columns import Cell, CsvColumns, one_column
from jaxprof.results.profile import FORWARD, Row


@dataclass(frozen=True, kw_only=True)
class RowField:
    """A rule for each way in which several rows become one, and the field's place in the CSV."""

    parts: Rule  # for the parts of one layer
    block: Rule  # for the layers of a block or a group
    processes: Rule = FIRST  # for one layer in several processes, or on several devices
    block_of_kernels: Rule | None = None  # in place of `block`, where rows are sums of kernels
    # A `Cell` is one column with the field's name. With None, the field does not come back.
    csv: Cell | CsvColumns | None


# Every field here is saved, in this order. None may be renamed or go.
ROW_FIELDS = {
    "index": RowField(parts=MOST_CALLED, block=FIRST, csv=one_column("index", Cell.WHOLE, 0)),
    "layer": RowField(parts=HEAVIEST, block=FIRST, csv=Cell.TEXT),
    "kind": RowField(parts=HEAVIEST, block=FIRST, csv=one_column("kind", Cell.TEXT, "unknown")),
    "path": RowField(parts=HEAVIEST, block=FIRST, csv=None),
    "operation": RowField(parts=HEAVIEST, block=DEFAULT, csv=None),
    "occurrence": RowField(parts=HEAVIEST, block=DEFAULT, csv=None),
    "direction": RowField(
        parts=HEAVIEST, block=FIRST, csv=one_column("direction", Cell.TEXT, FORWARD)
    ),
    "calls": RowField(parts=MOST_CALLED, block=COMMON, csv=Cell.WHOLE),
    "input_shapes": RowField(
        parts=HEAVIEST,
        block=among(rules.in_forward_order, rules.FIRST_LIST),
        csv=csv_columns.shapes("input_shapes"),
    ),
    "output_shapes": RowField(
        parts=HEAVIEST,
        block=among(rules.in_forward_order, LAST),
        csv=csv_columns.shapes("output_shapes"),
    ),
    "compute_dtype": RowField(
        parts=HEAVIEST,
        block=among(rules.rows_with_flops, COMMON),
        block_of_kernels=rules.dtypes_of_kernels,
        csv=Cell.TEXT,
    ),
    "params": RowField(parts=SUM, block=SUM, csv=Cell.WHOLE),
    "flops": RowField(parts=SUM, block=SUM, csv=Cell.WHOLE),
    "bytes": RowField(
        parts=SUM,
        block=SUM,
        # A merged layer's data never leaves the kernel that holds the layer.
        block_of_kernels=among(rules.unmerged_rows, SUM),
        csv=Cell.WHOLE,
    ),
    "mnk": RowField(parts=HEAVIEST, block=DEFAULT, csv=csv_columns.MNK),
    "settings": RowField(parts=HEAVIEST, block=DEFAULT, csv=None),
    "weight_bytes": RowField(
        parts=MAX, block=among(rules.rows_holding_bytes("weight_bytes"), SUM), csv=Cell.WHOLE
    ),
    "output_bytes": RowField(
        parts=MAX, block=among(rules.rows_holding_bytes("output_bytes"), LAST), csv=Cell.WHOLE
    ),
    "temp_bytes": RowField(parts=MAX, block=MAX, csv=Cell.WHOLE),
    "saved_bytes": RowField(parts=MAX, block=SUM, csv=Cell.WHOLE),
    "live_bytes": RowField(parts=MAX, block=MAX, csv=Cell.WHOLE),
    "alone": RowField(
        parts=rules.sum_by_rank,
        block=among(rules.unmerged_rows, rules.sum_of_averages),
        processes=rules.pooled_samples,
        csv=csv_columns.ALONE,
    ),
    "noisy": RowField(parts=HEAVIEST, block=rules.for_most_of_the_time, csv=Cell.FLAG),
    "on_floor": RowField(parts=HEAVIEST, block=rules.for_most_of_the_time, csv=Cell.FLAG),
    "alone_on_host": RowField(
        parts=rules.sum_by_rank,
        block=DEFAULT,
        processes=rules.pooled_samples,
        csv=csv_columns.ALONE_ON_HOST,
    ),
    "in_model_ms": RowField(
        parts=among(rules.unless_main_is_lost, SUM_MS),
        block=SUM_MS,
        processes=MEAN_MS,
        csv=Cell.NUMBER,
    ),
    "in_model": RowField(
        parts=among(rules.unless_main_is_lost, rules.sum_in_each_call),
        block=rules.sum_in_each_call,
        processes=rules.pooled_samples,
        csv=csv_columns.IN_MODEL,
    ),
    "fused_into": RowField(parts=HEAVIEST, block=DEFAULT, csv=Cell.TEXT),
    "fused_into_direction": RowField(parts=HEAVIEST, block=DEFAULT, csv=Cell.TEXT),
    "kernels": RowField(
        parts=rules.CONCATENATED, block=rules.CONCATENATED, processes=rules.mean_kernels, csv=None
    ),
    "error": RowField(parts=HEAVIEST, block=LAST, csv=Cell.SMALL_NUMBER),
    "max_error": RowField(parts=HEAVIEST, block=LAST, csv=Cell.SMALL_NUMBER),
    "weight_dtype": RowField(
        parts=HEAVIEST, block=among(rules.timed_rows, rules.COMMON_OF_KNOWN), csv=Cell.TEXT
    ),
    "ran_by": RowField(
        parts=HEAVIEST, block=among(rules.timed_rows, rules.all_runners), csv=Cell.TEXT
    ),
    "watts": RowField(
        parts=rules.power_by_time(HEAVIEST), block=rules.power_by_time(DEFAULT), csv=Cell.NUMBER
    ),
    "watts_estimated": RowField(
        parts=rules.power_by_time(HEAVIEST), block=rules.power_by_time(DEFAULT), csv=Cell.FLAG
    ),
    "in_model_estimated": RowField(parts=ANY, block=ANY, processes=ANY, csv=Cell.FLAG),
    "in_place": RowField(parts=ANY, block=ANY, processes=ANY, csv=None),
    "within": RowField(parts=HEAVIEST, block=COMMON, csv=None),
    "comm_ms": RowField(parts=SUM_MS, block=SUM_MS, processes=MEAN_MS, csv=Cell.NUMBER),
    "comm_exposed_ms": RowField(parts=SUM_MS, block=SUM_MS, processes=MEAN_MS, csv=Cell.NUMBER),
    "comm_wait_ms": RowField(parts=SUM_MS, block=SUM_MS, processes=MEAN_MS, csv=Cell.NUMBER),
    "comm_bytes": RowField(
        parts=rules.SUM_OF_KNOWN, block=rules.SUM_OF_KNOWN, processes=MAX, csv=Cell.WHOLE
    ),
    "comm_estimated": RowField(parts=ANY, block=ANY, processes=ANY, csv=Cell.FLAG),
    "compute_estimated": RowField(parts=ANY, block=ANY, processes=ANY, csv=None),
    "device_flops": RowField(parts=SUM, block=SUM, csv=Cell.WHOLE),
    "device_bytes": RowField(parts=SUM, block=SUM, csv=Cell.WHOLE),
    "own_error": RowField(parts=HEAVIEST, block=DEFAULT, csv=Cell.SMALL_NUMBER),
    "at_peak_bytes": RowField(parts=SUM, block=SUM, csv=Cell.WHOLE),
    "at_peak": RowField(parts=rules.SUM_BY_KEY, block=rules.SUM_BY_KEY, csv=csv_columns.AT_PEAK),
    "recomputed_flops": RowField(parts=SUM, block=SUM, csv=Cell.WHOLE),
    "lower_bound_ms": RowField(parts=SUM, block=SUM, csv=Cell.NUMBER),
    "source": RowField(parts=HEAVIEST, block=COMMON, csv=Cell.TEXT),
    "fix": RowField(parts=HEAVIEST, block=rules.of_slowest_that_has_one, csv=Cell.TEXT),
    "least_flops": RowField(parts=DEFAULT, block=rules.flops_if_incomplete, csv=None),
}

PARTS = {name: field.parts for name, field in ROW_FIELDS.items()}
BLOCK = {name: field.block for name, field in ROW_FIELDS.items()}
BLOCK_OF_KERNELS = {
    name: field.block_of_kernels or field.block for name, field in ROW_FIELDS.items()
}
PROCESSES = {name: field.processes for name, field in ROW_FIELDS.items()}
ROW_COLUMNS = {
    name: one_column(name, field.csv) if isinstance(field.csv, Cell) else field.csv
    for name, field in ROW_FIELDS.items()
    if field.csv is not None
}


def add_up(rows: Rows, field_rules: Mapping[str, Rule], **known: Any) -> Row:
    """Makes one row of several. `known` has the fields that the caller decides."""
    return Row(**{name: rule(rows, name) for name, rule in field_rules.items()} | known)
