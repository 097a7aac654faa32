"""Slowdowns and growing memory. The jobs' clocks are made up, so no test depends on the machine."""

import random
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.jobs import TINY, run, words

import jaxprof
from jaxprof.job.peers import Peers
from jaxprof.job.timing.functions import JaxprSummary, JittedFunctions
from jaxprof.job.timing.ledger import Category, Ledger
from jaxprof.job.timing.stacks import StackReader, StackSample
from jaxprof.job.timing.step_times import StepTimes
from jaxprof.job.trends import memory_growth, watch
from jaxprof.job.trends.gauges import Load, LoadGauge, host_bytes
from jaxprof.job.trends.history import MOST_KEPT
from jaxprof.reports.page.job_data import job_data
from jaxprof.results.job import CHANGED, PYTHON, Cause, Compile, JobPart
from jaxprof.results.profile import Case, Profile, Row
from jaxprof.results.store import RunStore

LOADER = Category(PYTHON, StackSample(PYTHON, "train.py", 8, "load"))
SAVING = Category(PYTHON, StackSample(PYTHON, "train.py", 20, "save"))
DEVICE = Category("step")
QUIET = Load(cores=1.5, waiting=0.02, probe_s=1e-5)
LAYERS = {"embed": 1.0, "attention": 3.0, "mlp": 4.0}
MB = 10**6


def case_of(layers):
    rows = [Row(at, name, "dense", in_model_ms=ms) for at, (name, ms) in enumerate(layers.items())]
    return Case(rows, device="cpu", program="step")


class MadeUpJob:
    """The real ledger, step times and watch, driven by functions of the step's number."""

    def __init__(self, monkeypatch):
        self.load, self.layers, self.bytes = lambda n: QUIET, lambda n: LAYERS, lambda n: 500 * MB
        self.notes, self.windows, self.compiles, self.number = [], [], [], 0
        self.ledger, functions = Ledger(), JittedFunctions()
        self.step = functions.step = functions.named("step", 0.0)
        monkeypatch.setattr(watch.LoadGauge, "read", lambda _: self.load(self.number))
        monkeypatch.setattr(watch, "host_bytes", lambda: self.bytes(self.number))
        monkeypatch.setattr(watch, "time", SimpleNamespace(thread_time=lambda: 0.0))
        watcher = SimpleNamespace(
            functions=functions,
            peers=Peers(),
            windows=SimpleNamespace(is_allowed=True, is_open=False),
            later=SimpleNamespace(is_busy=False, ask=self._trace),
            programs=SimpleNamespace(cases=lambda as_traced: [case_of(LAYERS)]),
            compiles=SimpleNamespace(listed=lambda: self.compiles),
        )
        is_users = StackReader().is_users
        self.watch = watch.TrendWatch(self.ledger, watcher, is_users, self.notes.append)

    def _trace(self, window):
        self.windows.append(self.number)
        window.cases = [case_of(self.layers(self.number))]
        window.traced_steps = range(self.number, self.number + 25)
        window.on_done(window)

    def run(self, steps, times_ms, noise=0.05, traced=range(4, 29)):
        chance = random.Random(steps)
        for self.number in range(1, steps + 1):
            for category, ms in times_ms(self.number).items():
                seconds = ms / 1000 * chance.lognormvariate(0, noise)
                self.ledger.charge(self.ledger.reached_s + seconds, category)
            self.step.steps.add(self.ledger.reached_s, is_traced=self.number in traced)
            self.ledger.count_steps("step", self.number)
            self.watch.on_tick()
        self.watch.finish()
        return self.watch.slowdowns()

    def profile(self):
        steps = self.step.steps.result("step", self.ledger.rounds(), self.ledger.cause_of_step)
        part = JobPart(1000 * self.ledger.reached_s, [], [], self.compiles, steps, {}, 10.0)
        found = {"slowdowns": self.watch.slowdowns(), "memory_growth": self.watch.memory_growth()}
        return Profile("train.py", [], job=[replace(part, **found)])

    def text(self):
        return words(self.profile().render())


@pytest.fixture
def job(monkeypatch):
    return MadeUpJob(monkeypatch)


def usual(number):
    return {LOADER: 2, DEVICE: 8}


def from_step(first, later):
    return lambda number: later if number >= first else usual(number)


