"""Chooses a runtime for a board, and downloads it here: a board may lack pip or a network."""

import re
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jaxprof.cache_folder import cache_folder, ensure_entry, folder_for_this_process
from jaxprof.errors import RequestError
from jaxprof.hosts.replies import Platform

_MACHINES = ("aarch64", "armv7l", "x86_64")
_DOWNLOAD_S = 600
# The first whose profiler times a GPU's kernels. The quantiser on the host needs an older one.
GPU_VERSION = "2.4.1"


@dataclass(frozen=True)
class Wheels:
    package: str
    requirements: tuple[str, ...]
    machine: str
    python: tuple[int, ...]
    glibc_minor: int

    @property
    def name(self) -> str:
        version = self.requirements[0].rpartition("=")[2]
        return "{}-{}-{}-py{}.{}".format(self.package, version, self.machine, *self.python)

    def download(self) -> list[Path]:
        root = cache_folder("wheels") or folder_for_this_process()
        folder = root / f"{self.name}-glibc{self.glibc_minor}"
        ensure_entry(folder, self._run_pip)
        return sorted(folder.glob("*.whl"))

    def unpacked(self) -> Path:
        """For this machine's own agent, beside the runtime that is installed."""
        folder = folder_for_this_process()
        for wheel in self.download():
            if wheel.name.startswith(self.package):
                shutil.unpack_archive(wheel, folder, "zip")
        return folder

    def _run_pip(self, folder: Path) -> None:
        tags = ["manylinux2014", *(f"manylinux_2_{n}" for n in range(17, self.glibc_minor + 1))]
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        command += ["--no-input", "--retries=1", "--python-version={}.{}".format(*self.python)]
        command += [f"--platform={tag}_{self.machine}" for tag in tags]
        said = f"it took over {_DOWNLOAD_S} s"
        with suppress(subprocess.TimeoutExpired):
            done = subprocess.run(
                [*command, "--dest", str(folder), *self.requirements],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_DOWNLOAD_S,
            )
            if not done.returncode:
                return
            lines = [line for line in done.stderr.splitlines() if line.strip() and line[0] != "["]
            said = next(iter(lines[-1:]), "")
        raise RequestError(
            f"Cannot download {' and '.join(self.requirements)}. pip said: {said}",
            "This machine needs to reach a package index once. Or install them on the device.",
        )


def fitting(platform: Platform, has_numpy: bool) -> list[Wheels]:
    """Best first. Only importing shows whether one really works."""
    python, glibc = _version(platform.python), _version(platform.glibc)
    if platform.machine not in _MACHINES or not (2, 27) <= glibc < (2, 200):
        return []
    is_32_bit = platform.machine == "armv7l"
    choices: list[tuple[str, tuple[str, ...]]] = []
    is_recent = (
        glibc >= (2, 34) or platform.machine == "x86_64"
    )  # Whatever an ARM wheel's tag says.
    if python >= (3, 10) and is_recent and not is_32_bit:
        choices.append(("ai_edge_litert", ("ai-edge-litert==2.3.0", "numpy")))
    if (3, 7) <= python <= (3, 11 if is_recent else 10) and (has_numpy or not is_32_bit):
        version = "2.11.0" if python == (3, 7) else "2.14.0" if is_recent else "2.13.0"
        numpy = () if is_32_bit else ("numpy<2",)
        choices.append(("tflite_runtime", (f"tflite-runtime=={version}", *numpy)))
    return [Wheels(*choice, platform.machine, python, glibc[1]) for choice in choices]


def for_gpu(platform: Platform) -> Wheels | None:
    found = [each for each in fitting(platform, has_numpy=True) if each.package == "ai_edge_litert"]
    requirements = f"ai-edge-litert=={GPU_VERSION}", "numpy"
    return replace(found[0], requirements=requirements) if found else None


def what_to_install(platform: Platform, has_numpy: bool) -> str:
    python = _version(platform.python)
    if python < (3, 7):  # JetPack 4
        return (
            "On the board, run: sudo apt install python3.8. Then add --board-python python3.8, "
            "and jaxprof brings the rest."
        )
    if not has_numpy and fitting(platform, has_numpy=True) and platform.machine == "armv7l":
        return "NumPy has no wheel for 32-bit ARM. There, run: sudo apt install python3-numpy"
    older = replace(platform, python="3.10")
    if python > (3, 10) and fitting(older, has_numpy=True) and not fitting(platform, True):
        return "Install Python 3.10 and its NumPy there, and add --board-python python3.10."
    return (
        "Install NumPy and tflite-runtime or ai-edge-litert on the board, from its system's "
        "packages or from source. If they are in another Python, name it with --board-python."
    )


def _version(text: str | None) -> tuple[int, ...]:
    found = re.match(r"([0-9]{1,3})\.([0-9]{1,3})", text or "")
    return (int(found[1]), int(found[2])) if found else (0, 0)
