"""A script's step as the model, before the script has run and after."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxprof.errors import RequestError

if TYPE_CHECKING:
    from jaxprof.sources.model_spec import Variant
    from jaxprof.sources.tracing.tracer import TracedModel

DEFAULT_WAIT_S = 30.0
_OWN_CALL = "The step is called as the script calls it. Give the script's own arguments after --."
_ONE_RUN = "The script would have to run again."
# By flag, why an option does not go with --script.
_REFUSED = {
    "--input": f"{_OWN_CALL} --batch and --size resize its inputs.",
    **dict.fromkeys(("--weights", "--arg", "--call-arg", "--method", "--sweep"), _OWN_CALL),
    "--repeat": f"{_ONE_RUN} Repeat the command, and give `jaxprof compare` the runs.",
    "--resume": "The script may not give the same step again. Measure the missing cases in a new "
    "run.",
    "--on": "Run the same command on that machine, where the script has its data.",
}


@dataclass(frozen=True)
class ScriptStep:
    script: str  # a file, or a module's name
    is_module: bool = False
    arguments: Sequence[str] = ()
    program: str | None = None  # the jitted function to take, if not the step
    call: int | None = None  # the number of its call to take, if not the first steady one
    wait_s: float = DEFAULT_WAIT_S  # how long the script may do nothing

    @staticmethod
    def check_options(flags: Iterable[str]) -> None:
        for flag in flags:
            if flag in _REFUSED:
                raise RequestError(f"{flag} cannot be combined with --script.", _REFUSED[flag])


class JobsCall(ABC):
    """A call that a job made. It has its arguments, and knows how it must be traced."""

    @abstractmethod
    def trace(self, variant: "Variant", backward: bool) -> "TracedModel": ...

    @abstractmethod
    def configured(self) -> AbstractContextManager[None]:
        """Gives JAX the settings that the job had, for all the work on this call."""
