"""Sustained runs through the real loop and log, on a clock that only calls and sleeps move."""

from types import SimpleNamespace
from unittest import mock

from jaxprof.agent_code import pacing
from jaxprof.backends.sustained import Reading, SustainedLog, Window
from jaxprof.results.file_format.records import decode
from jaxprof.results.sampling import Schedule


def log_of(seconds_of_call, rate, duration_s, sensors=None):
    """`seconds_of_call` and `sensors` take the time. A call that raises ends the run."""
    schedule, now = Schedule(rate, duration_s), [0.0]
    log = SustainedLog(schedule, "CPU")

    def sleep(seconds):
        now[0] += seconds

    def keep(window, slack_s):
        times = [window["start_s"], window["end_s"]][bool(window["start_s"]) :]
        log.add(decode(Window, window), map(sensors, times) if sensors else ())

    with mock.patch.object(
        pacing, "time", SimpleNamespace(sleep=sleep, perf_counter=lambda: now[0])
    ):
        try:
            pacing.Pacer(rate, duration_s, schedule.window_s).run(
                lambda: sleep(seconds_of_call(now[0])), keep
            )
        except KeyboardInterrupt:
            return log
    return log


def heating(throttles_at_s):
    def read(at_s):
        is_hot = at_s >= throttles_at_s
        return Reading(
            at_s=at_s,
            clock_mhz=700 if is_hot else 1400,
            temperature_c=40 + 45 * min(at_s / throttles_at_s, 1),
            watts=4.5 if is_hot else 7.25,
            memory_bytes=80_000_000,
            slowed_by=["thermal throttling"] if is_hot else [],
            power_source="VDD_IN",
        )

    return read
