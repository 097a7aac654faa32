"""A task's messages: the far side runs the task and sends JSON, which the near side reads."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from jaxprof.errors import JaxprofError
from jaxprof.results.file_format.records import SAVED_FIELDS, decode, saved_values
from jaxprof.workers.protocol import Failure, Progress, Reply, Site, Task, prefixed


class Finished:
    """The last message of a task that ended well."""


def serve(task: Task[Reply], site: Site, write: Callable[[str], None], progress: Progress) -> None:
    """Runs a task in its place. `write` is given each message, as one line of JSON."""

    def send(reply: Reply) -> None:
        write(to_json({"reply": reply}))

    try:
        site.check_model()
        task.work(site, send, prefixed(task.title, progress))
    except (JaxprofError, KeyboardInterrupt) as error:
        write(to_json({"failure": Failure.of(error)}))
    else:
        write(to_json({"finished": True}))


def to_json(message: object) -> str:
    """A run's own records are written with their saved fields."""

    def fields(record: Any) -> Any:
        return saved_values(record) if type(record) in SAVED_FIELDS else vars(record)

    return json.dumps(message, default=fields, allow_nan=False)


def read_message(task: Task[Reply], document: Any) -> Reply | Failure | Finished:
    """Raises ValueError for a message that makes no sense."""
    match document:
        case {"reply": reply}:
            return decode(task.reply, reply)
        case {"failure": failure}:
            return decode(Failure, failure)
        case {"finished": True}:
            return Finished()
    raise ValueError("it is neither a reply nor a failure")


def read_messages(task: Task[Reply], lines: bytes) -> Iterator[Reply | Failure | Finished]:
    """Stops at a line that is damaged, as the last one is if its process was killed."""
    with suppress(ValueError):
        for line in lines.splitlines():
            yield read_message(task, json.loads(line))


def has_ended(messages: Sequence[object]) -> bool:
    """Whether a task's messages are all there."""
    return bool(messages) and isinstance(messages[-1], (Finished, Failure))
