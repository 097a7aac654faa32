"""What a model computes, in a form that processes and machines can compare.

A model can change without any file that it reads: by an environment variable, a setting of JAX, or
a file that merely exists. Its traced program shows every such change that could affect a time.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from jaxprof.errors import first_few
from jaxprof.results.machine import versions_in_use
from jaxprof.results.profile import Case, Row, total
from jaxprof.sources.models_of_run import Models

if TYPE_CHECKING:
    from jaxprof.graph.shardings import Shardings
    from jaxprof.sources.tracing.tracer import TracedModel

_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision")
# Releases of JAX write softmax and the like with slightly different operations. Between 0.10 and
# 0.12, that moves the FLOPs of a ViT by 0.04%, and those of a tiny LSTM by 1.3%.
_FLOPS_BETWEEN_VERSIONS = 0.05


@dataclass(frozen=True)
class ProgramDigest:
    """One variant of a model, as it was traced."""

    # The versions and the devices. Where these differ, one model may trace to other operations.
    environment: str
    settings: dict[str, str]
    parameters: int | None
    flops: int | None
    operations: str  # a digest of them, with their shapes, types and options
    scalars: str  # a digest of the numbers in its code. A seed taken from the clock changes that.
    sharding: str = ""  # a digest of its mesh and of what is split over it

    def difference_from(self, earlier: "ProgramDigest", compares_machines: bool) -> str | None:
        """A model may choose its kernels by the machine, which can change its FLOPs."""
        is_comparable = self.environment == earlier.environment
        for name, value in self.settings.items():
            if (before := earlier.settings.get(name, value)) != value:
                return f"{name.upper()} is {value}, and was {before}"
        if difference := figure_difference("parameters", self.parameters, earlier.parameters):
            return difference
        if compares_machines and not is_comparable:
            return None
        if difference := flops_difference(self.flops, earlier.flops, is_comparable):
            return difference
        if is_comparable and self.operations != earlier.operations:
            return "it runs different operations"
        return None


def programs_of(models: Models, known: Mapping[str, ProgramDigest]) -> dict[str, ProgramDigest]:
    """Adds the variants that are at hand to those that are known, by the `repr` of each."""
    new = {key: x for key, x in models.all_traced().items() if repr(key) not in known}
    return {**known, **{repr(variant): _program(traced) for variant, traced in new.items()}}


def figure_difference(name: str, now: int | None, before: int | None) -> str | None:
    if now is None or before is None or now == before:
        return None
    return f"it has {now:,} {name}, and had {before:,}"


def flops_difference(now: int | None, before: int | None, is_exact: bool) -> str | None:
    if not is_exact and math.isclose(now or 0, before or 0, rel_tol=_FLOPS_BETWEEN_VERSIONS):
        return None
    return figure_difference("FLOPs", now, before)


def parameters_of(case: Case) -> int | None:
    return total(row.params for row in case.rows)


def flops_of(case: Case) -> int | None:
    return total(row.flops for row in case.rows if row.is_layer)


def layer_difference(case: Case, other: Case) -> str | None:
    """A table of several machines gives a layer's shapes and figures once, for all of them."""

    def facts(row: Row) -> tuple[object, ...]:
        # Inside a shard_map, shapes are those of one device.
        shapes = (row.input_shapes, row.output_shapes) if case.devices == other.devices else ()
        return row.params, *shapes

    theirs = {row.key: facts(row) for row in other.rows if row.is_layer}
    unlike = [row.label for row in case.rows if theirs.get(row.key, facts(row)) != facts(row)]
    return f"the shapes or parameters of {first_few(unlike)} differ" if unlike else None


def _program(traced: "TracedModel") -> ProgramDigest:
    import jax
    import numpy as np

    from jaxprof.graph import internals
    from jaxprof.sources.tracing.static_case import static_case

    case, graph = static_case(traced), traced.graph
    equations = [x for op in graph.whole.ops for x in internals.nested_equations(op.equation)]
    literals = [atom for each in equations for atom in each.invars if internals.is_literal(atom)]
    versions = {name: x for name, x in versions_in_use().items() if name != "jaxprof"}
    return ProgramDigest(
        environment=repr((versions, jax.default_backend(), jax.device_count())),
        settings={name: str(jax.config.values[name]) for name in _SETTINGS},
        parameters=parameters_of(case),
        flops=flops_of(case),
        operations=_digest(
            [*map(_describe, equations), *map(repr, graph.compiler_options.items())]
        ),
        scalars=_digest(np.asarray(atom.val).tobytes().hex() for atom in literals),
        sharding=_digest(_describe_shardings(graph.shardings)) if graph.shardings else "",
    )


def _describe_shardings(shardings: "Shardings") -> Iterator[str]:
    yield repr(shardings.axes)
    for value, sharding in shardings.known.items():
        yield f"{value.shape} {getattr(sharding, 'spec', None)}"


def _describe(equation: Any) -> str:
    types = [
        (getattr(atom.aval, "shape", None), str(getattr(atom.aval, "dtype", None)))
        for atom in (*equation.invars, *equation.outvars)
    ]
    options = [(name, *_plain_parts(value)) for name, value in sorted(equation.params.items())]
    return repr((equation.primitive.name, types, options))


def _plain_parts(option: Any) -> Iterator[str]:
    """Other objects, and texts, may hold an address or a counter, which differs by process."""
    if isinstance(option, tuple):
        yield "("
        for item in option:
            yield from _plain_parts(item)
        yield ")"
    elif isinstance(option, (int, Enum)):
        yield str(option)


def _digest(parts: Iterable[str]) -> str:
    """In any order, since a loop over a set of names has another in each process."""
    return hashlib.sha256(repr(sorted(parts)).encode()).hexdigest()[:32]
