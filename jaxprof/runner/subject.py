"""The model of a request, in the forms that its devices need. A .tflite file needs no JAX."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from jaxprof.errors import OutOfMemory, RequestError
from jaxprof.hosts.board_setup import INSTALL_EDGE
from jaxprof.request import Request
from jaxprof.results.profile import Case

if TYPE_CHECKING:
    from jaxprof.backends.tflite.deployable import Deployable
    from jaxprof.sources.tracing.tracer import Prepared


@dataclass(frozen=True)
class Subject:
    name: str
    variants: "list[Prepared]" = field(default_factory=list)
    from_file: "list[Deployable]" = field(default_factory=list)

    def static_cases(self) -> list[Case]:
        if self.from_file:
            return [each.case for each in self.from_file]
        from jaxprof.backends.xla.cases import static_case

        return [static_case(prepared) for prepared in self.variants]

    def deployables(
        self, request: Request, progress: Callable[[str, float], None]
    ) -> "Sequence[Deployable | Case]":
        """In a sweep, one that is too large to convert is a case that says so."""
        if self.from_file:
            return self.from_file
        require_edge_extra()
        from jaxprof.backends.tflite.converter.model_data import converted
        from jaxprof.backends.xla.cases import static_case

        wanted = [(each, mode) for each in self.variants for mode in request.edge.quantizations()]
        found: list[Deployable | Case] = []
        for prepared, mode in wanted:
            progress("Converting", len(found) / len(wanted))
            try:
                found.append(converted(prepared, mode, request.edge.calibration))
            except OutOfMemory as error:
                if len(wanted) == 1:
                    raise
                found.append(
                    replace(static_case(prepared), quantize=mode, out_of_memory=error.cause)
                )
        return found


@contextmanager
def loaded(request: Request, jax_device: Any = None) -> Iterator[Subject]:
    """`jax_device` is where a model that makes its own arrays puts them."""
    if path := request.tflite_file:
        require_edge_extra()
        from jaxprof.backends.tflite.given_file import open_file

        given = [*request.inputs, *request.input_texts]
        resizes = [(variant.batch, variant.size) for variant in request.variants()]
        yield Subject(path.name, from_file=open_file(path, given, resizes, request.method))
        return

    import jax

    from jaxprof.backends.xla.devices import start_backends
    from jaxprof.sources.spec import import_path
    from jaxprof.sources.tracing.variants import prepare

    start_backends()
    with import_path(request.model):
        with jax.default_device(jax_device) if jax_device else nullcontext():
            variants = prepare(request)
        with jax.set_mesh(None):  # The model's own would tie each program to that mesh's device.
            yield Subject(variants[0].name, variants)


def require_edge_extra() -> None:
    if not importlib.util.find_spec("ai_edge_litert"):
        raise RequestError("TFLite needs ai-edge-litert, which is not installed.", INSTALL_EDGE)
