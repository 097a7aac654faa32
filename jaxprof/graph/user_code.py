"""Finds the lines of the user's own code that led to an operation or a module."""

import sys
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

from jaxprof.code_owner import is_model_code
from jaxprof.graph import internals

# A function's code, and the offset of the instruction that it is at.
CodeLocation = tuple[CodeType, int]


# A file whose code has run keeps its owner, and every frame of every operation is asked about.
_is_model_code = cache(is_model_code)


def stack_of(equation: internals.Equation) -> tuple[CodeLocation, ...]:
    """The user's calls that led to an equation, outermost first."""
    traceback, places = equation.source_info.traceback, []
    for code, instruction in zip(*(traceback.raw_frames() if traceback else ()), strict=True):
        if code is internals.trace.__code__:
            break
        if _is_model_code(code.co_filename):
            places.append((code, instruction))
    return tuple(reversed(places))


def line_of(place: CodeLocation) -> str:
    """The place as FILE:LINE."""
    code, instruction = place
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end)
    file, here = Path(code.co_filename), Path.cwd()
    shown = file.relative_to(here) if file.is_relative_to(here) else file
    return f"{shown}:{next(lines, None) or code.co_firstlineno}"


def caller() -> CodeLocation | None:
    """The innermost call of the user's that is running inside this trace."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not internals.trace.__code__:
        if _is_model_code(frame.f_code.co_filename):
            return frame.f_code, frame.f_lasti
        frame = frame.f_back
    return None
