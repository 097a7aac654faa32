"""Finds the layers that `--keep-float` names."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from jaxprof.errors import RequestError


def kept_layers(patterns: Sequence[str], names: Sequence[str]) -> list[int]:
    """Their places in `names`. A pattern is a layer's name or a module's, with * and ? for any."""
    kept: set[int] = set()
    for given in patterns:
        for pattern in [given] if given in names else given.split(","):
            found = _matching(pattern.strip().rstrip("/"), names)
            if not found:
                nearest = difflib.get_close_matches(pattern, dict.fromkeys(names), n=5, cutoff=0)
                raise RequestError(
                    f"--keep-float '{pattern}' matches no layer.",
                    f"The nearest are: {', '.join(nearest)}. `jaxprof summary` lists them all.",
                )
            kept.update(found)
    return sorted(kept)


def _matching(pattern: str, names: Sequence[str]) -> list[int]:
    """A name is tried as it stands first, since it may hold brackets."""
    exact = [i for i, name in enumerate(names) if f"{name}/".startswith(f"{pattern}/")]
    wild = pattern, f"{pattern}/*"
    return exact or [i for i, name in enumerate(names) if any(fnmatchcase(name, x) for x in wild)]
