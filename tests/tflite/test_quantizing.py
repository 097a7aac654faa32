"""What a quantised file holds, and what `convert` checks it on and says of it."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.commands import jaxprof as command
from support.commands import write
from support.tracing import normal, quick_jit, traced

import jaxprof
from jaxprof.backends.tflite.converter.example_data import calibration_batches, choose_examples
from jaxprof.backends.tflite.flatbuffer.model_file import Graph, read_model
from jaxprof.data.calibration import CalibrationData
from jaxprof.reports import units


def convert(source, mode, *options):
    """Returns what `convert` said, the file's graph, and the model that `make` gives."""
    source = f"import flax.linen as nn, jax, jax.numpy as jnp, numpy as np\n{source}"
    write("net.py", source)
    done = command("convert", "net.py:make", "--quantize", mode, "-o", "net.tflite", *options)
    assert done.code == 0, done.err
    exec(source, scope := {})
    return done, Graph(read_model(Path("net.tflite")).model), scope["make"]()[0]


def run_file(*inputs):
    """Takes and gives real numbers, as a user's own code would."""
    runner, fed = Interpreter("net.tflite").get_signature_runner(), {}
    for position, x in enumerate(inputs):
        detail = runner.get_input_details()[f"input_{position}"]
        scale, zero = detail["quantization"]
        x = np.clip(np.round(x / scale) + zero, -128, 127) if scale else x
        fed[f"input_{position}"] = np.asarray(x, detail["dtype"])
    outputs = []
    for name, y in sorted(runner(**fed).items()):
        scale, zero = runner.get_output_details()[name]["quantization"]
        outputs.append((y.astype("float32") - zero) * scale if scale else y)
    return outputs


def error(actual, expected):
    return float(np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected))


def test_int8_ranges_cover_the_calibration_data_in_any_order_and_it_is_checked_on_all_of_it():
    source = """
weights = np.random.default_rng(0).standard_normal((8, 8), "float32")
def make():
    return (lambda x: jax.nn.relu(x @ weights) @ weights), np.zeros((1, 8), "float32")
"""
    data = np.array(normal(30, 8))
    data[11] *= 6
    files = []
    for order in (data[::-1], data):
        np.save("data.npy", order)
        done, graph, model = convert(source, "int8", "--calibration", "data.npy")
        files.append(Path("net.tflite").read_bytes())
    assert files[0] == files[1]

    expected = np.asarray(model(data))
    for tensor, values in ((*graph.subgraph.inputs, data), (*graph.subgraph.outputs, expected)):
        assert graph.quantization(tensor)[0] == pytest.approx(np.ptp(values) / 255, rel=1e-4)
    actual = np.concatenate([run_file(x[None])[0] for x in data])
    assert error(actual[11], expected[11]) < 0.03  # Nothing between them is clipped either.
    of_all, of_first = map(units.error, (error(actual, expected), error(actual[0], expected[0])))
    assert f"Error against JAX: {of_all} on all of the calibration data." in done.out
    assert f"Error against JAX: {of_first} on the first batch of the calibration data." in done.out
    assert "stayed float" not in done.out


def test_a_mask_works_in_int8_however_few_of_the_calibration_examples_use_it():
    source = """
def make():
    def attend(x, mask, is_real):
        return jax.nn.softmax(2 * x + mask), jax.nn.softmax(x + jnp.where(is_real, 0, -1e9))
    return attend, *[jax.ShapeDtypeStruct((1, 6), "float32")] * 2, np.ones((1, 6), bool)
"""
    xs, biases = np.array(normal(3, 6)), np.zeros((5, 6), "float32")
    biases[4, 3:] = np.finfo("float32").min  # It lies past the end of the other file, too.
    np.save("x.npy", xs)
    np.save("bias.npy", biases)
    np.save("is_real.npy", np.ones((1, 6), bool))
    files = [f"--calibration={name}.npy" for name in ("x", "bias", "is_real")]
    done, _, model = convert(source, "int8", *files)
    for bias in (biases[:1], biases[4:]):
        inputs = xs[1:2], bias, bias == 0
        assert max(map(error, run_file(*inputs), model(*inputs))) < 0.05
    assert re.search(r"Ops that stayed float: .*ADD", done.out)


def test_a_placeholder_is_replaced_by_random_data_for_checking_and_for_calibrating():
    source = """
def make():
    return (lambda x, state: jnp.tanh(x) + state), np.ones((4, 8), "f4"), np.zeros((4, 8), "f4")
"""
    done, _, model = convert(source, "int8")
    assert "% on random data in place of a constant input." in done.out
    assert "calibration data are random" in done.err
    x, state = normal(4, 8, seed=3) / 2, normal(4, 8, seed=4) / 2
    assert error(run_file(x, state)[0], model(x, state)) < 0.05


