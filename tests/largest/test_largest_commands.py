"""`--largest` on real models, from the command line and from Python."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from support.commands import jaxprof as command
from support.commands import write
from support.runs import steady
from support.tflite_models import dense_chain

import jaxprof
from jaxprof.backends.protocol import CutShort, WholeModel
from jaxprof.backends.xla.timing import whole
from jaxprof.errors import OutOfMemory
from jaxprof.largest import prober
from jaxprof.reports.tables import largest_facts
from jaxprof.results.largest import Ending, Largest, TriedValue
from jaxprof.results.profile import Case

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The limits suit a CPU.")

NET = """
import jax, jax.numpy as jnp, numpy as np

def make(width=24, heads=12, scale=1.0, unused=3, name="net"):
    open("builds", "a").write(".")
    def net(params, x):
        y = jnp.tanh(x @ params["w"])
        return y.reshape(len(x), heads, -1).sum(axis=1)
    return net, {"w": np.ones((16, round(width * scale)), "float32")}, np.ones((4, 16), "float32")

def required(width):
    return make(width)

def wide(scale=1.0):
    return make(100, heads=1, scale=scale)

def fixed():
    return (lambda x: jnp.tanh(x).reshape(2, 2, 16)), np.ones((4, 16), "float32")

def short(tokens):
    assert tokens.shape[1] <= 20, "too long"
    return tokens + 1

