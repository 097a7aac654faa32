"""Serves the public `render` methods of runs, comparisons and tunings, and others like them.

Reports are built on results, so this is the one module that imports from the layers above its own.
It does so only when a method is called.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxprof.comparing.comparison import Comparison
    from jaxprof.results.profile import Profile
    from jaxprof.results.tuning import Tuning

Names = str | Sequence[str] | None


class Renderable(ABC):
    """A result that prints as its table, and renders as one in a notebook."""

    @abstractmethod
    def render(self, format: str = "table") -> str: ...

    def __repr__(self) -> str:
        return self.render().rstrip()

    def _repr_html_(self) -> str:
        return self.render("html")


def profile_text(
    profile: "Profile",
    format: str,
    *,
    sort: str,
    top: int | None,
    depth: int | None,
    kernels: bool,
    columns: Names,
    group: str | None,
    filter: Names,
) -> str:
    from jaxprof.analysis.column_names import parse_columns
    from jaxprof.analysis.views import View, as_filters
    from jaxprof.reports.render import render_profile

    view = View(
        sort=sort,
        top=top,
        depth=depth,
        kernels=kernels,
        columns=parse_columns(columns),
        group=group,
        filters=as_filters(filter),
    )
    return render_profile(profile, format, view)


def profile_frame(
    profile: "Profile", *, depth: int | None, group: str | None, filter: Names
) -> Any:
    from jaxprof.analysis.views import View, as_filters
    from jaxprof.reports.exports.data_frame import data_frame

    view = View(depth=depth, kernels=True, group=group, filters=as_filters(filter))
    return data_frame(profile, view)


def comparison_text(comparison: "Comparison", format: str, sort: str, top: int | None) -> str:
    from jaxprof.reports.comparison.formats import render_comparison

    return render_comparison(comparison, format, sort, top)


def gate_failures(comparison: "Comparison") -> list[str]:
    from jaxprof.reports.comparison.sentences import failures_of

    return failures_of(comparison)


def tuning_text(tuning: "Tuning", format: str, top: int | None) -> str:
    from jaxprof.reports.tuning import render_tuning

    return render_tuning(tuning, format, top)
