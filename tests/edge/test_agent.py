"""The agent's parts that need no connection."""

import ast
import hashlib
import importlib
import io
import math
import os
import subprocess
import time
from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from jaxprof.edge.caches import Caches
from jaxprof.edge.stopwatch import Step, net_bursts
from support.boards import part, write_files
from support.commands import jaxprof as command
from support.samples import ROOT
from support.tflite_models import dense_chain

import jaxprof
from jaxprof.backends.tflite.timing import rounds
from jaxprof.results.sampling import Sampling

stopwatch = importlib.import_module("jaxprof.edge.stopwatch")

condition, deviation, power, sensors, store = (
    importlib.import_module(f"jaxprof.edge.{name}")
    for name in ("condition", "deviation", "power", "sensors", "store")
)


def test_every_module_imports_and_compares_arrays_on_python_3_6():
    modules = ", ".join(f"edge.{file.stem}" for file in (ROOT / "edge").glob("[a-z]*.py"))
    code = (
        f"import numpy, {modules}; print(edge.deviation.deviation(numpy.ones(2), numpy.arange(2.)))"
    )
    environment = {"PYTHONPATH": f"{ROOT}:{part('numpy-3.6')}", "PYTHONDONTWRITEBYTECODE": "1"}
    said = subprocess.check_output(
        [part("python3.6"), "-S", "-c", code], env=environment, text=True
    )
    assert ast.literal_eval(said) == {"rms": 1.0, "most": 1.0, "finite": True}


def test_deviation_scales_integers_skips_masks_and_reports_nan():
    found = deviation.deviation(np.int8([13, 16, 0]), np.float32([1.5, 2, -np.inf]), 0.5, 10)
    assert found == {"rms": pytest.approx(1 / 2.5), "most": 2.0, "finite": True}
    assert deviation.deviation(np.float32([np.nan]), np.float32([1]))["finite"] is False


@pytest.fixture
def board_files(monkeypatch, tmp_path):
    """The sensors' folders, below the test's own."""
    for module in (condition, power):
        monkeypatch.setattr(
            module, "glob", lambda pattern: list(map(str, tmp_path.glob(pattern[1:])))
        )
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/bin")

    def lay_out(files):
        write_files(tmp_path, files)
        for program in tmp_path.glob("bin/*"):
            program.chmod(0o755)

    return lay_out


IIO = "sys/bus/i2c/drivers/ina3221x/6-0040/iio:device0"
HWMON = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon3"


def rails(*readings):
    return {
        f"{HWMON}/{file.format(channel)}": value
        for channel, values in enumerate(readings, start=1)
        for file, value in zip(("in{}_label", "in{}_input", "curr{}_input"), values, strict=True)
    }


@pytest.mark.parametrize(
    ("files", "source", "watts"),
    [
        (
            {f"{IIO}/rail_name_0": "POM_5V_IN", f"{IIO}/in_power0_input": "3210"}
            | {f"{IIO}/rail_name_1": "POM_5V_CPU", f"{IIO}/in_power1_input": "900"},
            "POM_5V_IN",
            3.21,
        ),
        (rails(("GPU", 12000, 500), ("NC", 0, 0), ("CPU", 12000, 250)), "CPU + GPU", 9),
        (rails(("GPU", 19000, -8), ("CPU", 19000, 100)), "CPU + GPU", 1.9),
        (rails(("SYS", 5000, 100), ("SYS", 5000, 300)), "SYS + SYS", 2),
        (
            {"bin/vcgencmd": "#!/bin/sh\necho ' CORE_A current(7)=2.00A\n CORE_V volt(15)=0.80V'"},
            "the PMIC's rails",
            1.6,
        ),
    ],
    ids=["JetPack 4", "no input rail", "a rail that is off", "a name used twice", "Pi 5"],
)
def test_each_kind_of_power_sensor(board_files, files, source, watts):
    board_files(files)
    meter = power.find_meter()
    assert (meter.source, meter.read()) == (source, pytest.approx(watts))


