"""Tells which files must not leave this machine unless the user names them."""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from pathlib import Path

from jaxprof.results.secrets import is_secret_name
from jaxprof.results.user_input import expand_user
from jaxprof.sources.files.credentials import holds_a_credential

# A checkpoint in Zarr's format needs these hidden files.
ZARR_METADATA = (".zarray", ".zattrs", ".zgroup")

_CREDENTIAL_NAME = re.compile(
    r"(^|[-_. ])(secrets?|credentials?|creds|passw(or)?ds?|htpasswd|netrc|kubeconfig|adminsdk"
    r"|(api|access|private)[-_]?keys?|service[-_]?account(key)?|id_(rsa|dsa|ecdsa|ed25519))"
    r"($|[-_. \d])"
    r"|\.(pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|ovpn|env|token|tfstate|tfvars)$"
    r"|\.env\.(local|dev|development|test|staging|prod|production|bak)$"
    r"|^(kaggle\.json|rclone\.conf)$",
    re.IGNORECASE,
)
_CREDENTIAL_FOLDERS = ("secrets", "credentials")
# In the name of a module or an array, `token` and `key` are words of machine learning.
_SETTINGS_SUFFIXES = (
    *("", ".txt", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf"),
    *(".pickle", ".pkl"),  # Google's clients save a login as `token.pickle`.
)
# Such as `tokens`, `id_to_token` and `idx2token`. Only its contents hold such a file back.
_VOCABULARY_NAME = re.compile(r"^tokens$|[a-z]([-_]to[-_]|2)(token|key)s?$", re.IGNORECASE)


class Reason(Enum):
    """Why a file is held back."""

    LINK_OUT = "a link out of the project"
    HIDDEN = "hidden"
    CREDENTIAL = "looks like a credential"
    PRIVATE = "private by its permissions"
    OUTSIDE = "outside the project"
    LARGE = "over 64 MiB"


class Readers(IntEnum):
    """Who may read a file, by its mode."""

    OWNER = 0
    GROUP = 1
    EVERYONE = 2


def readers_of(path: Path) -> Readers:
    mode = path.stat().st_mode
    if mode & stat.S_IROTH:
        return Readers.EVERYONE
    return Readers.GROUP if mode & stat.S_IRGRP else Readers.OWNER


@dataclass(frozen=True)
class PrivacyFilter:
    """Judges the files below some folders. Those folders' own names and modes do not count."""

    roots: Sequence[Path]
    usual_readers: Readers  # A file that fewer may read is private.
    expects_code: bool = True  # If not, a .py file is taken for settings, as `keys.py` may be.

    def reason_to_hold_back(self, path: Path) -> Reason | None:
        """Looks at every part of an absolute path, both as written and with its links followed."""
        real = path.resolve()
        root = _nearest(self.roots, path)
        real_root = _nearest((each.resolve() for each in self.roots), real)
        # jaxprof may be run from the home folder, which does not make all of that the project.
        stays_inside = real_root and not expand_user("~").resolve().is_relative_to(real_root)
        if root and real != path and not stays_inside:
            return Reason.LINK_OUT
        real_parts = _parts_below(real_root, real)
        parts = [*_parts_below(root, path), *real_parts]
        if any(is_hidden(part.name) for part in parts):
            return Reason.HIDDEN
        if any(map(self._is_named_like_a_credential, parts)):
            return Reason.CREDENTIAL
        if any(map(self._is_private, real_parts)):
            return Reason.PRIVATE
        return Reason.CREDENTIAL if holds_a_credential(real) else None

    def _is_named_like_a_credential(self, path: Path) -> bool:
        if path.is_dir():  # A checkpoint's folders are named after parameters, as `attention.key`.
            return path.name.lower() in _CREDENTIAL_FOLDERS
        if _CREDENTIAL_NAME.search(path.name):
            return True
        suffix = path.suffix.lower()
        is_settings = suffix in _SETTINGS_SUFFIXES or (suffix == ".py" and not self.expects_code)
        if not is_settings or _VOCABULARY_NAME.search(path.stem):
            return False
        return is_secret_name(path.stem) or (path.stem.lower() == "keys" and suffix != "")

    def _is_private(self, path: Path) -> bool:
        if not os.access(path, os.R_OK):
            return True
        if path.is_dir():  # Orbax, for one, may close its folders to all but the group.
            return readers_of(path) < min(self.usual_readers, Readers.GROUP)
        return readers_of(path) < self.usual_readers


def is_hidden(name: str) -> bool:
    return name.startswith(".") and name not in ZARR_METADATA


def _nearest(folders: Iterable[Path], path: Path) -> Path | None:
    around = (folder for folder in folders if path.is_relative_to(folder))
    return max(around, key=lambda folder: len(folder.parts), default=None)


def _parts_below(root: Path | None, path: Path) -> list[Path]:
    """A path and its folders, up to the root, or else up to the folders around the working one."""
    above = root or Path.cwd()
    return [part for part in (path, *path.parents) if not above.is_relative_to(part)]
