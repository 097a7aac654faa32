"""Layer names from the scopes in a foreign program's `op_name`s, where there is no jaxpr to cut."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from jaxprof.attribution.hlo import Instruction, split_outside_brackets
from jaxprof.results.profile import BACKWARD, FORWARD, OVERHEAD_ROWS, UNUSED_ROW

_TRANSFORM = re.compile(r"(\w+)\((.*)\)", re.S)
# These transformations wrap a function's name. The others wrap a scope, which is kept.
_CALLS = frozenset({"jit", "pjit", "pmap", "xla_pmap", "shard_map"})
_CALL_SCOPE = re.compile(
    r"checkpoint|rematted_computation|remat\d|shard_map|closed_call|core_call"
    r"|custom_[jv][vj]p_call(_jaxpr)?"
)
# A layer may be called `body` or `cond`, so these count only in pairs.
_CONTROL_FLOW = re.compile(r"(?<![^/])(while/(body|cond|body_pred)|cond/branch_\d+_fun)/")
_WHOLE_CALLS = ("while", "cond", "scan", "jit", "pjit")
# A scan slices its inputs and stacks its outputs with these.
_SCAN_HELPERS = ("dynamic_index_in_dim", "dynamic_update_index_in_dim")
_EINSUM = re.compile(r"[\w.,]*->[\w.]*|[a-zA-Z.]+(,[a-zA-Z.]+)+")


class ScopeLabel(NamedTuple):
    """Which row of an imported trace an instruction belongs to."""

    direction: str
    path: tuple[str, ...]
    operation: str | None  # None for a scope that holds no others

    @property
    def name(self) -> str:
        name = "/".join([*self.path, *filter(None, [self.operation])])
        return f"{name}#2" if name in (*OVERHEAD_ROWS, UNUSED_ROW) else name


class ScopeNames:
    def __init__(self, op_names: Iterable[str]) -> None:
        paths = {parsed.path for op_name in op_names if (parsed := _parse(op_name))}
        self.has_scopes = any(paths)
        # As in jaxprof's own runs, the module that holds all the others is left out of the names.
        roots = {path[0] for path in paths if path}
        self._skipped = 1 if len(roots) == 1 and any(len(path) > 1 for path in paths) else 0
        paths = {path[self._skipped :] for path in paths}
        self._parents = {path[:length] for path in paths for length in range(len(path))} | {()}

    def label(self, op_name: str) -> ScopeLabel | None:
        parsed = _parse(op_name)
        if parsed is None:
            return None
        path = parsed.path[self._skipped :]
        return ScopeLabel(
            parsed.direction, path, parsed.operation if path in self._parents else None
        )

    def spans_model(self, label: ScopeLabel) -> bool:
        return self.has_scopes and not label.path

    def recover(
        self, instruction: Instruction, before: Sequence[ScopeLabel], after: Sequence[ScopeLabel]
    ) -> ScopeLabel | None:
        neighbours = [*after, *before]
        is_convolution = "conv" in instruction.opcode + instruction.target
        operation = "conv_general_dilated" if is_convolution else "dot_general"
        if labelled := self.label(instruction.op_name):
            # A matmul that took in the transpose of its result bears the transpose's name.
            is_renamed = labelled.operation in ("transpose", "reshape")
            return labelled._replace(operation=operation) if is_renamed else labelled
        if not instruction.is_product:
            operation = instruction.opcode
            # XLA splits a reduction into steps and labels the last, but labels no step of a
            # cumulative one, whose result is no smaller than its input.
            if (
                operation != "reduce-window"
                or instruction.elements < instruction.operands[0].elements
            ):
                return next(iter(neighbours), None)
        # The instruction lay in the innermost scope that holds all its neighbours, or below that.
        levels = zip(*(parsed.path for parsed in neighbours), strict=False)
        path = tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
        if not (path in self._parents or (before and after)):
            path = path[:-1]
        direction = neighbours[0].direction if neighbours else FORWARD
        return ScopeLabel(direction, path, operation if path in self._parents else None)


@cache
def _parse(op_name: str) -> ScopeLabel | None:
    """`jit(step)/transpose(jvp(Net))/dense/dot_general` is `dot_general`, in `Net` and `dense`."""
    first = op_name.partition(";")[0]  # XLA joins merged names with ";".
    *scopes, primitive = _split(_CONTROL_FLOW.sub("", first))
    if not scopes or primitive in _WHOLE_CALLS or _CALL_SCOPE.fullmatch(primitive):
        return None
    path: list[str] = []
    direction, function = FORWARD, None
    for number, whole_scope in enumerate(scopes):
        scope = whole_scope
        while wrapped := _TRANSFORM.fullmatch(scope):
            if wrapped[1] == "transpose":
                direction = BACKWARD
            if wrapped[1] in _CALLS:
                function = wrapped[2] if number and number == len(scopes) - 1 else None
            scope = "" if wrapped[1] in _CALLS else wrapped[2]
        if whole_scope.startswith("jvp(") and path[:1] == _split(scope)[:1]:
            path.clear()  # What `remat` computes again repeats its scopes from the start.
        for part in _split(scope):
            if path and path[-1].startswith(f"{part}."):
                path.pop()  # A lifted transformation's function, named after the module in it.
            if _names_a_layer(part, path):
                path.append(part)
    if "while/body/" in first and function in _SCAN_HELPERS:
        return None
    # `jax.nn.relu` is a jitted function, and its name says more than `max` does.
    is_public = function and function != "main" and not function.startswith(("_", "<"))
    return ScopeLabel(
        direction, tuple(path), function if is_public else primitive.partition("[")[0]
    )


def _names_a_layer(scope: str, outer: Sequence[str]) -> bool:
    # Linen adds a scope such as `block._helper` for each method that a module calls on itself.
    is_helper = bool(outer) and scope.startswith(f"{outer[-1]}.")
    return bool(scope) and not (
        is_helper or _CALL_SCOPE.fullmatch(scope) or _EINSUM.fullmatch(scope)
    )


def _split(text: str) -> list[str]:
    return split_outside_brackets(text, "/")
