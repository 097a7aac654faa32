"""Reads a device's sensors during a sustained run, without holding up its calls."""

import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxprof import agent_code
from jaxprof.backends.sustained import CpuReadings, Reading
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.timing import nvml
from jaxprof.hosts.replies import ClockSpeed, Condition, SensorReading
from jaxprof.results.profile import most, total

# Gives the readings since its last call, with their times from when the run began. It never waits.
TakeReadings = Callable[[float], list[Reading]]

# JAX's process cannot be forked. This loads the agent's reader, and nothing else of jaxprof.
_READER = """
import os, sys, types
sys.modules["agent"] = agent = types.ModuleType("agent")
agent.__path__ = [sys.argv[1]]
from agent.monitor import read_until_closed
read_until_closed(1, os.getppid(), float(sys.argv[2]), sys.argv[3] == "True")
"""
_STOPPING_S = 2.0


@contextmanager
def reading_sensors(device: Device, interval_s: float, reads_power: bool) -> Iterator[TakeReadings]:
    """Raises OSError, with the reason, if the device has none."""
    readers = {"cpu": _reading_cpu, "gpu": _reading_gpus}
    if device.platform not in readers:
        raise OSError(f"jaxprof knows no sensor of a {device.platform.upper()}")
    with readers[device.platform](device, interval_s, reads_power) as take:
        yield take


@contextmanager
def _reading_cpu(device: Device, interval_s: float, reads_power: bool) -> Iterator[TakeReadings]:
    if sys.platform != "linux":
        raise OSError("jaxprof reads a CPU's sensors only on Linux")
    folder, readings = Path(str(agent_code.monitor.__file__)).parent, CpuReadings()
    command = [
        sys.executable,
        "-P",
        "-S",
        "-c",
        _READER,
        *map(str, (folder, interval_s, reads_power)),
    ]
    nothing = subprocess.DEVNULL
    reader = subprocess.Popen(command, stdin=nothing, stdout=subprocess.PIPE, stderr=nothing)
    assert reader.stdout
    try:
        monitor = agent_code.monitor.Monitor(reader.stdout.fileno())
        monitor.wait_for_first()
        yield lambda origin: [readings.of(_as_record(each)) for each in monitor.take(origin)]
    finally:
        reader.stdout.close()
        reader.kill()
        threading.Thread(target=reader.wait, daemon=True).start()  # A driver may hang.


def _as_record(sent: dict[str, Any]) -> SensorReading:
    clocks = [ClockSpeed(**each) for each in sent["condition"]["clocks"]]
    condition = replace(Condition(**sent["condition"]), clocks=clocks)
    return replace(SensorReading(**sent), condition=condition)


@contextmanager
def _reading_gpus(device: Device, interval_s: float, reads_power: bool) -> Iterator[TakeReadings]:
    """A thread will do, since NVML's calls let go of Python's lock."""
    waiting, is_over = deque[Reading](), threading.Event()

    def take(origin: float) -> list[Reading]:
        taken = [waiting.popleft() for _ in range(len(waiting))]
        return [replace(each, at_s=round(max(each.at_s - origin, 0.0), 3)) for each in taken]

    with ExitStack() as opened:
        gpus = [opened.enter_context(nvml.sensors(gpu)) for gpu in device.members]

        def read() -> None:
            reading = _of_all([gpu() for gpu in gpus])
            waiting.append(reading if reads_power else replace(reading, watts=None))

        def keep_reading() -> None:
            while not is_over.wait(interval_s):
                read()

        read()
        reader = threading.Thread(target=keep_reading, daemon=True)
        reader.start()
        try:
            yield take
        finally:
            is_over.set()
            reader.join(_STOPPING_S)


def _of_all(gpus: list[Reading]) -> Reading:
    """A sharded call waits for its slowest GPU, and draws the power of all."""
    causes = [gpu.slowed_by for gpu in gpus]
    known = list(dict.fromkeys(cause for each in causes for cause in each or ()))
    return Reading(
        at_s=time.perf_counter(),
        clock_mhz=min((gpu.clock_mhz for gpu in gpus if gpu.clock_mhz), default=None),
        temperature_c=most(gpu.temperature_c for gpu in gpus),
        watts=total(gpu.watts for gpu in gpus),
        memory_bytes=most(gpu.memory_bytes for gpu in gpus),
        slowed_by=known if known or None not in causes else None,
        power_source="NVML",
    )
