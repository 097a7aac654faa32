"""Writes what the agent needs beside the model. edge/plan_files.py reads the result.

The same model always gives the same bytes, so that a board need not be sent them twice.
"""

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxprof.backends.tflite.converter.conversion import REFERENCES
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.cutting import add_fences, cut, whole_model
from jaxprof.backends.tflite.flatbuffer.model_file import ModelFile
from jaxprof.backends.tflite.flatbuffer.writer import parts_of
from jaxprof.backends.tflite.timing.probes import probes
from jaxprof.results.profile import most


def write_agent_files(deployable: Deployable, folder: Path) -> dict[str, Path]:
    """Returns every file that the agent opens, by the name that the plan has for it."""
    graph, conversion = deployable.graph, deployable.conversion
    files = {"model": deployable.file.path, "data": folder / "data", "plan": folder / "plan"}
    last_user = deployable.last_users
    with files["data"].open("wb") as file:
        data = _DataFile(file, deployable.file)
        fed = {
            "arrays": list(map(data.add_array, deployable.inputs)),
            "inputs": graph.subgraph.inputs,
            "outputs": graph.subgraph.outputs,
        }
        bare = data.add_model(whole_model(graph))
        with_fences, fences = add_fences(graph, [last for _, last in deployable.stretches[:-1]])
        plan = {
            "whole": {"parts": bare if graph.index else None, **fed},  # None is the file itself.
            "bare": {"parts": bare, **fed},
            "fenced": {"parts": data.add_model(with_fences), "fences": fences, **fed},
            **{
                name: {"parts": data.add_model(model), "arrays": [data.add_array(x)]}
                for name, (model, x) in probes().items()
            },
            "slices": [
                {
                    "parts": data.add_model(
                        cut(graph, sorted(each.ops + each.helpers), each.inputs, each.outputs)
                    ),
                    "inputs": each.inputs,
                    "outputs": each.outputs,
                    "frees": [t for t in (*each.inputs, *each.outputs) if last_user[t] == index],
                }
                for index, each in enumerate(deployable.slices)
            ],
            "working_bytes": most(deployable.live_bytes(graph.shape))
            or len(deployable.file.content),
            "references": {
                entry["tensor"]: {"file": "references", **entry}
                for entry in (conversion.references if conversion else ())
            },
        }
    files["plan"].write_text(json.dumps(plan, separators=(",", ":")))
    if conversion:
        files["references"] = deployable.file.path.with_name(REFERENCES)
    return files


class _DataFile:
    """Appends arrays and models to the data file, and says where in which file their bytes lie."""

    def __init__(self, file: BinaryIO, model: ModelFile) -> None:
        self._file, self._model = file, model

    def add_array(self, array: Any) -> dict[str, Any]:
        _, offset, size = self._write(array.tobytes())
        where = {"file": "data", "offset": offset, "size": size}
        return {**where, "dtype": array.dtype.str, "shape": array.shape}

    def add_model(self, model: Any) -> list[tuple[str, int, int]]:
        """Weights that lie in the model's own file are only pointed to."""
        return [
            ("model", self._model.offset_of(part), part.size)
            if isinstance(part, np.ndarray) and np.may_share_memory(part, self._model.content)
            else self._write(bytes(part))
            for part in parts_of(model)
        ]

    def _write(self, content: bytes) -> tuple[str, int, int]:
        return "data", self._file.tell(), self._file.write(content)
