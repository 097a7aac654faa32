"""Turns an exception in the user's code into a short message with the user's own frames."""

import math
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from jaxprof.code_owner import is_model_code
from jaxprof.errors import OWN_ENVIRONMENT, JaxprofError, RequestError
from jaxprof.graph.shardings import UNEVEN_SPLIT_ADVICE

_MOST_FRAMES = 4
_MOST_MESSAGE_LINES = 6


class ModelError(RequestError):
    """The user's model raised. The original exception is the `__cause__`."""


@contextmanager
def reporting_model_errors(action: str, fix: str = "") -> Iterator[None]:
    """Turns an error in the block into a `ModelError`. `fix` is the advice of last resort."""
    try:
        yield
    except (JaxprofError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = list(_frame_lines(error))
        advice = _advice(error)
        if not advice and not frames:  # None of the user's code ran, so the call did not fit.
            advice = _advice_on_arguments(str(error))
        lines = [f"{action} failed.", *frames, *_message_lines(error)]
        raise ModelError("\n".join(lines), advice or fix) from error


def _frame_lines(error: BaseException) -> Iterator[str]:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_model_code(f.filename)]
    for frame in frames[-_MOST_FRAMES:]:
        yield f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}'
        if frame.line:
            yield f"    {frame.line}"


def _message_lines(error: BaseException) -> list[str]:
    if isinstance(error, SyntaxError):
        return "".join(traceback.format_exception_only(error)).rstrip().splitlines()
    return f"{type(error).__name__}: {error}".splitlines()[:_MOST_MESSAGE_LINES]


def _advice(error: BaseException) -> str:
    message, kind = str(error), type(error).__name__
    if isinstance(error, SystemExit):
        return 'Move the script\'s own work under `if __name__ == "__main__":`.'
    if isinstance(error, ModuleNotFoundError):
        return f"Install '{error.name}' in {OWN_ENVIRONMENT}."
    if re.search(r"must (be an integer|have integer)|Indexer must|integer type", message):
        return "Tokens and indices need an integer input, as in --input 1x128:int32."
    if kind == "TraceContextError":
        return "The function changes a model that it closes over. Pass the model as an argument."
    if re.search(r"mesh context|non-empty mesh|not under a mesh", message):
        return (
            "The model needs a mesh. Set one in its file, with the axis names that it uses, as in "
            'jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))), and pass --cpu-devices 4.'
        )
    if needed := _devices_of_mesh(error):
        return f"Its mesh needs {needed} devices. To try it on a CPU, pass --cpu-devices {needed}."
    if needed := _devices_of_pmap(error):
        return (
            f"A pmap takes axis 0 of its inputs for the devices, so it needs {needed}. To try it "
            f"on a CPU, pass --cpu-devices {needed}. To change its batch, use --input, not --batch."
        )
    if re.search(r"evenly divi|divisible by", message) and re.search("mesh|[Ss]harding", message):
        return UNEVEN_SPLIT_ADVICE
    if kind.startswith(("Tracer", "Concretization")):
        return (
            "The model must work under jax.jit. Pass arguments that affect Python control flow "
            "with --call-arg, which keeps them static."
        )
    return ""


def _devices_of_mesh(error: BaseException) -> int | None:
    """How many devices a mesh needs, if the error came from making one of another size."""
    frames, present = traceback.extract_tb(error.__traceback__), jax.device_count()
    reshaped = rf"cannot reshape array of size {present} into shape"
    found = re.search(rf"(product of mesh_shape|{reshaped}) [(\[]([\d, ]+)", str(error))
    if not found:
        return None
    if found[1].startswith("product") or any("device" in (f.line or "") for f in frames):
        return math.prod(map(int, re.findall(r"\d+", found[2])))
    return None


def _devices_of_pmap(error: BaseException) -> int | None:
    """How many devices a pmap needs, if it failed because each device got several slices."""
    frames, present = traceback.extract_tb(error.__traceback__), jax.device_count()
    squeezed = re.search(r"axis to squeeze out .* shape=\((\d+).*dimensions=\(0,\)", str(error))
    is_users_squeeze = any("squeeze" in (f.line or "") for f in frames if is_model_code(f.filename))
    return int(squeezed[1]) * present if squeezed and not is_users_squeeze else None


def _advice_on_arguments(message: str) -> str:
    if missing := re.search(r"(\w+)\(\) missing \d+ required .*?arguments?: '(\w+)'", message):
        function, name = missing.groups()
        if function == "__init__":
            return f"Give the constructor's arguments with --arg {name}=VALUE."
        return (
            f"If '{name}' is an array, give one --input for each positional input. "
            f"If it is a setting, use --call-arg {name}={'False' if 'train' in name else 'VALUE'}."
        )
    if re.search(r"takes .*positional arguments? but \d+ (was|were) given", message):
        return "Give one --input for each positional input, and no more."
    if "unexpected keyword argument" in message:
        return "Check the names: --arg is for the constructor, and --call-arg is for the call."
    return ""
