"""Oil makes the abacus twice as fast. Glue makes it four times as fast, and wrong."""

from dataclasses import replace

from jaxprof.runner.new_run import ModelFacts
from jaxprof.tuning.bench import Advice, Trial, in_alternation
from jaxprof.tuning.comparability import Comparability
from support.runs import small_run, steady

EFFECTS = {None: (1, 0.0), "oil": (2, 0.0), "glue": (4, 0.5)}  # the speed-up and the error


class ToyBench:
    """It is its own outline too."""

    rounding, original, random = 1e-4, Trial(10**6, 0.0), ()
    comparability, checked_batch = Comparability(), None

    def __init__(self, spec):
        self._device, self._name = spec.device, str(spec.model.target)

    def profile(self, change):
        speedup, _ = EFFECTS[change.settings.get("rods")]
        (case,) = small_run().cases
        case = replace(case, device=self._device, runtime="toy", whole_model=steady(8 / speedup))
        return case, ModelFacts(self._name, {})

    def prepare(self, can_run):
        return self

    def advice(self, change):
        return Advice(f"rods = {change.settings['rods']!r}\n")

    def trial(self, change, effort):
        speedup, error = EFFECTS[change.settings["rods"]]
        return Trial(10**6, error, in_alternation(lambda: [8], lambda: [8 / speedup], effort))

    def close(self):
        pass


def open_bench(spec, sampling, progress):
    return ToyBench(spec)
