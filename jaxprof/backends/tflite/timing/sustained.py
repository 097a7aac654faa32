"""Has the agent call the model that it has open, for a sustained run."""

from dataclasses import dataclass

from jaxprof.backends.protocol import Progress
from jaxprof.backends.sustained import CpuReadings, SustainedLog, Window
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.faults import AgentFault, FaultKind
from jaxprof.hosts.replies import SensorReading
from jaxprof.results.sampling import Sampling, Schedule


@dataclass(frozen=True)
class _Event:
    window: Window
    readings: list[SensorReading]


def sustain(
    agent: Agent, schedule: Schedule, sampling: Sampling, log: SustainedLog, progress: Progress
) -> None:
    """Each window goes into `log` as it comes, so a fault loses only the last."""
    sensors = CpuReadings()

    def keep(event: _Event) -> None:
        log.add(event.window, map(sensors.of, event.readings))
        progress(*log.progress)

    progress(*log.progress)
    warm_calls, warm_s = sampling.warm_limits()
    has_sensors = agent.ask(
        "sustain",
        bool,
        (_Event, keep),
        rate=schedule.rate,
        duration_s=schedule.duration_s,
        window_s=schedule.window_s,
        reads_power=sampling.assumed_watts is None,
        pace={"warm_calls": warm_calls, "warm_s": warm_s, "least_warm_s": 0},
    )
    if log.seconds < schedule.duration_s:
        raise AgentFault(FaultKind.GARBLED, "the sustained run lacks its end")
    if not has_sensors:
        log.no_sensors = "that needs Linux, and room for one more process"
