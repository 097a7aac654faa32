"""Measures on other machines, all at once, each in a thread that waits on the line to its agent."""

import queue
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from jaxprof.backends.protocol import Backend, CaseSpec, Progress
from jaxprof.results.sampling import Sampling
from jaxprof.runner.executors.protocol import Outcome, Outcomes
from jaxprof.runner.executors.sweep import by_device, sweep

_LAST_WORDS_S = 5.0
_REDRAW_S = 0.1


@dataclass
class _Line:
    backend: Backend
    specs: list[CaseSpec]
    outcomes: queue.Queue[Outcome | Exception | None] = field(default_factory=queue.Queue)
    stage: tuple[float, str] | None = None  # None before it starts, and when it is done

    def work(self, sampling: Sampling) -> None:
        def progress(stage: str, done: float) -> None:
            self.stage = done, f"{self.specs[0].device}: {stage}"

        try:
            for outcome in sweep(self.backend, self.specs, sampling, progress):
                self.outcomes.put(outcome)
        except Exception as error:  # It is raised again in the main thread.
            self.outcomes.put(error)
        self.stage = None
        self.outcomes.put(None)


@dataclass(frozen=True)
class AgentLines:
    backends: Mapping[str, Backend]  # by runtime, connected and with their cases checked
    sampling: Sampling
    progress: Progress

    def run(self, specs: Sequence[CaseSpec]) -> Outcomes:
        """In the order of the devices. After an interrupt, each gives what it has."""
        lines = [_Line(self.backends[own[0].runtime], own) for own in by_device(specs)]
        threads = [
            threading.Thread(target=x.work, args=[self.sampling], daemon=True) for x in lines
        ]
        for thread in threads:
            thread.start()
        try:
            for line in lines:
                while outcome := self._next_of(line, lines):
                    yield outcome
        except KeyboardInterrupt as interrupt:
            for line in lines:
                line.backend.disconnect(line.specs[0])
            for line, thread in zip(lines, threads, strict=True):
                thread.join(_LAST_WORDS_S)
                for left in list(line.outcomes.queue):
                    if isinstance(left, Outcome):
                        yield replace(left, failure=interrupt)
            raise

    def _next_of(self, line: _Line, lines: Sequence[_Line]) -> Outcome | None:
        while True:
            if stages := list(filter(None, (each.stage for each in lines))):
                done, stage = min(stages)  # The one that is furthest behind.
                self.progress(stage, done)
            with suppress(queue.Empty):
                news = line.outcomes.get(timeout=_REDRAW_S)
                if isinstance(news, Exception):
                    raise news
                return news
