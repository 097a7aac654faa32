"""Has the agent measure one model in rounds."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxprof import turns
from jaxprof.backends.protocol import Progress
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.timing.placement import Placement, place
from jaxprof.backends.tflite.timing.profiled_events import slice_times
from jaxprof.backends.tflite.timing.readings import NoProfiler, Readings
from jaxprof.backends.tflite.timing.replies import (
    Opened,
    ProfilerReply,
    RoundEvent,
    Verdict,
    WholeModelTurn,
)
from jaxprof.hosts import replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.faults import AgentFault, FaultKind
from jaxprof.results.sampling import Sampling, worth_metering

# The whole model's calls are spread among the slices, so that a slow spell reaches both alike.
_MOST_TURNS = 5
_MOST_CALLS_IN_A_TURN = 200
# How long the profiled model and the plain one each run, before changing over.
_ALTERNATING_MS = 50
# Intel's vector units rest while a slice loads, and then run at a third of their speed this long.
_LEAST_WARM_S = 0.002


@dataclass
class Rounds:
    agent: Agent
    deployable: Deployable
    sampling: Sampling
    readings: Readings
    progress: Progress

    def measure(self, job: Mapping[str, Any], meter: replies.Meter | None) -> None:
        """`job` holds the agent's files, threads and delegate."""
        agent, readings, sampling = self.agent, self.readings, self.sampling
        readings.conditions.append(agent.ask("condition", replies.Condition))
        self.progress("Compiling shaders" if readings.adapter else "Loading", 0.0)
        opened = readings.opened = agent.ask("open", Opened, **job)
        if readings.adapter:
            readings.placement = self._placement(opened)
        start, number = time.perf_counter(), 0

        def keep(event: RoundEvent) -> None:
            readings.add(number, event)

        def seconds() -> float:
            return time.perf_counter() - start

        def is_done() -> bool:
            slices = list(readings.slices.values())
            return sampling.is_done(seconds(), readings.whole, slices, readings.profiled_calls)

        while not turns.all_are_done(is_done()):
            start = start if number else time.perf_counter()
            self.progress("Timing", sampling.progress(number, seconds()))
            pace = _pace(number, sampling, opened)
            if self._uses_profiler:
                self._profile(pace)
                turns.pass_on()
            pace |= {"alone": readings.times_alone, "whole": len(readings.whole) == number}
            readings.conditions.append(
                agent.ask("round", replies.Condition, (RoundEvent, keep), **pace)
            )
            number += 1
            if not readings.has_whole_rounds(number):
                raise AgentFault(FaultKind.GARBLED, "a round lacks some of its results")

        if meter:
            turns.pass_on()
            self.progress("Reading power", 0.0)
            wanted = worth_metering(slice_times(self.deployable, readings), 2 * meter.lag_s)
            agent.ask("power", object, (RoundEvent, keep), slices=wanted)

    @property
    def _uses_profiler(self) -> bool:
        return self.sampling.in_model and not self.readings.no_profiler

    def _placement(self, opened: Opened) -> Placement:
        if opened.fallback and opened.fallback.ops_on_gpu == 0:
            raise AgentFault(FaultKind.NO_OP_ON_GPU, " ".join(opened.fallback.refusals))
        verdicts: dict[int, Verdict] = {}

        def keep(verdict: Verdict) -> None:
            verdicts[verdict.slice] = verdict

        self.readings.has_used_profiler = self._uses_profiler
        self.agent.ask("survey", object, (Verdict, keep), with_kernels=self._uses_profiler)
        if verdicts.keys() != set(range(self.readings.slice_count)):
            raise AgentFault(FaultKind.GARBLED, "it is about another model")
        placement = place(self.deployable, verdicts, opened.fallback)
        if opened.fallback and not placement.on_gpu:
            raise AgentFault(FaultKind.NO_OP_ON_GPU, " ".join(opened.fallback.refusals))
        self.agent.ask("place", object, on_gpu=sorted(placement.on_gpu - placement.refused.keys()))
        return placement

    def _profile(self, pace: Mapping[str, Any]) -> None:
        readings, placement = self.readings, self.readings.placement
        readings.has_used_profiler = True
        is_here = not self.agent.target.host  # A board has no memory to spare.
        uses_cpu = not placement or len(placement.on_gpu) < readings.slice_count
        try:
            if uses_cpu and not readings.legend:
                readings.legend = self.agent.ask("legend", list[list[str]])
            calls = self.agent.ask("profile", ProfilerReply, may_alternate=is_here, **pace)
            if uses_cpu and len(readings.legend) != len(self.deployable.stretches):
                raise AgentFault(
                    FaultKind.PROFILER, "LiteRT's profiler skips some of the model's ops"
                )
            if readings.profiles and calls.names != readings.profiles[0].names:
                raise AgentFault(FaultKind.PROFILER, "the model's events differ from call to call")
        except AgentFault as fault:
            if (
                fault.kind is not FaultKind.PROFILER or pace["number"]
            ):  # Then the case must start again.
                raise
            readings.no_profiler, readings.has_used_profiler = NoProfiler(fault.brief), False
            return
        if {len(each) for each in calls.times_us} != {len(calls.names)}:
            raise AgentFault(FaultKind.GARBLED, "a profile lacks some of its times")
        readings.profiles.append(calls)
        readings.add(pace["number"], RoundEvent(whole=calls.plain_ms))


def time_whole(
    agent: Agent, job: Mapping[str, Any], seconds: float, with_outputs: bool
) -> WholeModelTurn:
    """Times one turn of calls of the whole model, which lasts about `seconds`."""
    opened = agent.ask("open", Opened, **job)
    if opened.fallback and opened.fallback.ops_on_gpu == 0:
        raise AgentFault(FaultKind.NO_OP_ON_GPU, " ".join(opened.fallback.refusals))
    size = min(math.ceil(1000 * seconds / max(opened.second_call_ms, 1e-3)), _MOST_CALLS_IN_A_TURN)
    pace = {**_pace(0, Sampling(), opened), "size": size}
    found = agent.ask("whole", WholeModelTurn, with_outputs=with_outputs, **pace)
    if not found.samples:
        raise AgentFault(FaultKind.GARBLED, "a turn lacks its times")
    return replace(found, memory_peak=opened.memory_peak)


def _pace(number: int, sampling: Sampling, opened: Opened) -> dict[str, float]:
    """How many calls the agent makes in a round, and how it warms up for them."""
    size = sampling.burst_size(number, opened.second_call_ms / 1000)
    warm_calls, warm_s = sampling.warm_limits()
    # Each turn loads the model again, which may take no longer than its calls do.
    affordable = size * opened.second_call_ms / (opened.load_ms or math.inf)
    return {
        "number": number,
        "size": size,
        "turns": max(int(min(affordable, size, _MOST_TURNS)), 1),
        "calls_in_a_turn": math.ceil(_ALTERNATING_MS / max(opened.second_call_ms, 1e-3)),
        "warm_calls": warm_calls,
        "warm_s": warm_s,
        "least_warm_s": _LEAST_WARM_S if sampling.warmup is None else 0,
    }
