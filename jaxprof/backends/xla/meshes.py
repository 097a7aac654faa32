"""Chooses the devices of a case: the model's own mesh, or one that splits its batch."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxprof.backends.protocol import CaseSpec
from jaxprof.backends.xla.devices import Device, devices_of
from jaxprof.errors import RequestError
from jaxprof.graph.ops import Value
from jaxprof.graph.shardings import UNEVEN_SPLIT_ADVICE, Shardings, describe_mesh, too_few_devices
from jaxprof.sources.tracing.static_case import static_case
from jaxprof.sources.tracing.tracer import TracedModel

_DATA_AXIS = "data"


def with_case_mesh(spec: CaseSpec, traced: TracedModel, device: Device) -> Device:
    """The device with the case's shardings, if it has any. Raises RequestError."""
    shardings = traced.graph.shardings
    if spec.data_parallel and shardings:
        raise RequestError(
            f"{traced.name} is sharded already, over {describe_mesh(shardings.mesh)}.",
            "Drop --data-parallel, which is only for unsharded models.",
        )
    if (count := spec.data_parallel or 1) > 1:
        shardings = _data_parallel_shardings(traced, device, count)
    if not shardings:
        return device
    members, mesh = list(shardings.mesh.devices.flat), describe_mesh(shardings.mesh)
    if any(each.process_index != jax.process_index() for each in members):
        raise RequestError(
            f"{traced.name} is sharded over {mesh}, which has devices of other processes.",
            "Trace the job with jax.profiler.trace, and pass the trace's folder to `jaxprof "
            "import`.",
        )
    if device.jax_device not in members:
        raise RequestError(
            f"{traced.name} is sharded over {mesh}, which does not include {device.label}.",
            f"Pass --device {members[0].platform}:{members[0].local_hardware_id}, or change the "
            "mesh. --cpu-devices N makes jax.devices() give N CPU devices.",
        )
    if spec.threads:
        raise RequestError(f"--threads cannot be set for {mesh}.", "Drop --threads.")
    return replace(device, shardings=shardings)


def _data_parallel_shardings(traced: TracedModel, device: Device, count: int) -> Shardings:
    present, batch = devices_of(device.platform), static_case(traced).batch
    what = f"the mesh {_DATA_AXIS}={count} of --data-parallel"
    present = present[[each.label for each in present].index(device.label) :]
    if count > len(present):
        raise too_few_devices(what, count, len(present))
    if not batch or traced.is_one_example:
        raise RequestError(
            f"The inputs of {traced.name} have no batch axis for --data-parallel to split.",
            "Give each input the batch as its axis 0, with --input or --batch.",
        )
    if batch % count:
        raise RequestError(f"A batch of {batch} cannot be split over {what}.", UNEVEN_SPLIT_ADVICE)
    mesh = Mesh(np.array([each.jax_device for each in present[:count]]), (_DATA_AXIS,))
    graph, weights = traced.graph, len(traced.model.weights.items)
    inputs = graph.block.inputs
    examples = {inputs[weights + at] for at in traced.inputs.examples}
    examples.update(inputs[len(inputs) - traced.cotangents :])

    def sharding(value: Value) -> Any:
        if value in examples and value.shape[:1] == (batch,):
            return NamedSharding(mesh, PartitionSpec(_DATA_AXIS))
        return NamedSharding(mesh, PartitionSpec())

    return Shardings(mesh, {value: sharding(value) for value in graph.whole.inputs})
