"""A job between its caller and the master, and the two ways of waiting for its end."""

import os
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgspec

from ..buffers import Array
from ..channel.transport import OutgoingJob
from ..errors import CodedExecError
from ..scheduling.dispatcher import JobSpec
from ..scheduling.job import Job, Task
from ..scheduling.simulator import PieceTimes
from .work_queue import WorkQueue

TaskReply = tuple[Task, int, int, Array]  # with the first place, the number of pieces, and their value


def forked() -> CodedExecError:
    return CodedExecError(
        "this process is a fork of the one that made the cluster, and a fork gets none of its threads. Use the "
        "cluster in the parent, or start the child with the 'spawn' method and make a Cluster there."
    )


class BlockingWaiter:
    """For one caller that blocks. A `Future` would add a twentieth to a small job."""

    def __init__(self) -> None:
        self.ended = self.began = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def claim(self) -> bool:
        return True

    def deliver(self, value: Any, error: BaseException | None) -> None:
        self._value, self._error, self.ended = value, error, True
        self._pending.release()

    def result(self) -> Any:
        self._pending.acquire()
        try:
            if self._error is not None:
                raise self._error
            return self._value
        finally:
            self._error = self._value = None


class JobFuture(Future[Any]):
    """Unlike other futures, it can be cancelled while it runs. Its callbacks get a thread of their own."""

    def __init__(self, callbacks: WorkQueue) -> None:
        super().__init__()
        self.began = False
        self.stop: Callable[[], None] | None = None
        self._callbacks, self._pid = callbacks, os.getpid()
        self._deliverer: int | None = None
        self._undelivered = threading.Lock()
        self._undelivered.acquire()

    def claim(self) -> bool:
        """Says whether the result is still wanted. After this it cannot be cancelled."""
        self._deliverer, self.stop = threading.get_ident(), None
        return self.set_running_or_notify_cancel()

    def deliver(self, value: Any, error: BaseException | None) -> None:
        if not self.cancelled():
            self.set_result(value) if error is None else self.set_exception(error)
        self._deliverer = None
        self._undelivered.release()

    def running(self) -> bool:
        return self.began and not self.done()

    def cancel(self) -> bool:
        self._check_process()
        stop = self.stop
        if super().cancel() and stop:
            stop()
            self._undelivered.acquire(timeout=1)  # for its record
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Any:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        def call(future: Future[Any]) -> None:
            if self._deliverer == threading.get_ident():
                self._callbacks.put(partial(fn, future))
            else:
                fn(future)

        super().add_done_callback(call)

    def _check_process(self) -> None:
        if os.getpid() != self._pid and not self.done():
            raise forked()


class SubmittedJob(JobSpec, kw_only=True):
    payload: Array
    function: int
    accurate: Callable[[Collection[int]], bool] | None
    end: BlockingWaiter | JobFuture
    ends: PieceTimes | None = None  # its injected times
    order: OutgoingJob | None = None
    replies: list[TaskReply] = msgspec.field(default_factory=list)

    def deliver(self, job: Job, error: BaseException | None) -> None:
        """Completes `end`. It is called once, after the job has ended."""
        raise NotImplementedError
