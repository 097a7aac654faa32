"""A worker's sustained run as it goes, which is kept if the worker or the link to it is lost."""

from dataclasses import replace

from jaxprof.backends.sustained import Interim, SustainedLog
from jaxprof.errors import JaxprofError
from jaxprof.runner.executors.outcomes import Outcome


class InterimCase:
    def __init__(self, first: Outcome) -> None:
        """`first` has the case as it was before the run."""
        schedule = first.spec.measuring.schedule
        assert schedule and first.case
        self.spec, self._first, self._case = first.spec, first, first.case
        self._log = SustainedLog(schedule, str(first.case.platform).upper())
        self._is_sound = True

    def add(self, interim: Interim) -> None:
        """Nothing is added after a window that makes no sense."""
        if interim.window and self._is_sound:
            try:
                self._log.add(interim.window, interim.readings)
            except ValueError:
                self._is_sound = False

    def cut_short(self, failure: JaxprofError | KeyboardInterrupt) -> Outcome:
        return replace(self._first, case=self._log.added_to(self._case), failure=failure)
