"""Calls of functions as a state machine: batches, their copies, their deadlines, and retries after a crash.

At most `slots` batches are under way, each on one process or, with its copy, on two. Copies take no slot, so they
never wait behind hung originals. A batch fails only when no try is left running, so a copy that fails cannot beat
a healthy original. A batch of several items that crashes or overruns is taken apart, and each is tried alone.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..scheduling.policies import Policy
from ..scheduling.timers import Alarms
from .history import History, Watch
from .pool import GRACE, Crew, Kill, Refuse

ELSEWHERE = 5.0  # seconds that a copy waits for a process on another node, before it takes any
TOGETHER = 2.0  # seconds after its copy starts that a batch is taken apart, lest one item hold up the others
BRIEF = 0.25  # the grace of work that was cancelled, or ran out of time
Outcome = Literal["replied", "crashed", "timeout", "dropped", "split"]


@dataclass(eq=False)
class Lane:
    """The items of one function, under the same settings. An item may be anything."""

    history: History
    need: Hashable
    policy: Policy | None
    timeout: float
    retries: int
    chunk: int | None  # None leaves the size of a batch to measured times

    def admit(self, items: list[Any]) -> list[Any]:
        """Those that are still wanted. It is asked once for each item, just before its first start."""
        return items

    def weigh(self, items: list[Any]) -> int:
        """How many calls of the function they stand for."""
        return len(items)


class Reply(NamedTuple):
    """The outcomes of a batch's first `done` items. A worker cuts short a batch that proves slow."""

    done: int
    failed: bool
    seconds: float
    content: Any = None


@dataclass(eq=False, slots=True)
class Try:
    """The runtime sets `due`, until which a result is held to inject a time, and for its log `first` and `where`."""

    batch: "Batch"
    worker: int
    node: str
    start: float
    copy: bool
    size: int
    due: float = 0.0
    first: int = 0
    where: str = ""
    end: float = math.inf
    outcome: Literal["done", "stopped", "failed"] = "stopped"
    reply: Reply | None = None
    beaten_by: "Try | None" = None


@dataclass(eq=False, slots=True)
class Batch:
    lane: Lane
    items: list[Any]
    watch: Watch | None
    allowance: float  # for the items after the first
    deadline: float
    tries: list[Try] = field(default_factory=list)
    running: list[Try] = field(default_factory=list)
    failure: Try | None = None
    crashes: int = 0


class Run(NamedTuple):
    attempt: Try
    items: list[Any]


class Ended(NamedTuple):
    """These items are over, or with "split", only these tries. `cause` is a try that replied, or a refusal."""

    lane: Lane
    items: list[Any]
    outcome: Outcome
    tries: list[Try]
    cause: Any = None


class _Queued(NamedTuple):
    lane: Lane
    items: deque[Any]
    admitted: bool = False
    alone: bool = False