def test_gathers_and_branches_compute_what_jax_does_for_inputs_that_were_not_checked():
    source = """
table = jnp.asarray(np.random.default_rng(0).standard_normal((10, 4)), "f4")
def model(x, y, i):
    with jax.named_scope("filled"):
        filled = jnp.take(table, i, axis=0), x.at[i, i].get(mode="fill", fill_value=7)
    with jax.named_scope("clamped"):
        clamped = jnp.take(table, i, axis=0, mode="clip"), y[i], x[:, i]
    with jax.named_scope("branches"):
        a = jax.lax.cond(i[1] > 0, lambda: jnp.tanh(x @ table.T), lambda: y @ table.T)
        b = jax.lax.cond(i[1] > 0, lambda: x + 1, lambda: x * y)
        c = jax.lax.switch(i[1], [lambda: x - y, lambda: y, lambda: table[i]])
    return *filled, *clamped, a, b, c

make = lambda: (model, table[:3], table[3:6], np.array([2, 1, 0], "int32"))
"""
    _, graph, model = convert(source, "none")
    model = quick_jit(model)
    x, y = jnp.asarray(normal(3, 4, seed=1)), jnp.asarray(normal(3, 4, seed=2))
    for indices in np.array([[0, 12, 3], [-30, -1, 10]], "int32"):
        for actual, expected in zip(run_file(x, y, indices), model(x, y, indices), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
    owners = {graph.name(graph.writes(op)[0]).partition(":")[0] for op in graph.ops}
    assert owners == {"filled", "clamped", "branches"}


def test_an_output_of_zeros_is_no_check():
    source = "make = lambda: (lambda x: jax.nn.relu(x - 100), jax.ShapeDtypeStruct((8,), 'f4'))"
    done, _, _ = convert(source, "none")
    assert "Not checked: JAX's output is all zero" in done.out and "Error" not in done.out


REAL, ZEROS, ONES = np.arange(8, dtype="f4")[None], np.zeros((1, 8), "f4"), np.ones((1, 8), "f4")


@pytest.mark.parametrize(
    ("inputs", "origins", "varies_in_calibration"),
    [
        ((ZEROS, ONES), "PLACEHOLDER GIVEN", [True, True]),
        ((REAL, ONES > 0), "GIVEN GIVEN", [False, True]),  # an input and its mask
        ((ONES.astype("i4"), ZEROS.astype("i4")), "PLACEHOLDER GIVEN", [True, True]),
        ((REAL, ZEROS), "GIVEN GIVEN", [False, True]),  # a first state
        ((np.full((1, 1), 7, "i4"), REAL), "GIVEN GIVEN", [False, False]),  # one token
        ((np.ones(1, "f4"), ZEROS), "GIVEN PLACEHOLDER", [False, True]),  # a time and an image
    ],
)
def test_which_inputs_are_placeholders(inputs, origins, varies_in_calibration):
    examples = list(
        choose_examples(traced(lambda a, b: a + b, *inputs), CalibrationData()).values()
    )
    assert " ".join(each.origin.name for each in examples) == origins
    stacks = map(np.array, calibration_batches(examples))
    assert [bool((stack != stack[0]).any()) for stack in stacks] == varies_in_calibration


def test_a_made_up_mask_is_padded_and_any_other_input_of_ones_is_not():
    model = traced(lambda x, pad_mask, gain: x * pad_mask * gain, ZEROS, ONES, ONES)
    _, masks, gains = map(
        np.array, calibration_batches(list(choose_examples(model, CalibrationData()).values()))
    )
    assert set(masks.flat) == {0, 1} and masks[..., 0].all() and (np.diff(masks) <= 0).all()
    assert gains.min() < -1


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("np.ones((1, 8), 'f4'), np.ones((1, 8), 'f4')", ["--calibration=x.npy"]),
        ("np.ones((1, 8), 'f4'), np.ones((1, 8), bool)", ["--calibration=x.npy"]),
        ("np.ones((1, 8), 'f4'), np.zeros(1, 'i4')", ["--calibration=x.npy"]),  # a position
        ("np.ones((1, 8), 'f4'), jax.ShapeDtypeStruct((1, 8), 'f4')", ["--calibration=x.npy"]),
        ("np.load('x.npy'), np.ones((3, 8), 'f4')", []),
    ],
)
def test_int8_is_refused_if_only_some_inputs_have_real_data(inputs, options):
    np.save("x.npy", normal(3, 8))
    write("net.py", f"import jax, numpy as np\nmake = lambda: (lambda x, gate: x * gate, {inputs})")
    done = command("convert", "net.py:make", "--quantize=int8", "-o", "net.tflite", *options)
    assert done.code == 2 and "no calibration data for input_1 (gate)." in done.err
    assert not Path("net.tflite").exists()


