"""Chooses the TFLite runtime that fits a board."""

from dataclasses import replace

from jaxprof.hosts.replies import Platform
from jaxprof.hosts.wheels import Wheels, version_of

_MACHINES = ("aarch64", "armv7l", "x86_64")
# The first release whose profiler times a GPU's kernels. The quantiser here needs an older one.
GPU_VERSION = "2.4.1"


def fitting(platform: Platform, has_numpy: bool) -> list[Wheels]:
    """The runtimes whose wheels fit, best first. Only importing one shows whether it works."""
    python, glibc = version_of(platform.python), version_of(platform.glibc)
    if platform.machine not in _MACHINES or not (2, 27) <= glibc < (2, 200):
        return []
    is_32_bit = platform.machine == "armv7l"
    choices: list[tuple[str, tuple[str, ...]]] = []
    # An ARM wheel needs glibc 2.34, whatever its tag says.
    is_recent = glibc >= (2, 34) or platform.machine == "x86_64"
    if python >= (3, 10) and is_recent and not is_32_bit:
        choices.append(("ai_edge_litert", ("ai-edge-litert==2.3.0", "numpy")))
    if (3, 7) <= python <= (3, 11 if is_recent else 10) and (has_numpy or not is_32_bit):
        if python == (3, 7):
            version = "2.11.0"
        elif is_recent:
            version = "2.14.0"
        else:
            version = "2.13.0"
        numpy = () if is_32_bit else ("numpy<2",)
        choices.append(("tflite_runtime", (f"tflite-runtime=={version}", *numpy)))
    return [
        Wheels(package, requirements, platform.machine, python, glibc_minor=glibc[1])
        for package, requirements in choices
    ]


def for_gpu(platform: Platform) -> Wheels | None:
    found = [each for each in fitting(platform, has_numpy=True) if each.package == "ai_edge_litert"]
    requirements = f"ai-edge-litert=={GPU_VERSION}", "numpy"
    return replace(found[0], requirements=requirements) if found else None


def what_to_install(platform: Platform, has_numpy: bool) -> str:
    python = version_of(platform.python)
    if python < (3, 7):  # JetPack 4
        return (
            "On the board, run: sudo apt install python3.8. Then add --board-python python3.8, "
            "and jaxprof installs the runtime."
        )
    if not has_numpy and fitting(platform, has_numpy=True) and platform.machine == "armv7l":
        return "NumPy has no wheel for 32-bit ARM. There, run: sudo apt install python3-numpy"
    older = replace(platform, python="3.10")
    if (
        python > (3, 10)
        and fitting(older, has_numpy=True)
        and not fitting(platform, has_numpy=True)
    ):
        return "Install Python 3.10 and its NumPy there, and add --board-python python3.10."
    return (
        "Install NumPy and tflite-runtime or ai-edge-litert on the board, from its system's "
        "packages or from source. If they are in another Python, name it with --board-python."
    )
