"""Runs with known numbers, for the tests of what reads a run."""

from jaxprof.analysis.trust import assess
from jaxprof.results.profile import Case, Profile, Row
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
    return Profile("net", [assess(Case(rows, **defaults | fields))], versions={"jax": "0.10.2"})


def named_run(*names):
    return run_of([row(index, name, steady(1)) for index, name in enumerate(names)])


def small_run():
    times = {"stem": 1, "fire2/squeeze": 2, "fire2/expand": 4, "head": 3}
    return run_of([row(i, name, steady(ms)) for i, (name, ms) in enumerate(times.items())])
