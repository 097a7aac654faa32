"""Arrays on disk, read a row at a time. A memory map would count in the process's memory."""

import errno
import math
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.lib import format as npy_format

from jaxprof.cache_folder import cache_folder
from jaxprof.errors import RequestError, RunError

_WHAT_TO_GIVE = "Give a file that numpy.save or numpy.savez wrote from arrays of numbers."


class ArrayFile:
    """A stack of rows in an open file, which it closes when it is dropped."""

    def __init__(self, file: IO[bytes], shape: Sequence[int], dtype: Any, offset: int = 0) -> None:
        self._file, self._offset = file, offset
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        weakref.finalize(self, file.close)

    @classmethod
    def empty(cls, row_shape: Sequence[int], dtype: Any) -> Self:
        """A temporary file to append to."""
        with _reporting_full_disk():
            return cls(_temporary_file(), (0, *row_shape), dtype)

    def append(self, row: Any) -> None:
        with _reporting_full_disk():
            self._file.seek(self._offset + len(self) * self.row_bytes)
            self._file.write(np.asarray(row, self.dtype).tobytes())
            self._file.flush()
        self.shape = (len(self) + 1, *self.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        self._file.seek(self._offset + index * self.row_bytes)
        content = bytearray(self._file.read(self.row_bytes))
        return np.frombuffer(content, self.dtype).reshape(self.shape[1:])


def open_npy(path: Path, name: str) -> Any:
    """An `ArrayFile`, or an array if the file is not stored by rows. `name` is for messages."""
    try:
        return _from_npy(path.open("rb"), name)
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}.", _WHAT_TO_GIVE) from error


def open_npz(path: Path, name: str) -> dict[str, Any]:
    """The arrays by their names. Each is unpacked to a temporary file, to be read in any order."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                key = member.removesuffix(".npy")
                with archive.open(member) as packed, _reporting_full_disk():
                    shutil.copyfileobj(packed, file := _temporary_file())
                    file.seek(0)
                arrays[key] = _from_npy(file, f"'{key}' in {name}", must_be_numbers=False)
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}.", _WHAT_TO_GIVE) from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise RequestError(f"{name} is damaged, or is not a .npz file.", _WHAT_TO_GIVE) from error
    return {key: array for key, array in arrays.items() if array is not None}


def save_rows(path: Path, rows: Iterable[Any], count: int) -> None:
    """Writes what `numpy.save` would of the stacked rows."""
    with path.open("wb") as file:
        for number, row in enumerate(map(np.asarray, rows)):
            if number == 0:
                header = {"descr": row.dtype.str, "fortran_order": False}
                npy_format.write_array_header_1_0(file, header | {"shape": (count, *row.shape)})
            file.write(row.tobytes())


def _from_npy(file: IO[bytes], name: str, must_be_numbers: bool = True) -> Any:
    """Without `must_be_numbers`, None for an array of texts or objects, such as files' names."""
    damaged = RequestError(f"{name} is damaged, or is not a plain .npy array.", _WHAT_TO_GIVE)
    try:
        is_first_version = npy_format.read_magic(file) == (1, 0)
        read_header = (
            npy_format.read_array_header_1_0
            if is_first_version
            else npy_format.read_array_header_2_0
        )
        shape, is_by_columns, dtype = read_header(file)
    except Exception as error:  # NumPy has many ways to reject a damaged header.
        file.close()
        raise damaged from error
    offset = file.tell()
    rows = ArrayFile(file, shape, dtype, offset)
    if dtype.kind not in "biufc" and not must_be_numbers:
        return None
    if dtype.kind not in "biufc" or file.seek(0, 2) < offset + math.prod(shape) * dtype.itemsize:
        raise damaged
    if is_by_columns and all(shape):
        return np.memmap(file, dtype, "r", offset, shape, order="F")
    return rows


def _temporary_file() -> IO[bytes]:
    """It is under the cache, since the usual temporary folder may be in memory."""
    return tempfile.TemporaryFile(dir=cache_folder("data"))


@contextmanager
def _reporting_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"Cannot keep the examples on disk: {error.strerror}.",
            "Free some space, or set JAXPROF_CACHE_DIR to a folder on another disk.",
        ) from error
