"""The lines that `convert` prints."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from jaxprof.converting.models import DEFAULT_SIGNATURE
from jaxprof.converting.result import ConvertedFile, Port, Signature
from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.tables import quality_facts
from jaxprof.results.profile import format_shape

if TYPE_CHECKING:
    from jaxprof.backends.tflite.converter.checks import OutputCheck


def describe(file: ConvertedFile) -> Iterator[str]:
    signatures = file.signatures
    is_plain = list(signatures) == [DEFAULT_SIGNATURE]
    facts = [units.byte_count(file.size_bytes)]
    facts.append(plural(sum(each.op_count for each in signatures.values()), "op"))
    if len(signatures) > 1:
        shared = units.byte_count(file.shared_bytes)
        facts.append(f"{len(signatures)} signatures that share {shared} of weights")
    if file.has_random_weights:
        facts.append("random weights")
    yield f"Wrote {file.path}: {', '.join(facts)}."
    for name, signature in signatures.items():
        if not is_plain:
            yield from ("", f"Signature {name}:")
        yield from _ports(signature)
        if signature.preprocessing:
            yield f"Pictures: {signature.preprocessing}."
        yield from _errors(signature.checks)
        yield from (f"{name}: {text}." for name, text in quality_facts.totals(signature.quality))
        yield from _state_copies(signature)
        yield from _costs(signature)
    if not is_plain:
        yield ""
    if file.float_bytes is not None:
        size = units.byte_count(file.float_bytes)
        yield f"Still in float32: {size} of the file, including biases and norms."
    if kinds := sorted({kind for each in signatures.values() for kind in each.needs_litert_for}):
        yield f"It needs ai-edge-litert: tflite-runtime lacks the quantised {', '.join(kinds)}."


def _ports(signature: Signature) -> Iterator[str]:
    paired = {port.name for state in signature.states for port in (state.input, state.output)}
    for port in (*signature.inputs, *signature.outputs):
        if port.name not in paired:
            yield f"  {port.name}: {_type(port)} ({port.meaning})"
    for state in signature.states:
        types = " -> ".join(dict.fromkeys(map(_type, (state.input, state.output))))
        how = "state, in place" if state.is_in_place else "state"
        yield f"  {state.input.name} -> {state.output.name}: {types} ({state.input.meaning}), {how}"


def _type(port: Port) -> str:
    found = port.quantization
    scaling = ", scale {:.8g}, zero point {:.0f}".format(*found) if found else ""
    return f"{format_shape(port.shape)} {port.dtype}{scaling}"


def _errors(checks: Sequence["OutputCheck"]) -> Iterator[str]:
    for check in checks:
        if check.error is None:
            yield f"Not checked: JAX's output is all zero or not finite on {check.data}."
        else:
            yield f"Error against JAX: {units.error(check.error)} on {check.data}."


def _state_copies(signature: Signature) -> Iterator[str]:
    if saved := sum(each.input.size_bytes for each in signature.states if each.is_in_place):
        yield (
            "In place: give LiteRT's CompiledModel one buffer for both names. With two, as in an "
            f"Interpreter, each call copies {units.byte_count(saved)}."
        )


def _costs(signature: Signature) -> Iterator[str]:
    floats = signature.float_parts
    if floats.ops:
        layers = [f"{layer} ({', '.join(kinds)})" for layer, kinds in floats.ops.items()]
        yield f"Ops that stayed float: {', '.join(layers)}."
    if floats.weight_bytes:
        sizes = [f"{name} ({units.byte_count(n)})" for name, n in floats.weight_bytes.items()]
        yield f"Weights that stayed float: {', '.join(sizes)}."

    outside = signature.outside_xnnpack
    if outside:
        yield f"Ops outside XNNPACK: {len(outside)} of {signature.op_count} ({_counted(outside)})."
    else:
        yield f"Ops outside XNNPACK: {'unknown' if outside is None else 'none'}."

    by_layer: Counter[str] = Counter()
    for copy in signature.added_copies:
        by_layer[copy.layer] += copy.size_bytes
    if by_layer:
        kinds = _counted(copy.kind for copy in signature.added_copies)
        where = first_few([layer for layer, _ in by_layer.most_common()])
        yield f"Copies added: {units.byte_count(by_layer.total())} a call ({kinds}), in {where}."
    else:
        yield "Copies added: none."


def _counted(kinds: Iterable[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common())
