"""The examples for one input: the rows of an array, or the pictures in a folder."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.data import pictures
from jaxprof.data.array_files import open_npy, open_npz
from jaxprof.data.labels import Labels, array_labels, folder_labels
from jaxprof.data.preprocessing import InputType, preprocessing_for
from jaxprof.errors import RequestError, first_few, plural
from jaxprof.results.profile import format_shape
from jaxprof.results.user_input import expand_user

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_AS_THE_MODEL_GETS = "Save the examples as the model gets them, after any preprocessing."


@dataclass(frozen=True)
class Column:
    name: str  # of the file or folder, for messages
    input: InputType
    count: int
    shape: tuple[int, ...]  # of one example: the input's, or that without its first axis
    load: Callable[[int], Any]  # It raises DamagedPicture.
    paths: Sequence[str] = field(default=(), repr=False)  # of the pictures, from their folder
    preprocessing: str | None = None
    labels: Callable[[int | None, int], Labels] | None = None  # as `Dataset.labels`

    @property
    def per_call(self) -> int:
        return 1 if self.shape == self.input.shape else self.input.shape[0]

    def name_of(self, index: int) -> str:
        return str(Path(self.name, self.paths[index])) if self.paths else f"{self.name}[{index}]"

    def read(self, index: int) -> Any:
        """One example, in the input's type, or in float32 if the input's scale is to be applied."""
        array, dtype = np.asarray(self.load(index)), self.input.dtype
        if self.input.is_quantized and array.dtype.kind == "f":
            dtype = np.dtype(np.float32)
        is_wrong_kind = (array.dtype.kind == "f") != (dtype.kind == "f")
        with np.errstate(over="ignore", invalid="ignore"):
            cast = array.astype(dtype, copy=False)
        found = None
        if is_wrong_kind or (array.dtype.kind == "c") != (dtype.kind == "c"):
            found = str(array.dtype)
        elif not np.isfinite(cast).all():
            found = "NaN or infinity"
        elif dtype.kind in "iu" and not np.array_equal(cast, array):
            found = f"{array.dtype} values that do not fit"
        if found:
            fix = _AS_THE_MODEL_GETS
            if self.preprocessing:
                fix = "Have --preprocess return the example as the model gets it."
            elif _holds_pictures(array[None]):
                fix += " Or give --preprocess FILE.py:NAME, which takes each as a picture."
            cause = f"{self.name_of(index)} holds {found}, and the model takes finite {dtype}."
            raise RequestError(cause, fix)
        return cast


def open_columns(
    given: Sequence[Any], preprocess: Any, inputs: Sequence[InputType], flag: str
) -> list[Column]:
    """A column for each of the first inputs. `given` has paths, arrays, or mappings of arrays."""
    columns: list[Column] = []
    for source in given:
        rest = inputs[len(columns) :]
        if not rest:
            raise RequestError(
                f"{flag} was given {len(given)} times, and the model has fewer inputs.",
                "Give one file or folder for each input, with all of its examples.",
            )
        columns += _open(source, preprocess, rest, flag)
    return columns


def _open(source: Any, preprocess: Any, inputs: Sequence[InputType], flag: str) -> list[Column]:
    if isinstance(source, Mapping):
        return _named_columns(source, flag.lstrip("-"), preprocess, inputs)
    if hasattr(source, "__array__"):
        return [_array_column(np.asarray(source), flag.lstrip("-"), preprocess, inputs[0])]
    fix = f"Give {flag} a .npy or .npz file, or a folder of pictures."
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise RequestError(f"{flag} cannot be {source!r:.60}.", fix)
    name, path = os.fspath(source), expand_user(source)
    if not os.path.exists(path):  # noqa: PTH110, since Path.exists can raise
        raise RequestError(f"There is no file or folder {name}.", fix)
    if path.is_dir():
        return [_folder_column(path, name, preprocess, inputs[0])]
    if path.suffix.lower() == ".npz":
        return _named_columns(open_npz(path, name), name, preprocess, inputs)
    return [_array_column(open_npy(path, name), name, preprocess, inputs[0])]


def _folder_column(folder: Path, name: str, preprocess: Any, wanted: InputType) -> Column:
    pictures.require_pillow()
    paths, how = pictures.list_pictures(folder, name), preprocessing_for(preprocess, wanted)

    def load(index: int) -> Any:
        picture = pictures.read_picture(folder / paths[index])
        return how.apply(picture, str(Path(name, paths[index])))

    def labels(classes: int | None, positions: int) -> Labels:
        return folder_labels(folder, paths, classes) if positions == 1 else Labels()

    return Column(name, wanted, len(paths), how.shape, load, paths, how.description, labels)


def _holds_pictures(array: Any) -> bool:
    has_channels = len(array.shape) == 4 and array.shape[3] in (1, 3, 4)
    return bool(array.dtype == np.uint8 and (has_channels or len(array.shape) == 3))


def _array_column(array: Any, name: str, preprocess: Any, wanted: InputType) -> Column:
    shape = tuple(array.shape)
    if preprocess is not None and _holds_pictures(array) and all(shape):
        pictures.require_pillow()
        how = preprocessing_for(preprocess, wanted)

        def load(index: int) -> Any:
            return how.apply(pictures.picture_of(array[index]), f"{name}[{index}]")

        return Column(name, wanted, shape[0], how.shape, load, preprocessing=how.description)
    if not shape or not all(shape) or shape[1:] not in (wanted.shape, wanted.shape[1:]):
        raise RequestError(
            f"{name} is {format_shape(shape)}, and the input is {format_shape(wanted.shape)}.",
            f"Stack the examples on axis 0, as in {format_shape([100, *wanted.shape[1:]])}.",
        )
    if array.dtype.kind not in "biufc":
        raise RequestError(f"{name} does not hold numbers.", _AS_THE_MODEL_GETS)
    return Column(name, wanted, shape[0], shape[1:], array.__getitem__)


def _named_columns(
    given: Mapping[str, Any], name: str, preprocess: Any, inputs: Sequence[InputType]
) -> list[Column]:
    """Arrays go to the inputs whose names they have, or else in their order."""
    arrays = {key: x if hasattr(x, "shape") else np.asarray(x) for key, x in given.items()}
    own_names = {each.name for each in inputs}
    label_key = next((x for x in _LABEL_KEYS if x in arrays and x not in own_names), None)
    labels = arrays.pop(label_key) if label_key and len(arrays) > 1 else None
    by_name = [
        next((key for key in (each.name, f"input_{position}") if key in arrays), None)
        for position, each in enumerate(inputs)
    ]
    keys = [key for key in by_name if key]
    is_by_name = bool(keys) and keys == by_name[: len(keys)]
    if not is_by_name and (keys or not 0 < len(arrays) <= len(inputs)):
        wanted = ", ".join(f"input_{position}" for position in range(len(inputs)))
        raise RequestError(
            f"{name} holds {first_few(list(arrays)) or 'no numbers'}, and the model takes "
            f"{plural(len(inputs), 'input')}.",
            f"Name the arrays {wanted}, or as the model's arguments are, and any labels `labels`.",
        )
    columns = [
        _array_column(arrays[key], f"{name}:{key}", preprocess, each)
        for key, each in zip(keys or arrays, inputs, strict=False)
    ]
    if labels is not None:
        if labels.shape[:1] != (columns[0].count,):
            cause = f"{name} has {columns[0].count:,} examples, and labels that are "
            raise RequestError(f"{cause}{format_shape(labels.shape)}.", "Give one for each.")
        columns[0] = replace(
            columns[0], labels=partial(array_labels, labels, f"{name}:{label_key}")
        )
    return columns