@pytest.mark.parametrize(
    "files",
    [
        rails(("GPU", 12000, 500), ("CPU", 12000, "")),
        rails(("GPU", 12000, 500), ("CPU", 12000, -250)),
        rails(("", 5000, 800), ("VDD_SOC", 5000, 300)),
        rails(("GPU", 12000, 500)) | {"sys/bus/i2c/drivers/ina3221/1-0041/name": "ina3221"},
    ],
    ids=["a current", "a reversed current", "a name", "a second chip"],
)
def test_what_cannot_be_read_leaves_the_sum_unknown(board_files, files):
    board_files(files)
    assert power.find_meter() is None and power.has_unreadable_sensors()


@pytest.mark.parametrize(
    ("settings", "time_constant_s"),
    [
        ({"samples": 512, "update_interval": 430}, 0.43),
        ({"samples": 512, "update_interval": 1}, 0.43),
        ({"samples": 512, "update_interval": 0}, 0.143),
        ({"samples": 64, "update_interval": 7}, 0.422),
        ({}, 0.422),
    ],
    ids=["older kernel", "newer kernel", "one channel", "slow passes", "not stated"],
)
def test_the_wait_outlasts_the_sensors_running_average(board_files, settings, time_constant_s):
    board_files(rails(("VDD_IN", 5000, 800)) | {f"{HWMON}/{k}": v for k, v in settings.items()})
    waits = power.find_meter().lag_s / time_constant_s
    missed = (math.exp(-waits) - math.exp(-2 * waits)) / waits  # of a step, while it is read
    assert missed < 0.02 and waits < 6


def test_clusters_are_in_order_and_those_that_are_off_are_left_out(board_files):
    for first, cores in {0: "0 1", 2: "2 3", 4: "", 10: "10 11"}.items():
        policy = f"sys/devices/system/cpu/cpufreq/policy{first}"
        board_files({f"{policy}/affected_cpus": cores, f"{policy}/scaling_cur_freq": 1000 + first})
    assert [clock["khz"] for clock in condition.snapshot()["clocks"]] == [1000, 1002, 1010]


def test_power_is_read_while_the_step_runs_and_only_after_the_sensor_has_caught_up():
    steps = []
    meter = power.Meter("rail", lambda: 7.0 if steps and time.monotonic() > ready else 1.0, 0.05)
    ready = time.monotonic() + meter.lag_s
    assert meter.watts_during(lambda: steps.append(time.sleep(0.001))) == 7


def test_a_pis_flags_and_sensors_that_are_off(board_files):
    zones = {"thermal_zone0": ("soc", "52000"), "thermal_zone1": ("cpu-thermal", "-256000")}
    board_files(
        {"bin/vcgencmd": "#!/bin/sh\necho throttled=0x50001"}
        | {f"sys/class/thermal/{zone}/type": kind for zone, (kind, _) in zones.items()}
        | {f"sys/class/thermal/{zone}/temp": reading for zone, (_, reading) in zones.items()}
    )
    found = condition.snapshot()
    assert (found["temperature_c"], found["slowed_by"]) == (52, ["under-voltage"])
    assert [name for name, count in found["events"].items() if count] == [
        "under-voltage",
        "throttling",
    ]


def test_a_sensor_that_hangs_is_unknown(monkeypatch):
    monkeypatch.setattr(sensors, "_PATIENCE_S", 0.05)
    os.mkfifo("temp")
    assert sensors.number(str(Path("temp").absolute())) is None
    Path("temp").write_text("1")  # Lets the reader go.


