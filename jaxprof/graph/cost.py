"""A layer's FLOPs, bytes, parameters and dtype, from shapes alone. See docs/method.md."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jaxprof.graph import internals, primitives
from jaxprof.graph.in_place import updated_inputs
from jaxprof.graph.layers import Layer, Piece
from jaxprof.graph.op_flops import columns_and_depth, multiply_adds, op_flops
from jaxprof.graph.ops import Counts, Flattener, Op, Value, nested_ops, primitive_ops
from jaxprof.results.profile import total

RECOMPUTED_SCOPE = "rematted_computation"  # JAX's own


def flops(ops: Sequence[Op], calls: int = 1, counts: Counts | None = None) -> int | None:
    """Floating-point operations of so many calls, or None if any part's count is unknown."""
    if not calls:
        return 0
    products: set[Value] = set()
    found: list[int | None] = []
    for op in primitive_ops(ops):
        reads_product = not products.isdisjoint(op.inputs)
        if op.primitive in primitives.CONTRACTIONS or (
            reads_product and op.primitive in primitives.VIEWS
        ):
            products.update(op.outputs)
        elif op.primitive == "add" and reads_product and any(v.weights for v in op.inputs):
            continue  # A bias.
        if op.body:
            found.append(flops(op.body.ops, calls * op.repeats, counts))
        elif op.branches and counts:
            found += [flops(branch.ops, counts[branch], counts) for branch in op.branches]
        else:
            each = _op_flops(op)
            found.append(None if each is None else each * calls)
    return total(found)


def recomputed_flops(ops: Sequence[Op], calls: int) -> int | None:
    """The FLOPs that a remat does again in the backward pass."""

    def is_repeat(op: Op) -> bool:
        return any(frame.name == RECOMPUTED_SCOPE for frame in op.frames)

    inner = (
        recomputed_flops(op.body.ops, calls * (1 if op.callee else op.repeats))
        for op in ops
        if op.body and not is_repeat(op)
    )
    return total([flops(list(filter(is_repeat, ops)), calls), *inner])


def _op_flops(op: Op) -> int | None:
    if op.primitive == "cond":
        branches = internals.inner_programs(op.equation)
        counts = {flops(Flattener().flatten(branch, op.inputs[1:]).ops) for branch in branches}
        return counts.pop() if len(counts) == 1 else None
    if op.primitive == "custom_linear_solve":
        solver = internals.as_program(op.equation.params["jaxprs"].solve)
        inputs = [Value(each.aval) for each in solver.variables[len(solver.constants) :]]
        return flops(Flattener().flatten(solver, inputs).ops)
    return op_flops(op)


def bytes_moved(piece: Piece) -> int:
    """The bytes of the piece's inputs, weights and outputs.

    A table counts only as the part that is looked up, and an array that is updated in place only
    as the part that is written.
    """
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in piece.primitive_ops:
        for value in dict.fromkeys(op.inputs):
            readers[value].append(op)

    def elements_read(value: Value) -> int:
        count = 0
        for op in readers[value]:
            if op.primitive in primitives.LOOKUPS and op.inputs[0] is value:
                count += op.outputs[0].size
            elif op.primitive == "convert_element_type":
                count += elements_read(op.outputs[0])
            else:
                return value.size
        return min(count, value.size) or value.size

    elements = {value: elements_read(value) for value in piece.inputs}
    elements |= {value: value.size for value in piece.outputs}
    writes = [op for op in piece.primitive_ops if op.primitive in primitives.UPDATES]
    updated = updated_inputs(piece) if piece.donated else {}
    for old, new in updated.items():
        own = [op for op in writes if op.outputs[0].shape == new.shape]
        if own and old in piece.input_output_aliases:
            written = (op.inputs[1 if op.primitive == "dynamic_update_slice" else 2] for op in own)
            elements[new] = min(sum(value.size for value in written), new.size)
            others = (op for op in piece.primitive_ops if op not in writes)
            if not any(value.shape == new.shape for op in others for value in op.inputs):
                elements[old] = 0
    return sum(value.nbytes * count // value.size for value, count in elements.items() if count)


def largest_product(piece: Piece) -> Op | None:
    products = [op for op in nested_ops(piece.ops) if op.primitive in primitives.PRODUCTS]
    return max(products, key=multiply_adds, default=None)


def matrix_sizes(piece: Piece) -> list[int] | None:
    """M, N and K of the largest product, taken as one matmul of 2MNK FLOPs."""
    op = largest_product(piece)
    if op is None or not (work := multiply_adds(op)):
        return None
    columns, depth = columns_and_depth(op)
    return [work // (columns * depth), columns, depth]


def compute_dtype(piece: Piece, results: Sequence[Value]) -> str | None:
    """The dtype of the layer's largest matmul or convolution, or else of its largest result.

    The piece's own outputs would include what it saves for the backward pass, such as a mask.
    """
    if product := largest_product(piece):
        return str(max((x.aval.dtype for x in product.inputs[:2]), key=lambda d: d.itemsize))
    largest = max(results or piece.outputs, key=lambda value: value.size, default=None)
    return str(largest.aval.dtype) if largest else None


def parameters_by_layer(layers: Sequence[Layer], sizes: Mapping[Value, int]) -> dict[Layer, int]:
    """Counts each parameter once, on the first layer that computes with it."""
    unclaimed = dict(sizes)
    counts = dict.fromkeys(layers, 0)
    seen: set[Value] = set()

    def claim(layer: Layer, value: Value, part: float) -> None:
        for weight in value.weights:
            if weight in unclaimed:
                count = min(round(part * sizes[weight]), unclaimed[weight])
                counts[layer] += count
                unclaimed[weight] -= count

    for layer in layers:
        for op in nested_ops(layer.piece.ops):
            if not op.bodies and op.primitive not in primitives.VIEWS:
                for value in set(op.inputs) - seen:
                    claim(layer, value, value.part_of_weights)
                seen.update(op.inputs)
    # What is left, such as positions past the sequence's end, goes to the first layer to read any.
    for layer in layers:
        for op in nested_ops(layer.piece.ops):
            for value in op.inputs:
                claim(layer, value, 1.0)
    return counts
