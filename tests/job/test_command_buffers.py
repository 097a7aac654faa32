"""Jobs as a GPU runs them, where command buffers hide the kernels' names.

Each runs on a GPU if there is one, and on a CPU whose events are stripped as a CUDA graph's are.
"""

import json
import threading
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import jobs
from support.commands import jaxprof_process, write
from support.jobs import time_of

import jaxprof
from jaxprof.attribution.trace_reader import read_trace
from jaxprof.job.tables import program_cases, windows

X = np.ones((128, 128), "float32")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu(hardware=True))])
def devices(request, monkeypatch):
    def as_in_a_graph(space):
        trace = read_trace(space)
        for events in trace.events.values() if trace.marks else ():  # The legend has no marks.
            for event in events:
                event.hlo_op, event.in_graph = "command_buffer", True
        return trace

    if request.param == "cpu":
        monkeypatch.setattr(program_cases, "read_trace", as_in_a_graph)
    with jax.default_device(jax.devices(request.param)[0]):
        yield jax.devices(request.param)


def two_layers(x):
    with jax.named_scope("first"):
        x = jnp.tanh(x @ x)
    with jax.named_scope("second"):
        return x @ x


def recorded(call, steps=8):
    with jaxprof.record(save=False) as job:
        for number in range(steps):
            jax.block_until_ready(call(number))
    return job


def assert_has_layers(job, *names, calls=5):
    assert job.cases, job.job[0].notes
    assert job.cases[0].tracing.calls == calls
    assert all(time_of(job.cases[0], name) for name in names)


def test_a_step_that_donates_and_closes_over_an_array(devices):
    table = jnp.asarray(np.random.default_rng(0).random((128, 128), "float32"))
    step = jax.jit(lambda x, unused, key: (two_layers(x + table), key), donate_argnums=0)
    job = recorded(lambda _: step(jnp.ones((128, 128)), X, jax.random.key(0)))
    assert_has_layers(job, "first", "second")


@pytest.mark.parametrize("how", ["in_shardings", "pmap"])
def test_a_sharded_step_that_is_fed_numpy_batches(devices, how):
    split = jax.NamedSharding(jax.sharding.Mesh(devices, "data"), jax.P("data"))
    step = jax.jit(jax.vmap(two_layers), in_shardings=split)
    if how == "pmap":
        step = jax.pmap(two_layers, devices=devices)
    batch = np.stack([X] * len(devices))
    assert_has_layers(recorded(lambda _: step(batch)), "first", "second")


def test_a_step_whose_calls_take_other_branches_than_zeros_do(devices):
    def update(x):
        with jax.named_scope("update"):
            return jnp.sin(x @ x)

    def accumulate(x):
        with jax.named_scope("accumulate"):
            return jnp.exp(-x)

    @jax.jit
    def step(x, number):
        with jax.named_scope("before"):
            x = x @ x
        x = jax.lax.cond(number % 2 == 1, update, accumulate, x)
        with jax.named_scope("after"):
            return x @ x

    job = recorded(lambda number: step(X, number), steps=13)
    assert_has_layers(job, "before", "update", "accumulate", "after", calls=10)


def test_a_callback_is_never_called_on_zeros(devices):
    seen = []

    @jax.jit
    def step(x):
        jax.debug.callback(seen.append, x[0, 0])
        return two_layers(x)

    job = recorded(lambda _: step(X))
    jax.effects_barrier()
    assert len(seen) == 8
    assert job.cases or "--xla_gpu_enable_command_buffer=" in job.job[0].notes[0]


def test_the_twin_is_compiled_with_the_jobs_autotuning_results_and_leaves_its_cache(
    devices, monkeypatch, tmp_path
):
    from jax._src import compilation_cache, compiler

    def noting_folder(compile_program, backend, module, devices, options, *args, **kwargs):
        settings = options.executable_build_options.debug_options
        folders.append(settings.xla_gpu_per_fusion_autotune_cache_dir)
        return compile_program(backend, module, devices, options, *args, **kwargs)

    folders, step = [], jax.jit(lambda x: two_layers(x * 3))
    spy = partial(noting_folder, compiler.compile_or_get_cached)
    monkeypatch.setattr(compiler, "compile_or_get_cached", spy)
    settings = {
        "jax_compilation_cache_dir": str(tmp_path / "cache"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    usual = {name: jax.config.values[name] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        job = recorded(lambda _: step(X))
    finally:
        for name, value in usual.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
    assert_has_layers(job, "first", "second")
    assert len(folders) > 1 and len(set(folders)) == 1 and str(tmp_path) in folders[0]
    assert len(list((tmp_path / "cache").glob("*-cache"))) == 1


def test_a_trace_is_stopped_by_the_jobs_own_thread_while_the_device_is_idle(devices, monkeypatch):
    def close(self, *args):
        was_open = self.is_open
        usual_close(self, *args)
        if was_open:
            stops.append((threading.get_ident(), results[-1].is_ready()))

    stops, results, usual_close = [], [], windows.TraceWindows.close
    monkeypatch.setattr(windows.TraceWindows, "close", close)
    monkeypatch.setattr(windows.TraceWindows, "is_overdue", lambda self, now_s: len(results) > 4)
    step = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: two_layers(x) / 128, x))
    with pytest.raises(KeyError), jaxprof.record(save=False):
        for _ in range(5):
            results.append(step(X))
        time.sleep(0.1)  # The trace is overdue, and the sampler is the only one to see it.
        raise KeyError
    assert stops == [(threading.get_ident(), True)]


@pytest.mark.gpu(hardware=True)
def test_a_training_job_on_a_gpu_has_its_layers():
    with jax.default_device(jax.devices("gpu")[0]), jaxprof.record() as job:
        jobs.defined(jobs.LINEN)["main"](steps=30)
    case = job.cases[0]
    assert (case.program, case.platform) == ("train_step", "gpu"), job.job[0].notes
    assert time_of(case, "wide") > 0


@pytest.mark.gpu(hardware=True)
def test_a_script_on_a_gpu_has_its_layers():
    write("train.py", jobs.NNX + jobs.MAIN)
    done = jaxprof_process("run", "--format=json", "-o", "job.json", "train.py")
    job = json.loads(Path("job.json").read_text())  # Loading a run needs msgspec.
    assert done.code == 0 and job["cases"], job["job"][0]["notes"]
    times = {row["layer"]: row["in_model_ms"] for row in job["cases"][0]["rows"]}
    assert job["cases"][0]["device"] == "gpu:0" and times["layers/3"] > 0
