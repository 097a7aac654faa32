"""The layouts of benchmark_model and trtexec, and their files that hold no profile."""

import csv
import io
import json

import pytest
from support.commands import jaxprof as command
from support.commands import write
from support.samples import sample

import jaxprof
from jaxprof.importers.formats import import_run, import_text

TITLE = "====== Run Order ======\n"
RUNNING = "&&&& RUNNING TensorRT.trtexec # trtexec --dumpProfile\n"
HEADER = "[node type] [first] [avg ms] [%] [cdf%] [mem KB] [times called] [Name]\n"


def times(text):
    (case,) = import_text(text, "x").cases
    return {row.layer: case.time_of(row) for row in case.rows}


def refusal(text):
    with pytest.raises(jaxprof.JaxprofError) as raised:
        import_text(text, "x")
    assert raised.value.exit_code == 2
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("litert_use_profiler.txt", [3, 1]),
        ("benchmark_model_csv.csv", [0.2, 1, 1.3, 1.5]),
        ("benchmark_model_delegate_table.txt", [3, 1]),
        ("benchmark_model_summary_only.txt", [0.2, 1, 1.3, 1.5]),
        ("trtexec_dump_profile.txt", [0.01, 0.2, 0.04, 0.25]),
    ],
)
def test_each_layout_gives_its_times_with_no_doubt(name, expected):
    (case,) = import_run(str(sample(f"../faults/{name}"))).cases
    assert list(map(case.time_of, case.rows)) == expected and not case.warnings
    assert ("summary" in name) == any("only a summary" in note for note in case.notes)


def test_litert_counts_calls_over_all_runs():
    text = f"""Inference (avg): 5.00 ms (40 runs)
{TITLE}{HEADER}ADD 0 1 1.0 20% 20% 0 50 [Builtin]:0
Delegate/Copy (NC, X32) 1 1 0.5 40% 60% 0 200 [Delegate]:0
MUL 1 1 0.5 40% 100% 0 200 [Builtin]:7"""
    assert times(text) == {"ADD:0": 1, "Delegate/Copy (NC, X32):0": 2, "MUL:7": 2}
    (case,) = import_text(text, "x").cases
    assert [(x.kind, x.calls) for x in case.rows] == [("add", 1), ("copy_nc_x32", 4), ("mul", 4)]
    assert case.whole_model.mean_ms == 5
    summary = """== Summary by node type ==
ADD 1 1.0 20% 20% 0 50
MUL 2 2.0 80% 100% 0 100
Timings (microseconds): count=3 curr=250000"""
    assert times(summary) == {"ADD": 1, "MUL": 4}


def test_a_name_is_the_same_in_the_csv_as_in_the_log():
    text = f"{TITLE}node type,start,first,avg_ms,%,cdf%,mem KB,times called,name,,\n"
    text += "Sum (ND, F32),0,2,1.5,100%,100%,0,2,[a\t b]:0,,"
    assert times(text) == times(f"{TITLE}{HEADER}Sum (ND, F32) 2 1.5 100% 100% 0 2 [a, b]:0")
    assert times(text) == {"a, b": 3}
    resaved = f'"{TITLE.strip()}";;\n"node type";"first"\n"SUM";2;"1,5";100%;100%;0;2;"[a]:0";;'
    assert times(resaved) == {"a": 3}


