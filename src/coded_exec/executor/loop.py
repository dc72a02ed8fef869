"""The thread that drives the Executor's state machines: it tells them what happened, and does what they answer.

Only this thread touches them. Callers and Ray's callbacks post functions to its queue of events, so a Ctrl-C in a
caller cannot leave a state machine halfway through a change. The package's docstring shows the threads.
"""

import contextlib
import itertools
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from operator import itemgetter
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, cast

from ..backend.actors import room_for_actors
from ..backend.nodes import claimed_resources, current_node, locate_actor
from ..backend.session import require_ray
from ..errors import CodedExecError, JobTimeout, NotEnoughWorkers
from ..records import Recorder
from ..records.status import Status
from ..shipping.exceptions import unpack_exception
from ..shipping.functions import SerializedFunction
from ..shipping.pickling import SCALAR_TYPES, SplitPickle, decode_message, encode_message, loads
from .history import BATCH_SECONDS
from .partial_results import PackedResults, ResultFile
from .pool import KillProcess, PrepareProcess, ProcessPool, SetupFailed, SpawnProcess
from .process_report import ProcessReport
from .processes import MAX_BLOCKING_SECONDS, Process, Processes
from .record_builder import RecordBuilder
from .resuming import Resumption
from .scheduler import (
    BatchAttempt,
    BatchEnded,
    BatchReply,
    BatchScheduler,
    ExecutorAction,
    ReclaimBatch,
    RunBatch,
)
from .workload import Failure, FunctionWorkload, Item

# Seconds between checks of what sends no event: whether Ray is still up, and whether a record is due.
POLL_SECONDS = 0.5
NO_ROOM_SECONDS = 3.0  # for which work may wait on a full Ray, before that is an event
RECOUNT_SECONDS = 2.0  # for which a count of Ray's nodes and resources is trusted
_INITIALIZER = "initializer"  # the key of the setup that runs the user's initializer
_logger = logging.getLogger("coded_exec")


class BrokenPool(CodedExecError, BrokenProcessPool):
    """The initializer failed."""


