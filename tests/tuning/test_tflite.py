"""On TFLite too, a change passes only if its outputs could be compared."""

import json

import pytest
from support.commands import jaxprof, write

from jaxprof.tuning import session
from jaxprof.tuning.tflite import threads

pytestmark = pytest.mark.one_python

NET = """
import jax.numpy as jnp, numpy as np
def model():
    x = np.linspace(-1, 2, 64, dtype="f").reshape(8, 8)
    return (lambda params, x: {}), np.eye(8, dtype="f"), x
"""


@pytest.mark.parametrize(
    ("output", "reason"),
    [("jnp.log(x @ params)", "hold NaN"), ("jnp.maximum(x @ params - 9, 0)", "are all zero")],
)
def test_outputs_that_show_nothing_pass_no_limit(output, reason, monkeypatch):
    write("net.py", NET.format(output))
    monkeypatch.setitem(session.EXPERIMENTS, "tflite", ["quantization", "threads"])
    monkeypatch.setattr(threads, "_USUAL", (1, 2))
    options = "--device=tflite", "--runs=1", "--no-in-model", "--max-error=50%"
    done = jaxprof("tune", "net.py:model", *options, "--format=json")
    assert done.out, done.err
    found = json.loads(done.out)
    assert found["best"] is None and found["inconclusive"] and reason in found["unchecked"]
    assert found["not_tried"][0].startswith("quantisation: its error could not be measured")
    assert all("could not be checked" in each["reason"] for each in found["candidates"])
