"""Several cases in one run, and the checks between them."""

import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.commands import NET, NET_ARGS, write
from support.commands import jaxprof as command
from support.tracing import normal

import jaxprof
from jaxprof.backends.xla import backend as on_xla
from jaxprof.results.machine import usable_cores
from jaxprof.sources.notation import parse_list

pytestmark = pytest.mark.one_python


@pytest.fixture(autouse=True)
def net():
    write("net.py", NET)


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("1,2,4,…,32", [1, 2, 4, 8, 16, 32]),
        ("8, 16, ..., 40", [8, 16, 24, 32, 40]),
        ("1,2,3,...,5,100", [1, 2, 3, 4, 5, 100]),
    ],
)
def test_a_series_goes_on_by_its_factor_or_its_step(text, numbers):
    assert parse_list(text) == list(map(str, numbers))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--batch", "1,0"], "batch of '0'"),
        (["--batch", "1,2,4,...,100"], "Cannot expand the series"),
        (["--batch", "1,2,...,999999999"], "the limit is 200"),
        (["--batch", "1,2,...,20", "--size", "8,9,...,20"], "260 cases"),
        (["--backward", "--device", "tflite"], "TFLite has no backward pass"),
        (["--threads", "1,255", "--device", "cpu"], "cannot have 255 threads"),
        (["--power", "0"], "--power cannot be"),
        (["--power", "nan"], "--power cannot be"),
        (["--columns", "memry"], "Did you mean"),
        (["--format", "deeppool", "--no-alone"], "Drop --no-alone"),
    ],
)
def test_a_bad_request_is_refused_before_any_measuring(options, cause, toy):
    done = command("layers", *NET_ARGS, "--device", "toy", *options)
    assert done.code == 2 and cause in done.err and toy.measured == []


def test_a_size_that_the_network_cannot_take_stops_the_sweep_before_it_starts(toy):
    done = command("layers", "tinyyolo", "--size", "64,100")
    assert done.code == 2 and "multiples of 32" in done.err and toy.measured == []


def test_each_case_has_its_own_samples():
    done = command("layers", *NET_ARGS, "--batch", "1,2", "--size", "8,12", "--runs", "3")
    assert (
        done.code == 0
        and "batch 2 12x12" in done.out
        and "examples/s" in done.out
        and "gains to" in done.out
    )
    cases = jaxprof.load().cases
    assert {row.alone.samples for case in cases for row in case.rows if row.is_layer} == {3}
    first = cases[0].rows[0].flops
    assert [case.rows[0].flops / first for case in cases] == [1, 2.25, 2, 4.5]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_each_thread_count_runs_on_that_many_cores_and_the_caller_gets_its_own_back(monkeypatch):
    measure, cores, own = on_xla.measure, [], usable_cores()

    def noting(*arguments, **options):
        cores.append(usable_cores())
        return measure(*arguments, **options)

    monkeypatch.setattr(on_xla, "measure", noting)
    counts = sorted({1, own})
    run = jaxprof.profile(nn.Dense(4), normal(2, 4), device="cpu", threads=counts, runs=1)
    assert cores == counts == [case.threads for case in run.cases] and usable_cores() == own


def cancelling(x):
    with jax.named_scope("scale"):
        x = 2 * x
    with jax.named_scope("cancel"):
        return (x + 1000) - 1000


def test_a_dtype_that_gives_wrong_values_shows_at_the_layer_where_it_happens():
    run = jaxprof.profile(cancelling, normal(64, 64), dtype=["float32", "bfloat16"], runs=1)
    exact, rough = run.cases
    assert {row.error for row in exact.rows} == {None} and rough.reference.endswith("float32")
    scale, cancel = rough.rows[:2]
    assert 0 < scale.error < 0.01 and cancel.error > 0.3
    (warning,) = (w for w in rough.warnings if w.code == "large-error")
    assert "cancel" in warning.message and "bfloat16 error" in run.render()


def test_a_second_device_is_checked_against_the_first():
    run = jaxprof.profile(nn.Dense(4), normal(2, 4), device=jax.devices("cpu"), runs=1)
    assert [case.rows[0].error for case in run.cases] == [None, 0]


@pytest.mark.parametrize(
    ("function", "last", "found"),
    [
        (jnp.log, jnp.nan_to_num, "a NaN"),
        (lambda x: jnp.exp(200 * x), jnp.negative, "an infinity"),
        (lambda x: jnp.exp(200 * x), jnp.nan_to_num, None),
    ],
)
def test_the_first_nan_is_named_and_so_is_an_infinity_that_reaches_the_output(
    function, last, found
):
    def model(x):
        with jax.named_scope("fine"):
            x = x @ x
        with jax.named_scope("culprit"):
            x = function(x)
        with jax.named_scope("last"):
            return last(x)

    (case,) = jaxprof.profile(model, normal(8, 8), runs=1, save=False).cases
    said = [w.message.partition(",")[0] for w in case.warnings if w.code == "not-finite"]
    assert said == [f"culprit is the first layer to give {found}"] * bool(found)


def test_an_attention_mask_is_no_infinity_to_warn_of():
    def model(x):
        with jax.named_scope("mask"):
            x = jnp.where(jnp.tri(8, dtype=bool), x, -jnp.inf)
        with jax.named_scope("softmax"):
            return jax.nn.softmax(x)

    (case,) = jaxprof.profile(model, normal(8, 8), runs=1, save=False).cases
    assert "not-finite" not in {warning.code for warning in case.warnings}


def test_saved_arrays_and_gradients_that_should_be_zero_give_no_false_error():
    model = nn.Sequential([nn.Dense(32), nn.BatchNorm(use_running_average=False), nn.Dense(4)])
    options = {"dtype": ["float32", "bfloat16"], "backward": True, "runs": 1, "in_model": False}
    rows = jaxprof.profile(model, normal(8, 16), **options).cases[1].rows
    assert len(rows) == 6 and all(0 < row.error < 0.05 for row in rows)


def test_a_clip_with_no_upper_bound_is_not_an_infinity_in_the_backward_pass():
    model = nn.Sequential([nn.Dense(8), lambda x: jnp.clip(x, 0.0, jnp.inf), nn.Dense(4)])
    (case,) = jaxprof.profile(model, normal(2, 4), backward=True, runs=1, save=False).cases
    assert "not-finite" not in {warning.code for warning in case.warnings}


def test_memory_that_ran_out_during_autotuning_is_named_as_the_cause(monkeypatch):
    cause = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.34GiB."

    def fail(*_, **__):
        raise RuntimeError(f"NOT_FOUND: Failed to get configs.\nEXECUTION FAILED: {cause} [tf='']")

    monkeypatch.setattr("jaxprof.backends.xla.backend.measure", fail)
    with pytest.raises(jaxprof.JaxprofError) as caught:
        jaxprof.profile(nn.Dense(4), normal(2, 4), device="cpu", save=False)
    assert caught.value.cause.startswith(f"Out of memory on cpu: {cause}\n")
