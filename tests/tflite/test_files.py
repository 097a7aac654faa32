"""Any .tflite file as the model."""

import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.commands import jaxprof as command
from support.commands import jaxprof_process
from support.samples import sample
from support.tflite_models import Builder, dense_chain

import jaxprof
from jaxprof.backends.tflite.converter import cache
from jaxprof.backends.tflite.flatbuffer.file_rows import layer_name


def cases_of(file, *inputs, **options):
    path = sample(f"tflite/{file}.tflite") if "." not in str(file) else file
    return jaxprof.profile(path, *inputs, runs=2, in_model=False, save=False, **options).cases


@pytest.mark.parametrize(
    ("name", "rows", "dtype"),
    [
        ("mlperf_resnet8_f32", 16, "float32"),
        ("mlperf_resnet8_int8", 16, "int8"),
        ("mlperf_kws_hybrid", 13, "float32"),
        ("mediapipe_face_fp16", 164 - 74, "float32"),
        ("ssd_mobilenet_v1_uint8", 64, "uint8"),
        ("tflm_mnist_lstm", 4, "float32"),
        ("litert_while", 1, "float32"),
    ],
)
def test_every_op_of_a_sample_is_timed_and_its_slices_give_its_output(name, rows, dtype):
    (case,) = cases_of(name)
    timed = {row.layer for row in case.rows if row.alone_ms}
    assert (len(case.rows), len({row.layer for row in case.rows}), case.dtype) == (
        rows,
        rows,
        dtype,
    )
    assert all(row.layer in timed or row.fused_into in timed for row in case.rows)
    assert all(row.error is None for row in case.rows)
    assert case.output_error < 1e-5 if dtype == "float32" else case.model_ms
    assert case.deployment.load_ms > 0
    assert case.deployment.memory_peak_bytes > case.deployment.memory_before_bytes > 10**7


def test_weights_are_unpacked_with_the_op_that_reads_them_and_a_relu_stays_with_its_conv():
    rows = cases_of("mediapipe_face_fp16")[0].rows
    assert rows[0].kernels[0].operation == "DEQUANTIZE+CONV_2D+RELU"
    assert (rows[0].weight_dtype, rows[0].params) == ("float16", 24 * 5 * 5 * 3 + 24)
    assert (rows[1].kind, rows[1].fused_into, rows[1].alone_ms) == ("relu", "conv2d", None)


def test_an_input_that_is_updated_like_a_cache_gives_no_batch():
    built = Builder()
    old, new = built.tensor("input_0", [40, 2, 8]), built.tensor("written", [40, 2, 8])
    entry = built.tensor("entry", [1, 2, 8], data=np.ones(16))
    built.op(
        "DYNAMIC_UPDATE_SLICE", [old, entry, built.tensor("at", [3], "INT32", [3, 0, 0])], [new]
    )
    (case,) = cases_of(built.write(Path("cache.tflite"), [old], [new]))
    assert case.batch is None


def test_a_dynamic_batch_resizes_shapes_and_flops():
    one, four = cases_of("mlperf_resnet8_f32", batch=[1, 4])
    assert (one.rows[0].layer, one.rows[0].flops) == ("model/conv2d", 2 * 32 * 32 * 16 * 27)
    assert [row.flops for row in four.rows] == [4 * row.flops for row in one.rows]
    assert (four.batch, four.rows[-1].output_shapes) == (4, [[4, 10]])


def test_each_signature_is_a_case_and_method_chooses_one():
    found = [(case.signature, case.rows[0].kind) for case in cases_of("litert_multi_signature")]
    assert found == [("add", "add"), ("mul", "mul"), ("sub", "sub")]
    (case,) = cases_of("litert_multi_signature", method="sub")
    assert (case.rows[0].kind, case.output_error) == ("sub", 0)
    with pytest.raises(jaxprof.JaxprofError, match="It has: add, mul, sub"):
        cases_of("litert_multi_signature", method="div")


