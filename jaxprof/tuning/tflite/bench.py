"""Converts a model with a change, and has the agent time it against the original."""

import base64
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.agent_code import deviation
from jaxprof.backends.protocol import CaseSpec, CutShort, Progress
from jaxprof.backends.tflite.backend import TFLiteBackend
from jaxprof.backends.tflite.converter.applying_rules import rule_places
from jaxprof.backends.tflite.converter.checks import judge_of_model
from jaxprof.backends.tflite.converter.conversion import REFERENCES
from jaxprof.backends.tflite.converter.convert import USUAL_ERROR
from jaxprof.backends.tflite.converter.example_data import (
    calibration_batches,
    choose_examples,
    read_calibration,
    require_calibration,
)
from jaxprof.backends.tflite.converter.float_model import FloatModel
from jaxprof.backends.tflite.converter.float_parts import precision_of
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.deployable_cache import DeployableCache
from jaxprof.backends.tflite.flatbuffer.model_file import Graph, parse
from jaxprof.backends.tflite.timing.replies import WholeModelTurn
from jaxprof.errors import JaxprofError, RequestError, first_line
from jaxprof.results.profile import Case
from jaxprof.results.quality import Quality
from jaxprof.results.sampling import Sampling
from jaxprof.runner.new_run import ModelFacts, model_facts, with_this_machine
from jaxprof.sources.models_of_run import Models
from jaxprof.tuning.bench import (
    TURN_S,
    Effort,
    Rejected,
    Trial,
    Unavailable,
    failure_clause,
    in_alternation,
    shares_of,
)
from jaxprof.tuning.change import ORIGINAL, Change
from jaxprof.tuning.comparability import Comparability, comparability_of
from jaxprof.tuning.tflite.layer_effects import layer_effects
from jaxprof.tuning.tflite.outline import QUANTIZE, LayerEffects, TFLiteOutline, changed_spec
from jaxprof.tuning.tflite.split_data import SplitData

# Without --max-error, a candidate may be this many times as far from JAX as the original is.
_AS_ACCURATE = 1.1
# --data is judged on this machine. A device's error may be so many times that here, plus this.
_DEVICE_TIMES, _DEVICE_ROUNDING = 2, 0.01
_FOR_SHARES = Sampling(runs=3, alone=False)


