"""LiteRT's real GPU accelerator, on a software Vulkan adapter."""

import csv
import sysconfig
from pathlib import Path

import pytest
from support.board_parts import HOST_PYTHONS
from support.boards import software_gpu
from support.commands import jaxprof as command
from support.commands import write
from support.tflite_models import SMALL, SMALL_ARGS, dense_chain, with_an_lrn

import jaxprof

ON_GPU = ["--accelerator", "gpu", "--runs", "1"]


@pytest.fixture(autouse=True)
def adapter(monkeypatch, no_index):
    if sysconfig.get_python_version() not in HOST_PYTHONS:
        pytest.skip(f"`make board` fetches the GPU's runtime for Python {', '.join(HOST_PYTHONS)}")
    for name, value in software_gpu().items():
        monkeypatch.setenv(name, value)


def codes(case):
    return {warning.code: warning for warning in case.warnings}


def test_a_flax_model_has_a_column_on_each_under_the_same_names():
    write("small.py", SMALL)
    options = ["--accelerator", "cpu,gpu", "--dtype", "float32,float16", "--runs", "1"]
    done = command("layers", *SMALL_ARGS, "--device", "tflite", *options)
    assert done.code == 0 and "is a software adapter" in done.err, done.err
    (titles,) = [line.split() for line in done.out.splitlines() if "Layer" in line]
    assert "cpu float32 gpu float32 gpu float16" in " ".join(titles)
    assert "2.3.0 on the CPU" in done.out and "2.4.1 on the software adapter llvmpipe" in done.out

    cpu, full, half = jaxprof.load().cases
    assert (cpu.deployment.adapter, cpu.runtime_version) == (None, "ai-edge-litert 2.3.0")
    for case in (full, half):
        assert "llvmpipe" in case.deployment.adapter and case.deployment.adapter_is_software
        assert case.deployment.shaders_ms > 0 and case.peaks is None
        assert [row.layer for row in case.rows] == [row.layer for row in cpu.rows]
        assert {row.ran_by for row in case.rows if row.alone_ms} == {"gpu"}
        rows = {row.layer: row for row in case.rows}
        assert all(rows[name].in_model_ms > 0 for name in ("conv1", "conv2", "head"))
        assert "conv" in rows["conv2"].kernels[0].device_kernels[0]
        assert rows["leaky_relu"].fused_into == "conv2" and rows["leaky_relu"].alone_ms
        assert rows["conv1"].compute_dtype == case.dtype
    assert full.rows[0].error < 1e-5 < half.rows[0].error < 1e-2

    shown = command("show", "latest@accelerator=gpu,dtype=float16", "--format", "csv").out
    assert {record["accelerator"] for record in csv.DictReader(shown.splitlines())} == {"gpu"}
    assert "Shaders" in command("show", "latest@1").out


def test_the_layers_that_fall_back_are_named_with_the_reason():
    done = command("layers", with_an_lrn(Path("a.tflite")), *ON_GPU)
    assert done.code == 0 and "Ran by" in done.out, done.err
    (case,) = jaxprof.load().cases
    assert [row.ran_by for row in case.rows[:5]] == ["xnnpack", "builtin", "gpu", "gpu", "gpu"]
    assert all(row.in_model_ms or row.fused_into for row in case.rows)
    warning = codes(case)["cpu-fallback"]
    assert warning.layers == ("before0", "lrn")
    assert "does not support lrn (LOCAL_RESPONSE_NORMALIZATION" in warning.message


def test_a_gpu_that_takes_no_op_gives_no_times():
    done = command("layers", with_an_lrn(Path("a.tflite"), 0, 0), *ON_GPU)
    assert (done.code, done.out) == (2, "") and "supports none of the model's ops" in done.err


def test_without_a_driver_nothing_is_measured_and_doctor_says_what_is_missing(monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "nowhere.json")
    done = command("layers", dense_chain(Path("a.tflite")), "--accelerator", "cpu,gpu")
    assert (done.code, done.out) == (2, "") and "has no Vulkan driver" in done.err
    report = command("doctor", "tflite", "--format", "csv")
    assert report.code == 0 and "has no Vulkan driver" in report.out
