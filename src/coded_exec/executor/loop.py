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
from ..shipping.functions import Parcel
from ..shipping.pickling import ATOMS, Bundle, disclose, enclose, loads
from .history import BATCH_SECONDS
from .pool import Crew, Kill, Prepare, Refuse, Spawn
from .processes import MOMENT, Process, Processes
from .record_builder import Ledger
from .scheduler import Ended, Reply, Run, Scheduler, Try
from .workload import Call, Failure, Item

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
        initializer: Parcel | None = None,
        most_tasks: float = math.inf,
        thrifty: bool = False,
    ) -> None:
        self.error: BaseException | None = None  # why it has stopped
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._inbox: deque[tuple[Call, Item]] = deque()
        self._woken = False
        self._processes = Processes(options, self._events.put, self._died)
        self._crew = Crew(slots, start_timeout, self._processes.claims, most_tasks)
        self._scheduler = Scheduler(slots, self._crew)
        self._start_timeout, self._initializer, self._thrifty = start_timeout, initializer, thrifty
        self._open: dict[Call, bool] = {}  # calls with an end, and whether all their items have come
        self._examples: dict[Hashable, Call] = {}  # a call for each need
        self._ledgers: dict[Ledger, None] = {}  # with something to write
        self._orders: deque[Any] = deque()
        self._draining = self._stopped = False
        self._round = self._surveyed = -math.inf
        self._last_rites = threading.RLock()
        self._handlers: dict[type, Callable[[Any], None]] = {
            Run: self._run,
            Ended: self._ended,
            Prepare: self._prepare,
            Spawn: self._spawn,
            Kill: lambda order: self._processes.kill(order.worker),
            Refuse: self._refused,
        }
        if initializer:
            self._crew.want(_INITIALIZER, math.inf, 0.0)
        self._thread = threading.Thread(target=self._serve, name="coded-exec functions", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def open(self, call: Call) -> None:
        """Announces a call whose items are still to come. `seal` or `cancel` must follow."""
        self._post(partial(self._opened, call))

    def add(self, call: Call, item: Item) -> None:
        self._inbox.append((call, item))
        if not self._woken or self._stopped:
            self._woken = True
            self._post(self._take)

    def reject(self, call: Call, item: Item, error: BaseException) -> None:
        """Fails an item that cannot be sent."""
        self._post(partial(self._deliver, call, [item], [Failure(error)], []))

    def seal(self, call: Call) -> None:
        self._post(partial(self._sealed, call))

    def cancel(self, calls: set[Call], error: BaseException) -> None:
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
        return not (self._scheduler.lanes or self._open or self._inbox)

    def _turn(self) -> None:
        until = min(self._scheduler.alarm, math.inf if self._quiet() and not self._ledgers else self._round)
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
            busy = {call.ledger for call in self._scheduler.lanes} if self._ledgers else ()  # type: ignore[attr-defined]
            for ledger in [ledger for ledger in self._ledgers if ledger.ripe(now, ledger in busy)]:
                ledger.write()
                del self._ledgers[ledger]

    def _step(self, now: float) -> None:
        """Processes get their next work before results are unpickled, and users' callbacks run."""
        orders = self._scheduler.step(now)
        self._orders += sorted(orders, key=lambda order: type(order) is Ended) if len(orders) > 1 else orders
        while self._orders:
            order = self._orders.popleft()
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
                if call not in self._scheduler.lanes:
                    self._introduce(call, now)
                self._scheduler.add(call, items, now)
        if self._scheduler.lanes and now > self._surveyed + SURVEY and not self.error:
            self._survey()

    def _introduce(self, call: Call, now: float) -> None:
        if call.need is None:
            parcel = call.parcel
            # To open a large function takes time, which a map must not count. A submit cannot afford the trip.
            large = call.token if isinstance(parcel.content, Bundle) and call in self._open else None
            call.need = call.kind, parcel.surroundings.code, parcel.residents, call.modules, large
        if call.need not in self._examples:
            self._examples = {need: old for need, old in self._examples.items() if self._crew.wants(need)}
        self._examples[call.need] = call
        if call.ledger:
            call.ledger.begin(now)

    def _survey(self) -> None:
        self._crew.nodes, self._crew.room = self._processes.survey(self._crew.placed)
        self._surveyed = perf_counter()

    def _spawn(self, order: Spawn) -> None:
        self._processes.spawn(*order, self._started)

    def _started(self, process: Process, answer: Any, now: float) -> None:
        identity = identify(*answer)
        process.node, process.node_id = identity.node, identity.node_id
        self._crew.started(process.number, identity.node_id, now)
        self._survey()

    def _prepare(self, order: Prepare) -> None:
        process = self._processes.by_number[order.worker]
        if order.need == _INITIALIZER:
            sent = process.actor.initialize.remote(self._initializer)
        elif call := self._examples.get(order.need):
            place = process.place(call.kind, call.token, call.parcel)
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
        self._crew.prepared(process.number, now, failure)

    def _died(self, process: Process, error: BaseException, now: float) -> None:
        self._scheduler.died(process.number, now, error)

    def _run(self, order: Run) -> None:
        attempt = order.attempt
        call: Any = attempt.batch.lane
        process, items = self._processes.by_number[attempt.worker], order.items
        attempt.where, attempt.first = process.node, items[0][0]
        place, parcel = process.place(call.kind, call.token, call.parcel)
        packed = [item[1] for item in items]
        message = place, parcel, call.style, math.inf if call.chunk else 2 * BATCH_SECONDS, packed
        try:
            if call.injected:
                attempt.due = attempt.start + call.injected(attempt.first, attempt.copy, attempt.worker)
            sent = process.actor.run.remote(
                enclose(message, parcel is None and Bundle not in map(type, packed))
            )
        except Exception as error:  # such as a full object store, which is no reason to stop other calls
            self.cancel({call}, error)
        else:
            alone = len(self._scheduler.tries) == 1 and not self._orders and self._events.empty()
            soon = alone and 0 < call.history.pace * attempt.size < MOMENT / 4
            (self._processes.expect_soon if soon else self._processes.expect)(process, sent, self._replied)

    def _replied(self, process: Process, answer: Any, now: float) -> None:
        results, failed, seconds = disclose(answer)
        self._scheduler.replied(
            process.number, Reply(len(results), bool(failed), seconds, (results, failed)), now
        )

    def _ended(self, order: Ended) -> None:
        call: Any = order.lane
        if order.outcome == "replied":
            results = _results(order.cause)
        elif order.outcome == "dropped":
            error = self._reason(order.cause) if isinstance(order.cause, Refuse) else order.cause
            results = [Failure(error, own=False)] * len(order.items)
        else:
            results = [Failure(_lost(order)) for _ in order.items]
        self._deliver(call, order.items, results, order.tries, counted=order.outcome != "dropped")

    def _deliver(
        self, call: Call, items: list[Item], results: list[Any], tries: list[Try], counted: bool = True
    ) -> None:
        if ledger := call.ledger:
            if ledger.full:
                ledger.write()
            tries = sorted(tries, key=lambda t: (t.end, t.outcome == "stopped"))
            rows = [(t.first, 0, t.worker, t.where, float(t.size), t.start, t.end, t.outcome) for t in tries]
            ledger.add(call.weigh(items) if counted or tries else 0, rows, perf_counter())
            self._ledgers[ledger] = None
            if Failure in map(type, results):
                error = next(result.error for result in results if type(result) is Failure)
                ledger.fail(error, not counted and isinstance(error, CancelledError | KeyboardInterrupt))
        call.deliver(items, results)

    def _reason(self, refusal: Refuse) -> BaseException:
        if refusal.why == "error":
            return refusal.error
        if refusal.why == "deaths":
            doing = "start" if refusal.need is None else "load the function"
            return NotEnoughWorkers(f"processes keep dying as they {doing}: {explain(refusal.error)}")
        if refusal.need is not None:
            return JobTimeout("no process had loaded the function when its time ran out. Raise timeout=.")
        return NotEnoughWorkers(
            f"no process for the function had started after {self._start_timeout:g} s. See `ray status` for what is "
            "free, and ask for less in ray_options, or give a Cluster a longer start_timeout=."
        )

    def _refused(self, refusal: Refuse) -> None:
        if refusal.need == _INITIALIZER:
            cause = self._reason(refusal)
            broken = BrokenPool(f"the initializer failed, so this executor can run nothing: {cause!r}")
            broken.__cause__ = cause
            self._break(broken)

    def _opened(self, call: Call) -> None:
        if self.error:
            call.halt(self.error)
            call.close()
        else:
            self._open[call] = False

    def _sealed(self, call: Call) -> None:
        self._take()
        if call in self._open:
            self._open[call] = True

    def _cancel(self, calls: set[Call], error: BaseException) -> None:
        self._take()
        self._scheduler.cancel({*calls}, perf_counter(), error)
        for call in calls & self._open.keys():
            self._open[call] = call.cancelled = True
            call.halt(error)
            if call.ledger:
                call.ledger.fail(error, isinstance(error, CancelledError | KeyboardInterrupt))

    def _withdraw(self) -> None:
        self._take()
        self._scheduler.cancel(set(self._scheduler.lanes), perf_counter(), CancelledError(), begun=False)
        if not self.error:
            self._step(perf_counter())

    def _close_finished(self) -> None:
        for call in [
            call for call, sealed in self._open.items() if sealed and call not in self._scheduler.lanes
        ]:
            del self._open[call]
            if call.ledger:
                call.ledger.write(last=True)
                self._ledgers.pop(call.ledger, None)
            if self._thrifty and not call.parcel.residents:
                self._release()
            call.close()

    def _release(self) -> None:
        if self._quiet() and not self.error:
            self._crew.dismiss(perf_counter())
            self._surveyed = -math.inf
            self._step(perf_counter())

    def _break(self, error: BaseException) -> None:
        """Kills the processes, and fails everything."""
        if self.error:
            return
        self.error = error
        self._processes.close()
        self._cancel({*self._open, *self._scheduler.lanes}, error)  # type: ignore[arg-type]
        orders = [*self._orders, *self._crew.orders]
        self._orders.clear()
        for order in orders:
            if type(order) is Ended:
                self._ended(order)
        self._close_finished()
        for ledger in self._ledgers:
            ledger.write()
        self._examples.clear()

    def _mop_up(self) -> None:
        """Answers what is posted after the end."""
        with self._last_rites, contextlib.suppress(Empty):
            while True:
                self._events.get_nowait()()


def _results(attempt: Try) -> list[Any]:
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


def _lost(order: Ended) -> BaseException:
    if order.outcome == "crashed":
        return CodedExecError(
            f"the process running an item died on each try, last on {order.tries[-1].where}. The function may call "
            "os._exit, crash in native code or run out of memory. If not, raise retries=."
        )
    error = JobTimeout("an item had not finished when its time ran out. Raise timeout=.")
    error.__cause__ = _results(order.cause)[0].error if order.cause else None
    return error
