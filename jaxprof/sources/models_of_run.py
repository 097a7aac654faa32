"""A run's model in each variant, traced once for all devices. A .tflite file needs no JAX."""

from collections.abc import Iterable
from contextlib import ExitStack, closing, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jaxprof.errors import RequestError
from jaxprof.sources.files.file_watch import FileWatch
from jaxprof.sources.files.lookups import noting_lookups
from jaxprof.sources.model_spec import ModelSpec, Variant

if TYPE_CHECKING:
    from jaxprof.sources.tracing.tracer import TracedModel


class Models:
    """The variants are traced when the first is needed, and can be used until `close`."""

    def __init__(self, spec: ModelSpec, variants: Iterable[Variant]) -> None:
        self._spec, self._variants = spec, list(dict.fromkeys(variants))
        self._in_use = ExitStack()
        self.jax_device: Any = None  # where a model that makes its own arrays puts them
        self.file_watch: FileWatch | None = None
        if spec.records_files and not spec.tflite_file:
            self.file_watch = self._in_use.enter_context(closing(FileWatch(spec, self._variants)))
        if spec.cpu_devices and not spec.tflite_file:
            _set_cpu_devices(spec.cpu_devices)

    @property
    def name(self) -> str:
        file = self._spec.tflite_file
        return file.name if file else self.traced(self._variants[0]).name

    def traced(self, variant: Variant) -> "TracedModel":
        return self._traced[variant]

    def all_traced(self) -> "dict[Variant, TracedModel]":
        """Empty for a .tflite file."""
        return {} if self._spec.tflite_file else self._traced

    def close(self) -> None:
        self._in_use.close()

    @cached_property
    def _traced(self) -> "dict[Variant, TracedModel]":
        import jax

        from jaxprof.graph import internals
        from jaxprof.sources.importing import import_path
        from jaxprof.sources.tracing.variants import trace_variants

        internals.start_platforms()
        self._in_use.enter_context(import_path(self._spec.target))
        with (
            jax.default_device(self.jax_device) if self.jax_device else nullcontext(),
            self.file_watch.building() if self.file_watch else nullcontext(),
            noting_lookups(self._spec.target),
        ):
            traced = trace_variants(self._spec, self._variants)
        # The model's own mesh would tie each program to that mesh's device.
        self._in_use.enter_context(jax.set_mesh(None))
        return dict(zip(self._variants, traced, strict=True))


def _set_cpu_devices(count: int) -> None:
    from jaxprof.graph import internals

    if not internals.set_cpu_devices(count):
        raise RequestError(
            f"JAX has already started, so it cannot be given {count} CPU devices.",
            f'Call jax.config.update("jax_num_cpu_devices", {count}) before anything else in JAX.',
        )
