"""Holds the cutting and the counting against the whole of TFLite's schema."""

import re
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from support.tflite_models import Builder

import jaxprof
from jaxprof.backends.tflite.flatbuffer import op_costs
from jaxprof.backends.tflite.flatbuffer.model_file import Graph, subgraph_fields

POINTS = re.compile("index|indices|offset|buffer|subgraph|computation|scales|zeroPoints", re.I)
RENUMBERED_OR_READ = """
    Buffer.offset Metadata.buffer Model.buffers Model.subgraphs Tensor.buffer Operator.opcodeIndex
    Operator.largeCustomOptionsOffset BlockwiseQuantization.scales BlockwiseQuantization.zeroPoints
    MultiAxisQuantization.scales MultiAxisQuantization.zeroPoints SignatureDef.subgraphIndex
"""
LEFT_OUT_OR_REFUSED = """
    Model.metadataBuffer Model.externalBufferGroups Model.externalBuffers ExternalBuffer.offset
    Tensor.externalBuffer TensorMap.tensorIndex Operator.debugMetadataIndex
    SubGraph.debugMetadataIndex
"""
# These are about positions inside an array.
NOT_POINTERS = re.compile(r"Dimension|Stablehlo(Gather|Scatter|Slice)|StridedSlice|SparseToDense")


def test_every_field_that_points_elsewhere_in_the_file_is_dealt_with():
    unknown = []
    for name, kind in vars(schema).items():
        if name.endswith("T") and isinstance(kind, type):
            table = kind()
            vars(table).update(dict.fromkeys(vars(table), 0))
            calls = subgraph_fields(table) if name.endswith("OptionsT") else []
            fields = [x for x in vars(table) if POINTS.search(x) and x not in calls]
            unknown += [f"{name[:-1]}.{x}" for x in fields if not NOT_POINTERS.match(name)]
    assert set(unknown) <= {*RENUMBERED_OR_READ.split(), *LEFT_OUT_OR_REFUSED.split()}
    assert "BlockwiseQuantization.scales" in unknown


def test_a_blockwise_weight_keeps_its_scales_in_a_slice():
    built = Builder()
    x, y, z = (built.tensor(name, [1, 64]) for name in ("x", "tanh", "dense"))
    weights = built.tensor("w", [64, 64], "INT8", np.full(64 * 32, 0x12))
    details = schema.BlockwiseQuantizationT()
    details.scales = built.tensor("scales", [64, 2], "FLOAT16", np.full(128, 0.01))
    details.zeroPoints, details.blockSize = -1, 32
    stored = built.graph.tensors[weights]
    stored.type, stored.quantization = schema.TensorType.INT4, schema.QuantizationParametersT()
    stored.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    stored.quantization.details = details
    built.op("TANH", [x], [y])
    built.op("FULLY_CONNECTED", [y, weights, -1], [z], "FullyConnectedOptions")
    (case,) = jaxprof.profile(built.write(Path("a.tflite"), [x], [z]), runs=1, save=False).cases
    assert case.rows[1].alone_ms and case.output_error < 1e-6
    assert case.rows[1].weight_bytes == 64 * 32 + 128 * 2


def test_every_builtin_op_is_counted_or_listed_as_unknown():
    source = Path(op_costs.__file__).read_text()
    sets = (op_costs.MOVES, op_costs._LOGIC, op_costs._STEPS, op_costs._REDUCTIONS)
    counted = {*op_costs._RECURRENT, *re.findall(r'"(\w+)"', source)}.union(*sets)
    kinds = {name for name in vars(schema.BuiltinOperator) if name.isupper()}
    assert kinds - counted - op_costs.UNKNOWN == {"PLACEHOLDER_FOR_GREATER_OP_CODES"}


@pytest.mark.parametrize(
    ("kind", "reads", "result", "expected"),
    [
        ("SQUARED_DIFFERENCE", [[1, 64], [1, 64]], [1, 64], 128),
        ("ADD_N", [[5]] * 3, [5], 10),
        ("CONV_3D", [[1, 4, 4, 4, 2], [3, 3, 3, 2, 8]], [1, 2, 2, 2, 8], 2 * 64 * 54),
        ("SEGMENT_SUM", [[6, 3], [6]], [2, 3], 18),
        ("TOPK_V2", [[9], []], [2], None),
    ],
)
def test_flops_come_from_the_shapes(kind, reads, result, expected):
    built = Builder()
    built.op(kind, [built.tensor("x", shape) for shape in reads], [built.tensor("y", result)])
    graph = Graph(built.model)
    assert op_costs.flops(graph, 0, graph.shape) == expected
