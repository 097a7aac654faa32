"""The link to the agent, through a process's pipes. No read or write here can block for long."""

import json
import queue
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jaxprof.agent_code import wire
from jaxprof.hosts.faults import AgentFault, FaultKind

_PING_S = 1.0
_CHUNK = 2**18
_KEPT_STDERR = 2**14
_MOST_UNREAD = 256


class LinkLost(AgentFault):
    """The link can no longer be used: it is closed, silent or garbled."""


class Link:
    def __init__(self, command: Sequence[str], greeting: bytes) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        self._outgoing: queue.Queue[tuple[bytes, Path | None] | None] = queue.Queue()
        self._incoming: queue.Queue[bytes | None] = queue.Queue(_MOST_UNREAD)
        self._stderr = b""
        self._greeting, self._received, self._is_closed = greeting, 0, False
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_reader.start()
        for work in (self._write, self._read):
            threading.Thread(target=work, daemon=True).start()

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def send(self, message: dict[str, Any], file: Path | None = None) -> None:
        """From the first request on, the agent ends if it hears nothing."""
        self._outgoing.put((json.dumps(message).encode(), file))

    def receive(self, patience_s: float) -> dict[str, Any]:
        """The next message that is no heartbeat. Each heartbeat restarts the wait."""
        while (message := _parse(self._next_line(patience_s))).keys() == {"sent"}:
            if message["sent"] != self._received:
                raise LinkLost(FaultKind.GARBLED, "a line was lost or added")
        self._received += 1
        return message

    def stderr_tail(self) -> str:
        """The end of what the process wrote to standard error."""
        self._stderr_reader.join(1.0)
        return self._stderr.decode(errors="replace")

    def close(self) -> None:
        """Closes the agent's input, which ends the agent. May be called from any thread."""
        self._is_closed = True
        self._outgoing.put(None)
        if not self._ends_within(1.0):
            self._process.terminate()
            if not self._ends_within(2.0):
                self._process.kill()
                self._ends_within(9.0)

    def _ends_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
            return True
        return False

    def _next_line(self, patience_s: float) -> bytes:
        deadline = time.monotonic() + patience_s
        while not self._is_closed:
            try:
                line = self._incoming.get(timeout=0.2)
            except queue.Empty:
                if time.monotonic() > deadline:
                    raise LinkLost(FaultKind.SILENT, f"{patience_s:g} s") from None
                continue
            if line is not None:
                return line
            self._incoming.put(None)
            break
        raise LinkLost(FaultKind.CLOSED, "")

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            for chunk in self._chunks():
                if self._is_closed:
                    return
                pipe.write(chunk)
                pipe.flush()

    def _chunks(self) -> Iterator[bytes]:
        yield self._greeting
        count = 0
        while True:
            try:
                item = self._outgoing.get(timeout=_PING_S)
            except queue.Empty:
                if count:
                    yield wire.sealed(count)
                continue
            if item is None:
                return
            request, path = item
            count += 1
            yield wire.sealed(count, request)
            if path:  # If the file cannot be read, the agent reports it as damaged.
                with suppress(OSError), path.open("rb") as file:
                    yield from iter(partial(file.read, _CHUNK), b"")

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            while line := pipe.readline(wire.LONGEST_LINE):
                if line.startswith(wire.MARK):  # A login may print lines of its own.
                    self._hand_over(line)
        self._hand_over(None)

    def _hand_over(self, line: bytes | None) -> None:
        while not self._is_closed:
            with suppress(queue.Full):
                return self._incoming.put(line, timeout=0.2)

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as pipe:
            while line := pipe.readline(_KEPT_STDERR):
                self._stderr = (self._stderr + line)[-_KEPT_STDERR:]


def _parse(line: bytes) -> dict[str, Any]:
    if len(line) == wire.LONGEST_LINE:
        raise LinkLost(FaultKind.GARBLED, f"it is over {wire.LONGEST_LINE >> 20} MiB")
    with suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(line.removeprefix(wire.MARK)), dict):
            return message
    raise LinkLost(FaultKind.GARBLED, "it is not valid JSON")
