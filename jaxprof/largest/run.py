"""Runs a search where its cases would run, and then gives the case that it found."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from jaxprof.backends.protocol import CaseSpec
from jaxprof.errors import JaxprofError, RequestError, RunError
from jaxprof.largest.prober import search_here
from jaxprof.largest.scales import with_value
from jaxprof.reports.tables import largest_facts
from jaxprof.reports.terminal.messages import progress_bar, say
from jaxprof.request import Request
from jaxprof.results.largest import Ending, Largest
from jaxprof.results.profile import Profile
from jaxprof.results.resources import Chip
from jaxprof.results.store import RunStore, id_for_now
from jaxprof.runner.collecting import RunResult
from jaxprof.runner.executors.tasks import task_for
from jaxprof.runner.plan import plan
from jaxprof.runner.run import run, summarise
from jaxprof.workers.places.local import HERE
from jaxprof.workers.protocol import Failure, Lost, Progress, Site

_OnNews = Callable[[Largest], None]


class NothingFits(JaxprofError):
    """Even the smallest value misses the limit."""

    exit_code = 1


def summarise_largest(request: Request, goal: Largest, chip: Chip | None) -> Profile:
    """Raises JaxprofError if there is no answer."""
    spec, news = _only_case(request), [goal]
    with _saying_what_is_known(news), progress_bar() as progress:
        search_here(spec, goal, progress, news.append)
    request = _request_for_answer(request, news[-1])
    with _saying_what_is_known(news):
        return replace(summarise(request, compiles=True, chip=chip), largest=news[-1])


def run_largest(request: Request, goal: Largest, store: RunStore, saves: bool) -> RunResult:
    """Raises JaxprofError if there is no answer, or if nothing of its case could be measured."""
    spec, news = _only_case(request), [goal]
    if saves:
        store.check_writable()
    with _saying_what_is_known(news), progress_bar() as progress:
        # With --repeat, this process must hold none of a GPU's memory.
        if spec.on == HERE and spec.measuring.repeat == 1:
            search_here(spec, goal, progress, news.append)
        else:
            _search_in_place(request, spec, goal, store, progress, news.append)
    request = _request_for_answer(request, news[-1])
    with _saying_what_is_known(news):
        result = run(request, store, saves)
    profile, failure = replace(result.profile, largest=news[-1]), result.failure
    try:
        if saves and profile.id:
            store.save(profile)
    except JaxprofError as error:
        failure = failure or error
    return replace(result, profile=profile, failure=failure)


def _only_case(request: Request) -> CaseSpec:
    specs = plan(request)
    if len(specs) > 1:  # Lists have been refused already.
        raise RequestError(
            "--largest runs a single search, and the file has several signatures.",
            "Choose one with --method.",
        )
    return specs[0]


def _request_for_answer(request: Request, found: Largest) -> Request:
    if found.value is None:
        raise NothingFits(*largest_facts.why_no_answer(found))
    if found.ending is Ending.NO_GROWTH:
        raise RequestError(*largest_facts.why_no_answer(found))
    return with_value(request, found.name, found.value)


@contextmanager
def _saying_what_is_known(news: Sequence[Largest]) -> Iterator[None]:
    """An error or an interrupt must not lose what the search has found."""
    try:
        yield
    except (JaxprofError, KeyboardInterrupt):
        if (found := news[-1]).tried:
            label = "so far" if found.ending is Ending.UNFINISHED else "largest"
            say(label, largest_facts.answer(found))
        raise


def _search_in_place(
    request: Request,
    spec: CaseSpec,
    goal: Largest,
    store: RunStore,
    progress: Progress,
    on_news: _OnNews,
) -> None:
    """One task has the whole search, so that one machine judges every value."""
    folder, latest = store.jobs_folder(id_for_now()), goal
    task = task_for([spec], partial(_search_at_site, goal), Largest, name="largest")
    place = spec.on.open(request.setup(folder, can_be_resumed=False))
    loss = None
    try:
        for _, reply in place.run([task], progress):
            if isinstance(reply, Failure):
                raise place.explain(reply)
            if isinstance(reply, Lost):
                loss = reply
            else:
                on_news(latest := reply)
    finally:
        place.stop()
        if not loss:  # A lost job's log is in the folder.
            store.remove_jobs_folder(folder)
    if latest.ending is Ending.UNFINISHED:
        loss = loss or Lost(f"{spec.on.label} sent no result")
        raise RunError(f"The search was cut short: {loss.reason}.", loss.fix or "Run it again.")


def _search_at_site(
    goal: Largest, specs: Sequence[CaseSpec], site: Site, send: _OnNews, progress: Progress
) -> None:
    search_here(specs[0], goal, progress, send)
