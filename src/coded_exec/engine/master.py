"""The master: one thread that tells the state machines of `scheduling` what happened, and does what they answer.

It alone touches those state machines and the sockets. Other threads only post functions to it and wait, so a Ctrl-C
can never leave a frame or a job half done. It never blocks: Ray's calls, decoding and users' callbacks all go to
other threads, which docs/architecture.md lists.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, cast

from ..backend.lifetime import forked, require_not_forked
from ..backend.nodes import current_node
from ..backend.objects import store
from ..backend.primitives import is_up, node_address
from ..backend.session import is_private
from ..buffers import Array
from ..channel.direct import DirectTransport
from ..channel.frames import (
    FailedFrame,
    KeptFrame,
    Message,
    MissedFrame,
    PiecesFrame,
    ProgressFrame,
    RelayedFrame,
    StoppedFrame,
)
from ..channel.ray_transport import RayTransport
from ..channel.transport import OutgoingJob, Transport
from ..errors import CodedExecError
from ..records import Recorder
from ..records.status import Status
from ..scheduling.chain import AskProgress, FreeValues, ReportBlocked, Route
from ..scheduling.dispatcher import BeginJob, CheckAccuracy, Dispatcher, FinishJob
from ..scheduling.hangs import ReplaceIfNeeded
from ..scheduling.job import Job, Task, WorkerView
from ..scheduling.members import LoadData, WorkerState, WorkerStatus
from ..scheduling.membership import ListNodes, Membership, Size
from ..scheduling.placement import FreeLayout, Mover, Placement, PrepareLayout
from ..scheduling.simulator import delays
from ..scheduling.supervisor import (
    ConnectWorker,
    KillWorker,
    SpawnWorker,
    Supervisor,
    WaitEnded,
)
from ..scheduling.windows import StopTask
from . import explanations
from .explanations import TaskRaised
from .kernel import Recipe
from .launcher import Launcher
from .layouts import ResidentCopy, ResidentLayout
from .submission import BlockingWaiter, SubmittedJob
from .work_queue import WorkQueue
from .worker_report import announce, announce_blocked, cluster_status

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
        self._recorder, self._node_id = recorder, current_node()
        self.names: dict[int, str] = {}  # of the data under each key, for events
        self._done = 0  # jobs that have ended
        self.keys = itertools.count(1)  # names for what the workers hold
        chains = transport == "direct" and not is_private()  # A private Ray has only one host.
        self.transport: Transport = (
            DirectTransport(n, node_address(), port, silence=min(max(timeout / 5, 2), 10), hubs=chains)
            if transport == "direct"
            else RayTransport(store, is_up)
        )
        self.transport.listener = self
        self._dispatcher = dispatcher = Dispatcher(0, in_flight, timeout, chains)
        self._supervisor = Supervisor(restarts, self._changed, dispatcher.windows.is_stuck)
        self._mover = Mover(self._supervisor, dispatcher, timeout)
        self.membership = Membership(self._supervisor, self._mover, heals=restarts > 0)
        self._moving = WorkQueue("moving")  # prepares new layouts
        self._launcher = Launcher(self._supervisor, self.transport, options)
        self.store_from = self._launcher.store_from
        # With one job in flight, one thread decodes, so that results and records keep their order.
        self._decoding = WorkQueue("decoding", in_flight)
        self._chores = WorkQueue("chores")  # for short work that must not wait behind a long decode
        self.callbacks = WorkQueue("callbacks")
        # By key, kept for workers that restart: each worker's recipe, or the one for them all.
        self._recipes: dict[int, Mapping[int, Recipe] | Recipe] = {}
        # By key, or None for a resize: the future of a caller that waits, and what turns the outcome into an error.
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
            for m in self.membership.listed()
        ]

    @property
    def placement(self) -> Placement:
        """The workers over which data is spread now."""
        return self._mover.placement

    def status(self) -> Status:
        members = () if self._closed else self.membership.listed()
        return cluster_status(members, self._dispatcher, self._recorder, self._done, self._node_id)

    def require_open(self) -> None:
        require_not_forked()
        if self._closed:
            raise type(self._closed)(*self._closed.args) from self._closed.__cause__

    def resize(self, size: Size, expected: int, seconds: float) -> None:
        """Also starts the cluster. It waits up to that long for the least workers, and a little for the `expected`."""

        def explain(ended: WaitEnded) -> BaseException | None:
            return explanations.of_resize(
                ended, self._supervisor.members, size, seconds, self.membership.error
            )

        def ask() -> None:
            # It is checked on this thread, so that it comes after the closing of a matrix just before.
            if size.most < (pinned := len(self.membership.pinned())):
                raise ValueError(
                    f"{pinned} workers hold a matrix with a given k, so the cluster cannot shrink to {size.most}. "
                    "Close that matrix, or encode it with no k."
                )
            self.membership.resize(size, expected, seconds, perf_counter())

        self._wait(None, explain, ask)

    def follow(self, data: ResidentCopy) -> None:
        """Keeps some data that has been loaded on the workers of each new placement, until its key is released."""

        def add() -> None:
            if data.layout.key in self._recipes:  # and has not been closed meanwhile
                self._mover.add(data, perf_counter())

        self.transport.post(add)

    def load(
        self,
        key: int,
        recipes: Mapping[int, Recipe],
        enough: Callable[[Collection[int]], bool],
        seconds: float,
        remedy: str,
        movable: bool = False,
    ) -> tuple[int, ...]:
        """Has each of these workers hold what its recipe builds, until `release`.

        It returns once `enough` accepts the workers that have it and the rest have had a little longer. The result
        is the workers that are still without it.
        """

        def want() -> None:
            self._recipes[key] = recipes
            self._dispatcher.keys.add(key)
            self._supervisor.want(
                key, enough, seconds, perf_counter(), holders=recipes.keys(), movable=movable
            )

        explain = partial(explanations.of_load, members=self._supervisor.members, key=key, remedy=remedy)
        return self._wait(key, explain, want)

    def share(self, key: int, recipe: Recipe) -> None:
        """Gives every worker the same small thing, such as a sum's function, and does not wait."""

        def want() -> None:
            self._recipes[key] = recipe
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
        for queue, seconds in (self._moving, 0), (self._chores, 5), (self._decoding, 60), (self.callbacks, 5):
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
            try:
                ask()
            except ValueError as refusal:
                del self._unfinished[future]
                future.set_exception(refusal)
                return
            if key in self._waits:  # An earlier resize, whose caller was interrupted.
                del self._unfinished[self._waits[key][0]]
            self._waits[key] = future, explain

        self._admit(future := Future[tuple[int, ...]](), begin)
        return future.result()

    # The master's own thread

    def _run(self) -> None:
        dispatcher, supervisor, poll = self._dispatcher, self._supervisor, self.transport.poll
        membership, mover = self.membership, self._mover
        try:
            while not self._closed:
                now = perf_counter()
                if now >= (
                    next_tick := min(
                        dispatcher.next_tick, supervisor.next_tick, membership.next_tick, mover.next_tick
                    )
                ):
                    poll(0)  # replies that are already here are not late
                    dispatcher.tick(now)
                    if now >= supervisor.next_tick:
                        supervisor.tick(now)
                    if now >= mover.next_tick:
                        mover.tick(now)
                    if now >= membership.next_tick:
                        membership.tick(now)
                else:
                    poll(min(next_tick - now, 1.0))
                if dispatcher.actions or self._has_chores():
                    self._obey()
                self.transport.flush()
            dispatcher.cancel_all(lambda spec: True, self._closed, perf_counter())
            for machine in supervisor, membership, mover:
                machine.actions.clear()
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

    def _changed(self, status: WorkerStatus, now: float) -> None:
        self._dispatcher.changed(status, now)
        self.membership.changed(now)

    def _has_chores(self) -> bool:
        return bool(
            self._supervisor.actions
            or self._supervisor.news
            or self.membership.actions
            or self._mover.actions
        )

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
            elif type(frame) is KeptFrame:
                self._on_kept(worker, job, duration, frame, array)
            elif type(frame) is ProgressFrame:
                if array is not None and (chain := dispatcher.chains.get(job)):
                    cast(SubmittedJob, chain.job.spec).total = array
                dispatcher.progress(worker, job, dict(frame.ready), frame.failed, now)
            elif type(frame) is RelayedFrame:
                dispatcher.relayed(worker, job, now)
            elif type(frame) is MissedFrame:
                dispatcher.missed(worker, job, frame.first, now)
            elif type(frame) is FailedFrame:
                dispatcher.failed(worker, job, frame.first, TaskRaised(worker, frame.text), now)

    def _on_kept(self, worker: int, job: int, duration: float, frame: KeptFrame, rest: Array | None) -> None:
        first, count = frame.first, frame.count
        if task := self._dispatcher.kept(
            worker, job, first, count, duration, frame.form, frame.size, perf_counter()
        ):
            assert rest is not None
            cast(SubmittedJob, task.job.spec).replies.append((task, first, count, rest))

    def on_disconnected(self, worker: int) -> None:
        self._supervisor.unlinked(worker, perf_counter())

    def has_open_task(self, worker: int) -> bool:
        return bool(self._dispatcher.windows.sent[worker])

    def _obey(self) -> None:
        """Does what the state machines have asked, until they ask for nothing more."""
        dispatcher, transport = self._dispatcher, self.transport
        while True:
            actions: list[Any] = dispatcher.actions.copy()
            dispatcher.actions.clear()
            rest = []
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
                        submitted.job_id,
                        submitted.key,
                        submitted.function,
                        submitted.payload,
                        slot,
                        submitted.keep_from,
                    )
                    submitted.replies, submitted.total = [], None  # It may be beginning again.
                    submitted.waiter.began = True
                elif kind is Route:
                    cast(DirectTransport, transport).route(action.job.spec.outgoing, action)
                elif kind is AskProgress or kind is FreeValues:
                    cast(DirectTransport, transport).order(action)
                else:
                    rest.append(action)
            transport.flush()  # the workers get their tasks before any time goes to results
            for action in rest:
                if type(action) is FinishJob:
                    self._finish(action.spec, action.job)  # type: ignore[arg-type]
                elif type(action) is CheckAccuracy:
                    self._check(action.spec, action.pieces)  # type: ignore[arg-type]
                elif type(action) is ReportBlocked:
                    announce_blocked(self._recorder, action, self._supervisor.members)
                elif type(action) is ReplaceIfNeeded:
                    self._supervisor.replace_if_needed(*action, perf_counter())
                else:
                    self._supervisor.replace(action.worker, perf_counter())
            if self._has_chores():
                self._do_chores()
            elif not dispatcher.actions:
                return

    def _do_chores(self) -> None:
        """Carries out the actions that concern workers and data, and not jobs."""
        while self._supervisor.news:
            announce(self._recorder, self._supervisor.news.pop(0), self.names)
        actions = [*self._supervisor.actions, *self._mover.actions, *self.membership.actions]
        self._supervisor.actions, self._mover.actions, self.membership.actions = [], [], []
        for action in actions:
            match action:
                case SpawnWorker():
                    self._launcher.spawn(action)
                case ConnectWorker():
                    self._launcher.connect(action)
                case LoadData(worker=worker, key=key):
                    recipes = self._recipes.get(key or 0)
                    self._launcher.load(action, recipes[worker] if isinstance(recipes, Mapping) else recipes)
                case KillWorker():
                    self.transport.drop(action.worker)
                    self._launcher.kill(action.worker)
                case WaitEnded() if self._mover.is_loading(action.key):
                    self._mover.load_ended(action, perf_counter())
                    self.membership.changed(perf_counter())
                case WaitEnded() if action.key in self._waits:  # Nobody waits for a move that was given up.
                    future, explain = self._waits.pop(action.key)
                    del self._unfinished[future]
                    error = explain(action)
                    future.set_result(action.missing) if error is None else future.set_exception(error)
                case ListNodes():
                    self._launcher.list_nodes(self.membership.surveyed)
                case PrepareLayout(data, placement):
                    self._moving.put(partial(self._prepare, cast(ResidentCopy, data), placement))
                case FreeLayout(key):
                    self._recipes.pop(key, None)
                    self.names.pop(key, None)
                    self.membership.changed(perf_counter())

    def _prepare(self, data: ResidentCopy, placement: Placement) -> None:
        """It runs on a thread of its own, since it may encode a whole matrix."""

        def prepared(layout: ResidentLayout | None) -> None:
            if layout:
                self._recipes[layout.key], self.names[layout.key] = layout.recipes, data.name
            self._mover.prepared(layout, perf_counter())

        try:
            self.transport.post(partial(prepared, data.relayout(placement) if data.relayout else None))
        except Exception as error:
            # Its traceback would keep the cluster and the data open.
            self.transport.post(partial(self._move_failed, error.with_traceback(None)))

    def _move_failed(self, error: Exception) -> None:
        self._mover.failed(error, perf_counter())

    def _release(self, keys: Sequence[int]) -> None:
        for key in keys:
            self._mover.remove(key, perf_counter())
            self._recipes.pop(key, None)
            self.names.pop(key, None)
            self._dispatcher.release(key, perf_counter())
            self._supervisor.drop(key, perf_counter())
        self.membership.changed(perf_counter())

    def _check(self, submitted: SubmittedJob, pieces: tuple[int, ...]) -> None:
        def verdict() -> Callable[[], None]:
            accurate = True
            with contextlib.suppress(Exception):  # decoding will meet it too, and report it
                accurate = not submitted.accurate or submitted.accurate(submitted.layout, pieces)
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
            dispatcher.windows.send_stops()  # or the losers would take cores from the decoding
            self._decoding.put(partial(submitted.deliver, job, None))
        elif dispatcher.serving or self._decoding.unfinished or type(submitted.waiter) is not BlockingWaiter:
            queue.put(partial(submitted.deliver, job, None))
        else:  # it is small and holds up no other job, so delivering it here saves waking a thread
            submitted.deliver(job, None)
