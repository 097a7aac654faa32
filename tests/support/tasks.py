"""Work for child processes, which must be able to import it."""

import os
import signal
import time
from dataclasses import dataclass

from jaxprof.errors import RequestError


@dataclass(frozen=True)
class Number:
    count: int


def count_then(ending, site, send, progress):
    send(Number(1))
    send(Number(2))
    if ending == "die":
        signal.raise_signal(signal.SIGKILL)
    if ending == "outlive":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)
    if ending == "fail":
        raise RequestError("It cannot be built.", "Mend it.") from ModuleNotFoundError()


class Refused(Exception):
    pass


class Counter:
    def __init__(self, progress):
        self._total, self._progress = 0, progress

    def add(self, amount):
        self._progress("Adding", 0.5)
        self._total += amount
        return self._total

    def throw(self, error):
        raise error

    def apply(self, function, *arguments):
        return function(*arguments)

    def close(self):
        pass
