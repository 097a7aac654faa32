"""The command's part of a capture: finds a running job in the log folder, and asks its processes.

Each wait is timed by this machine's clock alone.
"""

import resource
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxprof.errors import JaxprofError, RequestError, RunError, first_few
from jaxprof.interrupts import postponing_interrupts
from jaxprof.job.capturing.mailbox import Mailbox, is_mine, new_token
from jaxprof.job.capturing.messages import Answer, Request, Stage
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore, join_parts

ANSWER_S = 10.0  # A supervisor answers within a second, unless its file system is slow.
# By default, a job may make no call for this long, or for this many of its steps.
_PATIENCE_S, _PATIENCE_STEPS = 20.0, 5
_POLL_S, _RENEWAL_S = 0.1, 2.0
_WHICH_JOBS = (
    "A job can be captured if `jaxprof run` started it without --no-save, from a few seconds "
    "after it first calls JAX. Name another folder with --logdir."
)


@dataclass
class _Asked:
    """One process of a job, and what was last heard of it."""

    mailbox: Mailbox
    token: str
    answer: Answer | None = None
    heard_s: float = field(default_factory=time.monotonic)
    moved_s: float = field(default_factory=time.monotonic)
    renewed_s: float = field(default_factory=time.monotonic)
    polled_s: float = 0.0
    has_ended: bool = False

    @property
    def is_silent(self) -> bool:
        return not self.is_answered and self.polled_s - self.heard_s > ANSWER_S

    @property
    def is_answered(self) -> bool:
        return self.answer is not None and self.answer.stage.is_final

    def poll(self) -> None:
        now, last = time.monotonic(), self.answer
        if now - self.renewed_s > _RENEWAL_S:
            self.renewed_s = now
            with suppress(OSError):
                self.mailbox.renew(self.token)
        if self.is_answered:
            return
        self.polled_s = now
        is_open = self.mailbox.is_open()
        answer = self.mailbox.read_answer(self.token)
        if answer and answer != last:
            self.answer, self.heard_s = answer, now
            if not last or (answer.stage, answer.progress) != (last.stage, last.progress):
                self.moved_s = now
        self.has_ended = not (is_open or self.is_answered)


@contextmanager
def _asking(folder: Path, request: Request) -> Iterator[_Asked]:
    """Withdraws the request at the end, whatever happens."""
    try:
        mailbox = Mailbox(folder)
    except OSError as error:
        raise _cannot_ask(folder, error) from error
    asked = _Asked(mailbox, new_token())
    try:
        try:
            mailbox.write_request(asked.token, request)
        except OSError as error:
            raise _cannot_ask(folder, error) from error
        yield asked
    finally:
        with postponing_interrupts(), closing(mailbox):
            mailbox.forget(asked.token)
            # So that no later capture waits for this mailbox. A live job makes another.
            if asked.is_silent or (asked.has_ended and not asked.answer):
                mailbox.clear()


def _cannot_ask(folder: Path, error: OSError) -> JaxprofError:
    if isinstance(error, FileNotFoundError):
        return _has_ended(folder.parent.name)
    fix = "Check the log folder's space and permissions."
    return RunError(f"Cannot write to {folder}: {error.strerror}.", fix)


def _allow_open_folders(count: int) -> None:
    """A job may have more processes than this one may have open files by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 2 * count:
        with suppress(ValueError, OSError):
            wanted = soft + count if hard < 0 else min(soft + count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _has_ended(job: str) -> RequestError:
    return RequestError(
        f"Job {job} is not running: it has ended, or was killed.",
        f"`jaxprof show {job}` prints what it saved.",
    )


def find_job(store: RunStore, run: str | None) -> str:
    """The ID of the job that `run` names, or else of this user's one running job."""
    if run is None:
        return _only_running_job(store)
    profile = store.load(run)
    if not profile.job:
        raise RequestError(f"{run} is not a job of `jaxprof run`.", _WHICH_JOBS)
    capture = profile.job[0].capture
    job = str(capture.job if capture else profile.id)
    if not store.folder(job).is_dir():
        raise RequestError(f"Job {job} is not in {store.logdir}.", "Give its --logdir.")
    if not (mailboxes := store.mailboxes(job)):
        raise _has_ended(job)
    if not all(map(is_mine, mailboxes)):
        raise RequestError(f"Job {job} is another user's.", "Only a job's owner can capture it.")
    return job


def _only_running_job(store: RunStore) -> str:
    everyones = store.mailboxes()
    mine = [each for each in everyones if is_mine(each)]
    jobs = sorted({each.parent.name for each in mine})
    if len(jobs) > 1:
        jobs = _jobs_that_answer(mine)
    if len(jobs) > 1:
        lines = "".join(f"\n  {job}  {_describe(store, job)}" for job in jobs)
        raise RequestError(
            f"{len(jobs)} jobs are running in {store.logdir}:{lines}",
            f"Name one, as in: jaxprof capture {jobs[-1]}",
        )
    if jobs:
        return jobs[0]
    if len(mine) < len(everyones):
        cause = f"No job of yours is running in {store.logdir}."
        raise RequestError(cause, "Only a job's owner can capture it.")
    raise RequestError(f"No job is running in {store.logdir}.", _WHICH_JOBS)


