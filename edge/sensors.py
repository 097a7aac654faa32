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
    return _read_in_time(path, lambda: _read(path)) if os.path.exists(path) else None


def output_of(*command: str) -> Optional[str]:
    # A command run over SSH often lacks sbin on its PATH.
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/opt/vc/bin"])
    program = shutil.which(command[0], path=search)
    if not program:
        return None
    arguments = [program, *command[1:]]
    return _read_in_time(
        " ".join(command),
        lambda: subprocess.check_output(
            arguments, stderr=subprocess.DEVNULL, timeout=0.9 * _PATIENCE_S
        ),
    )


def number(path: str) -> Optional[int]:
    found = text(path) or ""
    return int(found) if re.fullmatch(r"-?[0-9]{1,18}", found) else None


def count(path: str) -> Optional[int]:
    """A driver may write an error's code, below zero, in place of a reading."""
    found = number(path)
    return found if found is None or found >= 0 else None


def table_entry(path: str, name: str) -> Optional[int]:
    """The number after a name, in a file such as /proc/meminfo."""
    found = first_match(rf"^{name}:?\s+([0-9]{{1,18}})", _read_at_once(path))
    return None if found is None else int(found)


def first_match(pattern: str, where: Optional[str]) -> Optional[str]:
    found = re.search(pattern, where or "", re.MULTILINE)
    return found.group(1).strip() if found else None


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        # Python gives None for EAGAIN, as from an Orin's thermal zones that are powered off.
        return file.read(2**18) or b""


def _read_at_once(path: str) -> Optional[str]:
    with suppress(OSError):
        return _read(path).decode(errors="replace")
    return None


def _read_in_time(name: str, read: Callable[[], bytes]) -> Optional[str]:
    """Reads in a thread, with a time limit. A source that hangs once is not read again."""
    if name in _hung:
        return None
    results: List[bytes] = []

    def attempt() -> None:
        try:
            results.append(read())
        except subprocess.TimeoutExpired:
            _hung.add(name)
        except Exception:  # No sensor's failure may end a run.
            pass

    thread = threading.Thread(target=attempt, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The board allows no more threads.
        return None
    thread.join(_PATIENCE_S)
    if thread.is_alive():
        _hung.add(name)
    if not results:
        return None
    return results[0].decode(errors="replace").strip("\0 \t\r\n") or None
