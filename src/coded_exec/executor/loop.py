"""The thread that runs functions on real processes. It feeds the state machines, and does what they answer.

    callers' threads ── items, pickled ──→ inbox ──→ the loop ── actor calls ──→ processes
           ↑                                         │    ↑                          │
           └────────────── Call.deliver ─────────────┘  events ←── Ray's thread ─────┘

Only the loop touches the state machines, so a Ctrl-C in a caller cannot leave them halfway.
"""

import contextlib
import itertools
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from operator import itemgetter
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from ..backend.nodes import identify
from ..backend.ray_errors import explain
from ..backend.session import require_ray
from ..errors import CodedExecError, JobTimeout, NotEnoughWorkers
from ..shipping.exceptions import unpack_exception
from ..shipping.functions import SerializedFunction
from ..shipping.pickling import ATOMS, SplitPickle, disclose, enclose, loads
from .history import BATCH_SECONDS
from .pool import KillProcess, PrepareProcess, ProcessPool, SetupFailed, SpawnProcess
from .processes import MOMENT, Process, Processes
from .record_builder import RecordBuilder
from .scheduler import BatchAttempt, BatchEnded, BatchReply, BatchScheduler, RunBatch
from .workload import Failure, FunctionWorkload, Item

# Seconds between looks at what sends no event: whether Ray is still there, and records that are due.
ROUND = 0.5
SURVEY = 2.0  # seconds for which a count of the nodes is good
_INITIALIZER = "initializer"


class BrokenPool(CodedExecError, BrokenProcessPool):
    """The initializer failed."""


