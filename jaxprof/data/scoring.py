"""Adds up how a model's outputs compare with the float model's and with the labels."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxprof.agent_code import deviation
from jaxprof.data.labels import Labels
from jaxprof.errors import RequestError
from jaxprof.results.profile import most
from jaxprof.results.quality import (
    Estimate,
    Quality,
    WorstExample,
    mean_estimate,
    share_estimate,
)

_CHANGES_NAMED = 3
_RIVAL_CLASSES = 4
MASKED = 1e30  # Past this a score is a mask, which the converter writes as the lowest float.


def class_count(output: Any) -> int | None:
    """Scores are on the last axis. Whole numbers are classes already, of an unknown count."""
    if output.dtype.kind == "f" and output.ndim and output.shape[-1] > 1:
        return int(output.shape[-1])
    return None


def top_classes(output: Any) -> Any:
    """The class at each position, such as a token or a pixel, and -1 for NaN. None if no class."""
    if output.dtype.kind in "biu":
        return output.reshape(-1)
    if not class_count(output):
        return None
    return np.where(np.isnan(output).any(-1), -1, output.argmax(-1)).reshape(-1)


def leads(output: Any, reference: Any) -> Any:
    """How far the reference's top class is ahead of its nearest rivals, in `output`.

    A change in these is what changes a class, and it shows long before a class does change.
    """
    if not class_count(reference):
        return output
    rivals = np.argsort(-reference, axis=-1, kind="stable")[..., : _RIVAL_CLASSES + 1]
    scores = np.take_along_axis(output, rivals, -1)
    return scores[..., :1] - scores[..., 1:]


class Scores:
    """Keeps only sums. Classes and cosines are of the first output, and errors of all."""

    def __init__(self, labels: Labels, name_of: Callable[[int], str]) -> None:
        self._labels, self._name_of = labels, name_of
        self.count, self.disagreeing = 0, 0.0
        self._has_classes = False
        self._float_classes: set[int] = set()  # two at most
        self._deviations: list[Any] = []
        self._cosines = np.zeros(3)  # their count, and the sums of 1 - cosine and of its square
        self._worst: tuple[float, int] | None = None
        self._changed: list[tuple[float, int]] = []  # a heap, by how sure the float model was
        # Where the folders fit two numberings, the one with the higher accuracy is reported.
        self._tallies = {words: Counter[str]() for words in labels.numberings}

    def add(self, index: int, outputs: Sequence[Any], references: Sequence[Any] | None) -> None:
        """One example's outputs as real numbers, and the float model's if there is one."""
        self.count += 1
        classes, float_classes = top_classes(outputs[0]), None
        if references is not None:
            float_classes = top_classes(references[0])
            self._add_errors(index, outputs, references)
        if references is not None and float_classes is not None:
            self._add_classes(index, classes, float_classes, references[0])
        for words, label_of in self._labels.numberings.items():
            if (label := label_of(index)) is not None:
                shares = {"labelled": 1.0, "right": float(np.mean(classes == label))}
                if float_classes is not None:
                    shares["right in float"] = float(np.mean(float_classes == label))
                self._tallies[words].update(shares)

    def _add_errors(self, index: int, outputs: Sequence[Any], references: Sequence[Any]) -> None:
        if np.isnan(references[0]).any():
            raise RequestError(
                f"The float model gives NaN for {self._name_of(index)}, so nothing can be "
                "compared with it.",
                "Check the example, the preprocessing and the weights.",
            )
        self._deviations = self._deviations or [deviation.Deviation() for _ in outputs]
        for total, output, reference in zip(self._deviations, outputs, references, strict=True):
            total.add(output, reference)
        if references[0].dtype.kind != "f":
            return
        counted = np.abs(references[0]) < MASKED
        ours, theirs = (x[counted].astype(np.float64) for x in (outputs[0], references[0]))
        if not (size := float(np.linalg.norm(theirs))):
            return
        error, cosine = math.inf, 0.0
        if np.isfinite(ours).all():
            error = float(np.linalg.norm(ours - theirs)) / size
            cosine = float(ours @ theirs) / (size * float(np.linalg.norm(ours)) or 1)
        if theirs.size > 1:
            self._cosines += 1, 1 - cosine, (1 - cosine) ** 2
        self._worst = max(self._worst or (error, index), (error, index))

    def _add_classes(self, index: int, classes: Any, float_classes: Any, reference: Any) -> None:
        self._has_classes = True
        if len(self._float_classes) < 2:
            self._float_classes.update(np.unique(float_classes)[:2].tolist())
        if share := float(np.mean(classes != float_classes)):
            self.disagreeing += share
            is_single = class_count(reference) and classes.size == 1
            sureness = float(leads(reference, reference).flat[0]) if is_single else share
            heapq.heappush(self._changed, (sureness, index))
            if len(self._changed) > _CHANGES_NAMED:
                heapq.heappop(self._changed)

    @property
    def has_one_class(self) -> bool:
        """Whether the float model gave every example the same class."""
        return len(self._float_classes) == 1 and self.count > 1

    def quality(self, data: str) -> Quality:
        agreement = cosine = worst = None
        if self._has_classes:
            agreement = share_estimate(self.count - self.disagreeing, self.count)
        count, total, squares = self._cosines.tolist()
        if count:
            gap = mean_estimate(int(count), total, squares, 0, 2)
            cosine = Estimate(1 - gap.value, 1 - gap.high, 1 - gap.low)
        if self._worst:
            error, index = self._worst
            worst = WorstExample(self._name_of(index), error if math.isfinite(error) else None)
        errors = [each.result() for each in self._deviations]
        is_finite = all(each["finite"] for each in errors)
        numbering, tally = max(
            ((words, each) for words, each in self._tallies.items() if each),
            key=lambda pair: pair[1].get("right in float", pair[1]["right"]),
            default=(None, Counter[str]()),
        )

        def accuracy(name: str) -> Estimate | None:
            return share_estimate(tally[name], int(tally["labelled"])) if name in tally else None

        return Quality(
            data=data,
            examples=self.count,
            agreement=agreement,
            accuracy=accuracy("right"),
            float_accuracy=accuracy("right in float"),
            labelled=int(tally["labelled"]),
            labels=numbering,
            no_accuracy=self._labels.why_none,
            cosine=cosine,
            error=most(each["rms"] for each in errors) if is_finite else None,
            is_finite=is_finite,
            worst=worst,
            changed=[self._name_of(index) for _, index in sorted(self._changed, reverse=True)],
        )
