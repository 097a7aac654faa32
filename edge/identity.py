"""What a board is: facts that do not change during a run."""

import os
import re
import sys
from collections import Counter
from contextlib import suppress
from typing import Optional

from . import sensors
from .wire import Message

_BOARD_NAME = "/proc/device-tree/model"
# ARM's /proc/cpuinfo gives the implementer's and the part's numbers, and no name.
_CORES = {
    "0x41": {
        "0xb76": "ARM1176",
        "0xc07": "Cortex-A7",
        "0xc08": "Cortex-A8",
        "0xc09": "Cortex-A9",
        "0xc0f": "Cortex-A15",
        "0xd03": "Cortex-A53",
        "0xd04": "Cortex-A35",
        "0xd05": "Cortex-A55",
        "0xd07": "Cortex-A57",
        "0xd08": "Cortex-A72",
        "0xd09": "Cortex-A73",
        "0xd0b": "Cortex-A76",
        "0xd0c": "Neoverse-N1",
        "0xd41": "Cortex-A78",
        "0xd42": "Cortex-A78AE",
        "0xd83": "Neoverse-V3AE",
    },
    "0x4e": {"0x003": "Denver 2", "0x004": "Carmel"},
}


def platform_facts() -> Message:
    """The facts that decide which wheels fit this machine."""
    machine = os.uname().machine
    # A 64-bit kernel often runs a 32-bit system, as Raspberry Pi OS does.
    if sys.maxsize < 2**32 and machine in ("aarch64", "armv8l"):
        machine = "armv7l"
    glibc = None
    with suppress(ValueError, OSError):
        glibc = sensors.first_match(r"glibc (\d+\.\d+)", os.confstr("CS_GNU_LIBC_VERSION"))
    python = "{}.{}.{}".format(*sys.version_info)
    return {"machine": machine, "python": python, "glibc": glibc}


def describe() -> Message:
    system = os.uname()
    name = sensors.first_match(r'^PRETTY_NAME="?([^"\n]+)', sensors.text("/etc/os-release"))
    tegra = re.search(r"R(\d+) .*REVISION: ([\d.]+)", sensors.text("/etc/nv_tegra_release") or "")
    parts = [
        name,
        "L4T {}.{}".format(*tegra.groups()) if tegra else None,
        f"{system.sysname} {system.release}",
    ]
    return {
        "model": sensors.text(_BOARD_NAME),
        "os": ", ".join(part for part in parts if part),
        "cpu": cpu(),
        "cores": len(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else os.cpu_count(),
        "power_mode": _power_mode(),
    }


def product() -> Optional[str]:
    """A board has its name in its device tree, and a server in its firmware."""
    return sensors.text(_BOARD_NAME) or sensors.text("/sys/class/dmi/id/product_name")


def cpu() -> Optional[str]:
    if sys.platform == "darwin":
        return sensors.output_of("sysctl", "-n", "machdep.cpu.brand_string")
    info = sensors.text("/proc/cpuinfo") or ""
    makers = re.findall(r"^CPU implementer\s*: (\S+)", info, re.MULTILINE)
    parts = re.findall(r"^CPU part\s*: (\S+)", info, re.MULTILINE)
    names = Counter(
        _CORES.get(maker, {}).get(part, f"core {maker}:{part}")
        for maker, part in zip(makers, parts)
    )
    counted = " + ".join(f"{count}x {name}" for name, count in names.items())
    return counted or sensors.first_match(r"^model name\s*:(.+)", info)


def is_armv8_0() -> bool:
    """Atomics came with ARMv8.1."""
    features = sensors.first_match(r"^Features\s*:(.+)", sensors.text("/proc/cpuinfo"))
    return features is not None and "atomics" not in features.split()


def _power_mode() -> Optional[str]:
    asked = sensors.first_match(r"NV Power Mode: *(.+)", sensors.output_of("nvpmodel", "-q"))
    if asked:
        return asked
    # nvpmodel may need root, and its files do not.
    mode = sensors.first_match(r"pmode:(\d{1,9})", sensors.text("/var/lib/nvpmodel/status"))
    if mode is None:
        return None
    pattern = rf"^< POWER_MODEL ID={int(mode)} NAME=(\S+)"
    return sensors.first_match(pattern, sensors.text("/etc/nvpmodel.conf")) or f"mode {int(mode)}"
