"""Turns what was measured of each slice into rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer import op_costs
from jaxprof.backends.tflite.flatbuffer.file_rows import file_rows, running_ops
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS
from jaxprof.backends.tflite.flatbuffer.slices import stored_as, unpacked_weights
from jaxprof.backends.tflite.timing.replies import Deviation
from jaxprof.results.profile import ESTIMATED_SHARE, LAYOUT_ROW, OTHER_ROW, Kernel, Row, most
from jaxprof.results.timing import Burst, Timing, sum_bursts


def bracketed_row(index: int, name: str) -> Row:
    return Row(index, name, name.strip("()"), params=0, flops=0)


@dataclass(frozen=True)
class SliceResult:
    bursts: list[Burst]  # none, if the slice was not timed alone
    ran_by: str | None
    shapes: Mapping[int, list[int]]  # of the slice's outputs, by tensor
    errors: Mapping[int, Deviation]  # of the slice's outputs, against JAX's
    watts: float | None
    time_ms: float  # alone, or else in the model


class SliceRows:
    """Credits each slice to a row. `results` lacks the slices that a failed run did not reach."""

    def __init__(
        self, deployable: Deployable, results: Mapping[int, SliceResult], model_w: float | None
    ) -> None:
        self._deployable, self._results, self._model_w = deployable, results, model_w
        graph, conversion = deployable.graph, deployable.conversion
        self._graph, self._unpackers = graph, unpacked_weights(graph)
        fed = zip(graph.subgraph.inputs, deployable.inputs, strict=True)
        self._shapes = {tensor: list(array.shape) for tensor, array in fed}
        self._shapes |= {t: shape for each in results.values() for t, shape in each.shapes.items()}
        self._infer_inner_shapes()
        if conversion:
            self._layers = [row for row in deployable.case.rows if row.is_layer]
            self._op_layers = dict(enumerate(conversion.op_layers))
        else:
            self._layers = file_rows(graph, self._shape)
            self._op_layers = {op: index for index, op in enumerate(running_ops(graph))}
        self._live = deployable.live_bytes(self._shape)
        self.owners = [self._owner(index) for index in range(len(deployable.slices))]

    def rows(self, times_alone: bool) -> list[Row]:
        conversion = self._deployable.conversion
        owned: dict[str, list[int]] = {}
        held_in: dict[str, int] = {}  # the last slice that does some of each layer's work
        for index, owner in enumerate(self.owners):
            owned.setdefault(owner, []).append(index)
            held_in |= dict.fromkeys(self._members(index), index)

        rows = []
        for row in self._layers:
            # JAX's figures are not TFLite's, which merges layers and may store other types.
            row = replace(row, weight_bytes=None, output_bytes=None, live_bytes=None)
            if row.layer in owned:
                row = self._with_measurements(row, owned[row.layer])
            elif conversion and row.index in conversion.constant_layers:
                row = replace(row, alone=Timing(median_ms=0.0 if times_alone else None))
            elif row.layer in held_in:
                host = held_in[row.layer]
                row = replace(row, fused_into=self.owners[host], compute_dtype=self._dtype([host]))
                if self._deployable.case.quantize:
                    row = replace(row, bytes=None)
            rows.append(row)
        for name in (LAYOUT_ROW, OTHER_ROW):
            if name in owned:
                rows.append(self._with_measurements(bracketed_row(len(rows), name), owned[name]))
        unused = [row for row in self._deployable.case.rows if not row.is_layer]
        return [*self._with_errors(rows), *(replace(row, index=len(rows)) for row in unused)]

    @cached_property
    def kernels(self) -> list[Kernel]:
        """A kernel for each slice, with no time yet."""
        have_rows = set(self.owners)
        return [
            Kernel(
                f"op {piece.main}",
                "+".join(dict.fromkeys(map(self._graph.kind, piece.ops))),
                0.0,
                also_holds=[layer for layer in self._members(index) if layer not in have_rows],
            )
            for index, piece in enumerate(self._deployable.slices)
        ]

    def _shape(self, tensor: int) -> list[int]:
        return self._shapes.get(tensor) or self._graph.shape(tensor)

    def _infer_inner_shapes(self) -> None:
        """The file's shapes are for its own inputs, and no tensor inside a slice is seen."""
        graph = self._graph
        for piece in self._deployable.slices:
            if piece.is_group:
                continue
            for op in piece.ops:
                for made, read in zip(graph.writes(op)[:1], graph.reads(op)[:1], strict=False):
                    if made in self._shapes or made in self._unpackers:
                        continue
                    if graph.kind(op) == "PAD":
                        sizes = zip(
                            graph.shape(made), graph.shape(read), self._shape(read), strict=False
                        )
                        self._shapes[made] = [padded - own + real for padded, own, real in sizes]
                    elif piece.outputs:  # Only a clamp follows this op.
                        self._shapes[made] = self._shape(piece.outputs[0])

    def _owner(self, index: int) -> str:
        """The name of the row that gets a slice's time."""
        piece = self._deployable.slices[index]
        for op in (piece.main, *piece.ops):
            if (layer := self._op_layers.get(op)) is not None:
                return self._layers[layer].layer
        return LAYOUT_ROW if self._graph.kind(piece.main) in op_costs.MOVES else OTHER_ROW

    def _members(self, index: int) -> list[str]:
        """The layers that a slice does some of the work of."""
        conversion, ops = self._deployable.conversion, self._deployable.slices[index].ops
        layers = [self._op_layers.get(op) for op in ops]
        if conversion:
            layers += [layer for op in ops for layer in conversion.op_ends[op]]
        return list(dict.fromkeys(self._layers[i].layer for i in layers if i is not None))

    def _with_measurements(self, row: Row, indices: list[int]) -> Row:
        row = replace(
            row, compute_dtype=self._dtype(indices), weight_dtype=self._weight_dtype(indices)
        )
        row = self._with_memory(row, indices)
        if self._deployable.case.quantize:
            row = replace(row, bytes=self._bytes(indices))
        if not all(index in self._results for index in indices):
            return row
        results = [self._results[index] for index in indices]
        times, runners = [each.time_ms for each in results], {each.ran_by for each in results}
        row = replace(row, ran_by=None if None in runners else "+".join(sorted(map(str, runners))))
        if all(result.bursts for result in results):
            pairs = zip(indices, times, strict=True)
            row = replace(
                row,
                alone=Timing.of(sum_bursts([result.bursts for result in results], by_rank=True)),
                kernels=[replace(self.kernels[i], time_ms=time) for i, time in pairs],
            )
        if self._model_w is None or not sum(times):
            return row
        joules = [(r.watts or self._model_w) * time for r, time in zip(results, times, strict=True)]
        guessed_ms = sum(time for r, time in zip(results, times, strict=True) if not r.watts)
        watts = round(sum(joules) / sum(times), 3)
        return replace(row, watts=watts, watts_estimated=guessed_ms > ESTIMATED_SHARE * sum(times))

    def _with_memory(self, row: Row, indices: Sequence[int]) -> Row:
        graph, pieces = self._graph, [self._deployable.slices[index] for index in indices]
        read = {tensor for piece in pieces for tensor in piece.inputs}
        outputs = [tensor for piece in pieces for tensor in piece.outputs if tensor not in read]
        of_all_calls = op_costs.size_of(graph, outputs, self._shape)
        stored = (tensor for index in indices for tensor in self._constants(index))
        return replace(
            row,
            weight_bytes=op_costs.size_of(graph, stored, self._shape),
            output_bytes=of_all_calls and of_all_calls // (row.calls or 1),
            live_bytes=most(self._live[index] for index in indices),
        )

    def _dtype(self, indices: Sequence[int]) -> str | None:
        """The type of the slices' contraction. Without one, any float part makes the row float."""
        graph, mains = self._graph, [self._deployable.slices[index].main for index in indices]
        ops = [op for op in mains if graph.kind(op) in CONTRACTIONS] or mains
        return graph.main_dtype(tensor for op in ops for tensor in graph.writes(op))

    def _constants(self, index: int) -> list[int]:
        reads = [t for op in self._deployable.slices[index].ops for t in self._graph.reads(op)]
        return [tensor for tensor in reads if self._graph.data(tensor) is not None]

    def _weight_dtype(self, indices: Sequence[int]) -> str | None:
        graph, mains = self._graph, [self._deployable.slices[index].main for index in indices]
        with_weights = [op for op in mains if graph.kind(op) in {*CONTRACTIONS, "EMBEDDING_LOOKUP"}]
        reads = [tensor for op in with_weights for tensor in graph.reads(op)[1:2]]
        stored = [stored_as(graph, tensor, self._unpackers) for tensor in reads]
        weights = [tensor for tensor in stored if graph.data(tensor) is not None]
        return (
            graph.dtype(max(weights, key=lambda t: math.prod(graph.shape(t)))) if weights else None
        )

    def _bytes(self, indices: Sequence[int]) -> int | None:
        """The bytes that enter and leave a layer, in the types that the file really uses."""
        pieces = [self._deployable.slices[index] for index in indices]
        read, made = {t for p in pieces for t in p.inputs}, {t for p in pieces for t in p.outputs}
        counts = [
            op_costs.bytes_moved(
                self._graph,
                piece.main,
                [*(t for t in piece.inputs if t not in made), *self._constants(index)],
                [t for t in piece.outputs if t not in read],
                self._shape,
            )
            for index, piece in zip(indices, pieces, strict=True)
        ]
        return None if None in counts else sum(count or 0 for count in counts)

    def _with_errors(self, rows: list[Row]) -> list[Row]:
        """Layers that one op computes have one output, and so one error."""
        conversion = self._deployable.conversion
        layer_of = {e["tensor"]: e["layer"] for e in conversion.references} if conversion else {}
        by_name = {row.layer: row for row in rows}
        found: dict[str, list[Deviation]] = {}
        for index, result in self._results.items():
            owner = self.owners[index]
            sharers = [m for m in self._members(index) if owner in (m, by_name[m].fused_into)]
            for tensor, error in result.errors.items():
                if (layer := layer_of.get(tensor)) is not None:
                    name = self._layers[layer].layer
                    for each in sharers if name in sharers else [name]:
                        found.setdefault(each, []).append(error)
        return [
            replace(row, error=most(x.rms for x in errors), max_error=most(x.most for x in errors))
            if (errors := found.get(row.layer))
            else row
            for row in rows
        ]
