"""Where a caller that blocks finds its job's end. A `Future` would add a twentieth to a small job."""

import threading
from typing import Any


class Awaited:
    """The part of `Future` that the master uses, for one waiting thread and no callbacks."""

    def __init__(self) -> None:
        self.ended = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def set_running_or_notify_cancel(self) -> bool:
        return True

    def set_result(self, value: Any) -> None:
        self._value, self.ended = value, True
        self._pending.release()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self.set_result(None)

    def wait(self, seconds: float) -> bool:
        return self._pending.acquire(timeout=seconds)

    def result(self) -> Any:
        if not self.ended:
            self._pending.acquire()
        if self._error is not None:
            raise self._error
        return self._value
