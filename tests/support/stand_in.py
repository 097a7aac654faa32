"""Sends a run on `gpu` through the GPU's code, with the CPU doing the work."""

from dataclasses import replace

import jax

from jaxprof.backends.xla import backend, recorder
from jaxprof.backends.xla.devices import Device, find_device


def as_gpu(patch):
    """`patch` is `setattr`, or a monkeypatch's."""
    gpu, read_trace = (
        Device("gpu:0", "A CPU standing in", jax.devices("cpu")[0]),
        recorder.read_trace,
    )

    def read(space):
        trace = read_trace(space)
        return replace(trace, events=trace.events | {"gpu:0": trace.events.get("cpu", [])})

    patch(backend, "find_device", lambda text: find_device(text) if text == "cpu" else gpu)
    patch(recorder, "read_trace", read)
