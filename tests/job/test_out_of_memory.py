"""An allocation that fails is explained. Each asks for terabytes, so nothing large is touched."""

import gc
import json
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax._src import compiler
from playwright.sync_api import expect
from support.browser import chromium, opened
from support.commands import jaxprof as command
from support.jobs import run, words
from support.runs import saved

import jaxprof
from jaxprof.job.memory import failures
from jaxprof.job.memory.messages import shortage_in
from jaxprof.results.job import CALL, COMPILING, EAGER, PUT, PYTHON, Outcome

XlaError = jax.errors.JaxRuntimeError
# A square of this side takes 2**48 bytes, which is more than a process can address.
SIDE = 2**23
SQUARE_BYTES = 4 * SIDE**2


def square(x):
    column = jnp.resize(x, SIDE)
    return jnp.sin(column[:, None] * column[None, :])


def too_large(x):
    with jax.named_scope("pairs"):
        pairs = square(x)
    with jax.named_scope("reduce"):
        return (pairs @ pairs[0])[:4]


def failures_of(job):
    return job.job[0].failed_allocations


@pytest.fixture
def no_layers(monkeypatch):
    """For the tests of who asked, which need no second compile."""
    monkeypatch.setattr(failures, "with_layers", lambda failure, *_: failure)


@pytest.mark.parametrize(
    ("message", "requested"),
    [
        ("Out of memory allocating 9432989696 bytes.", 9432989696),
        ("Out of memory while trying to allocate 1200 bytes.", 1200),
        ("Out of memory while trying to allocate 1.50GiB with allocator GPU_0_bfc.", 3 * 2**29),
        ("Failed to allocate request for 2.00GiB (2147483000B) on device ordinal 0", 2147483000),
        ("No kernel was found.\nIt said: Out of memory while trying to allocate 4.00MiB.", 2**22),
        ("Failed to load the module: CUDA_ERROR_OUT_OF_MEMORY: out of memory", None),
        ("Attempting to allocate 4.00G. That was not possible. There are 1.00G free.", 2**32),
        ("Attempting to reserve 512.00M at the bottom of memory. That was not possible.", 2**29),
        ("Ran out of memory in memory space hbm. Used 64.00G of 30.75G hbm.", 2**36),
    ],
)
def test_each_devices_wording_gives_the_size(message, requested):
    for kind in (XlaError, ValueError):
        assert shortage_in(kind(f"RESOURCE_EXHAUSTED: {message}")).requested == requested


