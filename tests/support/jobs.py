"""Small training jobs in the styles that people write. Each `make` is also a model for `layers`."""

import os
import re
import socket
import subprocess

import jaxprof
from support.commands import jaxprof_process, write

_START = """
import functools, sys, time
import jax, jax.numpy as jnp, numpy as np, optax

def batch(size=64):
    return np.random.rand(size, 32).astype("float32"), np.random.randint(0, 4, size)

def cross_entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
"""

LINEN = f"""{_START}
import flax.linen as nn
from flax.training.train_state import TrainState

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name, width in (("narrow", 256), ("wide", 1024)):
            x = nn.relu(nn.Dense(width, name=name)(x))
        return nn.Dense(4, name="head")(x)

@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, x, y):
    loss, grads = jax.value_and_grad(lambda p: cross_entropy(state.apply_fn(p, x), y))(state.params)
    return state.apply_gradients(grads=grads), loss

@jax.jit
def eval_step(state, x):
    return state.apply_fn(state.params, x).argmax(-1)

def make():
    params = jax.jit(Net().init)(jax.random.key(0), batch()[0])
    state = TrainState.create(apply_fn=Net().apply, params=params, tx=optax.sgd(0.1))
    return train_step, state, *batch()

def main(steps=8):
    _, state, *_ = make()
    for epoch in range(2):
        for _ in range(steps):
            state, loss = train_step(state, *batch())
        print(float(loss).hex(), eval_step(state, batch(16)[0]).tolist())
"""

NNX = f"""{_START}
from flax import nnx

class Net(nnx.Module):
    def __init__(self, rngs):
        # Equal layers that one line calls differ in nothing but their place in the model.
        sizes = [(32, 256), (256, 256), (256, 256), (256, 1024)]
        self.layers = nnx.List([nnx.Linear(*size, rngs=rngs) for size in sizes])
        self.drop = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        for layer in self.layers:
            x = nnx.relu(layer(x))
        return self.drop(x[:, :4])

@nnx.jit
def train_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(x), y))(model)
    optimizer.update(model, grads)
    return loss

def make():
    model = nnx.jit(lambda: Net(nnx.Rngs(0)))()
    return train_step, model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), *batch()

def main(steps=12):
    _, model, optimizer, *_ = make()
    for _ in range(steps):
        loss = train_step(model, optimizer, *batch())
    print(float(loss).hex())
"""

EQUINOX = f"""{_START}
import equinox as eqx

optimizer = optax.sgd(0.1, momentum=0.9)

@eqx.filter_jit
def train_step(model, opt_state, x, y):
    loss, grads = eqx.filter_value_and_grad(lambda m: cross_entropy(jax.vmap(m)(x), y))(model)
    updates, opt_state = optimizer.update(grads, opt_state)
    return eqx.apply_updates(model, updates), opt_state, loss

def make():
    model = eqx.filter_jit(lambda key: eqx.nn.MLP(32, 4, 512, 2, key=key))(jax.random.key(0))
    return train_step, model, optimizer.init(eqx.filter(model, eqx.is_array)), *batch()

def main(steps=12):
    _, model, opt_state, *_ = make()
    for _ in range(steps):
        model, opt_state, loss = train_step(model, opt_state, *batch())
    print(float(loss).hex())
"""

SHARDED = (
    LINEN.replace("def make():", "def unsharded():")
    + """
def make():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "data")
    step, state, *data = unsharded()
    state = jax.device_put(state, jax.NamedSharding(mesh, jax.P()))
    return step, state, *jax.device_put(data, jax.NamedSharding(mesh, jax.P("data")))

def main(steps=12):
    _, state, x, y = make()
    for _ in range(steps):
        state, loss = jax.block_until_ready(train_step(state, x, y))
"""
)

KERAS = """
import os
os.environ["KERAS_BACKEND"], os.environ["KERAS_HOME"] = "jax", "keras_home"
import keras, numpy as np

layers = [keras.layers.Dense(256, activation="relu"), keras.layers.Dense(4)]
model = keras.Sequential([keras.Input((32,)), *layers])
model.compile("sgd", "mse")
model.fit(np.ones((64 * 12 + 5, 32), "f"), np.ones((64 * 12 + 5, 4), "f"), batch_size=64, verbose=0)
"""

MAIN = '\nif __name__ == "__main__":\n    np.random.seed(0)\n    main()\n'

# A step whose compile is quick, for tests of all but layers.
TINY = """
import sys, time
import jax, numpy as np

@jax.jit
def step(x):
    return (x @ x) / len(x), x.sum()

x = np.ones((128, 128), "float32")
"""

DISTRIBUTED = """
import functools, sys, time
import flax.linen as nn, jax, numpy as np
from jaxlib import _jax

# Gloo would listen on whatever address the host's name has.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
port, rank = sys.argv[1], int(sys.argv[2])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(8, name="head")(nn.tanh(nn.Dense(64, name="hidden")(x)))

@jax.jit
def train_step(params, x):
    gradients = jax.grad(lambda p: (Net().apply(p, x) ** 2).mean())(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)

x = jax.make_array_from_process_local_data(split, np.ones((64, 32), "f"))
shapes = jax.eval_shape(Net().init, jax.random.key(0), x)
ones = lambda: jax.tree.map(lambda each: jax.numpy.ones(each.shape), shapes)
params = jax.jit(ones, out_shardings=whole)()
params = jax.block_until_ready(train_step(params, x))
"""


def in_two_processes(script, *command):
    """On loopback. Returns what each printed."""
    write("job.py", script)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    settings = {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()} | settings
    jobs = [
        subprocess.Popen(
            [*command, "job.py", port, n], env=environment, stdout=subprocess.PIPE, text=True
        )
        for n in "01"
    ]
    try:
        printed = [job.communicate(timeout=180)[0] for job in jobs]
        assert [job.returncode for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
    return printed


def run(script, *options, arguments=(), **environment):
    """Returns what the command did, and its saved run if there is one."""
    write("train.py", script)
    done = jaxprof_process("run", *options, "train.py", *arguments, **environment)
    assert "jaxprof failed" not in done.err
    try:
        return done, jaxprof.load()
    except jaxprof.JaxprofError:
        return done, None


def defined(script):
    """What a script defines, in this process."""
    write("train.py", script)
    names = {"__name__": "train"}
    exec(compile(script, "train.py", "exec"), names)
    return names


def words(text):
    return re.sub(r"\s+", " ", text)


def time_of(case, layer):
    return sum(row.in_model_ms or 0 for row in case.rows if row.layer == layer)
