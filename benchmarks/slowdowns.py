"""Whether a planted slowdown is found with its step and its cause, and none in other jobs."""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

import jaxprof
from benchmarks.figure import Figure, folders
from benchmarks.processes import python
from jaxprof.results.job import Cause, Slowdown

_PLANTED, _NEAR_STEPS, _JOBS, _UNCHANGED_JOBS = 0.2, 20, 10, 20
_LOADING_S, _BEFORE_S, _AFTER_S = 0.002, (2.0, 3.0), 3.5


def slower_loader() -> Iterator[Figure]:
    """Jobs of six seconds under `record`, with steps of about 8 ms. After two to three seconds,
    the loader sleeps longer.
    """
    yield _named("loader", "the loader")


def slower_layer() -> Iterator[Figure]:
    """As `slower_loader`, but a loop in one layer runs more often, with no recompile."""
    yield _named("layer", "a layer")


def unchanged_jobs() -> Iterator[Figure]:
    """As `slower_loader`, with no change."""
    said = [each for each in _outcomes("nothing") if each]
    name = "Unchanged jobs that are said to have slowed, also by the machine"
    yield Figure(name, len(said) / _UNCHANGED_JOBS, 0.05, "; ".join(said) or "none of 20")


def _named(planted: str, where: str) -> Figure:
    misses = [each for each in _outcomes(planted) if each]
    name = f"Jobs in which a slowdown of 20% in {where} is named, within 20 steps"
    detail = f"{_JOBS - len(misses)} of {_JOBS}" + "".join(f"; {each}" for each in misses)
    return Figure(name, 1 - len(misses) / _JOBS, 0.9, detail, is_minimum=True)


def _outcomes(planted: str) -> list[str]:
    """For each job what went wrong, or an empty text."""
    for folder in folders(1):
        outcomes = json.loads(python("-m", __name__, planted, folder=folder).output)
    return list(outcomes)


def _make_step() -> Callable[[int], None]:
    """The argument is how often the layer `planted` repeats some work, with no recompile."""
    import flax.linen as nn
    import jax
    import jax.numpy as jnp

    class Planted(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array, repeats: jax.Array) -> jax.Array:
            weights = self.param("weights", nn.initializers.lecun_normal(), (384, 384))
            fixed, rows = jax.lax.stop_gradient((weights, x[:64]))
            rows = jax.lax.fori_loop(0, repeats, lambda _, rows: jnp.tanh(rows @ fixed), rows)
            return jnp.add(x @ weights, rows.mean(0))

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array, repeats: jax.Array) -> jax.Array:
            x = nn.relu(nn.Dense(384, name="first")(x))
            x = nn.relu(Planted(name="planted")(x, repeats))
            return nn.Dense(384, name="last")(nn.relu(nn.Dense(384, name="third")(x)))

    @jax.jit
    def train_step(params: Any, x: jax.Array, repeats: int) -> tuple[Any, jax.Array]:
        def loss_of(params: Any) -> jax.Array:
            outputs: Any = Net().apply(params, x, repeats)
            return jnp.mean(outputs**2)

        loss, grads = jax.value_and_grad(loss_of)(params)
        return jax.tree.map(lambda p, g: p - 1e-6 * g, params, grads), loss

    x = jax.random.normal(jax.random.key(0), (256, 384))
    params = jax.jit(Net().init)(jax.random.key(0), x, 1)

    def step(repeats: int) -> None:
        nonlocal params
        params, loss = train_step(params, x, repeats)
        float(loss)

    return step


def load_batch(seconds: float) -> None:
    time.sleep(seconds)


def _calibrate(step: Callable[[int], None]) -> tuple[float, int]:
    """The usual step's time, and the repeats that make it 20% longer."""
    times: dict[int, list[float]] = {1: [], 11: []}
    for repeats in (1, 11) * 40:
        start = time.perf_counter()
        load_batch(_LOADING_S)
        step(repeats)
        times[repeats].append(time.perf_counter() - start)
    usual_s, longer_s = map(statistics.median, times.values())
    return usual_s, 1 + max(round(10 * _PLANTED * usual_s / (longer_s - usual_s)), 1)


def _run_jobs(planted: str) -> Iterator[str]:
    step = _make_step()
    for _ in range(_UNCHANGED_JOBS if planted == "nothing" else _JOBS):
        usual_s, repeats = _calibrate(step)  # The machine's speed drifts from job to job.
        first = round(random.uniform(*_BEFORE_S) / usual_s)
        unseen = StringIO()
        with redirect_stdout(unseen), redirect_stderr(unseen), jaxprof.record(save=False) as job:
            for number in range(1, first + round(_AFTER_S / usual_s)):
                slower = planted if number >= first else "nothing"
                load_batch(_LOADING_S + (_PLANTED * usual_s if slower == "loader" else 0))
                step(repeats if slower == "layer" else 1)
        found = job.job[0].slowdowns
        if planted == "nothing":
            yield ", ".join(map(_describe, found))
        elif any(abs(x.since_step - first) <= _NEAR_STEPS and _names(x, planted) for x in found):
            yield ""
        else:
            yield f"for step {first}: {', '.join(map(_describe, found)) or 'nothing'}"


def _names(found: Slowdown, planted: str) -> bool:
    if planted == "loader":
        return found.is_on_host and found.parts[0].name.endswith(":load_batch")
    return found.cause is Cause.LAYERS and found.layers[0].name.startswith("planted")


def _describe(found: Slowdown) -> str:
    blamed = next((each.name for each in (*found.layers, *found.parts)), found.cause.value)
    return f"{found.ratio - 1:+.0%} at step {found.since_step} ({blamed})"


if __name__ == "__main__":
    print(json.dumps(list(_run_jobs(sys.argv[1]))))
