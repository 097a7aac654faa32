"""A thread that the job does not see, since some scripts wait for all threads to end."""

import _thread
from collections.abc import Callable

_LONGEST_WAIT_S = 5.0


class HiddenThread:
    def __init__(self, work: Callable[[], None], on_fault: Callable[[Exception], None]) -> None:
        self._running = _thread.allocate_lock()
        self._running.acquire()
        self.ident = _thread.start_new_thread(self._run, (work, on_fault))

    def _run(self, work: Callable[[], None], on_fault: Callable[[Exception], None]) -> None:
        try:
            work()
        except Exception as error:
            on_fault(error)
        finally:
            self._running.release()

    @property
    def is_running(self) -> bool:
        return self._running.locked()

    def join(self) -> None:
        if self.ident != _thread.get_ident() and self._running.acquire(timeout=_LONGEST_WAIT_S):
            self._running.release()
