"""Runs a request: checks all of it first, then measures each case and saves as it goes."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from jaxprof.errors import JaxprofError, RequestError, plural
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.ssh import Ssh
from jaxprof.hosts.target import Target
from jaxprof.request import Request
from jaxprof.results.machine import machine_facts, usable_cores, versions_in_use
from jaxprof.results.profile import Case, Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.collecting import Outcome, Results
from jaxprof.runner.subject import loaded, require_edge_extra

if TYPE_CHECKING:
    from jaxprof.backends.tflite.device import Job
    from jaxprof.backends.xla.devices import Device
    from jaxprof.backends.xla.rounds import Progress


def summarise(request: Request) -> Profile:
    if request.tflite_file and (request.batch or request.size or request.input_texts):
        raise RequestError(
            "A .tflite file's shapes at other inputs are known only once it has run.",
            "Drop --input, --batch and --size, or use `jaxprof layers`.",
        )
    with loaded(request) as subject:
        return _profile(request, subject.name, subject.static_cases())


def run(request: Request, store: RunStore | None, progress: "Progress") -> Outcome:
    if store:
        store.check_writable()
    devices = _devices(request)
    on_xla = [device for device in devices if not isinstance(device, Target)]
    results = Results(store, request.power, [device.label for device in devices])
    with ExitStack() as open_things:
        if request.tflite_file:  # It is quicker to check than a connection.
            subject = open_things.enter_context(loaded(request))
        agents = _connected(request, devices, results, open_things)
        if not (agents or on_xla):
            return results.outcome()
        if not request.tflite_file:
            progress("Tracing", 0.0)
            subject = open_things.enter_context(loaded(request, on_xla and on_xla[0].jax_device))
        jobs: list[Job | Case] = []
        if agents:
            from jaxprof.runner.executors.agent_lines import jobs_for

            jobs = open_things.enter_context(jobs_for(subject.deployables(request, progress)))
        threads = len(request.thread_counts()) or 1
        on_each = [threads if device.platform == "cpu" else 1 for device in on_xla]
        results.start(
            _profile(request, subject.name, []),
            sum(on_each) * len(subject.variants) + len(agents) * len(jobs) * threads,
        )
        xla = None
        if on_xla:
            from jaxprof.backends.xla.backend import XlaCases

            xla = XlaCases(on_xla, subject.variants, request, progress)
        try:
            for device in devices:
                if not isinstance(device, Target):
                    assert xla
                    _collect(xla.on(device), results)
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
            from jaxprof.backends.xla.devices import find_device

            found.append(find_device(text))
    if counts := request.thread_counts():
        _check_threads(max(counts), found)
    return list(dict.fromkeys(found))


def _check_threads(most: int, devices: "Sequence[Device | Target]") -> None:
    platforms = {"tflite" if isinstance(each, Target) else each.platform for each in devices}
    if not platforms & {"cpu", "tflite"}:
        raise RequestError("--threads is for a CPU or for TFLite.", "Drop it, or add --device cpu.")
    if "cpu" in platforms and most > usable_cores():
        raise RequestError(
            f"XLA cannot have {most} threads on {plural(usable_cores(), 'core')}.",
            f"Pass --threads {usable_cores()} or fewer.",
        )


def _connected(
    request: Request,
    devices: "Sequence[Device | Target]",
    results: Results,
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


def _collect(cases: Iterator[tuple[Case, bool]], results: Results) -> None:
    try:
        for case, is_interrupted in cases:
            results.add([case], KeyboardInterrupt() if is_interrupted else None)
            if is_interrupted:
                raise KeyboardInterrupt
    except JaxprofError as failure:
        results.fail(failure)


def _visit(
    agents: list[Agent],
    jobs: "list[Job | Case]",
    request: Request,
    results: Results,
    progress: "Progress",
) -> None:
    from jaxprof.runner.executors.agent_lines import visit_all

    for visit in visit_all(agents, jobs, request, progress):
        if not (
            visit.failure is None or isinstance(visit.failure, (JaxprofError, KeyboardInterrupt))
        ):
            raise visit.failure
        results.add(visit.cases, visit.failure)
    if results.interrupt:
        raise KeyboardInterrupt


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
