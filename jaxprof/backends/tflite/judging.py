"""Runs a model on the examples of --data, on this machine's CPU, and scores its outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.interpreting import Runner
from jaxprof.backends.tflite.flatbuffer.model_file import Graph
from jaxprof.data.columns import open_columns
from jaxprof.data.dataset import Batch, Dataset
from jaxprof.data.labels import Labels
from jaxprof.data.preprocessing import InputType
from jaxprof.data.scoring import Scores, class_count, top_classes
from jaxprof.errors import RequestError, RunError, first_line
from jaxprof.options.groups import EdgeOptions
from jaxprof.results.profile import Case, Notice, format_shape
from jaxprof.results.quality import Quality

# The float model's outputs, for an array for each input.
Reference = Callable[[Sequence[Any]], list[Any]]

_ONE_SCORE = (
    "the output is one number, whose threshold is unknown. Return a score for each class, or the "
    "class itself"
)
# Below this, the numbering of the classes is more likely wrong than the model that poor.
_LOW_ACCURACY = 0.55


@dataclass(frozen=True)
class Call:
    batch: Batch
    inputs: list[Any]  # the batch's arrays, and then those of the inputs that have no data
    references: list[Any] | None


class Judge:
    """Opening it finds most faults of the data, before anything is converted."""

    def __init__(
        self,
        edge: EdgeOptions,
        types: Sequence[InputType],
        given: Sequence[Any],
        reference: Reference | None,
    ) -> None:
        """`given` has each input's own value, or None where that is made up."""
        self.dataset = Dataset(open_columns(edge.data, edge.preprocess, types, "--data"))
        count = len(self.dataset.columns)
        self._fixed, self._reference = list(given[count:]), reference
        self._fixed_names = [each.name for each in types[count:]]
        for position, value in enumerate(self._fixed, start=count):
            if value is None:
                raise RequestError(
                    f"--data has no examples for input_{position} ({types[position].name}).",
                    "Give --data once for each input, in their order, or a .npz file with all.",
                )
        next(self.dataset.batches(range(self.dataset.count)))
        self._labels: Labels | None = None
        self._has_one_class = False

    @cached_property
    def preprocessing(self) -> str | None:
        return next((x.preprocessing for x in self.dataset.columns if x.preprocessing), None)

    def calls(self, indices: Iterable[int]) -> Iterator[Call]:
        for batch in self.dataset.batches(indices):
            inputs = [*batch.arrays, *self._fixed]
            yield Call(batch, inputs, self._reference(inputs) if self._reference else None)

    def judge(
        self, model: Path | bytes, graph: Graph, calls: Iterable[Call], calibrated: Set[bytes]
    ) -> Quality:
        """`calibrated` has the digests of the examples that the model was calibrated on."""
        try:
            runner, scores, overlap = Runner(model, graph), None, 0
        except (RuntimeError, ValueError) as error:
            raise RequestError(
                "--data is evaluated on this machine, whose runtime cannot load the model: "
                f"{first_line(error)}",
                "Check that the file is whole and for LiteRT, or drop --data.",
            ) from error
        for call in calls:
            try:
                outputs = runner.run(call.inputs)
            except (RuntimeError, ValueError) as error:
                name = self.dataset.name_of(call.batch.indices[0])
                raise RunError(
                    f"The TFLite model fails on {name}: {first_line(error)}",
                    "Check that the example is one that the model can take.",
                ) from error
            for row, index in enumerate(call.batch.indices):
                own = self._of_example(outputs, row)
                scores = scores or Scores(self._labels_for(own[0]), self.dataset.name_of)
                scores.add(index, own, call.references and self._of_example(call.references, row))
            overlap += sum(digest in calibrated for digest in call.batch.first_digests)
        assert scores
        self._has_one_class = scores.has_one_class
        return replace(scores.quality(self.dataset.name), calibrated=overlap)

    def _of_example(self, outputs: Sequence[Any], row: int) -> list[Any]:
        """An output after the first may be the whole batch's, such as a state, and is left out."""
        count = self.dataset.per_call
        if count == 1:
            return list(outputs)
        if outputs[0].shape[:1] != (count,):
            raise RequestError(
                f"A call takes {count} examples, and its output is "
                f"{format_shape(outputs[0].shape)}, so the output cannot be split by example.",
                "Use --batch 1.",
            )
        return [np.asarray(x[row]) for x in outputs if x.shape[:1] == (count,)]

    def _labels_for(self, output: Any) -> Labels:
        if self._labels is None:
            classes, self._labels = top_classes(output), Labels()
            if classes is not None:
                self._labels = self.dataset.labels(class_count(output), classes.size)
            elif self.dataset.labels(None, output.size).numberings:
                self._labels = Labels(why_none=_ONE_SCORE)
        if not (self._reference or self._labels.numberings):
            raise RequestError(
                "A .tflite file has no float model to agree with, so --data needs labels, and "
                f"{self._labels.why_none or f'{self.dataset.name} has none'}.",
                "Give a folder for each class, or `labels` in a .npz file. Or give the JAX model.",
            )
        return self._labels

    def add_to(self, case: Case, quality: Quality) -> Case:
        notes, warnings = list(case.notes), [*case.warnings, *self.dataset.warnings()]
        if self._fixed_names:
            notes.append(f"--data has no {', '.join(self._fixed_names)}, so that stayed as given.")
        if self._has_one_class:
            warnings.append(
                Notice(
                    "one-class",
                    f"The float model gives every example of {quality.data} the same class, so "
                    "agreement says little.",
                    "Check the preprocessing and the weights, and give examples of each class.",
                )
            )
        accuracy = quality.float_accuracy or quality.accuracy
        if accuracy and accuracy.value < _LOW_ACCURACY:
            warnings.append(
                Notice(
                    "low-accuracy",
                    f"The model is right on only {accuracy.value:.0%} of {quality.data}, with "
                    f"classes by {quality.labels}.",
                    "Check the weights, the preprocessing and the order of the classes. For a "
                    "folder, list them in the model's order in its classes.txt.",
                    value=accuracy.value,
                )
            )
        if not quality.is_finite:
            warnings.append(
                Notice(
                    "not-finite",
                    f"On {quality.data}, the model gives NaN or infinity where JAX does not.",
                    "Try another --quantize, or none.",
                )
            )
        return replace(
            case,
            quality=quality,
            preprocessing=self.preprocessing or case.preprocessing,
            notes=notes,
            warnings=list(dict.fromkeys(warnings)),
        )

    def on_all(self, made: Deployable, calibrated: Set[bytes] = frozenset()) -> Deployable:
        calls = self.calls(range(self.dataset.count))
        quality = self.judge(made.file.path, made.graph, calls, calibrated)
        return replace(made, case=self.add_to(made.case, quality))


def judge_of_file(made: Deployable, edge: EdgeOptions, has_inputs: bool) -> Judge:
    """For a .tflite file that the user gave. `has_inputs` says that its inputs are real."""
    graph = made.graph
    types = [
        InputType(graph.name(tensor), x.shape, x.dtype, bool(graph.quantization(tensor)))
        for tensor, x in zip(graph.subgraph.inputs, made.inputs, strict=True)
    ]
    return Judge(edge, types, [x if has_inputs else None for x in made.inputs], None)