class FunctionLoop:
    """Runs `slots` batches at a time on processes with these Ray options. Its public methods are for any thread.

    With `release_when_idle`, the processes end with the last map, unless they hold `per_process` objects. That frees
    the resources that they claim. `for_map` says that they are those of `Cluster.map`.
    """

    def __init__(
        self,
        slots: int,
        options: dict[str, Any],
        start_timeout: float,
        recorder: Recorder,
        *,
        for_map: bool = False,
        initializer: SerializedFunction | None = None,
        max_tasks: float = math.inf,
        release_when_idle: bool = False,
    ) -> None:
        self._start_timeout = start_timeout
        self._initializer, self._release_when_idle = initializer, release_when_idle
        self.error: BaseException | None = None  # why it takes no more work
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        # Items bypass the events, so that thousands of them cost one wake-up.
        self._inbox: deque[tuple[FunctionWorkload, Item]] = deque()
        self._inbox_announced = False
        self._processes = Processes(options, self._events.put, self._died)
        self._pool = ProcessPool(slots, start_timeout, self._processes.claims, max_tasks)
        self._scheduler = BatchScheduler(self._pool)
        self._actions: deque[ExecutorAction] = deque()  # decided, and not yet done
        self.recorder, self._node_id = recorder, current_node()
        self._report = ProcessReport(recorder, self._processes.by_number, for_map)
        # Each map under way, and whether all its items have come.
        self._open: dict[FunctionWorkload, bool] = {}
        self._by_setup: dict[Hashable, FunctionWorkload] = {}  # for each setup, a workload to prepare it from
        self._builders: dict[RecordBuilder, None] = {}  # those with something to write
        self._draining = False  # the thread is to end once the work is over
        self._stopped = False  # the thread has ended, so whoever posts an event must run it
        self._running_late_events = threading.RLock()
        self._next_poll = self._counted_at = -math.inf
        self._full_since = math.inf  # from when Ray has had no room for a first process
        if initializer:
            self._pool.require_setup(_INITIALIZER, math.inf, 0.0)
        self._thread = threading.Thread(target=self._serve, name="coded-exec functions", daemon=True)
        self._thread.start()

    # For any thread

    @property
    def is_current(self) -> bool:
        """Whether the caller is the loop itself, as it is inside a future's callback."""
        return threading.current_thread() is self._thread

    @property
    def slots(self) -> int:
        return self._pool.slots

    def follow(self, slots: int | None, draining: Collection[str] | None = None) -> None:
        """Takes a new number of slots, or the nodes that are now draining, or both."""
        self._post(partial(self._follow, slots, draining))

    def status(self) -> Status:
        return self._report.status(self._scheduler, len(self._inbox) + sum(self._unread()), self._node_id)

    def call_soon(self, action: Callable[[], None]) -> None:
        self._post(action)

    def open(self, workload: FunctionWorkload) -> None:
        """Announces a map whose items are still to come. `seal` or `cancel` must follow."""
        self._post(partial(self._opened, workload))

    def add(self, workload: FunctionWorkload, item: Item) -> None:
        self._inbox.append((workload, item))
        if not self._inbox_announced or self._stopped:
            self._inbox_announced = True
            self._post(self._read_inbox)

    def reject(self, workload: FunctionWorkload, item: Item, error: BaseException) -> None:
        """Fails an item that cannot be sent."""
        self._post(partial(self._deliver, workload, [item], [Failure(error)], []))

    def seal(self, workload: FunctionWorkload) -> None:
        """Says that all of a map's items have been added."""
        self._post(partial(self._sealed, workload))

    def cancel(self, workloads: set[FunctionWorkload], error: BaseException) -> None:
        """Stops their items, also those that are running."""
        self._post(partial(self._cancel, workloads, error))

    def cancel_unstarted(self) -> None:
        """Cancels every item that has not started, and waits until that is done."""
        done = threading.Event()
        self._post(self._cancel_unstarted)
        self._post(done.set)
        self.wait(done)

    def release(self) -> None:
        """Ends the processes, unless they are at work."""
        self._post(self._release)

    def drain(self) -> None:
        """Has the thread end once every item is over."""
        self._post(partial(setattr, self, "_draining", True))

    def abort(self, error: BaseException) -> None:
        self._post(partial(self._abort, error))

    def wait(self, event: threading.Event) -> None:
        """Waits only for a while, since the loop may be in a user's callback that is waiting for this thread."""
        if not self.is_current:
            event.wait(5)

    def join(self, timeout: float | None = None) -> None:
        if not self.is_current:
            self._thread.join(timeout)

    def _unread(self) -> Iterable[int]:
        return (workload.unread() for workload in list(self._open))

    def _post(self, event: Callable[[], None]) -> None:
        self._events.put(event)
        if self._stopped:
            self._run_late_events()

    def _run_late_events(self) -> None:
        """Runs what is posted after the thread has ended. Each such event fails its items, so no caller hangs."""
        with self._running_late_events, contextlib.suppress(Empty):
            while True:
                self._events.get_nowait()()

    # The loop's own thread

    def _serve(self) -> None:
        try:
            while not self.error and not (self._draining and self._is_idle()):
                self._turn()
        except BaseException as error:
            if not isinstance(error, CodedExecError):
                _logger.exception("the loop that runs functions has failed")
            self._abort(error)
        finally:
            self._abort(CodedExecError("the executor has been shut down"))
            self._stopped = True
            self._run_late_events()

    def _is_idle(self) -> bool:
        return not (self._scheduler.workloads or self._open or self._inbox)

    def _unfinished(self) -> Iterable[FunctionWorkload]:
        return cast("Iterable[FunctionWorkload]", self._scheduler.workloads)

    def _turn(self) -> None:
        poll = self._next_poll if self._builders or not self._is_idle() else math.inf
        until = min(self._scheduler.next_tick, poll)
        try:
            event = self._events.get(timeout=None if until == math.inf else max(0.0, until - perf_counter()))
        except Empty:
            event = None
        try:
            require_ray()
        except CodedExecError as error:
            self._abort(error)
        if event:
            event()
        # Replies that have come are read before any timer fires. Otherwise a busy driver would see false stragglers.
        now = perf_counter()
        for _ in range(self._events.qsize()):
            self._events.get()()
        if not self.error:
            self._step(now)
        if now >= self._next_poll:
            self._poll(now)

    def _poll(self, now: float) -> None:
        self._next_poll = now + POLL_SECONDS
        busy = {workload.builder: None for workload in self._unfinished()}
        for builder in [builder for builder in self._builders if builder.is_due(now, builder in busy)]:
            builder.write()
            del self._builders[builder]
        for builder in busy | self._builders:
            if builder in busy:
                builder.begin(now)
                self._builders[builder] = None
            builder.log_so_far(now)
        if busy and now > self._counted_at + RECOUNT_SECONDS and not self.error:
            self._count_room()
        self._full_since = min(self._full_since, now) if self._pool.lacks_room else math.inf
        if now > self._full_since + NO_ROOM_SECONDS:
            self._report.no_room(claimed_resources(self._processes.options))

    def _step(self, now: float) -> None:
        # Ended batches go last, so that processes have their next work while results are unpickled and delivered.
        self._actions += sorted(self._scheduler.step(now), key=lambda action: type(action) is BatchEnded)
        while self._actions:
            match action := self._actions.popleft():
                case RunBatch():
                    self._run(action)
                case ReclaimBatch(attempt) if attempt in attempt.batch.running:
                    self._processes.reclaim(
                        self._processes.by_number[attempt.worker], partial(self._reclaimed, attempt)
                    )
                case BatchEnded():
                    self._ended(action)
                case PrepareProcess():
                    self._prepare(action)
                case SpawnProcess():
                    self._processes.spawn(*action, self._started)
                case KillProcess():
                    self._report.killed(action.worker)
                    self._processes.kill(action.worker)
                case SetupFailed() if action.setup == _INITIALIZER:
                    cause = self._explain(action)
                    broken = BrokenPool(
                        f"the initializer failed, so this executor can run nothing: {cause!r}"
                    )
                    broken.__cause__ = cause
                    self._abort(broken)
        self._close_finished()

    # Work arrives

    def _opened(self, workload: FunctionWorkload) -> None:
        if self.error:
            workload.halt(self.error)
            workload.close()
        else:
            self._open[workload] = False

    def _sealed(self, workload: FunctionWorkload) -> None:
        self._read_inbox()
        if workload in self._open:
            self._open[workload] = True

    def _read_inbox(self) -> None:
        self._inbox_announced, now = False, perf_counter()
        taken = [self._inbox.popleft() for _ in range(len(self._inbox))]
        for workload, pairs in itertools.groupby(taken, itemgetter(0)):
            items = [item for _, item in pairs]
            if self.error:
                workload.deliver(items, [Failure(self.error, own=False)] * len(items))
            elif not (workload.cancelled or workload.closed.is_set()):
                if workload.resumption and not (items := self._reuse(workload, workload.resumption, items)):
                    continue
                if workload not in self._scheduler.workloads:
                    self._register(workload, now)
                self._scheduler.add(workload, items, now)
        if self._scheduler.workloads and now > self._counted_at + RECOUNT_SECONDS and not self.error:
            self._count_room()

    def _reuse(self, workload: FunctionWorkload, resumption: Resumption, items: list[Item]) -> list[Item]:
        """Delivers the results that the checkpoint has, and returns the items that must run."""
        try:
            stored = resumption.look_up([item[0] for item in items])
        except CodedExecError as error:  # The results are stale.
            if workload in self._open:
                self._cancel({workload}, error)
            workload.deliver(items, [Failure(error, own=False)] * len(items))
            return []
        if not stored:
            return items
        found = [items[position] for position in stored]
        results = list(stored.values())
        if len(wanted := workload.admit(found)) < len(found):
            by_number = {item[0]: result for item, result in zip(found, results, strict=True)}
            results = [by_number[item[0]] for item in wanted]
        self._report.done += len(wanted)
        workload.builder.leave_out(len(found))
        if meter := workload.meter:
            meter.done, meter.reused = meter.done + len(found), meter.reused + len(found)
        workload.deliver(wanted, results)
        return [item for position, item in enumerate(items) if position not in stored]

    def _register(self, workload: FunctionWorkload, now: float) -> None:
        """Works out what a process must load for this workload. Those that need the same share a setup."""
        if workload.setup is None:
            function = workload.serialized
            # Unpickling a large function takes time that must not count as an item's, so a map of one gets a setup
            # to itself. A single submit does not, since the extra round trip would cost it more.
            own = (
                workload.token
                if isinstance(function.content, SplitPickle) and workload in self._open
                else None
            )
            workload.setup = (
                workload.identity,
                function.driver.code,
                function.per_process_keys,
                workload.modules,
                own,
            )
        if workload.setup not in self._by_setup:
            self._by_setup = {
                setup: old for setup, old in self._by_setup.items() if self._pool.requires_setup(setup)
            }
        self._by_setup[workload.setup] = workload
        workload.builder.begin(now)
        self._builders[workload.builder] = None

    # Processes

    def _follow(self, slots: int | None, draining: Collection[str] | None) -> None:
        if self.error:
            return
        self._pool.slots = slots or self._pool.slots
        if draining is not None:
            self._report.draining = draining
            self._scheduler.drain(draining, perf_counter())
            self._count_room()
        for workload in self._open:
            workload.wake()

    def _count_room(self) -> None:
        self._pool.nodes, self._pool.room = room_for_actors(self._processes.options, self._pool.placed)
        self._counted_at = perf_counter()

    def _started(
        self, process: Process, answer: tuple[tuple[int, str, str], ResultFile | None], now: float
    ) -> None:
        identity, process.results = locate_actor(*answer[0]), answer[1]
        process.pid, process.node, process.node_id = identity
        self._report.started(process)
        self._pool.started(process.number, identity.node_id, now)
        self._count_room()

    def _prepare(self, action: PrepareProcess) -> None:
        process = self._processes.by_number[action.worker]
        if action.setup == _INITIALIZER:
            call = process.actor.initialize.remote(self._initializer)
        elif workload := self._by_setup.get(action.setup):
            call = process.actor.prepare.remote(
                *process.cache_slot(workload), workload.style, sorted(workload.modules or ())
            )
        else:  # the setup is no longer wanted, but the pool still awaits an answer
            call = process.actor.ping.remote()
        self._processes.expect(process, call, self._prepared)

    def _prepared(self, process: Process, packed_error: bytes | None, now: float) -> None:
        error = unpack_exception(packed_error, process.node) if packed_error else None
        if error is not None:
            _logger.info("a process on %s cannot take work: %r", process.node, error)
        self._pool.prepared(process.number, now, error)

    def _died(self, process: Process, cause: str, now: float) -> None:
        message = self._report.died(process, cause)
        if attempt := self._scheduler.attempts.get(process.number):
            attempt.death = message
        self._scheduler.died(process.number, now, CodedExecError(message))

    def _release(self) -> None:
        if self._is_idle() and not self.error:
            self._pool.dismiss(perf_counter())
            self._counted_at = -math.inf
            self._step(perf_counter())

    # Batches

    def _run(self, action: RunBatch) -> None:
        attempt, items = action
        workload = cast(FunctionWorkload, attempt.batch.workload)
        process = self._processes.by_number[attempt.worker]
        attempt.node_name, attempt.first_item = process.node, items[0][0]
        process.attempt = attempt
        if attempt.backup and workload.meter:
            workload.meter.backups += 1
        slot, function = process.cache_slot(workload)
        packed = [item[1] for item in items]
        # A batch that we have sized is cut short if it proves slow. One that the user has sized is not.
        seconds = math.inf if workload.chunk else 2 * BATCH_SECONDS
        process.batches += 1
        message = process.batches, slot, function, (*workload.style,), seconds, packed
        plain = function is None and SplitPickle not in map(type, packed)
        try:
            if workload.injected:
                attempt.held_until = attempt.start + workload.injected(
                    attempt.first_item, attempt.backup, attempt.worker
                )
            call = process.actor.run.remote(encode_message(message, plain))
        except Exception as error:  # such as a full object store, which is no reason to stop other workloads
            self.cancel({workload}, error)
            return
        nothing_else = len(self._scheduler.attempts) == 1 and not self._actions and self._events.empty()
        if nothing_else and 0 < workload.history.seconds_per_item * attempt.size < MAX_BLOCKING_SECONDS / 4:
            self._processes.expect_soon(process, call, self._replied)
        else:
            self._processes.expect(process, call, self._replied)

    def _replied(self, process: Process, answer: bytes | tuple[object, ...], now: float) -> None:
        results, failed, seconds, overhead = decode_message(answer)
        process.attempt = None
        if (kept := self._scheduler.attempts[process.number].kept) is not None:
            results, failed = results[kept : kept + 1], [0] if kept in failed else []
        reply = BatchReply(len(results), bool(failed), seconds, (results, failed), overhead)
        self._scheduler.replied(process.number, reply, now)

    def _reclaimed(self, attempt: BatchAttempt, _: Process, found: PackedResults, now: float) -> None:
        results, failed, seconds = found
        self._scheduler.reclaimed(
            attempt, BatchReply(len(results), bool(failed), seconds, (results, failed)), now
        )

    def _ended(self, batch: BatchEnded) -> None:
        workload, cause = cast(FunctionWorkload, batch.workload), batch.cause
        if isinstance(cause, SetupFailed | BaseException):  # the batch was dropped
            error = self._explain(cause) if isinstance(cause, SetupFailed) else cause
            results = [Failure(error, own=False)] * len(batch.items)
        elif cause and batch.outcome == "replied":
            results = _results(cause)
        else:
            results = [Failure(_no_result(batch)) for _ in batch.items]
        self._deliver(workload, batch.items, results, batch.attempts, batch.outcome == "dropped")

    def _deliver(
        self,
        workload: FunctionWorkload,
        items: list[Item],
        results: list[Any],
        attempts: list[BatchAttempt],
        dropped: bool = False,
    ) -> None:
        # Items that were dropped before they started are not counted.
        builder, calls = workload.builder, 0 if dropped and not attempts else workload.count_calls(items)
        builder.slots = self._pool.slots
        builder.add(calls, attempts, perf_counter())
        self._builders[builder] = None
        self._report.done, self._report.latest = self._report.done + calls, builder
        failed = (
            [at for at, each in enumerate(results) if type(each) is Failure]
            if Failure in map(type, results)
            else []
        )
        if failed:
            builder.fail(results[failed[0]].error, not dropped)
        if (meter := workload.meter) and not dropped:
            meter.done, meter.failures = meter.done + calls, meter.failures + len(failed)
        if workload.resumption:
            workload.resumption.store([item[0] for item in items], results, failed)
        workload.deliver(items, results)

    def _explain(self, failure: SetupFailed) -> BaseException:
        if failure.error is not None and failure.reason == "error":
            return failure.error
        if failure.error is not None:
            doing = "start" if failure.setup is None else "load the function"
            return NotEnoughWorkers(f"processes keep dying as they {doing}: {failure.error}")
        if failure.setup is not None:
            return JobTimeout("no process had loaded the function when its time ran out. Raise timeout=.")
        return NotEnoughWorkers(
            f"no process for the function had started after {self._start_timeout:g} s. See `ray status` for what is "
            "free, and ask for less in ray_options, or give a Cluster a longer start_timeout=."
        )

    # Work ends

    def _cancel(self, workloads: set[FunctionWorkload], error: BaseException) -> None:
        self._read_inbox()
        self._scheduler.cancel(workloads, perf_counter(), error)
        for workload in workloads & self._open.keys():
            self._open[workload] = workload.cancelled = True
            workload.halt(error)
            workload.builder.fail(error, own=False)

    def _cancel_unstarted(self) -> None:
        self._read_inbox()
        self._scheduler.cancel(set(self._scheduler.workloads), perf_counter(), CancelledError(), begun=False)
        if not self.error:
            self._step(perf_counter())

    def _close_finished(self) -> None:
        running = self._scheduler.workloads
        for workload in [each for each, sealed in self._open.items() if sealed and each not in running]:
            del self._open[workload]
            workload.builder.write(last=True)
            self._builders.pop(workload.builder, None)
            if workload.resumption:
                workload.resumption.checkpoint.report()
            if self._release_when_idle and not workload.serialized.per_process_keys:
                self._release()
            workload.close()

    def _abort(self, error: BaseException) -> None:
        """Kills the processes and fails all that is unfinished. Results that have already come are delivered."""
        if self.error:
            return
        self.error = error
        for number in list(self._processes.by_number):
            self._processes.kill(number)
        self._cancel({*self._open, *self._unfinished()}, error)
        actions = [*self._actions, *self._pool.actions]
        self._actions.clear()
        for action in actions:
            if type(action) is BatchEnded:
                self._ended(action)
        self._close_finished()
        for builder in self._builders:
            builder.write()
        self._by_setup.clear()


