"""The log of `caffe time`."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprof.errors import RequestError
from jaxprof.importers import doubts
from jaxprof.importers.reading import Reading, doubt, layer, number_rows, with_input
from jaxprof.importers.row_counts import TableMarks
from jaxprof.importers.text import (
    NUMBER,
    TextLine,
    crash_in,
    fact,
    matches,
    number,
    sections,
    table,
    until,
)
from jaxprof.results.profile import BACKWARD, FORWARD, Case, parse_shape
from jaxprof.results.timing import Timing

_HEADER = r"Average time per layer:?"
_ROW = rf"(.+) ({FORWARD}|{BACKWARD}): ({NUMBER}) ms\.?"
MARKS = TableMarks("Average time per layer", r"ward:\s+\d", end="Average Forward pass")


def read(lines: Sequence[TextLine]) -> Reading | None:
    ends = [at + 1 for at, line in enumerate(lines) if line.match(r"\*+ Benchmark ends \*+")]
    logs = [lines[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)]
    parts = [_case(log, part[1:]) for log in logs for part in sections(log, _HEADER)]
    if not parts:
        return None
    model = fact(until(lines, r"layers? \{"), r'name: "(.+)"')
    return Reading([case for case, _ in parts], [x for _, unread in parts for x in unread], model)


def _case(log: Sequence[TextLine], body: Sequence[TextLine]) -> tuple[Case, list[TextLine]]:
    found = table(until(body, r"Average Forward pass.*"), _ROW, resembles=r"(for|back)ward:")
    iterations = [number(x[1]) for x in matches(log, rf"Iteration: .* time: ({NUMBER}) ms\.?")]
    samples, kinds, (inputs, outputs) = len(iterations) or None, _kinds(log), _shapes(log)
    rows, warnings = [], []
    for direction, step in ((FORWARD, 1), (BACKWARD, -1)):
        own = [each for each in found.rows if each[2] == direction][::step]
        for name, _, time in (each.groups() for each in own):
            row = layer(
                name, kinds.get(name), Timing(mean_ms=number(time), samples=samples), direction
            )
            rows.append(
                replace(row, input_shapes=inputs.get(name, []), output_shapes=outputs.get(name, []))
            )
        stated = fact(body, rf"Average {direction.title()} pass: ({NUMBER}) ms\.?")
        if stated is None:
            warnings.append(doubt("no-end", f"The log ends before the {direction} pass's total."))
    mean = fact(body, rf"Average Forward-Backward: ({NUMBER}) ms\.?")
    case = Case(
        number_rows(rows),
        device=_device(log),
        runtime="caffe",
        tool="caffe time",
        whole_model=Timing(
            mean_ms=number(mean) if mean else None,
            min_ms=min(iterations, default=None),
            max_ms=max(iterations, default=None),
            samples=samples,
        ),
        warnings=warnings + doubts.of_count(2 * len(outputs) if outputs else None, len(rows)),
    )
    model_input = next((each[0] for each in outputs.values() if each), None)
    return with_input(case, model_input), found.unread


def _device(log: Sequence[TextLine]) -> str | None:
    if gpu := fact(log, r"Use GPU with device ID (\d+)"):
        return f"gpu:{gpu}"
    return "cpu" if any(matches(log, r"Use CPU\.?")) else None


def _kinds(log: Sequence[TextLine]) -> dict[str, str]:
    """Each layer's kind, from the network's definition. A layer's later `type` is a filler's."""
    parts = (until(section[1:], r"\w+ \{") for section in sections(log, r"layers? \{"))
    pairs = ((fact(part, r'name: "(.+)"'), fact(part, r'type: "?(\w+)"?')) for part in parts)
    return {name: kind for name, kind in pairs if name and kind}


def _shapes(
    log: Sequence[TextLine],
) -> tuple[dict[str, list[list[int]]], dict[str, list[list[int]]]]:
    """Each layer's inputs and outputs."""
    blobs: dict[str, list[int]] = {}
    inputs, outputs = {}, {}
    for first, *part in sections(log, r"Creating Layer .+"):
        name = first.text.split(maxsplit=2)[2]
        inputs[name] = [blobs[x[1]] for x in matches(part, r"\S+ <- (\S+)") if x[1] in blobs]
        outputs[name] = [parse_shape(x[1]) for x in matches(part, r"Top shape: ([\d ]*)\(\d+\)")]
        blobs |= zip((x[1] for x in matches(part, r"\S+ -> (\S+).*")), outputs[name], strict=False)
    return inputs, outputs


def explain_absence(lines: Sequence[TextLine]) -> None:
    """Raises RequestError for a log of Caffe that has no times."""
    if any(matches(lines, r"Creating [Ll]ayer \S+|Network initialization done\.")):
        if crash := crash_in(lines):
            cause = f"This is the log of a Caffe run that failed: {crash:.300}"
            raise RequestError(cause, "Fix that, and run `caffe time -model FILE` again.")
        cause = "This is a log of Caffe, but it has no times for the layers."
        raise RequestError(cause, "Run `caffe time -model FILE` to its end, with 2> LOG.")
