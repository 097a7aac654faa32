"""Small programs on two CPU devices, in each of the ways in which JAX and Flax shard them.

Each is a factory of an MLP, `up` and then `down`. Some set a mesh, so call them in `set_mesh`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from support.tracing import normal

BATCH, WIDTH, HIDDEN = 8, 16, 32
X = jax.device_get(normal(BATCH, WIDTH))
COLUMNS, ROWS = P(None, "model"), P("model")
ACTIVATION_BYTES, KERNEL_BYTES = 4 * BATCH * WIDTH, 4 * WIDTH * HIDDEN


def mesh_of(kind="Auto", axis="model"):
    return jax.make_mesh((2,), (axis,), (AxisType[kind],), devices=jax.devices("cpu")[:2])


def weights():
    return jax.device_get([normal(WIDTH, HIDDEN), normal(HIDDEN, WIDTH, seed=1)])


def on(mesh, *specs):
    return [NamedSharding(mesh, spec) for spec in specs]


def mlp(weights, x, between=lambda x: x, **placed):
    with jax.named_scope("up"):
        x = between(jnp.tanh(x @ weights[0]))
    with jax.named_scope("down"):
        return jnp.dot(x, weights[1], **placed)


def plain(weights, x):
    return mlp(weights, x)


# Tensor parallelism: `down` adds up the devices' parts.


def in_shardings():
    """The mesh is explicit, but the arrays' types are not."""
    return jax.jit(plain, in_shardings=(on(mesh_of("Explicit"), COLUMNS, ROWS), None)), weights(), X


def sharded_arrays():
    return plain, jax.device_put(weights(), on(mesh_of(), COLUMNS, ROWS)), X


def constraint():
    def model(weights, x):
        return mlp(weights, x, lambda x: jax.lax.with_sharding_constraint(x, COLUMNS))

    jax.set_mesh(mesh_of())
    return model, weights(), X


def inner_jit():
    (columns,) = on(mesh_of(), COLUMNS)
    between = jax.jit(lambda x: x, out_shardings=columns)
    return lambda weights, x: mlp(weights, x, between), weights(), X


def explicit_mesh():
    jax.set_mesh(mesh_of("Explicit"))
    placed = jax.device_put(weights(), [COLUMNS, ROWS])
    return lambda weights, x: mlp(weights, x, out_sharding=P()), placed, X


def shard_map():
    def local(weights, x):
        x = mlp(weights, x)
        with jax.named_scope("down"):
            return jax.lax.psum(x, "model")

    specs = {"in_specs": ([COLUMNS, ROWS], P()), "out_specs": P()}
    return jax.shard_map(local, mesh=mesh_of(), **specs), weights(), X


class Annotated(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name, width, spec in (
            ("up", HIDDEN, (None, "model")),
            ("down", WIDTH, ("model", None)),
        ):
            initialise = nn.with_partitioning(nn.initializers.lecun_normal(), spec)
            x = nn.Dense(width, use_bias=False, kernel_init=initialise, name=name)(x)
        return x


def linen():
    jax.set_mesh(mesh_of())
    return Annotated(), X


class AnnotatedNnx(nnx.Module):
    def __init__(self, rngs):
        def linear(sizes, spec):
            initialise = nnx.with_partitioning(nnx.initializers.lecun_normal(), spec)
            return nnx.Linear(*sizes, use_bias=False, kernel_init=initialise, rngs=rngs)

        self.up = linear((WIDTH, HIDDEN), (None, "model"))
        self.down = linear((HIDDEN, WIDTH), ("model", None))

    def __call__(self, x):
        return self.down(jax.lax.with_sharding_constraint(self.up(x), COLUMNS))


def nnx_class():
    jax.set_mesh(mesh_of())
    return AnnotatedNnx, X


def nnx_made_under_a_mesh():
    with jax.set_mesh(mesh_of()):
        return AnnotatedNnx(nnx.Rngs(0)), X


# Data parallelism, as whole training steps: each layer's gradient is added up.


def loss_of(weights, x):
    return (mlp(weights, x) ** 2).mean()


def updated(weights, gradients):
    return optax.apply_updates(weights, jax.tree.map(lambda g: -0.1 * g, gradients))


def jit_step():
    def step(weights, x):
        return updated(weights, jax.grad(loss_of)(weights, x))

    placed = tuple(on(mesh_of(axis="data"), P(), P("data")))
    return jax.jit(step, in_shardings=placed, donate_argnums=0), weights(), X


def step_around_shard_map():
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    model = jax.shard_map(plain, mesh=mesh_of(axis="data"), **specs)

    def step(weights, x):
        return updated(weights, jax.grad(lambda w: (model(w, x) ** 2).mean())(weights))

    return jax.jit(step, donate_argnums=0), weights(), X


def pmap_step():
    def step(weights, x):
        return updated(weights, jax.lax.pmean(jax.grad(loss_of)(weights, x), "data"))

    copies = [jnp.stack([each] * 2) for each in weights()]
    mapped = jax.pmap(step, "data", devices=jax.devices("cpu")[:2], donate_argnums=0)
    return mapped, copies, X.reshape(2, BATCH // 2, WIDTH)
