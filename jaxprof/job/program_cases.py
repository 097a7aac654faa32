"""Makes a case of each program in a job's traces, with the rows that `layers` gives it."""

import io
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxprof.analysis.trust import doubtful_credit
from jaxprof.attribution.command_buffers import is_command_buffer
from jaxprof.attribution.events import Event, Trace
from jaxprof.attribution.hlo import Program
from jaxprof.attribution.trace_reader import read_trace
from jaxprof.backends.xla.cases import traced_case
from jaxprof.backends.xla.compiler import memory_of
from jaxprof.backends.xla.devices import Device, devices_of
from jaxprof.backends.xla.in_model import in_model_of
from jaxprof.backends.xla.profiled_calls import ProfiledCalls
from jaxprof.backends.xla.profiled_model import program_of
from jaxprof.errors import JaxprofError, RunError, first_line
from jaxprof.importers.steps import find_steps
from jaxprof.job import twin
from jaxprof.job.captured import CapturedProgram
from jaxprof.job.functions import Function, Functions
from jaxprof.job.step_times import in_rounds
from jaxprof.protos import HloProto, XSpace
from jaxprof.results.profile import Case
from jaxprof.results.timing import FEWEST_SAMPLES
from jaxprof.sources.model_spec import ModelSpec, Variant
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.sources.tracing.variants import trace_variants

_MOST_CALLS = 50
# Each table costs a compile, so a function's rarer programs get none.
_NOTABLE_CALLS = 0.25
_MOST_TABLES = 8


@dataclass
class _Traced:
    captured: CapturedProgram
    program: Program
    calls: list[list[Event]] = field(default_factory=list)  # each on all this process's devices
    complaints: list[str] = field(default_factory=list)


def program_cases(
    traces: Sequence[bytes], captured: Sequence[CapturedProgram], functions: Functions
) -> Iterator[Case | tuple[str, str]]:
    """In place of a case, it may give a function's name and why it has none."""
    found = _traced_programs(traces, captured)
    calls: Counter[str] = Counter()
    for each in found:
        calls[each.captured.function] += len(each.calls)

    def importance(each: _Traced) -> tuple[bool, float, int]:
        function = functions.by_name[each.captured.function]
        return function is functions.step, function.busy_s, len(each.calls)

    named = set()
    for each in sorted(found, key=importance, reverse=True)[:_MOST_TABLES]:
        function = functions.by_name[each.captured.function]
        share = len(each.calls) / calls[function.name]
        if function.name in named and share < _NOTABLE_CALLS:
            continue
        name = functions.unique(function.name) if function.name in named else function.name
        named.add(function.name)
        try:
            case = replace(_case_of(each), program=name)
        except Exception as error:  # Whatever it is, the other tables stand.
            cause = error.cause if isinstance(error, JaxprofError) else first_line(error)
            yield name, " ".join(line.strip() for line in cause.splitlines()[-1:])
        else:
            yield _with_whole_time(case, function) if share > 1 - _NOTABLE_CALLS else case


def _traced_programs(traces: Sequence[bytes], captured: Sequence[CapturedProgram]) -> list[_Traced]:
    """The trace's programs are known by their HLO, since their IDs are not JAX's."""
    ours = [
        _Traced(each, program_of(compiled))
        for each in captured
        if (compiled := each.lowering.compiled())
    ]
    for content in traces:
        trace = read_trace(XSpace.FromString(content))
        ran = {event.program_id for events in trace.events.values() for event in events}
        for key in ran.intersection(trace.hlo):
            assert key is not None
            module = HloProto.FromString(trace.hlo[key]).hlo_module
            if not (alike := [each for each in ours if each.program.name == module.name]):
                continue
            program = Program(module)
            outline = twin.outline_of(program)
            for each in [x for x in alike if twin.outline_of(x.program) == outline][:1]:
                each.program = program if not each.calls else each.program
                each.calls += _calls_in(trace, key, program)
                each.complaints += trace.complaints
    return [replace(each, calls=each.calls[:_MOST_CALLS]) for each in ours if each.calls]


def _calls_in(trace: Trace, key: int, program: Program) -> list[list[Event]]:
    by_device = [
        find_steps(own, {key: program})[key]
        for events in trace.events.values()
        if (own := [event for event in events if event.program_id == key])
    ]
    whole = [steps for steps in by_device if steps.calls == by_device[0].calls]
    if not by_device[0].calls or len(whole) < len(by_device):
        return []
    numbers = [at for at in whole[0].steps if all(at in steps.steps for steps in whole)]
    return [
        [event for steps in whole for part in steps.steps[at] for event, _ in part]
        for at in numbers
    ]


def _case_of(found: _Traced) -> Case:
    lowering, first = found.captured.lowering, found.calls[0]
    if any(map(is_command_buffer, first)):
        raise RunError(
            "Command buffers (CUDA graphs) hide its kernels' names: run the job with "
            "XLA_FLAGS=--xla_gpu_enable_command_buffer= (an empty value)."
        )
    traced, platform = _traced_again(found.captured), first[0].device.partition(":")[0]
    twin.label(found.program, lowering, traced.graph, platform)
    labels = list(dict.fromkeys(event.device for event in first))
    calls = ProfiledCalls(traced.graph, found.program, {}, labels)
    for number, own in enumerate(in_rounds(found.calls)):
        calls.add(number, own, found.complaints)
    device = _device_of(lowering.compiled(), platform)
    in_model = in_model_of(traced.graph, calls.kernels(), {}, labels)
    case = traced_case(traced, device, in_model)
    warnings = [*case.warnings, *doubtful_credit(case)]
    return replace(case, memory=memory_of(lowering.compiled()), weights=None, warnings=warnings)


def _device_of(compiled: Any, platform: str) -> Device:
    used, devices = compiled.runtime_executable().local_devices(), devices_of(platform)
    return next(each for each in devices if each.jax_device in used)


def _traced_again(captured: CapturedProgram) -> TracedModel:
    """Its warnings are about how `layers` would run it, so they are dropped."""
    arguments, mesh = captured.arguments, captured.lowering.mesh
    args, kwargs = arguments.skeleton.fill(arguments.shapes)
    with _unnoticed(), jax.set_mesh(mesh):
        spec = ModelSpec(arguments.make_jitted(), args, call_args=kwargs)
        (traced,) = trace_variants(spec, [Variant()])
    return replace(traced, warnings=[x for x in traced.warnings if x.code == "hidden-gradient"])


@contextmanager
def _unnoticed() -> Iterator[None]:
    """Tracing runs the function's Python, which may print or draw random numbers."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.enter_context(redirect_stdout(io.StringIO()))
        restore.enter_context(redirect_stderr(io.StringIO()))
        yield


def _with_whole_time(case: Case, function: Function) -> Case:
    """It is known where the device was still busy with a call when the call returned."""
    if function.untraced.count < max(FEWEST_SAMPLES, (function.calls - _MOST_CALLS) / 2):
        return case
    tracing = case.tracing and replace(case.tracing, whole_model=function.traced.timing())
    return replace(case, whole_model=function.untraced.timing(), tracing=tracing)
