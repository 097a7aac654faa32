"""The TFLite model of each case: converted, or opened from its file, once for all devices."""

from collections.abc import Hashable
from functools import cache

from jaxprof.backends.protocol import CaseSpec
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.model_file import read_model
from jaxprof.backends.tflite.given_file import with_inputs
from jaxprof.errors import OutOfMemory
from jaxprof.sources.models_of_run import Models


class DeployableCache:
    def __init__(self, models: Models) -> None:
        self._models, self._read = models, cache(read_model)
        self._made: dict[Hashable, Deployable | OutOfMemory] = {}

    def of(self, spec: CaseSpec) -> Deployable:
        """A model that is too large to convert is tried only once, and raises each time."""
        key = (
            spec.variant,
            spec.quantize,
            spec.signature,
            tuple(spec.edge.rules),
            *spec.edge.keep_float,
        )
        if key not in self._made:
            try:
                self._made[key] = self._make(spec)
            except OutOfMemory as error:
                self._made[key] = _copy(error)
        if isinstance(made := self._made[key], OutOfMemory):
            raise _copy(made)
        return made

    def _make(self, spec: CaseSpec) -> Deployable:
        if path := spec.model.tflite_file:
            given = [*spec.model.inputs, *spec.model.input_texts]
            return with_inputs(self._read(path), spec.signature or "", given, spec.variant)

        from jaxprof.backends.tflite.converter.model_data import convert_model

        traced = self._models.traced(spec.variant).unopened()
        return convert_model(
            traced,
            spec.quantize,
            spec.edge.calibration,
            spec.edge.keep_float,
            rules=spec.edge.rules,
        )


def _copy(error: OutOfMemory) -> OutOfMemory:
    """Without the traceback, which holds the model."""
    return OutOfMemory(error.cause, error.fix, error.shortage)
