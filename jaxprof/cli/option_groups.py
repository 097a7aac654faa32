"""Lets a command take a whole group of options as one parameter."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, get_args, get_origin

from jaxprof.cli.options import typer_option
from jaxprof.options.declaring import options_of, parse_group


@dataclass(frozen=True, kw_only=True)
class Taking:
    """In `Annotated[Group, Taking(...)]`, says how a command differs from the whole group."""

    only: Collection[str] | None = None
    without: Collection[str] = ()
    help: Mapping[str, str] = field(default_factory=dict)  # by the option's name


@dataclass(frozen=True)
class _GroupParameter:
    group: Any  # its class
    taking: Taking

    def names(self) -> list[str]:
        only, without = self.taking.only, self.taking.without
        names = [name for name in options_of(self.group) if name not in without]
        return names if only is None else [name for name in names if name in only]

    def parameters(self) -> Iterator[inspect.Parameter]:
        options = options_of(self.group)
        for name in self.names():
            option = options[name]
            help = self.taking.help.get(name, option.help)
            declared = typer_option(
                self.group.PANEL, option.flag, metavar=option.metavar, help=help
            )
            is_switch = option.typed_as is bool
            yield inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=False if is_switch else None,
                annotation=Annotated[bool if is_switch else option.typed_as | None, declared],
            )

    def take_from(self, arguments: dict[str, Any]) -> Any:
        """Removes the group's options from a command's arguments, and returns the group."""
        options, defaults, keywords = options_of(self.group), self.group(), {}
        for name in self.names():
            value = arguments.pop(name)
            if options[name].typed_as is bool:
                keywords[name] = not getattr(defaults, name) if value else None
            elif value not in (None, [], ()):
                keywords[name] = options[name].from_command_line(value)
        return parse_group(self.group, keywords)


def with_groups_expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Returns the command with a parameter for each option, in place of each group."""
    signature = inspect.signature(command)
    groups: dict[str, _GroupParameter] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in signature.parameters.values():
        if group := _as_group(parameter.annotation):
            groups[parameter.name] = group
            parameters += group.parameters()
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def expanded(**arguments: Any) -> None:
        parsed = {name: group.take_from(arguments) for name, group in groups.items()}
        command(**arguments, **parsed)

    expanded.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded


def _as_group(annotation: Any) -> _GroupParameter | None:
    if get_origin(annotation) is Annotated:
        group, taking = get_args(annotation)
        return _GroupParameter(group, taking) if isinstance(taking, Taking) else None
    return _GroupParameter(annotation, Taking()) if hasattr(annotation, "PANEL") else None
