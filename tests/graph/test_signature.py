"""Layers share an executable only when they compute the same function."""

import jax
import jax.numpy as jnp
import pytest
from support.tracing import normal, traced


def are_alike(first, second):
    def model(x):
        with jax.named_scope("first"):
            a = first(x)
        with jax.named_scope("second"):
            return a, second(x)

    one, other = (layer.piece.signature for layer in traced(model, normal(4, 4)).graph.layers)
    return one == other and hash(one) == hash(other)


def loop(step, length=3):
    return lambda x: jax.lax.scan(lambda x, _: (step(x), None), x, length=length)[0]


@pytest.mark.parametrize(
    "make", [lambda: jax.nn.relu, lambda: lambda x: x * 2, lambda: loop(jnp.sin)]
)
def test_equal_layers(make):
    assert are_alike(make(), make())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x * 2, lambda x: x * 3),
        (lambda x: x * 0.0, lambda x: x * -0.0),
        (lambda x: x.sum(0), lambda x: x.sum(1)),
        (lambda x: x - jnp.sin(x), lambda x: jnp.sin(x) - x),
        (lambda x: x @ x, lambda x: jnp.dot(x, x, precision="default")),
        (jax.nn.relu, jax.nn.silu),
        (jax.jit(lambda x: x + 1), jax.jit(lambda x: x + 2)),
        (loop(jnp.sin), loop(jnp.cos)),
        (loop(jnp.sin), loop(jnp.sin, length=4)),
        (loop(lambda x: x * 2), loop(lambda x: x * 3)),
    ],
)
def test_different_layers(first, second):
    assert not are_alike(first, second)
