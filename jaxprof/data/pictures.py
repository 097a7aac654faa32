"""Finds the pictures in a folder, and reads each as the upright RGB picture that a viewer shows."""

import importlib.util
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.errors import RequestError, first_line

# Pillow needs a plug-in for the last two. They are listed so that they are not silently left out.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
# What archivers, file servers and Windows put among a user's files.
_SYSTEM_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


class DamagedPicture(Exception):
    """The message is the reason, as a clause."""


def require_pillow() -> None:
    if not importlib.util.find_spec("PIL"):
        cause = "Pictures are read with Pillow, which is not installed."
        raise RequestError(cause, 'Run: pip install "jaxprof[edge]"')


def list_pictures(folder: Path, name: str) -> list[str]:
    """The paths of all pictures below the folder, from there. `name` is for messages."""
    try:
        found = sorted(_walk(folder, "", (folder.resolve(),)))
    except OSError as error:
        cause = f"Cannot read the folder {error.filename}: {error.strerror}."
        raise RequestError(cause, "Check its permissions.") from error
    if not found:
        raise RequestError(
            f"The folder {name} has no pictures.",
            "Give a folder of JPEG, PNG or other pictures, or a .npy or .npz file.",
        )
    return found


def subfolders(folder: Path) -> list[str]:
    return sorted(x.name for x in folder.iterdir() if x.is_dir() and _is_users(x.name))


def _is_users(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_NAMES


def _walk(folder: Path, prefix: str, entered: tuple[Path, ...]) -> Iterator[str]:
    """Links are followed, but not in a circle."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if not _is_users(entry.name):
                continue
            if not entry.is_dir():
                if entry.name.lower().endswith(_SUFFIXES):
                    yield prefix + entry.name
            elif not any(x.is_relative_to(Path(entry).resolve()) for x in entered):
                inside = (*entered, Path(entry).resolve())
                yield from _walk(Path(entry), f"{prefix}{entry.name}/", inside)


def read_picture(path: Path) -> Any:
    """Raises DamagedPicture."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    if not path.is_file():
        raise DamagedPicture("it is a broken link, or not a regular file")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as picture:
            picture.load()
            return _as_rgb(ImageOps.exif_transpose(picture))
    except UnidentifiedImageError:
        raise DamagedPicture("it is in no format that Pillow reads") from None
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise DamagedPicture(getattr(error, "strerror", None) or first_line(error)) from None


def picture_of(pixels: Any) -> Any:
    """From an array of bytes with a height, a width and perhaps channels."""
    from PIL import Image

    is_grey = pixels.ndim == 3 and pixels.shape[2] == 1
    return _as_rgb(Image.fromarray(np.ascontiguousarray(pixels[..., 0] if is_grey else pixels)))


def _as_rgb(picture: Any) -> Any:
    from PIL import Image

    if picture.mode.startswith("I"):  # Pillow would clip 16 bits at 255, and not scale them.
        levels = np.clip(np.round(np.asarray(picture) / 257), 0, 255)
        picture = Image.fromarray(levels.astype(np.uint8))
    if picture.has_transparency_data:  # The colour under a transparent pixel is arbitrary.
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")
