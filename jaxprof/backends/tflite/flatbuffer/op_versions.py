"""The quantised ops that ai-edge-litert runs and tflite-runtime does not.

The quantiser leaves each op with the version that it had in float. tflite-runtime would load these
ops, and then give wrong values or write out of bounds. A file that asks for a later version of
them is refused there.
"""

import copy

from jaxprof.backends.tflite.flatbuffer.model_file import Graph

# The versions for float values and integer weights, by the op's kind and its weights' type.
VERSIONS = {
    ("CONV_2D", "int4"): 8,
    ("EMBEDDING_LOOKUP", "int4"): 4,
    ("EMBEDDING_LOOKUP", "int8"): 4,
    ("FULLY_CONNECTED", "int4"): 12,
    ("FULLY_CONNECTED", "int8"): 12,
    ("TRANSPOSE_CONV", "int8"): 5,
}


def newer_ops(graph: Graph) -> dict[int, int]:
    """The version that each op in `VERSIONS` needs, in a model that jaxprof quantised."""
    versions = {}
    for op in graph.ops:
        reads, writes = graph.reads(op), graph.writes(op)
        if len(reads) > 1 and writes:
            version = VERSIONS.get((graph.kind(op), graph.dtype(reads[1])))
            if version and graph.dtype(writes[0]) == "float32":
                versions[op] = version
    return versions


def declare_versions(graph: Graph) -> None:
    """Lists each version among the model's op codes, all of which a runtime looks up at loading.

    The ops keep their own codes, since the GPU refuses a convolution of so high a version.
    """
    codes = graph.model.operatorCodes
    needed = {graph.subgraph.operators[op].opcodeIndex: n for op, n in newer_ops(graph).items()}
    for index, version in needed.items():
        codes.append(copy.copy(codes[index]))
        codes[-1].version = version
