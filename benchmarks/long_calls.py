"""A nested scan of a million iterations, against its body by `layers`."""

from collections.abc import Iterator

import jaxprof
from benchmarks.figure import Figure, folders
from benchmarks.processes import command, python
from jaxprof.results.profile import Case

_MOST_ERROR, _MOST_MB = 0.10, 200
_LAYERS = ("up", "middle", "down")
_MODEL = """
import jax, jax.numpy as jnp, numpy as np

shapes = {"up": (96, 192), "middle": (192, 192), "down": (192, 96)}
random = np.random.default_rng(0)
weights = {k: random.normal(0, 0.1, shape).astype("float32") for k, shape in shapes.items()}
start = np.ones((16, 96), "float32")

def body(x):
    for name in shapes:
        with jax.named_scope(name):
            x = jnp.tanh(x @ weights[name])
    return x

def nested(x):
    inner = lambda x, _: (jax.lax.scan(lambda x, _: (body(x), None), x, length=1000)[0], None)
    return jax.lax.scan(inner, x, length=1000)[0]

if __name__ == "__main__":
    import sys
    jax.jit(globals()[sys.argv[1]])(start).block_until_ready()
"""


def long_call() -> Iterator[Figure]:
    """A scan of 1,000 scans of 1,000 iterations of three dense layers, once under `run` and once
    under `layers`. Without jaxprof the loop takes no more memory than its body, so only the body
    is run.
    """
    for folder in folders(1):
        (folder / "loop.py").write_text(_MODEL)
        peaks, cases = {}, {}
        for name, arguments in {
            "body": ("layers", "loop.py:body", "--input", "16x96", "--runs", "300"),
            "layers": ("layers", "loop.py:nested", "--input", "16x96"),
            "run": ("run", "loop.py", "nested"),
        }.items():
            peaks[name] = command(*arguments, folder=folder).peak_bytes
            cases[name] = jaxprof.load(logdir=folder / "traces").cases[0]
        plain = python("loop.py", "body", folder=folder).peak_bytes
        for name, base, against in (
            ("run", plain, "python"),
            ("layers", peaks["body"], "its body"),
        ):
            yield _worst_share(name, cases[name], cases["body"])
            yield Figure(
                f"A million iterations by `{name}`: MB more memory than {against}",
                round((peaks[name] - base) / 1e6),
                _MOST_MB,
                f"{peaks[name] / 1e6:.0f} MB against {base / 1e6:.0f} MB",
            )


def _worst_share(name: str, loop: Case, body: Case) -> Figure:
    ours, theirs = _shares(loop), _shares(body)
    return Figure(
        f"A million iterations by `{name}`: the worst layer's share against the body's",
        max(abs(ours[layer] / theirs[layer] - 1) for layer in _LAYERS),
        _MOST_ERROR,
        ", ".join(f"{layer} {ours[layer]:.1%} against {theirs[layer]:.1%}" for layer in _LAYERS),
    )


def _shares(case: Case) -> dict[str, float]:
    """Of the layers' time, since only the loop has a counter, and only the body a call."""
    times = {row.layer: row.in_model_ms or 0.0 for row in case.rows if row.layer in _LAYERS}
    return {layer: time_ms / sum(times.values()) for layer, time_ms in times.items()}