def _jobs_that_answer(mailboxes: Sequence[Path]) -> list[str]:
    """A job that was killed together with its supervisor has left its mailboxes."""
    _allow_open_folders(len(mailboxes))
    with ExitStack() as stack:
        probes = []
        for folder in mailboxes:
            with suppress(RequestError):  # The job has just ended.
                probes.append(stack.enter_context(_asking(folder, Request(is_probe=True))))
        while not all(x.is_answered or x.has_ended or x.is_silent for x in probes):
            time.sleep(_POLL_S)
            for each in probes:
                each.poll()
        return sorted({each.mailbox.folder.parent.name for each in probes if each.is_answered})


def _describe(store: RunStore, job: str) -> str:
    try:
        profile = store.read(job)
    except RequestError:
        return ""
    return " ".join((profile.command or [profile.model])[1:])


def capture_job(
    store: RunStore,
    job: str,
    steps: int | None,
    wait_s: float | None,
    on_progress: Callable[[Stage], None],
) -> tuple[Profile, list[str]]:
    """Returns the capture, and why any of the job's processes has no part in it."""
    with ExitStack() as stack:
        folders = store.mailboxes(job)
        _allow_open_folders(len(folders))
        asked = [stack.enter_context(_asking(each, Request(steps))) for each in folders]
        if not asked:
            raise _has_ended(job)
        while waiting := [x for x in asked if not (x.is_answered or x.has_ended or x.is_silent)]:
            on_progress(min((_stage_of(each) for each in waiting), key=list(Stage).index))
            time.sleep(_POLL_S)
            for each in asked:
                each.poll()
            _check_progress(job, asked, wait_s)
        problems = [problem for each in asked if (problem := _problem_of(job, each, len(asked)))]
        if len(problems) == len(asked):
            raise problems[0]
        parts = [_part_of(each) for each in asked if _stage_of(each) is Stage.DONE]
        return replace(join_parts(parts), id=None), [each.cause for each in problems]


def _stage_of(asked: _Asked) -> Stage:
    return asked.answer.stage if asked.answer else Stage.ASKED


def _check_progress(job: str, asked: Sequence[_Asked], wait_s: float | None) -> None:
    if any(_stage_of(each) is Stage.BUSY for each in asked):
        raise RunError(f"Another capture of job {job} is under way.", "Try again when it ends.")
    waiting = [each for each in asked if each.answer and not (each.is_answered or each.is_silent)]
    if not waiting:
        return
    answers = [each.answer for each in waiting if each.answer]
    patience_s = wait_s or max(_PATIENCE_S, *(_PATIENCE_STEPS * x.step_s for x in answers))
    # While jaxprof works in one process, the others wait for it in their collectives.
    if time.monotonic() - max(each.moved_s for each in asked) > patience_s:
        raise RunError(
            f"Job {job} has called no jitted function for {patience_s:.3g} s. "
            + _what_it_does(waiting, len(asked)),
            "The capture was cancelled. To wait longer, give --wait, as in --wait 10m.",
        )


def _what_it_does(waiting: Sequence[_Asked], processes: int) -> str:
    by_activity: dict[str, list[str]] = {}
    for each in waiting:
        doing = each.answer and each.answer.doing
        unknown = "not answering, as when it is stopped or a library holds Python's GIL"
        by_activity.setdefault(doing or unknown, []).append(_process_of(each))
    if processes == 1:
        return f"It is {next(iter(by_activity))}."
    return " ".join(
        f"Process {own[0]} is {doing}."
        if len(own) == 1
        else f"Processes {first_few(own)} are {doing}."
        for doing, own in by_activity.items()
    )


def _process_of(asked: _Asked) -> str:
    return asked.mailbox.folder.name.rpartition("-")[2]


def _problem_of(job: str, asked: _Asked, processes: int) -> JaxprofError | None:
    who = f"Process {_process_of(asked)} of job {job}" if processes > 1 else f"Job {job}"
    saved = f"`jaxprof show {job}` prints what it saved."
    if asked.answer and asked.is_answered:
        failure = asked.answer.failure
        return RunError(f"{who} was not captured. {failure}") if failure else None
    if asked.has_ended:
        return RunError(f"{who} ended before the capture was complete.", saved)
    cause = f"{who} has not answered for {ANSWER_S:g} s, so it was killed or is suspended."
    return RunError(cause, saved)


def _part_of(asked: _Asked) -> Profile:
    try:
        return asked.mailbox.read_part(asked.token)
    except OSError as error:
        cause = f"Cannot read the capture in {asked.mailbox.folder}: {error.strerror}."
        raise RunError(cause, "Try again.") from error
