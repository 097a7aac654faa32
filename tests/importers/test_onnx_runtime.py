"""ONNX Runtime's own profile: a real one, and small ones in its layout."""

import json
import math

import pytest
from support.commands import jaxprof, write
from support.samples import sample

from jaxprof import JaxprofError, load
from jaxprof.importers.formats import import_text


def event(category, name, start, length, thread=1, **args):
    times = {"tid": thread, "dur": length, "ts": start, "ph": "X"}
    return {"cat": category, "pid": 1, **times, "name": name, "args": args}


def node(name, start, length, op="MatMul", provider="CPU", shape=(2, 8), thread=1):
    tensors = [{"float": list(shape)}]
    return event(
        *("Node", f"{name}_kernel_time", start, length, thread),
        op_name=op,
        provider=f"{provider}ExecutionProvider",
        input_type_shape=tensors,
        output_type_shape=tensors,
        activation_size=str(4 * shape[0] * shape[1]),
    )


def run(start, length, thread=1):
    return event("Session", "model_run", start, length, thread)


def text_of(events):
    return "[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n"


def cases_of(*events):
    return import_text(text_of(events), "x").cases


def micros(case):
    return {row.layer: round(1000 * row.alone_ms) for row in case.rows}


def codes(case):
    return {warning.code for warning in case.warnings}


def test_a_real_profile_gives_each_node_with_the_cold_run_apart():
    result = jaxprof("import", str(sample("logs/onnxruntime_minilm.json")))
    (case,) = load().cases
    assert result.err == "" and "cold first run, which took 116.3 ms" in result.out
    assert (len(case.rows), case.device, case.inputs) == (183, "cpu", ["1x128"])
    assert (case.whole_model.first_call_ms, case.whole_model.samples) == (116.295, 2)
    assert case.model_ms == pytest.approx((47.908 + 53.719) / 2)
    assert case.rows_ms == pytest.approx((46.315 + 52.434) / 2)
    assert sum(row.alone.first_call_ms for row in case.rows) == pytest.approx(111.526)
    row = case.rows[177]
    assert row.path == ["encoder", "layer.5", "intermediate", "dense", "MatMul"]
    assert (row.kind, row.ran_by, row.output_shapes) == ("mat_mul", "cpu", [[1, 128, 1536]])


def test_the_nodes_inside_a_loop_and_an_if_count_once():
    (case,) = cases_of(
        *(node("MatMul_0", 0, 10), node("MatMul_0", 12, 20), node("/then/Neg", 34, 5, "Neg")),
        *(node("If_1", 33, 7, "If"), node("MatMul_0", 41, 30), node("Loop_1", 11, 64, "Loop")),
        run(0, 76),
    )
    assert list(micros(case).items()) == [
        *(("MatMul_0", 10), ("Loop_1", 7), ("Loop_1/MatMul_0", 50)),
        *(("Loop_1/If_1", 2), ("/then/Neg", 5)),
    ]
    assert [(x.calls, x.within) for x in case.rows[1:3]] == [(1, None), (2, "Loop_1")]
    assert codes(case) == {"cold-run"}


def test_each_shape_is_a_case_with_a_cold_run_of_its_own():
    def runs(batches, lengths):
        for at, (batch, length) in enumerate(zip(batches, lengths, strict=True)):
            yield from (node("a", 1000 * at, length, shape=(batch, 8)), run(1000 * at, length))

    cases = cases_of(*runs([1, 1, 4, 1, 4], [90, 10, 400, 20, 50]))
    assert [(x.batch, micros(x)["a"], x.whole_model.first_call_ms) for x in cases] == [
        *((1, 15, 0.09), (4, 50, 0.4))
    ]
    (case,) = cases_of(*runs(range(1, 21), [10] * 20))
    assert (codes(case), case.batch, case.rows[0].input_shapes) == ({"mixed-shapes"}, None, [])


def test_a_node_belongs_to_its_threads_run_or_else_to_the_only_one():
    at_once = [node("a", 1, 50), node("a", 6, 70, thread=2), run(0, 52), run(5, 72, thread=2)]
    (case,) = cases_of(*at_once)
    assert (micros(case), codes(case)) == ({"a": 70}, {"overlapping-runs"})
    (case,) = cases_of(node("a", 2, 10, thread=3), node("b", 1, 50, thread=2), run(0, 60))
    assert micros(case) == {"b": 50, "a": 10}
    with pytest.raises(JaxprofError, match="which nodes belong to which"):
        cases_of(node("b", 7, 1, thread=3), *at_once)


