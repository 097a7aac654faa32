"""Starts the agent, here or on another machine, and sends it requests."""

import base64
import importlib.resources
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from jaxprof.errors import JaxprofError, RequestError, RunError
from jaxprof.hosts import replies
from jaxprof.hosts.faults import AgentFault, FaultKind, explain
from jaxprof.hosts.link import Link, LinkLost
from jaxprof.hosts.ssh import OLD_PYTHON, RUN_FIRST_LINE, SSH_FAILED, Ssh, can_ask
from jaxprof.hosts.target import Target, silence_s
from jaxprof.results.file_format.records import decode

_Reply = TypeVar("_Reply")
_Event = TypeVar("_Event")
# Logging in and starting Python can take longer than a heartbeat, and typing a password longer.
_START_S, _PASSWORD_S = 10.0, 120.0


class Agent:
    def __init__(self, target: Target, ssh: Ssh) -> None:
        self.target, self._ssh, self._silence_s = target, ssh, silence_s()
        self._link: Link | None = None
        self._is_stopped = False
        if not (target.host or hasattr(os, "fork")):
            raise RequestError(
                f"The device {target.label} needs Linux or macOS, since its agent forks.",
                "On Windows, run jaxprof in WSL, or measure on a board with --device ssh://host.",
            )
        self.platform = self.connect()

    @property
    def is_connected(self) -> bool:
        return self._link is not None and self._link.exit_status is None

    def connect(self) -> replies.Platform:
        """Starts a fresh agent process, and ends any earlier one."""
        if self._is_stopped:
            raise AgentFault(FaultKind.CLOSED, "")
        if self._link:
            self._link.close()
        greeting, patience_s = _boot_line(self._silence_s), self._silence_s + _START_S
        command = [sys.executable, "-c", RUN_FIRST_LINE]
        if self.target.host:
            command = self._ssh.command(self.target, self._silence_s)
            greeting = f"{self._ssh.python or ''}\n".encode() + greeting
            if can_ask():
                patience_s += _PASSWORD_S
        link = self._link = Link(command, greeting)
        try:
            return decode(replies.Platform, link.receive(patience_s).get("done"))
        except ValueError as error:
            link.close()
            raise explain(self.target, AgentFault(FaultKind.GARBLED, str(error))) from None
        except LinkLost as lost:
            link.close()
            raise self._why_not_started(link, lost, patience_s) from None
        except BaseException:
            link.close()
            raise

    def _why_not_started(self, link: Link, lost: LinkLost, patience_s: float) -> JaxprofError:
        if lost.kind is FaultKind.GARBLED:
            return explain(self.target, lost)
        if lost.kind is FaultKind.SILENT:
            cause = f"The agent on {self.target.name} did not start in {patience_s:.0f} s."
            fix = "Check that logging in there runs nothing that waits for input."
            return RequestError(cause, fix)
        if self.target.host:
            return self._ssh.failure(self.target, link.stderr_tail(), link.exit_status)
        return RunError(f"The agent did not start.\n{link.stderr_tail()}")

    def ask(
        self,
        action: str,
        expected: type[_Reply],
        events: tuple[type[_Event], Callable[[_Event], None]] | None = None,
        file: Path | None = None,
        /,
        **arguments: Any,
    ) -> _Reply:
        """Sends one request, followed by `file`, and returns the reply. Raises AgentFault.

        `events` has the dataclass of the events that may come before the reply, and their handler.
        The handler raises ValueError for an event that makes no sense.
        """
        assert self._link
        self._link.send({"do": action, **arguments}, file)
        try:
            while True:
                message = self._link.receive(self._silence_s)
                if "fault" in message:
                    failure = decode(replies.FaultReport, message)
                    raise AgentFault(
                        failure.fault, failure.detail, failure.slice_index, failure.death
                    )
                if "done" in message:
                    return decode(expected, message["done"])
                # A damaged `done` would pass for an empty event, and never come.
                if not (events and message and message.keys() <= events[0].__annotations__.keys()):
                    raise ValueError("it was not asked for")
                event_type, handle = events
                handle(decode(event_type, message))
        except ValueError as error:
            raise AgentFault(FaultKind.GARBLED, str(error)) from None
        except LinkLost as lost:
            self._link.close()
            status = self._link.exit_status or 0
            is_connection_sound = not self.target.host or (status > 0 and status != SSH_FAILED)
            if lost.kind is FaultKind.CLOSED and is_connection_sound:
                raise AgentFault(FaultKind.KILLED, "") from None
            said = self._link.stderr_tail().strip().rpartition("\n")[2]
            last_words = "" if said.startswith("INFO: ") else said  # That is the runtime's log.
            raise AgentFault(lost.kind, lost.detail or last_words) from None

    def close(self) -> None:
        """Ends the agent for good. May be called from any thread."""
        self._is_stopped = True
        if self._link:
            self._link.close()


def _boot_line(silence_s: float) -> bytes:
    """The whole agent as one line. Even Python 2 reads enough of it to say that it is too old."""
    files = importlib.resources.files("jaxprof.edge").iterdir()
    sources = {f.name[:-3]: f.read_text("utf-8") for f in files if f.name.endswith(".py")}
    program = f"{sources.pop('boot')}\nstart({sources!r}, {silence_s})"
    packed = base64.b64encode(zlib.compress(program.encode(), 9)).decode()
    steps = (
        f"sys.version_info<(3,6) and sys.exit('{OLD_PYTHON} '+sys.version.split()[0])",
        "sys.path[:]=[p for p in sys.path if p]",  # A file in the home folder is no library.
        "import base64,zlib",
        f"exec(zlib.decompress(base64.b64decode('{packed}')))",
    )
    return ";".join(steps).encode() + b"\n"
