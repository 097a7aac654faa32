"""Refuses a model that looked on a host for a file which only this machine has.

The host reports what the model looked for, and is never told what else this machine has.
"""

import json
import os
import pkgutil
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from jaxprof.errors import RequestError, first_few
from jaxprof.results.file_format.records import decode
from jaxprof.sources.files.lookups import ROOT_VARIABLE, Lookup, journal_in
from jaxprof.sources.files.option_paths import ON_HOST
from jaxprof.sources.files.upload import ModelFiles

_LOOKUPS = "lookups"
# A pattern may match a whole data set.
_MOST_MATCHES = 1000


def run_and_report(
    job: Mapping[str, Any], send: Callable[[str], None], progress: Callable[[str, float], None]
) -> None:
    """On the host: runs the job's entry, and sends a build's lookups before any other news."""
    os.environ[ROOT_VARIABLE] = job["root"]
    journal, reported = journal_in(job["root"]), 0

    def report_lookups() -> None:
        nonlocal reported
        with suppress(FileNotFoundError), journal.open("rb") as file:
            file.seek(reported)
            for line in file:
                if line.endswith(b"\n"):
                    reported += len(line)
                    send(json.dumps({_LOOKUPS: json.loads(line)}))

    def send_after_lookups(text: str) -> None:
        report_lookups()
        send(text)

    def progress_after_lookups(stage: str, done: float) -> None:
        report_lookups()
        progress(stage, done)

    pkgutil.resolve_name(job["entry"])(job, send_after_lookups, progress_after_lookups)


def check_report(document: Any, files: ModelFiles, where: str) -> bool:
    """Returns whether a host's message is a report of lookups.

    Raises RequestError if the model missed a file, and ValueError if the report is damaged.
    """
    if not (isinstance(document, dict) and _LOOKUPS in document):
        return False
    missed = {
        path: lookup
        for lookup in decode(list[Lookup], document[_LOOKUPS])
        for path in sorted(islice(files.missed_by(lookup), _MOST_MATCHES))
    }
    if missed:
        raise _refusal(missed, files, where)
    return True


def _refusal(missed: Mapping[Path, Lookup], files: ModelFiles, where: str) -> RequestError:
    def describe(path: Path) -> str:
        reason = files.held_back.get(path)
        return f"{files.display(path)} ({reason.value})" if reason else files.display(path)

    first, lookup = next(iter(missed.items()))
    name = shlex.quote(files.display(first))
    if not lookup.is_in_copy:
        fix = f"It looked in the host's own folders, so copy {name} there."
    elif len(missed) > 1:
        fix = f"Name each, or a folder that holds them, as in --send {name}."
    else:
        fix = f"Add --send {name}."
    return RequestError(
        f"On {where}, the model looked for files that exist only on this machine: "
        f"{first_few(list(dict.fromkeys(map(describe, missed))))}.",
        f"{fix} If the model is the same without it, add --send {ON_HOST}{name}.",
    )