def test_a_slower_loader_is_named_with_its_step_in_every_format(job):
    (found,) = job.run(1200, from_step(407, {LOADER: 4, DEVICE: 8}))
    assert abs(found.since_step - 407) <= 5 and not found.is_gradual
    assert (found.before_ms, found.after_ms) == pytest.approx((10, 12), rel=0.02)
    assert found.cause is Cause.PART and found.parts[0].place.short == "train.py:8"
    said = f"Since step {found.since_step}, steps take 20% longer"
    (note,) = job.notes
    assert "The extra time is in load (train.py:8)" in note and job.windows == []
    store = RunStore("traces")
    store.save(replace(job.profile(), id=store.new_id()))
    saved = jaxprof.load(logdir="traces")
    assert saved.job[0].slowdowns == [found]
    assert said in words(saved.render()) and "none was slow" not in saved.render()
    assert said in words(saved.render("md"))
    assert f'"since_step": {found.since_step}' in saved.render("json")
    page = job_data(saved)
    assert said in page["findings"][0] and page["steps"]["slowedAt"] == [found.since_step]


def test_a_line_outside_any_function_has_its_own_time(job):
    first, second = (Category(PYTHON, StackSample(PYTHON, "a.py", x, "<module>")) for x in (3, 4))
    (found,) = job.run(1200, lambda n: {first: 4, second: 1 if n < 500 else 5, DEVICE: 8})
    line = found.parts[0]
    assert (line.place.line, line.before_ms, line.after_ms) == pytest.approx((4, 1, 5), rel=0.05)


def test_steps_since_a_slowdown_are_not_listed_one_by_one(job):
    slower = from_step(900, {LOADER: 40, DEVICE: 8})
    job.run(1000, lambda n: slower(n) | ({SAVING: 500} if n == 950 else {}))
    assert [each.number for each in job.profile().job[0].lone_slow_steps()] == [950]


def test_a_slower_layer_is_named_from_one_new_window(job):
    job.layers = lambda n: {name: 1.1 * ms for name, ms in (LAYERS | {"attention": 5.0}).items()}
    (found,) = job.run(1500, from_step(500, {LOADER: 2, DEVICE: 10}))
    assert abs(found.since_step - 500) <= 5 and len(job.windows) == 1
    assert found.cause is Cause.LAYERS and found.layers[0].name == "attention"
    assert "The layer attention of step grew most: 3.00 ms → 5.50 ms" in job.notes[0]


def test_a_layer_is_not_blamed_because_the_others_became_faster(job):
    job.layers = lambda n: {"embed": 0.7, "attention": 3.2, "mlp": 2.8}
    assert job.run(1500, from_step(500, {LOADER: 2, DEVICE: 10})) == []


def test_layers_are_not_held_against_a_first_trace_of_shorter_while_loops(job):
    job.step.summary = JaxprSummary(has_while=True)
    job.layers = lambda n: LAYERS | {"attention": 25.0}
    (found,) = job.run(1000, lambda n: {LOADER: 2, DEVICE: 20 if n < 500 else 30})
    assert (found.cause, found.parts[0].name, found.layers) == (Cause.PART, "step", [])


def test_a_while_loop_that_runs_longer_is_not_taken_for_the_machine(job):
    job.step.summary = JaxprSummary(has_while=True)
    job.layers = lambda n: {name: 1.5 * ms for name, ms in LAYERS.items()}
    (found,) = job.run(1200, from_step(500, {LOADER: 2, DEVICE: 12}))
    assert (found.cause, found.parts[0].name) == (Cause.PART, "step")


@pytest.mark.parametrize(("steps", "windows"), [(1500, 0), (12_000, 1)])
def test_a_window_of_many_operations_waits_until_the_job_can_afford_it(job, steps, windows):
    job.step.summary = JaxprSummary(operations=20_000)
    job.run(steps, from_step(500, {LOADER: 2, DEVICE: 12}))
    assert len(job.windows) == windows


def test_a_steady_drift_is_told_from_a_sudden_change(job):
    (found,) = job.run(3000, lambda n: {LOADER: 2 + max(n - 1000, 0) / 400, DEVICE: 8})
    assert found.is_gradual and abs(found.since_step - 1000) < 200
    assert found.parts[0].name == "train.py:load" and found.ratio == pytest.approx(1.5, abs=0.06)
    assert "slowed steadily since about step" in job.text() and len(job.notes) == 1


def test_two_changes_are_both_found(job):
    found = job.run(
        1800, lambda n: {LOADER: 2 if n < 500 else 6, DEVICE: 8, SAVING: 0.1 if n < 1200 else 9}
    )
    assert [round(each.since_step, -2) for each in found] == [500, 1200]
    assert [each.parts[0].place.function for each in found] == ["load", "save"]


