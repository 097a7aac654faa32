"""How exact `--largest batch` is against plain JAX, and how many compiles it takes."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

import jaxprof
from benchmarks.figure import Figure
from jaxprof.sources.catalog import BUILT_INS

_ANSWER = 1013


def largest_batch(*networks: str) -> Iterator[Figure]:
    """SqueezeNet and ViT, in inference and in training. The limit lies halfway between plain
    JAX's figures for batches 1013 and 1014. Takes Linen networks.
    """
    for network in networks or ("squeezenet", "vit"):
        for name, function, weights in _programs(network):
            example = BUILT_INS[network].input_shape[1:]
            fits, too_large = (
                _plain_bytes(function, weights, _images(batch, example))
                for batch in (_ANSWER, _ANSWER + 1)
            )
            with _counting_compiles() as compiles:
                found = jaxprof.summary(
                    function,
                    weights,
                    _images(8, example),
                    largest="batch",
                    max_memory=(fits + too_large) // 2,
                ).largest
            assert found and found.best and found.next
            subject = f"`--largest batch`, `{network}` {name}"
            detail = f"{found.value} with {found.best.memory_bytes:,} bytes; JAX has {fits:,}"
            miss = abs(int(found.best.value) - _ANSWER)
            yield Figure(f"{subject}: distance from plain JAX's {_ANSWER}", miss, 0, detail)
            tried = ", ".join(str(each.value) for each in found.tried)
            yield Figure(f"{subject}: compiles", len(compiles), 12, f"It tried {tried}")


def _programs(network: str) -> Iterator[tuple[str, Any, Any]]:
    built_in = BUILT_INS[network]
    model = getattr(importlib.import_module(f"jaxprof.models.{network}"), built_in.class_name)()
    weights = jax.eval_shape(model.init, jax.random.key(0), jnp.ones(built_in.input_shape))

    def infer(params: Any, x: Any) -> Any:
        return model.apply(params, x)

    def train(params: Any, x: Any) -> Any:
        gradients = jax.grad(lambda params: jnp.mean(infer(params, x) ** 2))(params)
        return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, params, gradients)

    yield "inference", infer, weights
    yield "training", train, weights


def _images(batch: int, example: tuple[int, ...]) -> Any:
    return jax.ShapeDtypeStruct((batch, *example), jnp.float32)


def _plain_bytes(function: Any, *shapes: Any) -> int:
    found: Any = jax.jit(function).lower(*shapes).compile().memory_analysis()
    return int(found.argument_size_in_bytes + found.output_size_in_bytes + found.temp_size_in_bytes)


@contextmanager
def _counting_compiles() -> Iterator[list[float]]:
    """Gives the seconds of each compile. One that a cache answers counts too."""
    compiles: list[float] = []

    def note(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiles.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
