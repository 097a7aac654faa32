"""Calls a model at a rate, as a user's own script would, and prints the calls' median and p99.

Takes a .tflite file or the name of a Linen network, the rate or 0, the seconds, and the threads.
"""

import importlib
import sys
import time
from collections.abc import Callable

import numpy as np


def tflite_call(file: str, threads: int) -> Callable[[], object]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=file, num_threads=threads)
    interpreter.allocate_tensors()
    for each in interpreter.get_input_details():
        interpreter.set_tensor(each["index"], np.random.rand(*each["shape"]).astype(each["dtype"]))
    invoke: Callable[[], object] = interpreter.invoke
    return invoke


def jax_call(name: str) -> Callable[[], object]:
    import jax

    from jaxprof.sources.catalog import BUILT_INS

    model = getattr(importlib.import_module(f"jaxprof.models.{name}"), BUILT_INS[name].class_name)()
    x = jax.random.normal(jax.random.key(0), BUILT_INS[name].input_shape)
    weights, apply = jax.jit(model.init)(jax.random.key(0), x), jax.jit(model.apply)
    return lambda: jax.block_until_ready(apply(weights, x))


def main(model: str, rate: float, seconds: float, threads: int) -> None:
    call = tflite_call(model, threads) if model.endswith(".tflite") else jax_call(model)
    for _ in range(5):
        call()
    times_ms: list[float] = []
    origin = time.perf_counter()
    while (now := time.perf_counter()) < origin + seconds:
        if rate and (wait_s := origin + len(times_ms) / rate - now) > 0:
            time.sleep(wait_s)
        start = time.perf_counter()
        call()
        times_ms.append(1000 * (time.perf_counter() - start))
    print(*np.percentile(times_ms, [50, 99]))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
