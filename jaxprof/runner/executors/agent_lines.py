"""Measures TFLite models on several machines at once. One that fails costs the others nothing."""

import queue
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.device import Job, Visitor
from jaxprof.backends.tflite.timing.agent_files import write_plan
from jaxprof.errors import RunError
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.board_setup import File
from jaxprof.request import Request
from jaxprof.results.profile import Case


@dataclass(frozen=True)
class Visit:
    """What one machine has given since it was last asked."""

    cases: list[Case]
    failure: BaseException | None = None


@contextmanager
def jobs_for(deployables: Sequence[Deployable | Case]) -> Iterator[list[Job | Case]]:
    with tempfile.TemporaryDirectory(prefix="jaxprof-") as root:
        jobs: list[Job | Case] = []
        for deployable in deployables:
            if isinstance(deployable, Case):
                jobs.append(deployable)
                continue
            known = deployable.conversion.digests if deployable.conversion else {}
            try:
                paths = write_plan(deployable, Path(tempfile.mkdtemp(dir=root)))
            except OSError as error:
                cause = f"Cannot write to the temporary folder: {error.strerror}."
                raise RunError(cause, "Make room, or set TMPDIR to another.") from error
            files = {
                name: File(path, known[path.name]) if path.name in known else File.at(path)
                for name, path in paths.items()
            }
            jobs.append(Job(deployable, files))
        yield jobs


def visit_all(
    agents: Sequence[Agent],
    jobs: Sequence[Job | Case],
    request: Request,
    progress: Callable[[str, float], None],
) -> Iterator[Visit]:
    """Yields cases as they finish, in the agents' order. After Ctrl-C, each gives what it has."""
    news: queue.Queue[tuple[Agent, str, float] | None] = queue.Queue()
    visitors = [Visitor(agent, request, news.put) for agent in agents]
    threads = [threading.Thread(target=each.run, args=[jobs], daemon=True) for each in visitors]
    stages: dict[Agent, tuple[float, str]] = {}
    for thread in threads:
        thread.start()
    finished = 0
    try:
        while finished < len(visitors):
            visitor = visitors[finished]
            if visitor.is_done:
                finished += 1
                yield Visit(visitor.take_cases(), visitor.failure)
            elif cases := visitor.take_cases():
                yield Visit(cases)
                visitor.saved.set()
            elif update := news.get():
                agent, stage, done = update
                stages[agent] = done, f"{agent.target.label}: {stage}"
                going = [stages[v.agent] for v in visitors if v.agent in stages and not v.is_done]
                if going:  # The one that is furthest behind.
                    progress(min(going)[1], min(going)[0])
    except KeyboardInterrupt as interrupt:
        for visitor in visitors:
            visitor.agent.close()
        for visitor, thread in list(zip(visitors, threads, strict=True))[finished:]:
            thread.join(5)
            yield Visit(visitor.take_cases(), interrupt)
