"""How much quantising each layer moves the model's answers on the search's examples."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from jaxprof.backends.tflite.converter.float_model import FloatModel, pair_ops
from jaxprof.backends.tflite.converter.own_errors import OneLayerQuantized
from jaxprof.backends.tflite.converter.quantizing import keeping_all_tensors
from jaxprof.backends.tflite.flatbuffer.interpreting import invoke
from jaxprof.backends.tflite.flatbuffer.model_file import Graph
from jaxprof.backends.tflite.judging import Call
from jaxprof.data.scoring import MASKED, leads
from jaxprof.tuning.tflite.outline import LayerEffects

# No further call begins after this time. In the first, layers that are not reached stay unknown.
_MOST_CALLS, _BUDGET_S, _FIRST_CALL_S = 64, 8.0, 20.0


def layer_effects(
    model: FloatModel,
    quantized: Graph,
    calls: Iterable[Call],
    names: Sequence[str],
    is_for_classes: bool,
) -> LayerEffects:
    """The effect is on the top class's lead, or without `is_for_classes` on all of the outputs."""
    graph, start = model.graph, time.monotonic()
    twins = {float_op: op for op, float_op in pair_ops(quantized, graph).items()}
    mixed = OneLayerQuantized(graph, quantized, twins, model.op_layers)
    interpreter, layers = keeping_all_tensors(model.path), [x for x, y in mixed.ops_of.items() if y]
    outputs = graph.subgraph.outputs[:1] if is_for_classes else graph.subgraph.outputs
    # Sums of squares: of each output, and of each layer's change to it.
    sizes, changes = np.zeros(len(outputs)), {layer: np.zeros(len(outputs)) for layer in layers}
    counts = Counter[int]()
    for number, call in enumerate(islice(calls, _MOST_CALLS), start=1):
        invoke(interpreter, graph, call.inputs)
        exact = [np.asarray(interpreter.get_tensor(tensor)) for tensor in outputs]
        before = [leads(x, x) if is_for_classes else x for x in exact]
        sizes += [_squares(x, 0) for x in before]
        for layer in layers:
            if number == 1 and time.monotonic() > start + _FIRST_CALL_S:
                break
            if found := mixed.outputs(layer, interpreter.get_tensor):
                after = [leads(np.asarray(found[0]), exact[0])] if is_for_classes else found
                changes[layer] += list(map(_squares, before, after))
                counts[layer] += 1
        if time.monotonic() > start + _BUDGET_S:
            break
    sizes[sizes == 0] = 1
    effects = {
        names[layer]: math.sqrt((changes[layer] / sizes).max() * number / count)
        for layer, count in counts.items()
    }
    return LayerEffects(
        effects,
        first=[names[x] for x in _layers_at(model, graph.subgraph.inputs, is_forward=True)],
        last=[names[x] for x in _layers_at(model, graph.subgraph.outputs, is_forward=False)],
    )


def _squares(exact: object, found: object) -> float:
    """The sum of squared differences, without masks. It is infinite if `found` has a NaN."""
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.asarray(exact, np.float64)
        total = float(np.square(values - np.asarray(found))[np.abs(values) < MASKED].sum())
    return math.inf if math.isnan(total) else total


def _layers_at(model: FloatModel, ends: Sequence[int], is_forward: bool) -> set[int]:
    """The layers next to the model's inputs or outputs, past any ops of no layer."""
    graph, tensors, layers = model.graph, set(ends), set[int]()
    near, far = (graph.reads, graph.writes) if is_forward else (graph.writes, graph.reads)
    for op in graph.ops if is_forward else reversed(graph.ops):
        if tensors.intersection(near(op)):
            if op in model.op_layers:
                layers.add(model.op_layers[op])
            else:
                tensors.update(far(op))
    return layers
