"""`--repeat`, with real processes."""

import signal

import pytest
from support.commands import FUNCTION, FUNCTION_ARGS, in_terminal, jaxprof_process, write

import jaxprof

pytestmark = pytest.mark.one_python


def test_each_process_is_fresh_and_their_samples_are_kept_apart():
    write("net.py", FUNCTION + "\nimport os\nprint('built in', os.getpid())")
    done = jaxprof_process("layers", *FUNCTION_ARGS, "--repeat", "3", "--runs", "5")
    assert done.code == 0 and "15 samples from 3 processes" in done.out
    assert len({line for line in done.err.splitlines() if line.startswith("built in")}) == 3
    run = jaxprof.load()
    assert not run.partial and run.cases[0].calibration.processes == 3
    assert {row.alone.processes for row in run.rows if row.is_layer} == {3}
    for row in (row for row in run.rows if row.is_layer):
        assert sum(k.time_ms for k in row.kernels) == pytest.approx(row.in_model_ms or 0, abs=1e-4)
    assert "spread between processes" in jaxprof.compare(run, run).render()


def test_a_processs_error_is_the_commands():
    done = jaxprof_process("layers", "missing.py:Net", "--repeat", "2")
    assert done.code == 2 and done.err.count("error:") == 1 and "missing.py" in done.err
    with pytest.raises(jaxprof.JaxprofError, match="needs the model's name"):
        jaxprof.profile(lambda x: x, 1.0, repeat=2)


def test_ctrl_c_keeps_the_processes_that_finished():
    write("net.py", FUNCTION)
    interrupt = ("Process 2 of 9", lambda process: process.send_signal(signal.SIGINT))
    arguments = *FUNCTION_ARGS, "--repeat=9", "--runs=1", "--no-in-model"
    code, drawn = in_terminal("layers", *arguments, columns=100, when_shown=interrupt)
    assert code == 130 and "Traceback" not in drawn
    assert jaxprof.load().partial and jaxprof.load().cases[0].whole_model.processes == 1
