"""`tune --on`: the whole search on a host, or its experiments spread over a cluster.

Each job has its own original, so a change is always timed beside it on one node.
"""

import pickle
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from jaxprof.backends.protocol import CaseSpec, Progress
from jaxprof.errors import JaxprofError, RunError
from jaxprof.reports.case_titles import unlike_machines
from jaxprof.request import Request
from jaxprof.results.decoding import decode
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore, id_for_now
from jaxprof.results.tuning import Tuning
from jaxprof.runner.serving import checked_request, on_this_node
from jaxprof.runner.travelling import Failure, request_text, to_text
from jaxprof.tuning.options import Limits
from jaxprof.tuning.search import Tried
from jaxprof.tuning.session import EXPERIMENTS, Part, ranked, searched

# Remat builds on what donation saved, so those two share a job.
_TOGETHER = ("donation", "remat")


@dataclass(frozen=True)
class _News:
    result: Tuning | None = None
    failure: Failure | None = None


def serve(job: Mapping[str, Any], send: Callable[[str], None], progress: Progress) -> None:
    """On the host. It sends the table whenever that grows, so that Ctrl-C can keep it."""

    def tell(result: Tuning) -> None:
        send(to_text(_News(result)))

    try:
        tell(searched(checked_request(job), Limits(**job["limits"]), Part(), progress, tell)[0])
    except JaxprofError as error:
        send(to_text(_News(failure=Failure.of(error))))


def over_ssh(
    request: Request, spec: CaseSpec, limits: Limits, store: RunStore, progress: Progress
) -> Tuning:
    from jaxprof.hosts.faults import AgentFault, explain
    from jaxprof.runner.executors.over_ssh import connected

    def job_of(model: Any) -> dict[str, Any]:
        return {"request": request_text(request, model, [spec]), "limits": asdict(limits)}

    def keep(document: Any) -> None:
        found = decode(_News, document)
        if found.failure:
            errors.append(found.failure.at(host.target.label))
        elif found.result and found.result.original.cases:
            results[:] = [found.result]
        else:
            raise ValueError("it has no run")

    results: list[Tuning] = []
    errors: list[JaxprofError] = []
    with closing(connected(str(spec.on), request)) as host:
        try:
            host.run(f"{__name__}:serve", job_of, keep, progress)
        except AgentFault as fault:
            errors.append(explain(host.target, fault))
        except KeyboardInterrupt:
            if not results:
                raise
    if not results:
        raise (
            errors[0] if errors else RunError(f"{host.target.label} sent no result.", "Try again.")
        )
    failure = errors[0].cause if errors and results[0].partial else None
    return _as_asked(replace(results[0], failure=failure), request, host.target.host)


def _as_asked(result: Tuning, request: Request, location: str | None) -> Tuning:
    def own(run: Profile) -> Profile:
        cases = [replace(case, location=location or case.location) for case in run.cases]
        settings = run.settings | request.settings()
        return replace(
            run, id=None, model=str(request.model.target), cases=cases, settings=settings
        )

    best = result.best and next((x for x in result.candidates if x == result.best), result.best)
    return replace(
        result, original=own(result.original), tuned=result.tuned and own(result.tuned), best=best
    )


def _in_job(job: Mapping[str, Any], limits: Limits, part: Part) -> bytes:
    """It is pickled, as submitit's own files in that folder are."""

    def located(run: Profile) -> Profile:
        return replace(run, cases=list(map(on_this_node, run.cases)))

    try:
        result, tried = searched(checked_request(job), limits, part, lambda *_: None)
    except JaxprofError as error:
        return pickle.dumps(Failure.of(error))
    result = replace(
        result, original=located(result.original), tuned=result.tuned and located(result.tuned)
    )
    return pickle.dumps((result, tried))


def on_slurm(
    request: Request, spec: CaseSpec, limits: Limits, store: RunStore, progress: Progress
) -> Tuning:
    from jaxprof.hosts.batch_jobs import Lost
    from jaxprof.runner.executors.on_slurm import job_of, jobs_for, shown, task_for

    place, folder = str(spec.on), store.jobs_folder(id_for_now())
    jobs, names = jobs_for(place, request, folder), EXPERIMENTS[spec.runtime]
    groups = [[x for x in names if x in _TOGETHER], *([x] for x in names if x not in _TOGETHER)]
    results: list[Tuning] = []
    tried: list[Tried] = []
    not_tried: list[str] = []
    lost: list[str] = []
    fixes: list[str] = []

    def run(parts: Mapping[str, Part]) -> None:
        work = partial(_in_job, job_of(request, [spec], folder), limits)
        tasks = [task_for(name, partial(work, part), spec) for name, part in parts.items()]
        for task, found in jobs.run(tasks, shown(place, progress)):
            if isinstance(found, Lost):
                lost.append(task.name.replace("_", " "))
                failed = "failed twice" if found.attempts > 1 else "failed"
                not_tried.append(f"{lost[-1]}: its job {failed} ({found.reason})")
                if found.fix:
                    fixes.append(found.fix)
                    not_tried[-1] += f". {found.fix.removesuffix('.')}"
            elif isinstance(content := pickle.loads(found), Failure):
                raise content.at("the nodes")
            else:
                results.append(content[0])
                tried.extend(content[1])
                not_tried.extend(content[0].not_tried)

    last, failure = None, None
    try:
        run({"-and-".join(group): Part(group, chooses=False) for group in groups if group})
        count, earlier = len(results), Part((), True, list(tried), list(not_tried))
        run({"combination": earlier} if results else {})
        last = results[-1] if len(results) > count else None
        failure = None if last else "The job that confirms the best change failed."
    except (KeyboardInterrupt, JaxprofError) as error:
        if not results:
            raise
        failure = error.cause if isinstance(error, JaxprofError) else None
    finally:
        jobs.stop()
        if not lost:
            store.remove_jobs_folder(folder)
    if not results:
        raise RunError(
            f"No job gave a result. For {not_tried[0]}.", "" if fixes else "Run it again."
        )
    last = last or replace(
        results[0], candidates=ranked(tried), not_tried=not_tried, partial=True, failure=failure
    )
    needed_s = max((x.suggested_time_s for x in results if x.suggested_time_s), default=None)
    last = replace(last, suggested_time_s=needed_s, lost_jobs=lost)
    if unlike_machines([each.original.cases[0] for each in results]):
        note = "one kind of machine: the jobs ran on several, so ranks may not hold on each"
        last = replace(last, not_tried=[*last.not_tried, note])
    return _as_asked(last, request, None)
