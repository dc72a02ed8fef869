"""The master: one thread that serves jobs in order of arrival, and does what their state machines answer.

Callers only queue and wait, so a Ctrl-C can never leave a socket or a job half updated.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from ..channel.messages import FAILED, LAST, PIECE
from ..channel.wire import Array
from ..codes.code import Code
from ..errors import CodedExecError, JobTimeout, NotEnoughWorkers
from ..scheduling.job import NOTHING, Actions, Job, Outcome
from ..scheduling.policies import Policy
from .awaited import Awaited
from .pool import Pool
from .transport import Task

WINDOW = 2  # unanswered tasks per worker. With a bound, a paused worker costs no memory and has no backlog.
# A new task stops the one before. So stops wait this long, in case the next job makes them needless.
STOP_DELAY = 0.001
STOP_FIRST_BYTES = 100_000  # with replies this large, decoding takes long enough to stop the others first


@dataclass(eq=False)
class Request:
    """A job, from its arrival to its end. `finish` is called once, on the master's thread, to set `future`."""

    matrix: int
    layout: Code
    policy: Policy
    x: Array
    accurate: Callable[[Collection[int]], bool]
    delays: list[list[float]] | None
    timeout: float
    deadline: float  # by perf_counter, so it counts the time in the queue too
    finish: Callable[["Request", Job], None]
    future: Future[Any] | Awaited
    began: float = 0.0
    results: dict[int, Array] = field(default_factory=dict)
    error: BaseException | None = None


