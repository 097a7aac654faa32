"""A search with known figures, saved as `tune` saves one."""

from dataclasses import replace

from jaxprof.results.search import Candidate
from jaxprof.results.store import RunStore
from jaxprof.results.tuning import FASTER, REJECTED, SLOWER, Tuning
from jaxprof.runner.saving import save, save_again
from support.runs import noisy_run

SOURCE = "def run(key, x):\n\tkey = split(key)\n\treturn scan(f, x)\n"
PATCH = """\
--- a/net.py
+++ b/net.py
@@ -1,3 +1,3 @@
 def run(key, x):
 \tkey = split(key)
-\treturn scan(f, x)
+\treturn scan(f, x, unroll=4)
"""
_BEST = Candidate(
    "unroll the scan",
    "scans",
    FASTER,
    speedup=2.0,
    low=1.9,
    high=2.1,
    time_ms=4.0,
    error=1e-7,
    gains_ms={"dw": 4.0},
    compiler_options={"xla_gpu_memory_limit_slop_factor": -1},
    patch=PATCH,
    lines="apply = jax.jit(model.apply)\n",
    module="def tuned(function):\n    return function\n",
    module_lines="import faster\n\napply = faster.tuned(model.apply)\n",
)
_OTHERS = [
    Candidate("512-bit vectors", "options", SLOWER, speedup=0.8, low=0.7, high=0.9, error=0.0),
    Candidate("bfloat16", "precision", REJECTED, reason="its error is 3%", error=0.03),
]


def saved_search(best=(), runtime="xla", **fields):
    """`best` has the fields in which the best change differs from the usual one, or is None."""
    store, times = RunStore("traces"), {"stem": 1.0, "dw": 5.0, "mix": 1.0, "head": 1.0}
    original, tuned = save(store, noisy_run(times, runtime=runtime)), None
    if best is not None:
        best = replace(_BEST, **dict(best))
        tuned = save(store, noisy_run(times | {"dw": 1.0}, runtime=runtime))
    result = Tuning(
        original=original,
        tuned=tuned,
        candidates=[best, *_OTHERS] if best else _OTHERS,
        best=best,
        nearest=None,
        meets_limits=True,
        original_ms=8.0,
        original_error=None,
        original_memory_bytes=5_000_000,
        max_error=1e-4,
        max_memory_bytes=None,
        error_is_rounding=True,
        random=["weights"],
        not_tried=["remat: the model has no backward pass"],
        partial=False,
        **fields,
    )
    save_again(store, result.last_run())
    return result
