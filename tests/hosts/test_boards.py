"""The whole path, through a real sshd. The Jetson is a real ARM Python and runtime under qemu."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.boards import INA, POLICY, part, software_gpu, wait_for, write_files
from support.commands import COMMAND, write
from support.commands import jaxprof as command
from support.tflite_models import SMALL, SMALL_ARGS, dense_chain
from xprof.convert import raw_to_tool_data

from jaxprof import load
from jaxprof.backends.tflite.timing import wheels
from jaxprof.hosts.replies import Platform

ONCE = ["--runs", "1"]


def test_a_flax_model_gives_one_table_for_the_host_and_a_jetson(jetson):
    write("small.py", SMALL)
    devices = ["--device", "cpu", "--device", "tflite", *jetson.options]
    done = command("layers", *SMALL_ARGS, *devices, "--runs", "2")
    assert done.code == 0, done.err
    run = load()
    host, here, board = run.cases
    names = [[row.layer for row in case.rows if row.is_layer] for case in run.cases]
    assert names[0] == names[1] == names[2] and not run.partial
    assert (board.device, board.location, board.runtime) == ("ssh://jetson", "jetson", "tflite")
    assert all(0 < row.error < 1e-5 for row in board.rows)
    assert {row.ran_by for row in board.rows if row.alone_ms} == {"xnnpack"}

    (titles,) = [line.split() for line in done.out.splitlines() if "Layer" in line]
    assert titles[-5:] == ["cpu", "tflite", "jetson", "jetson", "energy"]
    assert "tflite-runtime 2.14.0 on the ARM CPU" in done.out
    assert vars(board.board) | {"cores": None, "os": None, "python": None} == {
        **{"machine": "aarch64", "python": None, "os": None, "cores": None},
        **{"model": "NVIDIA Jetson Nano Developer Kit", "cpu": "4x Cortex-A57", "power_mode": "5W"},
        **{"governor": "schedutil", "clocks_mhz": [921.6], "most_clocks_mhz": [1479]},
        **{"temperature_before_c": 41.5, "temperature_after_c": 41.5, "throttled": False},
    }
    assert board.board.os.startswith("Ubuntu 20.04.6 LTS, L4T 35.4.1")
    assert (board.power.source, board.power.idle_w, board.power.model_w) == ("VDD_IN", 4, 4)
    assert board.energy_mj == 4 * board.model_ms
    assert (
        board.rows[0].energy_mj == 4 * board.rows[0].alone_ms and not board.rows[0].watts_estimated
    )
    assert (jetson.folder / "zone-was-read").exists()
    assert here.tracing and not board.tracing
    assert "There are no in-model times: tflite-runtime 2.14.0 has no profiler" in board.notes[0]
    assert host.power is None and here.board.machine == os.uname().machine

    (trace,) = Path("traces").rglob("case2-*.xplane.pb")
    stats, _ = raw_to_tool_data.xspace_to_tool_data(
        [str(trace)], "framework_op_stats", {"use_saved_result": False}
    )
    cells = [[cell["v"] for cell in row["c"]] for row in json.loads(stats)[0]["rows"]]
    times = {name: us / 1000 for _, _, _, name, _, us, *_ in cells if name != "IDLE"}
    assert times == pytest.approx({r.layer: r.alone_ms for r in board.rows if r.alone_ms}, rel=1e-3)


@pytest.mark.one_python
def test_int8_on_a_jetson_that_heats_up_and_throttles(jetson):
    write("small.py", SMALL)
    write_files(jetson.root, {"sys/class/thermal/thermal_zone0/temp": "-5500"})
    (jetson.root / INA / "curr1_input").write_text("not a number")

    def heat():
        worker = wait_for(lambda: jetson.agents()[1:])[0]
        wait_for(lambda: str(jetson.store / "files") in Path(f"/proc/{worker}/maps").read_text())
        changes = {"thermal_zone0/temp": "97000", "cooling_device0/cur_state": "3"}
        write_files(jetson.root / "sys/class/thermal", changes)
        write_files(jetson.root, {f"{POLICY}/scaling_max_freq": "500000"})

    with ThreadPoolExecutor() as pool:
        heating = pool.submit(heat)
        done = command("layers", *SMALL_ARGS, *jetson.options, "--quantize", "int8", "--runs", "5")
        heating.result()
    assert "throttled during the run, by thermal throttling (cpu-balanced), a lowered" in done.err
    assert (
        "-5.5 °C before, 97.0 °C after" in done.out and "no power sensor could be read" in done.out
    )
    (case,) = load().cases
    assert case.board.throttled and case.power is None and case.rows[0].watts is None
    assert case.rows[0].ran_by == "builtin"  # This runtime does not give int8 to XNNPACK.
    assert 1e-3 < case.rows[0].error < 0.1


@pytest.mark.one_python
def test_a_bare_arm_board_is_set_up_with_no_pip_and_then_cleaned(new_board, model, no_index):
    board = new_board()
    board.become_jetson(libraries=None)
    (board.root / INA / "curr1_input").unlink()
    report = command("doctor", board.url, *board.options[2:])
    assert report.code == 0 and "The first run will set one up" in report.out
    assert "Jetson Nano" in report.out and not board.store.exists()

    done = command("layers", model, *board.options, *ONCE)
    assert done.code == 0 and "ai-edge-litert 2.3.0 on the ARM CPU" in done.out, done.err
    cleaned = command("clean", board.url, *board.options[2:])
    assert cleaned.code == 0 and " MB from " in cleaned.out
    assert [path for path in board.home.rglob("*") if path.is_file()] == []


@pytest.mark.one_python
def test_the_profiler_runs_on_a_cortex_a72_which_is_too_old_for_the_gpu(new_board, model):
    board = new_board()
    board.become_jetson("arm-litert", cpu="cortex-a72")
    options = ["--runs", "2", "--threads", "2", "--no-alone"]
    done = command("layers", model, *board.options, *options)
    assert done.code == 0 and "In model" in done.out, done.err
    (case,) = load().cases
    assert [row.layer for row in case.rows] == ["dense0", "dense1", "dense2", "(call)"]
    assert all(row.in_model_ms > 0 and row.alone_ms is None for row in case.rows)
    assert case.rows[0].kernels[0].device_kernels[-1].startswith("Fully Connected")
    assert case.rows[0].energy_mj == 4 * case.rows[0].in_model_ms

    refused = command("layers", model, *board.options, "--accelerator", "gpu")
    assert refused.code == 2 and "too old for LiteRT's GPU accelerator" in refused.err


def test_a_bare_board_is_given_the_gpus_runtime_and_doctor_follows(board, model, no_index):
    board.use_python(part("python3.11"), "-S", **software_gpu())
    before = command("doctor", *board.options[1:], "--format", "csv")
    assert before.code == 0 and "(software). The first run with --accelerator gpu" in before.out
    assert not board.store.exists()
    done = command("layers", model, *board.options, *ONCE, "--accelerator", "gpu")
    assert done.code == 0 and "ai-edge-litert 2.4.1 on the software adapter" in done.out, done.err
    after = command("doctor", *board.options[1:], "--format", "csv")
    assert "(software), with ai-edge-litert 2.4.1" in after.out


def test_a_board_whose_runtime_is_too_old_for_the_gpu_is_told_so(board, model):
    board.use_bare_python("3.8", "2.13")
    done = command("layers", model, *board.options, "--accelerator", "cpu,gpu")
    assert (done.code, done.out) == (2, "") and "The GPU needs ai-edge-litert 2.4.1" in done.err


@pytest.mark.parametrize("call", [1, 3])
def test_a_crash_in_the_profiler_costs_only_its_column(board, model, call):
    hook = f"""
