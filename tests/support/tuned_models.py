"""One network in three frameworks, each with a `model` and a training `step` to tune.

`tune` runs a factory again for each edit, so NumPy makes the weights, which compiles nothing.
"""

LINEN = """\
'Columns are counted in bytes, and this file has longer letters.'
from flax import linen
import numpy as np

class Block(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        größe = linen.gelu(linen.Dense(256, name="up")(x))
        if train:
            größe = 2 * größe
        return x + linen.Dense(
            16,
            name="down",  # (a comment)
        )(größe)

class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        for index in range(4):
            x = Block()(x, train=False)
        return x

def model():
    return Net(), np.random.default_rng(0).normal(size=(256, 16)).astype("float32")

def step():
    import jax
    net, x = model()

    @jax.jit
    def train_step(params, x):
        gradients = jax.grad(lambda p: (net.apply(p, x) ** 2).mean())(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)

    normal = np.random.default_rng(0).normal
    shapes = jax.eval_shape(net.init, jax.random.key(0), x)
    return train_step, jax.tree.map(lambda w: normal(0, 0.1, w.shape).astype("f"), shapes), x
"""
NNX = """\
import jax
import numpy as np
from flax import nnx

def normal(key, shape, dtype):
    return jax.device_put(np.random.default_rng(0).normal(0, 0.1, shape).astype(dtype))

class Block(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(16, 256, kernel_init=normal, rngs=rngs)
        self.down = nnx.Linear(256, 16, kernel_init=normal, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.gelu(self.up(x)))

class Net(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([Block(rngs) for _ in range(4)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x

def model():
    return Net(nnx.Rngs(0)), np.random.default_rng(0).normal(size=(256, 16)).astype("float32")

def step():
    net, x = model()
    graphdef, state = nnx.split(net)

    def train_step(state, x):
        gradients = jax.grad(lambda s: (nnx.merge(graphdef, s)(x) ** 2).mean())(state)
        return jax.tree.map(lambda p, g: p - 0.1 * g, state, gradients)

    return jax.jit(train_step), state, x
"""
EQUINOX = """\
from functools import partial
import equinox as eqx
import jax
import numpy as np

class Block(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __call__(self, x):
        return x + self.down(jax.nn.gelu(self.up(x)))

class Net(eqx.Module):
    blocks: list

    def __call__(self, x):
        for at, block in enumerate(self.blocks):
            x = block(x)
        return x

def model():
    normal = np.random.default_rng(0).normal
    linear = partial(eqx.nn.Linear, key=jax.random.key(0))
    shapes = jax.eval_shape(lambda: Net([Block(linear(16, 256), linear(256, 16))] * 4))
    net = jax.tree.map(lambda w: jax.device_put(normal(0, 0.1, w.shape).astype("f")), shapes)
    return net, normal(size=(256, 16)).astype("float32")

@partial(jax.jit, inline=False)
def train_step(net, x):
    gradients = jax.grad(lambda net: (jax.vmap(net)(x) ** 2).mean())(net)
    return jax.tree.map(lambda p, g: p - 0.1 * g, net, gradients)

def step():
    return train_step, *model()
"""
