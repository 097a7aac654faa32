"""The steps that `record` has kept, so that its result can stand for a model."""

import weakref
from typing import TYPE_CHECKING, Any

from jaxprof.errors import RequestError
from jaxprof.results.profile import Profile

if TYPE_CHECKING:
    from jaxprof.job.taking.keeping import StepKeeper

_keepers: "dict[int, StepKeeper]" = {}  # by the ID of a run, for as long as that lives


def attach_step(run: Profile, keeper: "StepKeeper") -> None:
    _keepers[id(run)] = keeper
    weakref.finalize(run, _keepers.pop, id(run))


def as_model(given: Any) -> Any:
    """Returns the step of a run from `record`, and anything else as it is."""
    if not isinstance(given, Profile):
        return given
    if id(given) not in _keepers:
        raise RequestError(
            "This run has a job's measurements, but not its step function.",
            "Give the run that `jaxprof.record()` yields, once its block has ended. "
            "For a script, use `jaxprof tune --script`.",
        )
    return _keepers[id(given)].step()
