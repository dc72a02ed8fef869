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
from ..scheduling.timers import Timers
from .history import FunctionHistory, SpeculationBudget
from .pool import GRACE, KillProcess, ProcessPool, SetupFailed

ELSEWHERE = 5.0  # seconds that a copy waits for a process on another node, before it takes any
TOGETHER = 2.0  # seconds after its copy starts that a batch is taken apart, lest one item hold up the others
BRIEF = 0.25  # the grace of work that was cancelled, or ran out of time
BatchOutcome = Literal["replied", "crashed", "timeout", "dropped", "split"]


@dataclass(eq=False)
class Workload:
    """The items of one function, under the same settings. An item may be anything."""

    history: FunctionHistory
    setup: Hashable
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


class BatchReply(NamedTuple):
    """The outcomes of a batch's first `done` items. A worker cuts short a batch that proves slow."""

    done: int
    failed: bool
    seconds: float
    content: Any = None


@dataclass(eq=False, slots=True)
class BatchAttempt:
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
    reply: BatchReply | None = None
    beaten_by: "BatchAttempt | None" = None


@dataclass(eq=False, slots=True)
class Batch:
    workload: Workload
    items: list[Any]
    watch: SpeculationBudget | None
    allowance: float  # for the items after the first
    deadline: float
    attempts: list[BatchAttempt] = field(default_factory=list)
    running: list[BatchAttempt] = field(default_factory=list)
    failure: BatchAttempt | None = None
    crashes: int = 0


class RunBatch(NamedTuple):
    attempt: BatchAttempt
    items: list[Any]


class BatchEnded(NamedTuple):
    """These items are over, or with "split", only these tries. `cause` is a try that replied, or a refusal."""

    workload: Workload
    items: list[Any]
    outcome: BatchOutcome
    attempts: list[BatchAttempt]
    cause: Any = None


class _Queued(NamedTuple):
    workload: Workload
    items: deque[Any]
    admitted: bool = False
    alone: bool = False


