"""The right class of each example, from its folder's name or from an array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.data.pictures import subfolders
from jaxprof.errors import RequestError, first_few, plural
from jaxprof.results.profile import format_shape

_LISTS = ("classes.txt", "labels.txt")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}

LabelOf = Callable[[int], Any]  # An example's class or classes, or None if it has no label.


@dataclass(frozen=True)
class Labels:
    # Each way to number the classes, by its description. Folders 0 to 10 have two.
    numberings: dict[str, LabelOf] = field(default_factory=dict)
    why_none: str | None = None  # if the data seems to have labels, and they cannot be used


def folder_labels(folder: Path, pictures: Sequence[str], classes: int | None) -> Labels:
    """`pictures` are paths from the folder, and `classes` is how many the model has, if known."""
    used = sorted({path.partition("/")[0] for path in pictures if "/" in path})
    if not used:
        return Labels()
    numberings: dict[str, dict[str, int]] = {}
    if listing := next((folder / name for name in _LISTS if (folder / name).is_file()), None):
        numberings[f"the lines of {listing.name}"] = _listed(listing, used, classes)
    elif _SPLITS.issuperset(name.lower() for name in used):
        return Labels(
            why_none=f"the folders {first_few(used)} are splits of a data set, not classes. Give "
            f"one of them, as in --data {folder / used[0]}"
        )
    else:
        if all(name.isascii() and name.isdigit() for name in used) and (
            classes is None or max(map(int, used)) < classes
        ):
            numberings["the folders' numbers"] = {name: int(name) for name in used}
        for names in (used, subfolders(folder)):  # A class may have no pictures.
            if classes in (len(names), None):
                numberings["the folders in sorted order"] = {x: i for i, x in enumerate(names)}
    if not numberings:
        return Labels(
            why_none=f"the data has {plural(len(used), 'folder')}, and the model {classes:,} "
            "classes. Name each folder by its class's number, or list all the classes in order in "
            f"{folder / _LISTS[0]}"
        )

    def by_folder(numbers: dict[str, int]) -> LabelOf:
        return lambda index: numbers.get(pictures[index].partition("/")[0])

    return Labels({words: by_folder(numbers) for words, numbers in numberings.items()})


def _listed(listing: Path, folders: Sequence[str], classes: int | None) -> dict[str, int]:
    """A line may go on after the folder's name, as in `n01440764 tench`."""
    fix = "List each of the model's classes on a line, in the order of its outputs."
    try:
        lines = listing.read_text("utf-8-sig", "replace").strip().splitlines()
    except OSError as error:
        raise RequestError(f"Cannot read {listing}: {error.strerror}.", fix) from error
    if classes not in (len(lines), None):
        cause = f"{listing} has {plural(len(lines), 'line')}, and the model {classes:,} classes."
        raise RequestError(cause, fix)
    numbers = {line.split()[0]: number for number, line in enumerate(lines) if line.split()}
    numbers |= {line.strip(): number for number, line in enumerate(lines)}
    if missing := [name for name in folders if name not in numbers]:
        raise RequestError(f"{listing} does not list the folder {first_few(missing)}.", fix)
    return numbers


def array_labels(array: Any, name: str, classes: int | None, positions: int) -> Labels:
    """An example has a class for each of its output's `positions`, or one-hot rows for those."""
    size = int(np.prod(array.shape[1:]))
    is_one_hot = array.shape[1:][-1:] == (classes,) and size == positions * array.shape[-1]
    if size != positions and not is_one_hot:
        return Labels(why_none=f"{name} is {format_shape(array.shape)}, unlike the model's output")

    def label_of(index: int) -> Any:
        row = np.asarray(array[index])
        row = row.reshape(positions, -1).argmax(-1) if is_one_hot else row.reshape(-1)
        if not ((row >= 0) & (row < (classes or np.inf)) & (row == np.round(row))).all():
            raise RequestError(
                f"{name} has a label that is none of the model's classes, in row {index}.",
                "Number the classes as the model's outputs are, from 0.",
            )
        return row

    return Labels({name: label_of})
