"""Runs with known numbers, for the tests of what reads a run."""

import random
from pathlib import Path

from jaxprof.analysis.trust import assess
from jaxprof.results.file_format.upgrading import with_method
from jaxprof.results.profile import Case, Kernel, Profile, Row, Span, Tracing
from jaxprof.results.timing import Burst, Timing


def timing(*samples):
    return Timing.of([Burst(0, 0, [float(sample) for sample in samples])])


def steady(milliseconds):
    return timing(*[milliseconds] * 5)


def row(index, name, alone, **fields):
    defaults = {
        "kind": "conv",
        "path": name.split("/"),
        "input_shapes": [[1, 111, 111, 96]],
        "output_shapes": [[1, 55, 55, 128]],
        "params": 100,
        "flops": 2000,
        "bytes": 300,
    }
    return Row(index, name, alone=alone, **defaults | fields)


def run_of(rows, **fields):
    defaults = {
        "device": "cpu",
        "device_name": "Test CPU",
        "runtime": "xla",
        "batch": 2,
        "dtype": "float32",
        "whole_model": steady(8),
        "dispatch_floor": steady(0.01),
    }
    case = assess(with_method(Case(rows, **defaults | fields)))
    return Profile("net", [case], versions={"jax": "0.10.2"})


def named_run(*names):
    return run_of([row(index, name, steady(1)) for index, name in enumerate(names)])


def small_run():
    times = {"stem": 1, "fire2/squeeze": 2, "fire2/expand": 4, "head": 3}
    return run_of([row(i, name, steady(ms)) for i, (name, ms) in enumerate(times.items())])


def traced_run(**fields):
    """Two kernels of `fire2` overlap, and its ReLU is fused into the convolution before it."""

    def inside(ms, *kernels):
        return {"in_model_ms": float(ms), "in_model": steady(ms), "kernels": list(kernels)}

    def bracket(index, name, ms, *kernels):
        return Row(index, name, "copies", params=0, flops=0, **inside(ms, *kernels))

    fusion = Kernel("fusion.1", "add", 0.5, also_holds=["fire2/relu"])
    library = Kernel("conv.2", "convolution", 2.5, 2, ["void gemm<float, 128>(float*, int)"])
    rows = [
        row(0, "stem", steady(5), **inside(1, Kernel("conv.1", "convolution", 1.0))),
        row(1, "fire2/left", steady(2), **inside(3, library, fusion)),
        row(2, "fire2/relu", steady(1), kind="relu", fused_into="fire2/left"),
        row(3, "fire2/right", steady(4), **inside(2, Kernel("conv.3", "convolution", 2.0))),
        bracket(4, "(layout)", 1, Kernel("copy.1", "transpose", 1.0, serves="stem")),
        bracket(5, "(other)", 0),
        bracket(6, "(idle)", 0.6),
    ]
    microseconds = [
        (4, "copy.1", 0, 1000),
        (0, "conv.1", 1200, 1000),
        (1, "conv.2", 2400, 3500),
        (3, "conv.3", 3900, 3000),
        (1, "fusion.1", 7100, 500),
    ]
    spans = [Span(i, name, 1000 * start, 1000 * length) for i, name, start, length in microseconds]
    return run_of(rows, **{"tracing": Tracing(5, steady(8), timeline=spans)} | fields)


def noisy_run(times, seed=0, pace=1.0, processes=1, noise=0.02, drift=0.1, **fields):
    """Layers with these times, on a machine that takes `pace` times as long, and drifts."""
    rng = random.Random(seed)
    speeds = {
        (process, number): pace * rng.lognormvariate(0, drift)
        for process in range(processes)
        for number in range(12)
    }

    def measured(ms):
        bursts = [
            Burst(*key, [ms * speed * rng.lognormvariate(0, noise)] * 3)
            for key, speed in speeds.items()
        ]
        return Timing.of(bursts)

    rows = [row(index, name, measured(ms)) for index, (name, ms) in enumerate(times.items())]
    own = {"whole_model": measured(sum(times.values())), "calibration": measured(0.2)}
    return run_of(rows, **own | {"inputs": ["1x8"]} | fields)


def saved(run, name):
    Path(name).write_text(run.render("json"))
    return name
