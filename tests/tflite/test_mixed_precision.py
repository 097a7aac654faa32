"""Finding the layers that quantising hurts, and keeping them in float."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from support.commands import jaxprof as command
from support.commands import write

import jaxprof
from jaxprof.backends.tflite.converter.float_parts import kept_layers
from jaxprof.tuning import choosing, search
from jaxprof.tuning.bench import Effort

pytestmark = pytest.mark.one_python

# One of `spike`'s outputs is 1000 times the others, and `block/next` undoes that. So int8 rounds
# the others away between the two, and `block/next` is where that shows.
OUTLIER = """
import flax.linen as nn, jax, numpy as np

class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(32, name="next")(x)

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(32, name="spike")(nn.relu(nn.Dense(32, name="first")(x)))
        return nn.Dense(32, name="last")(nn.relu(Block(name="block")(nn.relu(x))))

def make():
    x = np.random.default_rng(0).standard_normal((16, 32), "float32")
    weights = jax.tree.map(np.array, Net().init(jax.random.key(0), x))
    weights["params"]["spike"]["kernel"][:, 0] *= 1000
    weights["params"]["block"]["next"]["kernel"][0] /= 1000
    return (lambda x: Net().apply(weights, x)), x
"""
INT8 = ["net.py:make", "--quantize", "int8"]
NAMES = ["stem", "block1/conv", "block1/relu", "block10/conv", "x[0]", "relu", "relu#2"]


def measured(*options):
    done = command("layers", *options, "--device", "tflite", "--runs", "1")
    assert done.code == 0, done.err
    return done, {row.layer: row for row in jaxprof.load().rows}


def test_own_errors_name_the_layers_to_keep_and_keeping_them_mends_the_model():
    write("net.py", OUTLIER)
    done, rows = measured(*INT8)
    assert rows["spike"].error < 0.05 < 0.25 < rows["last"].error
    assert min(rows["spike"].own_error, rows["block/next"].own_error) > 0.25
    assert 0 < max(rows["first"].own_error, rows["last"].own_error) < 0.05
    assert "Own error" in done.out
    for said in (done.err, command("convert", *INT8, "-o", "net.tflite").err):
        assert "against that of JAX" in said and said.count("--keep-float") == 2
        assert "--keep-float spike" in said and "--keep-float block/next" in said

    keep = ["--keep-float", "sp*", "--keep-float", "block"]
    done, rows = measured(*INT8, *keep)
    types = [rows[name].compute_dtype for name in ("first", "spike", "block/next", "last")]
    assert types == ["int8", "float32", "float32", "int8"]
    assert rows["last"].error < 0.05 and rows["spike"].own_error == 0
    assert (
        "against that of JAX"
        not in done.err + command("convert", *INT8, *keep, "-o", "n.tflite").err
    )


def test_weights_of_four_bits_take_half_a_byte():
    write("net.py", OUTLIER)
    _, rows = measured("net.py:make", "--quantize", "int4", "--keep-float", "block/next")
    first, kept = rows["first"], rows["block/next"]
    assert (first.weight_dtype, kept.weight_dtype) == ("int4", "float32")
    assert 32 * 32 / 2 <= first.weight_bytes <= 32 * 32 / 2 + 32 * 4
    assert 0.02 < first.error < 0.3 and first.own_error > 0.02


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["block1"], [1, 2]),
        (["block1/"], [1, 2]),
        (["block*/conv"], [1, 3]),
        (["block?"], [1, 2]),
        (["x[0]", "relu"], [4, 5]),
        (["stem, relu#2"], [0, 6]),
    ],
)
def test_a_pattern_is_a_layer_a_module_or_has_wildcards(patterns, expected):
    assert kept_layers(patterns, NAMES) == expected


def test_a_pattern_that_matches_nothing_lists_the_nearest_names():
    write("net.py", OUTLIER)
    done = command("convert", *INT8, "--keep-float", "spkie", "-o", "net.tflite")
    assert done.code == 2 and "matches no layer" in done.err and "nearest are: spike," in done.err


def test_convert_warns_of_training_mode_and_labels_the_state():
    source = """
import numpy as np
from flax import nnx

def make():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(20, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs))
"""
    write("net.py", source)
    np.save("x.npy", np.random.default_rng(0).standard_normal((4, 20), "float32"))
    done = command("convert", "net.py:make", "--input", "x.npy", "-o", "net.tflite", "--batch", "4")
    assert done.code == 0 and "is in training mode" in done.err and "model.eval()" in done.err
    outputs = [line for line in done.out.splitlines() if "output_" in line]
    assert ["(updated state" in line for line in outputs] == [False, True, True]
    assert "mean, a constant in the file)" in outputs[1].replace("/value", "")


def test_tune_keeps_the_fewest_layers_in_float_and_its_command_writes_that_file(monkeypatch):
    monkeypatch.setattr(search, "_SCREENING", Effort(3, 0, wants_layers=False))
    monkeypatch.setattr(choosing, "_CONFIRMING", Effort(3, 0))
    write("net.py", OUTLIER)
    done = command("tune", *INT8, "--device=tflite", "--runs=1", "--max-error=10%", "--format=json")
    result = json.loads(done.out)
    best = result["best"]
    assert best["keep_float"] == ["spike", "block/next"]
    assert best["error"] < 0.1 < result["original"]["error"]
    assert {each["experiment"] for each in result["candidates"]} >= {"quantisation", "accelerator"}
    convert = shlex.split(best["lines"].splitlines()[0])
    assert command(*convert[1:]).code == 0
    assert Path(convert[-1]).stat().st_size == jaxprof.load().cases[0].deployment.model_bytes
    assert command(*shlex.split(best["lines"].splitlines()[-1])[1:], "--runs=1").code == 0
