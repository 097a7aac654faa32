"""What the script's `multiprocessing` children are doing once --steps has stopped it."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# Where Linux's kernel has a thread that waits for a lock, a pipe or a socket.
_WAITING = re.compile("futex|pipe|poll|select|unix_stream|wait_woken|sk_wait")


def children() -> list[Any]:
    multiprocessing = sys.modules.get("multiprocessing")
    return list(multiprocessing.active_children()) if multiprocessing else []


def is_waiting(child: Any) -> bool | None:
    """Whether all of its threads wait for another process. None if the system does not say."""
    with suppress(OSError):
        places = [file.read_text() for file in Path(f"/proc/{child.pid}/task").glob("*/wchan")]
        if places:
            return all(map(_WAITING.search, places))
    return None
