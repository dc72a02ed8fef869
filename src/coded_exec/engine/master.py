"""The master: one thread that tells the dispatcher and the supervisor what happened, and does what they answer.

It alone touches those state machines and the sockets. Other threads only post functions to it and wait, so a Ctrl-C
can never leave a frame or a job half done. It never blocks: Ray's calls, decoding and users' callbacks all go to
other threads, which docs/architecture.md lists.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, cast

from ..backend.lifetime import forked, require_not_forked
from ..backend.nodes import current_node
from ..backend.objects import store
from ..backend.primitives import is_up, node_address
from ..channel.direct import DirectTransport
from ..channel.frames import FailedFrame, Message, MissedFrame, PiecesFrame, RelayedFrame, StoppedFrame
from ..channel.ray_transport import RayTransport
from ..channel.transport import OutgoingJob, Transport
from ..errors import CodedExecError
from ..records import Recorder
from ..records.status import Status
from ..scheduling.dispatcher import BeginJob, CheckAccuracy, Dispatcher, FinishJob, ReplaceIfNeeded, StopTask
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
from .explanations import TaskRaised
from .kernel import Recipe
from .launcher import Launcher
from .submission import BlockingWaiter, SubmittedJob
from .work_queue import WorkQueue
from .worker_report import announce, cluster_status

# Up to these sizes, a job is checked or decoded in about the time that handing it to another thread would take.
SMALL_BYTES, SMALL_PIECES = 100_000, 128
WaitExplainer = Callable[[WaitEnded], BaseException | None]


@dataclass(frozen=True)
class WorkerInfo:
    """A worker as it is now. `node` is its node's address and `node_id` Ray's name for that node."""

    index: int
    pid: int
    node: str
    node_id: str
    state: WorkerState
    restarts: int = 0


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
        recorder: Recorder,
    ) -> None:
        self.n, self._recorder, self._node_id = n, recorder, current_node()
        self.names: dict[int, str] = {}  # of the data under each key, for events
        self._done = 0  # jobs that have ended
        self.keys = itertools.count(1)  # names for what the workers hold
        self.transport: Transport = (
            DirectTransport(n, node_address(), port, silence=min(max(timeout / 5, 2), 10))
            if transport == "direct"
            else RayTransport(store, is_up)
        )
        self.transport.listener = self
        self._dispatcher = dispatcher = Dispatcher(n, in_flight, timeout)
        self._supervisor = Supervisor(n, restarts, dispatcher.changed, dispatcher.is_stuck)
        self._launcher = Launcher(self._supervisor, self.transport, options)
        self.store_from = self._launcher.store_from
        # With one job in flight, one thread decodes, so that results and records keep their order.
        self._decoding = WorkQueue("decoding", in_flight)
        self._chores = WorkQueue("chores")  # for short work that must not wait behind a long decode
        self.callbacks = WorkQueue("callbacks")
        self._recipes: dict[int, Sequence[Recipe]] = {}  # by key, kept for workers that restart
        # By key, or None for the start: the future of a caller that waits, and what turns the outcome into an error.
        self._waits: dict[int | None, tuple[Future[tuple[int, ...]], WaitExplainer]] = {}
        # All that callers wait for. The lock makes sure that each is either refused or failed when the master stops.
        self._unfinished: dict[SubmittedJob | Future[tuple[int, ...]], None] = {}
        self._admitting = threading.Lock()
        self._closed: CodedExecError | None = None  # why it takes no more work
        self._thread = threading.Thread(target=self._run, name="coded-exec master", daemon=True)
        self._thread.start()

    # For any thread

    def workers(self) -> list[WorkerInfo]:
        return [
            WorkerInfo(m.index, m.pid, m.node, m.node_id, "dead" if self._closed else m.state, m.restarts)
            for m in self._supervisor.members
        ]

    def status(self) -> Status:
        members = () if self._closed else self._supervisor.members
        return cluster_status(members, self._dispatcher, self._recorder, self._done, self._node_id)

    def require_open(self) -> None:
        require_not_forked()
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
    ) -> tuple[int, ...]:
        """Has each worker hold what its recipe builds, until `release`.

        It returns once `enough` accepts the workers that have it and the rest have had a little longer. The result
        is the workers that are still without it.
        """

        def want() -> None:
            self._recipes[key] = recipes
            self._dispatcher.keys.add(key)
            self._supervisor.want(key, enough, seconds, perf_counter())

        explain = partial(explanations.of_load, members=self._supervisor.members, key=key, remedy=remedy)
        return self._wait(key, explain, want)

    def share(self, key: int, recipe: Recipe) -> None:
        """Gives every worker the same small thing, such as a sum's function, and does not wait."""

        def want() -> None:
            self._recipes[key] = [recipe] * self.n
            self._supervisor.want(key, None, 0, perf_counter())

        self.transport.post(want)

    def release(self, keys: Sequence[int]) -> None:
        """Frees what the workers hold under these keys, and ends its jobs. Safe in a finalizer, and to repeat."""
        if not self._closed and not forked():
            self.transport.post(partial(self._release, keys))

    def submit(self, submitted: SubmittedJob) -> None:
        self._admit(submitted, lambda: self._dispatcher.submit(submitted, perf_counter()))

    def cancel(self, submitted: SubmittedJob, why: str) -> None:
        self.transport.post(lambda: self._dispatcher.cancel(submitted, CodedExecError(why), perf_counter()))

    def close(self) -> None:
        self._refuse(
            CodedExecError("this cluster is closed. Use it inside its `with` block, or make a new one.")
        )
        self.transport.post(lambda: None)  # wakes the thread
        self._thread.join()
        self._launcher.close()
        for queue, seconds in (self._chores, 5), (self._decoding, 60), (self.callbacks, 5):
            queue.close(seconds)

    def _refuse(self, error: CodedExecError) -> None:
        with self._admitting:
            self._closed = self._closed or error

    def _admit(self, waiting: SubmittedJob | Future[tuple[int, ...]], action: Callable[[], None]) -> None:
        with self._admitting:
            if self._closed:
                self.require_open()
            self._unfinished[waiting] = None
        self.transport.post(action)

    def _wait(self, key: int | None, explain: WaitExplainer, ask: Callable[[], None]) -> tuple[int, ...]:
        def begin() -> None:
            self._waits[key] = future, explain
            ask()

        self._admit(future := Future[tuple[int, ...]](), begin)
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
                while supervisor.news:
                    announce(self._recorder, supervisor.news.pop(0), self.names)
                if dispatcher.actions or supervisor.actions:
                    self._obey()
                self.transport.flush()
            dispatcher.cancel_all(lambda spec: True, self._closed, perf_counter())
            supervisor.actions.clear()
            self._obey()
        except BaseException as error:  # a bug, but no caller may be left waiting on a thread that has gone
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
                    assert array is not None
                    cast(SubmittedJob, task.job.spec).replies.append((task, frame.first, frame.count, array))
                    # Judge the set now. More replies would otherwise be read into a job that may be over.
                    if dispatcher.actions and type(dispatcher.actions[-1]) is CheckAccuracy:
                        self._check(*dispatcher.actions.pop())  # type: ignore[misc]
            elif type(frame) is StoppedFrame:
                dispatcher.stopped(worker, job, frame.first, now)
            elif type(frame) is RelayedFrame:
                dispatcher.relayed(worker, job, now)
            elif type(frame) is MissedFrame:
                dispatcher.missed(worker, job, frame.first, now)
            elif type(frame) is FailedFrame:
                dispatcher.failed(worker, job, frame.first, TaskRaised(worker, frame.text), now)

    def on_disconnected(self, worker: int) -> None:
        self._supervisor.unlinked(worker, perf_counter())

    def has_open_task(self, worker: int) -> bool:
        return bool(self._dispatcher.sent[worker])

    def _obey(self) -> None:
        """Does what the state machines have asked, until they ask for nothing more."""
        dispatcher, transport = self._dispatcher, self.transport
        while dispatcher.actions or self._supervisor.actions:
            actions: list[Any] = dispatcher.actions
            dispatcher.actions, rest = [], []
            for action in actions:
                kind = type(action)
                if kind is Task:
                    submitted = action.job.spec
                    try:
                        transport.run(
                            submitted.outgoing,
                            action,
                            delays(submitted.piece_times, action) if submitted.piece_times else (),
                        )
                    except CodedExecError as error:
                        dispatcher.failed(
                            action.worker, submitted.job_id, action.first, error, perf_counter()
                        )
                elif kind is StopTask:
                    transport.stop(action.task.worker, action.task.job.spec.job_id, action.task.first)
                elif kind is BeginJob:
                    submitted = action.spec
                    slot = submitted.argument.slot if submitted.argument else -1
                    submitted.outgoing = OutgoingJob(
                        submitted.job_id, submitted.key, submitted.function, submitted.payload, slot
                    )
                    submitted.waiter.began = True
                else:
                    rest.append(action)
            transport.flush()  # the workers get their tasks before any time goes to results
            for action in rest:
                if type(action) is FinishJob:
                    self._finish(action.spec, action.job)  # type: ignore[arg-type]
                elif type(action) is CheckAccuracy:
                    self._check(action.spec, action.pieces)  # type: ignore[arg-type]
                elif type(action) is ReplaceIfNeeded:
                    self._supervisor.replace_if_needed(*action, perf_counter())
                else:
                    self._supervisor.replace(action.worker, perf_counter())
            if self._supervisor.actions:
                self._obey_supervisor()

    def _obey_supervisor(self) -> None:
        actions, self._supervisor.actions = self._supervisor.actions, []
        for action in actions:
            match action:
                case SpawnWorker():
                    self._launcher.spawn(action)
                case ConnectWorker():
                    self._launcher.connect(action)
                case LoadData():
                    self._launcher.load(action, self._recipes.get(action.key or 0))
                case KillWorker():
                    self.transport.drop(action.worker)
                    self._launcher.kill(action.worker)
                case WaitEnded():
                    future, explain = self._waits.pop(action.key)
                    del self._unfinished[future]
                    error = explain(action)
                    future.set_result(action.missing) if error is None else future.set_exception(error)
                case _:
                    self._launcher.list_nodes()

    def _release(self, keys: Sequence[int]) -> None:
        for key in keys:
            self._recipes.pop(key, None)
            self.names.pop(key, None)
            self._dispatcher.release(key, perf_counter())
            self._supervisor.drop(key, perf_counter())

    def _check(self, submitted: SubmittedJob, pieces: tuple[int, ...]) -> None:
        def verdict() -> Callable[[], None]:
            accurate = True
            with contextlib.suppress(Exception):  # decoding will meet it too, and report it
                accurate = not submitted.accurate or submitted.accurate(pieces)
            return lambda: self._dispatcher.judged(submitted, accurate, perf_counter())

        if len(pieces) <= SMALL_PIECES:
            verdict()()
        else:
            self._chores.put(lambda: self.transport.post(verdict()))

    def _finish(self, submitted: SubmittedJob, job: Job) -> None:
        """Chooses the thread that delivers a job that has ended."""
        del self._unfinished[submitted]
        self._done += 1
        job.spec, dispatcher, members = submitted, self._dispatcher, self._supervisor.members
        # With one job in flight, all that ran go through one thread, which keeps them in order.
        queue = self._decoding if submitted.outgoing and dispatcher.in_flight == 1 else self._chores
        if job.outcome != "done":
            error = explanations.of_job(job, members, perf_counter())
            if submitted.runs_user_code and isinstance(job.reason, TaskRaised):
                worker = job.reason.worker
                raised = partial(
                    self._launcher.failure, worker, submitted.job_id, explanations.name(members[worker])
                )
                self._decoding.put(lambda: submitted.deliver(job, raised() or error))
            else:
                queue.put(partial(submitted.deliver, job, error))
        elif (
            submitted.replies[0][3].nbytes > SMALL_BYTES
            or len(job.pieces) > SMALL_PIECES
            or (submitted.decodes_user_code and submitted.decodes_user_code(submitted.replies))
        ):
            dispatcher.send_stops()  # or the losers would take cores from the decoding
            self._decoding.put(partial(submitted.deliver, job, None))
        elif dispatcher.serving or self._decoding.unfinished or type(submitted.waiter) is not BlockingWaiter:
            queue.put(partial(submitted.deliver, job, None))
        else:  # it is small and holds up no other job, so delivering it here saves waking a thread
            submitted.deliver(job, None)
