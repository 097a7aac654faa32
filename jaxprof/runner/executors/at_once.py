"""Waits for several machines at once, each in a thread."""

import queue
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from jaxprof.runner.executors.outcomes import Outcome, Outcomes
from jaxprof.workers.protocol import Progress

_STOPPING_S = 5.0
_REDRAW_S = 0.1


class RemoteRun(Protocol):
    """The cases of another machine."""

    def outcomes(self, progress: Progress) -> Iterable[Outcome]: ...

    def stop(self) -> None:
        """Called from another thread. `outcomes` then gives what it has, and ends."""


def at_once(runs: Sequence[RemoteRun], progress: Progress) -> Outcomes:
    """Each outcome comes as soon as it is there. After an interrupt, runs give what they have."""
    news: queue.Queue[Outcome | BaseException | None] = queue.Queue()  # None when a run has ended
    stages: dict[int, tuple[float, str]] = {}

    def work(number: int, run: RemoteRun) -> None:
        def note_stage(stage: str, done: float) -> None:
            stages[number] = done, stage

        try:
            for outcome in run.outcomes(note_stage):
                news.put(outcome)
        except (Exception, KeyboardInterrupt) as error:  # It is raised again in the main thread.
            news.put(error)
        stages.pop(number, None)
        news.put(None)

    threads = [threading.Thread(target=work, args=each, daemon=True) for each in enumerate(runs)]
    for thread in threads:
        thread.start()
    running = len(threads)
    try:
        while running:
            if known := list(stages.values()):
                done, stage = min(known)  # of the machine that is furthest behind
                progress(stage, done)
            try:
                item = news.get(timeout=_REDRAW_S)
            except queue.Empty:
                continue
            if item is None:
                running -= 1
            elif isinstance(item, Outcome):
                yield item
            else:
                raise item
    except KeyboardInterrupt as interrupt:
        for run in runs:
            run.stop()
        for thread in threads:
            thread.join(_STOPPING_S)
        for left in list(news.queue):
            if isinstance(left, Outcome) and left.case:
                yield replace(left, failure=interrupt if left.failure else None)
        raise
