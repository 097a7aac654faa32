"""How a job is to be recorded."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxprof.errors import RequestError

# The first step compiles, and the next may do so again or still be warming up.
DEFAULT_SKIP = 3


@dataclass(frozen=True)
class JobOptions:
    name: str
    logdir: str | None  # None if the run is not to be saved
    skip: int = DEFAULT_SKIP
    steps: int | None = None
    command: list[str] | None = None
    own_packages: Sequence[str] = ()  # packages that are the user's, even if they are installed

    def __post_init__(self) -> None:
        if not isinstance(self.skip, int) or self.skip < 0:
            raise RequestError(f"--skip cannot be {self.skip!r}.", "Give 0 or more steps.")
        if self.steps is not None and self.steps < 1:
            raise RequestError(f"--steps cannot be {self.steps}.", "Give 1 or more.")
