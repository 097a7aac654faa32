"""Sends a run on `gpu` or `tpu` through that device's code, with the CPU doing the work."""

from dataclasses import replace

import jax

from jaxprof.backends.xla import backend
from jaxprof.backends.xla.devices import Device, find_device
from jaxprof.backends.xla.profiling import recorder
from support.xplanes import MICROSECOND, Plane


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


def as_tpu(patch):
    """Writes the CPU's kernels in a plane that is laid out as a real TPU's is."""
    tpu, read_trace = (
        Device("tpu:0", "A CPU standing in", jax.devices("cpu")[0]),
        recorder.read_trace,
    )

    def read(space):
        calls = {}
        for event in read_trace(space).events.get("cpu", []):
            calls.setdefault((event.module, event.program_id, event.run_id), []).append(event)
        plane = Plane(space, "/device:TPU:0")
        peaks = {"peak_teraflops_per_second": 918.0, "peak_hbm_bw_gigabytes_per_second": 1638.0}
        plane.add_stats(plane.message, peaks)
        for (module, program_id, _), events in calls.items():
            whole = min(x.start for x in events), max(x.end for x in events)
            spans = [("XLA Modules", f"{module}({program_id})", *whole)]
            spans += [("XLA Ops", f"%{x.hlo_op} = f32[] op()", x.start, x.end) for x in events]
            for line, name, start, end in spans:
                plane.add(line, name, start / MICROSECOND, (end - start) / MICROSECOND)
        return read_trace(space)

    patch(backend, "find_device", lambda text: tpu)
    patch(recorder, "read_trace", read)
