"""Downloads wheels for another machine, which may lack pip or a network."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from jaxprof.cache_folder import cache_folder, ensure_entry, folder_for_this_process
from jaxprof.errors import RequestError

_DOWNLOAD_S = 600


@dataclass(frozen=True)
class Wheels:
    """A package and its companions, for one kind of machine. The first requirement is pinned."""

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

    def unpack_here(self) -> Path:
        """A folder with the package, for a local agent that cannot use the installed release."""
        folder = folder_for_this_process()
        for wheel in self.download():
            if wheel.name.startswith(self.package):
                shutil.unpack_archive(wheel, folder, "zip")
        return folder

    def _run_pip(self, folder: Path) -> None:
        wanted = " and ".join(self.requirements)
        if not find_spec("pip"):
            raise RequestError(
                f"Cannot download {wanted}, since this machine's Python has no pip.",
                f"Run `{shlex.quote(sys.executable)} -m ensurepip`, or with uv `uv pip install "
                "pip`. Or install them on the device.",
            )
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
            said = lines[-1] if lines else ""
        raise RequestError(
            f"Cannot download {wanted}. pip said: {said}",
            "This machine needs to reach a package index once. Or install them on the device.",
        )


def version_of(text: str | None) -> tuple[int, ...]:
    """The major and minor numbers of a version, or (0, 0) if it has none."""
    found = re.match(r"([0-9]{1,3})\.([0-9]{1,3})", text or "")
    return (int(found[1]), int(found[2])) if found else (0, 0)
