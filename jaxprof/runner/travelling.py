"""A request as it is sent to another machine, and an outcome as it comes back."""

import ast
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from jaxprof.backends.protocol import CaseSpec
from jaxprof.errors import JaxprofError, RequestError, RunError
from jaxprof.request import EdgeOptions, RemoteOptions, Request
from jaxprof.results.decoding import decode
from jaxprof.results.file_format.saved_fields import saved
from jaxprof.results.profile import Case, format_shape
from jaxprof.results.sampling import Sampling
from jaxprof.runner.executors.protocol import Outcome, Share
from jaxprof.runner.new_run import ModelFacts
from jaxprof.sources.model_spec import ModelSpec, Variant

_PUT_IT_IN_A_FACTORY = 'Name a function that makes it, as in "net.py:make".'


def request_text(request: Request, model: ModelSpec, specs: Sequence[CaseSpec]) -> str:
    """For the machine that will run these cases itself. It is a Python literal, to keep tuples."""
    own = replace(
        request,
        model=model,
        devices=list(dict.fromkeys(spec.device for spec in specs)),
        quantizations=(),
        accelerators=(),
        edge=EdgeOptions(),
        remote=RemoteOptions(),
    )
    text = repr(asdict(own))
    try:
        # `asdict` has made a dictionary of any argument that is a dataclass.
        ast.literal_eval(f"{text}, {dict(model.args)!r}, {dict(model.call_args)!r}")
    except (ValueError, SyntaxError):
        cause = (
            "An argument of the model is not a plain value, so it cannot be sent to another "
            "machine."
        )
        raise RequestError(cause, _PUT_IT_IN_A_FACTORY) from None
    return text


def request_of(text: str) -> Request:
    fields = ast.literal_eval(text)
    parts = {"model": ModelSpec, "sampling": Sampling, "edge": EdgeOptions, "remote": RemoteOptions}
    return Request(**fields | {name: kind(**fields[name]) for name, kind in parts.items()})


def share_text(share: Share) -> str:
    return repr(asdict(share))


def share_of(text: str) -> Share:
    fields = ast.literal_eval(text)
    variant = fields["saved_variant"]
    return Share(fields["is_part"], variant and Variant(**variant))


def with_arrays_in_files(model: ModelSpec, folder: Callable[[], Path]) -> ModelSpec:
    """Those that a Python program gave beside the model's name."""
    model = replace(model, target=str(model.target))
    if model.weights_are_a_path:
        model = replace(model, weights=str(model.weights))
    if not model.inputs and (model.weights is None or model.weights_are_a_path):
        return model
    import numpy as np

    texts = []
    for number, array in enumerate(model.inputs):
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            cause = f"Input {number} is not an array, so it cannot be sent to another machine."
            raise RequestError(cause, f"Give it in call_args. Or: {_PUT_IT_IN_A_FACTORY}")
        if hasattr(array, "__array__") and np.dtype(array.dtype).kind in "biufc":
            np.save(file := folder() / f"input{number}.npy", np.asarray(array))
            texts.append(str(file))
        elif hasattr(array, "__array__"):
            cause = f"Input {number} is {array.dtype}, which a .npy file cannot hold."
            raise RequestError(cause, "Give it in float32 with dtype=, or as a ShapeDtypeStruct.")
        else:
            texts.append(f"{format_shape(array.shape)}:{array.dtype}")
    model = replace(model, inputs=(), input_texts=[*texts, *model.input_texts])
    if model.weights is None or model.weights_are_a_path:
        return model
    from jaxprof.sources.checkpoints import flatten_weights

    arrays: Any = {"/".join(path): x for path, x in flatten_weights(model.weights).items()}
    np.savez(file := folder() / "weights.npz", **arrays)
    return replace(model, weights=str(file))


@dataclass(frozen=True)
class Failure:
    cause: str
    fix: str
    is_of_request: bool

    @classmethod
    def of(cls, error: JaxprofError) -> "Failure":
        return cls(error.cause, error.fix, isinstance(error, RequestError))

    def at(self, where: str) -> JaxprofError:
        fix = self.fix.replace("the environment that jaxprof runs in", f"the Python on {where}")
        if "No module named" in self.cause and where.startswith("ssh:"):
            fix += " If it is your own code, name its file or folder with --send."
        elif "No such file" in self.cause and where.startswith("ssh:"):
            fix += " If this machine has that file, name it with --send."
        return (RequestError if self.is_of_request else RunError)(f"On {where}: {self.cause}", fix)


@dataclass(frozen=True)
class Message:
    key: str | None = None  # of its case. A failure without one ends them all.
    case: Case | None = None
    model: ModelFacts | None = None
    failure: Failure | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> "Message":
        failure = Failure.of(outcome.failure) if isinstance(outcome.failure, JaxprofError) else None
        return cls(outcome.spec.key, outcome.case, outcome.model, failure)

    def outcome(self, specs: Mapping[str, CaseSpec], location: str | None, where: str) -> Outcome:
        """Raises ValueError if it is about none of these cases, which are given by their keys."""
        if (self.key not in specs if self.key else not self.failure) or (
            self.case and not self.model
        ):
            raise ValueError("it is about another case")
        spec, case, model = specs[self.key or next(iter(specs))], self.case, self.model
        if case and model:
            case = replace(case, location=location or case.location)
            model = replace(model, name=str(spec.model.target))
        return Outcome(spec, case, self.failure.at(where) if self.failure else None, model)


def to_text(record: object) -> str:
    """JSON, in which a run's own records have their saved fields."""

    def fields(value: Any) -> Any:
        try:
            return saved(value)
        except KeyError:
            return vars(value)

    return json.dumps(record, default=fields, allow_nan=False)


def message_of(document: Any) -> Message:
    """Raises ValueError."""
    return decode(Message, document)