import ctypes, os, sys
calls = []
def watch(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] == "LiteRtStartProfiler":
        vars(arguments[0])["LiteRtStopProfiler"] = stop
        vars(arguments[0])["real"] = arguments[0]["LiteRtStopProfiler"]
        calls.append(arguments[0])
def stop(profiler):
    calls.append(calls[0])
    return ctypes.string_at(1, 1) if len(calls) > {call} else calls[0].real(profiler)
sys.addaudithook(watch)"""
    write_files(board.folder, {"site/sitecustomize.py": hook})
    board.use_python(sys.executable, PYTHONPATH=board.folder / "site")
    done = command("layers", model, *board.options, "--runs", "3", "--no-alone")
    assert done.code == 0 and "crashed with the profiler on (SIGSEGV)" in done.err, done.err
    run = load()
    assert not (run.partial or run.cases[0].tracing)
    assert [row.alone.samples for row in run.rows] == [3, 3, 3]


def test_the_oldest_python_with_a_wheel_is_set_up_once(board, model, no_index, monkeypatch):
    board.use_bare_python("3.7")
    heard = board.keep_input()
    first = command("layers", model, *board.options, *ONCE)
    assert first.code == 0 and "tflite-runtime 2.11.0 on the CPU · Python 3.7" in first.out, (
        first.err
    )
    assert heard.stat().st_size > 10**7

    monkeypatch.setenv("PIP_FIND_LINKS", "nowhere")
    monkeypatch.setenv("JAXPROF_CACHE_DIR", "another")
    assert command("layers", model, *board.options, *ONCE).code == 0
    assert heard.stat().st_size < 100_000


def test_a_runtime_that_is_there_is_used_and_only_a_changed_model_is_sent(board, tmp_path):
    board.use_bare_python("3.8", "2.13")
    heard, sent = board.keep_input(), []
    for layers in (2, 2, 3):
        done = command(
            "layers", dense_chain(tmp_path / "a.tflite", layers, 512), *board.options, *ONCE
        )
        assert "tflite-runtime 2.13.0" in done.out, done.err
        sent.append(heard.stat().st_size)
    assert sent[1] < 100_000 and sent[0] > 10**6 < sent[2] < 1.5 * 10**6  # The weights go once.
    assert not (board.store / "runtimes").exists()


@pytest.mark.one_python
def test_tflite_runtime_refuses_the_quantised_dense_layers_that_it_would_get_wrong(board):
    write("small.py", SMALL)
    board.use_bare_python("3.8", "2.13")
    done = command("layers", *SMALL_ARGS, *board.options, *ONCE, "--quantize", "dynamic")
    assert done.code == 2 and "is too old for FULLY_CONNECTED with quantised" in done.err
    assert "--quantize int8 or fp16" in done.err


def test_a_broken_runtime_on_the_board_is_named_and_left_as_it_is(board, model, no_index):
    write_files(board.folder, {"site/tflite_runtime/interpreter.py": "import os; os.abort()"})
    write_files(board.folder, {"site/tflite_runtime/__init__.py": "", "site/numpy.py": ""})
    board.use_python(part("python3.7"), "-S", PYTHONPATH=board.folder / "site")
    done = command("layers", model, *board.options, *ONCE)
    assert done.code == 0 and "tflite_runtime does not import: SIGABRT" in done.out, done.err
    assert "tflite-runtime 2.11.0" in done.out


def test_a_runtime_that_takes_no_threads_is_passed_over(board):
    old = "class Interpreter:\n    def __init__(self, model_path=None, model_content=None): pass"
    write_files(board.folder, {"site/tflite_runtime/interpreter.py": old})
    board.use_python(part("python3.7"), "-S", PYTHONPATH=board.folder / "site")
    write_files(board.folder, {"site/numpy.py": "__version__ = '1.19.5'"})
    assert "it is too old" in command("doctor", *board.options[1:]).out


def test_a_python_without_ctypes_is_told_so_with_no_traceback(board, model):
    write_files(
        board.folder, {"site/sitecustomize.py": "import sys; sys.modules['_ctypes'] = None"}
    )
    board.use_python(sys.executable, PYTHONPATH=board.folder / "site")
    done = command("layers", model, *board.options, "--accelerator", "gpu")
    assert done.code == 2 and "it has no ctypes" in done.err


def test_python_3_6_runs_the_agent_and_is_told_what_to_install(board, model):
    board.use_bare_python("3.6", "numpy-3.6")
    done = command("layers", model, *board.options)
    assert done.code == 2 and "no wheel fits its Python 3.6" in done.err
    assert "sudo apt install python3.8" in done.err and "--board-python python3.8" in done.err

    board.use_bare_python("3.8", "2.13", name="python3.8")
    assert command("layers", model, *board.options, *ONCE, "--board-python", "python3.8").code == 0


@pytest.mark.parametrize(
    ("machine", "python", "glibc", "has_numpy", "expected"),
    [
        ("aarch64", "3.8.10", "2.31", False, ["tflite-runtime==2.13.0 numpy<2"]),  # JetPack 5
        ("aarch64", "3.8.0", "2.27", False, ["tflite-runtime==2.13.0 numpy<2"]),  # JetPack 4
        ("aarch64", "3.13.5", "2.41", False, ["ai-edge-litert==2.3.0 numpy"]),
        ("armv7l", "3.11.2", "2.36", True, ["tflite-runtime==2.14.0"]),
        ("armv7l", "3.11.2", "2.36", False, "sudo apt install python3-numpy"),
        ("armv7l", "3.13.5", "2.41", True, "--board-python python3.10"),
        ("aarch64", "3.11.9", "2.31", False, "--board-python python3.10"),
        ("aarch64", "3.11.9", None, False, "from source"),  # musl
        ("../../x", "3.11.9", "2.36", True, "from source"),
    ],
)
def test_which_wheels_fit_or_what_to_install(machine, python, glibc, has_numpy, expected):
    platform = Platform(machine, python, glibc)
    found = [" ".join(each.requirements) for each in wheels.fitting(platform, has_numpy)]
    assert found == expected or (
        not found and expected in wheels.what_to_install(platform, has_numpy)
    )


def test_a_user_a_port_and_a_jump_host_go_through_the_users_config(new_board, model):
    gate, board = new_board("gate"), new_board()
    with board.config.open("a") as config:
        config.write("\nHost board\nProxyJump gate\nRequestTTY force\nRemoteCommand exit 9\n")
    address = f"ssh://board@board:{board.port}"
    done = command("layers", model, "--device", address, *board.options[2:], *ONCE)
    assert done.code == 0 and address in done.out, done.err
    assert "Accepted publickey" in (gate.folder / "log").read_text()


def test_what_a_login_prints_and_files_in_the_home_folder_do_not_matter(board, model):
    noise = "printf 'Welcome \\377\\n{\"done\": 1}\\nno newline'; echo locale >&2"
    board.use_python(part("python3.8"), "-S", before=noise, PYTHONPATH=part("2.13"))
    write_files(board.home, {"json.py": "raise SystemExit", "numpy.py": "raise SystemExit"})
    assert command("layers", model, *board.options, *ONCE).code == 0


def test_names_and_paths_never_reach_a_shell(board, tmp_path):
    trap = "$(echo >pwned);`echo >pwned`'\"\x1b[2J"
    file = dense_chain(tmp_path / f"{trap}.tflite", name=trap.replace(";", "") + "{}")
    done = command("layers", file, *board.options, *ONCE)
    assert done.code == 0 and "$(echo >pwned)" in done.out and "\x1b" not in done.out + done.err
    for option in ("--board-python", "--delegate"):
        done = command("layers", file, *board.options, option, trap.partition("\x1b")[0])
        assert done.code == 2 and "$(echo >pwned)" in done.err
    assert not list(tmp_path.rglob("pwned"))


def test_boards_run_at_once_and_one_that_fails_costs_the_others_nothing(new_board, model):
    first, broken, second = map(new_board, ("first", "broken", "second"))
    (broken.folder / "bin" / "python3").unlink()
    # Each holds its runtime back until the other has begun to import its own.
    for board, other in ((first, second), (second, first)):
        hook = f"""
