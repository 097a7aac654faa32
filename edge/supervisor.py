"""Stands between the host and the worker, which can neither listen nor speak while an op runs.

The supervisor sends the heartbeat, says how the worker died, and kills it once the host has gone.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn, Optional

from . import identity, sensors, wire
from .wire import Death, FaultKind

_STDIN, _STDOUT, _STDERR = 0, 1, 2
_HEARTBEAT_S = 1.0
# The host connects, and only then converts the model.
_FIRST_REQUEST_S = 3600.0
_CHUNK = 2**16
_MOST_PENDING = 2**22
_PR_SET_PDEATHSIG = 1
_DEATHS = {
    signal.SIGKILL: Death.KILLED,
    signal.SIGTERM: Death.KILLED,
    signal.SIGILL: Death.ILLEGAL_INSTRUCTION,
}


def main(silence_s: float) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    kills_before = _kills_for_memory()
    requests, to_worker = os.pipe()
    from_worker, replies = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(to_worker)
        os.close(from_worker)
        _work(requests, replies)
    os.close(requests)
    os.close(replies)
    try:
        os.write(_STDOUT, wire.encode({"done": identity.platform_facts()}))
        last_words = _relay(to_worker, from_worker, silence_s)
    finally:
        os.kill(pid, signal.SIGKILL)
    if last_words is not None:
        report = _report_death(os.waitpid(pid, 0)[1], kills_before)
        _flush(last_words + wire.encode(report), silence_s)


def _report_death(status: int, kills_before: Optional[int]) -> wire.Message:
    """`status` is the worker's, from `waitpid`."""
    kind, death = FaultKind.DIED, Death.CRASHED
    if os.WIFSIGNALED(status):
        ended_by = signal.Signals(os.WTERMSIG(status))
        detail, death = ended_by.name, _DEATHS.get(ended_by, Death.CRASHED)
        if ended_by == signal.SIGKILL and _kills_for_memory() != kills_before:
            kind = FaultKind.OUT_OF_MEMORY
    else:
        detail = f"exit status {os.WEXITSTATUS(status)}"
    return {"fault": kind, "detail": detail, "death": death}


def _relay(to_worker: int, from_worker: int, silence_s: float) -> Optional[bytes]:
    """Returns what is left to send if the worker ended, and None if the host did."""
    for descriptor in (_STDOUT, to_worker):
        os.set_blocking(descriptor, False)
    inbound, outbound, unfinished = bytearray(), bytearray(), b""
    sent = 1  # The platform's facts.
    deadline, next_beat = time.monotonic() + _FIRST_REQUEST_S, float("inf")
    while time.monotonic() < deadline:
        has_room = len(inbound) < _MOST_PENDING
        to_read = [from_worker, _STDIN] if has_room else [from_worker]
        to_write = [pipe for pipe, data in ((to_worker, inbound), (_STDOUT, outbound)) if data]
        readable, writable, _ = select.select(to_read, to_write, [], _HEARTBEAT_S)
        now = time.monotonic()
        if _STDIN in readable:
            heard = os.read(_STDIN, _CHUNK)
            if not heard:
                return None
            inbound += heard
            deadline, next_beat = now + silence_s, min(next_beat, now + _HEARTBEAT_S)
        if from_worker in readable:
            said = os.read(from_worker, _CHUNK)
            if not said:
                return bytes(outbound)
            lines, newline, unfinished = (unfinished + said).rpartition(b"\n")
            outbound += lines + newline
            sent += (b"\n" + lines).count(b"\n" + wire.MARK)
        if to_worker in writable:
            with suppress(BrokenPipeError, BlockingIOError):
                del inbound[: os.write(to_worker, inbound[:_CHUNK])]
        if _STDOUT in writable:
            try:
                del outbound[: os.write(_STDOUT, outbound[:_CHUNK])]
            except BlockingIOError:
                pass
            except OSError:
                return None
            if not has_room:  # A slow disk is the reason that nothing is heard.
                deadline = now + silence_s
        if now >= next_beat:
            outbound += wire.encode({"sent": sent})
            next_beat = now + _HEARTBEAT_S
    return None


def _flush(data: bytes, patience_s: float) -> None:
    with suppress(OSError):
        while data and select.select([], [_STDOUT], [], patience_s)[1]:
            data = data[os.write(_STDOUT, data) :]


def _work(requests: int, replies: int) -> NoReturn:
    try:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
        os.dup2(_STDERR, _STDOUT)  # What a runtime or a delegate prints is no reply.
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        # If memory runs out, the kernel should end this and not one of the board's own programs.
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")
        from . import worker  # Only now, so that the supervisor stays small.

        worker.serve(os.fdopen(requests, "rb"), os.fdopen(replies, "wb"))
    finally:
        os._exit(1)


def _kills_for_memory() -> Optional[int]:
    return sensors.table_entry("/proc/vmstat", "oom_kill")
