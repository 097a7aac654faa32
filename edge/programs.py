"""Runs jaxprof's own code on a host that has JAX, in a copy of the folders that the model is in."""

import importlib
import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import Dict, List, Optional

from .wire import Message, Send

_PART = 2**20
_JAX_START_S = 120
_LIST_DEVICES = """
import jax, json
print("\\n" + json.dumps([[each.platform, each.device_kind] for each in jax.local_devices()]))
"""


def versions(names: List[str]) -> Dict[str, str]:
    """The versions of the named packages that are installed. None of them is imported."""
    found = {}
    with suppress(ImportError):  # Before Python 3.8.
        from importlib import metadata

        for name in names:
            with suppress(metadata.PackageNotFoundError):
                found[name] = metadata.version(name)
    return found


def jax_devices() -> Message:
    """Lists JAX's devices in another process, which reserves none of a GPU's memory."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _LIST_DEVICES],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=dict(os.environ, XLA_PYTHON_CLIENT_PREALLOCATE="false"),
            timeout=_JAX_START_S,
        )
    except subprocess.TimeoutExpired:
        return {"devices": [], "failure": f"it did not start in {_JAX_START_S} s"}
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return {"devices": [], "failure": said or f"exit status {done.returncode}"}
    return {"devices": json.loads(done.stdout.splitlines()[-1]), "failure": None}


def run(entry: str, job: Message, paths: List[str], folder: Optional[str], send: Send) -> None:
    """Calls `entry`, a `module:function`. Its messages can exceed a line, so they go in parts."""

    def send_text(text: str) -> None:
        for start in range(0, len(text), _PART):
            send({"part": text[start : start + _PART], "is_last": start + _PART >= len(text)})

    def progress(stage: str, done: float) -> None:
        send({"stage": stage, "progress": max(done, 0)})

    os.chdir(folder or os.path.expanduser("~"))
    sys.path[:0] = paths
    module, _, function = entry.partition(":")
    getattr(importlib.import_module(module), function)(job, send_text, progress)
