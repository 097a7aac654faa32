"""The TFLite model of each case: converted, or opened from its file, once for all devices."""

from collections.abc import Hashable
from functools import cache

from jaxprof.backends.protocol import CaseSpec
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.model_file import read_model
from jaxprof.backends.tflite.given_file import with_inputs
from jaxprof.backends.tflite.judging import judge_of_file
from jaxprof.data.calibration import SAMPLE_SIZE, CalibrationData
from jaxprof.errors import OutOfMemory, RequestError
from jaxprof.sources.models_of_run import Models
from jaxprof.sources.npy import is_npy


def conversion_key(spec: CaseSpec) -> Hashable:
    """Equal for the cases of one run that have the same file."""
    edge = spec.edge
    lists = map(tuple, (edge.rules, edge.keep_float, edge.keep_int16))
    return spec.variant, spec.quantize, spec.signature, edge.ranges, *lists


class DeployableCache:
    def __init__(self, models: Models, is_for_search: bool = False) -> None:
        """A search judges converted models itself, each on its own part of --data."""
        self._models, self._read = models, cache(read_model)
        self._is_for_search = is_for_search
        self._made: dict[Hashable, Deployable | OutOfMemory] = {}
        self._calibrations: dict[bool, CalibrationData] = {}

    def calibration(self, spec: CaseSpec) -> CalibrationData:
        """Any mode but int8 takes only one example of --data, for the errors of its layers."""
        edge, is_int8 = spec.edge, spec.quantize == "int8"
        data = CalibrationData(edge.calibration, edge.preprocess)
        if edge.data and not data:
            data = CalibrationData(edge.data, edge.preprocess, SAMPLE_SIZE if is_int8 else 1)
        return self._calibrations.setdefault(is_int8, data)

    def of(self, spec: CaseSpec) -> Deployable:
        """A model that is too large to convert is tried only once, and raises each time."""
        key = conversion_key(spec)
        if key not in self._made:
            try:
                self._made[key] = self._make(spec)
            except OutOfMemory as error:
                self._made[key] = _copy(error)
        if isinstance(made := self._made[key], OutOfMemory):
            raise _copy(made)
        return made

    def _make(self, spec: CaseSpec) -> Deployable:
        made = self._open_file(spec) if spec.model.tflite_file else self._convert(spec)
        if spec.edge.preprocess and not (made.case.preprocessing or self._is_for_search):
            raise RequestError(
                "--preprocess is for pictures, and the data has none.",
                "Give a folder, or an array of uint8 pixels. Or drop --preprocess.",
            )
        return made

    def _open_file(self, spec: CaseSpec) -> Deployable:
        model = spec.model
        given = [*model.inputs, *model.input_texts]
        made = with_inputs(self._read(model.tflite_file), spec.signature or "", given, spec.variant)
        if not spec.edge.data:
            return made
        has_inputs = bool(given) and all(map(is_npy, model.input_texts))
        return judge_of_file(made, spec.edge, has_inputs).on_all(made)

    def _convert(self, spec: CaseSpec) -> Deployable:
        from jaxprof.backends.tflite.converter.checks import judge_of_model
        from jaxprof.backends.tflite.converter.example_data import read_calibration
        from jaxprof.backends.tflite.converter.model_data import convert_model

        traced, edge = self._models.traced(spec.variant).unopened(), spec.edge
        calibration = self.calibration(spec)
        if self._is_for_search or not edge.data:
            return convert_model(traced, spec.quantize, calibration, edge, bool(edge.data))
        judge = judge_of_model(traced, edge)
        made = convert_model(traced, spec.quantize, calibration, edge)
        if spec.quantize != "int8":
            return judge.on_all(made)
        return judge.on_all(made, read_calibration(traced, calibration).digests)


def _copy(error: OutOfMemory) -> OutOfMemory:
    """Without the traceback, which holds the model."""
    return OutOfMemory(error.cause, error.fix, error.shortage)
