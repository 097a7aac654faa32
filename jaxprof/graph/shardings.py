"""Where a program's arrays lie on a mesh of several devices."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxprof.errors import RequestError
from jaxprof.graph import internals
from jaxprof.graph.ops import Op, Value
from jaxprof.results.communication import format_axes
from jaxprof.results.profile import format_shape

UNEVEN_SPLIT_ADVICE = (
    "Choose a --batch that the mesh's axis divides, or another mesh, as with --cpu-devices."
)


@dataclass(frozen=True)
class Shardings:
    """The shardings that a program states for some arguments and results. XLA picks the rest."""

    mesh: Mesh
    known: Mapping[Value, Any]

    @property
    def axes(self) -> dict[str, int]:
        return axes_of(self.mesh)

    def of(self, value: Value) -> Any:
        return self.known.get(value) or NamedSharding(self.mesh, PartitionSpec())

    def adding(self, others: Mapping[Value, Any]) -> "Shardings":
        """A copy with `others` added where nothing is known. An abstract mesh gets devices."""
        added = {value: self._concrete(each, value) for value, each in others.items() if each}
        return replace(self, known={**added, **self.known})

    def device_bytes(self, value: Value) -> int:
        local = math.prod(self.of(value).shard_shape(shape_on_mesh(value)))
        return value.nbytes * local // (value.size or 1)

    def split_along(self, value: Value) -> set[tuple[str, int]]:
        """The mesh's axes that split the value, with their sizes."""
        sharding = self.of(value)
        names = jax.tree.leaves(partitions_of(sharding))
        return {(name, sharding.mesh.shape[name]) for name in names}

    def argument(self, value: Value) -> jax.ShapeDtypeStruct:
        """The value as an argument of its traced type, which `in_shardings` are no part of."""
        sharding, traced = self.known.get(value), sharding_of(value.aval)
        agrees = traced and sharding and (traced.mesh.auto_axes or _is_same(traced, sharding))
        own = sharding if value.region or agrees else None
        return jax.ShapeDtypeStruct(shape_on_mesh(value), value.aval.dtype, sharding=own)

    def _concrete(self, sharding: Any, value: Value) -> Any:
        mesh = getattr(sharding, "mesh", None)
        if isinstance(mesh, AbstractMesh):
            devices = self.mesh.devices.reshape(mesh.axis_sizes)
            mesh = Mesh(devices, mesh.axis_names, mesh.axis_types)
        if mesh is not None:
            sharding = NamedSharding(mesh, sharding.spec)  # in the device's own memory
        is_settled = mesh is not None and (mesh == self.mesh or mesh.explicit_axes or value.region)
        if is_settled:
            return sharding
        return _express_on(self.mesh, sharding, value.shape) or sharding


def partitions_of(sharding: Any) -> tuple[Any, ...]:
    """For each of an array's axes, the mesh's axes that split it."""
    return tuple(sharding.spec.partitions) if isinstance(sharding, NamedSharding) else ()


def is_unreduced(array: Any) -> bool:
    """Whether the array's devices hold the parts of a sum, so that it cannot be read as it is."""
    sharding = sharding_of(array)
    return bool(sharding and sharding.spec.unreduced)


def _is_same(one: NamedSharding, other: Any) -> bool:
    specs = zip_longest(partitions_of(one), partitions_of(other))
    return all(jax.tree.leaves(a) == jax.tree.leaves(b) for a, b in specs)


def _express_on(mesh: Mesh, sharding: Any, shape: tuple[int, ...]) -> NamedSharding | None:
    """The same sharding in terms of the axes of `mesh`, or None if they cannot express it."""
    if sharding.device_set != set(mesh.devices.flat):
        return None
    parts = sharding.devices_indices_map(shape)
    steps: list[list[tuple[int, str]]] = [[] for _ in shape]
    for at, name in enumerate(mesh.axis_names):
        for axis, part in enumerate(parts[_next_along(mesh, at)]):
            if part.start:
                steps[axis].append((part.start, name))
    spec = PartitionSpec(*(tuple(name for _, name in sorted(x)[::-1]) or None for x in steps))
    named = NamedSharding(mesh, spec)
    return named if divides(named, shape) and named.devices_indices_map(shape) == parts else None


def _next_along(mesh: Mesh, at: int) -> Any:
    """The first device's neighbour along one axis."""
    position = [0] * len(mesh.axis_sizes)
    if mesh.axis_sizes[at] > 1:
        position[at] = 1
    return mesh.devices[tuple(position)]


