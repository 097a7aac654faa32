"""Sustained runs through a real sshd."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.boards import INA, POLICY, wait_for, write_files
from support.commands import COMMAND, FUNCTION, FUNCTION_ARGS, write
from support.commands import jaxprof as command
from support.tflite_models import dense_chain

from jaxprof import load
from jaxprof.backends.sustained import SustainedLog

pytestmark = pytest.mark.one_python
ZONE, COOLING = (
    f"sys/class/thermal/{x}" for x in ("thermal_zone0/temp", "cooling_device0/cur_state")
)


def test_a_jetson_heats_up_throttles_and_misses_deadlines(jetson, tmp_path, monkeypatch):
    add, read = SustainedLog.add, []

    def watching(log, window, readings):
        read.extend(readings := list(readings))
        add(log, window, readings)

    def heat():
        worker = wait_for(lambda: jetson.agents()[1:])[0]
        wait_for(lambda: any(each.at_s > 0.4 for each in read))
        write_files(jetson.root, {COOLING: 3})
        write_files(jetson.root, {ZONE: 97000, f"{INA}/curr1_input": 500})
        write_files(jetson.root, {f"{POLICY}/scaling_{x}_freq": 500000 for x in ("cur", "max")})
        os.kill(worker, signal.SIGSTOP)
        time.sleep(0.3)
        os.kill(worker, signal.SIGCONT)

    monkeypatch.setattr(SustainedLog, "add", watching)
    write_files(jetson.root, {"proc/meminfo": "MemTotal: 400000 kB\nMemAvailable: 300000 kB"})
    options = ["--runs=5", "--rate=30", "--duration=4s", "--budget=100ms"]
    with ThreadPoolExecutor() as pool:
        heating = pool.submit(heat)
        done = command("layers", dense_chain(tmp_path / "a.tflite", 1), *jetson.options, *options)
        heating.result()
    assert done.code == 1 and "and the budget is 100 ms" in done.err, done.err
    (case,) = load().cases
    found = case.sustained
    assert found.calls.samples + found.dropped == 120 and found.missed >= found.dropped >= 7
    assert found.throttling.began_s > 0 and found.throttling.before.samples
    assert "thermal throttling (cpu-balanced)" in found.throttling.causes
    states = {(x.clock_mhz, x.temperature_c, x.watts, x.is_throttled) for x in found.periods}
    assert {(921.6, 41.5, 4, False), (500, 97, 2.5, True)} <= states
    assert found.aftermath.model_after_ms > 0 and any(x.memory_bytes for x in found.periods)
    assert "41.5 °C to 97.0 °C" in done.out and "Power is from VDD_IN" in done.out
    assert (case.device_memory.usable, case.device_memory.total) == (307_200_000, 409_600_000)


@pytest.mark.parametrize(
    ("place", "ending"),
    [("board", "link"), ("board", "Ctrl-C"), ("server", "link"), ("server", "Ctrl-C")],
)
def test_a_run_that_is_cut_short_keeps_what_it_has(board, model, place, ending):
    spy = (
        "from jaxprof.cli import main\n"
        "from jaxprof.backends.sustained import SustainedLog as Log\n"
        "from jaxprof.backends.tflite.timing import peak_kernels as peaks\n"
        "add, peaks._COMPUTE_S, peaks._MEMORY_S = Log.add, 0, 0\n"
        "Log.add = lambda *news: (add(*news), open('begun', 'w').close())\n"
        "main()"
    )
    write("net.py", FUNCTION)
    what = [model, *board.options] if place == "board" else [*FUNCTION_ARGS, *board.become_server()]
    arguments = [COMMAND[0], "-c", spy, "layers", *what, "--runs=1", "--rate=50"]
    pipe = subprocess.PIPE
    with subprocess.Popen(arguments, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            wait_for(lambda: Path("begun").exists() or process.poll() is not None, 120)
            if ending == "link":
                os.kill(board.connection(), signal.SIGKILL)
            else:
                process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=40)
        finally:
            process.kill()
    assert process.returncode == (3 if ending == "link" else 130) and "Traceback" not in err, err
    run = load()
    found = run.cases[0].sustained
    assert run.partial and run.cases[0].model_ms and "cut short after" in out
    assert found.calls.samples and found.periods and found.no_sensors is None
