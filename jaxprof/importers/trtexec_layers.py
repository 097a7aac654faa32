"""trtexec's layer information, which has each layer's shapes and its nodes in the ONNX file."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from jaxprof.errors import RequestError, plural
from jaxprof.importers.reading import doubt, layer, number_rows, path_of, with_input
from jaxprof.importers.text import TextLine
from jaxprof.results.file_format.records import decode
from jaxprof.results.profile import LAYOUT_KIND, Case, Kernel, Row

# Where the list of layers starts. A tool that sorts keys puts others before it.
START = re.compile(r'"Layers"\s*:\s*(?=\S)')


@dataclass(frozen=True)
class LayerInfo:
    kind: str | None
    inputs: list[list[int]]
    outputs: list[list[int]]
    nodes: list[str]


def json_at(text: str, start: int, lines: Sequence[TextLine]) -> tuple[Any, int]:
    advice = "Fix that line, or copy the file again."
    try:
        # TensorRT leaves control characters in its strings.
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    except json.JSONDecodeError as error:
        cause = f"Line {lines[error.lineno - 1].number} of this trtexec file is not valid JSON"
        raise RequestError(f"{cause}: {error.msg.lower()}.", advice) from error
    except (ValueError, RecursionError) as error:
        raise RequestError("This trtexec file is not valid JSON.", advice) from error


def layers_in(text: str, lines: Sequence[TextLine]) -> dict[str, LayerInfo]:
    if not (start := START.search(text)):
        return {}
    entries, found = json_at(text, start.end(), lines)[0], {}
    if not isinstance(entries, list):
        entries = []
    for entry in entries:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            found[decode(str, entry["Name"]).strip()] = _info(entry)
    if not found:
        raise RequestError(
            "The layer information has no shapes or ONNX names.",
            "Build the engine with --profilingVerbosity=detailed, and export it again.",
        )
    return found


def _info(entry: Any) -> LayerInfo:
    def shapes(side: str) -> list[list[int]]:
        """A length of -1 is only known when the engine runs."""
        given = [each["Dimensions"] for each in entry.get(side, ())]
        return [decode(list[int], x) for x in given] if all(-1 not in x for x in given) else []

    kind = decode(str, entry.get("ParameterType") or entry.get("LayerType") or "")
    nodes = re.findall(r"\[ONNX Layer: (.+?)\](?=[\x1e\x1f]|\[ONNX|$)", entry.get("Metadata", ""))
    return LayerInfo(kind or None, inputs=shapes("Inputs"), outputs=shapes("Outputs"), nodes=nodes)


def add_layer_info(case: Case, layers: Mapping[str, LayerInfo]) -> Case:
    rows = [
        _add_to_row(row, layers[row.layer]) if row.layer in layers else row for row in case.rows
    ]
    warnings = list(case.warnings)
    if lacking := sum(row.layer not in layers for row in case.rows):
        message = f"The layer information lacks {plural(lacking, 'layer')} of the profile."
        warnings.append(doubt("layers-differ", message, "Export both from the same engine."))
    shape = next(iter(rows[0].input_shapes), []) if rows else []
    case = replace(case, rows=number_rows(rows), warnings=warnings)
    return with_input(case, shape if len(shape) > 1 else None)


def _add_to_row(row: Row, info: LayerInfo) -> Row:
    """A generated kernel's name, such as `__myl_FcAdd`, gives way to its nodes' names."""
    name, kernels = row.layer, row.kernels
    if info.nodes and info.nodes[0] not in name and row.kind != LAYOUT_KIND:
        name, kernels = " + ".join(info.nodes), [Kernel(name, info.kind or "", row.own_ms or 0.0)]
    return replace(
        row,
        layer=name,
        path=row.path if row.kind == LAYOUT_KIND else fused_path(name),
        kind=row.kind if row.kind == LAYOUT_KIND else layer(name, info.kind, row.alone).kind,
        input_shapes=info.inputs,
        output_shapes=info.outputs,
        kernels=kernels,
    )


def fused_path(name: str) -> list[str]:
    """Fused layers, as in `/block/conv/Conv + /block/relu/Relu`, lie where the first does."""
    first, plus, rest = name.partition(" + ")
    if not re.fullmatch(r"[\w./:-]+", first):
        return [name]
    *modules, last = path_of(first)
    return [*modules, last + plus + rest]