class FunctionLoop:
    """Its public methods are for any thread. With `thrifty`, processes end with the last call that keeps no state."""

    def __init__(
        self,
        slots: int,
        options: dict[str, Any],
        start_timeout: float,
        *,
        initializer: SerializedFunction | None = None,
        max_tasks: float = math.inf,
        thrifty: bool = False,
    ) -> None:
        self.error: BaseException | None = None  # why it has stopped
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._inbox: deque[tuple[FunctionWorkload, Item]] = deque()
        self._woken = False
        self._processes = Processes(options, self._events.put, self._died)
        self._pool = ProcessPool(slots, start_timeout, self._processes.claims, max_tasks)
        self._scheduler = BatchScheduler(slots, self._pool)
        self._start_timeout, self._initializer, self._thrifty = start_timeout, initializer, thrifty
        self._open: dict[
            FunctionWorkload, bool
        ] = {}  # calls with an end, and whether all their items have come
        self._examples: dict[Hashable, FunctionWorkload] = {}  # a call for each need
        self._builders: dict[RecordBuilder, None] = {}  # with something to write
        self._actions: deque[Any] = deque()
        self._draining = self._stopped = False
        self._round = self._surveyed = -math.inf
        self._last_rites = threading.RLock()
        self._handlers: dict[type, Callable[[Any], None]] = {
            RunBatch: self._run,
            BatchEnded: self._ended,
            PrepareProcess: self._prepare,
            SpawnProcess: self._spawn,
            KillProcess: lambda order: self._processes.kill(order.worker),
            SetupFailed: self._refused,
        }
        if initializer:
            self._pool.want(_INITIALIZER, math.inf, 0.0)
        self._thread = threading.Thread(target=self._serve, name="coded-exec functions", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def open(self, call: FunctionWorkload) -> None:
        """Announces a call whose items are still to come. `seal` or `cancel` must follow."""
        self._post(partial(self._opened, call))

    def add(self, call: FunctionWorkload, item: Item) -> None:
        self._inbox.append((call, item))
        if not self._woken or self._stopped:
            self._woken = True
            self._post(self._take)

    def reject(self, call: FunctionWorkload, item: Item, error: BaseException) -> None:
        """Fails an item that cannot be sent."""
        self._post(partial(self._deliver, call, [item], [Failure(error)], []))

    def seal(self, call: FunctionWorkload) -> None:
        self._post(partial(self._sealed, call))

    def cancel(self, calls: set[FunctionWorkload], error: BaseException) -> None:
        """Stops their items, also those that are running."""
        self._post(partial(self._cancel, calls, error))

    def withdraw(self) -> None:
        """Cancels every item that has not started, and waits until that is done."""
        done = threading.Event()
        self._post(self._withdraw)
        self._post(done.set)
        self.wait(done)

    def release(self) -> None:
        """Ends the processes, unless they are at work."""
        self._post(self._release)

    def drain(self) -> None:
        """Stops once every item is over."""
        self._post(partial(setattr, self, "_draining", True))

    def abort(self, error: BaseException) -> None:
        self._post(partial(self._break, error))

    def wait(self, event: threading.Event) -> None:
        """Only for a while, since the loop may be in a user's callback that waits for this thread."""
        if not self.is_current:
            event.wait(5)

    def join(self, timeout: float | None = None) -> None:
        if not self.is_current:
            self._thread.join(timeout)

    def _post(self, event: Callable[[], None]) -> None:
        self._events.put(event)
        if self._stopped:
            self._mop_up()

    def _serve(self) -> None:
        try:
            while not self.error and not (self._draining and self._quiet()):
                self._turn()
        except BaseException as error:
            if not isinstance(error, CodedExecError):
                logging.getLogger("coded_exec").exception("the loop that runs functions has failed")
            self._break(error)
        finally:
            self._break(CodedExecError("the executor has been shut down"))
            self._stopped = True
            self._mop_up()

    def _quiet(self) -> bool:
        return not (self._scheduler.workloads or self._open or self._inbox)

    def _turn(self) -> None:
        until = min(
            self._scheduler.next_tick, math.inf if self._quiet() and not self._builders else self._round
        )
        try:
            event = self._events.get(timeout=None if until == math.inf else max(0.0, until - perf_counter()))
        except Empty:
            event = None
        try:
            require_ray()
        except CodedExecError as error:
            self._break(error)
        if event:
            event()
        # A reply that has come is seen before any alarm, so a busy driver makes no straggler.
        now = perf_counter()
        for _ in range(self._events.qsize()):
            self._events.get()()
        if not self.error:
            self._step(now)
        if now >= self._round:
            self._round = now + ROUND
            busy = {call.builder for call in self._scheduler.workloads} if self._builders else ()  # type: ignore[attr-defined]
            for builder in [builder for builder in self._builders if builder.ripe(now, builder in busy)]:
                builder.write()
                del self._builders[builder]

    def _step(self, now: float) -> None:
        """Processes get their next work before results are unpickled, and users' callbacks run."""
        actions = self._scheduler.step(now)
        self._actions += (
            sorted(actions, key=lambda order: type(order) is BatchEnded) if len(actions) > 1 else actions
        )
        while self._actions:
            order = self._actions.popleft()
            self._handlers[type(order)](order)
        self._close_finished()

    def _take(self) -> None:
        self._woken, now = False, perf_counter()
        taken = [self._inbox.popleft() for _ in range(len(self._inbox))]
        for call, pairs in itertools.groupby(taken, itemgetter(0)):
            items = [item for _, item in pairs]
            if self.error:
                call.deliver(items, [Failure(self.error, own=False)] * len(items))
            elif not (call.cancelled or call.closed.is_set()):
                if call not in self._scheduler.workloads:
                    self._introduce(call, now)
                self._scheduler.add(call, items, now)
        if self._scheduler.workloads and now > self._surveyed + SURVEY and not self.error:
            self._survey()

    def _introduce(self, call: FunctionWorkload, now: float) -> None:
        if call.setup is None:
            serialized = call.serialized
            # To open a large function takes time, which a map must not count. A submit cannot afford the trip.
            large = call.token if isinstance(serialized.content, SplitPickle) and call in self._open else None
            call.setup = call.kind, serialized.driver.code, serialized.residents, call.modules, large
        if call.setup not in self._examples:
            self._examples = {setup: old for setup, old in self._examples.items() if self._pool.wants(setup)}
        self._examples[call.setup] = call
        if call.builder:
            call.builder.begin(now)

    def _survey(self) -> None:
        self._pool.nodes, self._pool.room = self._processes.survey(self._pool.placed)
        self._surveyed = perf_counter()

    def _spawn(self, order: SpawnProcess) -> None:
        self._processes.spawn(*order, self._started)

    def _started(self, process: Process, answer: Any, now: float) -> None:
        identity = identify(*answer)
        process.node, process.node_id = identity.node, identity.node_id
        self._pool.started(process.number, identity.node_id, now)
        self._survey()

    def _prepare(self, order: PrepareProcess) -> None:
        process = self._processes.by_number[order.worker]
        if order.setup == _INITIALIZER:
            sent = process.actor.initialize.remote(self._initializer)
        elif call := self._examples.get(order.setup):
            place = process.place(call.kind, call.token, call.serialized)
            sent = process.actor.prepare.remote(*place, sorted(call.modules or ()))
        else:  # the need has gone since the order
            sent = process.actor.call.remote(type(None))
        self._processes.expect(process, sent, self._prepared)

    def _prepared(self, process: Process, answer: Any, now: float) -> None:
        failure = unpack_exception(answer, process.node) if answer else None
        if failure is not None:
            logging.getLogger("coded_exec").info(
                "a process on %s cannot take work: %r", process.node, failure
            )
        self._pool.prepared(process.number, now, failure)

    def _died(self, process: Process, error: BaseException, now: float) -> None:
        self._scheduler.died(process.number, now, error)

    def _run(self, order: RunBatch) -> None:
        attempt = order.attempt
        call: Any = attempt.batch.workload
        process, items = self._processes.by_number[attempt.worker], order.items
        attempt.where, attempt.first = process.node, items[0][0]
        place, serialized = process.place(call.kind, call.token, call.serialized)
        packed = [item[1] for item in items]
        message = place, serialized, call.style, math.inf if call.chunk else 2 * BATCH_SECONDS, packed
        try:
            if call.injected:
                attempt.due = attempt.start + call.injected(attempt.first, attempt.copy, attempt.worker)
            sent = process.actor.run.remote(
                enclose(message, serialized is None and SplitPickle not in map(type, packed))
            )
        except Exception as error:  # such as a full object store, which is no reason to stop other calls
            self.cancel({call}, error)
        else:
            alone = len(self._scheduler.attempts) == 1 and not self._actions and self._events.empty()
            soon = alone and 0 < call.history.pace * attempt.size < MOMENT / 4
            (self._processes.expect_soon if soon else self._processes.expect)(process, sent, self._replied)

    def _replied(self, process: Process, answer: Any, now: float) -> None:
        results, failed, seconds = disclose(answer)
        self._scheduler.replied(
            process.number, BatchReply(len(results), bool(failed), seconds, (results, failed)), now
        )

    def _ended(self, order: BatchEnded) -> None:
        call: Any = order.workload
        if order.outcome == "replied":
            results = _results(order.cause)
        elif order.outcome == "dropped":
            error = self._reason(order.cause) if isinstance(order.cause, SetupFailed) else order.cause
            results = [Failure(error, own=False)] * len(order.items)
        else:
            results = [Failure(_lost(order)) for _ in order.items]
        self._deliver(call, order.items, results, order.attempts, counted=order.outcome != "dropped")

    def _deliver(
        self,
        call: FunctionWorkload,
        items: list[Item],
        results: list[Any],
        attempts: list[BatchAttempt],
        counted: bool = True,
    ) -> None:
        if builder := call.builder:
            if builder.full:
                builder.write()
            attempts = sorted(attempts, key=lambda t: (t.end, t.outcome == "stopped"))
            rows = [
                (t.first, 0, t.worker, t.where, float(t.size), t.start, t.end, t.outcome) for t in attempts
            ]
            builder.add(call.weigh(items) if counted or attempts else 0, rows, perf_counter())
            self._builders[builder] = None
            if Failure in map(type, results):
                error = next(result.error for result in results if type(result) is Failure)
                builder.fail(error, not counted and isinstance(error, CancelledError | KeyboardInterrupt))
        call.deliver(items, results)

    def _reason(self, refusal: SetupFailed) -> BaseException:
        if refusal.why == "error":
            return refusal.error
        if refusal.why == "deaths":
            doing = "start" if refusal.setup is None else "load the function"
            return NotEnoughWorkers(f"processes keep dying as they {doing}: {explain(refusal.error)}")
        if refusal.setup is not None:
            return JobTimeout("no process had loaded the function when its time ran out. Raise timeout=.")
        return NotEnoughWorkers(
            f"no process for the function had started after {self._start_timeout:g} s. See `ray status` for what is "
            "free, and ask for less in ray_options, or give a Cluster a longer start_timeout=."
        )

    def _refused(self, refusal: SetupFailed) -> None:
        if refusal.setup == _INITIALIZER:
            cause = self._reason(refusal)
            broken = BrokenPool(f"the initializer failed, so this executor can run nothing: {cause!r}")
            broken.__cause__ = cause
            self._break(broken)

    def _opened(self, call: FunctionWorkload) -> None:
        if self.error:
            call.halt(self.error)
            call.close()
        else:
            self._open[call] = False

    def _sealed(self, call: FunctionWorkload) -> None:
        self._take()
        if call in self._open:
            self._open[call] = True

    def _cancel(self, calls: set[FunctionWorkload], error: BaseException) -> None:
        self._take()
        self._scheduler.cancel({*calls}, perf_counter(), error)
        for call in calls & self._open.keys():
            self._open[call] = call.cancelled = True
            call.halt(error)
            if call.builder:
                call.builder.fail(error, isinstance(error, CancelledError | KeyboardInterrupt))

    def _withdraw(self) -> None:
        self._take()
        self._scheduler.cancel(set(self._scheduler.workloads), perf_counter(), CancelledError(), begun=False)
        if not self.error:
            self._step(perf_counter())

    def _close_finished(self) -> None:
        for call in [
            call for call, sealed in self._open.items() if sealed and call not in self._scheduler.workloads
        ]:
            del self._open[call]
            if call.builder:
                call.builder.write(last=True)
                self._builders.pop(call.builder, None)
            if self._thrifty and not call.serialized.residents:
                self._release()
            call.close()

    def _release(self) -> None:
        if self._quiet() and not self.error:
            self._pool.dismiss(perf_counter())
            self._surveyed = -math.inf
            self._step(perf_counter())

    def _break(self, error: BaseException) -> None:
        """Kills the processes, and fails everything."""
        if self.error:
            return
        self.error = error
        self._processes.close()
        self._cancel({*self._open, *self._scheduler.workloads}, error)  # type: ignore[arg-type]
        actions = [*self._actions, *self._pool.actions]
        self._actions.clear()
        for order in actions:
            if type(order) is BatchEnded:
                self._ended(order)
        self._close_finished()
        for builder in self._builders:
            builder.write()
        self._examples.clear()

    def _mop_up(self) -> None:
        """Answers what is posted after the end."""
        with self._last_rites, contextlib.suppress(Empty):
            while True:
                self._events.get_nowait()()


def _results(attempt: BatchAttempt) -> list[Any]:
    assert attempt.reply
    results, failed = attempt.reply.content
    attempt.reply = attempt.reply._replace(content=None)  # a loser refers to this try for a while
    for position in failed:
        results[position] = Failure(unpack_exception(results[position], attempt.where))
    return [result if type(result) in ATOMS else _unpickled(result) for result in results]


def _unpickled(result: Any) -> Any:
    try:
        return result if type(result) is Failure else loads(result)
    except BaseException as error:
        error.add_note("The function returned something that cannot be unpickled here.")
        return Failure(error)


def _lost(order: BatchEnded) -> BaseException:
    if order.outcome == "crashed":
        return CodedExecError(
            f"the process running an item died on each try, last on {order.attempts[-1].where}. The function may call "
            "os._exit, crash in native code or run out of memory. If not, raise retries=."
        )
    error = JobTimeout("an item had not finished when its time ran out. Raise timeout=.")
    error.__cause__ = _results(order.cause)[0].error if order.cause else None
    return error
