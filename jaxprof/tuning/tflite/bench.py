"""Converts a model with a change, and has the agent time it against the original."""

import base64
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from jaxprof.agent_code import deviation
from jaxprof.backends.protocol import CaseSpec, CutShort, Progress
from jaxprof.backends.tflite.backend import TFLiteBackend
from jaxprof.backends.tflite.converter.applying_rules import rule_places
from jaxprof.backends.tflite.converter.conversion import REFERENCES
from jaxprof.backends.tflite.converter.convert import USUAL_ERROR
from jaxprof.backends.tflite.converter.example_data import require_calibration
from jaxprof.backends.tflite.timing.replies import WholeModelTurn
from jaxprof.errors import JaxprofError, RequestError
from jaxprof.results.profile import Case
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
from jaxprof.tuning.tflite.outline import TFLiteOutline, changed_spec

# Without --max-error, a candidate may be this many times as far from JAX as the original is.
_AS_ACCURATE = 1.1
_FOR_SHARES = Sampling(runs=3, alone=False)


class TFLiteBench:
    def __init__(self, spec: CaseSpec, sampling: Sampling, progress: Progress) -> None:
        self._spec, self._sampling, self._progress = spec, sampling, progress
        self._models = Models(spec.model, [spec.variant])
        self._backend = TFLiteBackend([spec], self._models)
        self._backend.connect(spec)
        self._expected: WholeModelTurn | None = None
        self._comparability = Comparability()

    def close(self) -> None:
        self._backend.close()
        self._models.close()

    def profile(self, change: Change) -> tuple[Case, ModelFacts]:
        spec, facts = changed_spec(self._spec, change), model_facts(self._models)
        with nullcontext() if change is ORIGINAL else _as_rejection():
            case = self._measure(spec, self._sampling)
        settings = {"quantize": spec.quantize, "keep_float": ", ".join(spec.edge.keep_float)}
        settings["rules"] = ", ".join(spec.edge.rules)
        own = {name: value for name, value in settings.items() if value}
        return with_this_machine(case), replace(facts, settings=facts.settings | own)

    def prepare(self, can_run: bool) -> TFLiteOutline:
        spec = changed_spec(self._spec, ORIGINAL)
        self._backend.check(spec, self._progress)
        self._expected = self._backend.whole(spec, self._sampling, TURN_S, with_outputs=True)
        self._comparability = comparability_of(self._expected_values(spec, self._expected))
        original = self._check_outputs(spec, self._expected)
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
        model, is_calibrated = spec.model, len(self._spec.edge.calibration) > 0
        if model.tflite_file:
            has_inputs = model.inputs or any(x.endswith(".npy") for x in model.input_texts)
            return [] if has_inputs or is_calibrated else ["inputs"]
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
                require_calibration(self._models.traced(spec.variant), spec.edge.calibration)
            made = self._backend.deployable(spec)
        own = {row.layer: row.own_error for row in made.case.rows if row.own_error is not None}
        return Trial(error=made.conversion.rms_error if made.conversion else None, own_errors=own)

    def trial(self, change: Change, effort: Effort) -> Trial:
        original, spec = changed_spec(self._spec, ORIGINAL), changed_spec(self._spec, change)
        with _as_rejection():
            self._check_gpu(spec)
            self._backend.check(spec, self._progress)
            first = self._backend.whole(spec, self._sampling, TURN_S, with_outputs=True)
            trial = self._check_outputs(spec, first)
            if trial.error is None or math.isinf(trial.error):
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


def _decode_floats(values: str) -> Any:
    return np.frombuffer(base64.b64decode(values), "<f4")


@contextmanager
def _as_rejection() -> Iterator[None]:
    try:
        yield
    except JaxprofError as error:
        raise Rejected(failure_clause(error.cause.splitlines()[0])) from None
