"""A whole back end. On its devices, `toy` and `toy://host`, a layer takes 1 ms for each example."""

from contextlib import nullcontext
from dataclasses import replace

from jaxprof.backends.protocol import Axes, Backend
from jaxprof.results.method import Clock, Method
from jaxprof.sources.tracing.static_case import static_case
from support.runs import steady


class Toy(Backend):
    """It is its own runtime too. `before` is told each case that is about to be given."""

    def __init__(self):
        self.measured, self.before = [], lambda spec, case: None

    def takes(self, device, model):
        return str(device).startswith(("toy", "auto"))

    def heeds(self, device):
        return set()

    def refusal(self, name, option):
        return None

    def axes(self, request, device):
        return Axes(device, device.partition("://")[2] or None)

    def sharing(self, spec, scratch):
        return None

    def start(self, plan, models):
        self._models = models
        return nullcontext(self)

    def unmeasured(self, spec):
        return replace(
            static_case(self._models.traced(spec.variant)),
            device=spec.device,
            device_name="Abacus",
            location=spec.host or "local",
            runtime="toy",
            method=Method("Toy", clock=Clock.HOST, keeps_fusion=True),
            machine={"cpu": f"Beads of {spec.host}"} if spec.host else {},
        )

    def measure(self, spec, sampling, progress):
        self.measured.append(spec)
        progress("Counting", 0.5)
        case = self.unmeasured(spec)
        rows = [replace(row, alone=steady(case.batch)) for row in case.rows]
        case = replace(case, rows=rows, whole_model=steady(case.batch * len(rows)))
        self.before(spec, case)
        return case
