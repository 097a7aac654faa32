"""`--group` and `--filter`: which rows are shown, and which of them are added up."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from jaxprof.errors import RequestError, did_you_mean
from jaxprof.results.profile import Row

PATTERN, KIND = "pattern", "kind"
_NUMBERED = re.compile(r"(.*?)(\d+)")


def check_group(group: str | None, depth: int | None) -> None:
    if group not in (None, PATTERN, KIND):
        fix = f"{did_you_mean(str(group), [PATTERN, KIND])}Give {PATTERN} or {KIND}."
        raise RequestError(f"--group cannot be '{group}'.", fix)
    if group == KIND and depth:
        raise RequestError(
            "--group kind cannot be combined with --depth, since a block holds layers of several "
            "kinds.",
            "Drop one.",
        )


def is_chosen(row: Row, filters: Sequence[str]) -> bool:
    """A filter is a kind, a part of a name, or such a part with wildcards."""
    name = row.layer.lower()
    return not filters or any(
        text == row.kind or text in name or fnmatchcase(name, f"*{text}*")
        for text in (each.strip().lower() for each in filters)
    )


def group_names(layers: Iterable[tuple[str, str]], group: str) -> dict[str, str]:
    """Takes each layer's name and kind, and gives the name of its group."""
    kinds = dict(layers)
    return kinds if group == KIND else _patterns(list(kinds))


def _patterns(names: Sequence[str]) -> dict[str, str]:
    """Inside a repeated block, `fc1` and `fc2` are different layers, and keep their numbers."""
    paths = {name: name.split("/") for name in names}
    for depth in range(max(map(len, paths.values()), default=0)):
        siblings: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
        for path in paths.values():
            if len(path) <= depth:
                continue
            is_last = len(path) == depth + 1
            if not (is_last and any("*" in part for part in path)):
                siblings[*path[:depth], _starred(path[depth], is_last)].append(path)
        for (*_, starred), own in siblings.items():
            if len({path[depth] for path in own}) > 1:
                for path in own:
                    path[depth] = starred
    return {name: "/".join(path) for name, path in paths.items()}


def _starred(part: str, is_last: bool) -> str:
    if found := _NUMBERED.fullmatch(part):
        return f"{found[1]}*"
    return f"{part}#*" if is_last else part  # `relu` goes with `relu#2`, `relu#3` and so on.
