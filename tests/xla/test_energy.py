"""Energy from counters. RAPL's files and NVML are faked, since this machine has neither."""

import importlib
import sys
import time
from types import SimpleNamespace

import flax.linen as nn
import pytest
from support.boards import write_files
from support.commands import NET, NET_ARGS, write
from support.commands import jaxprof as command
from support.runs import steady
from support.tracing import normal, traced

import jaxprof
from jaxprof.backends.xla.timing import energy, nvml

counters = importlib.import_module("jaxprof.edge.counters")


@pytest.fixture
def powercap(tmp_path, monkeypatch):
    monkeypatch.setattr(counters, "_RAPL", f"{tmp_path}/intel-rapl:*")
    return lambda files: write_files(tmp_path, files)


def test_rapl_adds_the_packages_but_not_their_parts_and_survives_a_wrap(powercap):
    zones = {"0": "package-0", "0:0": "core", "1": "package-1", "2": "psys"}
    for zone, name in zones.items():
        files = {"name": name, "energy_uj": "9000000", "max_energy_range_uj": "10000000"}
        powercap({f"intel-rapl:{zone}/{file}": text for file, text in files.items()})
    meter = counters.rapl()
    assert meter.joules() == 18
    powercap({"intel-rapl:0/energy_uj": "500000"})
    assert meter.joules() == 19.5


def test_rapl_that_cannot_be_read_says_how_to_allow_it(powercap):
    powercap({"intel-rapl:0/name": "package-0"})
    with pytest.raises(OSError, match="chmod"):
        counters.rapl()


def test_without_a_sensor_the_cells_are_empty_and_one_line_says_why(powercap):
    write("net.py", NET)
    done = command("layers", *NET_ARGS, "--device=cpu", "--runs=1", "--energy", "--format=csv")
    assert {(row["watts"], row["energy_mj"], row["gflops_per_watt"]) for row in done.rows} == {
        ("", "", "")
    }
    assert done.err.count("has no RAPL counter") == 1
    assert command("show", "--columns", "energy").out.count("RAPL") == 1


def test_watts_are_read_from_tick_to_tick_of_a_coarse_counter(monkeypatch):
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds

    monkeypatch.setattr(counters, "time", SimpleNamespace(sleep=sleep, perf_counter=lambda: now[0]))
    coarse = counters.Counter("test", lambda: 300 * 0.13 * (now[0] // 0.13), lag_s=0.4)
    assert coarse.watts_during(lambda: time.sleep(0.001)) == pytest.approx(300, rel=0.01)
    assert counters.Counter("stuck", lambda: 5.0, 0.4).watts_during(lambda: None) is None


def test_a_counter_gives_each_layer_and_the_model_their_joules(monkeypatch):
    class Steady:
        source, lag_s = "a test's meter", 0.01

        def watts_during(self, step):
            step()
            return 50.0

    monkeypatch.setattr(counters, "rapl", Steady)
    run = jaxprof.profile(nn.Dense(64), normal(64, 64), device="cpu", energy=True, runs=2)
    (case,), row = run.cases, run.rows[0]
    assert row.energy_mj == 50 * row.alone_ms and not row.watts_estimated
    assert case.energy_mj == 50 * case.model_ms and "on a test's meter" in run.render()


class FakeNvml:
    class NVMLError(Exception):
        pass

    def __init__(self, millijoules):
        self.millijoules, self.is_open = millijoules, False
        self.nvmlInit = lambda: setattr(self, "is_open", True)
        self.nvmlShutdown = lambda: setattr(self, "is_open", False)
        self.nvmlDeviceGetCount = lambda: 1
        self.nvmlDeviceGetHandleByIndex = lambda index: index

    def nvmlDeviceGetTotalEnergyConsumption(self, handle):
        if self.millijoules is None:
            raise self.NVMLError("Not Supported")
        return self.millijoules


def test_nvml_gives_joules_or_the_reason_that_it_cannot(monkeypatch):
    gpu, fake = SimpleNamespace(name="Orin"), FakeNvml(2500)
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    with nvml.energy_counter(gpu) as joules:
        assert joules() == 2.5
    fake.millijoules = None
    with pytest.raises(OSError, match=r"energy of Orin \(Not Supported"), nvml.energy_counter(gpu):
        pass
    assert not fake.is_open
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(OSError, match="pip install nvidia-ml-py"), nvml.energy_counter(gpu):
        pass


def test_the_power_of_a_sharded_model_is_that_of_all_its_gpus(monkeypatch):
    def counter(source, joules, lag_s):
        return SimpleNamespace(source=source, watts_during=lambda step: joules())

    monkeypatch.setitem(sys.modules, "pynvml", FakeNvml(300_000))
    monkeypatch.setattr(counters, "Counter", counter)
    with energy._meter_of(SimpleNamespace(platform="gpu", members=[None] * 4)) as meter:
        assert (meter.source, meter.watts_during(None)) == ("NVML", 1200)


def test_a_layer_too_short_to_keep_a_gpu_busy_gets_no_reading_of_its_own():
    long, short = traced(nn.Sequential([nn.Dense(8), nn.relu]), normal(2, 4)).graph.layers
    idle = SimpleNamespace(run=lambda: None)
    alone = SimpleNamespace(
        host_timings=lambda: {long: steady(0.3), short: steady(0.11)},
        device_timings=lambda: {long: steady(0.2), short: steady(0.02)},
        visit=lambda read: [read(layer, idle, []) for layer in (long, short)],
        stopwatches=[long, short],
    )
    meter = SimpleNamespace(lag_s=0.01, watts_during=lambda step: 300.0)
    assert energy._watts_by_layer(meter, alone, 1, lambda *_: None) == {long: 300.0}
