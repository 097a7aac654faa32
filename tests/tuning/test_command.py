"""`jaxprof tune` from end to end, with its bench in a process of its own."""

import json
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
from support.commands import FUNCTION, FUNCTION_ARGS, in_terminal, jaxprof, plain, write
from support.tuning import FUNCTIONS

import jaxprof as package
from jaxprof.results.file_format.records import decode
from jaxprof.tuning import search
from jaxprof.tuning.remote import SearchReply
from jaxprof.tuning.xla import compiler_options
from jaxprof.workers.serve import to_json

QUICKLY = ["--runs=1", "--warmup=0", "--no-alone", "--device=cpu"]
TOUCHY = """
import os, time
import jax

def model():
    def f(w, x):
        if x.dtype == "bfloat16":
            time.sleep(1000)
        if jax.config.jax_default_matmul_precision == "BF16_BF16_F32":
            os.abort()
        return x @ w
    return f, jax.numpy.ones((8, 4)), jax.numpy.ones((2, 8))
"""


@pytest.fixture
def one_option(monkeypatch):
    options = [("unknown", "", {"xla_no_such_option": 1}), compiler_options.OPTIONS["cpu"][0]]
    monkeypatch.setitem(compiler_options.OPTIONS, "cpu", options)


@pytest.mark.one_python
def test_the_search_goes_on_past_a_hang_a_crash_and_an_option_that_xla_lacks(
    one_option, monkeypatch, only_experiments
):
    write("touchy.py", TOUCHY)
    monkeypatch.setattr(search, "_HUNG_S", 4)
    monkeypatch.setattr(search, "_HUNG_TIMES", 0)
    only_experiments("xla", "precision", "compiler_options")
    done = jaxprof("tune", "touchy.py:model", *QUICKLY, "--max-error=1%", "--format=json")
    assert done.code == 0, done.err
    found = {each["change"]: each for each in json.loads(done.out)["candidates"]}
    assert found["bfloat16 weights and inputs"]["reason"] == "it hung, and was stopped after 4 s"
    assert found["bfloat16 matmuls, summed in float32"]["reason"] == "it crashed (Aborted)"
    assert found["unknown"]["verdict"] == "skipped" and "lacks it" in found["unknown"]["reason"]
    assert found["no YNNPACK fusions"]["speedup"] > 0


def test_a_memory_limit_saves_both_runs_and_one_that_nothing_meets_exits_with_1(only_experiments):
    write("users_net.py", FUNCTIONS)
    only_experiments("xla", "remat")
    done = jaxprof("tune", "users_net.py:step", *QUICKLY, "--max-memory=6MB")
    assert done.code == 0 and "+    return lax.scan(jax.checkpoint(layer), x" in done.out
    compared = jaxprof(*shlex.split(done.out.splitlines()[-1])[1:])
    assert "Memory, A to B:" in compared.out and "Differs: tuned" in compared.out
    assert "FLOPs that are recomputed" in jaxprof("show").out
    page = jaxprof("report", "-o", "-").out
    assert "+    return lax.scan(jax.checkpoint(layer), x" in page
    assert '"isBeforeAndAfter":true' in page
    done = jaxprof("tune", "users_net.py:step", *QUICKLY, "--max-memory=1kB")
    assert done.code == 1 and "The nearest is: recompute the body" in done.out
    assert Path("users_net.py").read_text() == FUNCTIONS


def test_a_live_model_that_is_too_large_is_made_to_fit_and_checked_at_a_small_batch(
    only_experiments,
):
    import jax

    def step(params, x):
        def loss(params):
            return jax.lax.scan(lambda x, w: (jax.nn.gelu(x @ w) @ w.T, None), x, params)[0].sum()

        return jax.grad(loss)(params)

    only_experiments("xla", "remat")
    params = np.random.default_rng(0).normal(0, 0.02, (64, 8, 4096)).astype("f")
    arrays = params, jax.ShapeDtypeStruct((10**6, 8), "float32")
    code = step.__code__
    result = package.tune(step, *arrays, max_memory="500GB", device="cpu", save=False)
    from_a_host = decode(SearchReply, json.loads(to_json(SearchReply(result)))).result
    assert from_a_host.candidates == result.candidates != []
    assert result.original_memory_bytes > 10**12 > 2 * result.best.memory_bytes
    assert result.best.speedup is None and result.best.error < 1e-4
    assert "those of a batch of 2" in result.render()
    assert step.__code__ is code
    with pytest.raises(package.JaxprofError, match="Give --max-memory"):
        package.tune(step, *arrays, device="cpu")


def test_a_change_that_fits_but_could_only_be_compiled_is_not_recommended(only_experiments):
    import jax

    def wave(params):
        def loss(params):
            start = jax.numpy.linspace(0, 1, 10**9)
            return jax.lax.scan(lambda x, w: (jax.nn.gelu(x * w), None), start, params)[0].sum()

        return jax.grad(loss)(params)

    only_experiments("xla", "remat")
    result = package.tune(wave, np.ones(64, "f"), max_memory="500GB", device="cpu", save=False)
    (compiled,) = result.candidates
    assert compiled.memory_bytes < 500e9 and "could not be checked" in compiled.reason
    assert not (result.best or result.nearest or result.meets_limits) and result.inconclusive


@pytest.mark.one_python
def test_ctrl_c_keeps_the_table_so_far():
    write("net.py", FUNCTION)
    interrupt = "Trying YNNPACK", lambda process: process.send_signal(signal.SIGINT)
    code, drawn = in_terminal("tune", *FUNCTION_ARGS, *QUICKLY, columns=100, when_shown=interrupt)
    assert code == 130 and "(partial search)" in plain(drawn) and "Traceback" not in drawn
    assert "no YNNPACK fusions" in plain(drawn).partition("Speed-up")[2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--batch=1,2"], "tune takes one case, and these options make 2"),
        (["--max-error=lots"], "--max-error cannot be 'lots'"),
        (["--emit=my-model.py"], "could not import a file that is called my-model.py"),
        (["--emit=flax.py"], "would hide the module 'flax'"),
        (["--emit=nowhere/faster.py"], "Give --emit a file in a folder that exists"),
        (["--emit=faster.py", "--device=tflite"], "would be JAX code"),
        (["--calibration=x.npy"], "applies only to TFLite"),
    ],
)
def test_bad_options_are_refused_at_once(options, words):
    done = jaxprof("tune", "squeezenet", *options)
    assert done.code == 2 and words in done.err
