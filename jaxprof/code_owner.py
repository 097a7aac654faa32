"""Whose code a file is: the one rule for stacks, tracebacks, source lines and watched files.

A watched job's sampler and an audit hook both ask, so an answer opens no file and imports nothing.
"""

import enum
import os
import sys


class Owner(enum.Enum):
    PYTHON = enum.auto()  # the standard library, and generated code such as a dataclass's methods
    JAXPROF = enum.auto()
    BUILT_IN_MODEL = enum.auto()  # one of the networks that come with jaxprof
    LIBRARY = enum.auto()  # JAX, a framework or a numeric library, installed or as a checkout
    INSTALLED = enum.auto()  # any other package in site-packages
    USER = enum.auto()  # which includes any other package that is installed as editable


FRAMEWORKS = ("jax", "flax", "equinox", "keras", "haiku", "optax")
_SUPPORTING = ("jaxlib", "jax_plugins", "orbax", "numpy", "scipy", "einops", "jaxtyping", "optree")
LIBRARIES = frozenset((*FRAMEWORKS, *_SUPPORTING))
# Outside site-packages, `tree` is more likely the user's package than DeepMind's.
_INSTALLED_LIBRARIES = LIBRARIES | {"tree"}
# `orbax` is a namespace package, which has no file to tell where its checkout is.
_CHECKOUTS = (*LIBRARIES, "orbax.checkpoint")
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_GENERATED = ("<frozen", "<string>", "<@")  # The last is how beartype names its wrappers.


def _folder_of(file: str) -> str:
    """Ends with a separator, so that no folder matches another's longer name."""
    return file.rpartition(os.sep)[0] + os.sep


def _subpackage_folder(name: str) -> str:
    """A wheel has `edge` and `models` inside the package, and a checkout has them beside it."""
    inside, beside = _JAXPROF + name, _folder_of(_JAXPROF.rstrip(os.sep)) + name
    return (inside if os.path.isdir(inside) else beside) + os.sep  # noqa: PTH112


_STANDARD_LIBRARY = _folder_of(os.__file__)
_JAXPROF = _folder_of(__file__)
_AGENT, _BUILT_IN_MODELS = _subpackage_folder("edge"), _subpackage_folder("models")


def owner_of(path: str | os.PathLike[str]) -> Owner:
    """`path` is a file, a folder, or a code object's `co_filename`.

    A library's checkout is known once the library's import has begun. So a caller may cache the
    answer for a file whose code has run.
    """
    text = os.fspath(path) + os.sep
    if text.startswith(_GENERATED):
        return Owner.PYTHON
    if text.startswith(_BUILT_IN_MODELS):
        return Owner.BUILT_IN_MODEL
    if text.startswith((_JAXPROF, _AGENT)):
        return Owner.JAXPROF
    # Packages come before the standard library, whose folder may hold site-packages.
    if (package := installed_package(text)) is not None:
        return Owner.LIBRARY if package in _INSTALLED_LIBRARIES else Owner.INSTALLED
    if text.startswith(_STANDARD_LIBRARY):
        return Owner.PYTHON
    return Owner.LIBRARY if text.startswith(_imported_library_folders()) else Owner.USER


def is_model_code(path: str | os.PathLike[str]) -> bool:
    """Whether a model may be defined there, so that its lines are worth showing to the user.

    An installed package may hold the model, as `transformers` does.
    """
    return owner_of(path) in (Owner.USER, Owner.INSTALLED, Owner.BUILT_IN_MODEL)


def is_installed(path: str | os.PathLike[str]) -> bool:
    """Whether the path is in site-packages, whoever owns it."""
    return installed_package(path) is not None


def installed_package(path: str | os.PathLike[str]) -> str | None:
    """The name of the entry of site-packages that holds the path. None if it is not installed.

    For site-packages itself, the name is empty.
    """
    below = ""
    for part in reversed(os.fspath(path).split(os.sep)):  # noqa: PTH206
        if part in _PACKAGE_FOLDERS:
            return below
        below = part
    return None


def _imported_library_folders() -> tuple[str, ...]:
    folders = []
    for name in _CHECKOUTS:
        try:
            # Unlike `getattr`, this leaves a lazy module unloaded.
            file = object.__getattribute__(sys.modules[name], "__file__")
        except (KeyError, AttributeError):
            continue
        # A user's lone `keras.py` does not make a library of the folder that it is in.
        if file and file.endswith("__init__.py"):
            folders.append(_folder_of(file))
    return tuple(folders)