OPS_CSV = """Operator-wise Profiling Info for Regular Benchmark Runs:
====== Run Order ======
node type,first,avg_ms,%,cdf%,mem KB,times called,name
PAD,2.5,2,25%,25%,0,1,[in]:0
Sum (ND, F32),3.5,3,75%,100%,0,2,[a\t b]:1

Number of nodes executed: 2
Timings (microseconds): count=7 first=8000 curr=8000"""


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("by_spreadsheet", [True, False])
@pytest.mark.parametrize("value", ["9", "a, b", ""])
def test_benchmark_models_csv_may_have_any_delimiter_and_a_column_added_anywhere(
    delimiter, by_spreadsheet, value
):
    for at in (None, 0, 1, 2, 3, 7, 8, 9):
        rows = [line.split(",") for line in OPS_CSV.splitlines()]
        for row in rows:
            added = "mine" if "first" in row else value
            if by_spreadsheet:
                row += [""] * (9 - len(row))
            is_shifted = len(row) == 9 and not by_spreadsheet and at
            if at is not None:
                row.insert(at + bool(is_shifted), added)
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows(rows)
        (case,) = import_text(text.getvalue(), "x").cases
        found = [(x.layer, x.kind, x.alone.mean_ms, x.alone.first_call_ms) for x in case.rows]
        assert found == [("in", "pad", 2, 2.5), ("a, b", "sum_nd_f32", 6, 3.5)], at
        assert not case.warnings and case.rows[0].alone.samples == 7


def test_benchmark_models_columns_are_read_by_name_and_a_line_that_does_not_fit_is_not_read():
    text = f"{TITLE}name,node type,avg_ms,first,%,cdf%,mem KB,times called\n"
    text += "[a]:0,PAD,2,5,50%,50%,0,1\n[b]:1,PAD,2,50%,100%,0,1"
    run = import_text(text, "x")
    assert [(row.layer, row.own_ms) for row in run.rows] == [("a", 2)] and run.partial


def test_trtexecs_files_may_have_their_keys_sorted():
    layer = {"Name": "fc", "LayerType": "Gemm", "Outputs": [{"Dimensions": [2, 5]}]}
    layers = {"Layers": [layer], "Bindings": [f"input{n}" for n in range(200)]}
    write("l.json", json.dumps(layers, sort_keys=True, indent=1))
    write("p.json", '[{"timeMs": 6, "name": "fc", "averageMs": 3}]')
    for files in (("p.json", "l.json"), ("l.json", "p.json")):
        (row,) = import_run(*files).rows
        assert (row.kind, row.output_shapes, row.own_ms) == ("gemm", [[2, 5]], 3)
    assert "layer information, which has no times" in command("import", "l.json").err


def test_a_delegates_own_ops_take_its_place_and_none_of_its_time_is_lost():
    text = f"""{TITLE}{HEADER}CAST 1 1 10% 10% 0 1 [in]:0
TfLiteGpuDelegateV2 8 8 80% 90% 0 1 [mid]:9
ARG_MAX 1 1 10% 100% 0 1 [out]:3
Delegate internal:
{TITLE}{HEADER}DelegateOpInvoke 6 6 100% 100% 0 1 Delegate/pooling_2d 0:0"""
    assert list(times(text).items()) == [
        *(("in", 1), ("Delegate/pooling_2d 0:0", 6)),
        *(("the rest of TfLiteGpuDelegateV2", 2), ("out", 1)),
    ]


def test_trtexecs_older_tables_have_the_name_first():
    old = """[I] === Profile (2000 iterations ) ===
[I]            Layer   Time (ms)   Avg. Time (ms)   Time %
[I]  input reformat 0        9.00             0.00     10.0
[I]     conv1 + relu1       81.00             0.04     90.0
[I]             Total       90.00             0.04    100.0"""
    assert times(old) == {"input reformat 0": 0.0045, "conv1 + relu1": 0.0405}
    later = """GPU Compute Time: min = 1 ms, max = 3 ms, mean = 2.1 ms, median = 2 ms, more
Layer   Time (ms)   Avg. Time (ms)   Median Time (ms)   Time %
/a/b/Conv + /a/c/Relu   21.00   2.1000   2.0000   100.0"""
    run = import_text(later, "x")
    assert (run.rows[0].alone_ms, run.cases[0].model_ms) == (2, 2)
    assert run.rows[0].path == ["a", "b", "Conv + /a/c/Relu"]