def test_a_gpus_node_has_its_kernels_time_or_is_said_to_have_its_launch():
    def kernel(start, length, **args):
        return event("Kernel", "gemm", start, length, -1, **args)

    events = [
        kernel(1, 7, op_name=""),
        node("fc", 10, 5, provider="CUDA"),
        kernel(14, 300, op_name="MatMul", parent_name="fc_kernel_time"),
        kernel(314, 100, op_name="MatMul"),
        *(node("view", 16, 2, "Reshape", "CUDA"), node("shape", 19, 3, "Gather"), run(0, 420)),
    ]
    (case,) = cases_of(*events)
    assert micros(case) == {"fc": 400, "view": 0, "shape": 3, "(other)": 7}
    assert (case.device, case.rows[0].kernels[0].launches) == ("gpu", 2)
    assert codes(case) == {"cold-run"}
    write("launches.json", text_of(x for x in events if x["cat"] != "Kernel"))
    result = jaxprof("import", "launches.json")
    assert "time to launch it" in result.out and "Ran by" in result.out
    assert "launch-times" in codes(load().cases[0])


def test_a_profile_may_be_laid_out_anew_or_cut_short_and_damage_is_named():
    events = [x for at in range(3) for x in (node("a", 100 * at, 10 + at), run(100 * at, 12))]
    for text in (json.dumps(events, indent=2, sort_keys=True), json.dumps({"traceEvents": events})):
        assert import_text(text, "x").rows[0].alone_ms == 0.0115
    text = text_of(events)
    for end in range(len(text_of(events[:4])), len(text) - 4, 7):
        cut = import_text(text[:end], "x")
        assert (micros(cut.cases[0]), cut.partial) == ({"a": 11}, True)
    for damaged, said in (
        (text[:200], "before the end of its first run"),
        (text.replace('"dur": 11', '"dur": x'), "line 4 of this ONNX Runtime profile"),
        (text.replace('"dur": 11', '"dur": -1'), "line 4 of this ONNX Runtime profile"),
        (text_of([event("Session", "session_initialization", 0, 9)]), "no times for the nodes"),
    ):
        with pytest.raises(JaxprofError, match=said):
            import_text(damaged, "x")


def runs_at(*shapes, op="MatMul"):
    for at, shape in enumerate(shapes):
        call = node("a", 100 * at, 10, op, shape=shape)
        call["args"]["activation_size"] = str(4 * math.prod(shape))
        yield from (call, run(100 * at, 10))


@pytest.mark.parametrize(
    ("shapes", "sizes", "is_sweep"),
    [
        ([(1, 8), (4, 8)] * 2, [None, None], True),
        ([(1, 8), (4, 64)] * 2, ["8", "64"], False),
        ([(1, 8), (4, 8), (4, 8)], [None, None], False),  # Batch 1 has only its cold run.
    ],
)
def test_only_warm_runs_that_differ_in_their_batch_alone_are_a_sweep(shapes, sizes, is_sweep):
    write("profile.json", text_of(runs_at(*shapes)))
    assert ("gains at batch 4" in jaxprof("import", "profile.json").out) == is_sweep
    assert [case.size for case in load().cases] == sizes


@pytest.mark.parametrize(
    ("op", "shape", "batch", "size"),
    [
        ("LSTM", (50, 2, 8), 2, None),
        ("Transpose", (1, 32, 32, 64), 1, None),
        ("Conv", (1, 64, 32, 32), 1, "32x32"),
        ("Mul", (2, 3, 32, 64), 2, "32x64"),
    ],
)
def test_an_inputs_axes_are_told_by_what_reads_it(op, shape, batch, size):
    (case,) = cases_of(*runs_at(shape, op=op))
    assert (case.batch, case.size) == (batch, size)


def test_a_run_that_failed_is_left_out_and_another_branch_is_not():
    def whole(at, *inside):
        return node("a", at, 10), *inside, node("if", at + 10, 10, "If"), run(at, 20)

    failed = node("a", 0, 1), run(0, 1)
    cases = cases_of(*failed, *whole(100), *whole(200, node("then", 212, 5)))
    assert [len(case.rows) for case in cases] == [2, 3]
    assert "1 run that stopped" in cases[0].warnings[0].message
