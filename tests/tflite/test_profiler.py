"""Times inside the whole model, from LiteRT's own profiler."""

import csv
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from jaxprof.edge.litert import TESTED
from packaging.requirements import Requirement
from support.commands import jaxprof as command
from support.commands import write
from support.samples import ROOT, sample
from support.tflite_models import Builder, dense_chain

import jaxprof
from jaxprof.backends.tflite.timing import wheels
from jaxprof.backends.tflite.timing.alignment import Origin, align
from jaxprof.hosts.replies import Platform


def legend(text):
    """Each word is one slice's events, a letter for each."""
    return [(name, index) for index, word in enumerate(text.split()) for name in word]


@pytest.mark.parametrize(
    ("slices", "events", "expected"),
    [
        ("c pc c", "cpcc", [(0,), (1,), (1,), (2,)]),
        ("c r c", "cc", [(0,), (2,)]),  # A reshape is dropped.
        ("c s m c", "cqc", [(0,), (1, 2), (3,)]),  # Two ops are merged under a new name.
        ("m s m c m s m", "mqcmq", [None, None, (3,), None, None]),
        ("c r r c", "crc", [(0,), None, (3,)]),  # One of two is left.
        ("c c", "cxc", [(0,), None, (1,)]),  # No slice has it.
        ("a b", "ba", [(1,), (0,)]),
        ("a b a", "aab", [None, None, (1,)]),
        ("", "a", [None]),
    ],
)
def test_an_event_goes_to_its_slices_or_to_none_but_never_to_a_guess(slices, events, expected):
    found = align(legend(slices), list(events))
    assert [each.slices if each.is_all and each != Origin() else None for each in found] == expected


def widening(path):
    """Three equal events, of which the second does eight times the others' work."""
    built, widths = Builder(), (256, 256, 2048, 32)
    names = ("input", "small", "large", "last")
    tensors = [built.tensor(name, [64, width]) for name, width in zip(names, widths, strict=True)]
    for index, shape in enumerate(zip(widths[1:], widths, strict=False)):
        weights = built.tensor("w", shape, data=np.full(shape, 0.01))
        reads = [tensors[index], weights, -1]
        built.op("FULLY_CONNECTED", reads, [tensors[index + 1]], "FullyConnectedOptions")
    return built.write(path, tensors[:1], tensors[-1:])


def test_each_layer_has_its_own_events_in_the_table_the_kernels_and_the_trace():
    done = command("layers", widening(Path("a.tflite")), "--runs", "20", "--kernels")
    assert done.code == 0 and "In model" in done.out and "Alone" in done.out, done.err
    assert "from 20 traced" in done.out and "95% interval" in done.out
    assert "> op 1 FULLY_CONNECTED" in done.out and "Fully Connected (NC, F32) GEMM]" in done.out
    (case,) = jaxprof.load().cases
    small, large, last, call = case.rows
    assert large.in_model.min_ms > 3 * max(small.in_model.min_ms, last.in_model.min_ms)
    assert call.layer == "(call)" and case.in_model_ms == sum(r.in_model_ms for r in case.rows)
    longest = max(case.tracing.timeline, key=lambda span: span.duration_ns)
    assert (longest.row, longest.kernel) == (1, "op 1") and longest.start_ns > 0

    events = json.loads(command("show", "--format", "chrome").out)["traceEvents"]
    assert "In model: measured call" in [each.get("args", {}).get("name") for each in events]
    records = list(csv.DictReader(command("show", "--format", "csv").out.splitlines()))
    assert float(records[1]["in_model_ms"]) == large.in_model_ms
    assert {record["accelerator"] for record in records} == {"cpu"}


def test_either_column_can_be_left_out_and_like_is_compared_with_like():
    file = dense_chain(Path("a.tflite"))
    alone, inside, both = (
        jaxprof.profile(file, runs=2, **option)
        for option in ({"in_model": False}, {"alone": False}, {})
    )
    assert all(row.alone_ms and row.in_model_ms is None for row in alone.rows)
    assert all(row.in_model_ms and row.alone_ms is None for row in inside.rows)
    assert not alone.cases[0].notes and inside.rows[0].ran_by == "xnnpack"
    assert "times in the model" not in command("compare", alone.id, both.id).out
    assert "times alone" not in command("compare", inside.id, both.id).out


@pytest.mark.parametrize(
    "name", ["mlperf_resnet8_int8", "mediapipe_face_fp16", "ssd_mobilenet_v1_uint8", "litert_while"]
)
def test_every_event_of_a_sample_finds_its_op_on_two_threads(name):
    file = sample(f"tflite/{name}.tflite")
    (case,) = jaxprof.profile(file, runs=1, alone=False, threads=2, save=False).cases
    assert case.tracing and "(other)" not in [row.layer for row in case.rows]
    for row in (row for row in case.rows if "conv" in row.kind):
        (kernel,) = row.kernels
        assert any(w in each for each in kernel.device_kernels for w in ("Conv", "CONV", "Fully"))


def test_a_model_that_the_profiler_refuses_is_timed_alone_and_told_why():
    done = command("layers", str(sample("tflite/tflm_mnist_lstm.tflite")), "--runs=1", "--no-alone")
    assert done.code == 0 and "There are no in-model times: LiteRT's profiler refuses" in done.err
    assert all(row.alone_ms for row in jaxprof.load().rows)


def test_a_python_without_the_optional_parts_of_os_gives_in_model_times(monkeypatch):
    """Builds for an old glibc, such as conda-forge's, lack these."""
    hook = """
import os, posix
for name in "memfd_create eventfd pidfd_open getrandom copy_file_range sched_getaffinity".split():
    vars(os).pop(name, None), vars(posix).pop(name, None)
open(os.path.join(os.path.dirname(__file__), "applied"), "w").close()
"""
    write("site/sitecustomize.py", hook)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    (case,) = jaxprof.profile(dense_chain(Path("a.tflite")), runs=2, save=False).cases
    assert Path("site/applied").exists()  # Only the agent's Python started with it.
    assert all(row.in_model_ms for row in case.rows if row.is_layer)


def test_only_releases_whose_profiler_is_tested_are_installed_here_or_on_a_board():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (allowed,) = [
        x.specifier for x in map(Requirement, extras["edge"]) if x.name == "ai-edge-litert"
    ]
    releases = [f"{major}.{minor}.0" for major in (1, 2, 3) for minor in range(20)]
    newest, _, patch = TESTED[-1].rpartition(".")
    releases += [*TESTED, f"{newest}.{int(patch) + 1}"]
    assert set(allowed.filter(releases)) == set(TESTED)

    board = Platform("aarch64", "3.12.3", "2.39")
    for fetched in (wheels.fitting(board, has_numpy=True)[0], wheels.for_gpu(board)):
        assert fetched.requirements[0] in [f"ai-edge-litert=={each}" for each in TESTED]
