import gc
import os
import weakref
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.tracing import normal, traced

import jaxprof
from jaxprof.backends.xla.compiling import cache
from jaxprof.backends.xla.compiling.compiler import CompileJob, compile_all
from jaxprof.backends.xla.devices import find_device
from jaxprof.backends.xla.numerics import check_outputs
from jaxprof.backends.xla.timing import rounds, stopwatch
from jaxprof.graph.walk import walk
from jaxprof.results.sampling import BUDGET_S, SLOW_BUDGET_S, Sampling
from jaxprof.results.timing import Burst

X = normal(2, 8)
MLP = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(8), nn.relu, nn.Dense(3)])


def measure(model, *inputs, **options):
    return jaxprof.profile(model, *inputs, save=False, **{"device": "cpu"} | options).cases[0]


@pytest.mark.parametrize("runs", [1, 7, 100])
def test_runs_is_the_number_of_samples(runs):
    case = measure(MLP, X, runs=runs)
    for timing in (case.whole_model, case.dispatch_floor, case.calibration, case.rows[0].alone):
        assert timing.samples == sum(len(burst.samples_ms) for burst in timing.bursts) == runs
        assert [burst.round for burst in timing.bursts] == list(range(len(timing.bursts)))
        assert len(timing.bursts) >= min(runs, 5)
        assert timing.first_call_ms > 0 and timing.compile_ms > 0


def test_each_layer_is_timed_on_the_activations_that_reach_it():
    seen = []

    def model(x):
        with jax.named_scope("triple"):
            x = 3 * x
        with jax.named_scope("look"):
            jax.debug.callback(lambda x: seen.append(np.array(x)), x)
            return x + 1

    measure(model, X, runs=5, warmup=2, in_model=False)
    # A first call, then two warm-ups and one sample in each round; alone and in the whole model.
    assert len(seen) == 2 * (1 + 5 * (2 + 1))
    assert all(np.allclose(x, 3 * X) for x in seen)


def test_the_clock_stops_only_when_the_outputs_are_ready(monkeypatch):
    now = [0]

    class Pending:
        def block_until_ready(self):
            now[0] += 2_000_000

    monkeypatch.setattr(stopwatch, "perf_counter_ns", lambda: now[0])
    executable = stopwatch.Executable(lambda: [Pending(), Pending()], 1.0, False)
    watch = stopwatch.Stopwatch(executable, Sampling(), calls=3)
    watch.warm_up(stopwatch.Feed([]))
    watch.burst(stopwatch.Feed([]), 2)
    assert watch.timing().bursts == [Burst(0, 0, [12.0, 12.0])]
    assert watch.timing().first_call_ms == 4.0
    assert gc.isenabled()


def test_only_live_activations_are_held():
    class Array:
        pass

    graph, alive, most = traced(MLP, X).graph, weakref.WeakSet(), []

    def run_step(step, arrays):
        most.append(len(alive))
        alive.add(output := Array())
        return [output]

    walk(graph.block, {}, run_step)
    assert most == [0, 1, 1, 1, 1]


def test_equal_layers_compile_once():
    jobs = [CompileJob(layer.piece) for layer in traced(MLP, X).graph.layers]
    executables = compile_all(jobs, find_device("cpu"), lambda done: None)
    assert (len(executables), len({id(each) for each in executables.values()})) == (5, 3)


def test_a_second_run_compiles_nothing_and_a_damaged_cache_heals(monkeypatch):
    monkeypatch.setenv("JAXPROF_CACHE_DIR", "cache")

    def cached():
        return {row.alone.compile_cached for row in measure(MLP, X, runs=1, in_model=False).rows}

    assert (cached(), cached()) == ({False}, {True})
    for entry in Path("cache/xla").glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:20])
    assert (cached(), cached(), cached()) == ({False}, {False}, {True})
    assert jax.config.jax_compilation_cache_dir is None


def test_a_cache_that_cannot_be_written_costs_nothing_but_time(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("JAXPROF_CACHE_DIR", "file/cache")
    assert measure(MLP, X, runs=1).model_ms > 0


def test_the_cache_drops_what_was_used_longest_ago(tmp_path):
    for age, name in enumerate("abc"):
        (tmp_path / f"{name}-cache").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}-cache", (100 - age, 0))
    cache.trim(tmp_path, 25)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a-cache", "b-cache"]


def test_everything_runs_on_the_device_that_was_asked_for(monkeypatch):
    devices, call = set(), stopwatch.Stopwatch._call

    def spy(self, feed):
        timed = call(self, feed)
        devices.update(each for array in (*feed.given, *timed.outputs) for each in array.devices())
        return timed

    def model(w, x):
        with jax.named_scope("no-inputs"):
            steps = jnp.arange(3.0)
        return jax.lax.scan(lambda x, step: (x @ w + step, None), x, steps)[0]

    monkeypatch.setattr(stopwatch.Stopwatch, "_call", spy)
    assert measure(model, normal(8, 8), X, device="cpu:1", runs=1).device == "cpu:1"
    assert devices == {jax.devices("cpu")[1]}


