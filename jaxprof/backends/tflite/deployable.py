"""A TFLite model that is ready to measure, whether it was converted or given as a file."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from jaxprof.backends.tflite.converter.conversion import Conversion
from jaxprof.backends.tflite.flatbuffer import op_costs
from jaxprof.backends.tflite.flatbuffer.file_rows import running_ops
from jaxprof.backends.tflite.flatbuffer.model_file import Graph, ModelFile
from jaxprof.backends.tflite.flatbuffer.slices import Slice, slices_of
from jaxprof.results.profile import Case, total


@dataclass(frozen=True, eq=False)
class Deployable:
    file: ModelFile
    graph: Graph
    inputs: list[Any]  # as the model takes them
    case: Case  # all that is known without running it
    conversion: Conversion | None = None
    signature: str | None = None  # if the file has several
    quantization: str | None = None  # in words, for a file that was given

    @cached_property
    def slices(self) -> list[Slice]:
        return slices_of(self.graph)

    @cached_property
    def last_users(self) -> dict[int, int]:
        """The last slice to touch each tensor that passes between slices."""
        return {t: i for i, each in enumerate(self.slices) for t in (*each.inputs, *each.outputs)}

    @cached_property
    def stretches(self) -> list[tuple[int, int]]:
        """In the file's order, each run of one slice's ops: that slice, and the run's last op."""
        slice_of = {op: index for index, each in enumerate(self.slices) for op in each.ops}
        runs = groupby(running_ops(self.graph), key=slice_of.__getitem__)
        return [(index, max(ops)) for index, ops in runs]

    def live_bytes(self, shape: op_costs.Shapes) -> list[int | None]:
        """During each slice: all weights, and the activations that are yet to be read."""
        graph, sizes = self.graph, []
        stored = filter(graph.is_stored, {tensor for op in graph.ops for tensor in graph.reads(op)})
        weights, alive = op_costs.size_of(graph, stored, shape), set(graph.subgraph.inputs)
        kept = {*graph.subgraph.inputs, *graph.subgraph.outputs}
        for index, each in enumerate(self.slices):
            alive.update(each.outputs)
            sizes.append(total([weights, op_costs.size_of(graph, alive, shape)]))
            alive = {t for t in alive if t in kept or self.last_users[t] > index}
        return sizes