def test_trtexecs_layer_information_gives_shapes_and_onnx_names():
    files = [sample(f"logs/trtexec10_rtx3060_resnet18_{x}.json") for x in ("layerinfo", "profile")]
    assert command("import", *map(str, files)).code == 0
    (case,) = jaxprof.load().cases
    assert (case.batch, case.size, case.warnings) == (1, "224x224", [])
    assert (case.rows[1].kind, case.rows[1].output_shapes) == ("convolution", [[1, 64, 112, 112]])

    write("p.json", '[{"name": "__myl_Fc_0", "averageMs": 1}, {"name": "b", "averageMs": 1}]')
    layer = {"Name": "__myl_Fc_0", "Metadata": "[ONNX Layer: /fc/Gemm]\x1f[ONNX Layer: /act/Tanh]"}
    write("l.json", json.dumps({"Layers": [layer | {"Inputs": [{"Dimensions": [-1, 8]}]}]}))
    done = command("import", "p.json", "l.json", "--kernels")
    assert "/fc/Gemm + /act/Tanh" in done.out and "> __myl_Fc_0" in done.out
    assert "lacks 1 layer of the profile" in done.err and jaxprof.load().cases[0].batch is None
    write("l.json", '{"Layers": ["a", "b"]}')
    assert "--profilingVerbosity=detailed" in command("import", "p.json", "l.json").err
    assert "one at a time" in command("import", "p.json", "p.json").err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("ERROR: Op 9 failed to prepare.\nBenchmarking failed.", "failed: Op 9 failed to prepare"),
        ("Graph: [a.tflite]\nInference timings in us: Inference (avg): 7", "enable_op_profiling"),
        ("[E] Cannot find x.onnx\n&&&& FAILED TensorRT.trtexec # x", "failed: Cannot find x.onnx"),
        (
            f"{RUNNING}[W] Could not read a cache\nf(): Assertion `n' failed.",
            "failed: f(): Assertion",
        ),
        (f"{RUNNING}terminate called after throwing\n  what():  bad_alloc", "what():  bad_alloc"),
        (f"{RUNNING}[E] Error[2]: out of memory", "failed: Error[2]: out of memory"),
        (f"{RUNNING}[I] errorOnTimingCacheMiss: Disabled", "stops before the run's end"),
        ("Graph: [a.tflite]\nSegmentation fault (core dumped)", "failed: Segmentation fault"),
        ("Creating Layer data\nCheck failed: error == cudaSuccess", "failed: Check failed"),
        ("&&&& PASSED TensorRT.trtexec [TensorRT v8502] # trtexec", "--dumpProfile"),
        ('[\n{ "startEnqMs" : 0, "computeMs" : 1 }]', "--exportProfile"),
        ('{"Layers": [{\n"Name": "a"}]}', "layer information, which has no times"),
        ("I0101 10:00:00.000001  77 net.cpp:84] Creating Layer data", "caffe time"),
        ("case,kind,flops,alone_ms\n0,conv,1,2", "no column `layer`"),
        ("case;layer;kind;flops\n0;a;conv;1", "no column `in_model_ms` or `alone_ms`"),
    ],
)
def test_a_known_tools_file_without_a_profile_is_named_as_that(text, said):
    assert said in refusal(text)


def test_our_csv_keeps_a_row_with_a_line_break_or_an_unknown_cell():
    text = (
        'layer,flops,alone_ms,note\na,n/a,1,"two\n\nlines"\nb,5,#N/A,\n"c\nd",7,3,\ne,1,4,5" wide'
    )
    run = import_text(text, "x")
    rows = [(row.layer, row.flops, row.alone_ms) for row in run.rows]
    assert rows == [("a", None, 1), ("b", 5, None), ("c d", 7, 3), ("e", 1, 4)]
    (warning,) = run.cases[0].warnings
    assert "flops in line 2, alone_ms in line 5" in warning.message and not run.partial
