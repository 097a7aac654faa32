"""The arrays for one call after another of a program that may donate some of them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxprof.graph.counting import steering
from jaxprof.graph.layers import Piece

Run = Callable[..., list[Any]]


class Feed:
    """Each call gets what the last made of the donated arrays, as in the user's own loop.

    The first gets copies, so the given arrays stay valid. So does every call for an array that
    steers a loop or a branch: fed its own result, a sampler would have nothing left to do. And so
    does every call for one that comes back in another shape, or sharded otherwise.
    """

    def __init__(self, arrays: Sequence[Any], piece: Piece | None = None) -> None:
        self.given, self.donated = arrays, piece.donated if piece else 0
        steers = steering(piece) if piece and self.donated else set()
        heirs = piece.heirs if piece else {}
        self._fed_back = [old not in steers and old.is_like(new) for old, new in heirs.items()]
        self._arrays: list[Any] = []
        self._is_ready, self._has_seen_results = False, False
        self._reset()

    @property
    def can_queue(self) -> bool:
        """Whether a call can be made without waiting for anything."""
        return all(self._fed_back)

    def take(self) -> list[Any]:
        """It may copy, so it is no part of a call's time."""
        if not self._is_ready:
            for at in range(self.donated):
                if self._arrays[at] is None:
                    copy = jax.device_put(self.given[at], self.given[at].sharding, may_alias=False)
                    self._arrays[at] = copy.block_until_ready()
            self._is_ready = True
        return self._arrays

    def give_back(self, outputs: Sequence[Any]) -> None:
        if self.donated and not self._has_seen_results:
            self._has_seen_results = True
            self._fed_back = [
                is_fed and new.sharding.is_equivalent_to(old.sharding, old.ndim)
                for is_fed, old, new in zip(self._fed_back, self.given, outputs, strict=False)
            ]
        if self.donated:
            pairs = zip(outputs, self._fed_back, strict=False)
            self._arrays[: self.donated] = [new if is_fed else None for new, is_fed in pairs]
            self._is_ready = self.can_queue

    def call(self, run: Run) -> list[Any]:
        outputs = run(*self.take())
        self.give_back(outputs)
        return outputs

    def first_outputs(self, run: Run) -> list[Any]:
        """What the program makes of the given arrays. No later call takes these away."""
        self._reset()
        outputs = run(*self.take())
        self._reset()
        return list(jax.block_until_ready(outputs))

    def _reset(self) -> None:
        self._arrays = [*[None] * self.donated, *self.given[self.donated :]]
        self._is_ready = False
