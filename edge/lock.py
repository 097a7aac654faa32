"""One run at a time on a machine, whichever user starts it. The kernel frees a dead run's lock."""

import fcntl
import os
from contextlib import suppress
from typing import Optional

from .wire import Fault, FaultKind


class Lock:
    def __init__(self) -> None:
        # Not in TMPDIR, which may be one user's own.
        self._path = os.environ.get("JAXPROF_LOCK_FILE") or "/tmp/jaxprof.lock"
        self._descriptor: Optional[int] = None

    def take(self, wait: bool) -> bool:
        while self._descriptor is None:
            descriptor = self._open()
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                os.close(descriptor)
                return False
            if os.fstat(descriptor).st_nlink:
                self._descriptor = descriptor
            else:  # The last holder removed the file.
                os.close(descriptor)
        return True

    def remove(self) -> None:
        with suppress(OSError):  # The file may be another user's.
            os.unlink(self._path)

    def is_held_elsewhere(self) -> bool:
        return os.path.exists(self._path) and not self.take(wait=False)

    def _open(self) -> int:
        try:
            with suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
                os.chmod(self._path, 0o644)
            return os.open(self._path, os.O_RDONLY)
        except OSError as error:
            raise Fault(FaultKind.LOCK, f"{self._path}: {error.strerror}") from error
