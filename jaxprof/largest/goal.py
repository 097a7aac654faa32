"""What `--largest` is asked for, checked against the rest of the request before anything loads."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from jaxprof.errors import RequestError
from jaxprof.options.declaring import Option
from jaxprof.results.largest import Largest
from jaxprof.results.resources import Chip
from jaxprof.results.user_input import parse_budget, parse_byte_size
from jaxprof.runner.budget import check_budget
from jaxprof.sources.script_step import ScriptStep

if TYPE_CHECKING:
    from jaxprof.request import Request

BATCH, SIZE = "batch", "size"


def _name(given: Any) -> str:
    if not (isinstance(given, str) and given.isidentifier()):
        raise RequestError(
            f"--largest cannot be {given!r}.",
            "Give batch, size, or the name of one argument of the constructor or factory. "
            "To start from a value, add --batch, --size or --arg.",
        )
    return given


@dataclass(frozen=True)
class LargestOptions:
    PANEL: ClassVar[str] = "The largest that fits"

    largest: str | None = Option(
        flag="--largest",
        metavar="NAME",
        help="Find the largest batch, size, or value of an argument such as width, that meets the "
        "limits, and report that case.",
        parse=_name,
    ).default(None)
    max_memory: int | None = Option(
        flag="--max-memory",
        metavar="SIZE",
        help="The most memory that the model may need on each device, as in 16GB.",
        parse=partial(parse_byte_size, flag="--max-memory"),
    ).default(None)
    budget: float | None = Option(
        flag="--budget",
        metavar="TIME",
        help="The longest that the model may take, as in 30ms. In a sustained run, the limit "
        "applies to p99.",
        parse=parse_budget,
    ).default(None)

    def for_summary(self, request: "Request", chip: Chip | None) -> Largest | None:
        """The search before it has started, or None if none is asked for. Raises RequestError."""
        if self.budget is not None:
            raise RequestError(
                "--budget needs the model to be timed, and `summary` runs nothing.",
                "Use `jaxprof layers` with the same options, or give --max-memory.",
            )
        if self.largest and request.model.tflite_file:
            raise RequestError(
                "A .tflite file must be run to learn its memory.", "Use `jaxprof layers`."
            )
        if request.measuring.data_parallel and not self.largest:
            raise RequestError(
                "`summary` takes --data-parallel only with --largest.",
                "Add --largest batch and a limit, or use `jaxprof layers`.",
            )
        max_memory = self.max_memory
        if self.largest and chip and max_memory is None and not (max_memory := chip.usable):
            cause = f"The memory of {chip.name} is not known, so --largest has no limit."
            raise RequestError(cause, "Give it, as in --max-memory 4GB.")
        return self._goal(request, max_memory, "--max-memory 4GB or --for h100", chip)

    def for_layers(self, request: "Request", resumes: bool) -> Largest | None:
        """The search before it has started, or None if none is asked for. Raises RequestError."""
        if self.largest and resumes:
            raise RequestError(
                "A search with --largest cannot be resumed.",
                "Drop --resume. To start near the answer, give --batch, --size or --arg.",
            )
        if self.largest:
            fix = "Find the value first, and then make a sustained run with it."
            request.measuring.refuse_sustained_run("--largest", fix)
        if (schedule := request.measuring.schedule) and self.budget is not None:
            check_budget(schedule, self.budget)
            return replace(self, budget=None).for_layers(request, resumes)
        return self._goal(request, self.max_memory, "--max-memory 4GB or --budget 30ms")

    def _goal(
        self, request: "Request", max_memory: int | None, examples: str, chip: Chip | None = None
    ) -> Largest | None:
        limits = {"--max-memory": max_memory, "--budget": self.budget}
        given = [flag for flag, limit in limits.items() if limit is not None]
        if not self.largest:
            if given:
                raise RequestError(
                    f"{given[0]} is a limit for --largest, which is missing.",
                    "Add --largest batch. To check a saved run against that limit, use `jaxprof "
                    f"compare {given[0]}`.",
                )
            return None
        if not given:
            raise RequestError("--largest needs a limit.", f"Add one, as in {examples}.")
        if zero := next((flag for flag in given if not limits[flag]), None):
            raise RequestError(f"{zero} cannot be 0.", f"Give a limit such as {examples}.")
        _check_is_one_case(request)
        _check_can_vary(self.largest, request)
        return Largest(self.largest, max_memory, self.budget, chip=chip.name if chip else None)


def _check_is_one_case(request: "Request") -> None:
    lists = [x.flag for _, x, values in request.given_options() if x.is_axis and len(values) > 1]
    if request.model_options.sweep:
        raise RequestError(
            "--largest runs a single search, so it cannot be combined with --sweep.",
            "Run the command once for each value, with --arg.",
        )
    if lists:
        raise RequestError(
            f"--largest runs a single search, so {lists[0]} cannot have several values.",
            "Run the command once for each.",
        )


def _check_can_vary(name: str, request: "Request") -> None:
    if name in (BATCH, SIZE):
        return
    if isinstance(request.model.target, ScriptStep):
        raise RequestError(
            f"--largest {name} cannot be combined with --script, which builds its model only once.",
            "Use --largest batch or size. For an argument, name a factory in place of --script.",
        )
    if request.model.tflite_file:
        raise RequestError(
            f"--largest {name} cannot change a .tflite file.",
            "Use --largest batch or size, or give the JAX model that the file was made from.",
        )