class Master:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._transport = pool.transport
        self._transport.listener = self
        pool.on_change = self._on_change
        self._n = len(pool.workers)
        self._nodes = [""] * self._n
        self._queue: deque[Request] = deque()
        self._admitting = threading.Lock()
        self._closed: CodedExecError | None = None
        self._unanswered: dict[int, int] = {}  # has exactly the linked workers
        self._held: set[int] = set()  # workers whose task waits for room in their window
        self._unstopped: dict[int, int] = {}  # worker: the job that it may still be working on
        self._stop_at = math.inf
        self._failures: dict[int, str] = {}
        self._serial = 0
        self._current: tuple[Request, Job] | None = None
        self._thread = threading.Thread(target=self._run, name="coded-exec master", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        with self._admitting:
            self.require_open()
            self._queue.append(request)
        self._transport.post(_nothing)

    def require_open(self) -> None:
        if self._closed:
            raise type(self._closed)(*self._closed.args) from self._closed.__cause__

    @property
    def is_calling(self) -> bool:
        return threading.current_thread() is self._thread

    def abandon(self, request: Request, error: BaseException) -> None:
        """Ends a job, queued or running, with this error."""
        self._transport.post(partial(self._abandon, lambda other: other is request, error))

    def release(self, matrix: int) -> None:
        """Frees a matrix's shards and ends its jobs. Safe in a finalizer."""
        self._transport.post(
            partial(self._abandon, lambda request: request.matrix == matrix, _closed_matrix())
        )
        self._transport.post(partial(self.pool.unload, matrix))

    def close(self) -> None:
        self._refuse(
            CodedExecError("this cluster is closed. Use it inside its `with` block, or make a new one.")
        )
        self._transport.post(_nothing)
        if not self.is_calling:
            self._thread.join()

    def _refuse(self, error: CodedExecError) -> None:
        with self._admitting:
            self._closed = self._closed or error

    def _run(self) -> None:
        try:
            while not self._closed:
                self._step()
        except BaseException as error:  # nothing may be left waiting on a thread that has gone
            failure = CodedExecError(f"the master stopped ({error!r}). Make a new Cluster.")
            failure.__cause__ = error
            self._refuse(failure)
        self._unanswered.clear()
        self._abandon(lambda request: True, self._closed or CodedExecError())
        self._transport.close()

    def _step(self) -> None:
        if self._current is None and self._queue:
            self._begin(self._queue.popleft())
            return
        now = perf_counter()
        if now >= self._stop_at:
            self._send_stops()
        wait = self._stop_at - now
        if self._current:
            request, job = self._current
            wait = min(wait, request.began + job.alarm - now)
        self._transport.poll(min(max(wait, 0), 3600))
        if self._current:
            request, job = self._current
            self._act(job.tick(perf_counter() - request.began))

    def _begin(self, request: Request) -> None:
        now = request.began = perf_counter()
        timeout = min(request.timeout, request.deadline - now)
        job = Job(request.layout, request.policy, self._nodes, timeout, request.accurate)
        if not request.future.set_running_or_notify_cancel():
            return
        self._serial += 1
        self._current = request, job
        self._failures = {}
        if timeout <= 0:
            self._act(job.end("timeout", 0.0))
            return
        matrix, linked = request.matrix, self._unanswered
        try:
            if matrix not in self.pool.matrices:
                raise _closed_matrix()
            self._transport.stage(Task(self._serial, matrix, request.x, request.layout.chunks))
        except CodedExecError as error:
            request.error = error
        down = [w.index for w in self.pool.workers if matrix not in w.loaded or w.index not in linked]
        gone = [worker for worker in down if self._is_gone(worker, request)]
        self._act(job.end("failed", 0.0) if request.error else job.begin(down, gone))

    def _is_gone(self, index: int, request: Request) -> bool:
        worker = self.pool.workers[index]
        error = worker.unloadable.get(request.matrix)
        if isinstance(error, CodedExecError):  # the source of the shards has changed
            request.error = CodedExecError(*error.args)
        return worker.state == "dead" or error is not None

    def on_link(self, worker: int, up: bool) -> None:
        self._held.discard(worker)
        self._unstopped.pop(worker, None)
        if up:
            self._unanswered[worker] = 0
        else:
            del self._unanswered[worker]
        self.pool.workers[worker].linked = up
        self.pool.workers[worker].wake.set()
        self._on_change(worker)

    def _on_change(self, index: int) -> None:
        worker = self.pool.workers[index]
        self._nodes[index] = worker.identity.node
        if self._current is None:
            return
        request, job = self._current
        now = perf_counter() - request.began
        if request.matrix in worker.loaded and index in self._unanswered:
            self._act(job.back(index, now))
        else:
            gone = self._is_gone(index, request)
            self._act(job.end("failed", now) if request.error else job.lost(index, now, for_good=gone))

    def on_reply(self, worker: int, job: int, kind: int, chunk: int, value: Array | None) -> None:
        if kind != PIECE:
            self._unanswered[worker] -= 1
            if self._unstopped.get(worker) == job:
                del self._unstopped[worker]
            if worker in self._held:
                self._held.remove(worker)
                self._send(worker)
        if self._current is None or job != self._serial or value is None:
            return
        request, machine = self._current
        now = perf_counter() - request.began
        if kind in (PIECE, LAST):
            request.results[worker * request.layout.chunks + chunk] = value
            self._act(machine.result(worker, chunk, now))
        elif kind == FAILED:
            self._failures[worker] = value.tobytes().decode(errors="replace")
            self._act(machine.lost(worker, now, for_good=True))

    def _act(self, actions: Actions) -> None:
        if actions is NOTHING or self._current is None:
            return
        request, job = self._current
        for worker in actions.start:
            self._send(worker)
        for worker in actions.stop:
            if worker in self._held:
                self._held.remove(worker)
            else:
                self._unstopped[worker] = self._serial
        if job.outcome is None:
            self._send_stops()
            return
        self._current = None
        self._held.clear()
        if job.outcome != "done":
            request.error = request.error or self._explain(request, job)
        elif next(iter(request.results.values())).nbytes > STOP_FIRST_BYTES:
            self._send_stops()
        request.finish(request, job)
        self._stop_at = perf_counter() + STOP_DELAY if self._unstopped else math.inf

    def _send(self, worker: int) -> None:
        assert self._current is not None
        request = self._current[0]
        if self._unanswered[worker] >= WINDOW:
            self._held.add(worker)
            return
        self._unanswered[worker] += 1
        self._unstopped.pop(worker, None)
        self._transport.send(worker, request.delays[worker] if request.delays else ())

    def _send_stops(self) -> None:
        for worker, job in self._unstopped.items():
            if worker in self._unanswered:
                self._transport.stop(worker, job)
        self._unstopped.clear()
        self._stop_at = math.inf

    def _abandon(self, chosen: Callable[[Request], bool], error: BaseException) -> None:
        outcome: Outcome = "timeout" if isinstance(error, JobTimeout) else "cancelled"
        if self._current and chosen(self._current[0]):
            request, job = self._current
            request.error = None if outcome == "timeout" else error  # a running job can say who is late
            self._act(job.end(outcome, perf_counter() - request.began))
        for request in [request for request in self._queue.copy() if chosen(request)]:
            self._queue.remove(request)
            if request.future.set_running_or_notify_cancel():
                request.began, request.error = perf_counter(), error
                job = Job(request.layout, request.policy, self._nodes)
                job.end(outcome, 0.0)
                request.finish(request, job)

    def _explain(self, request: Request, job: Job) -> CodedExecError:
        layout = request.layout
        if job.outcome == "failed":
            if self._failures:
                worker, text = next(iter(self._failures.items()))
                return CodedExecError(f"{self.pool.name(worker)} could not compute its task: {text}")
            return NotEnoughWorkers(
                f"too few of the {layout.n} workers are left for k={layout.k}, and their restarts are used up or "
                f"switched off. Lost: {self.pool.names(job.down, request.matrix)}. "
                "Encode with a smaller k, or make a new Cluster with more restarts=."
            )
        late = job.down | {attempt.worker for attempt in job.attempts if attempt.outcome == "stopped"}
        if not late:
            return queued_too_long()
        return JobTimeout(
            f"the job had {len(job.pieces)} of the {layout.k * layout.chunks} results that it needs after "
            f"{perf_counter() - request.began:.3g} s. No answer from {self.pool.names(late, request.matrix)}. "
            "Raise timeout=, or encode with a smaller k."
        )


def _closed_matrix() -> CodedExecError:
    return CodedExecError("the matrix was closed before this job ended. Wait for results before closing.")


def queued_too_long() -> JobTimeout:
    return JobTimeout(
        "the job's time ran out while it waited behind earlier jobs. Raise timeout=, or queue fewer."
    )


def _nothing() -> None:
    """Posted only to wake the master."""
