"""Gets a machine ready to measure: takes its lock, and sends the files that it lacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxprof.agent_code import wire
from jaxprof.cache_folder import digest_of
from jaxprof.hosts import replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.faults import AgentFault, FaultKind

# Called with the name of each stage, to show progress.
Report = Callable[[str], None]


@dataclass(frozen=True)
class File:
    path: Path

    @cached_property
    def digest(self) -> str:
        """The file's SHA-256, which is its name on a board."""
        return digest_of(self.path)

    @cached_property
    def crc(self) -> int:
        return wire.crc_of(str(self.path))


def take_turn(agent: Agent, report: Report) -> None:
    """Waits for the machine's lock, which is then held until the agent ends."""
    if not agent.is_connected:
        agent.connect()
    if not agent.ask("lock", bool, wait=False):
        report("Waiting for another run")
        agent.ask("lock", bool, wait=True)


def upload(agent: Agent, files: Mapping[str, File], report: Report) -> dict[str, str]:
    """Sends the files that the machine lacks. Returns each file's path there, by its key."""
    if not agent.target.host:
        return {name: str(file.path.absolute()) for name, file in files.items()}
    distinct = {file.digest: file for file in files.values()}
    sizes = {digest: file.path.stat().st_size for digest, file in distinct.items()}
    crcs = {digest: file.crc for digest, file in distinct.items()}
    room = agent.ask("make_room", replies.Room, sizes=sizes, crcs=crcs)
    if set(room.paths) != set(distinct):
        raise AgentFault(FaultKind.GARBLED, "it names other files")
    for digest, file in distinct.items():
        if digest in room.missing:
            report("Sending files")
            agent.ask("receive", object, None, file.path, digest=digest, size=sizes[digest])
    return {name: room.paths[file.digest] for name, file in files.items()}


def unpack(agent: Agent, name: str, archives: Sequence[Path], report: Report) -> None:
    """Sends the archives, and unpacks them into a folder called `name`, which the machine keeps."""
    files = {str(path): File(path) for path in archives}
    upload(agent, files, report)
    agent.ask("unpack_runtime", object, name=name, wheels=[file.digest for file in files.values()])
