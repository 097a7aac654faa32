"""Signals, failed writes and closed streams, with real processes."""

import os
import shlex
import signal
import stat
import subprocess
import threading
from pathlib import Path

import pytest
from support.commands import COMMAND, FUNCTION, FUNCTION_ARGS, in_terminal, write
from support.commands import jaxprof as command
from support.runs import named_run, noisy_run, saved
from support.tflite_models import dense_chain

import jaxprof

pytestmark = pytest.mark.one_python


def shell(line):
    """`jaxprof` is the command, and the exit code is its own even in a pipe."""
    script = f'jaxprof() {{ {shlex.join(COMMAND)} "$@"; }}; set -o pipefail; {line}'
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "shown", "number"),
    [
        ([*FUNCTION_ARGS, "--runs=20000"], r"Timing[^%]* [1-9]%", signal.SIGTERM),
        (["a.tflite", "--runs=20000"], r"Timing[^%]* [1-9]%", signal.SIGHUP),
        (["a.tflite", "--runs=20000", "--repeat=2"], r"Timing[^%]* [1-9]%", signal.SIGTERM),
    ],
    ids=["xla", "tflite", "repeat"],
)
def test_a_signal_to_end_saves_a_partial_run(arguments, shown, number, monkeypatch):
    def end(process):
        process.send_signal(number)
        process.send_signal(number)  # as `timeout` does

    write("net.py", FUNCTION), dense_chain(Path("a.tflite")), Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("temporary").absolute()))
    code, drawn = in_terminal("layers", *arguments, columns=100, when_shown=(shown, end))
    assert code == 128 + number and "Traceback" not in drawn and "(partial run)" in drawn
    assert jaxprof.load().partial and jaxprof.load().rows[0].alone_ms
    assert not any(Path("temporary").iterdir())


def test_a_program_that_calls_profile_saves_and_then_ends_as_the_signal_asks(toy):
    toy.before = lambda spec, case: case.batch == 2 and signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit) as end:
        jaxprof.profile("tinyyolo", size=32, batch=[1, 2])
    assert end.value.code == 143 and jaxprof.load().partial
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.fixture
def run():
    return saved(named_run(*map(str, range(200))), "run.json")


@pytest.mark.parametrize("words", ["show --format=json", "report", "compare run.json --format=csv"])
def test_a_failed_write_leaves_the_file_that_was_there_and_no_draft(run, words):
    write("out/baseline", "earlier")
    for name in ("baseline", "new"):
        done = shell(f"ulimit -f 8; jaxprof {words} {run} -o out/{name}")
        assert done.returncode == 3 and "File too large" in done.stderr
    assert {file.name: file.read_text() for file in Path("out").iterdir()} == {
        "baseline": "earlier"
    }


def test_a_replaced_file_keeps_its_link_and_its_permissions(run):
    write("kept/table.csv", "earlier"), Path("kept/table.csv").chmod(0o640)
    Path("link.csv").symlink_to("kept/table.csv")
    assert command("show", run, "-o", "link.csv").code == 0
    assert Path("link.csv").is_symlink() and "alone_ms" in Path("kept/table.csv").read_text()
    assert stat.S_IMODE(Path("link.csv").stat().st_mode) == 0o640


def test_pipes_and_devices_are_written_to_and_not_replaced(run):
    table, got = command("show", run, "--format=csv").out, []
    os.mkfifo("pipe")
    reader = threading.Thread(target=lambda: got.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    assert command("show", run, "--format=csv", "-o", "pipe").code == 0
    reader.join()
    assert got == [table] and Path("pipe").is_fifo()
    show = f"jaxprof show {run} --format=csv -o"
    assert shell(f"{show} /dev/stdout | cat; {show} >(cat)").stdout == 2 * table
    shell(f"(echo first; {show} /dev/stdout) > log")
    assert Path("log").read_text() == f"first\n{table}"


@pytest.mark.parametrize("output", ["2>&1 | true", ">/dev/full 2>&1", ">&- 2>&-", "-o /dev/full"])
def test_a_closed_or_full_output_never_changes_a_verdict(output):
    saved(noisy_run({"a": 5, "b": 5}), "a.json"), saved(noisy_run({"a": 50, "b": 5}), "slow.json")
    for candidate, verdict in (("a.json", 0), ("slow.json", 1)):
        done = shell(f"jaxprof compare a.json {candidate} --fail-above 10% {output}")
        assert done.returncode == verdict and "Traceback" not in done.stderr


@pytest.mark.parametrize("words", ["show run.json", "--help"])
@pytest.mark.parametrize(("output", "cause"), [(">&-", "closed"), (">/dev/full", "No space")])
def test_output_that_is_lost_is_an_error_with_no_traceback(run, words, output, cause):
    done = shell(f"jaxprof {words} {output}")
    assert done.returncode == 3 and cause in done.stderr and "Traceback" not in done.stderr
