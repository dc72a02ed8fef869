"""Threads that take over from the master whatever may block or take long."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue


class WorkQueue:
    """Runs actions in order of arrival, up to `width` at a time. If that is over 1, only one thread may call `put`.

    A ThreadPoolExecutor would refuse work while Python exits, which is when an open cluster is closed.
    """

    def __init__(self, name: str, width: int = 1) -> None:
        self._name, self._width = f"coded-exec {name}", width
        self._actions: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.unfinished: deque[None] = deque()  # only its length counts. Unlike `+=`, its changes are atomic.
        self._threads: list[threading.Thread] = []
        self._add_thread()

    def put(self, action: Callable[[], object]) -> None:
        self.unfinished.append(None)
        if len(self._threads) < min(self._width, len(self.unfinished)):
            self._add_thread()
        self._actions.put(action)

    def close(self, seconds: float) -> None:
        """Waits up to that long for the actions that are already queued."""
        deadline = time.monotonic() + seconds
        for _ in self._threads:
            self._actions.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _add_thread(self) -> None:
        self._threads.append(threading.Thread(target=self._run, name=self._name, daemon=True))
        self._threads[-1].start()

    def _run(self) -> None:
        while action := self._actions.get():
            try:
                action()
            except BaseException:
                logging.getLogger("coded_exec").exception("exception in the thread %r", self._name)
            del action  # it may hold the last reference to a cluster, which must then close
            self.unfinished.pop()
