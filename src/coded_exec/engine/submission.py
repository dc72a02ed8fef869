"""A job on its way between its caller and the master, and the two ways of waiting for its end."""

import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

import msgspec

from ..backend.lifetime import require_not_forked
from ..buffers import Array
from ..channel.transport import OutgoingJob
from ..models.stragglers import Stragglers
from ..scheduling.job import Job, JobSpec, Layout, Task
from ..scheduling.simulator import PieceTimes, spread
from .layouts import ResidentLayout
from .work_queue import WorkQueue

# One reply: its task, the place of its first piece in the worker's shard, the number of pieces, and their value.
TaskReply = tuple[Task, int, int, Array]
# From the job's layout, its replies and the pieces to use, it gives the job's value and a bound on its error.
PieceDecoder = Callable[[ResidentLayout, Sequence[TaskReply], Collection[int]], tuple[object, float | None]]
# Says whether these pieces decode accurately enough, or the job should wait for more.
AccuracyRule = Callable[[ResidentLayout, Collection[int]], bool]


class BlockingWaiter:
    """For one caller that blocks until its job ends. A `Future` would add a twentieth to a small job's time."""

    def __init__(self) -> None:
        self.ended = self.began = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._pending = threading.Lock()  # held until the job ends
        self._pending.acquire()

    def claim(self) -> bool:
        return True

    def deliver(self, value: object, error: BaseException | None) -> None:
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
    """Unlike other futures, it can be cancelled while it runs.

    To allow that, it stays pending in the eyes of its base class until its result is claimed. Its callbacks run on a
    thread of their own, so that one which blocks holds up no other job.
    """

    def __init__(self, callbacks: WorkQueue) -> None:
        super().__init__()
        self.began = False
        self.stop: Callable[[], None] | None = None  # asks the master to cancel the job
        self._callbacks = callbacks
        self._deliverer: int | None = None  # the thread that is setting the result
        self._undelivered = threading.Lock()  # held until the job has ended and its record is kept
        self._undelivered.acquire()

    def claim(self) -> bool:
        """Says whether the result is still wanted. After this it cannot be cancelled."""
        self._deliverer, self.stop = threading.get_ident(), None
        return self.set_running_or_notify_cancel()

    def deliver(self, value: object, error: BaseException | None) -> None:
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
            self._undelivered.acquire(timeout=1)  # so that the caller finds the job's record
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
        if not self.done():
            require_not_forked()


class SubmittedJob(JobSpec, kw_only=True):
    """The dispatcher's `JobSpec`, with what the master needs to send the job and to hand its result back."""

    name: str  # of its data
    layout: ResidentLayout
    similar: Hashable  # what jobs that share a history have in common
    payload: Array
    function: int  # the key of a sum's function, or 0
    accurate: AccuracyRule | None
    decodes_user_code: Callable[[Sequence[TaskReply]], bool] | None
    waiter: BlockingWaiter | JobFuture
    complete: Callable[["SubmittedJob", Job, BaseException | None], None] | None
    number: int = 0  # among the jobs on its data, as its record counts them
    arrived: float = 0.0  # on the wall clock
    queued: float = 0.0  # the same moment, on the master's clock
    stragglers: Stragglers | None = None
    piece_times: PieceTimes | None = None  # injected
    drawn: tuple[float, ...] | None = None  # the injected time of each worker's whole task
    outgoing: OutgoingJob | None = None  # set when the job leaves the queue
    replies: list[TaskReply] = msgspec.field(default_factory=list)
    total: Array | None = None  # of the arrays that the workers kept, once a chain has brought it

    def move_to(self, layout: Layout) -> None:
        old, new = self.layout, cast(ResidentLayout, layout)
        super().move_to(new)
        self.layout, self.policy = new, new.policy_for(self.similar)
        if self.drawn:
            # Drawing again could run a user's code on the master's thread, so the draws are scaled.
            drawn = dict(zip(old.code.workers, self.drawn, strict=True))
            factor = new.code.size * new.share / (old.code.size * old.share)
            times = (drawn.get(worker, self.drawn[worker % old.code.n]) for worker in new.code.workers)
            self.drawn = tuple(factor * time for time in times)
            self.piece_times = spread(self.drawn, new.code)

    def deliver(self, job: Job, error: BaseException | None) -> None:
        """Called once, after the job has ended."""
        assert self.complete
        self.complete(self, job, error)
        # A hung worker's unanswered task refers to this object, and must not keep the data or the cluster alive.
        self.complete = self.accurate = None
        self.replies, self.total, self.waiter = [], None, _NOBODY


_NOBODY = BlockingWaiter()
