"""Sorts the events of an ONNX Runtime profile into runs, the nodes of each, and their kernels.

The profile is a JSON array. Each event is written when it ends, so a run follows its nodes, and a
Loop or an If follows the nodes inside it. A GPU's kernels follow the node that launched them.
Times are in microseconds.
"""

import json
import re
from bisect import bisect
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any

from jaxprof.errors import RequestError
from jaxprof.importers.text import TextLine

CPU_PROVIDER = "cpu"

_SUFFIX = "_kernel_time"
_TELLING = re.compile(
    rf'"name"\s*:\s*"(?:model_loading_\w+|session_initialization|model_run|[^"]*{_SUFFIX})"'
)
_FIRST_LINES = 200
_ARRAY = re.compile(r'\[\s*(?=\{\s*"(?:cat|args|name|ph|pid|tid|ts|dur)")')
_GAP = re.compile(r"[\s,]*")
_TOO_LARGE = 10**18

_Tensors = tuple[tuple[str, tuple[int, ...]], ...]  # the type and the shape of each


@dataclass(eq=False)
class NodeCall:
    name: str
    op: str
    index: str  # in its own graph. A subgraph counts from 0 again.
    provider: str | None
    thread: int
    start: float
    end: float
    inputs: _Tensors
    outputs: _Tensors
    activation_bytes: int | None  # of the inputs that are not weights
    output_bytes: int | None
    own_micros: float  # without the nodes inside it
    outer: "NodeCall | None" = None
    kernels: list[tuple[str, float]] = field(default_factory=list)

    @cached_property
    def key(self) -> Hashable:
        """The same for each call of a node. Names may repeat, or be missing."""
        return self.outer.key if self.outer else None, self.name, self.op, self.index

    @property
    def outermost(self) -> "NodeCall":
        return self.outer.outermost if self.outer else self

    @property
    def label(self) -> str:
        """A subgraph's node goes under the node that holds it, unless its name is a whole path."""
        name = self.name or self.op
        return f"{self.outer.label}/{name}" if self.outer and "/" not in name else name


@dataclass(eq=False)
class ModelRun:
    thread: int
    start: float
    end: float
    calls: list[NodeCall] = field(default_factory=list)  # in the order in which they began
    stray_micros: float = 0  # of the kernels that have no node
    overlaps_another: bool = False


@dataclass(frozen=True)
class Session:
    runs: list[ModelRun]
    is_cut_short: bool


def is_profile(lines: Sequence[TextLine]) -> bool:
    start = "\n".join(line.text[:4000] for line in lines[:_FIRST_LINES])
    return bool(_TELLING.search(start) and _ARRAY.search(start))


def read_runs(lines: Sequence[TextLine]) -> Iterator[Session]:
    """A session for each array, since profiles may have been joined in one file."""
    text, at = "\n".join(line.text for line in lines), 0
    decoder = json.JSONDecoder(strict=False)
    while start := _ARRAY.search(text, at):
        events, at = _Events(), start.end()
        while at < len(text) and text[at] != "]":
            try:
                event, end = decoder.raw_decode(text, at)
                events.add(event)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                is_last = isinstance(error, json.JSONDecodeError) and text.count('"ph"', at) < 2
                if not is_last:
                    raise _damaged(lines[text.count("\n", 0, at)]) from error
                end = len(text)
            gap = _GAP.match(text, end)
            at = gap.end() if gap else end
        yield events.session(is_closed=at < len(text))


def _damaged(line: TextLine) -> RequestError:
    return RequestError(
        f"The event in line {line.number} of this ONNX Runtime profile is damaged: "
        f"{line.text:.100}",
        "Fix that line, or copy the file again.",
    )


