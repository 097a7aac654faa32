"""Ctrl-C at the moments at which Python would lose it."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support.commands import FUNCTION, FUNCTION_ARGS, jaxprof_process, write

import jaxprof
from jaxprof.interrupts import interruptible

IN_THE_COLLECTOR = """
import gc, signal, time

def interrupt(*_):
    gc.callbacks.remove(interrupt)
    signal.raise_signal(signal.SIGINT)

gc.callbacks.append(interrupt)
gc.collect()
time.sleep(60)
"""

# The audit event comes from inside the loader of a compiled module, which then has a file's name.
WHILE_JAXLIB_LOADS = """
import signal, sys
from jaxprof.cli import main

def interrupt(event, details):
    if event == "import" and details[0] == "jaxlib._jax" and details[1]:
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
try:
    main()
finally:
    print("loaded:", "jaxlib._jax" in sys.modules)
"""


@pytest.mark.parametrize("command", [["summary"], ["layers"], ["layers", "--repeat=2"]])
def test_in_the_collectors_callback(command):
    write("net.py", IN_THE_COLLECTOR + FUNCTION)
    done = jaxprof_process(*command, *FUNCTION_ARGS)
    assert done.code == 130 and "Traceback" not in done.err


def test_in_a_finaliser_of_a_program_that_calls_profile():
    class Interrupts:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def model(x):
        Interrupts()
        time.sleep(60)

    hook = sys.unraisablehook
    with pytest.raises(KeyboardInterrupt):
        jaxprof.profile(model, np.ones(2))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert sys.unraisablehook is hook


def test_a_compiled_module_finishes_loading_first():
    command = [sys.executable, "-c", WHILE_JAXLIB_LOADS, "summary", "squeezenet"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "loaded: True" in done.stdout and "Traceback" not in done.stderr
    assert done.returncode in (130, -signal.SIGINT)  # A shell shows both as 130.


def test_a_programs_own_handler_stays():
    received = []
    usual = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        with interruptible():
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert received == [signal.SIGINT]
