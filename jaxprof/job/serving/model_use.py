"""What a program's jaxpr says of prefill and decoding.

A decoding step multiplies by weights, and returns state that it also takes. Its prefill multiplies
more rows by the same weights, and returns that state. Names play no part.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxprof.graph import internals, primitives
from jaxprof.job.timing.products import Product, live_equations, products_in, variables

Shape = tuple[int, ...]
_MORE_ROWS = 2  # the least factor between a prefill's product and a decoding step's
_CHOICES = ("argmax", "top_k")  # Sampling ends in an argmax too.


class Array(NamedTuple):
    shape: Shape
    dtype: str

    def fits_in(self, other: "Array") -> bool:
        """A prefill's cache may be padded later, or put into a batch."""
        is_alike = self.dtype == other.dtype and len(self.shape) == len(other.shape)
        return is_alike and all(a <= b for a, b in zip(self.shape, other.shape, strict=True))


@dataclass(frozen=True)
class ModelUse:
    """What a program, or a loop's body, does with a model."""

    products: Sequence[Product]
    results: frozenset[Array]  # that come from products
    state: frozenset[Array]  # those results that it also takes

    def has_fewer_rows_than(self, others: Mapping[Shape, int]) -> bool:
        """`others` is from `flops_by_operand`. A prefill's head may multiply only its last row."""
        smaller = [
            any(others.get(shape, 0) >= _MORE_ROWS * (each.flops or 1) for shape in each.operands)
            for each in self.products
        ]
        return any(smaller) and 2 * sum(smaller) >= len(smaller)

    def is_prefill_of(self, decoding: "ModelUse") -> bool:
        """False for an encoder whose results the decoder only reads, since they are not state."""
        feeds = any(own.fits_in(state) for state in decoding.state for own in self.results)
        return feeds and decoding.has_fewer_rows_than(flops_by_operand(self.products))


@dataclass(frozen=True)
class DecodingLoop:
    """A compiled loop that chooses a token in each iteration, and feeds it to the next."""

    body: ModelUse
    iterations: int | None  # None for a while loop
    follows_prefill: bool  # in the same program
    # Of an eager while loop: which operand and which result, from the end, counts the iterations.
    counter: int | None = None


def flops_by_operand(products: Iterable[Product]) -> dict[Shape, int]:
    """For each operand's shape, the FLOPs of the largest product that has such an operand."""
    found: dict[Shape, int] = {}
    for each in products:
        for shape in each.operands:
            found[shape] = max(found.get(shape, 0), each.flops or 0)
    return found


def model_use(program: internals.Program, products: Sequence[Product]) -> ModelUse:
    computed: set[Any] = set()
    for equation in program.equations:
        if not computed.isdisjoint(variables(equation.invars)) or _has_product(equation):
            computed.update(equation.outvars)
    results = _arrays(each for each in variables(program.results) if each in computed)
    return ModelUse(products, results, results & _arrays(program.variables))


def decoding_loop(program: internals.Program) -> DecodingLoop | None:
    before: list[internals.Equation] = []
    for equation in _opened_equations(program):
        if equation.primitive.name in ("scan", "while") and (body := _decoding_body(equation)):
            earlier = flops_by_operand(x for each in before for x in products_in([each]))
            counter = _counter_of(equation) if program.function_name == "while" else None
            return DecodingLoop(
                body,
                equation.params.get("length"),
                body.has_fewer_rows_than(earlier),
                counter,
            )
        before.append(equation)
    return None


def _counter_of(loop: internals.Equation) -> int | None:
    body = internals.as_program(loop.params["body_jaxpr"])
    makers = {each.outvars[0]: each for each in body.equations if each.primitive.name == "add"}
    carried = body.variables[-len(body.results) :]
    for at, (old, new) in enumerate(zip(carried, body.results, strict=True)):
        if internals.is_literal(new) or new not in makers or new.aval.shape:
            continue
        operands = makers[new].invars
        steps = [each.val for each in operands if internals.is_literal(each)]
        if steps == [1] and variables(operands) == [old] and "int" in str(new.aval.dtype):
            return at - len(carried)
    return None


def _opened_equations(program: internals.Program) -> Iterator[internals.Equation]:
    for equation in live_equations(program):
        if called := internals.called_program(equation):
            yield from _opened_equations(called)
        else:
            yield equation


def _decoding_body(loop: internals.Equation) -> ModelUse | None:
    if not any(each.primitive.name in _CHOICES for each in internals.nested_equations(loop)):
        return None
    if loop.primitive.name == "scan":
        body = internals.as_program(loop.params["jaxpr"])
        constant, carried = internals.scan_layout(loop)
    else:
        body = internals.as_program(loop.params["body_jaxpr"])
        constant, carried = internals.while_layout(loop)[1], len(loop.outvars)
    start = len(body.constants) + constant
    if not _reaches_a_product(body.variables[start : start + carried], body):
        return None  # Such a loop goes over batches.
    use = model_use(body, list(products_in(live_equations(body))))
    return use if use.state else None


def _reaches_a_product(carry: Sequence[Any], body: internals.Program) -> bool:
    """A scalar is only a counter, which may choose a batch."""
    reached = {each for each in carry if getattr(each.aval, "shape", ())}
    for equation in body.equations:
        if not reached.isdisjoint(variables(equation.invars)):
            if _has_product(equation):
                return True
            reached.update(equation.outvars)
    return False


def _has_product(equation: internals.Equation) -> bool:
    inner = internals.nested_equations(equation)
    return any(each.primitive.name in primitives.PRODUCTS for each in inner)


def _arrays(atoms: Iterable[Any]) -> frozenset[Array]:
    """Scalars, and a batch's labels, say nothing of state."""
    arrays = (each.aval for each in atoms if getattr(each.aval, "shape", ()))
    return frozenset(
        Array(tuple(each.shape), str(each.dtype))
        for each in arrays
        if len(each.shape) > 1 or "float" in str(each.dtype)
    )
