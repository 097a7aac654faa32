"""How an option is declared: as a field of a frozen dataclass, which is called its group.

The field's name is the option's keyword in Python, and its type is that of the checked value.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

_Group = TypeVar("_Group")


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True, kw_only=True)
class Option:
    flag: str
    help: str
    metavar: str = ""
    # The type that the command line takes. A list means that the flag can be repeated, and a
    # `bool` flag gives the opposite of the default.
    typed_as: Any = str
    # Turns what the command line took into what a Python caller would give.
    from_command_line: Callable[[Any], Any] = _unchanged
    # Turns what a Python caller gave, other than None, into the field's value. Raises RequestError.
    parse: Callable[[Any], Any] = _unchanged
    is_axis: bool = False  # Several values make a sweep, with a case for each.
    # Gives the value as a run's settings hold it. None if the settings leave the option out.
    saved_as: Callable[[Any], Any] | None = _unchanged
    may_change_on_resume: bool = False
    # Whether code that all back ends share heeds it. If not, a runtime or a place must.
    is_always_heeded: bool = False

    def default(self, value: Any) -> Any:
        """The field that declares this option in its group."""
        return field(default_factory=lambda: value, metadata={Option: self})


def options_of(group: Any) -> dict[str, Option]:
    """The options of a group or of its class, by their names."""
    return {each.name: each.metadata[Option] for each in fields(group)}


def check_keywords(function: str, keywords: Mapping[str, Any], known: Collection[str]) -> None:
    """For a function that takes options as `**keywords`. Raises TypeError, as Python would."""
    for name in keywords:
        if name not in known:
            raise TypeError(f"{function}() got an unexpected keyword argument '{name}'")


def parse_group(group: type[_Group], keywords: Mapping[str, Any]) -> _Group:
    """Takes the group's own options out of a Python caller's keywords. None means the default."""
    values = {
        name: option.parse(keywords[name])
        for name, option in options_of(group).items()
        if keywords.get(name) is not None
    }
    return group(**values)


def given_values(group: Any) -> dict[str, Any]:
    """The group's values that are not the defaults, by their options' names."""
    defaults, given = type(group)(), {}
    for name in options_of(group):
        value, default = getattr(group, name), getattr(defaults, name)
        # An array cannot be compared with None by `!=`.
        if value is not None and (default is None or value != default):
            given[name] = value
    return given


def only_heeded(group: _Group, heeded: Collection[str]) -> _Group:
    """Resets the options that a runtime does not heed, so that it cannot come to rely on them."""
    defaults: Any = type(group)()
    kept = {
        name: getattr(group, name)
        for name, option in options_of(group).items()
        if option.is_always_heeded or name in heeded
    }
    narrowed: _Group = replace(defaults, **kept)
    return narrowed
