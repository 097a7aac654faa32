import json
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from support.commands import (
    COMMAND,
    FUNCTION,
    FUNCTION_ARGS,
    NET,
    NET_ARGS,
    in_terminal,
    jaxprof,
    jaxprof_process,
    plain,
    write,
)

from jaxprof import load

CSV = ("--format", "csv")
QUICK = ("--runs", "5", "--device", "cpu")


@pytest.fixture(autouse=True)
def net(in_scratch_folder):
    write("net.py", NET)


def test_squeezenet_from_end_to_end():
    result = jaxprof_process("layers", "squeezenet", *QUICK)
    assert result.code == 0
    for text in ("1,248,424 parameters", "fire9/relu_expand3x3", "Sum of 65 layers", "examples/s"):
        assert text in result.out
    assert "\x1b" not in result.out + result.err and "Timing" not in result.err

    assert jaxprof("show").out == result.out
    rows = jaxprof("show", *CSV).rows
    assert sum(int(row["params"]) for row in rows) == 1_248_424
    assert sum(float(row["share"] or 0) for row in rows) == pytest.approx(1, abs=1e-4)
    by_name = {row["layer"]: row for row in rows}
    assert by_name["relu_conv10"]["fused_into"] == "conv10"
    assert by_name["relu_conv10"]["in_model_ms"] == by_name["conv10"]["fused_into"] == ""
    assert [row["layer"] for row in rows[65:]] == ["(layout)", "(other)", "(idle)", "(call)"]
    assert by_name["(other)"]["in_model_ms"] == "0"
    for row in rows[:65]:
        ordered = [float(row[f"{name}_ms"]) for name in ("min", "p50", "p90", "p99", "max")]
        assert ordered == sorted(ordered) and row["alone_ms"] == row["p50_ms"]
        assert all(float(row[name]) > 0 for name in ("mean_ms", "compile_ms", "first_call_ms"))
    blocks = [row["layer"] for row in jaxprof("show", "--depth", "1", *CSV).rows]
    assert blocks[:5] == ["conv1", "relu_conv1", "pool1", "fire2", "fire3"]


def test_json_is_the_saved_run_and_opens_as_one():
    assert jaxprof("layers", *NET_ARGS, *QUICK, "-o", "run.json").out == ""
    assert load("run.json") == load()
    assert json.loads(Path("run.json").read_text())["command"][:3] == [
        "jaxprof",
        "layers",
        "net.py:Net",
    ]
    assert jaxprof("show", "run.json").out == jaxprof("show").out


def test_runs_lists_newest_first_and_passes_over_a_damaged_one():
    for batch in "123":
        jaxprof("layers", *NET_ARGS, *QUICK, "--batch", batch, "--logdir", "logs")
    jaxprof("layers", *NET_ARGS, *QUICK, "--no-save", "--logdir", "logs")
    sorted(Path("logs").rglob("profile.json"))[1].write_text('{"format_ver')
    result = jaxprof("runs", "--logdir", "logs", *CSV)
    assert [row["batch"] for row in result.rows] == ["3", "1"]
    assert "not valid JSON" in result.err
    assert not Path("traces").exists()


def test_lists_make_cases():
    rows = jaxprof("layers", *NET_ARGS, *QUICK, "--batch", "1,4", "--size", "8,6x10", *CSV).rows
    cases = {(row["case"], row["batch"], row["size"]) for row in rows}
    assert cases == {("0", "1", "8x8"), ("1", "1", "6x10"), ("2", "4", "8x8"), ("3", "4", "6x10")}


def test_summary_measures_and_saves_nothing():
    rows = jaxprof("summary", *NET_ARGS, "--arg", "width=6", "--call-arg", "train=true", *CSV).rows
    assert [(row["layer"], row["params"]) for row in rows] == [
        ("conv", "168"),
        ("relu", "0"),
        ("drop", "0"),
        ("mean", "0"),
        ("head", "14"),
    ]
    assert {row["alone_ms"] + row["model_ms"] + row["device"] for row in rows} == {""}
    assert not Path("traces").exists()


@pytest.mark.parametrize("command", ["models", "runs", "doctor", "show", "summary"])
@pytest.mark.parametrize("format", ["table", "csv", "json", "md"])
def test_every_table_has_every_format(command, format):
    if command in ("runs", "show"):
        jaxprof("layers", *NET_ARGS, "--runs", "1")
    arguments = NET_ARGS if command == "summary" else []
    assert jaxprof(command, *arguments, "--format", format, "-o", "out").code == 0
    text = Path("out").read_text()
    expected = {"models": "squeezenet", "doctor": "flax"}.get(command, "8x8")
    assert expected in text
    assert {"table": "───", "csv": ",", "json": '": ', "md": "| :--- |"}[format] in text
    if format == "json":
        assert json.loads(text)


