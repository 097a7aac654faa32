"""Where a program's arrays lie on a mesh of several devices."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxprof.errors import RequestError
from jaxprof.graph import internals
from jaxprof.graph.ops import Op, Value
from jaxprof.results.communication import format_axes
from jaxprof.results.profile import format_shape

DIVIDING = "Choose a --batch that the mesh's axis divides, or another mesh, as with --cpu-devices."


@dataclass(frozen=True)
class Shardings:
    """A program states those of some arguments and results. XLA picks the rest."""

    mesh: Mesh
    known: Mapping[Value, Any]

    @property
    def axes(self) -> dict[str, int]:
        return axes_of(self.mesh)

    def of(self, value: Value) -> Any:
        return self.known.get(value) or NamedSharding(self.mesh, PartitionSpec())

    def adding(self, others: Mapping[Value, Any]) -> "Shardings":
        """Those that are known stay. An abstract mesh gets this one's devices."""
        added = {value: self._concrete(each) for value, each in others.items() if each}
        return replace(self, known={**added, **self.known})

    def device_bytes(self, value: Value) -> int:
        local = math.prod(self.of(value).shard_shape(shape_on_mesh(value)))
        return value.nbytes * local // (value.size or 1)

    def split_along(self, value: Value) -> set[tuple[str, int]]:
        """The mesh's axes, with their sizes."""
        sharding = self.of(value)
        names = jax.tree.leaves(tuple(getattr(sharding, "spec", ())))
        return {(name, sharding.mesh.shape[name]) for name in names}

    def _concrete(self, sharding: Any) -> Any:
        mesh = getattr(sharding, "mesh", None)
        if isinstance(mesh, AbstractMesh):
            devices = self.mesh.devices.reshape(mesh.axis_sizes)
            return NamedSharding(Mesh(devices, mesh.axis_names, mesh.axis_types), sharding.spec)
        return NamedSharding(mesh, sharding.spec) if mesh else sharding  # in the device's memory


def as_written(ops: Iterable[Op], asked: Mapping[Value, Any]) -> Shardings | None:
    """`asked` has those of the arguments and results. None if one device runs the program."""
    of_arrays = (each.mesh for each in asked.values() if isinstance(each, NamedSharding))
    meshes = [jax.sharding.get_mesh(), *meshes_in(ops), *of_arrays]
    meshes = [mesh for mesh in meshes if mesh.size > 1]
    if not meshes:
        return None
    mesh = next((each for each in meshes if isinstance(each, Mesh)), meshes[0])
    if isinstance(mesh, AbstractMesh):
        if mesh.size > jax.local_device_count():
            raise too_few_devices(describe_mesh(mesh), mesh.size, jax.local_device_count())
        mesh = jax.make_mesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types)
    for value, sharding in asked.items():
        if sharding and not divides(sharding, value.shape):
            raise RequestError(
                f"An array of shape {format_shape(value.shape)} cannot be split as "
                f"{sharding.spec} over {describe_mesh(sharding.mesh)}.",
                DIVIDING,
            )
    return Shardings(mesh, {}).adding(asked)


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
    return {str(name): size for name, size in mesh.shape.items()}


def describe_mesh(mesh: Mesh | AbstractMesh) -> str:
    return f"the mesh {format_axes(axes_of(mesh))}"


def sharding_of(array: Any) -> Any:
    """That of an array, a shape or a type, if it says anything about several devices."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.size < 2:
        return None
    is_open = isinstance(sharding.mesh, AbstractMesh) and not sharding.mesh.explicit_axes
    return None if is_open and not any(sharding.spec) else sharding


def typed(shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """As a trace takes it. Only an explicit mesh is part of an array's type."""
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
        if any(spec[:1])
    }


def stacked_along(value: Value) -> tuple[str, ...]:
    """Between the layers of a shard_map, the devices' parts of an array are stacked in one."""
    return internals.varying_axes(value.aval, value.region.equation) if value.region else ()


def shape_on_mesh(value: Value) -> tuple[int, ...]:
    if not value.region:
        return value.shape
    sizes = internals.manual_axes(value.region.equation)
    return math.prod(sizes[axis] for axis in stacked_along(value)), *value.shape
