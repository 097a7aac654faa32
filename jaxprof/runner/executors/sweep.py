"""Measures the cases of one device in turn, on any back end."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jaxprof.backends.protocol import Backend, CaseSpec, CutShort, Progress
from jaxprof.errors import JaxprofError, OutOfMemory
from jaxprof.results.sampling import Sampling
from jaxprof.runner.executors.protocol import Outcome


def sweep(
    backend: Backend, specs: Sequence[CaseSpec], sampling: Sampling, progress: Progress
) -> Iterator[Outcome]:
    """Of several cases, one that is too large is recorded as such. Any other failure ends them."""
    try:
        for number, spec in enumerate(specs, start=1):
            place = f"Case {number} of {len(specs)}: " if specs[1:] else ""
            outcome = _attempt(backend, spec, sampling, prefixed(place, progress))
            if specs[1:] and isinstance(outcome.failure, OutOfMemory):
                case = replace(backend.unmeasured(spec), out_of_memory=outcome.failure.shortage)
                outcome = Outcome(spec, case)
            yield outcome
            if isinstance(outcome.failure, KeyboardInterrupt):
                raise outcome.failure
            if outcome.failure:
                return
    finally:
        backend.disconnect(specs[0])


def prefixed(prefix: str, progress: Progress) -> Progress:
    return lambda stage, done: progress(prefix + stage, done)


def _attempt(backend: Backend, spec: CaseSpec, sampling: Sampling, progress: Progress) -> Outcome:
    try:
        return Outcome(spec, backend.measure(spec, sampling, progress))
    except CutShort as cut:
        return Outcome(spec, cut.case, cut.reason)
    except JaxprofError as error:
        return Outcome(spec, failure=error)


def by_device(specs: Iterable[CaseSpec]) -> list[list[CaseSpec]]:
    groups: dict[str, list[CaseSpec]] = {}
    for spec in specs:
        groups.setdefault(spec.device, []).append(spec)
    return list(groups.values())
