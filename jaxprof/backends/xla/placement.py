"""Puts an array on the device that is measured."""

from typing import Any

import jax
import numpy as np

from jaxprof.backends.xla.devices import Device
from jaxprof.graph.ops import Value
from jaxprof.graph.shardings import shape_on_mesh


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
