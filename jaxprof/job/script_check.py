"""Checks the script that `run` is given, before anything starts."""

from pathlib import Path

from jaxprof.errors import RequestError, did_you_mean
from jaxprof.results.paths import exists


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
