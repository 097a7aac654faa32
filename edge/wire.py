"""What the agent says: lines of JSON behind a mark, since a login may print lines of its own."""

import json
from typing import Any, Callable, Dict

MARK = b"@jaxprof "

Message = Dict[str, Any]
Send = Callable[[Message], None]


class Fault(Exception):
    """A failure that the host knows by its kind, and explains."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


def encode(message: Message) -> bytes:
    return b"\n" + MARK + json.dumps(message, separators=(",", ":")).encode() + b"\n"
