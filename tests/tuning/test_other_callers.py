"""An edit holds for each caller of the code that it changes, or is not offered."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.commands import write
from support.tuning import applied, search_of

from jaxprof.analysis.fusion import SlowFusion
from jaxprof.tuning.xla import fusion, precision, remat, scans

LOOP = """
import jax, numpy as np
def smooth(x, times, **options):
    return jax.lax.fori_loop(0, times, lambda _, x: jax.numpy.sin(x), x)
def forward(x):
    return smooth(x, 4)
def model():
    return forward, np.ones(8, "f")
"""
HELPER = """
import jax.numpy as jnp, numpy as np
def product(a, b):
    return a @ b
class Layer:
    def __call__(self, w, x):
        return jnp.tanh(product(x, w))
def build():
    return Layer()
def model():
    layer = build()
    return (lambda w, x: layer(w, layer(w, x))), np.eye(8, dtype="f"), np.ones((2, 8), "f")
"""


def test_an_unrolled_loop_still_takes_a_bound_that_is_traced():
    with search_of(LOOP, "model") as search:
        scans.run(search)
    assert search.tried[0].candidate.error == 0
    smooth = applied(search.tried[0].candidate.patch)["smooth"]
    assert "unroll=4" in str(jax.make_jaxpr(lambda x: smooth(x, 8))(1.0))
    assert jax.jit(smooth)(1.0, 2) == pytest.approx(np.sin(np.sin(1))) and smooth(1.0, 0) == 1


@pytest.mark.parametrize("setting", ["**options", "unroll=options.get('unroll')"])
def test_a_loop_whose_callers_choose_its_unrolling_is_left_alone(setting):
    with search_of(LOOP.replace("(x), x)", f"(x), x, {setting})"), "model") as search:
        scans.run(search)
    assert not search.tried and "takes its settings from its callers" in search.not_tried[0]


@pytest.mark.parametrize(
    ("file", "text", "caller"),
    [
        ("train.py", "from users_net import model\nmodel()", None),
        ("other.py", "def product(): ...\nproduct()", None),
        ("users_net.py", HELPER + "def area(): return product(3, 4)", "users_net.py:13"),
        ("users_net.py", HELPER + "def critic(): return Layer()", "users_net.py:13"),
        ("users_net.py", HELPER + "spare = build()", "users_net.py:13"),
        ("tools/fit.py", "import users_net\ndef fit(a): users_net.product(a, a)", "fit.py:2"),
        ("tools/fit.py", "from users_net import product as dot", "fit.py:1"),
    ],
)
def test_a_line_that_other_code_runs_gets_no_lower_precision_or_barrier(file, text, caller):
    Path("tools").mkdir()
    write("users_net.py", HELPER)
    write(file, text)
    with search_of(None, "model") as search:
        rows = [row for row in search.case.rows if row.mnk]
        assert search.outline.layers[rows[0].layer].other_caller == caller
        lowered = precision.in_bfloat16(search.outline, [rows[0].layer])
        barriers = fusion.barriers(search.outline, [SlowFusion(rows, 2.0, 1.0)])
    assert bool(lowered) == bool(barriers) == (caller is None)


def test_a_recomputed_nnx_block_still_updates_the_cache_of_a_caller_that_decodes():
    source = """
import numpy as np
from flax import nnx
class Block(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    def __call__(self, x, cache, use_cache):
        if use_cache:
            cache[...] += x
        return nnx.tanh(self.dense(x))
class Net(nnx.Module):
    def __init__(self):
        self.block = Block()
    def __call__(self, x, cache=None):
        use_cache = cache is not None
        return 2 * self.block(x, cache=cache, use_cache=use_cache)
def model():
    return Net(), np.ones((2, 4), "f")
"""
    with search_of(source, "model", backward=True) as search:
        tried = search.attempt(remat.recompute(search.outline, search.outline.blocks))
    assert tried.candidate.error < 1e-5 and "nnx.remat" in tried.candidate.patch
    cache = nnx.Cache(jnp.zeros(4))
    applied(tried.candidate.patch)["Net"]()(jnp.ones(4), cache)
    assert cache[...].tolist() == [1] * 4


def test_a_recomputed_haiku_block_can_still_be_initialised():
    source = """
import haiku as hk, jax, numpy as np
class Block(hk.Module):
    def __call__(self, x):
        ones = hk.initializers.Constant(1)  # A random initialiser takes long to compile.
        return hk.Linear(4, w_init=ones)(jax.nn.gelu(hk.Linear(8, w_init=ones)(x)))
class Stack(hk.Module):
    def __call__(self, x):
        return 2 * Block()(x)
net = hk.transform(lambda x: Stack()(x))
def model():
    return net, np.ones((2, 4), "f")
"""
    with search_of(source, "model", backward=True) as search:
        advice = search.attempt(remat.recompute(search.outline, search.outline.blocks)).candidate
    params = applied(advice.patch)["net"].init(jax.random.key(0), jnp.ones((2, 4)))
    assert advice.error < 1e-5 and np.isfinite(params["stack/block/linear"]["w"]).all()
