"""What to profile, as checked values. The command line and Python both make a `Request`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from jaxprof.errors import RequestError
from jaxprof.options.declaring import Option, check_keywords, given_values, options_of, parse_group
from jaxprof.options.groups import (
    GROUPS,
    EdgeOptions,
    MeasuringOptions,
    ModelOptions,
    RemoteOptions,
)
from jaxprof.sources import notation
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.sources.script_step import ScriptStep
from jaxprof.workers.places import parse_addresses
from jaxprof.workers.places.local import HERE
from jaxprof.workers.protocol import Address, Setup

_LONGEST_SETTING = 500


@dataclass(frozen=True, kw_only=True)
class Request:
    model: ModelSpec
    model_options: ModelOptions
    measuring: MeasuringOptions
    edge: EdgeOptions
    remote: RemoteOptions
    places: Sequence[Address]  # those of --on
    command: list[str] | None

    def given_options(self) -> Iterator[tuple[str, Option, Any]]:
        """The name, the declaration and the value of each option that is not at its default."""
        for group in (self.model_options, self.measuring, self.edge, self.remote):
            options = options_of(group)
            for name, value in given_values(group).items():
                yield name, options[name], value

    def saved_options(self) -> dict[str, Any]:
        """The options that were given, and that no case has among its own fields."""
        return {
            name: option.saved_as(value)
            for name, option, value in self.given_options()
            if option.saved_as
        }

    def settings(self) -> dict[str, str]:
        """The options as a run saves them, for whoever repeats it."""
        return {name: str(value)[:_LONGEST_SETTING] for name, value in self.saved_options().items()}

    def setup(self, jobs_folder: Path, can_be_resumed: bool) -> Setup:
        """What a place needs to be opened for this request."""
        return Setup(
            model=self.model,
            edge=self.edge,
            remote=self.remote,
            jobs_folder=jobs_folder,
            can_be_resumed=can_be_resumed,
        )


def make_request(
    target: Any,
    inputs: Sequence[Any] = (),
    *,
    model_options: ModelOptions,
    measuring: MeasuringOptions | None = None,
    edge: EdgeOptions | None = None,
    remote: RemoteOptions | None = None,
    command: list[str] | None = None,
) -> Request:
    """Checks the options against each other. `target` is the model, or its name."""
    remote = remote or RemoteOptions()
    places = parse_addresses(remote.on)
    of_the_spec = {each.name for each in fields(ModelSpec)}
    model_values = {name: x for name, x in vars(model_options).items() if name in of_the_spec}
    request = Request(
        model=ModelSpec(target, inputs, **model_values),
        model_options=model_options,
        measuring=measuring or MeasuringOptions(),
        edge=edge or EdgeOptions(),
        remote=replace(remote, on=tuple(place.label for place in places)),
        places=places,
        command=command,
    )
    if model_options.cpu_devices is not None:
        notation.parse_count("--cpu-devices", str(model_options.cpu_devices))
    _check_model_is_named(request)
    _check_remote_python(request)
    _check_size(request)
    return request


def parse_request(target: Any, *inputs: Any, **keywords: Any) -> Request:
    """Takes the model and the options as `jaxprof.profile` does."""
    check_keywords("parse_request", keywords, [x for group in GROUPS for x in options_of(group)])
    return make_request(
        target,
        inputs,
        model_options=parse_group(ModelOptions, keywords),
        measuring=parse_group(MeasuringOptions, keywords),
        edge=parse_group(EdgeOptions, keywords),
        remote=parse_group(RemoteOptions, keywords),
    )


def _check_model_is_named(request: Request) -> None:
    if request.model.is_named:
        return
    if isinstance(request.model.target, ScriptStep):
        ScriptStep.check_options(option.flag for _, option, _ in request.given_options())
    if request.measuring.repeat > 1:
        raise RequestError(
            "repeat rebuilds the model in each process, so it needs the model's name.",
            'Give "file.py:name" or "package.module:name".',
        )
    for place in request.places:
        if place != HERE:
            raise RequestError(
                f"A live Python object cannot be sent to {place.label}, which builds its own "
                "model.",
                'Put it in a file, and give its name: "net.py:Net", or "net.py:make" for a '
                "function that returns (model, *inputs).",
            )


def _check_remote_python(request: Request) -> None:
    hosts = [place.host_name for place in request.places if place.host_name]
    if hosts and request.remote.remote_python and not any(map(request.remote.python_on, hosts)):
        raise RequestError(
            f"--remote-python {request.remote.remote_python[0]} matches no host of this run.",
            f"Give a path, or {hosts[0]}=PATH.",
        )


def _check_size(request: Request) -> None:
    axes = [values for _, option, values in request.given_options() if option.is_axis]
    count = math.prod(map(len, [*axes, *request.model_options.sweep.values()]))
    if count > notation.MOST_CASES:
        raise RequestError(
            f"This sweep has at least {count:,} cases, and the limit is {notation.MOST_CASES}.",
            "Each combination of the lists is a case. Shorten one, or make several runs.",
        )
