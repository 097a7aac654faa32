"""The device's GPU in place of its CPU, or the other way round."""

from jaxprof.backends.protocol import Accelerator
from jaxprof.tuning.change import Change
from jaxprof.tuning.search import Search
from jaxprof.tuning.tflite.outline import ACCELERATOR, TFLiteOutline

NAME = "accelerator"
_WHY = "A GPU is faster for large layers, and a CPU for a model of small ones."


def run(search: Search[TFLiteOutline]) -> None:
    spec = search.outline.spec
    if spec.edge.delegate:
        return search.leave_out("the model runs through --delegate")
    choices = {"the CPU": Accelerator("cpu"), "the GPU": Accelerator("gpu")}
    can_measure_loss = not search.outline.comparability.obstacle_to_lower_precision
    if search.limits.max_error is not None and can_measure_loss:
        choices["the GPU in float16"] = Accelerator("gpu", "float16")
    for words, accelerator in choices.items():
        if accelerator != spec.accelerator:
            tried = search.attempt(Change(words, _WHY, settings={ACCELERATOR: accelerator}))
            if accelerator.is_gpu and not tried.trial:
                return
