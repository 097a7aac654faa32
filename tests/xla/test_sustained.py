"""Sustained runs on XLA. NVML is faked, since this machine has no GPU."""

import itertools
import os
import signal
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support.commands import FUNCTION, FUNCTION_ARGS, write
from support.commands import jaxprof as command
from support.stand_in import as_gpu

import jaxprof
from jaxprof.backends.sustained import SustainedLog
from jaxprof.backends.xla.timing.sensors import reading_sensors


def test_a_step_that_donates_is_held_to_a_budget_and_its_run_knows_the_devices_memory():
    step = jax.jit(lambda x: jax.numpy.tanh(x @ x), donate_argnums=0)
    options = {"device": "cpu", "runs": 5, "rate": 200, "duration": "0.6s", "budget": "0.1us"}
    with pytest.raises(jaxprof.JaxprofError, match=r"\(p99, from when") as caught:
        jaxprof.profile(step, np.ones((8, 8), "float32"), **options)
    run = jaxprof.load()
    assert caught.value.exit_code == 1 and caught.value.profile.id == run.id and not run.partial
    found = run.cases[0].sustained
    assert found.calls.samples + found.dropped == 120 and found.duration_s >= 0.6
    assert found.no_sensors is None and found.aftermath.model_after_ms > 0

    write("net.py", FUNCTION)
    fits = command("summary", *FUNCTION_ARGS, "--for=latest").out
    assert "probably: an estimated" in fits and "that the run could use (of " in fits
    too_large = command("summary", "net.py:net", "--input=1000x2000000000", "--for=latest")
    assert "no: its arguments and results alone take 8.00 TB" in too_large.out, too_large.err


def test_ctrl_c_keeps_the_calls_so_far(monkeypatch):
    add = SustainedLog.add

    def interrupting(log, *news):
        is_first = not log.seconds
        add(log, *news)
        if is_first:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(SustainedLog, "add", interrupting)
    write("net.py", FUNCTION)
    done = command("layers", *FUNCTION_ARGS, "--device=cpu", "--runs=1", "--duration=1m")
    assert done.code == 130 and "cut short after" in done.out, done.err
    run = jaxprof.load()
    assert run.partial and run.cases[0].model_ms and run.cases[0].sustained.calls.samples > 0


class FakeNvml:
    """Bindings that are newer than the driver, which lacks their newest functions."""

    NVML_CLOCK_SM, NVML_TEMPERATURE_GPU = 1, 0

    class NVMLError(Exception):
        pass

    def __init__(self):
        self.opened, readings = 0, itertools.count()
        self.nvmlInit = lambda: setattr(self, "opened", self.opened + 1)
        self.nvmlShutdown = lambda: setattr(self, "opened", self.opened - 1)
        self.nvmlDeviceGetCount = lambda: 1
        self.nvmlDeviceGetHandleByIndex = lambda index: index
        self.nvmlDeviceGetClockInfo = lambda handle, kind: {1: 1980}[kind]
        self.nvmlDeviceGetTemperature = lambda handle, sensor: 61
        self.nvmlDeviceGetTemperatureV = self.nvmlDeviceGetCurrentClocksEventReasons = self.refuse
        self.nvmlDeviceGetPowerUsage = lambda handle: 250_500
        self.nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(used=2**30)
        # Idle at first, and then at its power cap.
        self.nvmlDeviceGetCurrentClocksThrottleReasons = lambda _: 4 if next(readings) else 1

    def refuse(self, *arguments):
        raise self.NVMLError("Not Supported")


def test_a_gpus_curves_come_from_nvml(monkeypatch):
    as_gpu(monkeypatch.setattr)
    monkeypatch.setitem(sys.modules, "pynvml", fake := FakeNvml())
    monkeypatch.setitem(sys.modules, "msgspec", None)  # A GPU's machine may lack it.
    options = {"device": "gpu", "runs": 5, "rate": 100, "duration": 1, "save": False}
    run = jaxprof.profile(lambda x: x @ x, np.ones((8, 8), "float32"), **options)
    found = run.cases[0].sustained
    read = {(x.clock_mhz, x.temperature_c, x.watts, x.memory_bytes) for x in found.periods}
    assert (1980, 61, 250.5, 2**30) in read and fake.opened == 0
    assert found.throttling.causes == ["the power cap"] and found.throttling.began_s > 0
    assert "GPU clock" in run.render() and "Power is from NVML" in run.render()


def test_several_gpus_add_their_power_and_what_nvml_lacks_is_unknown(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", fake := FakeNvml())
    fake.nvmlDeviceGetTemperature = fake.nvmlDeviceGetCurrentClocksThrottleReasons = fake.refuse
    gpus = SimpleNamespace(platform="gpu", members=[None] * 2)
    with reading_sensors(gpus, 60, reads_power=True) as take:
        (reading,) = take(0)
    assert (reading.watts, reading.temperature_c, reading.slowed_by) == (501, None, None)
