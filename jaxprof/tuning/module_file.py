"""Writes the best change's module: to the file of --emit, or else beside the tuned run."""

import keyword
import os
import re
import sys
from dataclasses import replace
from importlib.metadata import packages_distributions
from pathlib import Path

from jaxprof.errors import RequestError
from jaxprof.results.search import Candidate
from jaxprof.results.store import RunStore
from jaxprof.results.tuning import MODULE_NAME, Tuning
from jaxprof.streams import cannot_write
from jaxprof.tuning.xla.module_text import FIRST_LINE, with_digest
from jaxprof.whole_files import check_writable, write_whole


def check_module_file(file: Path) -> None:
    """Raises RequestError, so that a bad name is found before any measuring."""
    name, fix = file.stem, f"Give --emit a name such as {MODULE_NAME}.py."
    if file.suffix != ".py" or not name.isidentifier() or keyword.iskeyword(name):
        raise RequestError(f"Python could not import a file that is called {file.name}.", fix)
    if name in sys.stdlib_module_names or name in packages_distributions():
        raise RequestError(f"{file.name} would hide the module '{name}' from your code.", fix)
    check_writable(file, "--emit")
    if file.is_file() and file.stat().st_size:
        text = file.read_text("utf-8-sig", "replace")
        if not text.startswith(f"{FIRST_LINE}\n"):
            cause = f"--emit would overwrite {file}, which tune did not write."
            raise RequestError(cause, "Give it another file.")
        if text.count("\n") < 2 or with_digest(text) != text:
            cause = f"--emit would overwrite {file}, which was edited after tune wrote it."
            raise RequestError(cause, "Give it another file, or delete that one.")


def with_module_file(result: Tuning, file: Path | None, store: RunStore) -> Tuning:
    """A write that fails loses nothing: the result says so, and still has the module."""
    best = result.best
    if not (best and best.module):
        return result
    if result.tuned and result.tuned.id and best.rules:
        store.write(result.tuned.id, f"{MODULE_NAME}.py", best.module.encode())
        saved = store.folder(result.tuned.id) / f"{MODULE_NAME}.py"
        result = replace(result, module_file=str(saved))
    if not file:
        return result
    renamed = _for_file(best, file)
    try:
        check_module_file(file)  # The search took minutes, in which the file may have been made.
        write_whole(file, renamed.module.encode())
    except (OSError, RequestError) as error:
        failure = error if isinstance(error, RequestError) else cannot_write(file, error)
        return replace(result, emit_failure=failure.cause)
    candidates = [renamed if each is best else each for each in result.candidates]
    return replace(
        result, best=renamed, candidates=candidates, module_file=str(file), is_emitted=True
    )


def _for_file(best: Candidate, file: Path) -> Candidate:
    """The best change, with lines that import this file from the working folder."""
    name, folder = file.stem, Path(os.path.relpath(file.absolute().parent))
    statement = f"import {name}"
    if not all(part.isidentifier() for part in folder.parts):
        statement += "  # Its folder must be on sys.path."
    elif folder.parts:
        statement = f"from {'.'.join(folder.parts)} {statement}"

    def rename(text: str) -> str:
        text = re.sub(rf"import {MODULE_NAME}$", statement, text, count=1, flags=re.MULTILINE)
        return re.sub(rf"\b{MODULE_NAME}(?=\.(tuned|prepare)\()", name, text)

    return replace(
        best, module=with_digest(rename(best.module)), module_lines=rename(best.module_lines)
    )