def test_a_streaming_models_ops_are_timed_apart():
    built = Builder()
    x, old, new, y = (built.tensor(name, [4]) for name in ("x", "old", "new", "y"))
    handle = built.tensor("handle", [], "RESOURCE")
    setup = Builder()
    setup.model = built.model
    built.model.subgraphs.append(setup.graph)
    setup.graph.inputs = setup.graph.outputs = []
    first = [setup.tensor("handle", [], "RESOURCE"), setup.tensor("zeros", [4], data=np.ones(4))]
    setup.op("VAR_HANDLE", [], first[:1], "VarHandleOptions", container=b"", sharedName=b"state")
    setup.op("ASSIGN_VARIABLE", first, [])
    built.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1)
    built.op("VAR_HANDLE", [], [handle], "VarHandleOptions", container=b"", sharedName=b"state")
    built.op("READ_VARIABLE", [handle], [old])
    built.op("ADD", [x, old], [new], "AddOptions")
    built.op("TANH", [new], [y])
    built.op("ASSIGN_VARIABLE", [handle, new], [])
    (case,) = cases_of(built.write(Path("stream.tflite"), [x], [y]))
    assert len(case.rows) == 6 and all(row.alone_ms for row in case.rows)
    assert case.output_error < 1e-6 and not case.notes


def test_ops_that_pass_a_value_through_a_variable_are_timed_as_a_group():
    built = Builder()
    x, before, total, after = (built.tensor(n, [4]) for n in ("x", "before", "total", "after"))
    handle = built.tensor("handle", [], "RESOURCE")
    built.op("ABS", [x], [before])
    built.op("VAR_HANDLE", [], [handle], "VarHandleOptions", container=b"", sharedName=b"state")
    built.op("ASSIGN_VARIABLE", [handle, before], [])
    built.op("READ_VARIABLE", [handle], [total])
    built.op("TANH", [total], [after])
    (case,) = cases_of(built.write(Path("state.tflite"), [x], [after]))
    assert [row.fused_into for row in case.rows] == [None, None, None, "assign_variable", None]
    assert case.output_error < 1e-6 and "timed as one group: assign_variable" in case.notes[0]


def test_integer_inputs_are_valid_indices_and_a_shape_found_at_run_time_is_passed_on():
    built = Builder()
    tokens, size = (
        built.tensor("tokens", [1, 3], "INT32", free_batch=True),
        built.tensor("size", [3], "INT32"),
    )
    table = built.tensor("table", [2, 5], data=np.arange(10))
    rows, filled = built.tensor("rows", [1, 3, 5]), built.tensor("filled", [1, 3, 5])
    built.op("GATHER", [table, tokens], [rows], "GatherOptions")
    built.op("SHAPE", [rows], [size], "ShapeOptions", outType=2)
    built.op("FILL", [size, built.tensor("one", [], data=1)], [filled])
    (case,) = cases_of(built.write(Path("tokens.tflite"), [tokens], [filled]), batch=7)
    assert [row.output_shapes for row in case.rows] == [[[7, 3, 5]], [[3]], [[7, 3, 5]]]


def test_an_op_that_does_ten_times_the_work_gets_most_of_the_time():
    built, tensors = Builder(), []
    for name, width in (("input", 256), ("small", 256), ("large", 2560)):
        tensors.append(built.tensor(name, [64, width]))
        if name != "input":
            weights = built.tensor("w", [width, 256], data=np.ones([width, 256]))
            built.op(
                "FULLY_CONNECTED", [tensors[-2], weights, -1], tensors[-1:], "FullyConnectedOptions"
            )
    file = built.write(Path("two.tflite"), tensors[:1], tensors[-1:])
    small, large = jaxprof.profile(file, runs=20, in_model=False, save=False).rows
    assert large.flops == 10 * small.flops and large.alone.min_ms > 3 * small.alone.min_ms