def written_shardings(ops: Sequence[Op], requested: Mapping[Value, Any]) -> Shardings | None:
    """`requested` has the arguments' and results' shardings. None on a single device."""
    for op in (op for op in ops if internals.is_pmap(op.equation)):  # A pmap moves its arguments.
        settings = op.equation.params
        pairs = zip(op.inputs, settings["in_specs"], strict=True)
        requested = {
            **requested,
            **{x: NamedSharding(settings["mesh"], to) for x, to in pairs if x in requested},
        }
    of_arrays = (each.mesh for each in requested.values() if isinstance(each, NamedSharding))
    meshes = [jax.sharding.get_mesh(), *meshes_in(ops), *of_arrays]
    meshes = [mesh for mesh in meshes if mesh.size > 1]
    if not meshes:
        return None
    mesh = next((each for each in meshes if isinstance(each, Mesh)), meshes[0])
    if isinstance(mesh, AbstractMesh):
        if mesh.size > jax.local_device_count():
            raise too_few_devices(describe_mesh(mesh), mesh.size, jax.local_device_count())
        mesh = jax.make_mesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types)
    for value, sharding in requested.items():
        if sharding and not divides(sharding, value.shape):
            raise RequestError(
                f"An array of shape {format_shape(value.shape)} cannot be split as "
                f"{sharding.spec} over {describe_mesh(sharding.mesh)}.",
                UNEVEN_SPLIT_ADVICE,
            )
    return Shardings(mesh, {}).adding(requested)


def too_few_devices(what: str, needed: int, present: int) -> RequestError:
    return RequestError(
        f"{what[0].upper()}{what[1:]} needs {needed} devices, and JAX has {present}.",
        f"To try it on this machine's CPU, pass --cpu-devices {needed}.",
    )


def divides(sharding: Any, shape: tuple[int, ...]) -> bool:
    try:
        sharding.shard_shape(shape)
    except ValueError:
        return False
    return True


def axes_of(mesh: Mesh | AbstractMesh) -> dict[str, int]:
    names = (str(name).replace("_internal_pmap_axis_name", "pmap") for name in mesh.axis_names)
    return dict(zip(names, mesh.axis_sizes, strict=True))


def describe_mesh(mesh: Mesh | AbstractMesh) -> str:
    return f"the mesh {format_axes(axes_of(mesh))}"


def sharding_of(array: Any) -> Any:
    """The sharding of an array, a shape or a type, if it says anything about several devices."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.size < 2:
        return None
    is_open = isinstance(sharding.mesh, AbstractMesh) and not sharding.mesh.explicit_axes
    return None if is_open and not any(partitions_of(sharding)) else sharding


def traced_type(shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """The shape as a trace takes it. Only an explicit mesh is part of an array's type."""
    sharding = sharding_of(shape)
    explicit = sharding if sharding and sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=explicit)


def sharding_set_by(op: Op) -> Any:
    if op.primitive not in ("sharding_constraint", "device_put", "reshard"):
        return None
    found = (x for x in _settings_of(op.equation) if isinstance(x, NamedSharding))
    return next((x for x in found if x.mesh.size > 1), None)


def meshes_in(ops: Iterable[Op]) -> Iterator[Mesh | AbstractMesh]:
    for op in ops:
        for equation in internals.nested_equations(op.equation):
            found = (getattr(each, "mesh", each) for each in _settings_of(equation))
            yield from (x for x in found if isinstance(x, (Mesh, AbstractMesh)) and x.size > 1)


def _settings_of(equation: internals.Equation) -> Iterator[Any]:
    for setting in equation.params.values():
        yield from setting if isinstance(setting, tuple) else [setting]


def mapped_by_pmap(ops: Iterable[Op]) -> dict[Value, int]:
    """The arrays whose first axis a pmap takes for its devices, with that axis's length."""
    return {
        value: value.shape[0]
        for op in ops
        if internals.is_pmap(op.equation)
        for value, spec in zip(op.inputs, op.equation.params["in_specs"], strict=True)
        if any(spec.partitions[:1])
    }


def stacked_along(value: Value) -> tuple[str, ...]:
    """The axes along which the devices' parts are stacked, between a shard_map's layers."""
    return internals.varying_axes(value.aval, value.region.equation) if value.region else ()


def shape_on_mesh(value: Value) -> tuple[int, ...]:
    if not value.region:
        return value.shape
    sizes = internals.manual_axes(value.region.equation)
    return math.prod(sizes[axis] for axis in stacked_along(value)), *value.shape