@pytest.fixture
def files(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    return store.Store()


def send(files, *contents):
    by_digest = {hashlib.sha256(content).hexdigest(): content for content in contents}
    missing = files.make_room({digest: len(content) for digest, content in by_digest.items()})
    for digest in missing:
        files.receive(digest, len(by_digest[digest]), io.BytesIO(by_digest[digest]).read)
    time.sleep(0.02)
    return len(missing)


def test_the_store_drops_what_was_used_longest_ago(files, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 250)
    assert [send(files, letter * 100) for letter in (b"a", b"b", b"a", b"c")] == [1, 1, 0, 1]
    assert sorted(file.read_bytes()[:1] for file in files.folder.glob("files/*")) == [b"a", b"c"]


def test_a_file_that_cannot_fit_or_arrives_changed_is_not_kept(files):
    with pytest.raises(store.Fault, match="MB needed"):
        files.make_room({"huge": 10**18})
    with pytest.raises(store.Fault):
        files.receive("0" * 64, 3, io.BytesIO(b"abc").read)
    assert [path.name for path in files.folder.rglob("*")] == ["files"]


def test_the_store_is_private_even_if_it_was_open_to_all(files, tmp_path):
    write_files(files.folder, {"files/old": "sent earlier", "runtimes/one/a.py": ""})
    write_files(tmp_path, {"other": "not the store's"})
    (files.folder / "link").symlink_to(tmp_path / "other")
    for path in (files.folder, *files.folder.rglob("*")):
        path.chmod(0o755)
    send(files, b"new")
    files.lay_out({"/project/a": hashlib.sha256(b"new").hexdigest()}, "/project")
    (files.folder / "link").unlink()
    assert not [x for x in (files.folder, *files.folder.rglob("*")) if x.stat().st_mode & 0o077]
    assert (tmp_path / "other").stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("largest_copied", [100, 0])
def test_files_with_the_same_contents_are_laid_out_apart(files, monkeypatch, largest_copied):
    monkeypatch.setattr(store, "_LARGEST_COPIED", largest_copied)
    send(files, b"same")
    root = files.lay_out(
        dict.fromkeys(["/a", "/b", "/c"], hashlib.sha256(b"same").hexdigest()), "/"
    )
    for name in "ab":
        with Path(root, name).open("a") as file:
            file.write(name)
    assert [Path(root, name).read_text() for name in "abc"] == ["samea", "sameb", "same"]


def test_thread_counts_are_cases_side_by_side():
    done = command("layers", dense_chain(Path("a.tflite")), "--threads", "1,200", "--runs", "1")
    (titles,) = [line.split() for line in done.out.splitlines() if "Layer" in line]
    assert titles[-4:] == ["1", "thread", "200", "threads"] and "200 threads ran on" in done.err


@pytest.mark.parametrize(
    ("in_model", "order"), [(False, [2, "slice", 1, "slice"]), (True, [3, "slice"])]
)
def test_the_whole_model_takes_turns_with_the_profiler_or_the_slices(monkeypatch, in_model, order):
    heard, add, pace = [], rounds.Readings.add, rounds._pace
    monkeypatch.setattr(rounds, "_pace", lambda *given: {**pace(*given), "turns": 2})

    def listen(readings, number, event):
        heard.append(len(event.whole) if event.whole else "slice" if event.samples else None)
        add(readings, number, event)

    monkeypatch.setattr(rounds.Readings, "add", listen)
    file = dense_chain(Path("a.tflite"))
    (case,) = jaxprof.profile(file, runs=15, in_model=in_model, save=False).cases
    assert [kind for kind, _ in groupby(filter(None, heard))] == order * 5
    assert not in_model or case.tracing.is_paired
    assert [len(burst.samples_ms) for burst in case.whole_model.bursts] == [3] * 5


def test_evicting_the_caches_costs_as_much_as_the_model_and_not_that_for_each_op():
    megabyte = 2**20
    caches, groups, sizes = Caches(100 * megabyte), [], []
    for _ in range(300):
        sizes.append(megabyte // 3)
        if caches.is_full(sizes):
            groups.append(sizes)
            sizes = []
    assert [len(group) for group in groups] == [64] * 4
    assert caches.is_full([20 * megabyte] * 2) and Caches(0).is_full([1])


def test_each_op_of_a_group_is_called_between_two_calls_of_the_others():
    order = []
    steps = [Step(partial(order.append, f"warm {x}"), partial(order.append, x), int) for x in "ab"]
    samples = net_bursts(steps, 3, partial(order.append, "fill"))
    assert order == ["fill", "warm a", "a", "warm b", "b"] * 3 and list(map(len, samples)) == [3, 3]


@pytest.mark.parametrize(("warmup", "calls"), [(None, 200), (3, 3), (0, 0)])
def test_a_short_op_is_warmed_until_the_vector_units_are_awake(monkeypatch, warmup, calls):
    made = []
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: len(made) / 1e5))
    opened = SimpleNamespace(load_ms=1.0, second_call_ms=0.1)
    stopwatch.warm_up(lambda: made.append(1), rounds._pace(0, Sampling(warmup=warmup), opened))
    assert len(made) == calls
