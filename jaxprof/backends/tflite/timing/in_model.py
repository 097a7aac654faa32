"""Gives the rows their times inside the whole model, from the profiler's events."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS
from jaxprof.backends.tflite.flatbuffer.op_flops import MOVES
from jaxprof.backends.tflite.timing.credit import bracketed_row
from jaxprof.backends.tflite.timing.profiled_events import ProfiledEvent, events_of
from jaxprof.backends.tflite.timing.readings import Readings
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


class InModel:
    """`owners` has the row of each slice, and `kernels` what is known of it without a time."""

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
        self._credited = [self._credit(event) for event in self._events]

    def fill(self, given: Sequence[Row]) -> tuple[list[Row], Tracing]:
        places: dict[str, list[int]] = {}  # of each row's events
        fused: dict[str, str] = {}
        for place, (event, (owner, _)) in enumerate(zip(self._events, self._credited, strict=True)):
            places.setdefault(owner, []).append(place)
            fused |= dict.fromkeys(self._others(event, owner), owner)
        rows = [row for row in given if row.layer != UNUSED_ROW]
        for name in (LAYOUT_ROW, OTHER_ROW):
            if name in places and all(row.layer != name for row in rows):
                rows.append(bracketed_row(len(rows), name))
        hosts = {name: host for name, host in fused.items() if name not in places}
        rows = [self._timed(row, places.get(row.layer, []), hosts) for row in rows]
        floor = Timing.of(self._readings.probes[0])
        call = bracketed_row(len(rows), CALL_ROW)
        rows.append(replace(call, in_model_ms=floor.median_ms, in_model=floor))
        rows += [replace(row, index=len(rows)) for row in given if row.layer == UNUSED_ROW]
        return rows, self._tracing({row.layer: row.index for row in rows})

    def _credit(self, event: ProfiledEvent) -> tuple[str, Kernel]:
        """Its row, and the kernel that it is a part of."""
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
        owner = owners.pop() if len(owners) == 1 else LAYOUT_ROW if only_moves else OTHER_ROW
        return owner, Kernel(event.name, "", 0.0)

    def _others(self, event: ProfiledEvent, owner: str) -> list[str]:
        """The other rows whose work it does."""
        owners = [self._owners[index] for index in event.origin.slices if event.origin.is_all]
        return [name for name in owners if name not in (owner, LAYOUT_ROW, OTHER_ROW)]

    def _timed(self, row: Row, places: Sequence[int], hosts: dict[str, str]) -> Row:
        if not places:
            conversion = self._deployable.conversion
            is_constant = conversion and row.index in conversion.constant_layers
            is_nothing = not row.is_layer or (is_constant and row.layer not in self._owners)
            host = hosts.get(row.fused_into or row.layer, row.fused_into)
            return replace(
                row, in_model_ms=0.0 if is_nothing else None, fused_into=host, kernels=[]
            )
        kernels: dict[str, Kernel] = {}
        for place in places:
            event, own = self._events[place], self._credited[place][1]
            earlier = kernels.get(own.name, replace(own, launches=0, device_kernels=[]))
            also_holds = dict.fromkeys([*earlier.also_holds, *self._others(event, row.layer)])
            kernels[own.name] = replace(
                earlier,
                time_ms=round(earlier.time_ms + event.time_ms, 6),
                launches=earlier.launches + 1,
                device_kernels=earlier.device_kernels + own.device_kernels,
                also_holds=list(also_holds),
            )
        bursts = [
            Burst(0, number, [sum(call[i] for i in places) / 1000 for call in each.times_us])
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
        calls = sorted((call for each in profiles for call in each.times_us), key=sum)
        for (owner, kernel), time_us in zip(self._credited, calls[len(calls) // 2], strict=True):
            if time_us:
                timeline.append(
                    Span(index_of[owner], kernel.name, reached_ns, round(1000 * time_us))
                )
                reached_ns += timeline[-1].duration_ns
        whole = [Burst(0, n, each.whole_ms) for n, each in enumerate(profiles) if each.whole_ms]
        return Tracing(len(calls), Timing.of(whole), timeline=timeline)
