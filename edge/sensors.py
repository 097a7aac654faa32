"""Reads files and commands that may fail, hang or need root. A missing reading is None."""

import os
import re
import shutil
import subprocess
import threading
from contextlib import suppress
from typing import Callable, List, Optional, Set

_PATIENCE_S = 2.0
_hung: Set[str] = set()


def text(path: str) -> Optional[str]:
    def read() -> bytes:
        with open(path, "rb") as file:
            return file.read(2**18)

    return _in_time(path, read) if os.path.exists(path) else None


def output_of(*command: str) -> Optional[str]:
    # A command run over SSH often lacks sbin on its PATH.
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/opt/vc/bin"])
    program = shutil.which(command[0], path=search)
    if not program:
        return None
    arguments = [program, *command[1:]]
    return _in_time(
        " ".join(command),
        lambda: subprocess.check_output(
            arguments, stderr=subprocess.DEVNULL, timeout=0.9 * _PATIENCE_S
        ),
    )


def number(path: str) -> Optional[int]:
    found = text(path) or ""
    return int(found) if re.fullmatch(r"-?[0-9]+", found) else None


def table_entry(path: str, name: str) -> Optional[int]:
    """The number after a name, in a file such as /proc/meminfo."""
    found = first_match(rf"^{name}:?\s+([0-9]+)", _without_a_thread(path))
    return None if found is None else int(found)


def first_match(pattern: str, where: Optional[str]) -> Optional[str]:
    found = re.search(pattern, where or "", re.MULTILINE)
    return found.group(1).strip() if found else None


def _without_a_thread(path: str) -> Optional[str]:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return None


def _in_time(name: str, read: Callable[[], bytes]) -> Optional[str]:
    """What hangs once is not asked again."""
    if name in _hung:
        return None
    results: List[bytes] = []

    def attempt() -> None:
        try:
            results.append(read())
        except subprocess.TimeoutExpired:
            _hung.add(name)
        except (OSError, subprocess.SubprocessError):
            pass

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_PATIENCE_S)
    if thread.is_alive():
        _hung.add(name)
    return (results[0].decode(errors="replace").strip("\0 \t\r\n") or None) if results else None