class BatchScheduler:
    """Tell it what happened, call `step`, and do what that returns. Call `step` again by `next_tick`."""

    def __init__(self, slots: int, pool: ProcessPool) -> None:
        self.workloads: dict[Workload, int] = {}  # how many items of each are not over
        self.attempts: dict[int, BatchAttempt] = {}  # by worker, losers too
        self._slots, self._pool, self._actions = slots, pool, pool.actions
        self._queue: deque[_Queued] = deque()
        self._queued = 0
        self._active: dict[Batch, None] = {}
        self._orphans: dict[Batch, None] = {}  # whose process died
        # Those that await a copy, and until when they insist on another node.
        self._late: dict[Batch, float | None] = {}
        self._timers: Timers[Batch | SpeculationBudget | BatchAttempt | float] = Timers()
        self._spare = False
        self._read = 0  # how many of the orders have been looked through

    @property
    def next_tick(self) -> float:
        return min(self._timers.first()[0], self._pool.next_tick)

    def add(self, workload: Workload, items: list[Any], now: float) -> None:
        self._heed(now)  # a refusal is for the lanes that were there before
        if workload not in self.workloads:
            if not (self.workloads or workload.retries):
                self._pool.doubt(now)  # a process that died while idle would cost an item its only try
            self._pool.want(workload.setup, workload.timeout, now)
            self._spare = workload.policy is not None
        self.workloads[workload] = self.workloads.get(workload, 0) + len(items)
        if not self._queue or self._queue[-1].workload is not workload or self._queue[-1].admitted:
            self._queue.append(_Queued(workload, deque()))
        self._queue[-1].items.extend(items)
        self._queued += len(items)

    def cancel(self, workloads: set[Workload], now: float, cause: Any = None, *, begun: bool = True) -> None:
        """Drops the lanes' items, and if `begun`, also those that have been admitted."""
        queue, self._queue = self._queue, deque()
        for queued in queue:
            if queued.workload in workloads and (begun or not queued.admitted):
                self._queued -= len(queued.items)
                self._over(BatchEnded(queued.workload, list(queued.items), "dropped", [], cause), now)
            else:
                self._queue.append(queued)
        for batch in [batch for batch in self._active if begun and batch.workload in workloads]:
            self._end(batch, "dropped", now, cause)

    def replied(self, worker: int, reply: BatchReply, now: float) -> None:
        attempt = self.attempts[worker]
        batch, attempt.reply = attempt.batch, reply
        if attempt not in batch.running:
            self._release(attempt, now)
            return
        if now < attempt.due and not reply.failed:
            self._timers.set(attempt, attempt.due)
            return
        workload = batch.workload
        attempt.size = workload.weigh(batch.items[: reply.done])
        workload.history.worked(attempt.size, reply.seconds)
        self._close(attempt, "failed" if reply.failed else "done", now)
        self._release(attempt, now)
        if reply.failed:
            batch.failure = attempt
            self._unwatch(batch)
            if batch.running:
                return
        else:
            workload.history.took((now - attempt.start) / attempt.size)
            if batch.watch:
                batch.watch.finished(now - attempt.start)
            for loser in batch.running:
                loser.beaten_by = attempt
        self._end(batch, "replied", now, attempt)

    def died(self, worker: int, now: float, error: Any = None) -> None:
        self._pool.died(worker, now, error)
        attempt = self.attempts.get(worker)
        if attempt is None or attempt not in attempt.batch.running:
            return
        batch = attempt.batch
        del self.attempts[worker]
        self._close(attempt, "failed", now)
        batch.crashes += 1
        again = batch.crashes <= batch.workload.retries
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
        """Returns orders: `RunBatch`, `BatchEnded`, and the crew's."""
        pool = self._pool
        self._heed(now)
        pool.tick(now)
        self._heed(now)
        self._ring(now)
        self._start_originals(now, again=True)
        self._start_copies(now)
        self._start_originals(now, again=False)
        waiting = len(self._orphans) + min(self._slots - len(self._active), self._queued)
        pool.supply(len(self._active) - len(self._orphans), waiting, len(self._late), self._spare, now)
        self._heed(now)
        actions, self._read = self._actions[:], 0
        self._actions.clear()
        return actions

    def _heed(self, now: float) -> None:
        """Takes account of what the crew has decided."""
        while self._read < len(self._actions):
            order, self._read = self._actions[self._read], self._read + 1
            if type(order) is KillProcess and (loser := self.attempts.pop(order.worker, None)):
                self._judge(loser, now, sure=False)
            elif type(order) is SetupFailed:
                self.cancel(
                    {workload for workload in self.workloads if order.setup in (None, workload.setup)},
                    now,
                    order,
                )

    def _ring(self, now: float) -> None:
        for key in self._timers.due(now):
            if isinstance(key, BatchAttempt):
                assert key.reply
                self.replied(key.worker, key.reply, now)
            elif isinstance(key, Batch) and len(key.items) == 1:
                self._end(key, "timeout", now, key.failure)
            elif isinstance(key, Batch):
                if key.watch and len(key.running) > 1:
                    key.watch.charge(0.0)
                self._end(key, "split", now)
            elif isinstance(key, SpeculationBudget):
                while key.next_tick() <= now:
                    batch = key.since.first()[1]
                    key.since.clear(batch)
                    self._late[batch] = None  # type: ignore[index]
                self._timers.set(key, key.next_tick())

    def _start_originals(self, now: float, again: bool) -> None:
        pool = self._pool
        while self._orphans if again else self._queue and len(self._active) < self._slots:
            if not pool.can_take or not (batch := next(iter(self._orphans)) if again else self._next(now)):
                return
            self._orphans.pop(batch, None)
            self._run(batch, pool.take(copy=False), now)
            self._watch(batch, now)

    def _next(self, now: float) -> Batch | None:
        while self._queue:
            workload, waiting, admitted, alone = self._queue[0]
            # Near the end batches shrink, so that every slot has a share.
            size = (
                1 if alone else workload.chunk or min(workload.history.batch, -(-self._queued // self._slots))
            )
            taken = [waiting.popleft() for _ in range(min(size, len(waiting)))]
            self._queued -= len(taken)
            if not waiting:
                self._queue.popleft()
            items = taken if admitted else workload.admit(taken)
            if len(items) < len(taken):
                self._count(workload, len(taken) - len(items), now)
            if items:
                weight = workload.weigh(items)
                allowance = 2 * (weight - 1) * workload.history.pace
                limit = workload.timeout * weight / len(items) + allowance
                watch = workload.history.watch(workload.policy) if workload.policy else None
                batch = Batch(workload, items, watch, allowance, now + limit)
                self._active[batch] = None
                self._timers.set(batch, batch.deadline)
                if watch:
                    watch.running += 1
                return batch
        return None

    def _start_copies(self, now: float) -> None:
        pool, served = self._pool, []
        for batch, until in self._late.items():
            if not pool.has_idle:
                break
            node = batch.running[0].node
            worker = pool.take(copy=True, avoid=node)
            if worker is None and pool.nodes > 1 and until is None:
                until = self._late[batch] = now + ELSEWHERE
                self._timers.set(until, until)
                pool.reach_out(node)
            if worker is None and (until is None or now >= until):
                worker = pool.take(copy=True)
            if worker is not None:
                served.append(batch)
                self._run(batch, worker, now)
                if len(batch.items) > 1 and batch.workload.chunk is None:
                    self._timers.set(batch, min(batch.deadline, now + TOGETHER))
        for batch in served:
            del self._late[batch]

    def _run(self, batch: Batch, worker: int | None, now: float) -> None:
        assert worker is not None
        node, size = self._pool.members[worker].node, batch.workload.weigh(batch.items)
        attempt = self.attempts[worker] = BatchAttempt(batch, worker, node, now, bool(batch.running), size)
        batch.attempts.append(attempt)
        batch.running.append(attempt)
        self._actions.append(RunBatch(attempt, batch.items))

    def _watch(self, batch: Batch, since: float) -> None:
        if batch.watch and not batch.failure:
            batch.watch.since.set(batch, since + batch.allowance)
            self._timers.set(batch.watch, batch.watch.next_tick())

    def _unwatch(self, batch: Batch) -> None:
        if batch.watch:
            self._late.pop(batch, None)
            batch.watch.since.clear(batch)
            self._timers.set(batch.watch, batch.watch.next_tick())

    def _close(
        self, attempt: BatchAttempt, outcome: Literal["done", "stopped", "failed"], now: float
    ) -> None:
        attempt.end, attempt.outcome = max(now, attempt.start), outcome
        attempt.batch.running.remove(attempt)
        self._timers.clear(attempt)

    def _release(self, attempt: BatchAttempt, now: float) -> None:
        del self.attempts[attempt.worker]
        self._judge(attempt, max(now, attempt.due), sure=True)
        self._pool.free(attempt.worker, now)

    def _judge(self, loser: BatchAttempt, end: float, sure: bool) -> None:
        if (winner := loser.beaten_by) and (watch := loser.batch.watch):
            lost, won = end - loser.start, winner.end - winner.start
            original, copy = (lost, won) if winner.copy else (won, lost)
            watch.judge(original, copy, winner.copy, sure)
            self._timers.set(watch, watch.next_tick())

    def _end(self, batch: Batch, outcome: BatchOutcome, now: float, cause: Any = None) -> None:
        for loser in batch.running[:]:
            self._close(loser, "stopped", now)
            if loser.reply:  # only an injected time held it
                self._release(loser, now)
            else:
                self._pool.lose(loser.worker, GRACE if outcome == "replied" else BRIEF, now)
        del self._active[batch]
        self._orphans.pop(batch, None)
        self._timers.clear(batch)
        if batch.watch:
            batch.watch.running -= 1
            self._unwatch(batch)
        over = 0 if outcome == "split" else cause.reply.done if outcome == "replied" else len(batch.items)
        if rest := batch.items[over:]:
            self._queue.appendleft(
                _Queued(batch.workload, deque(rest), admitted=True, alone=outcome == "split")
            )
            self._queued += len(rest)
        self._over(BatchEnded(batch.workload, batch.items[:over], outcome, batch.attempts, cause), now)
        # A loser may run on. It must not keep the items, and a cycle would keep the results until a collection.
        batch.items, batch.attempts, batch.failure = [], [], None

    def _over(self, ended: BatchEnded, now: float) -> None:
        self._actions.append(ended)
        self._count(ended.workload, len(ended.items), now)

    def _count(self, workload: Workload, over: int, now: float) -> None:
        self.workloads[workload] -= over
        if not self.workloads[workload]:
            del self.workloads[workload]
            self._pool.unwant(workload.setup, now)
