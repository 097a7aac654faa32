"""Runs a request: checks all of it first, then measures each case and saves as it goes."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from jaxprof.errors import JaxprofError, RequestError
from jaxprof.remote.agent import Agent
from jaxprof.remote.ssh import Ssh
from jaxprof.remote.target import Target
from jaxprof.results.machine import machine_facts, versions_in_use
from jaxprof.results.profile import Case, Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.request import Request
from jaxprof.runner.saving import save
from jaxprof.runner.subject import Subject, loaded, require_edge_extra

if TYPE_CHECKING:
    from jaxprof.runner.edge import Job
    from jaxprof.xla.devices import Device

Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Outcome:
    """A run, and what cut it short if anything did. A failure before any result is raised."""

    profile: Profile
    failure: JaxprofError | KeyboardInterrupt | None = None


def summarise(request: Request) -> Profile:
    if request.tflite_file and (request.batch or request.size or request.input_texts):
        raise RequestError(
            "A .tflite file's shapes at other inputs are known only once it has run.",
            "Drop --input, --batch and --size, or use `jaxprof layers`.",
        )
    with loaded(request) as subject:
        return _profile(request, subject.name, subject.static_cases())


def run(request: Request, store: RunStore | None, progress: Progress) -> Outcome:
    if store:
        store.check_writable()
    devices = _devices(request)
    on_xla = [device for device in devices if not isinstance(device, Target)]
    results = _Results(store)
    with ExitStack() as open_things:
        if request.tflite_file:  # It is quicker to check than a connection.
            subject = open_things.enter_context(loaded(request))
        agents = _connected(request, devices, results, open_things)
        if not (agents or on_xla):
            return results.outcome()
        if not request.tflite_file:
            progress("Tracing", 0.0)
            subject = open_things.enter_context(loaded(request, on_xla and on_xla[0].jax_device))
        jobs: list[Job] = []
        if agents:
            from jaxprof.runner.edge import jobs_for

            jobs = open_things.enter_context(jobs_for(subject.deployables(request, progress)))
        per_agent = len(jobs) * len(request.edge.thread_counts())
        results.start(
            _profile(request, subject.name, []),
            len(on_xla) * len(subject.variants) + len(agents) * per_agent,
        )
        try:
            for device in devices:
                if not isinstance(device, Target):
                    _measure_on_xla(device, subject, request, results, progress)
                elif device in agents:
                    # This machine is measured while it does nothing else, and boards all at once.
                    together = [t for t in agents if bool(t.host) == bool(device.host)]
                    _visit([agents.pop(t) for t in together], jobs, request, results, progress)
        except KeyboardInterrupt as interrupt:
            results.fail(interrupt)
    return results.outcome()


def _devices(request: Request) -> "list[Device | Target]":
    found: list[Device | Target] = []
    for text in request.devices:
        if target := request.target_of(text):
            require_edge_extra()
            found.append(target)
        else:
            from jaxprof.xla.devices import find_device

            found.append(find_device(text))
    return list(dict.fromkeys(found))


def _connected(
    request: Request,
    devices: "Sequence[Device | Target]",
    results: "_Results",
    open_things: ExitStack,
) -> dict[Target, Agent]:
    """One after another, since ssh may ask for a password, and before any long conversion."""
    ssh = Ssh.of(request.edge.ssh_config, request.edge.board_python)
    agents = {}
    for target in devices:
        if isinstance(target, Target):
            try:
                agents[target] = Agent(target, ssh)
                open_things.callback(agents[target].close)
            except JaxprofError as failure:
                results.fail(failure)
    return agents


def _measure_on_xla(
    device: "Device", subject: Subject, request: Request, results: "_Results", progress: Progress
) -> None:
    from jaxprof.runner.on_xla import cases_on

    try:
        for case, is_interrupted in cases_on(device, subject.variants, request, progress):
            results.add([case], KeyboardInterrupt() if is_interrupted else None)
            if is_interrupted:
                raise KeyboardInterrupt
    except JaxprofError as failure:
        results.fail(failure)


def _visit(
    agents: list[Agent],
    jobs: "list[Job]",
    request: Request,
    results: "_Results",
    progress: Progress,
) -> None:
    from jaxprof.runner.edge import visit_all

    for visit in visit_all(agents, jobs, request.edge, request.sampling, progress):
        if not (
            visit.failure is None or isinstance(visit.failure, (JaxprofError, KeyboardInterrupt))
        ):
            raise visit.failure
        results.add(visit.cases, visit.failure)
    if results.interrupt:
        raise KeyboardInterrupt


@dataclass
class _Results:
    store: RunStore | None
    profile: Profile | None = None
    planned: int = 0
    errors: list[JaxprofError] = field(default_factory=list)
    interrupt: KeyboardInterrupt | None = None

    def start(self, profile: Profile, planned: int) -> None:
        self.profile, self.planned = profile, planned

    def fail(self, failure: JaxprofError | KeyboardInterrupt) -> None:
        if isinstance(failure, KeyboardInterrupt):
            self.interrupt = failure
        else:
            self.errors.append(failure)

    def add(self, more: Sequence[Case], failure: JaxprofError | KeyboardInterrupt | None) -> None:
        assert self.profile
        if failure:
            self.fail(failure)
        if more:
            cases = [*self.profile.cases, *more]
            partial = bool(self.errors or self.interrupt) or len(cases) < self.planned
            self.profile = replace(self.profile, cases=cases, partial=partial)
            try:
                self.profile = save(self.store, self.profile) if self.store else self.profile
            except JaxprofError as error:
                self.errors.append(error)
                self.store = None

    def outcome(self) -> Outcome:
        failure = self.interrupt or (_as_one(self.errors) if self.errors else None)
        if self.profile and self.profile.cases:
            if isinstance(failure, JaxprofError):
                failure.profile = self.profile
            return Outcome(self.profile, failure)
        assert failure
        raise failure


def _as_one(errors: Sequence[JaxprofError]) -> JaxprofError:
    """The gravest, which carries the others."""
    gravest = max(reversed(errors), key=lambda error: error.exit_code)
    for error in errors:
        if error is not gravest:
            gravest.others.append(error)
            gravest.add_note(f"Also: {error}")
    return gravest


def _profile(request: Request, model: str, cases: list[Case]) -> Profile:
    settings, jax = request.settings(), sys.modules.get("jax")
    if precision := jax and jax.config.values["jax_default_matmul_precision"]:
        settings["matmul_precision"] = str(precision)
    return Profile(
        model,
        cases,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=request.command,
        settings=settings,
        versions=versions_in_use(),
        machine=machine_facts(),
    )
