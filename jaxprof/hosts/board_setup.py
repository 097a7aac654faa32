"""Gets a machine ready to measure: its turn, a runtime, and the files that it lacks."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jaxprof.backends.tflite.timing import wheels
from jaxprof.errors import RequestError
from jaxprof.hosts import replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.faults import AgentFault

INSTALL_EDGE = 'Run: pip install "jaxprof[edge]"'
_RUNTIMES = ("ai_edge_litert", "tflite_runtime")


@dataclass(frozen=True)
class File:
    path: Path
    digest: str

    @classmethod
    def at(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(path, hashlib.file_digest(file, "sha256").hexdigest())


class Setup:
    def __init__(self, agent: Agent, report: Callable[[str], None]) -> None:
        """`report` is told each stage."""
        self._agent, self._report = agent, report
        self.rejected: list[str] = []  # the runtimes that did not import, and why

    def take_turn(self) -> None:
        """It lasts until the agent ends."""
        if not self._agent.is_connected:
            self._agent.connect()
        if not self._agent.ask("lock", bool, wait=False):
            self._report("Waiting for another run")
            self._agent.ask("lock", bool, wait=True)

    def import_runtime(self, description: replies.Description, may_install: bool) -> str | None:
        """Returns its name and version, or None if one fits but is not there yet."""
        platform, has_numpy = self._agent.platform, "numpy" in description.packages
        for package in _RUNTIMES:
            if package in description.packages and (
                name := self._import(package, None, may_install)
            ):
                return name
        target = self._agent.target
        for choice in wheels.fitting(platform, has_numpy) if target.host else ():
            if not self._agent.ask("has_runtime", bool, name=choice.name):
                if not may_install:
                    return None
                self._report("Setting up a runtime")
                files = [File.at(path) for path in choice.download()]
                self.upload(files)
                digests = [file.digest for file in files]
                self._agent.ask("unpack_runtime", object, name=choice.name, wheels=digests)
            if name := self._import(choice.package, choice.name, may_install):
                return name
        reasons = "".join(f" {reason}." for reason in self.rejected)
        if not target.host:
            raise RequestError(f"There is no working TFLite runtime here.{reasons}", INSTALL_EDGE)
        raise RequestError(
            f"{target.label} has no working TFLite runtime, and no wheel fits its Python "
            f"{platform.python} on {platform.machine}.{reasons}",
            wheels.what_to_install(platform, has_numpy),
        )

    def upload(self, files: Iterable[File]) -> dict[str, str]:
        """Returns where the agent finds each, by its digest."""
        paths = {file.digest: file.path for file in files}
        if not self._agent.target.host:
            return {digest: str(path.absolute()) for digest, path in paths.items()}
        sizes = {digest: path.stat().st_size for digest, path in paths.items()}
        room = self._agent.ask("make_room", replies.Room, sizes=sizes)
        if set(room.paths) != set(paths):
            raise AgentFault("garbled", "it names other files")
        for digest in filter(room.missing.__contains__, paths):
            self._report("Sending files")
            self._agent.ask(
                "receive", object, None, paths[digest], digest=digest, size=sizes[digest]
            )
        return room.paths

    def _import(self, package: str, name: str | None, has_turn: bool) -> str | None:
        try:
            return self._agent.ask("import_runtime", str, package=package, name=name)
        except AgentFault as fault:
            if fault.kind not in ("import", "died"):
                raise
            reason = fault.detail.strip().rpartition("\n")[2].removesuffix(".")
            self.rejected.append(f"{name or package} does not import: {reason:.200}")
        self._agent.connect()  # What was half imported cannot be taken back.
        if has_turn:
            self.take_turn()
        return None
