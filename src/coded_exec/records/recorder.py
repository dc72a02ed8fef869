"""Where the records and events of one cluster or executor go: the latest stay in memory, and all go to its log."""

import contextlib
import math
import os
import secrets
import threading
import time
from collections import deque
from queue import Empty, SimpleQueue

from .events import Event, EventKind, EventLogger
from .log import Log, warn_of_logging
from .record import Record

MAX_KEPT = 10_000  # records that a recorder holds in memory, and events too
# In those records together. Each takes up to 230 bytes, and a sum may have one for each part.
MAX_KEPT_ATTEMPTS = 300_000


class Recorder:
    """For any thread. It never raises, since no fault in logging may cost a result."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.run = secrets.token_hex(4)  # tells this run's records from others in the same file
        # A reader takes a `copy()` of these two, which is atomic.
        self.records: deque[Record] = deque()
        self.events: deque[Event] = deque(maxlen=MAX_KEPT)
        self.log = None if path is None else Log(path)
        # A logging handler is a user's code, and may block. So events wait here for a thread that can afford that.
        self._unshown: SimpleQueue[Event | None] = SimpleQueue()
        self._logger = EventLogger()
        self._attempts = 0  # in `records`
        self._lock = threading.Lock()

    def write(self, record: Record, completes: int | None = None) -> None:
        """`completes` is the number under which the log has had this record's attempts so far, if it has."""
        records = self.records
        with self._lock:
            self._attempts += len(record.attempts)
            while records and (len(records) >= MAX_KEPT or self._attempts > MAX_KEPT_ATTEMPTS):
                self._attempts -= len(records.popleft().attempts)
            records.append(record)
        if self.log:
            try:
                self.log.append(record, completes)
            except Exception as error:
                warn_of_logging(f"a record could not be logged: {error!r}. The job itself is not affected.")

    def event(
        self, kind: EventKind, message: str, worker: int | None = None, node: str | None = None
    ) -> None:
        self.events.append(event := Event(time.time(), kind, worker, node or None, message, self.run))
        if self.log:
            self.log.append_event(event)
        self._unshown.put(event)

    def show_events(self, seconds: float) -> None:
        """Passes events to Python's logging as they come, for that long or until `wake`."""
        until = time.monotonic() + seconds
        with contextlib.suppress(Empty):
            while event := self._unshown.get(timeout=max(0.0, until - time.monotonic())):
                self._logger.show(event)
        self._logger.tick(time.time())

    def wake(self) -> None:
        self._unshown.put(None)

    def close(self) -> None:
        while not self._unshown.empty():
            self.show_events(0)
        self._logger.tick(math.inf)
        if self.log:
            self.log.close()
