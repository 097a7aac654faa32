"""`--script`, which takes the place of a command's MODEL."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from typer.core import TyperCommand

from jaxprof.errors import RequestError, did_you_mean
from jaxprof.options import values
from jaxprof.options.declaring import Option
from jaxprof.results.user_input import exists, expand_user, parse_seconds
from jaxprof.sources.script_step import DEFAULT_WAIT_S, ScriptStep

_SCRIPTS_OWN = "--script-arguments"
_EXAMPLE = "--script train.py -- --lr 3e-4"


class TakesAScript(TyperCommand):
    """With --script, the words after `--` are the script's, and none of them is MODEL."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        if any(word.partition("=")[0] == "--script" for word in args[:end]):
            args = [_SCRIPTS_OWN, json.dumps(args[end + 1 :]), *args[:end]]
        return super().parse_args(ctx, args)


@dataclass(frozen=True)
class ScriptOptions:
    PANEL: ClassVar[str] = "A script's step"

    script: str | None = Option(
        flag="--script",
        metavar="SCRIPT",
        help="In place of MODEL: run this file or module until its step reaches a steady state, "
        "and profile that call. The script's own arguments go last, after --.",
    ).default(None)
    program: str | None = Option(
        flag="--program", metavar="NAME", help="Profile this jitted function instead of the step."
    ).default(None)
    call: int | None = Option(
        flag="--call",
        metavar="N",
        help="Profile the Nth call of --program, for a job whose shapes change.",
        typed_as=int,
        parse=values.at_least(1, "--call"),
    ).default(None)
    wait: float = Option(
        flag="--wait",
        metavar="TIME",
        help=f"Give up if the script makes no progress for this long; {DEFAULT_WAIT_S:g}s by "
        "default.",
        parse=lambda text: parse_seconds(text, "--wait"),
    ).default(DEFAULT_WAIT_S)
    script_arguments: Sequence[str] = Option(
        flag=_SCRIPTS_OWN, help="", from_command_line=json.loads, parse=tuple
    ).default(())

    def __post_init__(self) -> None:
        if self.script is None and (self.program is not None or self.wait != DEFAULT_WAIT_S):
            flag = "--wait" if self.program is None else "--program"
            raise RequestError(f"{flag} is for --script.", f"Add that, or drop {flag}.")
        if self.call and not self.program:
            raise RequestError(
                "--call counts the calls of one function.", "Name it with --program."
            )

    def target(self, model: str | None) -> str | ScriptStep:
        """What the command is about."""
        if self.script is None:
            if model is None:
                fix = "Name one, as in squeezenet or net.py:Net, or give --script train.py."
                raise RequestError("No model was given.", fix)
            return model
        if model is not None:
            raise RequestError(
                f"--script takes the place of a model, and '{model}' was given too.",
                f"The script's own arguments go last, as in: {_EXAMPLE}",
            )
        file = str(expand_user(self.script)) if self.script.startswith("~") else self.script
        is_module = not exists(file)
        if is_module:
            _check_module(file)
        return ScriptStep(
            file, is_module, self.script_arguments, self.program, self.call, self.wait
        )


def _check_module(name: str) -> None:
    """Nothing is imported here, since importing a package runs its code."""
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    package = name.partition(".")[0]
    is_name = all(map(str.isidentifier, name.split("."))) and not name.endswith(".py")
    if is_name and (PathFinder.find_spec(package, ["."]) or find_spec(package)):
        return
    file, _, function = name.rpartition(":")
    if file and exists(file):
        fix = f"To choose a jitted function, give --script {file} --program {function}."
    else:
        beside = map(str, Path(name).parent.glob("*.py") if len(name) < 255 else ())
        fix = f"{did_you_mean(name, beside)}Give a file or a module, as in: {_EXAMPLE}"
    raise RequestError(f"There is no script '{name}'.", fix)
