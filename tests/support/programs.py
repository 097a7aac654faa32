"""Small programs with state and control flow, as (function, *arguments)."""

from functools import partial

import jax
import jax.numpy as jnp

from support.tracing import normal

WIDTH = 64
# On a CPU, XLA would make a small loop one kernel.
KERNEL_BY_KERNEL = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}


def write(w, x, cache, at=5):
    with jax.named_scope("proj"):
        k = jnp.tanh(x @ w)
    with jax.named_scope("write"):
        return k, jax.lax.dynamic_update_slice(cache, k, (at, 0))


def decoding_arguments():
    return normal(WIDTH, WIDTH) / 8, normal(1, WIDTH, seed=1), jnp.zeros((1024, WIDTH))


def sampler(steps):
    """It donates its position too, so fed its own results it would have nothing left to do."""

    @partial(jax.jit, donate_argnames=("at", "cache"), compiler_options=KERNEL_BY_KERNEL)
    def generate(w, at, x, cache):
        def step(state):
            return state[0] + 1, *write(w, *state[1:], state[0])

        return jax.lax.while_loop(lambda state: state[0] < steps, step, (at, x, cache))

    w, x, cache = decoding_arguments()
    return generate, w, jnp.int32(0), x, cache
