"""The options of `--against`."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from jaxprof.errors import RequestError
from jaxprof.options.declaring import Option, given_values, options_of
from jaxprof.results.user_input import parse_percentage, parse_seconds

DEFAULT_TIME_S = 300.0


def _percentage(flag: str, help: str) -> Option:
    return Option(
        flag=flag, metavar="PERCENT", help=help, parse=partial(parse_percentage, flag=flag)
    )


@dataclass(frozen=True)
class AgainstOptions:
    PANEL: ClassVar[str] = "Against a git revision"

    against: str | None = Option(
        flag="--against",
        metavar="REV",
        help="Measure the working tree and this revision alternately, and print the comparison.",
    ).default(None)
    fail_above: float | None = _percentage(
        "--fail-above",
        "Measure until it is clear whether the model or a layer is slower by more than this, and "
        "exit with 1 if so.",
    ).default(None)
    fail_flops_above: float | None = _percentage(
        "--fail-flops-above", "Exit with 1 if the FLOPs grow by more than this."
    ).default(None)
    fail_memory_above: float | None = _percentage(
        "--fail-memory-above", "Exit with 1 if the memory grows by more than this."
    ).default(None)
    seconds: float = Option(
        flag="--time",
        metavar="TIME",
        help="Stop after this long, with exit code 2 if there is no verdict; 5m by default.",
        parse=partial(parse_seconds, flag="--time"),
    ).default(DEFAULT_TIME_S)

    def __post_init__(self) -> None:
        limits = self.fail_above, self.fail_flops_above, self.fail_memory_above
        if self.against is None and (limits != (None,) * 3 or self.seconds != DEFAULT_TIME_S):
            flag = options_of(self)[next(iter(given_values(self)))].flag
            raise RequestError(
                f"{flag} is for --against.",
                "Add a revision, as in --against main. For saved runs, use `jaxprof compare`.",
            )
