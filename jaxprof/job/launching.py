"""Replaces this process with Python running the user's script, so that all is as it would be."""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jaxprof.errors import RequestError, did_you_mean
from jaxprof.results.paths import exists

# `startup/sitecustomize.py` reads it, and takes it out again.
VARIABLE = "JAXPROF_JOB"


def check_script(script: str) -> None:
    path = Path(script)
    if script == "-" or exists(script):
        return
    if script.rstrip("0123456789.") == "python":
        raise RequestError(
            f"There is no script '{script}'.", "Leave out the word python: jaxprof run train.py"
        )
    near = did_you_mean(script, map(str, path.parent.glob("*.py")) if len(script) < 255 else ())
    is_module = not path.suffix.startswith(".py") and script.replace(".", "").isidentifier()
    fix = f"For a module, use: jaxprof run -m {script}" if is_module else "Give its path."
    raise RequestError(f"There is no script '{script}'.", near + fix)


def launch(
    arguments: Sequence[str], settings: Mapping[str, Any], variables: Mapping[str, str]
) -> NoReturn:
    """`arguments` are Python's, and `settings` are for `cli/job_script.py`."""
    paths = os.environ.get("PYTHONPATH")
    handed_over = {
        "settings": settings,
        "started": time.monotonic(),
        "python_path": paths,
        "package": str(Path(__file__).parents[1]),
    }
    startup = str(Path(__file__).with_name("startup"))
    environment = os.environ | {
        **variables,
        VARIABLE: json.dumps(handed_over),
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, paths])),
    }
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *arguments], environment)
