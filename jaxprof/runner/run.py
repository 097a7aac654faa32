"""Runs a request: checks all of it first, then measures each case and saves as it goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import jax

from jaxprof.errors import JaxprofError, RunError, first_line
from jaxprof.results.machine import machine_facts, versions_in_use
from jaxprof.results.profile import Case, Notice, Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.cases import measured_case, static_case
from jaxprof.runner.prepare import prepare
from jaxprof.runner.request import Request
from jaxprof.runner.saving import save
from jaxprof.sources.spec import import_path
from jaxprof.xla.devices import Device, find_device, has_nvidia_driver, how_to_get, start_backends
from jaxprof.xla.rounds import Progress, measure
from jaxprof.results.sampling import Sampling


@dataclass(frozen=True)
class Outcome:
    """A run, and what cut it short if anything did. A failure before any result is raised."""

    profile: Profile
    failure: JaxprofError | KeyboardInterrupt | None = None


def summarise(request: Request) -> Profile:
    start_backends()
    with import_path(request.model):
        variants = prepare(request)
    return _profile(request, variants[0].name, [static_case(prepared) for prepared in variants])


def run(request: Request, store: RunStore | None, progress: Progress) -> Outcome:
    if store:
        store.check_writable()
    devices = list(dict.fromkeys(find_device(text) for text in request.devices))
    with import_path(request.model):
        progress("Tracing", 0.0)
        with jax.default_device(devices[0].jax_device):
            variants = prepare(request)
        profile = _profile(request, variants[0].name, [])
        plan = [(device, prepared) for device in devices for prepared in variants]
        sampling = Sampling(request.runs, request.warmup, request.alone, request.in_model)
        try:
            for device, prepared in plan:
                with _running_on(device):
                    found = measure(prepared.graph, prepared.loaders(), device, sampling, progress)
                case = measured_case(prepared, device, found)
                case = replace(case, warnings=[*_idle_gpu(request, device), *case.warnings])
                cases = [*profile.cases, case]
                partial = found.interrupted or len(cases) < len(plan)
                profile = replace(profile, cases=cases, partial=partial)
                if store:
                    profile = save(store, profile)
                if found.interrupted:
                    raise KeyboardInterrupt
        except (JaxprofError, KeyboardInterrupt) as failure:
            if not profile.cases:
                raise
            return Outcome(profile, failure)
    return Outcome(profile)


def _profile(request: Request, model: str, cases: list[Case]) -> Profile:
    settings = request.settings()
    if precision := jax.config.values["jax_default_matmul_precision"]:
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


@contextmanager
def _running_on(device: Device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, ValueError, NotImplementedError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise RunError(
                f"Out of memory on {device.label}: {first_line(error)}",
                "Lower --batch or --size, or try --dtype bfloat16.",
            ) from error
        raise RunError(
            f"The model failed on {device.label}: {first_line(error)}",
            "Check that it runs under jax.jit on that one device.",
        ) from error


def _idle_gpu(request: Request, device: Device) -> Iterator[Notice]:
    if list(request.devices) == ["auto"] and device.platform == "cpu" and has_nvidia_driver():
        message = "This ran on the CPU: the machine has an NVIDIA driver, but JAX finds no GPU."
        yield Notice("gpu-unused", message, how_to_get("gpu"))
