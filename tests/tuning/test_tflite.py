"""On TFLite too, a change passes only if its outputs could be compared."""

import json
from contextlib import closing

import numpy as np
import pytest
from support.commands import jaxprof, write

from jaxprof.request import parse_request
from jaxprof.results.sampling import Sampling
from jaxprof.runner.plan import plan
from jaxprof.tuning.bench import Rejected
from jaxprof.tuning.change import Change
from jaxprof.tuning.tflite import threads
from jaxprof.tuning.tflite.bench import TFLiteBench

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
def test_outputs_that_show_nothing_pass_no_limit(output, reason, monkeypatch, only_experiments):
    write("net.py", NET.format(output))
    only_experiments("tflite", "quantization", "threads")
    monkeypatch.setattr(threads, "_USUAL", (1, 2))
    options = "--device=tflite", "--runs=1", "--no-in-model", "--max-error=50%"
    done = jaxprof("tune", "net.py:model", *options, "--format=json")
    assert done.out, done.err
    found = json.loads(done.out)
    assert found["best"] is None and found["inconclusive"] and reason in found["unchecked"]
    assert found["not_tried"][0].startswith("quantisation: its error could not be measured")
    assert all("could not be checked" in each["reason"] for each in found["candidates"])


def test_int8_is_not_offered_if_an_input_lacks_calibration_data():
    write("net.py", "import numpy as np\nmodel = lambda: (lambda x, y: x * y, *np.ones((2, 1, 8)))")
    request = parse_request("net.py:model", device="tflite", quantize="int8", calibration=np.eye(8))
    bench = TFLiteBench(*plan(request), Sampling(), lambda *_: None)
    with closing(bench), pytest.raises(Rejected, match=r"no calibration data for input_1 \(y\)"):
        bench.assess(Change("int8", settings={"quantize": "int8"}))
