"""What it adds to a long compile to give its operations to lines, modules and loops."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.figure import Figure, ratio_of

_RUNS, _MOST_ADDED = 3, 0.10


def compile_analysis() -> Iterator[Figure]:
    """Three compiles of each program in one process. Tracing and lowering are all that is left
    of a compile that JAX's cache holds.
    """
    import jax

    from jaxprof.job.timing.compile_origins import origins_of
    from jaxprof.job.timing.stacks import StackReader

    programs = {"an RNN unrolled 24 times": _unrolled_rnn, "12 transformer blocks": _transformer}
    for name, make in programs.items():
        whole, cached = [], []
        for _ in range(_RUNS):
            jax.clear_caches()
            step, arguments = make()
            start = time.perf_counter()
            traced = jax.jit(step).trace(*arguments)
            lowered = traced.lower()
            lowered_s = time.perf_counter() - start
            lowered.compile()
            compiled_s = time.perf_counter() - start
            origins_of(traced.jaxpr, StackReader().is_users)
            analysis_s = time.perf_counter() - start - compiled_s
            whole.append((analysis_s, compiled_s))
            cached.append((analysis_s, lowered_s))
        yield ratio_of(f"Analysing a compile / the compile, for {name}", whole, _MOST_ADDED, "s")
        yield ratio_of(
            f"Analysing a compile / only its tracing and lowering, for {name}",
            cached,
            _MOST_ADDED,
            "s",
        )


def _unrolled_rnn() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    import jax
    import jax.numpy as jnp

    def loss(weights: Any, inputs: Any) -> Any:
        state = inputs[0]
        for position in range(1, len(inputs)):
            state = jnp.tanh(state @ weights + inputs[position])
        return state.sum()

    return jax.grad(loss), (jnp.eye(32), jnp.ones((25, 8, 32)))


def _transformer() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    import optax

    def blocks(x: Any) -> Any:
        for _ in range(12):
            x += nn.SelfAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
        return x

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            return blocks(x)

    def step(weights: Any, state: Any, x: Any) -> Any:
        gradients = jax.grad(lambda each: jnp.mean(jnp.asarray(model.apply(each, x))))(weights)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state

    model, optimizer, x = Transformer(), optax.adam(1e-3), jnp.ones((2, 16, 64))
    weights = jax.eval_shape(model.init, jax.random.key(0), x)
    return step, (weights, jax.eval_shape(optimizer.init, weights), x)
