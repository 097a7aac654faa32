"""Whose the wall time is. These ask for names and for orders of size, and never for speed."""

import queue
import sys
import threading
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.jobs import words

import jaxprof
from jaxprof.job import watcher
from jaxprof.job.timing import completions
from jaxprof.job.timing.functions import JittedFunctions
from jaxprof.job.timing.ledger import Category, Ledger
from jaxprof.job.timing.step_times import StepTimes
from jaxprof.results.job import FETCH, PYTHON


@jax.jit
def step(x):
    """Long enough to hide some milliseconds of Python."""
    return jax.lax.fori_loop(0, 8, lambda _, x: jnp.tanh(x @ x), x).sum()


@pytest.fixture(scope="module")
def x():
    x = jax.device_put(np.ones((512, 512), "float32"), jax.devices("cpu")[0])
    step(x).block_until_ready()
    return x


def loader(seconds):
    time.sleep(seconds)


def tokenise():
    end = time.perf_counter() + 0.003  # It never gives up Python's lock by itself.
    while time.perf_counter() < end:
        pass


def idle_ms(job, function):
    return sum(line.idle_ms for line in job.job[0].lines if line.place.function == function)


@pytest.mark.parametrize("fetch", ["float", "asarray"])
def test_a_slow_loader_and_the_fetch_that_exposes_it_are_named(x, fetch):
    with jaxprof.record(skip=100, save=False) as job:
        for _ in range(15):
            loader(0.02)
            loss = step(x)
            if fetch == "float":
                float(loss)
            else:
                np.asarray(loss)
    (part,) = job.job
    assert idle_ms(job, "loader") > 0.7 * 15 * 20
    assert sum(phase.time_ms for phase in part.phases) == pytest.approx(part.wall_ms, abs=0.1)
    waits = max((x for x in part.lines if x.activity == FETCH), key=lambda x: x.hidden_ms)
    assert fetch in waits.place.text
    text = words(job.render())
    assert "while Python is in loader (test_time.py:" in text and "Fetch results only now" in text


def test_python_that_the_device_hides_costs_nothing(x):
    with jaxprof.record(skip=100, save=False) as job:
        losses = [step(x) for _ in range(4)]
        for _ in range(15):
            loader(0.003)
            losses.append(step(x))
    hidden = sum(line.hidden_ms for line in job.job[0].lines if line.place.function == "loader")
    assert hidden > 4 * idle_ms(job, "loader")
    assert "loader" not in job.render()
    # Its calls returned at once, so only their ends say how long the steps took.
    steps = job.job[0].steps
    assert steps.count == 19 and sum(x.total_ms for x in steps.groups) > 0.8 * job.job[0].wall_ms


def test_short_python_between_calls_is_seen_and_the_switch_interval_comes_back():
    quick, usual = jax.jit(lambda x: x + 1), sys.getswitchinterval()
    x = quick(jnp.ones(4))
    with jaxprof.record(skip=10**6, save=False) as job:
        for _ in range(600):
            tokenise()
            x = quick(x).block_until_ready()  # On a busy machine, the device can fall behind.
    assert idle_ms(job, "tokenise") > 0.6 * 600 * 3
    assert sys.getswitchinterval() == usual


def test_a_slow_step_is_marked_with_its_cause(x):
    def save_checkpoint():
        time.sleep(1.0)

    with jaxprof.record(skip=100, save=False) as job:
        for number in range(1, 13):
            if number == 9:
                save_checkpoint()
            float(step(x))
    slowest = max(job.job[0].steps.slow, key=lambda each: each.time_ms)
    assert slowest.number == 9 and slowest.cause.endswith("save_checkpoint")


def test_eager_operations_are_their_own_row_and_line(x):
    jnp.tanh(x @ x)
    with jaxprof.record(save=False) as job:
        for _ in range(30):
            jnp.tanh(x @ x).block_until_ready()
    assert job.job[0].phases[0].name == "eager operations"
    assert job.job[0].steps is None and "Put the whole step under jax.jit" in words(job.render())


def test_steps_in_a_thread_are_followed_there(x):
    def train():
        for _ in range(10):
            loader(0.02)
            float(step(x))

    with jaxprof.record(skip=100, save=False) as job:
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    assert job.job[0].steps.count == 10 and idle_ms(job, "loader") > 0.5 * 9 * 20


def test_a_fault_in_jaxprof_does_not_stop_the_block(x, monkeypatch, capsys):
    def broken(self, function, now_s):
        raise KeyError("planted")

    monkeypatch.setattr(watcher.JittedFunctions, "count_call", broken)
    with jaxprof.record(save=False) as job:
        losses = [float(step(x)) for _ in range(3)]
        time.sleep(0.2)
    assert losses == [float(step(x))] * 3 and job.partial
    assert "jaxprof failed after" in capsys.readouterr().err
    assert job.job[0].time_in("(not placed)") > 200


def test_the_check_for_nans_works_inside_a_block_and_after_it():
    jitted = jax.jit(lambda x: x / x)

    def divide(x):
        return jitted(jnp.float32(x))

    divide(1.0), divide(1.0)
    with jaxprof.record(skip=0, save=False) as job:
        with jax.debug_nans(True), pytest.raises(FloatingPointError):
            divide(1.0), divide(1.0), divide(0.0)
        for _ in range(40):
            divide(1.0)
    assert job.job[0].steps.count == 42
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        divide(1.0), divide(0.0)


