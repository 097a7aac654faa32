"""The limit on a model's size."""

from jaxprof.errors import RequestError

# A larger model is refused, since measuring it would take hours.
MOST_LAYERS = 50_000


def check_layer_count(model: str, count: int, fix: str) -> None:
    if count > MOST_LAYERS:
        raise RequestError(f"{model} has {count:,} layers, and the limit is {MOST_LAYERS:,}.", fix)
