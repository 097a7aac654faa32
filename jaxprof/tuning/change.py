"""A change to try. An experiment makes it, and a bench applies it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxprof.tuning.source_code import Edit, edits_overlap


@dataclass(frozen=True)
class Change:
    words: str = "the original"
    why: str | None = None
    compiler_options: Mapping[str, Any] = field(default_factory=dict)
    edits: Sequence[Edit] = ()
    # Each bench has its own: a dtype or what to donate on XLA, and threads on TFLite.
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_for_memory: bool = False  # Then it helps if it saves memory and costs no time.

    def plus(self, other: "Change") -> "Change | None":
        """Both changes as one. None if they set one thing differently, or edit the same text."""
        pairs = (self.compiler_options, other.compiler_options), (self.settings, other.settings)
        if any(ours.get(name, x) != x for ours, theirs in pairs for name, x in theirs.items()):
            return None
        if edits_overlap(edits := [*self.edits, *other.edits]):
            return None
        return Change(
            f"{self.words}; {other.words}",
            compiler_options={**self.compiler_options, **other.compiler_options},
            edits=list(dict.fromkeys(edits)),
            settings={**self.settings, **other.settings},
            is_for_memory=self.is_for_memory or other.is_for_memory,
        )

    def does_the_same(self, other: "Change") -> bool:
        ours, theirs = ((x.compiler_options, set(x.edits), x.settings) for x in (self, other))
        return ours == theirs


ORIGINAL = Change()
