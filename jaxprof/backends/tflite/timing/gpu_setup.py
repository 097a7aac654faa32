"""Whether a machine can run LiteRT's GPU accelerator, and what it lacks if not."""

import base64

from jaxprof.backends.tflite.flatbuffer.writer import content_of
from jaxprof.backends.tflite.timing import wheels
from jaxprof.backends.tflite.timing.probes import small_sum
from jaxprof.backends.tflite.timing.replies import Adapter, GpuSupport, VulkanDevice
from jaxprof.errors import RequestError
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.faults import AgentFault, Death, FaultKind

_OR_CPU = "Or use --accelerator cpu."
_GET_A_DRIVER = (
    "JetPack 5 and later include a Vulkan driver. On a Raspberry Pi 5, or with an AMD or Intel "
    f"GPU, run: sudo apt install libvulkan1 mesa-vulkan-drivers. {_OR_CPU}"
)


def vulkan_devices(agent: Agent) -> list[VulkanDevice]:
    """Raises RequestError if the accelerator cannot work there. This needs no runtime."""
    where, platform = agent.target.name, agent.platform
    if not wheels.for_gpu(platform):
        system = f"glibc {platform.glibc}" if platform.glibc else "no glibc"
        raise RequestError(
            f"The GPU needs ai-edge-litert {wheels.GPU_VERSION}, which does not run on {where}: "
            f"it has Python {platform.python} on {platform.machine}, with {system}.",
            "That runtime needs 64-bit Linux and Python 3.10 or newer, and on ARM glibc 2.34, as "
            f"in JetPack 6 or Raspberry Pi OS 12. {_OR_CPU}",
        )
    try:
        support = agent.ask("gpu_support", GpuSupport)
    except AgentFault as fault:
        if fault.kind is FaultKind.IMPORT:
            cause = f"The Python on {where} cannot use a GPU: {fault.brief}."
            raise RequestError(cause, "Name another with --board-python.") from None
        if fault.kind is not FaultKind.DIED:
            raise
        cause = f"The Vulkan driver on {where} crashed ({fault.brief})."
        raise RequestError(cause, f"Install a newer one. {_OR_CPU}") from None
    if support.is_armv8_0:
        raise _too_old(where)
    if not support.devices:
        lacks = "loader (libvulkan.so.1)" if support.devices is None else "driver"
        raise RequestError(
            f"The GPU needs Vulkan, and {where} has no Vulkan {lacks}.", _GET_A_DRIVER
        )
    return support.devices


def start_gpu(agent: Agent, dtype: str) -> Adapter:
    """Starts the GPU accelerator. From then on, the agent's models run on the GPU."""
    where, model = agent.target.name, content_of(small_sum())
    try:
        return agent.ask("gpu", Adapter, dtype=dtype, small_sum=base64.b64encode(model).decode())
    except AgentFault as fault:
        if fault.death is Death.ILLEGAL_INSTRUCTION:
            raise _too_old(where) from None
        if fault.kind not in (FaultKind.GPU, FaultKind.PROFILER, FaultKind.DIED):
            raise
        raise RequestError(
            f"LiteRT's GPU accelerator does not start on {where}: {fault.brief}.",
            f"Its Vulkan driver may be too old, as Debian 12's Mesa is. {_OR_CPU}",
        ) from None


def _too_old(where: str) -> RequestError:
    return RequestError(
        f"The CPU of {where} is too old for LiteRT's GPU accelerator.",
        "On ARM it needs ARMv8.1, which a Raspberry Pi 4 and a Jetson Nano, TX1 or TX2 lack. "
        "Use --accelerator cpu.",
    )