class TFLiteBench:
    def __init__(self, spec: CaseSpec, sampling: Sampling, progress: Progress) -> None:
        self._spec, self._sampling, self._progress = spec, sampling, progress
        self._models = Models(spec.model, [spec.variant])
        self._deployables = DeployableCache(self._models, is_for_search=True)
        self._backend = TFLiteBackend([spec], self._models, self._deployables)
        self._backend.connect(spec)
        self._expected: WholeModelTurn | None = None
        self._comparability = Comparability()
        self._float_models: dict[Path, FloatModel] = {}

    @cached_property
    def _data(self) -> SplitData | None:
        """None without --data, and for a .tflite file, which the back end judges by its labels."""
        spec = self._spec
        if spec.model.tflite_file or not spec.edge.data:
            return None
        traced = self._models.traced(spec.variant).unopened()
        self._progress("Reading the data", 0.0)
        judge = judge_of_model(traced, spec.edge)
        calibration = self._deployables.calibration(replace(spec, quantize="int8"))
        return SplitData(judge, read_calibration(traced, calibration).digests)

    def close(self) -> None:
        self._backend.close()
        self._models.close()

    def profile(self, change: Change) -> tuple[Case, ModelFacts]:
        spec, facts = changed_spec(self._spec, change), model_facts(self._models)
        with nullcontext() if change is ORIGINAL else _as_rejection():
            data, case = self._data, self._measure(spec, self._sampling)
            if data and not case.out_of_memory:
                self._progress("Evaluating on the data", 0.0)
                made = self._backend.deployable(spec)
                quality = data.quality_of(spec, made.file.path, made.graph, change is not ORIGINAL)
                case = data.add_to(case, quality)
        settings = {"quantize": spec.quantize, "keep_float": ", ".join(spec.edge.keep_float)}
        settings |= {"keep_int16": ", ".join(spec.edge.keep_int16), "ranges": spec.edge.ranges}
        settings["rules"] = ", ".join(spec.edge.rules)
        own = {name: value for name, value in settings.items() if value}
        return with_this_machine(case), replace(facts, settings=facts.settings | own)

    def prepare(self, can_run: bool) -> TFLiteOutline:
        spec = changed_spec(self._spec, ORIGINAL)
        self._backend.check(spec, self._progress)
        self._expected = self._backend.whole(spec, self._sampling, TURN_S, with_outputs=True)
        self._comparability = comparability_of(self._expected_values(spec, self._expected))
        original = self._check(spec, self._expected)
        rounding = USUAL_ERROR
        if original.error and math.isfinite(original.error):
            rounding = max(USUAL_ERROR, _AS_ACCURATE * original.error)
        board = self._backend.unmeasured(spec).board
        return TFLiteOutline(
            original=original,
            rounding=rounding,
            random=self._what_is_random(spec),
            spec=self._spec,
            cores=board.cores if board else None,
            comparability=self._comparability,
            rule_places={}
            if spec.model.tflite_file
            else rule_places(self._models.traced(spec.variant).unopened()),
        )

    def _what_is_random(self, spec: CaseSpec) -> list[str]:
        """`weights` and `inputs`, where jaxprof made them up."""
        model, is_calibrated = spec.model, bool(self._spec.edge.calibration or self._spec.edge.data)
        if model.tflite_file:
            has_inputs = model.inputs or any(x.endswith(".npy") for x in model.input_texts)
            return [] if has_inputs else ["inputs"]
        random = self._models.traced(spec.variant).random
        return [each for each in random if each != "inputs"] if is_calibrated else random

    def _expected_values(self, spec: CaseSpec, original: WholeModelTurn) -> list[Any]:
        """The outputs that say whether changes can be checked.

        They are JAX's, since an int8 model has neither NaN nor a zero of 0. A .tflite file has
        only its own.
        """
        made = self._backend.deployable(spec)
        if not made.conversion:
            return list(map(_decode_floats, original.outputs))
        path = made.file.path.with_name(REFERENCES)
        return [
            np.fromfile(path, entry["dtype"], math.prod(entry["shape"]), offset=entry["offset"])
            for entry in made.conversion.references
            if entry["tensor"] in made.graph.subgraph.outputs
        ]

    def assess(self, change: Change) -> Trial:
        spec = changed_spec(self._spec, change)
        with _as_rejection():
            if spec.quantize == "int8":  # Or the error would say nothing of real inputs.
                require_calibration(
                    self._models.traced(spec.variant), self._deployables.calibration(spec)
                )
            if self._data:
                content = self._quantize_again(spec)[1]
                quality = self._data.quality_of(spec, content, Graph(parse(content)))
                return _with_quality(Trial(file_bytes=len(content)), quality)
            made = self._backend.deployable(spec)
        own = {row.layer: row.own_error for row in made.case.rows if row.own_error is not None}
        return Trial(error=made.conversion.rms_error if made.conversion else None, own_errors=own)

    def layer_effects(self, asked: tuple[Change, bool]) -> LayerEffects:
        assert self._data
        change, is_for_classes = asked
        with _as_rejection():
            spec = changed_spec(self._spec, change)
            model, content = self._quantize_again(spec)
            calls, names = self._data.searched, self._layer_names(spec)
            return layer_effects(model, Graph(parse(content)), calls, names, is_for_classes)

    def _plain(self, spec: CaseSpec) -> Deployable:
        """The model in this case's mode, and otherwise as the user gave it."""
        change = Change(settings={QUANTIZE: spec.quantize})
        return self._backend.deployable(changed_spec(self._spec, change))

    def _layer_names(self, spec: CaseSpec) -> list[str]:
        return [row.layer for row in self._plain(spec).case.rows]

    def _quantize_again(self, spec: CaseSpec) -> tuple[FloatModel, bytes]:
        """Gives the values that a conversion would, without converting or calibrating again."""
        assert spec.quantize
        folder = self._plain(spec).file.path.parent
        precision = precision_of(spec.edge, spec.quantize, self._layer_names(spec))
        traced = self._models.traced(spec.variant).unopened()
        examples = choose_examples(traced, self._deployables.calibration(spec))
        batches = zip(*calibration_batches(list(examples.values())), strict=True)
        model = self._float_models.get(folder) or FloatModel.load(folder)
        model = self._float_models[folder] = model.ready_for(precision, batches)
        try:
            return model, model.quantize(spec.quantize, precision)
        except (ValueError, RuntimeError) as error:
            raise Rejected(failure_clause(first_line(error))) from None

    def trial(self, change: Change, effort: Effort) -> Trial:
        original, spec = changed_spec(self._spec, ORIGINAL), changed_spec(self._spec, change)
        with _as_rejection():
            self._check_gpu(spec)
            self._backend.check(spec, self._progress)
            first = self._backend.whole(spec, self._sampling, TURN_S, with_outputs=True)
            trial = self._check(spec, first, effort.is_final)
            if trial.error is None or math.isinf(trial.error) or not effort.pairs:
                return trial
            pairs = in_alternation(partial(self._turn, original), partial(self._turn, spec), effort)
            trial = replace(trial, pairs_ms=pairs)
            if effort.wants_layers and self._sampling.in_model:
                return replace(trial, shares=shares_of(self._measure(spec, _FOR_SHARES)))
        return trial

    def _check_gpu(self, spec: CaseSpec) -> None:
        """Raises Unavailable if the change moves the model to a GPU that is not really there."""
        accelerator = spec.accelerator
        if not (accelerator and accelerator.is_gpu) or accelerator == self._spec.accelerator:
            return
        try:
            adapters = self._backend.gpus(spec)
        except RequestError as error:
            raise Unavailable(error.cause.rstrip(".")) from None
        if all(each.is_software for each in adapters):
            raise Unavailable(f"the only GPU, {adapters[0].name}, is software on the CPU")

    def _measure(self, spec: CaseSpec, sampling: Sampling) -> Case:
        try:
            spec = self._backend.check(spec, self._progress)
            return self._backend.measure(spec, sampling, self._progress)
        except CutShort as cut:
            raise cut.reason from None

    def _turn(self, spec: CaseSpec) -> list[float]:
        return self._backend.whole(spec, self._sampling, TURN_S).samples

    def _check(self, spec: CaseSpec, found: WholeModelTurn, is_final: bool = False) -> Trial:
        """With --data, the error is that on the data, once the device has shown that it agrees."""
        trial, made = self._check_outputs(spec, found), self._backend.deployable(spec)
        if not made.conversion:
            return trial
        trial = replace(trial, file=str(made.file.path), file_bytes=made.file.content.size)
        if not self._data or trial.error is None or math.isinf(trial.error):
            return trial
        if trial.error > _DEVICE_TIMES * (made.conversion.rms_error or 0) + _DEVICE_ROUNDING:
            raise Rejected(
                "its outputs on the device differ from those on this machine's CPU, where --data "
                "is evaluated"
            )
        quality = self._data.quality_of(spec, made.file.path, made.graph, is_final)
        judged = _with_quality(trial, quality)
        if spec.edge.delegate or (spec.accelerator and spec.accelerator.is_gpu):
            judged = replace(judged, error=max(trial.error, judged.error or 0))
        return replace(judged, held_out_examples=len(self._data.held_out))

    def _check_outputs(self, spec: CaseSpec, found: WholeModelTurn) -> Trial:
        """A converted model is held against JAX, and a file against how the original ran it."""
        assert self._expected
        if self._comparability.for_any_change:
            return Trial(found.memory_peak)
        deviations = [asdict(each) for each in found.errors]
        if spec.model.tflite_file:
            pairs = zip(found.outputs, self._expected.outputs, strict=True)
            deviations = [deviation.deviation(*map(_decode_floats, pair)) for pair in pairs]
        if not all(each["finite"] for each in deviations):
            return Trial(found.memory_peak, math.inf)
        errors = [each["rms"] for each in deviations if each["rms"] is not None]
        # An output that is not empty and has no error was not compared.
        is_whole = len(errors) == len([values for values in found.outputs if values])
        return Trial(found.memory_peak, max(errors) if errors and is_whole else None)


open_bench = TFLiteBench


def _with_quality(trial: Trial, quality: Quality) -> Trial:
    return replace(trial, quality=quality, error=quality.error if quality.is_finite else math.inf)


def _decode_floats(values: str) -> Any:
    return np.frombuffer(base64.b64decode(values), "<f4")


@contextmanager
def _as_rejection() -> Iterator[None]:
    try:
        yield
    except JaxprofError as error:
        raise Rejected(failure_clause(error.cause.splitlines()[0])) from None
