"""Gives the rows their times inside the whole model, from the profiler's events."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS
from jaxprof.backends.tflite.flatbuffer.op_costs import MOVES
from jaxprof.backends.tflite.timing.profiled_events import ProfiledEvent, events_of
from jaxprof.backends.tflite.timing.readings import Readings
from jaxprof.backends.tflite.timing.slice_rows import bracketed_row
from jaxprof.results import stats
from jaxprof.results.profile import (
    CALL_ROW,
    LAYOUT_ROW,
    OTHER_ROW,
    UNUSED_ROW,
    Kernel,
    Row,
    Span,
    Tracing,
)
from jaxprof.results.timing import Burst, Timing


class InModelOps:
    """`owners` has the row of each slice, and `kernels` each slice's kernel without a time."""

    def __init__(
        self,
        deployable: Deployable,
        readings: Readings,
        owners: Sequence[str],
        kernels: Sequence[Kernel],
    ) -> None:
        self._deployable, self._readings = deployable, readings
        self._owners, self._kernels = owners, kernels
        self._events = events_of(deployable, readings)
        self._attributed = [self._attribute(event) for event in self._events]

    def fill(self, given: Sequence[Row]) -> tuple[list[Row], Tracing]:
        positions: dict[str, list[int]] = {}  # of each row's events
        fused: dict[str, str] = {}
        for position, (event, (owner, _)) in enumerate(
            zip(self._events, self._attributed, strict=True)
        ):
            positions.setdefault(owner, []).append(position)
            fused |= dict.fromkeys(self._other_rows(event, owner), owner)
        rows = [row for row in given if row.layer != UNUSED_ROW]
        for name in (LAYOUT_ROW, OTHER_ROW):
            if name in positions and all(row.layer != name for row in rows):
                rows.append(bracketed_row(len(rows), name))
        fused_into = {
            name: fusing_row for name, fusing_row in fused.items() if name not in positions
        }
        rows = [self._with_times(row, positions.get(row.layer, []), fused_into) for row in rows]
        floor = Timing.of(self._readings.probes[0])
        call = bracketed_row(len(rows), CALL_ROW)
        rows.append(replace(call, in_model_ms=floor.median_ms, in_model=floor))
        rows += [replace(row, index=len(rows)) for row in given if row.layer == UNUSED_ROW]
        return rows, self._tracing({row.layer: row.index for row in rows})

    def _attribute(self, event: ProfiledEvent) -> tuple[str, Kernel]:
        """An event's row, and the kernel that the event is a part of."""
        graph, slices, origin = self._deployable.graph, self._deployable.slices, event.origin
        kinds = {index: graph.kind(slices[index].main) for index in origin.slices}
        if origin.slices and origin.is_all:
            heavy = [index for index, kind in kinds.items() if kind in CONTRACTIONS]
            working = [index for index, kind in kinds.items() if kind not in MOVES]
            index = (heavy or working or origin.slices)[0]
            ops = "+".join(self._kernels[each].operation for each in origin.slices)
            kernel = replace(self._kernels[index], operation=ops, device_kernels=[event.name])
            return self._owners[index], kernel
        owners = {self._owners[index] for index in origin.slices}
        only_moves = bool(kinds) and all(kind in MOVES for kind in kinds.values())
        if len(owners) == 1:
            owner = owners.pop()
        elif only_moves:
            owner = LAYOUT_ROW
        else:
            owner = OTHER_ROW
        return owner, Kernel(event.name, "", 0.0)

    def _other_rows(self, event: ProfiledEvent, owner: str) -> list[str]:
        """The rows, other than its owner, whose work an event does."""
        if not event.origin.is_all:
            return []
        owners = [self._owners[index] for index in event.origin.slices]
        return [name for name in owners if name not in (owner, LAYOUT_ROW, OTHER_ROW)]

    def _with_times(self, row: Row, positions: Sequence[int], fused_into: dict[str, str]) -> Row:
        if not positions:
            conversion = self._deployable.conversion
            is_constant = conversion and row.index in conversion.constant_layers
            is_nothing = not row.is_layer or (is_constant and row.layer not in self._owners)
            fusing_row = fused_into.get(row.fused_into or row.layer, row.fused_into)
            return replace(
                row, in_model_ms=0.0 if is_nothing else None, fused_into=fusing_row, kernels=[]
            )
        kernels: dict[str, Kernel] = {}
        for position in positions:
            event, own = self._events[position], self._attributed[position][1]
            earlier = kernels.get(own.name, replace(own, launches=0, device_kernels=[]))
            also_holds = dict.fromkeys([*earlier.also_holds, *self._other_rows(event, row.layer)])
            kernels[own.name] = replace(
                earlier,
                time_ms=round(earlier.time_ms + event.time_ms, 6),
                launches=earlier.launches + 1,
                device_kernels=earlier.device_kernels + own.device_kernels,
                also_holds=list(also_holds),
            )
        bursts = [
            Burst(0, number, [sum(call[i] for i in positions) / 1000 for call in each.times_us])
            for number, each in enumerate(self._readings.profiles)
        ]
        return replace(
            row,
            in_model_ms=round(sum(kernel.time_ms for kernel in kernels.values()), 6),
            in_model=Timing.of(bursts),
            kernels=list(kernels.values()),
        )

    def _tracing(self, index_of: dict[str, int]) -> Tracing:
        """An event has no start, but each begins when the one before it has ended."""
        profiles, timeline, reached_ns = self._readings.profiles, [], 0
        calls = [call for each in profiles for call in each.times_us]
        # Events have no start times, so they are laid end to end. The profiler runs ops in the
        # file's order; without it, TFLite may reorder them around an op that XNNPACK does not take.
        median_call = stats.median_item(calls, key=sum)
        for (owner, kernel), time_us in zip(self._attributed, median_call, strict=True):
            if time_us:
                timeline.append(
                    Span(index_of[owner], kernel.name, reached_ns, round(1000 * time_us))
                )
                reached_ns += timeline[-1].duration_ns
        whole = self._readings.profiled_calls
        return Tracing(len(calls), Timing.of(whole), is_paired=bool(whole), timeline=timeline)
