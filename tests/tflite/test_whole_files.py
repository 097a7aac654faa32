"""Files with several signatures, tied weights and caches, and what `convert` says of them."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.interpreter import Interpreter
from jax import lax
from support.commands import jaxprof as command
from support.commands import write
from support.samples import sample
from support.tracing import normal, traced

import jaxprof
from jaxprof.backends.tflite.converter.lowering.flat_model import FlatModel
from jaxprof.backends.tflite.flatbuffer.model_file import Graph, read_model
from jaxprof.backends.tflite.flatbuffer.number_types import describe_quantization
from jaxprof.converting.models import from_command_line
from jaxprof.options.groups import EdgeOptions, ModelOptions

pytestmark = pytest.mark.one_python

LM = """
import jax, jax.numpy as jnp, numpy as np
draw = np.random.default_rng(0).standard_normal
params = {"table": draw((2000, 128), "f"), "mix": draw((128, 128), "f") / 11}

def step(params, tokens, start, past):
    x = (params["table"][tokens] @ params["mix"]).reshape(1, -1, 4, 32)
    at = start + jnp.arange(tokens.shape[1])
    past = past.at[:, at].set(x)
    scores = jnp.einsum("bqhd,bkhd->bhqk", x, past) / 32
    scores = jnp.where(jnp.arange(64) <= at[:, None], scores, -1e9)
    y = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), past).reshape(1, -1, 128)
    return {"logits": (y * 0.25) @ params["table"].T * 0.5, "past": past}

def prefill():
    return step, params, np.array([[5, 9, 2]], "i"), np.int32(0), np.zeros((1, 64, 4, 32), "f")
def decode():
    return step, params, np.array([[7]], "i"), np.int32(3), draw((1, 64, 4, 32), "f")