class Scheduler:
    """Tell it what happened, call `step`, and do what that returns. Call `step` again by `alarm`."""

    def __init__(self, slots: int, crew: Crew) -> None:
        self.lanes: dict[Lane, int] = {}  # how many items of each are not over
        self.tries: dict[int, Try] = {}  # by worker, losers too
        self._slots, self._crew, self._orders = slots, crew, crew.orders
        self._queue: deque[_Queued] = deque()
        self._queued = 0
        self._active: dict[Batch, None] = {}
        self._orphans: dict[Batch, None] = {}  # whose process died
        # Those that await a copy, and until when they insist on another node.
        self._late: dict[Batch, float | None] = {}
        self._alarms: Alarms[Batch | Watch | Try | float] = Alarms()
        self._spare = False
        self._read = 0  # how many of the orders have been looked through

    @property
    def alarm(self) -> float:
        return min(self._alarms.first()[0], self._crew.alarm)

    def add(self, lane: Lane, items: list[Any], now: float) -> None:
        self._heed(now)  # a refusal is for the lanes that were there before
        if lane not in self.lanes:
            if not (self.lanes or lane.retries):
                self._crew.doubt(now)  # a process that died while idle would cost an item its only try
            self._crew.want(lane.need, lane.timeout, now)
            self._spare = lane.policy is not None
        self.lanes[lane] = self.lanes.get(lane, 0) + len(items)
        if not self._queue or self._queue[-1].lane is not lane or self._queue[-1].admitted:
            self._queue.append(_Queued(lane, deque()))
        self._queue[-1].items.extend(items)
        self._queued += len(items)

    def cancel(self, lanes: set[Lane], now: float, cause: Any = None, *, begun: bool = True) -> None:
        """Drops the lanes' items, and if `begun`, also those that have been admitted."""
        queue, self._queue = self._queue, deque()
        for queued in queue:
            if queued.lane in lanes and (begun or not queued.admitted):
                self._queued -= len(queued.items)
                self._over(Ended(queued.lane, list(queued.items), "dropped", [], cause), now)
            else:
                self._queue.append(queued)
        for batch in [batch for batch in self._active if begun and batch.lane in lanes]:
            self._end(batch, "dropped", now, cause)

    def replied(self, worker: int, reply: Reply, now: float) -> None:
        attempt = self.tries[worker]
        batch, attempt.reply = attempt.batch, reply
        if attempt not in batch.running:
            self._release(attempt, now)
            return
        if now < attempt.due and not reply.failed:
            self._alarms.set(attempt, attempt.due)
            return
        lane = batch.lane
        attempt.size = lane.weigh(batch.items[: reply.done])
        lane.history.worked(attempt.size, reply.seconds)
        self._close(attempt, "failed" if reply.failed else "done", now)
        self._release(attempt, now)
        if reply.failed:
            batch.failure = attempt
            self._unwatch(batch)
            if batch.running:
                return
        else:
            lane.history.took((now - attempt.start) / attempt.size)
            if batch.watch:
                batch.watch.finished(now - attempt.start)
            for loser in batch.running:
                loser.beaten_by = attempt
        self._end(batch, "replied", now, attempt)

    def died(self, worker: int, now: float, error: Any = None) -> None:
        self._crew.died(worker, now, error)
        attempt = self.tries.get(worker)
        if attempt is None or attempt not in attempt.batch.running:
            return
        batch = attempt.batch
        del self.tries[worker]
        self._close(attempt, "failed", now)
        batch.crashes += 1
        again = batch.crashes <= batch.lane.retries
        self._unwatch(batch)
        if batch.running:
            if again:
                self._watch(batch, batch.running[0].start)
        elif batch.failure:
            self._end(batch, "replied", now, batch.failure)
        elif len(batch.items) > 1:
            self._end(batch, "split", now)
        elif again:
            self._orphans[batch] = None
        else:
            self._end(batch, "crashed", now)

    def step(self, now: float) -> list[Any]:
        """Returns orders: `Run`, `Ended`, and the crew's."""
        crew = self._crew
        self._heed(now)
        crew.tick(now)
        self._heed(now)
        self._ring(now)
        self._start_originals(now, again=True)
        self._start_copies(now)
        self._start_originals(now, again=False)
        waiting = len(self._orphans) + min(self._slots - len(self._active), self._queued)
        crew.supply(len(self._active) - len(self._orphans), waiting, len(self._late), self._spare, now)
        self._heed(now)
        orders, self._read = self._orders[:], 0
        self._orders.clear()
        return orders

    def _heed(self, now: float) -> None:
        """Takes account of what the crew has decided."""
        while self._read < len(self._orders):
            order, self._read = self._orders[self._read], self._read + 1
            if type(order) is Kill and (loser := self.tries.pop(order.worker, None)):
                self._judge(loser, now, sure=False)
            elif type(order) is Refuse:
                self.cancel({lane for lane in self.lanes if order.need in (None, lane.need)}, now, order)

    def _ring(self, now: float) -> None:
        for key in self._alarms.due(now):
            if isinstance(key, Try):
                assert key.reply
                self.replied(key.worker, key.reply, now)
            elif isinstance(key, Batch) and len(key.items) == 1:
                self._end(key, "timeout", now, key.failure)
            elif isinstance(key, Batch):
                if key.watch and len(key.running) > 1:
                    key.watch.charge(0.0)
                self._end(key, "split", now)
            elif isinstance(key, Watch):
                while key.alarm() <= now:
                    batch = key.since.first()[1]
                    key.since.clear(batch)
                    self._late[batch] = None  # type: ignore[index]
                self._alarms.set(key, key.alarm())

    def _start_originals(self, now: float, again: bool) -> None:
        crew = self._crew
        while self._orphans if again else self._queue and len(self._active) < self._slots:
            if not crew.can_take or not (batch := next(iter(self._orphans)) if again else self._next(now)):
                return
            self._orphans.pop(batch, None)
            self._run(batch, crew.take(copy=False), now)
            self._watch(batch, now)

    def _next(self, now: float) -> Batch | None:
        while self._queue:
            lane, waiting, admitted, alone = self._queue[0]
            # Near the end batches shrink, so that every slot has a share.
            size = 1 if alone else lane.chunk or min(lane.history.batch, -(-self._queued // self._slots))
            taken = [waiting.popleft() for _ in range(min(size, len(waiting)))]
            self._queued -= len(taken)
            if not waiting:
                self._queue.popleft()
            items = taken if admitted else lane.admit(taken)
            if len(items) < len(taken):
                self._count(lane, len(taken) - len(items), now)
            if items:
                weight = lane.weigh(items)
                allowance = 2 * (weight - 1) * lane.history.pace
                limit = lane.timeout * weight / len(items) + allowance
                watch = lane.history.watch(lane.policy) if lane.policy else None
                batch = Batch(lane, items, watch, allowance, now + limit)
                self._active[batch] = None
                self._alarms.set(batch, batch.deadline)
                if watch:
                    watch.running += 1
                return batch
        return None

    def _start_copies(self, now: float) -> None:
        crew, served = self._crew, []
        for batch, until in self._late.items():
            if not crew.has_idle:
                break
            node = batch.running[0].node
            worker = crew.take(copy=True, avoid=node)
            if worker is None and crew.nodes > 1 and until is None:
                until = self._late[batch] = now + ELSEWHERE
                self._alarms.set(until, until)
                crew.reach_out(node)
            if worker is None and (until is None or now >= until):
                worker = crew.take(copy=True)
            if worker is not None:
                served.append(batch)
                self._run(batch, worker, now)
                if len(batch.items) > 1 and batch.lane.chunk is None:
                    self._alarms.set(batch, min(batch.deadline, now + TOGETHER))
        for batch in served:
            del self._late[batch]

    def _run(self, batch: Batch, worker: int | None, now: float) -> None:
        assert worker is not None
        node, size = self._crew.members[worker].node, batch.lane.weigh(batch.items)
        attempt = self.tries[worker] = Try(batch, worker, node, now, bool(batch.running), size)
        batch.tries.append(attempt)
        batch.running.append(attempt)
        self._orders.append(Run(attempt, batch.items))

    def _watch(self, batch: Batch, since: float) -> None:
        if batch.watch and not batch.failure:
            batch.watch.since.set(batch, since + batch.allowance)
            self._alarms.set(batch.watch, batch.watch.alarm())

    def _unwatch(self, batch: Batch) -> None:
        if batch.watch:
            self._late.pop(batch, None)
            batch.watch.since.clear(batch)
            self._alarms.set(batch.watch, batch.watch.alarm())

    def _close(self, attempt: Try, outcome: Literal["done", "stopped", "failed"], now: float) -> None:
        attempt.end, attempt.outcome = max(now, attempt.start), outcome
        attempt.batch.running.remove(attempt)
        self._alarms.clear(attempt)

    def _release(self, attempt: Try, now: float) -> None:
        del self.tries[attempt.worker]
        self._judge(attempt, max(now, attempt.due), sure=True)
        self._crew.free(attempt.worker, now)

    def _judge(self, loser: Try, end: float, sure: bool) -> None:
        if (winner := loser.beaten_by) and (watch := loser.batch.watch):
            lost, won = end - loser.start, winner.end - winner.start
            original, copy = (lost, won) if winner.copy else (won, lost)
            watch.judge(original, copy, winner.copy, sure)
            self._alarms.set(watch, watch.alarm())

    def _end(self, batch: Batch, outcome: Outcome, now: float, cause: Any = None) -> None:
        for loser in batch.running[:]:
            self._close(loser, "stopped", now)
            if loser.reply:  # only an injected time held it
                self._release(loser, now)
            else:
                self._crew.lose(loser.worker, GRACE if outcome == "replied" else BRIEF, now)
        del self._active[batch]
        self._orphans.pop(batch, None)
        self._alarms.clear(batch)
        if batch.watch:
            batch.watch.running -= 1
            self._unwatch(batch)
        over = 0 if outcome == "split" else cause.reply.done if outcome == "replied" else len(batch.items)
        if rest := batch.items[over:]:
            self._queue.appendleft(_Queued(batch.lane, deque(rest), admitted=True, alone=outcome == "split"))
            self._queued += len(rest)
        self._over(Ended(batch.lane, batch.items[:over], outcome, batch.tries, cause), now)
        # A loser may run on. It must not keep the items, and a cycle would keep the results until a collection.
        batch.items, batch.tries, batch.failure = [], [], None

    def _over(self, ended: Ended, now: float) -> None:
        self._orders.append(ended)
        self._count(ended.lane, len(ended.items), now)

    def _count(self, lane: Lane, over: int, now: float) -> None:
        self.lanes[lane] -= over
        if not self.lanes[lane]:
            del self.lanes[lane]
            self._crew.unwant(lane.need, now)
