"""Puts a program's arrays on the device, and feeds them to one call after another."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxprof.graph.counting import steering
from jaxprof.graph.layers import Piece

Run = Callable[..., list[Any]]


class Feed:
    """The arrays for one call after another of a program that may donate some of them.

    Each call gets what the last call made of the donated arrays, as in the user's own loop. The
    first call gets copies, so the given arrays stay valid. Every call gets a copy of an array that
    steers a loop or a branch: fed its own result, a sampler would have nothing left to do. The same
    goes for an array that comes back in another shape, or sharded otherwise.
    """

    def __init__(self, arrays: Sequence[Any], piece: Piece | None = None) -> None:
        self.given, self.donated = arrays, piece.donated if piece else 0
        steers = steering(piece) if piece and self.donated else set()
        heirs = piece.heirs if piece else {}
        self._fed_back = [old not in steers and old.is_like(new) for old, new in heirs.items()]
        self._arrays: list[Any] = []
        self._is_ready, self._has_checked_shardings = False, False
        self._reset()

    @property
    def can_queue(self) -> bool:
        """Whether a call can be made without waiting for anything."""
        return all(self._fed_back)

    def take(self) -> list[Any]:
        """The next call's arrays. This may copy some, so it must come before the clock starts."""
        if not self._is_ready:
            for at in range(self.donated):
                if self._arrays[at] is None:
                    copy = jax.device_put(self.given[at], self.given[at].sharding, may_alias=False)
                    self._arrays[at] = copy.block_until_ready()
            self._is_ready = True
        return self._arrays

    def give_back(self, outputs: Sequence[Any]) -> None:
        """Takes a call's outputs, which replace the arrays that the call consumed."""
        if not self.donated:
            return
        if not self._has_checked_shardings:
            self._has_checked_shardings = True
            self._fed_back = [
                is_fed and new.sharding.is_equivalent_to(old.sharding, old.ndim)
                for is_fed, old, new in zip(self._fed_back, self.given, outputs, strict=False)
            ]
        pairs = zip(outputs, self._fed_back, strict=False)
        self._arrays[: self.donated] = [new if is_fed else None for new, is_fed in pairs]
        self._is_ready = self.can_queue

    def call(self, run: Run) -> list[Any]:
        outputs = run(*self.take())
        self.give_back(outputs)
        return outputs

    def first_outputs(self, run: Run) -> list[Any]:
        """What the program makes of the given arrays. No later call consumes these outputs."""
        self._reset()
        outputs = run(*self.take())
        self._reset()
        return list(jax.block_until_ready(outputs))

    def _reset(self) -> None:
        self._arrays = [*[None] * self.donated, *self.given[self.donated :]]
        self._is_ready = False
