"""A TFLite model that is ready to measure, whether it was converted or given as a file."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxprof.results.profile import Case
from jaxprof.tflite.conversion import Conversion
from jaxprof.tflite.model_file import Graph, ModelFile
from jaxprof.tflite.slices import Slice, slices_of


@dataclass(frozen=True, eq=False)
class Deployable:
    file: ModelFile
    graph: Graph
    inputs: list[Any]  # as the model takes them
    case: Case  # all that is known without running it
    conversion: Conversion | None = None
    signature: str | None = None  # if the file has several

    @cached_property
    def slices(self) -> list[Slice]:
        return slices_of(self.graph)
