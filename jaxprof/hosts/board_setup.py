"""Gets a machine ready to measure: its turn, and the files that it lacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxprof.agent_code import wire
from jaxprof.cache_folder import digest_of
from jaxprof.hosts import replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.faults import AgentFault, FaultKind

# Told each stage.
Report = Callable[[str], None]


@dataclass(frozen=True)
class File:
    path: Path

    @cached_property
    def digest(self) -> str:
        """Its name on a board."""
        return digest_of(self.path)

    @cached_property
    def crc(self) -> int:
        return wire.crc_of(str(self.path))


def take_turn(agent: Agent, report: Report) -> None:
    """It lasts until the agent ends."""
    if not agent.is_connected:
        agent.connect()
    if not agent.ask("lock", bool, wait=False):
        report("Waiting for another run")
        agent.ask("lock", bool, wait=True)


def upload(agent: Agent, files: Mapping[str, File], report: Report) -> dict[str, str]:
    """Returns where the agent finds each."""
    if not agent.target.host:
        return {name: str(file.path.absolute()) for name, file in files.items()}
    distinct = {file.digest: file for file in files.values()}
    sizes = {digest: file.path.stat().st_size for digest, file in distinct.items()}
    crcs = {digest: file.crc for digest, file in distinct.items()}
    room = agent.ask("make_room", replies.Room, sizes=sizes, crcs=crcs)
    if set(room.paths) != set(distinct):
        raise AgentFault(FaultKind.GARBLED, "it names other files")
    for digest in filter(room.missing.__contains__, distinct):
        report("Sending files")
        agent.ask("receive", object, None, distinct[digest].path, digest=digest, size=sizes[digest])
    return {name: room.paths[file.digest] for name, file in files.items()}


def unpack(agent: Agent, name: str, archives: Sequence[Path], report: Report) -> None:
    """Into one folder of that name, which is kept there."""
    files = {str(path): File(path) for path in archives}
    upload(agent, files, report)
    agent.ask("unpack_runtime", object, name=name, wheels=[file.digest for file in files.values()])