TABLES = """
random = np.random.default_rng(0)
# Its rows differ so much in size that one scale for all of them would round most to zero.
sizes = np.geomspace(0.01, 10, 2000)[:, None]
words = jnp.asarray(random.standard_normal((2000, 32)) * sizes, "f4")
places, mixing = (jnp.asarray(random.standard_normal(s), "f4") for s in ((500, 32), (40, 4)))
causal = jnp.triu(jnp.full((6, 6), -1e9), 1)

def model(tokens):
    with jax.named_scope("words"):
        x = jnp.take(words, tokens, axis=0)
    with jax.named_scope("places"):
        y = jax.lax.dynamic_slice(places, (tokens[0, 0], 0), (4, 32))
    with jax.named_scope("mask"):
        z = jax.nn.softmax(causal[tokens[0] % 6])
    with jax.named_scope("tied"):
        logits = x @ words.T
    with jax.named_scope("left"):
        return x, y, z, logits, mixing @ x

make = lambda: (model, np.array([[3, 1999, 40, 700]], "int32"))
"""


@pytest.mark.parametrize(
    ("mode", "dtype", "most_bytes", "most_error"),
    [
        ("dynamic", "int8", 150e3, 0.01),
        ("fp16", "float16", 180e3, 1e-3),
        ("int4", "int4", 110e3, 0.2),
    ],
)
def test_tables_are_quantised_and_what_stays_float_is_named(mode, dtype, most_bytes, most_error):
    done, graph, model = convert(TABLES, mode)
    stored = [t for op in graph.ops for t in graph.reads(op) if graph.is_stored(t)]
    assert {graph.dtype(t) for t in stored if graph.shape(t) in ([2000, 32], [500, 32])} == {dtype}
    assert Path("net.tflite").stat().st_size < most_bytes  # The tied table is stored once.
    tokens = np.array([[17, 0, -2, 1200]], "int32")
    actual, expected = run_file(tokens), quick_jit(model)(tokens)
    assert max(map(error, actual[:3], expected)) < most_error
    assert error(actual[0][0, 1], expected[0][0, 1]) < most_error  # the smallest row
    assert "Weights that stayed float: left (640 B), mask (144 B).\n" in done.out
    assert " on the given input." in done.out
    assert ("needs ai-edge-litert" in done.out) == (mode != "fp16")

    if mode == "dynamic":  # The conversion is in the cache by now.
        options = "--quantize", mode, "--device", "tflite", "--runs", "1"
        table = command("layers", "net.py:make", *options).out
        assert "The weights of these layers stayed float: left, mask." in table
        rows = {row.layer: row for row in jaxprof.load().rows}
        assert rows["words"].weight_dtype == rows["places"].weight_dtype == "int8"
        assert rows["words"].own_error > 0 and "(other)" not in rows


def test_a_padded_max_pool_is_int8_and_any_other_minus_infinity_stays_float():
    source = """
def model(x):
    pool = lambda x: nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    with jax.named_scope("rectified"):
        a = pool(nn.relu6(2 * x))
    with jax.named_scope("negative"):
        b = pool(x - 5)
    with jax.named_scope("volume"):
        c = nn.max_pool((x - 4)[..., None], (3, 3, 3), (2, 2, 2), ((1, 1),) * 3)
    with jax.named_scope("masked"):
        d = jnp.exp(jnp.pad(x / 9, ((0, 0), (1, 1), (0, 0), (0, 0)), constant_values=-np.inf))
    with jax.named_scope("product"):  # Its op calls a subgraph, which is not calibrated.
        e = jax.lax.reduce_window(x / 9 + 1, 1.0, jax.lax.mul, (1, 2, 1, 1), (1,) * 4, "VALID")
    return a, b, c, d, e

make = lambda: (model, np.random.default_rng(0).standard_normal((1, 8, 8, 4), "float32"))
"""
    done, graph, model = convert(source, "int8")
    x = np.random.default_rng(0).standard_normal((1, 8, 8, 4), "float32")
    assert max(map(error, run_file(x), quick_jit(model)(x))) < 0.02
    (line,) = [line for line in done.out.splitlines() if "stayed float" in line]
    assert line.endswith(": masked (PADV2, EXP), product (STABLEHLO_REDUCE_WINDOW).")
    pads = {
        graph.name(graph.writes(op)[0]).partition(":")[0]: graph.kind(op)
        for op in graph.ops
        if graph.kind(op).startswith("PAD")
    }
    assert (pads["rectified"], pads["negative"]) == ("PAD", "PADV2")  # XNNPACK takes only PAD.