@pytest.mark.parametrize("period", [7, 15, 25, 100])
def test_a_change_is_found_among_checkpoints(job, period):
    slower = from_step(600, {LOADER: 5, DEVICE: 8})
    (found,) = job.run(1400, lambda n: slower(n) | ({} if n % period else {SAVING: period / 2}))
    assert abs(found.since_step - 600) <= 20 and found.parts[0].place.function == "load"


NO_SLOWDOWNS = {
    **{
        f"a checkpoint in each {period} steps": (
            lambda n, period=period: usual(n) | ({} if n % period else {SAVING: 300})
        )
        for period in (3, 11, 13, 20, 27, 100, 499)
    },
    "warm-up": lambda n: {LOADER: 2, DEVICE: 8 + 20 * 0.99**n},
    "a full queue at first": lambda n: {LOADER: 0.1 if n < 50 else 5, DEVICE: 8},
    "one slow step": lambda n: {LOADER: 5000 if n == 995 else 2, DEVICE: 8},
    "a fetch in every tenth step": lambda n: {DEVICE: 1 if n % 10 else 91},
    "a hitch that passes": lambda n: {LOADER: 9 if 500 < n < 700 else 2, DEVICE: 8},
    "a hitch at the very end": lambda n: {LOADER: 9 if n > 970 else 2, DEVICE: 8},
}


@pytest.mark.parametrize("times_ms", NO_SLOWDOWNS.values(), ids=NO_SLOWDOWNS)
def test_these_are_no_slowdowns(job, times_ms):
    assert job.run(1000, times_ms, noise=0.15) == [] and job.notes == []


def test_steps_that_jaxprof_traces_are_no_slowdown_and_are_marked(job):
    assert job.run(600, from_step(400, {LOADER: 2, DEVICE: 30}), traced=range(400, 601)) == []
    assert job.profile().job[0].steps.slow == []
    assert "Slowed by jaxprof 201 steps, to trace and to name layers: 400 to 600" in job.text()


def test_a_step_that_jaxprof_held_up_is_marked_and_is_not_slow():
    steps = StepTimes(0.0)
    for number in range(1, 41):
        held_s = 2.0 if number >= 20 else 0.0
        steps.add(0.01 * number + held_s, is_traced=False, own_s=held_s + 1e-5 * number)
    found = steps.result("step", [], lambda number: "step")
    assert [at for at, group in enumerate(found.groups, 1) if group.is_held] == [20]
    assert (found.slow, found.slowed, found.timing.max_ms) == ([], 1, pytest.approx(10))


@pytest.mark.parametrize(
    ("later", "load", "cause"),
    [
        ({LOADER: 2, DEVICE: 14}, Load(1.0, 0.4, 1e-5), Cause.LESS_CPU),
        ({LOADER: 2, DEVICE: 12}, Load(1.5, 0.02, 1.4e-5), Cause.SLOWER_CPU),
        ({LOADER: 2, DEVICE: 12}, QUIET, Cause.ALL_ALIKE),
    ],
)
def test_the_machine_is_blamed_and_no_line_or_layer(job, later, load, cause):
    job.load = lambda n: load if n >= 500 else QUIET
    job.layers = lambda n: {name: 1.5 * ms for name, ms in LAYERS.items()}
    (found,) = job.run(1200, from_step(500, later))
    assert (found.cause, found.parts, found.layers) == (cause, [], [])
    assert "the machine" in job.text() and "What slowed" not in job.text()


@pytest.mark.parametrize(("cores", "is_named"), [(0.35, False), (0.42, True)])
def test_on_a_crowded_machine_a_small_rise_counts_only_with_more_cpu_time(job, cores, is_named):
    job.load = lambda n: Load(0.42 if n < 500 else cores, 0.7, 1e-5)
    found = job.run(1200, from_step(500, {LOADER: 4, DEVICE: 8}))
    assert [each.is_on_host for each in found] == ([True] if is_named else [])


@pytest.mark.parametrize("is_recompiled", [False, True])
def test_all_parts_slowing_alike_is_the_machine_unless_the_step_changed(job, is_recompiled):
    if is_recompiled:
        job.compiles.append(Compile("step", None, 0, 1, 1, cause=CHANGED, step=499))
    (found,) = job.run(1200, lambda n: dict.fromkeys([LOADER, DEVICE], 5 if n < 500 else 8))
    assert found.cause.is_machine != is_recompiled
    assert ("compiled again in step 500" in job.text()) == is_recompiled