@pytest.mark.parametrize(
    ("tensor", "layer"),
    [
        ("m/act/Relu;m/conv/BiasAdd;m/conv_2/Conv2D;m/conv/Conv2D1", "m/conv"),
        ("m/act/Relu;m/dw/depthwise;m/conv_4/Conv2D;m/dw/BiasAdd/ReadVariableOp/resource1", "m/dw"),
        ("blocks/0/add:3", "blocks/0/add"),
        ("Net/LayerNorm_0;3", "Net/LayerNorm_0"),
        ("(layout)", "_(layout)"),
    ],
)
def test_an_ops_name_is_its_own_layers(tensor, layer):
    assert layer_name(tensor) == layer


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.tflite"], "Cannot read missing.tflite"),
        (["empty.tflite"], "is not a TFLite model"),
        (["text.tflite"], "is not a TFLite model"),
        (["cut.tflite"], "damaged or cut short"),
        (["ok.tflite", "--device", "cpu"], "XLA cannot run a .tflite file"),
        (["ok.tflite", "--quantize", "int8"], "--quantize cannot change a .tflite file"),
        (["ok.tflite", "--input", "1x17"], "is Nx16, and cannot be 1x17"),
        (["ok.tflite", "--input", "1x16", "--input", "1x16"], "takes 1 input, not 2"),
        (["ok.tflite", "--threads", "0"], "--threads cannot be '0'"),
        (["ok.tflite", "--accelerator", "npu"], "There is no accelerator 'npu'"),
        (["ok.tflite", "--accelerator", "gpu", "--delegate", "x.so"], "combined with --delegate"),
        (["ok.tflite", "--dtype", "float16"], "--dtype cannot change a .tflite file"),
        (["squeezenet", "--accelerator", "gpu"], "use --device gpu"),
        (["squeezenet", "--device", "tflite", "--keep-float", "conv1"], "Add --quantize int8"),
        (["ok.tflite", "--ssh-config", "ok.tflite"], "--ssh-config is for a board"),
        (["ok.tflite", "--delegate", "/nowhere/libx.so"], "The delegate did not load"),
        (["squeezenet", "--quantize", "int8"], "--quantize applies only to TFLite"),
        (["squeezenet", "--device", "tflite", "--quantize", "int9"], "Did you mean 'int8'?"),
        (["squeezenet", "--device", "tflite", "--dtype", "bf16"], "pass --quantize fp16"),
        (["squeezenet", "--device", "tflite", "--calibration", "x.npy"], "Only int8 is calibrated"),
    ],
)
def test_a_bad_request_exits_2_with_its_cause_and_saves_nothing(arguments, words):
    whole = Path(dense_chain(Path("ok.tflite"))).read_bytes()
    for name, content in (
        ("empty", b""),
        ("text", b"version https://git-lfs"),
        ("cut", whole[:-700]),
    ):
        Path(f"{name}.tflite").write_bytes(content)
    done = command("layers", *arguments)
    assert (done.code, done.out) == (2, "") and words in done.err, done.err
    assert not list(Path().rglob("profile.json"))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tflm_audio_preprocessor", "needs the custom op SignalWindow"),
        ("tflm_person_detect", "quantized_dimension must be in range"),
    ],
)
def test_a_sample_that_cannot_load_exits_2(name, words):
    done = command("layers", str(sample(f"tflite/{name}.tflite")))
    assert done.code == 2 and words in done.err


def test_a_damaged_file_gives_rows_or_a_message_and_never_a_traceback():
    whole, chance = sample("tflite/litert_while.tflite").read_bytes(), random.Random(0)
    codes = set()
    for attempt in range(100):
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[chance.randrange(8, len(whole))] = chance.choice([0, 1, 127, 255])
        Path(f"{attempt}.tflite").write_bytes(damaged)
        done = command("summary", f"{attempt}.tflite")
        assert "Traceback" not in done.err, done.err
        codes.add(done.code)
    assert codes == {0, 2}


def test_a_file_is_measured_without_jax():
    Path("jax.py").write_text("raise ImportError('JAX was imported')")
    path = os.pathsep.join([str(Path.cwd()), *sys.path])
    done = jaxprof_process("layers", dense_chain(Path("a.tflite")), "--runs", "1", PYTHONPATH=path)
    assert done.code == 0 and "dense2" in done.out, done.err


def test_the_cache_here_drops_the_longest_unused_but_nothing_in_use():
    for name, hours_ago in (("new", 0), ("recent", 0.5), ("old", 2), ("draft-killed", 3)):
        Path(name).mkdir()
        Path(name, "model").write_bytes(bytes(100))
        os.utime(name, (time.time() - 3600 * hours_ago,) * 2)
    cache.trim(Path(), 1000)
    assert sorted(map(str, Path().iterdir())) == ["new", "old", "recent"]
    cache.trim(Path(), 150)
    assert sorted(map(str, Path().iterdir())) == ["new", "recent"]