def test_other_errors_are_no_shortage():
    assert not shortage_in(XlaError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem."))
    assert not shortage_in(XlaError("RESOURCE_EXHAUSTED: Received message larger than max"))
    assert not shortage_in(ValueError("the tokenizer is out of memory"))


class Pairs(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(4))

    def __call__(self, x):
        return too_large(x * self.scale[...])


@pytest.mark.parametrize("style", ["jit", "nnx", "equinox", "ahead of time"])
def test_the_program_that_asked_is_found_though_its_error_comes_later(style):
    x, later = jnp.ones(4), jax.jit(lambda y: y + 1)
    step = {
        "jit": lambda: jax.jit(partial(too_large)),
        "nnx": lambda: partial(nnx.jit(Pairs.__call__), Pairs()),
        "equinox": lambda: eqx.filter_jit(too_large),
        "ahead of time": lambda: jax.jit(partial(too_large)).lower(x).compile(),
    }[style]
    with pytest.raises(XlaError), jaxprof.record(save=False) as job:
        step = step()
        result = later(step(x))
        np.asarray(result)
    (failure,) = failures_of(job)
    assert failure.function == ("__call__" if style == "nnx" else "too_large")
    assert (failure.during, failure.outcome) == (CALL, Outcome.ENDED)
    assert failure.requested_bytes == failure.memory.temporaries >= SQUARE_BYTES
    assert failure.place.text == "result = later(step(x))"
    if style != "equinox":  # Its jit waits for its results.
        assert failure.raised_at.text == "np.asarray(result)"
    assert failure.no_layers is None and "pairs" in failure.layers[0].layer
    assert failure.layers[0].by_kind["temporaries"] >= SQUARE_BYTES


def test_a_caught_error_is_explained_beside_the_arrays_that_were_alive(no_layers):
    step, x = jax.jit(partial(too_large)), jnp.ones(4)
    with jaxprof.record(save=False) as job:
        kept = [jnp.full(2**20, number, "float32") for number in range(3)]
        for _ in range(2):
            with suppress(XlaError):
                step(x).block_until_ready()
    (failure,) = failures_of(job)
    assert (failure.outcome, failure.call, job.partial) == (Outcome.WENT_ON, 1, False)
    (own,) = (x for x in failure.alive if x.place and x.place.text.startswith("kept = "))
    assert (own.count, own.bytes, own.largest) == (len(kept), 3 * 2**22, "1048576 float32")
    assert sum(each.bytes for each in failure.alive) < SQUARE_BYTES
    shown = words(job.render())
    assert "did not end the job" in shown and "give too_large to `jaxprof.tune(function" in shown


def test_a_job_that_goes_on_can_free_what_the_failed_function_closed_over():
    def attempt():
        data = jnp.ones(2**19)
        with suppress(XlaError):
            jax.jit(lambda x: too_large(x + data[:4]))(jnp.ones(4)).block_until_ready()
        return weakref.ref(data)

    with jaxprof.record(save=False) as job:
        data = attempt()
        jax.clear_caches()
        gc.collect()
        assert data() is None
    assert "function was no longer available" in failures_of(job)[0].no_layers


def test_an_error_that_the_script_never_reads_is_reported(no_layers):
    with jaxprof.record(save=False) as job:
        result = jax.jit(partial(too_large))(jnp.ones(4))
    assert [each.outcome for each in failures_of(job)] == [Outcome.UNREAD]
    with pytest.raises(XlaError):
        result.block_until_ready()


def test_a_later_call_that_raises_in_jaxs_cpp_is_known_by_its_line(no_layers):
    """A GPU's allocator fails within the call. A spent generator raises so, with no frame."""
    spent = (each for each in ())
    list(spent)
    error = ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 64 bytes.")
    step, x = jax.jit(lambda x: x @ x), jnp.ones((4, 4))
    with pytest.raises(ValueError), jaxprof.record(skip=100, save=False) as job:
        for call, argument in [*[(step, x)] * 5, (spent.throw, error)]:
            call(argument)
    (failure,) = failures_of(job)
    assert (failure.function, failure.call, failure.is_step) == ("<lambda>", 6, True)
    assert failure.memory.outputs == 64 and failure.alive_has_arguments


HUGE = np.broadcast_to(np.float32(1), (SIDE, SIDE))


@pytest.mark.parametrize(
    ("during", "allocate"),
    [
        (EAGER, lambda: jnp.ones((SIDE, SIDE))[0, 0]),
        (PUT, lambda: jax.device_put(HUGE)),
        (PYTHON, lambda: np.ones((SIDE, SIDE), "float32")),
    ],
)
def test_what_fails_outside_any_jit_has_its_line(during, allocate):
    with pytest.raises((XlaError, MemoryError)), jaxprof.record(save=False) as job:
        result = allocate()
        float(result)
    (failure,) = failures_of(job)
    assert (failure.during, failure.requested_bytes) == (during, SQUARE_BYTES)
    assert failure.place.line == allocate.__code__.co_firstlineno and not failure.function
    assert "jaxprof.tune" not in job.render()


def test_a_compile_that_fails_has_the_layers_of_a_second_compile(monkeypatch):
    def fail_once(*args, **kwargs):
        monkeypatch.undo()
        raise XlaError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.00GiB.")

    x = jnp.ones(4)
    monkeypatch.setattr(compiler, "compile_or_get_cached", fail_once)
    with pytest.raises(XlaError), jaxprof.record(save=False) as job:
        jax.jit(partial(too_large))(x)
    (failure,) = failures_of(job)
    assert (failure.during, failure.function) == (COMPILING, "too_large")
    assert failure.layers_are_estimates and failure.layers[0].layer.startswith("pairs")
    assert "asked for 2.15 GB" in words(job.render())


SCRIPT = """
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4, name="first")(x)
        x = nn.tanh(jnp.resize(x, (2**22, 1)) * jnp.resize(x, (1, 2**23)))
        return nn.Dense(2, name="head")(x @ jnp.resize(x[0], (2**23, 4)))

optimizer = optax.sgd(0.1, momentum=0.9)

@jax.jit
def train_step(params, opt_state, x):
    loss, grads = jax.value_and_grad(lambda p: Net().apply(p, x).sum())(params)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss

def make():
    x = np.ones((2, 4), "float32")
    shapes = jax.eval_shape(Net().init, jax.random.key(0), x)
    params = jax.tree.map(lambda each: np.ones(each.shape, each.dtype), shapes)
    return train_step, params, optimizer.init(params), x

if __name__ == "__main__":
    table = jax.device_put(np.ones(2**20, "float32")), "hunter2"
    _, *arguments = make()
    print(train_step(*arguments)[2])
"""


@pytest.mark.one_python
def test_run_gives_the_memory_that_summary_does_and_the_commands_that_make_it_fit():
    done, job = run(SCRIPT, arguments=["--name", "a b", "--api-key", "sk-0123456789"])
    assert done.code == 1 and "Out of memory" in done.err
    (failure,) = failures_of(job)
    summary = jaxprof.summary("train.py:make", memory=True).cases[0]
    rows = {row.label: row.at_peak for row in summary.rows if row.at_peak}
    assert {each.layer for each in failure.layers} == rows.keys()
    for each in failure.layers:  # The two programs may place a small temporary otherwise.
        own = rows[each.layer]
        assert each.bytes == pytest.approx(sum(own.values()), abs=failure.memory.total / 1000)
        for kind in ("weights", "optimizer state", "inputs"):
            assert each.by_kind.get(kind) == own.get(kind)
    assert (failure.alive[0].place.line, failure.alive[0].bytes) == (26, 2**22)

    file = saved(job, "job.json")
    shown = command("show", file).out
    assert "train_step asked for" in shown and "CACHE" not in shown
    for start in ("tune --script train.py", "summary --script train.py --largest batch"):
        (line,) = (line for line in shown.splitlines() if f"`jaxprof {start} --max-memory" in line)
        assert "B -- --name 'a b' --api-key '***'`" in line
    (part,) = job.job
    later = replace(job, job=[replace(part, failed_allocations=[replace(failure, call=16)])])
    assert "--program train_step --call 16 --max-memory" in later.render()
    scratch = replace(failure, requested_bytes=None, free_bytes=2 * failure.memory.total)
    text = replace(job, job=[replace(part, failed_allocations=[scratch])]).render()
    assert "scratch memory" in text and "--max-memory" not in text
    assert "| Layer | At peak |" in command("show", file, "--format=md").out
    text = command("show", file, "--format=json").out
    assert json.loads(text)["job"][0]["failed_allocations"][0]["function"] == "train_step"
    assert "hunter2" not in text and "sk-0123456789" not in text

    assert command("report", file, "-o", "report.html").code == 0
    with chromium() as browser, opened(browser, Path("report.html")) as page:
        expect(page.locator("#memory")).to_contain_text("train.py:26")
        expect(page.locator(".findings")).to_contain_text("--api-key '***'")
