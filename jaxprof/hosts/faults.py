"""The agent's faults, and a lost link to the agent, as errors with a cause and a fix."""

from typing import TypeAlias

from jaxprof.agent_code import wire
from jaxprof.errors import JaxprofError, OutOfMemory, RunError
from jaxprof.hosts.target import Target

FaultKind: TypeAlias = wire.FaultKind
Death: TypeAlias = wire.Death

_TRANSIENT = {
    *(FaultKind.CLOSED, FaultKind.SILENT, FaultKind.KILLED, FaultKind.DIED),
    *(FaultKind.DAMAGED_FILE, FaultKind.DAMAGED_REQUEST, FaultKind.GARBLED),
    FaultKind.OUT_OF_MEMORY,
}
_STREAM_FIX = "Check that nothing in the board's login scripts reads or alters the stream."


class AgentFault(Exception):
    """A fault as the agent or the link reported it. `explain` makes an error of it."""

    def __init__(
        self,
        kind: FaultKind,
        detail: str,
        slice_index: int | None = None,
        death: Death | None = None,
    ) -> None:
        """`death` is given if the agent's worker process has ended."""
        self.kind = kind
        super().__init__(f"{self.kind.value}: {detail}")
        self.detail, self.slice_index, self.death = detail, slice_index, death

    @property
    def is_crash(self) -> bool:
        """The agent died by itself, and was not killed."""
        return self.kind is FaultKind.DIED and self.death is not Death.KILLED

    @property
    def is_transient(self) -> bool:
        """Another attempt may go better. After a full disk, say, it would not."""
        return self.kind in _TRANSIENT

    @property
    def brief(self) -> str:
        """The detail, to end a sentence with."""
        return f"{self.detail:.400}".removesuffix(".")


def explain(target: Target, fault: AgentFault) -> JaxprofError:
    where, detail = target.name, fault.brief
    doctor = f"Run it again. If it fails again, try `jaxprof doctor {target.label}`."
    match fault.kind:
        case FaultKind.DISK_FULL:
            fix = (
                f"Free some space there. `jaxprof clean {target.label}` removes what jaxprof keeps."
            )
            return RunError(f"The disk of {where} is full ({detail}).", fix)
        case FaultKind.UNWRITABLE:
            fix = "Log in as a user whose home folder can be written to."
            return RunError(f"Cannot write on {where} ({detail}).", fix)
        case FaultKind.LOCK:
            fix = "Remove that file, or set JAXPROF_LOCK_FILE there to another path."
            return RunError(f"Cannot use the lock file on {where} ({detail}).", fix)
        case FaultKind.OUT_OF_MEMORY:
            how = "the system killed the agent" if fault.death is Death.KILLED else detail
            fix = "Lower --batch or --size, or stop other programs there."
            return OutOfMemory(f"There is too little memory on {where}: {how}.", fix)
        case FaultKind.DIED if not fault.is_crash:
            return RunError(f"The agent on {where} was killed ({detail}).", doctor)
        case FaultKind.DIED:
            return RunError(f"The agent on {where} crashed ({detail}).", doctor)
        case FaultKind.DAMAGED_FILE:
            return RunError(f"A file was corrupted in transfer to {where}.", doctor)
        case FaultKind.CLOSED:
            said = f" ssh said: {detail}" if detail else ""
            return RunError(f"The connection to {where} was lost.{said}", doctor)
        case FaultKind.KILLED:
            return RunError(f"The agent on {where} was killed.", doctor)
        case FaultKind.SILENT:
            fix = "Check its power and its network. JAXPROF_BOARD_TIMEOUT sets how long to wait."
            return RunError(f"The agent on {where} did not respond for {detail}.", fix)
        case FaultKind.GARBLED:
            return RunError(f"{where} sent an invalid reply: {detail}.", _STREAM_FIX)
        case FaultKind.DAMAGED_REQUEST:
            return RunError(f"{where} got an invalid request: {detail}.", _STREAM_FIX)
    cause = f"The agent on {where} failed.\n{fault.detail[-2000:]}"
    return RunError(cause, "This is a bug in jaxprof. Please report it with the lines above.")
