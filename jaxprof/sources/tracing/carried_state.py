"""Which of a model's results are the next call's state, and which arguments they replace."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxprof.graph import internals, primitives
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import Op, Value
from jaxprof.sources.inputs import is_state
from jaxprof.sources.model import is_left_to_jaxprof
from jaxprof.sources.pytrees import nnx_objects_in
from jaxprof.sources.tracing.call_arguments import Argument, call_arguments
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.sources.weights.weight_tree import PARAMETERS

_STATE_NAME = re.compile(
    r"(\w+_)?((?<!hidden_)states?|(k|v|kv)?caches?|kv|carry|stats|buffers?)", re.IGNORECASE
)
# These names may mean a recurrent state or a plain activation, so no such argument is donated.
_PERHAPS_STATE = ("h", "c", "hidden", "memory")
# Whether the new arrays are close to the old ones, as after an optimizer's step.
IsNear = Callable[[Sequence[Value], Sequence[Value]], bool]
# For each output, the values that it may be an update of, and how many operations lie between.
_Distances = Mapping[Value, Mapping[Value, int]]


@dataclass(frozen=True)
class CarriedState:
    # For each array that is state, the output that the next call gets in its place. Both are
    # positions, in `arrays_of` and in the outputs, so they also hold for the model with a change.
    successors: Mapping[int, int] = field(default_factory=dict)
    replaced: Sequence[int] = ()  # the positional arguments that are surely replaced by results
    # The state that steers a while loop. Given its own result, the loop might have nothing left to
    # do, or might not end, so checks do not carry this state.
    steering: Collection[int] = ()


def arrays_of(graph: LayerGraph) -> list[Value]:
    return [*graph.block.inputs, *graph.constants]


def carried_state(traced: TracedModel, is_near: IsNear) -> CarriedState:
    graph = traced.forward_graph or traced.graph
    sources = dict(_update_sources(graph.whole.ops))
    distances = {value: _distances(value, sources) for value in graph.block.outputs}
    weights = zip(graph.block.inputs, traced.model.weights.items, strict=False)
    parameters = {value for value, weight in weights if weight.collection == PARAMETERS}
    arguments = call_arguments(traced)
    stateful = [each for each in arguments if _holds_state(graph, each)]
    perhaps = [x for x in arguments if x.values and x not in stateful and x.name in _PERHAPS_STATE]

    successors: dict[Value, Value] = {}
    returned = graph.block.outputs[: traced.output_count]
    for argument, results in _match_returned([*stateful, *perhaps], returned, distances):
        pairs = dict(zip(argument.values, results, strict=True))
        trained = [value for value in pairs if value in parameters and pairs[value] is not value]
        # A gradient has the shapes of the parameters too, and with weight decay is made of them.
        if not trained or is_near(trained, [pairs[value] for value in trained]):
            successors |= pairs
    mutable = [
        value for value in _mutable_arrays(traced, graph, stateful) if value not in successors
    ]
    updates = [value for value in _updates(traced, graph) if value not in successors.values()]
    successors |= _updated_in_place(mutable, updates, parameters, distances)
    successors = {old: new for old, new in successors.items() if new is not old}

    def is_replaced(argument: Argument) -> bool:
        """Some arrays of a training state, such as its key, are made anew or stay as they are."""
        updated = [x for x in argument.values if x in successors and x in distances[successors[x]]]
        return 2 * sum(x.nbytes for x in updated) > sum(x.nbytes for x in argument.values)

    inputs = {value: at for at, value in enumerate(arrays_of(traced.graph))}
    # The gradient of --backward returns what the model computes, and then the gradients.
    results = graph.whole.outputs if traced.forward_graph else graph.block.outputs
    outputs = {value: at for at, value in enumerate(results)}
    return CarriedState(
        successors={inputs[old]: outputs[new] for old, new in successors.items() if new in outputs},
        replaced=[x.position for x in stateful if x.position is not None and is_replaced(x)],
    )


def _holds_state(graph: LayerGraph, argument: Argument) -> bool:
    """Any other argument is a plain input, even if a result has its shape."""
    return bool(argument.values) and bool(
        argument.holds_weights
        or _STATE_NAME.fullmatch(argument.name)
        or is_state(argument.tree)
        or nnx_objects_in(argument.tree)
        or _is_written_into(graph, argument)
    )


def _is_written_into(graph: LayerGraph, argument: Argument) -> bool:
    """Whether the call writes into the argument at a position that varies, as into a cache."""
    return any(
        op.primitive == "dynamic_update_slice"
        and op.inputs[0] in argument.values
        and any(index.literal is None for index in op.inputs[2:])
        for op in graph.whole.primitive_ops
    )


class _Match(NamedTuple):
    rank: tuple[float, float]  # It is lower if the results come more directly from the argument.
    argument: Argument
    results: range


def _match_returned(
    arguments: Sequence[Argument], outputs: Sequence[Value], distances: _Distances
) -> Iterator[tuple[Argument, Sequence[Value]]]:
    """The arguments that come back whole: consecutive results have the types of their arrays."""
    matches = []
    for argument in arguments:
        count = len(argument.values)
        for start in range(len(outputs) - count + 1):
            results = outputs[start : start + count]
            if all(map(Value.is_like, argument.values, results)):
                pairs = zip(argument.values, results, strict=True)
                steps = [distances[new][old] for old, new in pairs if old in distances[new]]
                if steps or not argument.holds_weights:
                    rank = -len(steps) / count, sum(steps) / max(len(steps), 1)
                    matches.append(_Match(rank, argument, range(start, start + count)))
    while matches:
        best = min(matches, key=lambda match: match.rank)
        tied = [x for x in matches if (x.rank, x.results) == (best.rank, best.results)]
        matches = [x for x in matches if set(x.results).isdisjoint(best.results)]
        # Of `average(old_params, new_params)`, it is unknown which argument the result replaces.
        if len(tied) == 1:
            matches = [x for x in matches if x.argument is not best.argument]
            yield best.argument, outputs[best.results.start : best.results.stop]


def _mutable_arrays(
    traced: TracedModel, graph: LayerGraph, stateful: Sequence[Argument]
) -> list[Value]:
    """The arrays that a call may update without returning them where it was given them."""
    values = graph.block.inputs[: len(traced.model.weights.items)]
    for argument in stateful:
        if nnx_objects_in(argument.tree) or is_state(argument.tree):
            values += argument.values
    return values + [value for value, x in graph.constants.items() if internals.is_ref(x)]


def _updates(traced: TracedModel, graph: LayerGraph) -> list[Value]:
    """A module's new state follows its outputs. For one example, Equinox's state is an output."""
    is_equinox = traced.model.framework == "equinox"
    if is_equinox and is_left_to_jaxprof("state", traced.source, traced.inputs):
        return graph.block.outputs[traced.output_count :] or graph.block.outputs[1:]
    return graph.block.outputs[traced.output_count :]


def _updated_in_place(
    mutable: Sequence[Value],
    updates: Sequence[Value],
    parameters: Collection[Value],
    distances: _Distances,
) -> dict[Value, Value]:
    """Pairs each update with the mutable array that it is most directly made from."""
    waiting, unmatched = dict.fromkeys(mutable), dict.fromkeys(updates)
    made_from = [
        (steps, old, new)
        for new in unmatched
        for old, steps in distances[new].items()
        if old in waiting and old.is_like(new)
    ]
    found: dict[Value, Value] = {}
    for _, old, new in sorted(made_from, key=lambda match: match[0]):
        if old in waiting and new in unmatched:
            found[old] = new
            del waiting[old], unmatched[new]
    # What is left overwrites state, such as the last frame, without being made from that state.
    for new in unmatched:
        like = (old for old in waiting if old not in parameters and old.is_like(new))
        if overwritten := next(like, None):
            found[overwritten] = new
            del waiting[overwritten]
    return found


def _update_sources(ops: Sequence[Op]) -> Iterator[tuple[Value, Sequence[Value]]]:
    """For each value, the operands that it may be an updated copy of."""
    for op in ops:
        if op.callee and op.body:
            yield from _update_sources(op.body.ops)
            yield from ((a, [b]) for a, b in zip(op.outputs, op.body.outputs, strict=True))
        elif not (op.is_transposed or op.primitive in primitives.PRODUCTS):
            carried = op.operands_of(1) if op.primitive == "while" else op.inputs
            for at, result in enumerate(op.outputs):
                operands = op.inputs[op.carried.stop :]
                if at < len(op.carried):
                    operands = [carried[op.carried.start + at]]
                yield result, [value for value in operands if value.size == result.size]


def _distances(result: Value, sources: Mapping[Value, Sequence[Value]]) -> dict[Value, int]:
    found, waiting = {result: 0}, deque([result])
    while waiting:
        value = waiting.popleft()
        for source in sources.get(value, ()):
            if source not in found:
                found[source] = found[value] + 1
                waiting.append(source)
    return found
