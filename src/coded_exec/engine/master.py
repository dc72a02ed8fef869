"""The master: one thread that feeds the dispatcher and the roster, and does what they answer.

It alone touches them and the sockets. Other threads only post to it and wait, so a Ctrl-C can never leave a frame
or a job half done. docs/architecture.md shows the threads.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from ..backend.objects import store
from ..backend.primitives import (
    is_up,
    node_address,
)
from ..channel.direct import DirectTransport
from ..channel.frames import FailedFrame, Message, MissedFrame, PiecesFrame, RelayedFrame, StoppedFrame
from ..channel.ray_transport import RayTransport
from ..channel.transport import OutgoingJob, Transport
from ..errors import CodedExecError
from ..scheduling.dispatcher import BeginJob, CheckAccuracy, Dispatcher, FinishJob, StopTask
from ..scheduling.job import Job, Task, WorkerView
from ..scheduling.simulator import delays
from ..scheduling.supervisor import (
    ConnectWorker,
    KillWorker,
    LoadData,
    SpawnWorker,
    Supervisor,
    WaitEnded,
    WorkerState,
)
from . import explanations
from .launcher import Actors
from .explanations import Raised
from .kernel import Recipe
from .submission import BlockingWaiter, SubmittedJob, forked
from .work_queue import WorkQueue

# Up to these, a check or a decode takes about as long as handing it over.
LIGHT_BYTES, LIGHT_PIECES = 100_000, 128


@dataclass(frozen=True)
class WorkerInfo:
    """A worker as it is now. `node` is its node's address and `node_id` Ray's name for that node."""

    index: int
    pid: int
    node: str
    node_id: str
    state: WorkerState


class Master:
    def __init__(
        self,
        n: int,
        transport: str,
        port: int,
        options: dict[str, Any],
        restarts: int,
        in_flight: int,
        timeout: float,
    ) -> None:
        self.n, self.keys = n, itertools.count(1)
        self.transport: Transport = (
            DirectTransport(n, node_address(), port, silence=min(max(timeout / 5, 2), 10))
            if transport == "direct"
            else RayTransport(store, is_up)
        )
        self.transport.listener = self
        self._dispatcher = dispatcher = Dispatcher(n, in_flight, timeout)
        self._supervisor = Supervisor(n, restarts, dispatcher.changed, dispatcher.is_stuck)
        self._actors = Actors(self._supervisor, self.transport, options)
        # With one job in flight, one thread decodes, so that results and records keep their order.
        self._decoding, self._chores = WorkQueue("decoding", in_flight), WorkQueue("chores")
        self.callbacks = WorkQueue("callbacks")
        self._recipes: dict[int, Sequence[Recipe]] = {}
        self._waits: dict[int | None, tuple[Future[Any], Callable[[WaitEnded], BaseException | None]]] = {}
        self._unfinished: dict[Any, None] = {}  # requests and futures that callers wait for
        self._admitting, self._pid = threading.Lock(), os.getpid()
        self._closed: CodedExecError | None = None
        self._thread = threading.Thread(target=self._run, name="coded-exec master", daemon=True)
        self._thread.start()

    # For any thread

    def workers(self) -> list[WorkerInfo]:
        return [
            WorkerInfo(m.index, m.pid, m.node, m.node_id, "dead" if self._closed else m.state)
            for m in self._supervisor.members
        ]

    def require_open(self) -> None:
        if os.getpid() != self._pid:
            raise forked()
        if self._closed:
            raise type(self._closed)(*self._closed.args) from self._closed.__cause__

    def start(self, seconds: float) -> None:
        explain = partial(explanations.of_start, members=self._supervisor.members, seconds=seconds)
        self._wait(None, explain, lambda: self._supervisor.start(seconds, perf_counter()))

    def load(
        self,
        key: int,
        recipes: Sequence[Recipe],
        enough: Callable[[Collection[int]], bool],
        seconds: float,
        remedy: str,
        grace: float | None = None,
    ) -> tuple[int, ...]:
        """Has each worker hold what its recipe builds, until `release`. Returns those that do not have it yet."""

        def want() -> None:
            self._recipes[key] = recipes
            self._dispatcher.keys.add(key)
            self._supervisor.want(key, enough, seconds, perf_counter(), grace)

        explain = partial(explanations.of_load, members=self._supervisor.members, key=key, remedy=remedy)
        return self._wait(key, explain, want)

    def share(self, key: int, recipe: Recipe) -> None:
        """Gives every worker something small, and does not wait."""

        def want() -> None:
            self._recipes[key] = [recipe] * self.n
            self._supervisor.want(key, None, 0, perf_counter())

        self.transport.post(want)

    def release(self, keys: Sequence[int]) -> None:
        """Frees what the workers hold under these keys, and ends its jobs. Safe in a finalizer, and to repeat."""
        if not self._closed and os.getpid() == self._pid:
            self.transport.post(partial(self._release, keys))

    def submit(self, request: SubmittedJob) -> None:
        self._admit(request, lambda: self._dispatcher.submit(request, perf_counter()))

    def cancel(self, request: SubmittedJob, why: str) -> None:
        self.transport.post(lambda: self._dispatcher.cancel(request, CodedExecError(why), perf_counter()))

    def close(self) -> None:
        self._refuse(
            CodedExecError("this cluster is closed. Use it inside its `with` block, or make a new one.")
        )
        self.transport.post(lambda: None)
        self._thread.join()
        self._actors.close()
        for lane in self._chores, self._decoding, self.callbacks:
            lane.close(60 if lane is self._decoding else 5)

    def _refuse(self, error: CodedExecError) -> None:
        with self._admitting:
            self._closed = self._closed or error

    def _admit(self, waiting: Any, action: Callable[[], None]) -> None:
        with self._admitting:
            if self._closed:
                self.require_open()
            self._unfinished[waiting] = None
        self.transport.post(action)

    def _wait(self, key: int | None, explain: Callable[[WaitEnded], Any], ask: Callable[[], None]) -> Any:
        def begin() -> None:
            self._waits[key] = future, explain
            ask()

        self._admit(future := Future[Any](), begin)
        return future.result()

    # The master's own thread

    def _run(self) -> None:
        dispatcher, supervisor, poll = self._dispatcher, self._supervisor, self.transport.poll
        try:
            while not self._closed:
                now = perf_counter()
                if now >= (next_tick := min(dispatcher.next_tick, supervisor.next_tick)):
                    poll(0)  # replies that are already here are not late
                    dispatcher.tick(now)
                    supervisor.tick(now)
                else:
                    poll(min(next_tick - now, 1.0))
                if dispatcher.actions or supervisor.actions:
                    self._obey()
                self.transport.flush()
            dispatcher.cancel_all(lambda spec: True, self._closed, perf_counter())
            supervisor.actions.clear()
            self._obey()
        except BaseException as error:  # nothing may be left waiting on a thread that has gone
            failure = CodedExecError(f"the master stopped ({error!r}). Make a new Cluster.")
            failure.__cause__ = error
            self._refuse(failure)
        with self._admitting:
            left, self._unfinished = self._unfinished, {}
        for waiting in left:
            if isinstance(waiting, Future):
                waiting.set_exception(self._closed)
            else:
                (job := Job(waiting.code, WorkerView((), ()), perf_counter())).end("cancelled", job.began)
                self._chores.put(partial(waiting.deliver, job, self._closed))
        self._recipes.clear()
        self.transport.close()

    def on_messages(self, worker: int, messages: Sequence[Message]) -> None:
        dispatcher, now = self._dispatcher, perf_counter()
        for job, duration, frame, array in messages:
            if type(frame) is PiecesFrame:
                if task := dispatcher.pieces(worker, job, frame.first, frame.count, duration, now):
                    task.job.spec.replies.append((task, frame.first, frame.count, array))
                    # A set is judged before more replies are read.
                    if dispatcher.actions and type(dispatcher.actions[-1]) is CheckAccuracy:
                        self._check(*dispatcher.actions.pop())  # type: ignore[misc]
            elif type(frame) is StoppedFrame:
                dispatcher.stopped(worker, job, frame.first, now)
            elif type(frame) is RelayedFrame:
                dispatcher.relayed(worker, job, now)
            elif type(frame) is MissedFrame:
                dispatcher.missed(worker, job, frame.first, now)
            elif type(frame) is FailedFrame:
                dispatcher.failed(worker, job, frame.first, Raised(worker, frame.text), now)

    def on_unlinked(self, worker: int) -> None:
        self._supervisor.unlinked(worker, perf_counter())

    def is_owed(self, worker: int) -> bool:
        return bool(self._dispatcher.sent[worker])

    def _obey(self) -> None:
        dispatcher, transport = self._dispatcher, self.transport
        while dispatcher.actions or self._supervisor.actions:
            actions: list[Any] = dispatcher.actions
            dispatcher.actions, rest = [], []
            for action in actions:
                kind = type(action)
                if kind is Task:
                    request = action.job.spec
                    try:
                        transport.run(
                            request.order, action, delays(request.ends, action) if request.ends else ()
                        )
                    except CodedExecError as error:
                        dispatcher.failed(action.worker, request.job_id, action.first, error, perf_counter())
                elif kind is StopTask:
                    transport.stop(action.task.worker, action.task.job.spec.job_id, action.task.first)
                elif kind is BeginJob:
                    request = action.spec
                    slot = request.argument.slot if request.argument else -1
                    request.order = OutgoingJob(
                        request.job_id, request.key, request.function, request.payload, slot
                    )
                    request.end.began = True
                else:
                    rest.append(action)
            transport.flush()  # the workers go first
            for action in rest:
                if type(action) is FinishJob:
                    self._finish(action.spec, action.job)  # type: ignore[arg-type]
                elif type(action) is CheckAccuracy:
                    self._check(action.spec, action.pieces)  # type: ignore[arg-type]
                else:
                    self._supervisor.replace(action.worker, perf_counter())
            if self._supervisor.actions:
                self._obey_supervisor()

    def _obey_supervisor(self) -> None:
        actions, self._supervisor.actions = self._supervisor.actions, []
        for action in actions:
            match action:
                case SpawnWorker():
                    self._actors.spawn(action)
                case ConnectWorker():
                    self._actors.connect(action)
                case LoadData():
                    self._actors.load(action, self._recipes.get(action.key or 0))
                case KillWorker():
                    self.transport.drop(action.worker)
                    self._actors.kill(action)
                case WaitEnded():
                    future, explain = self._waits.pop(action.key)
                    del self._unfinished[future]
                    error = explain(action)
                    future.set_result(action.missing) if error is None else future.set_exception(error)
                case _:
                    self._actors.survey()

    def _release(self, keys: Sequence[int]) -> None:
        for key in keys:
            self._recipes.pop(key, None)
            self._dispatcher.release(key, perf_counter())
            self._supervisor.drop(key, perf_counter())

    def _check(self, request: SubmittedJob, pieces: tuple[int, ...]) -> None:
        def verdict() -> Callable[[], None]:
            accurate = True
            with contextlib.suppress(Exception):  # decoding will meet it too, and report it
                accurate = not request.accurate or request.accurate(pieces)
            return lambda: self._dispatcher.judged(request, accurate, perf_counter())

        if len(pieces) <= LIGHT_PIECES:
            verdict()()
        else:
            self._chores.put(lambda: self.transport.post(verdict()))

    def _finish(self, request: SubmittedJob, job: Job) -> None:
        del self._unfinished[request]
        job.spec, dispatcher, replies = request, self._dispatcher, request.replies
        if job.outcome != "done":
            error = explanations.of_job(job, self._supervisor.members, perf_counter())
            lane = self._decoding if request.order and dispatcher.in_flight == 1 else self._chores
            if request.runs_user_code and isinstance(job.reason, Raised):
                lane, where = self._decoding, explanations.name(self._supervisor.members[job.reason.worker])
                raised = partial(self._actors.failure, job.reason.worker, request.job_id, where)
                lane.put(lambda: request.deliver(job, raised() or error))
            else:
                lane.put(partial(request.deliver, job, error))
        elif replies[0][3].nbytes > LIGHT_BYTES or len(job.pieces) > LIGHT_PIECES:
            dispatcher.send_stops()  # the losers would take cores from the decoding
            self._decoding.put(partial(request.deliver, job, None))
        elif dispatcher.serving or self._decoding.unfinished or type(request.end) is not BlockingWaiter:
            (self._decoding if dispatcher.in_flight == 1 else self._chores).put(
                partial(request.deliver, job, None)
            )
        else:  # there is no other job to hold up
            request.deliver(job, None)