def _results(attempt: BatchAttempt) -> list[Any]:
    """Takes the results out of the attempt, to which a loser that is still running may refer for a while."""
    assert attempt.reply
    results, failed = cast("tuple[list[Any], list[int]]", attempt.reply.content)
    attempt.reply = attempt.reply._replace(content=None)
    for position in failed:
        results[position] = Failure(unpack_exception(results[position], attempt.node_name))
    return [result if type(result) in SCALAR_TYPES else _unpickled(result) for result in results]


def _unpickled(result: bytes | SplitPickle | Failure) -> object:
    try:
        return result if isinstance(result, Failure) else loads(result)
    except BaseException as error:
        error.add_note("The function returned something that cannot be unpickled here.")
        return Failure(error)


def _no_result(batch: BatchEnded) -> BaseException:
    """The error of an item that crashed its processes or ran out of time."""
    if batch.outcome == "crashed":
        death = next((attempt.death for attempt in reversed(batch.attempts) if attempt.death), "")
        return CodedExecError(
            f"the process running an item died on each try. On the last, {death}. If the function is not to blame, "
            "raise retries=."
        )
    error = JobTimeout("an item had not finished when its time ran out. Raise timeout=.")
    error.__cause__ = _results(batch.cause)[0].error if isinstance(batch.cause, BatchAttempt) else None
    return error