def test_sampling_stops_when_steady_or_out_of_time():
    def bursts(*medians):
        return [Burst(0, index, [median]) for index, median in enumerate(medians)]

    calm, wild = bursts(10, 10.1, 9.9, 10, 10), bursts(10, 14, 7, 12, 9)
    sampling = Sampling()
    assert sampling.is_done(1, calm, [calm, bursts(0.1, 0.5, 0.2, 0.9, 0.3)])
    assert not sampling.is_done(1, calm[:4], [calm[:4]])
    assert not sampling.is_done(1, calm, [calm, wild])
    assert not sampling.is_done(1, wild, [calm])
    assert sampling.is_done(BUDGET_S, wild, [wild])
    assert not sampling.is_done(BUDGET_S, wild[:3], [wild[:3]])
    assert sampling.is_done(SLOW_BUDGET_S, wild[:3], [wild[:3]])
    assert not sampling.is_done(SLOW_BUDGET_S, wild[:2], [wild[:2]])


def test_page_faults_are_counted():
    # The allocator maps an array this large afresh for each call.
    row = measure(
        jnp.negative, jax.ShapeDtypeStruct((2**24,), "float32"), runs=3, warmup=0, in_model=False
    ).rows[0]
    assert all(burst.page_faults > 0 for burst in row.alone.bursts)


def test_outputs_that_are_not_finite_are_warned_of():
    assert "not-finite" in [w.code for w in measure(lambda x: jnp.log(x), X, runs=1).warnings]


def test_layers_that_disagree_with_the_model_are_warned_of():
    calls = iter(range(1, 1000))

    def drifting(x):
        return jax.pure_callback(
            lambda x: np.asarray(x) * next(calls), jax.ShapeDtypeStruct(x.shape, x.dtype), x
        )

    assert "output-differs" in [w.code for w in measure(drifting, X, runs=1).warnings]
    assert check_outputs([np.array([1.0, 3.0])], [np.array([1.0, 4.0])]).error == 0.25


def interrupt_at(monkeypatch, burst_number):
    bursts, burst = iter(range(1000)), stopwatch.Stopwatch.burst

    def interrupting(self, *arguments):
        if next(bursts) == burst_number:
            raise KeyboardInterrupt
        return burst(self, *arguments)

    monkeypatch.setattr(stopwatch.Stopwatch, "burst", interrupting)


def test_an_interrupted_round_leaves_the_rest_unknown(monkeypatch):
    interrupt_at(monkeypatch, 5)  # after the model, two probes and two layers
    with pytest.raises(KeyboardInterrupt):
        jaxprof.profile(MLP, X, in_model=False)
    run = jaxprof.load()
    assert run.partial
    assert [row.alone_ms is not None for row in run.rows] == [True, True, False, False, False]
    assert "not all were timed" in run.render()


@pytest.mark.parametrize(("burst_number", "is_traced"), [(3, False), (4, True)])
def test_an_interrupt_while_tracing_stops_the_profiler(monkeypatch, burst_number, is_traced):
    interrupt_at(monkeypatch, burst_number)  # A trial trace, the model, the call, then a trace.
    with pytest.raises(KeyboardInterrupt):
        jaxprof.profile(MLP, X)
    run = jaxprof.load()
    assert run.partial and (run.cases[0].in_model_ms is not None) == is_traced
    assert "partial run" in run.render()
    assert measure(MLP, X, runs=1).in_model_ms > 0


def test_an_interrupt_before_any_sample_saves_nothing(monkeypatch):
    interrupt_at(monkeypatch, 0)
    with pytest.raises(KeyboardInterrupt):
        jaxprof.profile(MLP, X)
    assert not Path("traces").exists()


def test_a_sweep_goes_on_past_a_case_that_runs_out_of_memory(monkeypatch):
    place = rounds.place

    def small_device(array, value, device):
        if value.shape[:1] == (64,):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 byte")
        return place(array, value, device)

    monkeypatch.setattr(rounds, "place", small_device)
    jaxprof.profile(MLP, X, batch=[1, 64, 2], runs=1)
    first, large, last = jaxprof.load().cases
    assert first.model_ms and last.model_ms and not jaxprof.load().partial
    assert (large.batch, large.model_ms) == (64, None) and "allocating" in large.out_of_memory
    with pytest.raises(jaxprof.JaxprofError, match="Out of memory") as caught:
        jaxprof.profile(MLP, X, batch=64, runs=1)
    assert caught.value.exit_code == 3
