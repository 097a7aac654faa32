"""A long compile is given to its lines and loops, and one that did not end is named."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler
from support.commands import COMMAND, write
from support.commands import jaxprof as command
from support.jobs import words
from support.runs import saved

import jaxprof
from jaxprof.job.timing import compile_stages
from jaxprof.job.timing.compile_origins import origins_of
from jaxprof.results.job import BEHIND_DEVICE, COMPILING, IN_OTHER_THREADS, Phase

X = np.ones((4, 4), "float32")


def origins(function):
    return origins_of(jax.jit(function).trace(X).jaxpr, lambda file: file == __file__)


def loops(function):
    found = origins(function).loops
    return [([place.text for place in each.places], each.iterations) for each in found]


def recurrent(w):
    h = jnp.zeros(4)
    for _ in range(9):
        h = jnp.tanh(h @ w)
    return h.sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.checkpoint, jax.jit])
def test_an_unrolled_loop_has_its_line_and_its_count(transform):
    assert loops(transform(recurrent)) == [(["for _ in range(9):"], 9)]


def test_operations_go_to_the_lines_that_made_them():
    found = origins(recurrent)
    assert (found.lines[0].place.text, found.lines[0].operations) == ("h = jnp.tanh(h @ w)", 18)
    assert found.loops[0].operations == 18 and found.operations == 20


def test_each_kind_of_python_loop_is_counted():
    cell = jax.jit(lambda x: jnp.sin(x) * 2)

    def until(x):
        done = 0
        while done < 7:
            x, done = cell(x), done + 1
        return x

    def nested(x):
        for _ in range(2):
            for _ in range(4):
                x = jnp.sin(x)
        return x

    def outer(x):
        for _ in range(8):
            x = x + 1
            for _ in range(3):
                x = jax.tree.map(jnp.sin, [x, x])[0]
        return x

    def listed(x):
        return [jnp.sin(x) for _ in range(6)]

    assert loops(until) == [(["while done < 7:"], 7)]
    assert loops(nested) == [(["for _ in range(2):", "for _ in range(4):"], 8)]
    assert loops(outer) == [(["for _ in range(8):"], 8)]
    assert loops(listed) == [(["return [jnp.sin(x) for _ in range(6)]"], 6)]


def test_what_a_scan_cannot_replace_is_no_unrolled_loop():
    def growing(x):
        for _ in range(9):
            x = jnp.concatenate([x, x[:1]])
        return x

    def scanned(x):
        return jax.lax.scan(lambda h, _: (jnp.sin(h), None), x, length=50)[0]

    assert loops(growing) == loops(lambda x: jax.tree.map(jnp.sin, [x] * 9)) == []
    assert (origins(scanned).operations, loops(scanned)) == (1, [])


def test_operations_go_to_the_innermost_module():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.sin(nn.Dense(4, use_bias=False)(x))

    variables = {"params": {"Dense_0": {"kernel": X}}}
    modules = origins(lambda x: Block().apply(variables, x)).modules
    assert modules.keys() == {"Block", "Dense"} and modules["Block"] == 1


@pytest.fixture
def unrolled(monkeypatch):
    monkeypatch.setattr(compile_stages, "LONG_COMPILE_MS", 0)

    def step(x):
        for _ in range(12):
            x = jnp.sin(x) * len("hunter2")
        return x

    with jaxprof.record(skip=100, save=False) as job:
        jax.jit(step)(X)
    (part,) = job.job
    compiles = [replace(each, python_ms=100.0, xla_ms=1100.0) for each in part.compiles]
    phases = [Phase(COMPILING, 1200.0)]
    return replace(job, job=[replace(part, wall_ms=2000.0, compiles=compiles, phases=phases)])


def test_a_saved_run_advises_a_scan_and_labels_its_split(unrolled):
    file = saved(unrolled, "job.json")
    shown = words(command("show", file).out)
    assert "(for _ in range(12)) is unrolled 12 times in step" in shown
    assert "Use jax.lax.scan" in shown and "Potential saving: about 1.10 s" in shown
    assert "1.20 s~" in shown and "split by the count of operations" in shown
    assert "hunter2" not in unrolled.render("json") and "The row" not in shown


def test_the_table_says_why_the_row_of_compiling_has_less(unrolled):
    overlaps = {BEHIND_DEVICE: 500.0, IN_OTHER_THREADS: 300.0}
    part = replace(
        unrolled.job[0], phases=[Phase(COMPILING, 400.0)], overlapped_compiling_ms=overlaps
    )
    shown = words(replace(unrolled, job=[part]).render())
    assert 'The row "tracing and compiling" has 400 ms' in shown
    assert "about 500 ms overlapped with work" in shown and "300 ms was in threads" in shown


def test_a_compile_in_another_thread_is_in_the_table_and_noted_as_such(monkeypatch):
    sampled, count = threading.Semaphore(0), compile_stages.CompileStages.count_overlap

    def count_and_tell(*args):
        count(*args)
        sampled.release()

    def slow(x):
        while sampled.acquire(blocking=False):  # Those samples came before this trace was open.
            pass
        assert sampled.acquire(timeout=60) and sampled.acquire(timeout=60)
        return x

    monkeypatch.setattr(compile_stages.CompileStages, "count_overlap", count_and_tell)
    with jaxprof.record(skip=100, save=False) as job, ThreadPoolExecutor(1) as pool:
        pool.submit(jax.eval_shape, slow, X).result()
    (part,) = job.job
    assert list(part.overlapped_compiling_ms) == [IN_OTHER_THREADS]
    assert not part.time_in(COMPILING) and part.compiles[0].python_ms > 0


def test_a_compile_that_ctrl_c_stopped_is_named(monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(compiler, "compile_or_get_cached", interrupt)
    with suppress(KeyboardInterrupt), jaxprof.record(save=False) as job:
        jax.jit(lambda x: x + 1)(X)
    assert "was still compiling when KeyboardInterrupt came" in words(job.render())


ENDLESS = """
import os, time
import jax, numpy as np
from jax._src import compiler

compiler.compile_or_get_cached = lambda *args, **kwargs: time.sleep(600)

@jax.jit
def step(x):
    for _ in range(10):
        x = jax.numpy.sin(x)
    return x

print(os.getpid(), flush=True)
step(np.ones(4))
"""


@pytest.mark.one_python
def test_a_job_that_is_killed_in_its_first_compile_names_it_and_its_loop():
    def has_saved_the_loop():
        with suppress(jaxprof.JaxprofError):
            return any(each.origins for each in jaxprof.load().job[0].compiles)

    write("train.py", ENDLESS)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "run", "train.py"], **pipes, text=True) as process:
        job, end = int(process.stdout.readline()), time.monotonic() + 120
        while not has_saved_the_loop() and time.monotonic() < end:
            time.sleep(0.2)
        os.kill(job, signal.SIGKILL)
        shown = words(process.communicate()[1])
    assert "step, called at train.py:15, was still compiling when the run ended" in shown
    assert "The Python loop at train.py:10 (for _ in range(10)) is unrolled 10 times" in shown