import os, sys, time
class Meet:
    def find_spec(self, name, *_):
        if name == "tflite_runtime.interpreter":
            open({str(board.folder / "here")!r}, "w").close()
            for _ in range(200):
                if os.path.exists({str(other.folder / "here")!r}):
                    return
                time.sleep(0.1)
            os.abort()
sys.meta_path.insert(0, Meet())"""
        write_files(board.folder, {"site/sitecustomize.py": hook})
        board.use_python(part("python3.8"), PYTHONPATH=f"{board.folder}/site:{part('2.13')}")
    devices = [word for board in (first, broken, second) for word in board.options]
    done = command("layers", model, *devices, *ONCE)
    assert done.code == 2 and "ssh://broken has no Python" in done.err
    assert "(partial run)" in done.out and "does not import" not in done.out
    assert [case.device for case in load().cases] == ["ssh://first", "ssh://second"]


def test_a_second_run_waits_for_the_first(board, model):
    def start(*options):
        arguments = [*COMMAND, "layers", model, *board.options, *options]
        return subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def locks():
        inode = f":{(board.folder / 'lock').stat().st_ino} "
        return [line for line in Path("/proc/locks").read_text().splitlines() if inode in line]

    first = start("--runs", "100000000", "--no-save")
    try:
        wait_for(lambda: (board.folder / "lock").exists() and locks())
        second = start(*ONCE)
        wait_for(lambda: any("->" in line for line in locks()))
        assert "Another run is measuring there" in command("doctor", *board.options[1:]).out
        assert second.poll() is None and not list(Path().rglob("profile.json"))
    finally:
        first.kill()
        first.wait()
    assert second.wait(60) == 0 and not load().partial