class _Events:
    def __init__(self) -> None:
        self._runs: list[ModelRun] = []
        self._calls: list[NodeCall] = []
        self._outermost: dict[int, list[NodeCall]] = {}  # so far, by thread
        self._strays: list[tuple[float, float]] = []

    def add(self, event: Any) -> None:
        category, name, args = event.get("cat"), event["name"], event.get("args") or {}
        if category == "Session" and name == "model_run":
            self._runs.append(ModelRun(int(event["tid"]), *_span(event)))
        elif category == "Node" and name.endswith(_SUFFIX):
            self._add_call(_call_of(event, args))
        elif category == "Kernel":
            start, end = _span(event)
            last = self._calls[-1] if self._calls else None
            parent = last.name + _SUFFIX if last else None  # Early versions name only its op.
            if (
                last
                and args.get("op_name") == last.op
                and args.get("parent_name", parent) == parent
            ):
                last.kernels.append((str(name), end - start))
            else:
                self._strays.append((start, end))

    def _add_call(self, call: NodeCall) -> None:
        earlier = self._outermost.setdefault(call.thread, [])
        while earlier and earlier[-1].start >= call.start and earlier[-1].end > call.start:
            inner = earlier.pop()
            inner.outer = call
            call.own_micros = max(call.own_micros - (inner.end - inner.start), 0)
        earlier.append(call)
        self._calls.append(call)

    def session(self, is_closed: bool) -> Session:
        runs = sorted(self._runs, key=attrgetter("start"))
        by_thread: dict[int, list[ModelRun]] = {}
        longest = None
        for run in runs:
            by_thread.setdefault(run.thread, []).append(run)
            if longest and run.start < longest.end:
                run.overlaps_another = longest.overlaps_another = True
            longest = run if not longest or run.end > longest.end else longest
        # ONNX Runtime stops recording at its limit of events, which may be within a run.
        is_cut_short = not is_closed
        for call in sorted(self._calls, key=lambda call: (call.start, -call.end)):
            # In parallel mode, nodes run on other threads than their run's.
            owner = _run_at(by_thread.get(call.thread, runs), call.start)
            if not owner:
                is_cut_short = True
            elif owner.overlaps_another and owner.thread != call.thread:
                raise RequestError(
                    "Runs overlap in this profile of ONNX Runtime, and it does not say which "
                    "nodes belong to which.",
                    "Profile calls from one thread, or in the sequential execution mode.",
                )
            else:
                owner.calls.append(call)
        for start, end in self._strays:
            if owner := _run_at(runs, start):
                owner.stray_micros += end - start
        return Session(runs, is_cut_short)


def _run_at(runs: Sequence[ModelRun], moment: float) -> ModelRun | None:
    at = bisect(runs, moment, key=attrgetter("start")) - 1
    # A start and a length are each rounded down.
    return runs[at] if at >= 0 and moment <= runs[at].end + 1 else None


def _span(event: Any) -> tuple[float, float]:
    start, length = float(event["ts"]), float(event["dur"])
    if not (abs(start) < _TOO_LARGE and 0 <= length < _TOO_LARGE):
        raise ValueError("not a time")
    return start, start + length


def _call_of(event: Any, args: Any) -> NodeCall:
    start, end = _span(event)
    provider = args.get("provider", "").removesuffix("ExecutionProvider").lower()
    return NodeCall(
        name=event["name"].removesuffix(_SUFFIX),
        op=str(args.get("op_name") or "unknown"),
        index=str(args.get("node_index", args.get("graph_index"))),
        provider=provider or None,
        thread=int(event["tid"]),
        start=start,
        end=end,
        inputs=_tensors(args.get("input_type_shape")),
        outputs=_tensors(args.get("output_type_shape")),
        activation_bytes=_count(args.get("activation_size")),
        output_bytes=_count(args.get("output_size")),
        own_micros=end - start,
    )


def _tensors(listed: Any) -> _Tensors:
    pairs = (pair for each in listed or () for pair in each.items())
    return _checked(tuple((dtype, tuple(shape)) for dtype, shape in pairs))


@lru_cache(maxsize=4096)  # so that a node's calls share one object
def _checked(tensors: _Tensors) -> _Tensors:
    if not all(type(x) is int and 0 <= x < _TOO_LARGE for _, shape in tensors for x in shape):
        raise ValueError("not a shape")
    return tensors


def _count(text: object) -> int | None:
    return int(str(text)) if re.fullmatch(r"\d{1,18}", str(text), re.ASCII) else None