def sharded():
    net, params, x = make()
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    return net, params, jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
"""


@pytest.fixture(autouse=True)
def net(in_scratch_folder):
    write("net.py", NET)


def step(params, x):
    def loss(params):
        return jnp.mean((jnp.tanh(x @ params["a"]) @ params["b"]) ** 2)

    return jax.tree.map(lambda p, g: p - g, params, jax.grad(loss)(params))


def shape(*lengths):
    return jax.ShapeDtypeStruct(lengths, jnp.float32)


def test_the_largest_batch_is_exact_against_plain_jax_in_a_dozen_compiles():
    # Each example is a gigabyte, so that allocating a batch could not go unnoticed.
    params, features = {"a": shape(2**28, 4), "b": shape(4, 4)}, 2**28

    def plain(batch):
        found = jax.jit(step).lower(params, shape(batch, features)).compile().memory_analysis()
        return found.argument_size_in_bytes + found.output_size_in_bytes + found.temp_size_in_bytes

    fits, too_large, compiles = plain(1013), plain(1014), []

    def count(event, seconds, **_):
        compiles.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        run = jaxprof.summary(step, params, shape(8, features), largest="batch", max_memory=fits)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert run.largest.best == TriedValue(1013, True, fits)
    assert run.largest.next == TriedValue(1014, False, too_large)
    assert (run.cases[0].batch, run.cases[0].memory.total) == (1013, fits)
    assert len(run.largest.tried) <= sum(compiles) <= 12


def test_csv_has_the_answer_and_a_batch_does_not_build_the_model_again_and_again():
    done = command("summary", "net.py:make", "--largest=batch", "--max-memory=50kB", "--format=csv")
    row = done.rows[0]
    assert (row["largest"], row["largest_value"]) == ("batch", row["batch"])
    assert int(row["next_value"]) == int(row["batch"]) + 1
    assert int(row["model_memory_bytes"]) <= 50_000 < int(row["next_memory_bytes"])
    assert f"largest: batch {row['batch']} fits" in done.err
    with open("builds") as builds:  # noqa: PTH123
        assert builds.read() == ".."  # once for the search, and once for the table


@pytest.mark.parametrize("model", ["net.py:make", "net.py:required"])
def test_a_width_goes_by_the_values_that_the_model_takes(model):
    run = jaxprof.summary(model, largest="width", max_memory="10kB")
    best, too_large = run.largest.best, run.largest.next
    assert best.value % 12 == 0 and too_large.value == best.value + 12
    assert run.cases[0].memory.total == best.memory_bytes <= 10_000 < too_large.memory_bytes
    assert run.cases[0].swept == f"width={best.value}"
    assert f"{too_large.value} does not fit" in run.render()


def test_a_float_goes_in_hundredths():
    found = jaxprof.summary("net.py:wide", largest="scale", max_memory="10kB").largest
    assert found.next.value == pytest.approx(found.value + 0.01)


def test_an_image_keeps_its_shape():
    found = jaxprof.summary(jnp.tanh, shape(1, 8, 16, 3), largest="size", max_memory=4800).largest
    assert (found.value, found.next.value) == ("10x20", "11x22")


@pytest.mark.parametrize(
    ("model", "options"), [("net.py:sharded", {}), ("net.py:make", {"data_parallel": 2})]
)
def test_on_two_devices_the_batch_is_even_and_the_memory_is_that_of_one(model, options):
    run = jaxprof.summary(model, largest="batch", max_memory="10kB", **options)
    assert run.largest.value % 2 == 0 and run.largest.next.value == run.largest.value + 2
    alone = jaxprof.summary("net.py:make", batch=run.largest.value // 2, memory=True)
    assert run.largest.best.memory_bytes == alone.cases[0].memory.total


def test_a_chips_limit_is_what_jax_can_use_and_the_answer_is_an_estimate():
    run = jaxprof.summary(jnp.tanh, shape(1, 2**20), largest="batch", chip="t4")
    assert run.largest.value == 0.75 * 16 * 2**30 / (2 * 4 * 2**20)
    assert "is an estimate for the NVIDIA T4" in run.render()


def test_a_model_that_takes_no_more_says_so():
    done = command("summary", "net.py:short", "--input=1x8:int32", "--largest=size", "--for=t4")
    assert "20 fits" in done.out and "rejects larger values: AssertionError: too long" in done.out


def test_a_factory_is_not_asked_for_more_than_this_machine_has(monkeypatch):
    monkeypatch.setattr(prober, "free_bytes", lambda: 20_000)
    found = jaxprof.summary("net.py:make", largest="width", max_memory="1GB").largest
    assert found.ending is Ending.SEARCH_LIMIT and found.next is None
    assert 24 < found.value <= 10_000 / (16 * 4)


def test_layers_times_the_whole_model_until_the_memory_is_full_and_saves_the_answer():
    limits = ["--largest=batch", "--max-memory=5kB", "--budget=1000s"]
    done = command("layers", "net.py:make", *limits, "--runs=1", "--no-in-model", "--format=json")
    saved, printed = jaxprof.load(), json.loads(done.out)
    best, too_large = saved.largest.best, saved.largest.next
    assert saved.cases[0].batch == best.value and saved.cases[0].model_ms
    assert best.time_ms and too_large.time_ms is None  # What is too large is not run.
    assert printed["largest"]["ending"] == "found"
    assert f"{best.value} fits" in command("show").out
    assert f"{best.value} fits" in command("report", "-o", "-").out


def test_a_search_by_time_leaves_half_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(whole, "free_bytes", lambda: 2 * 5 * 128)
    options = {"largest": "batch", "budget": "1000s", "runs": 1, "in_model": False, "save": False}
    found = jaxprof.profile(jnp.tanh, shape(4, 16), **options).largest
    assert (found.value, found.next.value) == (5, 6)
    assert "at most half" in found.next.out_of_memory


def test_on_tflite_a_file_is_timed_whole_down_to_the_smallest_batch(tmp_path):
    file = str(dense_chain(tmp_path / "chain.tflite"))
    done = command("layers", file, "--batch=4", "--largest=batch", "--budget=1e-6us")
    assert done.code == 1 and "Even the smallest batch, 1, does not fit" in done.err, done.err


def test_a_budget_on_any_back_end_and_what_runs_out_of_memory_does_not_fit(toy):
    run = jaxprof.profile("net.py:make", largest="batch", budget="1s", save=False)
    assert run.largest.value == 1000 // len(run.rows)

    def run_out(spec, case):
        if case.batch > 50:
            raise OutOfMemory("The beads ran out.")

    toy.before = run_out
    run = jaxprof.profile("net.py:make", largest="batch", budget="1s", save=False)
    assert "51 does not fit: out of memory (The beads ran out)" in run.render()


def test_an_interrupt_says_what_is_known(toy):
    def interrupt(spec, case):
        if len(toy.measured) == 3:
            raise KeyboardInterrupt

    toy.before = interrupt
    done = command("layers", "net.py:make", "--largest=batch", "--budget=1s")
    assert done.code == 130 and "so far: batch 16 fits" in done.err


def test_resuming_measures_the_case_that_was_found_without_a_new_search(toy, monkeypatch):
    def cut_short(spec, case):
        raise CutShort(case, KeyboardInterrupt())

    def measure_whole(spec, is_enough):
        return WholeModel(steady(dict(spec.variant.args)["width"]), None)

    monkeypatch.setattr(toy, "measure_whole", measure_whole)
    toy.before = cut_short
    search = ["--arg=width=12", "--largest=width", "--budget=50ms"]
    assert command("layers", "net.py:make", *search).code == 130
    toy.before = lambda spec, case: None
    done = command("layers", "--resume=latest")
    assert done.code == 0, done.err
    assert [spec.variant.swept for spec in toy.measured] == ["width=48"] * 2
    assert "60 does not fit" in done.out and not jaxprof.load().partial


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("summary net.py:make --largest batch", 2, "--max-memory 4GB or --for h100"),
        ("layers net.py:make --budget 3ms", 2, "Add --largest batch"),
        ("summary net.py:make --largest batch --budget 3ms", 2, "Use `jaxprof layers`"),
        ("summary net.py:make --largest batch --max-memory 0", 2, "cannot be 0"),
        ("layers net.py:make --largest batch --budget 3", 2, "as in 30ms"),
        ("layers net.py:make --largest size --budget 3ms --batch 1,2", 2, "--batch cannot have"),
        ("layers net.py:make --largest size --budget 3ms --sweep width=12", 2, "with --sweep"),
        ("summary net.py:make --largest width=3 --for t4", 2, "add --batch, --size or --arg"),
        ("summary net.py:make --largest wdth --for t4", 2, "Did you mean 'width'?"),
        ("summary net.py:make --largest name --for t4", 2, "needs a number"),
        ("summary net.py:make --largest width --arg width=13 --for t4", 2, "cannot reshape"),
        ("summary --script net.py --largest width --for t4", 2, "cannot be combined with --script"),
        ("summary net.py:fixed --largest batch --for t4", 2, "takes only a batch of 4"),
        ("summary net.py:make --largest unused --for t4", 2, "memory does not grow with unused"),
        ("summary net.py:make --largest width --max-memory 1kB", 1, "smallest width, 12, does not"),
    ],
)
def test_bad_input(words, code, said):
    done = command(*words.split())
    assert (done.code, done.out) == (code, "")
    assert said in done.err


def test_a_search_is_not_resumed():
    with pytest.raises(jaxprof.JaxprofError, match="Drop --resume"):
        jaxprof.profile("net.py:make", largest="batch", budget="1ms", resume="latest")


def doubts_of(times_ms, again_ms):
    tried = [TriedValue(value, ms <= 30, time_ms=ms) for value, ms in times_ms.items()]
    found = Largest("depth", budget_ms=30, ending=Ending.FOUND, tried=tried)
    return " ".join(largest_facts.doubts(found, replace(Case([]), whole_model=steady(again_ms))))


def test_noise_and_dips_are_said_only_where_they_were_seen():
    assert doubts_of({2: 16, 3: 24, 4: 32}, 24) == ""
    close = doubts_of({2: 16, 40: 29.8, 41: 30.4}, 29.8)
    assert "times of 40 and 41 are within noise" in close and "2 is the largest that" in close
    again = doubts_of({2: 16, 3: 24, 4: 32}, 31)
    assert "within noise" in again and "3 took 31.0 ms, which is over the budget" in again
    assert "does not always grow" in doubts_of({1: 28, 2: 18, 3: 24, 4: 50}, 24)
