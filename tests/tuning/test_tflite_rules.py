"""`tune` rewrites a model before converting it, and its command makes that same file."""

import json
import shlex
from pathlib import Path

import pytest
from support.commands import jaxprof, write

from jaxprof.backends.tflite.flatbuffer.model_file import Graph, read_model

pytestmark = pytest.mark.one_python

NET = """
import flax.linen as nn, numpy as np
def model():
    x = np.random.default_rng(0).standard_normal((1, 64, 64, 16), "f")
    return (lambda x: nn.avg_pool(x, (2, 2), (2, 2))), x
"""


def test_a_rule_is_tried_and_its_command_converts_with_it(only_experiments):
    write("net.py", NET)
    only_experiments("tflite", "rules")
    done = jaxprof("tune", "net.py:model", "--device=tflite", "--runs=1", "--format=json")
    assert done.out, done.err
    (tried,) = json.loads(done.out)["candidates"]
    assert tried["speedup"] and tried["error"] < 1e-4
    words = shlex.split(tried["lines"].splitlines()[0])
    assert words[3:5] == ["--rule", "pool_slices"] and jaxprof(*words[1:]).code == 0
    graph = Graph(read_model(Path(words[-1])).model)
    assert "AVERAGE_POOL_2D" not in map(graph.kind, graph.ops)
