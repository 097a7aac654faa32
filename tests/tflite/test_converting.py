"""Real conversions, measured by the agent on this machine."""

import os
import subprocess
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from flax import nnx, serialization
from jaxprof.models import tinyyolo, vgg16
from support.boards import part
from support.commands import jaxprof as command
from support.commands import write
from support.tflite_models import SMALL, SMALL_ARGS, Wrapped
from support.tracing import names_of, normal, quick_jit

import jaxprof
from jaxprof.backends.tflite.converter import failures
from jaxprof.backends.tflite.converter.conversion import LayerCall, Stage
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS
from jaxprof.sources.catalog import BUILT_INS

# Every kind of layer that each network has, at less cost. benchmarks/ converts them whole.
SMALLER = {
    "squeezenet": {"size": 67},
    "vgg16": {"size": 32, "args": {"num_classes": 10}},
    "googlenet": {"args": {"num_classes": 10}},
    "tinyyolo": {"size": 32},
    "resnet50": {"size": 32},
    "mobilenetv2": {"size": 32},
    "vit": {"size": 32, "args": {"depth": 2}},
    "gpt": {"size": 8, "args": {"depth": 2, "vocabulary": 256}},
}
NARROWER = {
    "vgg16.STAGES": [(channels // 8, count) for channels, count in vgg16.STAGES],
    "googlenet.INCEPTION_CHANNELS": dict.fromkeys(range(1, 10), (8, 12, 16, 4, 8, 8)),
    "resnet50.STAGES": [(16, 2), (32, 2)],
    "tinyyolo.STAGES": [(channels // 8, stride) for channels, stride in tinyyolo.STAGES],
    "mobilenetv2.STAGES": [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 2, 2)],
}
RUN_ON_OLD_RUNTIME = """
import sys, numpy as np, tflite_runtime.interpreter as lite
model = lite.Interpreter(sys.argv[1])
model.allocate_tensors()
model.set_tensor(model.get_input_details()[0]["index"], np.load("x.npy"))
model.invoke()
np.save("y.npy", model.get_tensor(model.get_output_details()[0]["index"]))
"""


def on_tflite(model, *inputs, **options):
    options = {"device": "tflite", "runs": 1, "warmup": 0, "in_model": False, **options}
    run = jaxprof.profile(model, *inputs, save=False, **options)
    return run.cases[0] if len(run.cases) == 1 else run.cases


def by_name(case):
    return {row.layer: row for row in case.rows}


def ops_of(row):
    return [op for kernel in row.kernels for op in kernel.operation.split("+")]


def run_file(path, x):
    model = Interpreter(path)
    model.allocate_tensors()
    model.set_tensor(model.get_input_details()[0]["index"], x)
    model.invoke()
    return model.get_tensor(model.get_output_details()[0]["index"])


def assert_same_on_runtime_2_13(path, x):
    np.save("x.npy", x)
    script = [part("python3.8"), "-S", "-c", RUN_ON_OLD_RUNTIME, path]
    subprocess.run(script, env={"PYTHONPATH": str(part("2.13"))}, check=True)
    expected = run_file(path, x)
    assert np.abs(np.load("y.npy") - expected).max() <= 1e-4 * np.ptp(expected)


def assert_accounted_for(case):
    assert case.deployment.conversion_error < 1e-4
    rows = by_name(case)
    assert "(other)" not in rows
    for row in filter(lambda row: row.is_layer, case.rows):
        assert row.alone_ms is not None or rows[row.fused_into].alone_ms, row.layer
        assert row.alone_ms == 0 or row.error < 1e-4, row.layer


@pytest.mark.one_python
@pytest.mark.parametrize("name", BUILT_INS)
def test_each_network_converts_and_each_heavy_layer_has_its_own_op(name, monkeypatch):
    for constant, value in NARROWER.items():
        monkeypatch.setattr(f"jaxprof.models.{constant}", value)
    case = on_tflite(name, in_model=True, **SMALLER[name])
    assert_accounted_for(case)
    heavy = [row for row in case.rows if row.kind in ("conv", "dense", "matmul")]
    assert len(heavy) > 8 and all(row.in_model_ms for row in heavy)
    for row in heavy:
        assert row.alone_ms and sum(op in CONTRACTIONS for op in ops_of(row)) == 1, row.layer
    if name not in ("vit", "gpt"):
        shape = [int(length) for length in case.inputs[0].partition(":")[0].split("x")]
        assert_same_on_runtime_2_13(str(last_conversion()), normal(*shape))


def last_conversion():
    """The file in the cache that was used last."""
    files = Path(os.environ["JAXPROF_CACHE_DIR"], "tflite").glob("*/model.tflite")
    return max(files, key=lambda file: file.parent.stat().st_mtime_ns)


def test_layers_keep_their_names_and_merged_ones_say_where():
    write("small.py", SMALL)
    rows = command(
        "layers", *SMALL_ARGS, "--device", "tflite", "--runs", "2", "--format", "csv"
    ).rows
    assert rows.pop()["layer"] == "(call)"
    on_paper = command("summary", *SMALL_ARGS, "--format", "csv").rows
    facts = ("layer", "kind", "params", "flops", "bytes")
    assert [[row[f] for f in facts] for row in rows] == [
        [row[f] for f in facts] for row in on_paper
    ]
    fused = {row["layer"]: row["fused_into"] for row in rows if row["fused_into"]}
    assert {"bn": "conv1", "relu": "conv1"}.items() <= fused.items()
    assert all((row["alone_ms"] == "") == (row["layer"] in fused) for row in rows)
    assert all(0 < float(row["error"]) < 1e-5 for row in rows)
    assert {(row["device"], row["runtime"], row["threads"]) for row in rows} == {
        ("tflite", "tflite", "1")
    }


class Twins(nn.Module):
    """Equal shapes, zero biases and equal padding make the converter mix their names."""

    @nn.compact
    def __call__(self, x):
        left, right = (nn.Conv(4, (k, k), name=name)(x) for k, name in ((1, "left"), (5, "right")))
        x = nn.Conv(4, (3, 3), use_bias=False, name="joined")(nn.relu(left) + right)
        return nn.Conv(4, (7, 7), use_bias=False, name="wide")(x)


def test_an_op_goes_to_the_layer_whose_weights_it_has():
    from jaxprof.backends.tflite.flatbuffer.model_file import Graph, read_model

    x = normal(1, 8, 8, 4)
    case = on_tflite(Twins().bind(quick_jit(Twins().init)(jax.random.key(0), x)), x)
    graph = Graph(read_model(last_conversion()).model)
    windows = {
        row.layer: graph.shape(graph.reads(int(row.kernels[0].name.split()[1]))[1])[1]
        for row in case.rows
        if row.kind == "conv"
    }
    assert windows == {"left": 1, "right": 5, "joined": 3, "wide": 7}


class Awkward(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.avg_pool(x, (3, 3), padding="SAME")
        x = nn.avg_pool(x, (3, 3), (2, 2), padding="SAME", count_include_pad=False)
        x = nn.max_pool(x - 3, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        sums = jax.lax.reduce_window(x * x, 0.0, jax.lax.add, (1, 1, 1, 3), (1,) * 4, "SAME")
        x = nn.ConvTranspose(4, (3, 3), (2, 2), name="up")(x / (1 + 0.1 * sums))
        x = nn.ConvTranspose(4, (2, 2), (3, 3), "VALID", name="sparse")(x)
        x = nn.pooling.min_pool(nn.Dropout(0.5, deterministic=False)(x), (2, 2))
        return nn.max_pool(nn.ConvTranspose(2, (3,), (2,), name="line")(x[:, 0]), (2,), (2,))


def test_what_the_converter_gets_wrong_is_rewritten_for_runtime_2_13():
    x = normal(1, 12, 12, 4)
    case = on_tflite(Awkward(), x)
    assert_accounted_for(case)
    assert ops_of(by_name(case)["avg_pool"]) == ["PAD", "AVERAGE_POOL_2D"]
    assert ops_of(by_name(case)["avg_pool#2"]).count("AVERAGE_POOL_2D") == 1
    assert_same_on_runtime_2_13(str(last_conversion()), x)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.dense = nnx.LayerNorm(8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        return x + nnx.gelu(self.dense(self.norm(x)))


class Scanned(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(5, 8, rngs=rngs)
        self.blocks = nnx.split_rngs(splits=3)(nnx.vmap(Block))(rngs)

    def __call__(self, tokens, scale):
        step = nnx.scan(lambda x, block: (block(x), x.sum()), in_axes=(nnx.Carry, 0))
        return step(self.embed(tokens) * scale, self.blocks)


def test_an_nnx_scan_with_several_inputs_and_outputs_has_a_row_for_all_its_calls():
    inputs = np.array([[1, 4, 2]], "int32"), normal(1, 3, 8)
    case = on_tflite(Scanned(nnx.Rngs(0)), *inputs)
    assert_accounted_for(case)
    assert [row.layer for row in case.rows if row.is_layer] == names_of(
        Scanned(nnx.Rngs(0)), *inputs
    )
    dense = by_name(case)["blocks/dense"]
    assert (dense.calls, ops_of(dense).count("FULLY_CONNECTED")) == (3, 3)


def test_channels_first_layers_are_matched_through_the_converters_transposes():
    key = jax.random.key(0)
    layers = [
        eqx.nn.Conv2d(3, 4, 3, key=key),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Conv2d(4, 5, 3, key=key),
    ]
    case = on_tflite(eqx.nn.Sequential(layers), normal(3, 12, 12))
    assert_accounted_for(case)
    assert ["CONV_2D" in ops_of(row) for row in case.rows] == [True, False, True]


def test_each_quantisation_shows_its_types_its_errors_and_what_stayed_float():
    write("small.py", SMALL)
    np.save("data.npy", normal(16, 8, 8, 3))
    modes = ["none", "fp16", "dynamic", "int8"]
    cases = on_tflite(
        "small.py:Net",
        jax.ShapeDtypeStruct((1, 8, 8, 3), "float32"),
        quantize=modes,
        calibration="data.npy",
    )
    convs = [by_name(case)["conv2"] for case in cases]
    assert [case.quantize for case in cases] == [None, *modes[1:]]
    assert [(row.compute_dtype, row.weight_dtype) for row in convs] == [
        ("float32", "float32"),
        ("float32", "float16"),
        ("float32", "int8"),
        ("int8", "int8"),
    ]
    plain, half, dynamic, full = (row.error for row in convs)
    assert plain < 1e-5 < half < 1e-3 < dynamic < full < 0.1
    assert convs[3].bytes == 2 * 4 * 4 * 8 + 3 * 3 * 8 * 8 + 4 * 8

    int8 = by_name(cases[3])
    assert int8["leaky_relu"].compute_dtype == "float32"
    assert set(ops_of(int8["(layout)"])) == {"QUANTIZE", "DEQUANTIZE"}
    assert "These stayed float: leaky_relu" in jaxprof.Profile("net", cases[3:]).render()
    (doubt,) = [w.message for w in cases[3].warnings if w.code == "random-quantization"]
    assert "its weights are random" in doubt


def test_the_error_column_shows_the_layer_where_int8_goes_wrong():
    def model(x):
        with jax.named_scope("fine"):
            x = x @ normal(8, 8)
        with jax.named_scope("outlier"):  # One huge value takes all of the next tensor's range.
            x = x @ np.diag([1000.0, *[1] * 7]).astype("float32")
        with jax.named_scope("ruined"):
            return x @ np.eye(8, dtype="float32")[:, 1:]

    case = on_tflite(model, normal(32, 8, seed=1), quantize="int8")
    rows = by_name(case)
    assert rows["fine"].error < 0.03 and rows["outlier"].error < 0.05
    assert rows["ruined"].error > 0.8
    assert any(w.code == "large-error" and "most at ruined" in w.message for w in case.warnings)


def test_weights_on_either_side_of_a_batched_matmul_survive_quantising():
    def model(x):
        x = jnp.einsum("bij,bjk->bik", x.reshape(2, 4, 4), normal(2, 4, 4)).reshape(1, 8, 4)
        return jax.image.resize(normal(6, 8) @ x, (1, 12, 8), "bilinear")

    for case in on_tflite(model, normal(1, 8, 4, seed=1), quantize=["dynamic", "int8"]):
        assert case.deployment.conversion_error < 0.05


def test_a_bias_folded_into_the_next_dense_layer_leaves_each_its_own_op():
    class Pair(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(8)(nn.Dense(64)(x))

    case = on_tflite(Pair(), normal(4, 64))
    assert [ops_of(row) for row in case.rows] == [["FULLY_CONNECTED"]] * 2
    assert "Error is ? where no tensor" in jaxprof.Profile("net", [case]).render()


def test_a_model_that_fails_only_once_it_is_quantised_says_so_with_its_layer():
    from types import SimpleNamespace

    graph = SimpleNamespace(layers=[SimpleNamespace(name="resize")])
    said = "error: lhs->type == rhs->type was not true. jaxprof_call_0"
    done = subprocess.CompletedProcess([], 1, "", said)
    Stage(quantize="dynamic").save(Path())
    error = failures.explain(graph, [LayerCall(0, [], True, 1, True)], done, None, Path())
    assert error.cause.startswith("The layer resize converts, but cannot be quantised to dynamic")


def test_convert_says_how_to_scale_the_data_of_an_int8_file_and_what_stayed_float():
    write("small.py", SMALL)
    done = command("convert", *SMALL_ARGS, "--quantize", "int8", "-o", "net.tflite")
    assert "random weights" in done.out and "% on random data.\n" in done.out
    assert "Ops that stayed float: leaky_relu (" in done.out
    scale, zero = Interpreter("net.tflite").get_input_details()[0]["quantization"]
    assert f"input_0: 1x8x8x3 int8, scale {scale:.8g}, zero point {zero} (x)\n" in done.out


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (jnp.sort, "odd (sort) cannot be converted to TFLite: Didn't find op"),
        (lambda x: jax.pure_callback(np.sin, x, x), "odd (pure_callback) cannot be converted"),
        (lambda x: jax.lax.while_loop(lambda y: y.sum() < 9, jnp.exp, x), "odd (while) cannot be"),
        (lambda x: x.at[jnp.array([1, 1])].add(x[:2]), "but not .add, .multiply, .min or .max"),
        (lambda x: x.astype("bfloat16") @ x.astype("bfloat16"), "--arg dtype=float32"),
    ],
)
def test_what_cannot_be_converted_is_reported_with_its_layer(function, words):
    with pytest.raises(jaxprof.JaxprofError) as caught:
        on_tflite(Wrapped(function), normal(8, 8))
    assert words in str(caught.value) and "The layer odd" in str(caught.value)
    assert caught.value.exit_code == 2


def test_a_fresh_process_reports_its_failure_too(fresh_converter):
    with pytest.raises(jaxprof.JaxprofError, match=r"odd \(fft\) cannot be converted"):
        on_tflite(Wrapped(lambda x: jnp.fft.fft(x).real), normal(8, 8))


def test_a_loop_that_does_not_end_is_stopped_before_converting(monkeypatch):
    monkeypatch.setenv("JAXPROF_LOOP_SECONDS", "0.2")
    endless = Wrapped(lambda x: jax.lax.while_loop(lambda y: y.sum() < 1e9, jnp.tanh, x))
    with pytest.raises(jaxprof.JaxprofError, match="loop in 'odd' had not ended"):
        on_tflite(endless, normal(8, 8))


def test_a_conversion_that_computes_something_else_is_refused():
    # The converter makes a power of it, which has no value below zero.
    with pytest.raises(
        jaxprof.JaxprofError, match=r"does not compute what JAX does.*differs is odd"
    ):
        on_tflite(Wrapped(jnp.cbrt), normal(8, 8))


def test_convert_writes_a_file_that_gives_jaxs_output_under_the_layers_names(fresh_converter):
    write("small.py", SMALL)
    scope = {}
    exec(SMALL, scope)
    x = normal(1, 8, 8, 3)
    variables = quick_jit(scope["Net"]().init)(jax.random.key(1), x)
    Path("weights.msgpack").write_bytes(serialization.to_bytes(variables))
    done = command("convert", *SMALL_ARGS, "--weights", "weights.msgpack", "-o", "net.tflite")
    assert done.code == 0 and "Wrote net.tflite" in done.out, done.err
    expected = quick_jit(scope["Net"]().apply)(variables, x)
    np.testing.assert_allclose(run_file("net.tflite", x), expected, atol=1e-5)
    assert Interpreter("net.tflite").get_signature_runner()(input_0=x)["output_0"].shape == (1, 4)
    names = [row["layer"] for row in command("summary", "net.tflite", "--format", "csv").rows]
    assert {"conv1", "max_pool", "conv2", "head"} <= set(names)


def test_a_conversion_is_cached_until_its_weights_or_jaxprof_change_or_it_is_damaged(monkeypatch):
    started, run_converter = [], failures.run_converter
    monkeypatch.setattr(
        failures, "run_converter", lambda *a: started.append(a) or run_converter(*a)
    )
    x, weights = normal(2, 8), normal(8, 8, seed=99)  # No other test converts these weights.
    on_tflite(lambda x: x @ weights, x)
    on_tflite(lambda x: x @ weights, x)
    assert len(started) == 1
    last_conversion().write_bytes(b"cut short")
    on_tflite(lambda x: x @ weights, x)
    right = last_conversion().read_bytes()
    last_conversion().write_bytes(right.replace(np.asarray(weights).T.tobytes(), bytes(256)))
    on_tflite(lambda x: x @ weights, x)
    assert len(started) == 3 and last_conversion().read_bytes() == right
    weights = weights + 1
    on_tflite(lambda x: x @ weights, x)
    assert len(started) == 4
    monkeypatch.setattr("jaxprof.backends.tflite.converter.convert.__version__", "the next")
    on_tflite(lambda x: x @ weights, x)
    assert len(started) == 5


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (normal(4, 9, 9, 3), "is 4x9x9x3, and the input is 1x8x8x3"),
        (np.ones((4, 8, 8, 3), "uint8"), "holds uint8"),
        (np.full((4, 8, 8, 3), np.nan), "NaN or infinity"),
        (np.array([{}]), "not a plain .npy array"),
    ],
)
def test_bad_calibration_data_is_refused_and_no_file_is_touched(data, words):
    write("small.py", SMALL)
    write("net.tflite", "mine")
    np.save("data.npy", data)
    options = ["--quantize", "int8", "--calibration", "data.npy", "-o", "net.tflite"]
    done = command("convert", *SMALL_ARGS, *options)
    assert done.code == 2 and words in done.err
    assert Path("net.tflite").read_text() == "mine"
