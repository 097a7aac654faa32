"""Where jaxprof keeps what it could make again, and how it knows that an entry is undamaged."""

import atexit
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

DRAFT = "draft-"
_SEAL = "SHA256SUMS"


def cache_folder(name: str) -> Path | None:
    """None where there is nowhere private to write, which costs only time.

    Compiled programs and converted models hold the user's weights.
    """
    try:
        if not (base := os.environ.get("JAXPROF_CACHE_DIR", "")):
            make_private_folder(
                usual := _usual_folder()
            )  # A folder that the user names is left alone.
            base = str(usual)
        folder = Path(base, name).absolute()
        make_private_folder(folder)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def make_private_folder(folder: Path) -> None:
    """Creates or restricts the folder, so that only its owner can enter. Raises OSError."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.name == "posix" and (mode := folder.stat().st_mode) & 0o077:
        folder.chmod(stat.S_IMODE(mode) & ~0o077)


def _usual_folder() -> Path:
    from platformdirs.unix import Unix  # It is under ~/.cache on every system.

    return Unix("jaxprof").user_cache_path.expanduser()


def folder_for_this_process() -> Path:
    folder = tempfile.mkdtemp(prefix="jaxprof-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def ensure_entry(entry: Path, make: Callable[[Path], None]) -> None:
    """If the entry is missing or damaged, `make` fills a folder, which then takes its place."""
    if is_intact(entry):
        return
    with tempfile.TemporaryDirectory(prefix=DRAFT, dir=entry.parent) as draft:
        make(Path(draft))
        seal(Path(draft))
        if not is_intact(entry):  # Another run may have made the entry meanwhile.
            shutil.rmtree(entry, ignore_errors=True)
            with suppress(OSError):
                Path(draft).rename(entry)


def seal(entry: Path) -> None:
    """Writes the checksums of a folder's files, once they are all there."""
    (entry / _SEAL).write_bytes(_checksums(entry))


def is_intact(entry: Path) -> bool:
    try:
        return (entry / _SEAL).read_bytes() == _checksums(entry)
    except OSError:
        return False


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksums(entry: Path) -> bytes:
    files = sorted(file for file in entry.iterdir() if file.name != _SEAL)
    return b"".join(os.fsencode(f"{digest_of(file)}  {file.name}\n") for file in files)
