"""What `tune` found: each change that it tried, and the one that it recommends."""

import warnings
from dataclasses import dataclass, fields, replace
from functools import cached_property
from types import ModuleType

from jaxprof.errors import RequestError
from jaxprof.results import rendering
from jaxprof.results.profile import Profile
from jaxprof.results.search import SearchResult

FASTER, SLOWER, NO_GAIN = "faster", "slower", "no clear gain"
SMALLER = "less memory"
REJECTED, SKIPPED = "rejected", "skipped"
MODULE_NAME = "faster"  # of the emitted module, unless --emit gives another


def load_module(text: str) -> ModuleType:
    module = ModuleType(MODULE_NAME)
    exec(compile(text, f"<{MODULE_NAME}>", "exec"), vars(module))
    return module


@dataclass(frozen=True, repr=False, kw_only=True)
class Tuning(rendering.Renderable, SearchResult):
    """The result of `tune`. It prints as its table, and renders as one in a notebook."""

    original: Profile
    tuned: Profile | None  # the run of `best`

    def last_run(self) -> Profile:
        """The tuned run, or else the original, with the search as it is saved."""
        found = SearchResult(**{x.name: getattr(self, x.name) for x in fields(SearchResult)})
        found = replace(found, candidates=[each.without_module for each in self.candidates])
        if self.tuned:
            return replace(self.tuned, search=found, baseline=self.original.id)
        return replace(self.original, search=found)

    @cached_property
    def faster(self) -> ModuleType:
        """The module that --emit writes: `result.faster.tuned(step)` is the faster `step`."""
        if not (self.best and self.best.module):
            raise RequestError("tune found no faster JAX function.", "Check `result.best` first.")
        if self.is_from_host:
            fix = "Read `result.best.module`, or write it with emit=FILE, and import it yourself."
            raise RequestError("jaxprof runs no code that another machine sent.", fix)
        if self.best.patch:
            warnings.warn("The best change also needs `result.best.patch` applied.", stacklevel=3)
        return load_module(self.best.module)

    def render(self, format: str = "table", *, top: int | None = None) -> str:
        """The search as `table`, `csv`, `json`, `md` or `html` text."""
        return rendering.tuning_text(self, format, top)