"""
WEIGHT_BYTES = (2000 + 128) * 128  # in int8


def error(actual, expected):
    return float(np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected))


def test_prefill_and_decode_share_one_file_its_weights_and_a_cache_that_is_updated_in_place():
    write("lm.py", LM)
    done = command("convert", "lm.py:prefill", "lm.py:decode", "--quantize=dynamic", "-olm.tflite")
    assert done.code == 0, done.err
    assert WEIGHT_BYTES < Path("lm.tflite").stat().st_size < 1.4 * WEIGHT_BYTES
    assert re.search(r"2 signatures that share 27\d kB of weights", done.out)
    of_prefill, of_decode = done.out.split("Signature decode:")
    assert "  input_0: 1x1 int32 (tokens)\n" in of_decode
    assert "  output_0: 1x1x2000 float32 (result/logits)\n" in of_decode
    assert "  input_2 -> output_1: 1x64x4x32 float32 (past), state, in place\n" in of_decode
    assert "(past), state\n" in of_prefill  # Its three writes pass through other tensors.
    assert re.search(r"outside XNNPACK: \d+ of \d+ \(.*1 DYNAMIC_UPDATE_SLICE", of_decode)
    assert not re.search(r"outside XNNPACK: .*FULLY_CONNECTED", done.out)
    assert re.search(r"Copies added: 3\d\.\d kB a call \(\d TRANSPOSE\)", of_prefill)
    assert re.search(r"Copies added: [12]\.\d+ kB a call", of_decode)  # The cache is 33 kB.

    exec(LM, lm := {})
    step, params, tokens, _, past = lm["prefill"]()
    runner = Interpreter("lm.tflite").get_signature_runner("prefill")
    own_past = runner(input_0=tokens, input_1=np.array(0, "i"), input_2=past)["output_1"]
    past = step(params, tokens, 0, jnp.asarray(past))["past"]
    model = CompiledModel.from_file("lm.tflite")
    inputs = {
        f"input_{i}": model.create_input_buffer_by_name("decode", f"input_{i}") for i in range(3)
    }
    logits = model.create_output_buffer_by_name("decode", "output_0")
    inputs["input_2"].write(own_past)
    for token, start in ((7, 3), (1999, 4), (3, 64), (8, 5)):  # JAX drops the write at 64.
        inputs["input_0"].write(np.array([[token]], "i"))
        inputs["input_1"].write(np.array([start], "i"))
        model.run_by_name("decode", inputs, {"output_0": logits, "output_1": inputs["input_2"]})
        expected = step(params, np.array([[token]]), start, past)
        past = expected["past"]
        assert error(logits.read(2000, np.float32), expected["logits"].ravel()) < 0.04
        assert error(inputs["input_2"].read(past.size, np.float32), past.ravel()) < 0.04

    run = jaxprof.profile("lm.tflite", runs=1, save=False)
    assert [case.signature for case in run.cases] == ["prefill", "decode"]
    assert all(case.model_ms and case.rows_ms for case in run.cases)
    assert "signature decode · int8 weights, float32 activations" in " ".join(run.render().split())


def test_python_names_signatures_and_int8_stores_a_tied_table_once():
    table = jnp.asarray(normal(2000, 128))

    def tied(tokens):
        return jnp.tanh(table[tokens]) @ table.T * 0.5

    def reads_the_old_state(x, at, cache):
        return cache.sum(0), lax.dynamic_update_slice(cache, x, (at, 0))

    models = {
        "tied": (tied, np.arange(8, dtype="i")[None]),
        "other": (reads_the_old_state, normal(1, 4), np.int32(2), normal(6, 4)),
    }
    written = jaxprof.convert(models, output="two.tflite", quantize={"tied": "int8"})
    assert written.size_bytes == Path("two.tflite").stat().st_size < 1.2 * table.size
    assert written.signatures["tied"].checks[0].error < 0.04
    (state,) = written.signatures["other"].states
    assert (state.input.name, state.output.name, state.is_in_place) == (
        "input_2",
        "output_1",
        False,
    )
    assert list(Interpreter("two.tflite").get_signature_list()) == ["tied", "other"]


def test_each_signature_gets_its_name_and_its_own_options():
    options = ModelOptions(input_texts=("a=1x4", "decode=1x1", "x=y.npy"))
    requests = from_command_line(["a=m.py:make", "m.py:decode"], options, EdgeOptions())
    found = {name: (x.model.target, *x.model.input_texts) for name, x in requests.items()}
    assert found == {
        "a": ("m.py:make", "1x4", "x=y.npy"),
        "decode": ("m.py:decode", "1x1", "x=y.npy"),
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["lm.py:decode", "./lm.py:decode"], "would both be the signature 'decode'"),
        (["lm.py:absent", "lm.py:decode"], "absent"),
        (["lm.py:decode", "--rule=one_hot"], "TFLite has no rule 'one_hot'"),
        (["lm.py:decode", "--rule=phases"], "--rule phases fits no operation"),
        (["lm.py:decode", "--rule=phases:absent"], "'absent' matches no layer"),
    ],
)
def test_a_bad_request_leaves_the_file_as_it_was(arguments, words):
    write("lm.py", LM)
    write("lm.tflite", "old")
    done = command("convert", *arguments, "-o", "lm.tflite")
    assert (done.code, Path("lm.tflite").read_text()) == (2, "old") and words in done.err


def lowered(function, *arrays):
    """The function as the converter gets it."""
    graph = traced(function, *arrays).graph
    inputs = graph.block.inputs

    def flat(*own):
        given = {**graph.constants, **dict(zip(inputs, own, strict=True))}
        return FlatModel(graph).evaluate(given, inputs)[0]

    return jax.jit(flat)


@pytest.mark.parametrize(
    "write_into",
    [
        lambda cache, x, at: cache.at[:, at[0]].set(x),
        lambda cache, x, at: cache.at[1, at].set(x),
        lambda cache, x, at: cache.at[jnp.arange(3), at].set(x, mode="clip"),
        jax.vmap(lambda cache, x, at: cache.at[at].set(x)),
        jax.vmap(lambda cache, x, at: lax.dynamic_update_slice(cache, x[None, 1:], (at, 1))),
    ],
)
def test_a_scatter_becomes_updates_that_drop_and_clamp_as_it_does(write_into):
    cache, x = normal(3, 6, 4), normal(3, 4, seed=1)
    flat = lowered(write_into, cache, x, np.zeros(3, "i"))
    assert "scatter" not in str(jax.make_jaxpr(flat)(cache, x, np.zeros(3, "i")))
    for at in np.array([[0, 2, 4], [5, 6, 1], [9, 5, -7], [-1, 0, 99]], "i"):
        np.testing.assert_array_equal(flat(cache, x, at), write_into(cache, x, at))


@pytest.mark.parametrize(
    ("formula", "left", "right", "is_rewritten"),
    [
        ("bqhd,bkhd->bhqk", (2, 1, 4, 32), (2, 64, 4, 32), True),
        ("kbhd,hbk->hbd", (64, 2, 4, 32), (4, 2, 64), True),
        ("bqhd,bkhd->bhqk", (2, 2, 4, 32), (2, 64, 4, 32), False),  # two queries
        ("bhqd,bhkd->bhqk", (2, 4, 1, 32), (2, 4, 64, 32), False),  # The heads are first already.
    ],
)
def test_one_query_reads_a_cache_in_its_stored_order(formula, left, right, is_rewritten):
    arrays = normal(*left), normal(*right, seed=1)
    flat = lowered(lambda a, b: jnp.einsum(formula, a, b), *arrays)
    assert ("dot_general" not in str(jax.make_jaxpr(flat)(*arrays))) == is_rewritten
    np.testing.assert_allclose(flat(*arrays), np.einsum(formula, *arrays), atol=1e-4)


def test_the_rules_for_transposed_convolutions_and_one_hots_convert():
    kernels, table = list(normal(2, 4, 4, 3, 3)), normal(50, 6)

    def model(x, tokens):
        for name, kernel in zip("ab", kernels, strict=True):
            with jax.named_scope(name):
                x = lax.conv_transpose(x, kernel, (2, 2), "SAME")
        return x, jax.nn.one_hot(tokens, 50) @ table

    inputs, rules = (normal(1, 5, 5, 3), np.array([3, 49, 50, -1], "i")), ["phases:a"]
    rules += ["overlap_add:b", "one_hot_gather"]
    written = jaxprof.convert(model, *inputs, output="net.tflite", rules=rules)
    assert written.signatures["serving_default"].checks[0].error < 1e-5
    graph = Graph(read_model(Path("net.tflite")).model)
    kinds = list(map(graph.kind, graph.ops))
    assert (kinds.count("CONV_2D"), kinds.count("FULLY_CONNECTED")) == (4, 1)
    assert "TRANSPOSE_CONV" not in kinds


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mlperf_resnet8_f32", None),
        ("mlperf_resnet8_int8", "int8 weights, int8 activations"),
        ("mediapipe_face_fp16", "float16 weights, float32 activations"),
        ("ssd_mobilenet_v1_uint8", "uint8 weights, uint8 activations"),
        # Of its 22,016 weights, the 3,072 of its smallest layers are float.
        ("mlperf_kws_hybrid", "86% int8 and 14% float32 weights, float32 activations"),
    ],
)
def test_how_a_given_file_is_quantised(name, words):
    assert describe_quantization(Graph(read_model(sample(f"tflite/{name}.tflite")).model)) == words
