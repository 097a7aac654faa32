import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.tracing import normal

import jaxprof

MLP = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(3)])


def test_profile_returns_what_it_saved_and_prints_as_the_table():
    run = jaxprof.profile(MLP, normal(2, 8))
    assert run == jaxprof.load(run.id)
    assert [row.layer for row in run.rows] == [
        "layers_0",
        "relu",
        "layers_2",
        "(layout)",
        "(other)",
        "(idle)",
        "(call)",
    ]
    assert run.cases[0].layers_ms == sum(row.alone_ms for row in run.rows[:3])
    assert run.cases[0].whole_model.samples >= 15
    assert "Sum of 3 layers" in str(run) and "<table>" in run._repr_html_()


def test_options_take_python_values():
    image = jax.ShapeDtypeStruct((1, 8, 8, 3), "float32")
    run = jaxprof.profile(
        nn.Conv,
        image,
        args={"features": 2, "kernel_size": (3, 3)},
        batch=[2, 3],
        size=(6, 10),
        dtype=jnp.bfloat16,
        runs=1,
        save=False,
    )
    assert [case.inputs for case in run.cases] == [["2x6x10x3:bfloat16"], ["3x6x10x3:bfloat16"]]
    assert run.id is None and not Path("traces").exists()


def test_throughput_is_in_calls_where_there_is_no_batch_axis():
    run = jaxprof.profile(MLP, normal(8), runs=1, save=False)
    assert run.cases[0].batch is None and "calls/s" in str(run)


def test_the_models_own_exception_is_the_cause():
    with pytest.raises(jaxprof.JaxprofError) as caught:
        jaxprof.profile(lambda x: 1 / 0, normal(2))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_importing_jaxprof_does_not_import_jax():
    code = "import sys, jaxprof; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_device_may_be_one_of_jaxs_own():
    run = jaxprof.profile(MLP, normal(2, 8), device=jax.devices("cpu")[1], runs=1, save=False)
    assert run.cases[0].device == "cpu:1"
