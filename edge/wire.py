"""Lines of JSON. The agent's come behind a mark, since a login may print lines of its own.

Each side's heartbeat counts what it has sent, or the other would wait for a lost line for ever.
"""

import json
import zlib
from enum import Enum
from io import BufferedReader
from typing import Any, Callable, Dict, Iterator, Optional

MARK = b"@jaxprof "
LONGEST_LINE = 2**24

Message = Dict[str, Any]
Send = Callable[[Message], None]


class FaultKind(str, Enum):
    """What went wrong. The host chooses its message, and whether to try again, by the kind."""

    DISK_FULL = "disk"
    UNWRITABLE = "unwritable"  # the agent's folder
    LOCK = "lock"  # The lock file cannot be opened.
    OUT_OF_MEMORY = "memory"
    DIED = "died"  # The worker ended, and the supervisor reports that.
    DAMAGED_FILE = "damaged"
    DAMAGED_REQUEST = "request"
    BUG = "bug"  # The detail is a traceback.
    # While a TFLite model is run:
    IMPORT = "import"  # of the runtime, or of ctypes
    DELEGATE = "delegate"
    MODEL = "model"  # The whole model does not load or run.
    SLICE = "slice"
    PROFILER = "profiler"
    GPU = "gpu"  # The accelerator does not start.
    # Found by the host:
    NO_OP_ON_GPU = "no op on gpu"
    CLOSED = "closed"  # the connection
    SILENT = "silent"
    KILLED = "killed"  # The supervisor ended without a word.
    GARBLED = "garbled"  # a reply


class Death(str, Enum):
    """How the worker process ended."""

    KILLED = "killed"  # from outside, by SIGKILL or SIGTERM
    ILLEGAL_INSTRUCTION = "illegal instruction"
    CRASHED = "crashed"


class Fault(Exception):
    """A failure that the host knows by its kind, and explains. The detail is only for people."""

    def __init__(self, kind: FaultKind, detail: str, slice_index: Optional[int] = None) -> None:
        super().__init__(detail)
        self.kind, self.slice_index = kind, slice_index

    def as_message(self) -> Message:
        message: Message = {"fault": self.kind, "detail": str(self)}
        if self.slice_index is not None:
            message["slice_index"] = self.slice_index
        return message


def encode(message: Message) -> bytes:
    return b"\n" + MARK + json.dumps(message, separators=(",", ":")).encode() + b"\n"


def crc_of(path: str) -> int:
    """What a board checks its copy of a file by, since SHA-256 is slow there."""
    crc = 0
    with open(path, "rb") as file:
        for chunk in iter(lambda: file.read(2**20), b""):
            crc = zlib.crc32(chunk, crc)
    return crc


def sealed(count: int, request: bytes = b"") -> bytes:
    """A line from the host, with a checksum. A line without a request is a heartbeat."""
    return b"%08x %d %s\n" % (zlib.crc32(request), count, request)


class Requests:
    """The host's lines, and the files between them."""

    def __init__(self, source: BufferedReader) -> None:
        self._source, self._count = source, 0

    def __iter__(self) -> Iterator[Message]:
        for line in iter(lambda: self._source.readline(LONGEST_LINE), b""):
            if len(line) == LONGEST_LINE:
                raise Fault(FaultKind.DAMAGED_REQUEST, f"it is over {LONGEST_LINE >> 20} MiB")
            request = line.split(b" ", 2)[-1][:-1]
            if request:
                self._count += 1
            if line != sealed(self._count, request):
                raise Fault(FaultKind.DAMAGED_REQUEST, "a part of it was changed or lost")
            if request:
                yield json.loads(request.decode())

    def read(self, size: int) -> bytes:
        """Reads a part of a file. A heartbeat cuts that short, as the host has no more to send."""
        data, heartbeat = bytearray(), sealed(self._count)
        while len(data) < size and not data.endswith(heartbeat):
            chunk = self._source.read1(size - len(data))
            if not chunk:
                break
            data += chunk
        return bytes(data)
