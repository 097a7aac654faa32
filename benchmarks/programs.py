"""Programs with state and loops, each with the loop in which its user would call it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Program:
    function: Any
    arguments: Sequence[Any]
    # Takes a call's arguments and its result, and gives the next call's arguments.
    following: Callable[[Sequence[Any], Any], Sequence[Any]] = lambda arguments, _: arguments

    def own_loop_ms(self, calls: int) -> float:
        """The median, after a few warm calls."""
        arguments, seconds = jax.tree.map(jnp.copy, self.arguments), []
        for _ in range(5 + calls):
            start = time.perf_counter()
            result = jax.block_until_ready(self.function(*arguments))
            seconds.append(time.perf_counter() - start)
            arguments = self.following(arguments, result)
        return 1000 * statistics.median(seconds[5:])


def _normal(*shape: int) -> jax.Array:
    return jnp.asarray(
        np.random.default_rng(0).standard_normal(shape, np.float32) / shape[0] ** 0.5
    )


def _layers(weights: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    for index, weight in enumerate(weights):
        with jax.named_scope(f"layer{index}"):
            x = jnp.tanh(x @ weight)
    return x


def decoding_step() -> Program:
    """A step that writes one entry of a cache of 32 MB."""

    @partial(jax.jit, donate_argnames="cache")
    def step(weights: Any, x: jax.Array, cache: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(cache, _layers(weights, x), (5, 0))

    arguments = [_normal(256, 256)], _normal(1, 256), jnp.zeros((32768, 256))
    return Program(step, arguments, lambda given, cache: (*given[:2], cache))


def training_step() -> Program:
    """Momentum on four layers of 1,024."""

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, momentum: Any, x: jax.Array) -> Any:
        gradient = jax.grad(lambda weights: (_layers(weights, x) ** 2).mean())(weights)
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, gradient)
        return jax.tree.map(lambda w, m: w - 1e-3 * m, weights, momentum), momentum

    weights = [_normal(1024, 1024) for _ in range(4)]
    arguments = weights, [jnp.zeros_like(weight) for weight in weights], _normal(32, 1024)
    return Program(step, arguments, lambda given, state: (*state, given[2]))


def sampler(tokens: int = 32) -> Program:
    """Each token attends to a cache, and goes through two layers."""

    @partial(jax.jit, donate_argnames="cache")
    def generate(weights: Any, x: jax.Array, cache: jax.Array, length: jax.Array) -> Any:
        def step(at: jax.Array, state: Any) -> Any:
            x, cache = state
            with jax.named_scope("write"):
                cache = jax.lax.dynamic_update_slice(cache, x, (at, 0))
            with jax.named_scope("attend"):
                x = jax.nn.softmax(x @ cache.T) @ cache + x
            return _layers(weights, x), cache

        return jax.lax.fori_loop(0, length, step, (x, cache))

    weights = [_normal(512, 512) for _ in range(2)]
    arguments = weights, _normal(1, 512), jnp.zeros((256, 512)), jnp.int32(tokens)
    return Program(generate, arguments, lambda given, state: (*given[:2], state[1], given[3]))


def short_model() -> Program:
    """About 100 µs on a CPU."""
    return Program(jax.jit(_layers), ([_normal(128, 128) for _ in range(6)], _normal(8, 128)))


def short_model_and_inputs() -> tuple[Any, ...]:
    program = short_model()
    return program.function, *program.arguments
