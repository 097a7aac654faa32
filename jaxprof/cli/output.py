"""Where a command's result goes."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jaxprof.analysis.column_names import need_power
from jaxprof.analysis.views import View, cannot_sort
from jaxprof.cli.options import Format, RunFormat
from jaxprof.errors import RequestError
from jaxprof.reports.exports.deeppool import omissions
from jaxprof.reports.render import render_listing, render_profile
from jaxprof.reports.sheet import Sheet
from jaxprof.reports.tables import largest_facts
from jaxprof.reports.tables.notes import not_sorted
from jaxprof.reports.tables.resource_facts import no_energy
from jaxprof.reports.terminal.layout import Screen
from jaxprof.reports.terminal.messages import say, screen_of, show_warnings
from jaxprof.results.profile import Profile
from jaxprof.results.store import RUN_FILE
from jaxprof.results.user_input import expand_user
from jaxprof.streams import cannot_write, check_output
from jaxprof.whole_files import check_writable, write_whole

_ALWAYS_WHOLE = {"json": "JSON", "chrome": "A trace", "deeppool": "DeepPool's format"}
_OF_MODELS = (
    *(".py", ".npy", ".npz", ".msgpack", ".safetensors", ".tflite", ".pkl", ".pickle", ".h5"),
    *(".keras", ".eqx"),
)


class Output:
    """Checks the file when it is made, so that a bad path is found before any measuring."""

    def __init__(
        self, format: Format | RunFormat | None, file: Path | None, reads: Sequence[str] = ()
    ) -> None:
        self._file = expand_user(file) if file and str(file) != "-" else None
        extension = self._file.suffix[1:].lower() if self._file else ""
        self.format = format or Format.__members__.get(extension, Format.table)
        if self._file:
            check_writable(self._file)
            _check_is_no_input(self._file, reads)

    def check_measurable(self, alone: bool) -> None:
        if self.format == "deeppool" and not alone:
            raise RequestError(
                "DeepPool's format has only the times of layers run alone.", "Drop --no-alone."
            )

    def show_profile(self, profile: Profile, view: View) -> None:
        self.write(render_profile(profile, self.format, view, self.screen))
        if self.format in _ALWAYS_WHOLE and replace(view, kernels=False, columns=()) != View():
            whole = f"{_ALWAYS_WHOLE[self.format]} always holds the whole run."
            say("note", whole, "Use CSV for --sort, --top, --depth, --group or --filter.")
        for note in omissions(profile) if self.format == "deeppool" else ():
            say("note", note)
        if self.format in ("csv", "json"):  # A table says this itself.
            is_wanted = need_power(view.columns)
            lacking = [c for c in profile.cases if not c.power and (is_wanted or c.energy_missing)]
            for note in dict.fromkeys(map(no_energy, lacking)):
                say("note", note)
        if self.format == "csv":
            unsorted = [case for case in profile.cases if cannot_sort(case, view)]
            for note in dict.fromkeys(not_sorted(case, view) for case in unsorted):
                say("note", note)
        if view.kernels and not any(row.kernels for row in profile.rows):
            say(
                "note",
                "This run has no kernels to list.",
                "Kernels are recorded only with in-model times.",
            )
        show_warnings(profile)
        is_in_sight = self.format in ("table", "md") and not self._file and len(profile.cases) == 1
        if (found := profile.largest) and not is_in_sight:
            say("largest", largest_facts.answer(found))
            for doubt in largest_facts.doubts(found, profile.cases[0]) if profile.cases else ():
                say("note", doubt)

    def show_listing(
        self, sheet: Sheet, columns: Sequence[str], records: Sequence[Mapping[str, object]]
    ) -> None:
        self.write(render_listing(sheet, columns, records, self.format, self.screen))

    @property
    def screen(self) -> Screen:
        return Screen() if self._file else screen_of(sys.stdout)

    def write(self, text: str) -> None:
        if not self._file:
            encoding = sys.stdout.encoding or "utf-8"
            sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
            return check_output()
        try:
            write_whole(self._file, text.encode())
        except BrokenPipeError:  # Its reader has all that it wants.
            pass
        except OSError as error:
            raise cannot_write(self._file, error) from error


def _check_is_no_input(file: Path, reads: Sequence[str]) -> None:
    if file.suffix.lower() in _OF_MODELS and file.is_file() and file.stat().st_size:
        cause = f"-o would overwrite {file}, which by its name is code, weights or data."
        raise RequestError(cause, "Give it another file.")
    for name in reads:
        for path in (Path(name), Path(name, RUN_FILE), Path(name.rpartition("@")[0])):
            with suppress(OSError):
                if file.is_file() and expand_user(path).samefile(file):
                    raise RequestError(f"-o would overwrite {name}.", "Give it another file.")