def test_a_model_imports_its_neighbours_and_its_prints_stay_out_of_the_results():
    write("project/pkg/__init__.py", "")
    write("project/pkg/blocks.py", NET)
    write("project/pkg/sizes.py", "WIDTH = 5")
    write(
        "project/pkg/model.py",
        "import argparse, numpy as np\n"
        "from .blocks import Net\n"
        "argparse.ArgumentParser().parse_args()\n"
        "def make(batch=1):\n"
        "    import sizes\n"
        "    print('building')\n"
        "    return Net(sizes.WIDTH), np.ones((batch, 8, 8, 3), 'float32')\n",
    )
    path = list(sys.path)
    result = jaxprof("summary", "project/pkg/model.py:make", "--arg", "batch=2", *CSV)
    assert result.rows[0]["output_shapes"] == "2x8x8x5"
    assert "building" in result.err
    assert sys.path == path


@pytest.mark.parametrize("init", ["from .model import Wide", None], ids=["re-export", "no-init"])
def test_a_file_in_a_package_with_relative_imports(init):
    if init:
        write("src/nets/__init__.py", init)
    write("src/nets/blocks.py", NET)
    write("src/nets/model.py", "from .blocks import Net\nWide = Net(9)")
    result = jaxprof("summary", "src/nets/model.py:Wide", "--input", "1x8x8x3", *CSV)
    assert result.rows[0]["output_shapes"] == "1x8x8x9"


def test_a_module_name_and_real_data():
    np.save("x.npy", np.ones((3, 8, 8, 3)))
    assert jaxprof("layers", "net:Net", "--input", "x.npy", *QUICK, *CSV).rows[0]["batch"] == "3"


def test_a_file_may_share_its_name_with_a_standard_module():
    write("random.py", NET)
    assert jaxprof("summary", "random.py:Net", "--input", "1x8x8x3").code == 0
    assert hasattr(sys.modules["random"], "shuffle")


@pytest.mark.parametrize("command", ["--help", "show", "runs", "models"])
def test_reading_commands_import_neither_jax_nor_numpy(command):
    jaxprof("layers", *NET_ARGS, "--runs", "1")
    result = jaxprof_process(command, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.code == 0 and "jaxprof.cli.commands" in imported
    assert not imported & {"jax", "numpy", "flax"}


def test_a_terminal_gets_a_progress_bar_and_a_table_that_fits():
    code, drawn = in_terminal("layers", *NET_ARGS, *QUICK, columns=70)
    assert code == 0 and "Compiling" in drawn and "Timing" in drawn
    table = plain(drawn[drawn.index("net.py:Net") :])
    assert "█" in table and max(map(len, table.splitlines())) <= 70


def test_a_pipe_from_a_terminal_gets_its_width_and_no_colour():
    jaxprof("layers", *NET_ARGS, *QUICK)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (50, 70))
    # pytest imports readline, which exports a COLUMNS that `os.environ` does not have.
    out = subprocess.check_output([*COMMAND, "show"], stderr=terminal, text=True, env=os.environ)
    os.close(screen), os.close(terminal)
    assert "\x1b" not in out and max(map(len, out.splitlines())) <= 70


def test_ctrl_c_keeps_what_was_measured():
    interrupt = (r"Timing[^%]* [1-9]%", lambda process: process.send_signal(signal.SIGINT))
    write("net.py", FUNCTION)
    code, drawn = in_terminal(
        "layers", *FUNCTION_ARGS, "--runs", "20000", columns=100, when_shown=interrupt
    )
    assert code == 130 and "Traceback" not in drawn
    assert "(partial run)" in drawn and load().id in drawn
    assert load().partial and 0 < load().rows[0].alone.samples < 20000
    assert "(partial)" in jaxprof("runs").out


def test_an_ascii_stream_and_a_closed_pipe():
    jaxprof("layers", *NET_ARGS, *QUICK)
    result = jaxprof_process("show", PYTHONIOENCODING="ascii")
    assert result.code == 0 and " us" in result.out and "\\" not in result.out + result.err

    read, closed = os.pipe()
    os.close(read)
    done = subprocess.run([*COMMAND, "models"], stdout=closed, stderr=subprocess.PIPE)
    os.close(closed)
    assert (done.returncode, done.stderr) == (0, b"")