def test_a_block_that_raises_is_saved_as_partial(x):
    with pytest.raises(ZeroDivisionError), jaxprof.record(skip=100) as job:
        float(step(x)) / 0
    assert jaxprof.load(job.id).partial


def test_what_is_kept_of_a_job_stops_growing():
    ledger, steps, sizes = Ledger(), StepTimes(0.0), []
    tracemalloc.start()
    for number in range(1, 32_001):
        steps.add(0.01 * number + 5 * (number >= 20_000), is_traced=False)
        ledger.charge(0.01 * number, Category(PYTHON))
        ledger.count_steps("step", number)
        sizes += [tracemalloc.get_traced_memory()[0]] if number in (2000, 32_000) else []
    tracemalloc.stop()
    assert sizes[1] < 1.2 * sizes[0]
    found = steps.result("step", ledger.rounds(), ledger.cause_of_step)
    assert (found.count, found.sampled, sum(x.count for x in found.groups)) == (
        32_000,
        31_999,
        32_000,
    )
    assert [(each.number, each.time_ms) for each in found.slow] == [(20_000, 5010)]
    assert found.timing.median_ms == pytest.approx(10)
    assert sum(ledger.timeline[PYTHON]) == pytest.approx(320)


def test_a_loader_that_runs_ahead_is_not_told_to(x):
    batches = queue.Queue(1)
    worker = threading.Thread(target=lambda: [batches.put(loader(0.15)) for _ in range(7)])
    with jaxprof.record(skip=100, save=False) as job:
        worker.start()
        for _ in range(7):
            batches.get()
            step(x[:64, :64])
    assert "waits for the loader. Make it faster, or give it more workers" in words(job.render())


@pytest.mark.parametrize(("loading_s", "saving_s"), [(0.04, 0), (0, 0.2)])
def test_a_rare_fetch_is_not_called_a_stall(x, loading_s, saving_s):
    with jaxprof.record(skip=100, save=False) as job:
        for number in range(20):
            loader(loading_s)
            loss = step(x)
            if number % 10 == 4:
                float(loss)
                time.sleep(saving_s)
    assert "Fetch results" not in words(job.render())


def test_a_job_that_waits_for_each_short_step_is_timed_by_its_calls(x, monkeypatch):
    monkeypatch.setattr(completions, "_SHORT_S", 60.0)
    monkeypatch.setattr(completions, "_FIRST_CALLS", 5)
    waits, wait_for = [], completions.Completions._wait_for
    monkeypatch.setattr(
        completions.Completions, "_wait_for", lambda *call: waits.append(wait_for(*call))
    )
    small = x[:128, :128]
    float(step(small))
    with jaxprof.record(skip=10**6, save=False) as job:
        start = time.perf_counter()
        for number in range(1, 151):
            loader(0.5 if number == 120 else 0)
            float(step(small))
        float(sum(step(small) for _ in range(30)))  # It then dispatches ahead again.
        whole_ms = 1000 * (time.perf_counter() - start)
    steps = job.job[0].steps
    assert steps.count == 180 and len(waits) < 150
    assert steps.groups[119].total_ms > 400
    assert 500 < sum(each.total_ms for each in steps.groups) < whole_ms + 1000


class Result:
    """An array whose waiting thread wakes only when it is told to."""

    def __init__(self):
        self.ready, self.woken = threading.Event(), threading.Event()
        self.is_ready, self.is_deleted = self.ready.is_set, lambda: False
        self.block_until_ready = self.woken.wait


@pytest.mark.parametrize("waits", [False, True])
def test_an_end_that_is_seen_late_does_not_shorten_the_next_step(waits):
    clock, faults, step = [0.0], [], JittedFunctions().named("decode", 0.0)
    calls = completions.Completions(lambda: clock[0], faults.append)
    first, late, following = Result(), Result(), Result()

    def call(result):
        calls.add(step, result, is_traced=False, own_s=0.0, is_naming=False)

    def end(result, at_s):
        clock[0] = at_s
        result.ready.set()

    call(first)
    end(first, 0.01)
    first.woken.set()
    calls.drain(1.0)
    call(late)
    if waits:  # The job sees the end itself, and the thread wakes during the next call.
        end(late, 0.02)
        call(following)
        clock[0] = 0.029
        late.woken.set()
        while step.steps.count < 2 and not faults:
            time.sleep(0.001)
        end(following, 0.03)
    else:
        call(following)
        end(late, 0.02)
        end(following, 0.03)
        late.woken.set()
    following.woken.set()
    calls.stop()
    timing = step.steps.result("decode", [], lambda number: None).timing
    assert (timing.samples, timing.min_ms, timing.max_ms, faults) == (2, 10.0, 10.0, [])


@pytest.mark.parametrize(
    ("compile_s", "expected_ms"), [(0.15, [151, 1, 1, 1]), (0.0, [1, 1, 1, 1])]
)
def test_a_compile_is_not_shared_with_later_steps_whose_ends_were_not_seen(compile_s, expected_ms):
    steps = StepTimes(0.0)
    for number in range(1, 4):
        steps.add(None, is_traced=False, dispatched_s=compile_s + 1e-6 * number)
    steps.add(compile_s + 0.004, is_traced=False, dispatched_s=compile_s + 4e-6)
    found = steps.result("step", [], lambda number: None)
    assert [group.total_ms for group in found.groups] == pytest.approx(expected_ms, abs=0.01)
