"""What a cluster shares with its matrices, its data and its jobs. It is closed once none of them is left."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from ..backend.nodes import shard_room
from ..errors import CodedExecError
from ..models.stragglers import Stragglers
from ..records import Recorder
from .master import Master


class Injection(NamedTuple):
    stragglers: Stragglers | None
    epoch: int  # counts assignments, after each of which jobs are numbered from 0 again


class Closer:
    """Closes the workers at once, and Ray when the last thread that is using it is done."""

    def __init__(self, workers: contextlib.ExitStack, session: contextlib.ExitStack) -> None:
        self._workers, self._session, self._pid = workers, session, os.getpid()
        self._lock = threading.RLock()
        self._users = 1
        self._open = True
        atexit.register(self.close)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._open:
                self._workers.close()
                self._open = False
                self._leave()

    def close_soon(self) -> None:
        """For a finalizer, which may run on any thread, even one that closing waits for."""
        if self._open and os.getpid() == self._pid:
            with contextlib.suppress(RuntimeError):  # Python is exiting, and will call `close`
                threading.Thread(target=self.close, name="coded-exec closing", daemon=True).start()

    @contextlib.contextmanager
    def held_open(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            self._leave()

    def _leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._session.close()
                atexit.unregister(self.close)


class Context:
    def __init__(
        self,
        master: Master,
        recorder: Recorder,
        closer: Closer,
        timeout: float,
        stragglers: Stragglers | None,
    ) -> None:
        self.master, self.recorder, self.closer, self.timeout = master, recorder, closer, timeout
        self.injection = Injection(stragglers, 0)
        self.arrivals = threading.RLock()
        # Bytes on each worker.
        self.held: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
        weakref.finalize(self, closer.close_soon).atexit = False

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Keeps Ray up for the caller's own use of it. If the cluster is closed meanwhile, that is the error."""
        self.master.require_open()
        with self.closer.held_open():
            try:
                self.master.require_open()
                yield
                self.master.require_open()
            except CodedExecError:
                self.master.require_open()
                raise

    def homes(self) -> list[str | None]:
        """For each worker, the node whose object store should get its data. None, if it is not up."""
        return [worker.node_id if worker.state == "up" else None for worker in self.master.workers()]

    def room(self) -> float:
        """How many more bytes each worker can hold."""
        return shard_room(
            (worker.node_id for worker in self.master.workers()), sum(self.held.copy().values())
        )

    def check_fit(self, bytes_each: float, what: str, remedy: str) -> None:
        if bytes_each > (room := self.room()):
            raise CodedExecError(
                f"the {what}, each of the {self.master.n} workers would hold at least {bytes_each / 1e6:,.0f} MB, and "
                f"there is room for {max(room, 0) / 1e6:,.0f} MB each. {remedy}, close other data, or add nodes."
            )
