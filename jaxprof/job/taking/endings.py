"""Which call serves when a script ends by itself, and what to say if none does."""

import gc
import linecache
import re
import shlex
import sys
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING

from jaxprof.code_owner import Owner, owner_of
from jaxprof.errors import RequestError, did_you_mean, first_line, plural
from jaxprof.job.memory.messages import shortage_behind
from jaxprof.sources.script_step import ScriptStep

if TYPE_CHECKING:
    from jaxprof.job.taking.choosing import CallChooser, Candidate

_MOST_LISTED = 12


@dataclass(frozen=True)
class Ending:
    """How a script ended. It holds no exception, whose frames would keep the script's arrays."""

    words: str = "ended"  # as in "train.py ended"
    fix: str = ""
    has_failed: bool = False
    is_out_of_memory: bool = False
    was_waiting: bool = False

    @classmethod
    def of_error(cls, error: BaseException) -> "Ending":
        if isinstance(error, SystemExit):
            if error.code in (None, 0):
                return cls()
            code = error.code if isinstance(error.code, int) else 1
            fix = "Its own arguments go after --, as in: --script train.py -- --lr 3e-4"
            return cls(f"ended with exit code {code}", fix, has_failed=True)
        if shortage_behind(error):
            fix = "Give it a smaller batch or model in its own arguments, after --."
            return cls("ran out of memory", fix, has_failed=True, is_out_of_memory=True)
        words = f"failed with {type(error).__name__} ({first_line(error):.200})"
        return cls(words, "Fix the error above.", has_failed=True)

    @classmethod
    def of_waiting(cls, place: str, seconds: float) -> "Ending":
        fix = "Check what it is waiting for, or allow it more time with --wait."
        return cls(f"made no progress for {seconds:g} s{place}", fix, was_waiting=True)


def call_to_use(
    step: ScriptStep, chooser: "CallChooser | None", ending: Ending
) -> "tuple[Candidate, str]":
    """Returns it with a sentence that says which it is. Raises RequestError."""
    if chooser and (taken := chooser.steady):
        return taken, f"Took call {taken.number} of {taken.name}, and stopped {step.script}."
    taken = chooser.best_so_far() if chooser else None
    if chooser and taken and ending.is_out_of_memory:
        taken = chooser.latest if chooser.latest and chooser.latest.call else taken
    if taken and _serves(taken, step, ending):
        calls = taken.function.calls
        when = f"after {plural(calls, 'call')}" if calls else "in the first call"
        how = f"{step.script} {ending.words} {when} of {taken.name}"
        return taken, f"{how}, so call {taken.number} was taken."
    raise _why_none(step, list(chooser.candidates.values()) if chooser else [], ending)


def _serves(candidate: "Candidate", step: ScriptStep, ending: Ending) -> bool:
    """What a script calls before it fails or waits may only prepare its data."""
    is_a_model = bool(step.program) or candidate.summary.has_products
    if ending.has_failed:
        return ending.is_out_of_memory and is_a_model
    return is_a_model or not ending.was_waiting


def _why_none(step: ScriptStep, ran: "list[Candidate]", ending: Ending) -> RequestError:
    jax = sys.modules.get("jax")
    if jax and sys.modules["jax._src.distributed"].global_state.num_processes > 1:
        return RequestError(
            f"{step.script} is one of several processes, and --script supports only one.",
            "Run it as one process. --cpu-devices gives that process several devices.",
        )
    names = [x.name if x.variable in (None, x.name) else f"{x.name} ({x.variable})" for x in ran]
    more = ", ..." if len(names) > _MOST_LISTED else "."
    listed = f"These jitted functions ran: {', '.join(names[:_MOST_LISTED])}{more}"
    is_plain_end = not (ending.has_failed or ending.was_waiting)
    if named := step.call and next((x for x in ran if x.is_named(step.program)), None):
        calls = plural(named.function.calls, "call")
        cause = f"{step.script} {ending.words} after {calls} of {named.name}."
        return RequestError(cause, ending.fix or "Give a lower --call.")
    if ran and step.program and is_plain_end:
        near = did_you_mean(step.program, [each.name for each in ran])
        return RequestError(
            f"{step.script} called no jitted function named '{step.program}'.", near + listed
        )
    if ran:
        choose = f"To profile one, give --program {shlex.quote(ran[-1].name)}." * is_plain_end
        cause = f"{step.script} {ending.words} before its step reached a steady state."
        return RequestError(cause, " ".join(filter(None, [ending.fix, listed, choose])))
    fix = ending.fix or (
        "Put its step under jax.jit, and check that the script calls it in this process. "
        "`jaxprof run` profiles a job without one."
    )
    return RequestError(f"{step.script} {ending.words} before it called a jitted function.", fix)


def is_nowhere_in_the_code(program: str) -> bool:
    """Whether no function has this name, and the user's files do not hold it."""
    name = program.partition("#")[0].rpartition(".")[2]
    files = (
        vars(module).get("__file__")
        for module in list(sys.modules.values())
        if hasattr(module, "__dict__")
    )
    users = [file for file in files if isinstance(file, str) and owner_of(file) is Owner.USER]
    word = re.compile(rf"\b{re.escape(name)}\b")
    if any(word.search(line) for file in users for line in linecache.getlines(file)):
        return False
    return not any(type(x) is FunctionType and x.__name__ == name for x in gc.get_objects())
