"""Puts a program's arrays on the device, and feeds them to one call after another."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxprof.backends.xla.devices import Device
from jaxprof.graph.counting import steering_inputs
from jaxprof.graph.layers import Piece
from jaxprof.graph.ops import Value
from jaxprof.graph.shardings import shape_on_mesh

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
        steers = steering_inputs(piece) if piece and self.donated else set()
        input_output_aliases = piece.input_output_aliases if piece else {}
        self._fed_back = [
            old not in steers and old.is_like(new) for old, new in input_output_aliases.items()
        ]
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


def place(array: Any, value: Value, device: Device) -> Any:
    """Copies an array to the device. NumPy's own memory has huge pages, and times differently."""
    target, shape = device.sharding_of(value), shape_on_mesh(value)
    if not isinstance(array, jax.Array):
        host = np.asarray(array, value.aval.dtype)
        host = np.asarray(np.broadcast_to(host, shape) if value.region else host, order="C")
        return jax.device_put(host, target, may_alias=False).block_until_ready()
    if any(each.client is not device.jax_device.client for each in array.devices()):
        array = _through_host(array, device)
    if value.region and array.shape != shape:  # The array is the same on each device.
        array = jax.numpy.broadcast_to(array, shape)
    placed = jax.device_put(array, target)
    if placed.dtype != value.aval.dtype:
        placed = placed.astype(value.aval.dtype)
    return placed.block_until_ready()


def _through_host(array: jax.Array, device: Device) -> Any:
    """Two CPU clients cannot hand each other an array. NumPy has no type for random keys."""
    if not jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        return np.array(array)
    data = jax.device_put(np.array(jax.random.key_data(array)), device.jax_device)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
