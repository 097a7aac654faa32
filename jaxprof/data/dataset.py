"""A model's examples, in a fixed shuffled order, and as the batches that the model takes."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from jaxprof.data.columns import Column
from jaxprof.data.labels import Labels
from jaxprof.data.pictures import DamagedPicture
from jaxprof.errors import RequestError, first_few, plural
from jaxprof.results.profile import Notice


@dataclass(frozen=True)
class Batch:
    indices: list[int]  # of its examples. A last batch is filled up with copies of those.
    arrays: list[Any]  # one for each column
    digests: list[bytes]  # of each example's arrays
    first_digests: list[bytes]  # of each example's first array alone


class Dataset:
    """Only names are held in memory. Damaged pictures are left out, and noted as they are met."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns, first = columns, columns[0]
        self.damaged: dict[str, str] = {}  # the reason, by the picture's name
        for other in columns[1:]:
            if other.count != first.count:
                raise RequestError(
                    f"{first.name} has {plural(first.count, 'example')}, and {other.name} has "
                    f"{other.count:,}.",
                    "Give each input the same examples, in the same order.",
                )
            if other.per_call != first.per_call:
                raise RequestError(
                    f"A call takes {plural(first.per_call, 'example')} of {first.name}, and "
                    f"{other.per_call} of {other.name}.",
                    "Use --batch 1, or stack whole batches on a new first axis for every input.",
                )
        self.name, self.count, self.per_call = first.name, first.count, first.per_call

    def name_of(self, index: int) -> str:
        return self.columns[0].name_of(index)

    def labels(self, classes: int | None, positions: int) -> Labels:
        read = next((each.labels for each in self.columns if each.labels), None)
        return read(classes, positions) if read else Labels()

    def shuffled(self) -> list[int]:
        """Data is often sorted by class. A picture's place depends only on its own name."""
        paths = self.columns[0].paths

        def key(index: int) -> bytes:
            text = paths[index].rpartition(".")[0] if paths else str(index)
            return _digest(text.encode(errors="surrogateescape"))

        return sorted(range(self.count), key=key)

    def batches(self, indices: Iterable[int], most: int | None = None) -> Iterator[Batch]:
        """`most` limits the examples. Raises RequestError if none of them can be read."""
        examples, is_empty = islice(self._examples(indices), most), True
        while group := list(islice(examples, self.per_call)):
            is_empty = False
            rows = [group[at % len(group)][1] for at in range(self.per_call)]
            stacks = zip(self.columns, zip(*rows, strict=True), strict=True)
            parts = [
                [_digest(_rounded(np.asarray(x)).tobytes()) for x in arrays] for _, arrays in group
            ]
            yield Batch(
                indices=[index for index, _ in group],
                arrays=[np.stack(each).reshape(column.input.shape) for column, each in stacks],
                digests=[b"".join(each) for each in parts],
                first_digests=[each[0] for each in parts],
            )
        if is_empty:
            raise RequestError(
                f"No picture in {self.name} can be read: {first_few(self._reasons())}.",
                "Copy them again, or convert them to JPEG or PNG.",
            )

    def warnings(self) -> Iterator[Notice]:
        if self.damaged:
            yield Notice(
                "damaged-pictures",
                f"Left out {plural(len(self.damaged), 'picture')} that cannot be read: "
                f"{first_few(self._reasons())}.",
                "Replace or remove each. The other pictures were used.",
                cause=self.name,
            )

    def _reasons(self) -> list[str]:
        return [f"{name} ({reason})" for name, reason in sorted(self.damaged.items())]

    def _examples(self, indices: Iterable[int]) -> Iterator[tuple[int, list[Any]]]:
        for index in indices:
            arrays = []
            for column in self.columns:
                try:
                    arrays.append(column.read(index))
                except DamagedPicture as reason:
                    self.damaged[column.name_of(index)] = str(reason)
                    break
            else:
                yield index, arrays


def _rounded(array: Any) -> Any:
    """Keeps a float32's first 12 bits, so that a picture is the same however it was normalised."""
    return (array.view(np.uint32) + 2**11) >> 12 if array.dtype == np.float32 else array


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]