def test_a_slowdown_that_was_told_stays_in_the_run_once_it_ends(job):
    (found,) = job.run(2000, lambda n: {LOADER: 12 if 500 <= n < 1200 else 2, DEVICE: 8})
    assert found.has_ended and abs(found.last_step - 1200) <= 20 and len(job.notes) == 1
    assert "From step 500 to about step" in job.text()


def test_a_job_of_days_keeps_little_and_takes_few_windows(job):
    def times_ms(number):
        return {LOADER: 10_000, DEVICE: 40_000 * 2 ** max(number // 200 - 16, 0)}

    job.layers = lambda n: LAYERS | {"mlp": times_ms(n)[DEVICE] / 5000 - 4}
    found = job.run(4200, times_ms)
    assert len(job.windows) == 3 and len(job.watch._steps.stretches) <= MOST_KEPT
    assert 0 < job.windows[0] - 3400 < 100 and found[-1].after_ms > 500_000
    assert job.notes[0].startswith(("Since step 3,40", "Since step 3,39"))


def test_memory_that_keeps_growing_is_given_to_the_line_of_its_arrays(job):
    kept = []

    def times_ms(number):
        if number > 200 and number % 10 == 0:
            kept.append(jnp.zeros(MB, "uint8"))
        return {DEVICE: 200}

    job.bytes = lambda n: 500 * MB + MB * len(kept)
    job.run(700, times_ms)
    (found,) = job.watch.memory_growth()
    assert abs(found.since_step - 200) <= 20
    assert found.bytes_per_step == pytest.approx(MB / 10, rel=0.1)
    (arrays,) = found.arrays
    assert "jnp.zeros(MB" in arrays.place.text
    assert arrays.bytes_per_step == pytest.approx(MB / 10, rel=0.1)
    assert "Arrays created at test_trends.py:" in job.text() and len(job.notes) == 1


def test_a_census_of_trees_that_repeat_has_their_true_size(monkeypatch):
    monkeypatch.setattr(memory_growth, "_MOST_PLACED", 300)
    monkeypatch.setattr(memory_growth, "_MOST_READ", 600)
    large, small = np.ones(4096, "f"), np.ones(4, "f")
    trees = [jax.device_put(x) for _ in range(600) for x in (large, small)]
    monkeypatch.setattr(jax, "live_arrays", lambda: trees)
    census = memory_growth.take_census(1, StackReader().is_users)
    assert census.total == pytest.approx(600 * large.nbytes, rel=0.1)


def test_memory_that_no_array_holds_has_an_unknown_line(job):
    job.bytes = lambda n: 500 * MB + n * MB // 4 + (50 * MB if n % 70 < 10 else 0)
    job.run(600, usual)
    assert "has grown by 2" in job.text() and "source line is unknown" in job.text()


@pytest.mark.parametrize(
    "megabytes",
    [
        lambda n: min(n, 700),
        lambda n: 900 * (1 - 0.995**n),
        lambda n: 800 * (n > 900),
        lambda n: n % 130,
        lambda n: n / 100,
    ],
    ids=["a cache that fills", "one that fills ever slower", "one allocation", "freed", "little"],
)
def test_these_are_no_leaks(job, megabytes):
    job.bytes = lambda n: int((500 + megabytes(n)) * MB)
    job.run(1000, usual)
    assert job.watch.memory_growth() == []


def test_the_gauges_read_this_process():
    gauge, before = LoadGauge(), host_bytes()
    gauge.read()
    block = b"x" * (100 * MB)
    load = gauge.read()
    assert 0.5 * len(block) < host_bytes() - before < 2 * len(block)
    assert load.cores > 0 and load.probe_s > 0 and 0 <= load.waiting <= 1


def test_a_running_job_hears_of_its_slowdown():
    script = """
def load(number):
    time.sleep(0.003 if number < 250 else 0.05)

for number in range(1, 400):
    load(number)
    jax.block_until_ready(step(x))
print("the end", file=sys.stderr)
"""
    done, saved = run(TINY + script)
    while_running = words(done.err.partition("the end")[0])
    assert "note: Since step 2" in while_running and "load (train.py:" in while_running
    found = max(saved.job[0].slowdowns, key=lambda each: each.ratio)
    assert abs(found.since_step - 250) <= 20 and found.parts[0].place.function == "load"
