"""`jaxprof doctor`, for a board, a server, or TFLite here."""

import importlib.util
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

from jaxprof.backends.tflite.runtime import INSTALL_EDGE
from jaxprof.backends.tflite.timing.replies import Adapter, VulkanDevice
from jaxprof.backends.tflite.timing.runtime_setup import RuntimeSetup
from jaxprof.cli.checks import ABSENT, FAILED, OK, WARNING, Check
from jaxprof.errors import JaxprofError, RequestError, plural
from jaxprof.hosts import replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.board_state import board_of
from jaxprof.hosts.faults import AgentFault, explain
from jaxprof.hosts.ssh import Ssh
from jaxprof.hosts.target import Target
from jaxprof.reports import units
from jaxprof.reports.tables import deployment_facts

_ENOUGH_DISK = 200 * 10**6


def board_checks(target: Target, ssh: Ssh) -> Iterator[Check]:
    """Changes nothing there."""
    try:
        with closing(Agent(target, ssh)) as agent:
            yield from _checks(agent)
    except (AgentFault, JaxprofError) as fault:
        error = explain(target, fault) if isinstance(fault, AgentFault) else fault
        yield Check(target.label, FAILED, error.cause, error.fix)


def _checks(agent: Agent) -> Iterator[Check]:
    platform, target = agent.platform, agent.target
    found = agent.ask("describe", replies.Description)
    condition = agent.ask("condition", replies.Condition)
    board = board_of(platform, found, [condition])
    cores = f"{board.cpu or platform.machine}, {plural(found.cores or 0, 'core')}"
    yield Check(target.label, OK, "; ".join(filter(None, [found.model, cores, found.os])))
    glibc = f", glibc {platform.glibc}" if platform.glibc else ""
    yield Check("python", OK, f"{platform.python} on {platform.machine}{glibc}")

    jax = list(_jax(agent)) if target.host else []
    yield from jax

    setup = RuntimeSetup(agent, lambda stage: None)
    try:
        if runtime := setup.import_runtime(found, may_install=False):
            yield Check("runtime", OK, f"{runtime}, on the {deployment_facts.processor(board)}")
        else:
            yield Check(
                "runtime", ABSENT, "There is no TFLite runtime yet. The first run will set one up."
            )
        yield from (Check("runtime", WARNING, f"{reason}.") for reason in setup.rejected)
    except JaxprofError as error:
        yield Check(
            "runtime", WARNING if jax and jax[0].status == OK else FAILED, error.cause, error.fix
        )

    resources = agent.ask("resources", replies.Resources)
    yield Check(
        "memory", OK if resources.memory else ABSENT, f"{units.byte_count(resources.memory)} free"
    )
    if target.host:
        yield _disk(resources)
    if resources.is_busy:
        yield Check("turn", WARNING, "Another run is measuring there, so yours will wait.")
    heat = None if condition.temperature_c is None else f"{condition.temperature_c:.1f} °C"
    if state := "; ".join(filter(None, [*deployment_facts.speed_facts(board), heat])):
        yield Check("state", OK, state)
    if condition.slowed_by:
        detail = f"It is slowed by {', '.join(condition.slowed_by)}."
        yield Check("throttling", WARNING, detail, "Cool it, and check its power supply.")
    if found.meter:
        yield Check("power", OK, f"read from {found.meter.source}")
    elif found.has_unreadable_sensors:
        yield Check("power", WARNING, *replies.UNREADABLE_SENSORS)
    else:
        yield Check("power", ABSENT, "No sensor was found, so runs will show no energy.")
    yield _gpu(agent, found)


def _jax(agent: Agent) -> Iterator[Check]:
    """Only --on needs it, so a board may well lack it."""
    from jaxprof.hosts.packages import check_python, check_version

    found = agent.ask("versions", dict[str, str], names=["jax", "flax"])
    try:
        check_python(agent)
        for name in ("jax", "flax"):
            check_version(agent, name, found.get(name))
    except RequestError as error:
        yield Check("jax", WARNING if found else ABSENT, f"For --on: {error.cause}", error.fix)
        return
    started = agent.ask("jax_devices", replies.JaxDevices)
    if started.failure:
        yield Check("jax", WARNING, f"{found['jax']} does not start: {started.failure:.300}")
        return
    yield Check("jax", OK, ", ".join(f"{name} {version}" for name, version in found.items()))
    for (platform, name), count in Counter(started.devices).items():
        yield Check(f"jax {platform}", OK, f"{count} x {name}")


def _gpu(agent: Agent, found: replies.Description) -> Check:
    """A run can do without it, so nothing here is a failure."""
    if not importlib.util.find_spec("ai_edge_litert"):
        return Check("gpu", ABSENT, "It needs ai-edge-litert on this machine.", INSTALL_EDGE)
    from jaxprof.backends.tflite.timing.gpu_setup import start_gpu, vulkan_devices

    setup, runtime = RuntimeSetup(agent, lambda stage: None), None
    try:
        chosen: Sequence[VulkanDevice | Adapter] = vulkan_devices(agent)
        if setup.has_gpu_runtime(found):
            agent.connect()  # A process can import only one runtime.
            runtime = setup.import_gpu_runtime(found, has_turn=False)
            chosen = [start_gpu(agent, "float32")]
    except RequestError as error:
        return Check("gpu", ABSENT, f"For TFLite: {error.cause}", error.fix)
    names = ", ".join(f"{x.name} (software)" if x.is_software else x.name for x in chosen)
    detail = f"{names}, with {runtime}."
    if not runtime:
        detail = f"{names}. The first run with --accelerator gpu will set up its runtime."
    if all(each.is_software for each in chosen):
        return Check("gpu", WARNING, detail, "That is a CPU. Install the GPU's Vulkan driver.")
    return Check("gpu", OK, detail)


def _disk(found: replies.Resources) -> Check:
    sizes = f"{units.byte_count(found.bytes)} kept, {units.byte_count(found.free_bytes)} free"
    if not found.writable:
        return Check("disk", FAILED, f"Cannot write {found.folder}.", "Log in as another user.")
    if found.free_bytes < _ENOUGH_DISK:
        return Check("disk", WARNING, f"{found.folder}: {sizes}.", "Make room there.")
    return Check("disk", OK, f"{found.folder}: {sizes}")
