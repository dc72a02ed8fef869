"""The Executor's work as a state machine, which forms batches, backs them up, times them out and retries them.

                 ┌─ one attempt fails ─┐
                 ↓                     │
    queued →  running  →  late  →  racing        From any of these states but the first, a batch ends as
                 ⇅         │                     "replied", "crashed", "timeout" or "dropped", or else it
              orphaned ←───┘                     is "split", and its items are queued again.

Items are *queued* until a slot and a process are free. Only then are they cut into a batch, so that its size follows
the latest timings. The batch is *running* while one attempt, the original, is at work on it. It is *late* once the
policy's delay has passed, and *racing* when a second attempt, the backup, has found a process. The first attempt to
succeed wins, and the other's process is left to the pool as a loser. A batch of one item whose last attempt died is
*orphaned*: it keeps its slot and its deadline, and gets the next free process.

Three rules shape the rest. At most `slots` batches are under way, but a backup takes no slot, so it never waits
behind hung originals. A batch fails only when no attempt is left running, so a backup that fails cannot beat a
healthy original. And a batch of several items that crashes or overruns does not fail, because nobody knows which
item is to blame. It is split, and each item runs alone.

A caller waits for each submitted call by itself, so a batch of those must not hold finished results back. If it takes
much longer than a batch should, it is *reclaimed*: the finished items are delivered, those not begun are queued again,
and the batch goes on with only the item that holds it up.

Like the pool, the scheduler has no clock and does no I/O. `loop.py` reports events with their times, in seconds,
and then calls `step` to learn what to do. The work for one event does not grow with the number of slots.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Collection, Container, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, cast

from ..records.record import AttemptOutcome
from ..scheduling.policies import Policy
from ..scheduling.timers import Timers
from .history import FunctionHistory, SpeculationBudget
from .pool import GRACE_SECONDS, KillProcess, PoolAction, PooledProcess, ProcessPool, SetupFailed

OTHER_NODE_SECONDS = 5.0  # A backup waits this long for a process on another node, and then takes any.
SPLIT_SECONDS = 2.0  # A batch is split this long after its backup starts, lest one item hold up the rest.
RECLAIM_SECONDS = 0.06  # A process ends a batch by itself after 0.04 s, unless one item holds it up.
SHORT_GRACE_SECONDS = 0.25  # The grace period of an attempt whose batch was cancelled, split or timed out.
BatchOutcome = Literal["replied", "crashed", "timeout", "dropped", "split"]


@dataclass(eq=False)
class Workload:
    """The items of one function, under the same settings. The scheduler never looks inside an item."""

    history: FunctionHistory
    setup: Hashable  # The pool's key for what a process must load before it runs these items.
    policy: Policy | None  # None starts no backups.
    timeout: float  # Seconds for an item, from its first start.
    retries: int  # How many deaths of its process an item survives.
    chunk: int | None  # Items in a batch. None leaves that to measured times.
    reclaimable: ClassVar[bool] = False  # Whether its processes keep partial results.

    def admit(self, items: list[Any]) -> list[Any]:
        """Returns the items that are still wanted. It is asked once for each, just before its first start."""
        return items

    def count_calls(self, items: list[Any]) -> int:
        """How many calls of the function the items stand for. One of joblib's items holds several."""
        return len(items)


class BatchReply(NamedTuple):
    """What a process answers. It cuts short a batch that proves slow, and the remaining items are queued again."""

    done: int  # How many of the batch's first items it ran.
    failed: bool  # Whether any of them raised.
    seconds: float  # How long they took, by the process's own clock.
    content: object = None  # The results, which the scheduler only passes on.
    overhead: float = 0.0  # The seconds that it took to copy the function for this batch.


@dataclass(eq=False, slots=True)
class BatchAttempt:
    """One run of a batch on one process."""

    batch: "Batch"
    worker: int
    node: str
    start: float
    backup: bool
    size: int  # The calls of the function that it was given or, once it has replied, that it made.
    held_until: float = 0.0  # To inject a straggler, the loop sets a time until which a result is held back.
    first_item: int = 0  # The number of its first item, which the loop notes for the log.
    node_name: str = ""  # The name of its node, which the loop notes for the log.
    # After a reclaim, the position in its reply of the one item that is still its own.
    kept: int | None = None
    death: str = ""  # If its process died, the loop notes which and why, for the item's error.
    end: float = math.inf  # When it left the race. A loser's process may run on after that.
    outcome: AttemptOutcome = "stopped"
    reply: BatchReply | None = None
    beaten_by: "BatchAttempt | None" = None  # The winner, with which a loser is compared when it ends.


@dataclass(eq=False, slots=True)
class Batch:
    """Items that travel together, and hold one slot from their first attempt until they end."""

    workload: Workload
    items: list[object]
    budget: SpeculationBudget | None  # It is None if the workload has no policy.
    allowance: float  # Seconds added to the delay and the timeout, to cover the calls after the first.
    deadline: float  # When it times out or is split. A retry does not move it.
    attempts: list[BatchAttempt] = field(default_factory=list)  # All that have started.
    running: list[BatchAttempt] = field(default_factory=list)  # Those still in the race: at most two.
    failure: BatchAttempt | None = None  # One that raised, whose reply stands unless the other succeeds.
    crashes: int = 0  # How many attempts have died with their process.


# Why a batch ended: the attempt whose reply stands, the pool's failure, or the error that `cancel` was given.
EndCause = BatchAttempt | SetupFailed | BaseException | None


class RunBatch(NamedTuple):
    """Send the items to the attempt's process, and report with `replied` or `died`."""

    attempt: BatchAttempt
    items: list[Any]


class ReclaimBatch(NamedTuple):
    """Fetch the results that the attempt has so far, stop it after its present item, and report with `reclaimed`."""

    attempt: BatchAttempt


class BatchEnded(NamedTuple):
    """Deliver these items' outcome, and log the attempts. A split has attempts to log, but ends no items."""

    workload: Workload
    items: list[Any]
    outcome: BatchOutcome
    attempts: list[BatchAttempt]
    cause: EndCause = None  # A timeout has one only if an attempt had raised by then.


ExecutorAction = RunBatch | ReclaimBatch | BatchEnded | PoolAction


class _QueuedItems(NamedTuple):
    workload: Workload
    items: deque[object]
    admitted: bool = False  # They have been in a batch before, so `Workload.admit` has accepted them.
    alone: bool = False  # They come from a split, so each gets a batch of its own.


class BatchScheduler:
    """Tell it what happened, call `step`, and do what that returns. Call `step` again by `next_tick`."""

    def __init__(self, pool: ProcessPool) -> None:
        self.workloads: dict[Workload, int] = {}  # How many items of each have not ended.
        self.attempts: dict[int, BatchAttempt] = {}  # What each process is running, losers included.
        self._pool = pool
        # What the next `step` will return. The pool's list is shared, so that all actions stay in their order.
        self._actions = cast(list[ExecutorAction], pool.actions)
        self._seen = 0  # How many of them `_apply_pool_actions` has looked at.
        self._queue: deque[_QueuedItems] = deque()
        self._queued = 0  # How many items the queue holds.
        self._active: dict[Batch, None] = {}  # The batches that hold a slot.
        self._orphans: OrderedDict[Batch, None] = OrderedDict()  # Those that await a retry, the oldest first.
        # Those that await a backup, each with the time until which it holds out for another node, once it does.
        self._late: dict[Batch, float | None] = {}
        # The timer of a batch is for its timeout or split, that of a budget for its next late batch, and that of an
        # attempt for its held reply. A bare time only causes a step, when a wait for another node ends.
        self._timers: Timers[Batch | SpeculationBudget | BatchAttempt | ReclaimBatch | float] = Timers()
        self._keep_spare = False  # Whether the latest workload may need a process for a backup.

    @property
    def next_tick(self) -> float:
        return min(self._timers.first()[0], self._pool.next_tick)

    @property
    def queued(self) -> int:
        return self._queued

    @property
    def running_calls(self) -> int:
        """Any thread may ask."""
        return sum(batch.workload.count_calls(batch.items) for batch in list(self._active))

    def add(self, workload: Workload, items: Sequence[object], now: float) -> None:
        """Queues items behind all those that wait."""
        self._apply_pool_actions(now)  # A setup that failed before now must not drop these items.
        if workload not in self.workloads:
            if not (self.workloads or workload.retries):
                # A process that died while idle would cost an item its only attempt.
                self._pool.probe_idle(now)
            self._pool.require_setup(workload.setup, workload.timeout, now)
            self._keep_spare = workload.policy is not None
        self.workloads[workload] = self.workloads.get(workload, 0) + len(items)
        if not self._queue or self._queue[-1].workload is not workload or self._queue[-1].admitted:
            self._queue.append(_QueuedItems(workload, deque()))
        self._queue[-1].items.extend(items)
        self._queued += len(items)

    def cancel(
        self, workloads: Container[Workload], now: float, cause: EndCause, *, begun: bool = True
    ) -> None:
        """Drops the workloads' items. Unless `begun` is true, it spares those that have been admitted."""
        queue, self._queue = self._queue, deque()
        for queued in queue:
            if queued.workload in workloads and (begun or not queued.admitted):
                self._queued -= len(queued.items)
                self._actions.append(BatchEnded(queued.workload, list(queued.items), "dropped", [], cause))
                self._count_ended(queued.workload, len(queued.items), now)
            else:
                self._queue.append(queued)
        for batch in [batch for batch in self._active if begun and batch.workload in workloads]:
            self._end(batch, "dropped", now, cause)

    def replied(self, worker: int, reply: BatchReply, now: float) -> None:
        attempt = self.attempts[worker]
        batch, attempt.reply = attempt.batch, reply
        if attempt not in batch.running:  # A loser has finished within its grace period.
            self._release(attempt, now)
            return
        if not reply.done:
            # It was reclaimed between two items, and did not begin the one that it was left with.
            self._close(attempt, "stopped", now)
            self._release(attempt, now)
            if not batch.running:
                self._end(batch, "split", now)
            return
        if now < attempt.held_until and not reply.failed:
            self._timers.set(attempt, attempt.held_until)
            return
        workload = batch.workload
        attempt.size = workload.count_calls(batch.items[: reply.done])
        workload.history.record_work(attempt.size, reply.seconds, reply.overhead)
        self._close(attempt, "failed" if reply.failed else "done", now)
        self._release(attempt, now)
        if reply.failed:
            batch.failure = attempt
            if batch.running:
                return
        else:
            workload.history.record_latency((now - attempt.start) / attempt.size)
            if batch.budget:
                batch.budget.record_success(now - attempt.start)
            for loser in batch.running:
                loser.beaten_by = attempt
        self._end(batch, "replied", now, attempt)

    def reclaimed(self, attempt: BatchAttempt, reply: BatchReply, now: float) -> None:
        """The answer to `ReclaimBatch`, with the items that were finished. The attempt may have ended meanwhile."""
        batch, done = attempt.batch, reply.done
        if attempt not in batch.running or done >= len(batch.items):
            return
        workload, finished, rest = batch.workload, batch.items[:done], batch.items[done + 1 :]
        batch.items, batch.failure = [batch.items[done]], None
        if finished:  # The log gets an attempt for them, and the real one goes on from its end.
            end = min(attempt.start + reply.seconds, now)
            past = replace(
                attempt, size=done, end=end, outcome="failed" if reply.failed else "done", reply=reply
            )
            attempt.start, attempt.first_item = end, attempt.first_item + done
            self._actions.append(BatchEnded(workload, finished, "replied", [past], past))
            self._count_ended(workload, done, now)
        for running in batch.running:
            running.kept, running.size = done, 1
        self._requeue(workload, rest, alone=False)
        self._timers.set(batch, batch.deadline)  # A backup had brought it forward, for a split.

    def died(self, worker: int, now: float, error: BaseException | None = None) -> None:
        """A process has died, in whatever state."""
        self._pool.died(worker, now, error)
        attempt = self.attempts.get(worker)
        if attempt is None or attempt not in attempt.batch.running:
            return
        batch = attempt.batch
        self._close(attempt, "failed", now)
        batch.crashes += 1
        may_retry = batch.crashes <= batch.workload.retries
        if batch.running:
            if may_retry:  # The survivor now stands as the original, and may get a backup of its own.
                self._schedule_backup(batch, batch.running[0].start)
        elif batch.failure:
            self._end(batch, "replied", now, batch.failure)
        elif len(batch.items) > 1:
            self._end(batch, "split", now)
        elif may_retry:
            self._orphans[batch] = None
            self._schedule_backup(batch, math.inf)
        else:
            self._end(batch, "crashed", now)

    def drain(self, nodes: Collection[str], now: float) -> None:
        """These nodes are about to go, so what runs only there is late at once, unless it may have no backup."""
        self._pool.drain(nodes, now)
        for batch in self._active:
            if (
                batch.budget
                and len(batch.running) == 1
                and batch.running[0].node in nodes
                and batch not in self._late
            ):
                self._schedule_backup(batch, math.inf)
                self._late[batch] = None

    def step(self, now: float) -> list[ExecutorAction]:
        """Acts on the events and deadlines so far. Free processes go to retries, then backups, then new batches."""
        pool = self._pool
        pool.tick(now)
        self._apply_pool_actions(now)
        self._fire_timers(now)
        while self._orphans and pool.has_idle():
            self._start_attempt(self._orphans.popitem(last=False)[0], pool.take(), now)
        self._start_backups(now)
        while self._queue and len(self._active) < self._pool.slots and pool.has_idle():
            self._start_batch(now)
        waiting = len(self._orphans) + min(self._pool.slots - len(self._active), self._queued)
        pool.scale(len(self._active) - len(self._orphans), waiting, len(self._late), self._keep_spare, now)
        self._apply_pool_actions(now)
        actions, self._seen = self._actions[:], 0
        self._actions.clear()
        return actions

    def _apply_pool_actions(self, now: float) -> None:
        """Accounts for the attempts that the pool has killed, and drops the workloads that it cannot serve."""
        while self._seen < len(self._actions):
            action, self._seen = self._actions[self._seen], self._seen + 1
            if type(action) is KillProcess and (killed := self.attempts.pop(action.worker, None)):
                self._settle_race(killed, now, finished=False)
            elif type(action) is SetupFailed:
                affected = {workload for workload in self.workloads if action.setup in (None, workload.setup)}
                self.cancel(affected, now, action)

    def _fire_timers(self, now: float) -> None:
        for key in self._timers.due(now):
            if isinstance(key, BatchAttempt):  # Its reply has been held back for long enough.
                assert key.reply
                self.replied(key.worker, key.reply, now)
            elif isinstance(key, ReclaimBatch):
                self._actions.append(key)
            elif isinstance(key, Batch) and len(key.items) == 1:
                self._end(key, "timeout", now, key.failure)
            elif isinstance(key, Batch):
                if key.budget and len(key.running) > 1:  # The backup did not help, and no attempt has a time.
                    key.budget.charge(0.0)
                self._end(key, "split", now)
            elif isinstance(key, SpeculationBudget):
                while key.next_tick() <= now:
                    batch = key.candidates.first()[1]
                    assert isinstance(batch, Batch)
                    key.candidates.clear(batch)
                    self._late[batch] = None
                self._timers.set(key, key.next_tick())

    def _start_batch(self, now: float) -> None:
        """Cuts a batch from the head of the queue, and starts it unless none of its items is still wanted."""
        workload, waiting, admitted, alone = self._queue[0]
        # Near the end of the queue batches shrink, so that every slot gets some of the work.
        per_slot = math.ceil(self._queued / self._pool.slots)
        size = 1 if alone else workload.chunk or min(workload.history.batch_size, per_slot)
        taken = [waiting.popleft() for _ in range(min(size, len(waiting)))]
        self._queued -= len(taken)
        if not waiting:
            self._queue.popleft()
        items = taken if admitted else workload.admit(taken)
        if len(items) < len(taken):
            self._count_ended(workload, len(taken) - len(items), now)
        if items:
            calls = workload.count_calls(items)
            # Twice the usual time leaves room for noise.
            allowance = 2 * ((calls - 1) * workload.history.seconds_per_item + workload.history.overhead)
            timeout = workload.timeout * calls / len(items) + allowance
            budget = workload.history.budget(workload.policy) if workload.policy else None
            batch = Batch(workload, items, budget, allowance, now + timeout)
            self._active[batch] = None
            self._timers.set(batch, batch.deadline)
            if budget:
                budget.running += 1
            self._start_attempt(batch, self._pool.take(), now)

    def _start_backups(self, now: float) -> None:
        """Finds processes for late batches, on another node if it can, because the node may be what is slow."""
        pool, served = self._pool, []
        for batch, until in self._late.items():
            if not pool.has_idle(backup=True):
                break
            node = batch.running[0].node
            process = pool.take(backup=True, avoid=node)
            if process is None and pool.nodes > 1 and until is None:
                until = self._late[batch] = now + OTHER_NODE_SECONDS
                self._timers.set(until, until)
                pool.spawn_spare(avoid=node)
            if process is None and (until is None or now >= until):
                process = pool.take(backup=True)
            if process is not None:
                served.append(batch)
                self._start_attempt(batch, process, now)
                if len(batch.items) > 1 and batch.workload.chunk is None:
                    self._timers.set(batch, min(batch.deadline, now + SPLIT_SECONDS))
        for batch in served:
            del self._late[batch]

    def _start_attempt(self, batch: Batch, process: PooledProcess | None, now: float) -> None:
        assert process is not None
        backup, calls = bool(batch.running), batch.workload.count_calls(batch.items)
        attempt = BatchAttempt(batch, process.worker, process.node, now, backup, calls)
        self.attempts[process.worker] = attempt
        batch.attempts.append(attempt)
        batch.running.append(attempt)
        self._actions.append(RunBatch(attempt, batch.items))
        if not backup:
            self._schedule_backup(batch, now)
            if batch.workload.reclaimable and len(batch.items) > 1:
                self._timers.set(ReclaimBatch(attempt), now + RECLAIM_SECONDS)

    def _schedule_backup(self, batch: Batch, since: float) -> None:
        """Counts the policy's delay for this batch from `since`. Infinity calls off a backup that has not started."""
        if batch.budget:
            self._late.pop(batch, None)
            batch.budget.candidates.set(batch, since + batch.allowance)
            self._timers.set(batch.budget, batch.budget.next_tick())

    def _close(self, attempt: BatchAttempt, outcome: AttemptOutcome, now: float) -> None:
        """Takes an attempt out of the race. Events are timed in another thread, so `now` may precede its start."""
        attempt.end, attempt.outcome = max(now, attempt.start), outcome
        attempt.batch.running.remove(attempt)
        self._timers.clear(attempt)
        if attempt.batch.workload.reclaimable:
            self._timers.clear(ReclaimBatch(attempt))

    def _release(self, attempt: BatchAttempt, now: float) -> None:
        """Returns the process of an attempt that has replied to the pool."""
        del self.attempts[attempt.worker]
        self._settle_race(attempt, max(now, attempt.held_until), finished=True)
        self._pool.release(attempt.worker, now)

    def _settle_race(self, attempt: BatchAttempt, end: float, finished: bool) -> None:
        """If the attempt lost a race, tells the budget. Only the loser's end shows whether the backup helped."""
        if (winner := attempt.beaten_by) and (budget := attempt.batch.budget):
            lost, won = end - attempt.start, winner.end - winner.start
            original, backup = (lost, won) if winner.backup else (won, lost)
            budget.record_race(original, backup, winner.backup, finished)
            self._timers.set(budget, budget.next_tick())

    def _end(self, batch: Batch, outcome: BatchOutcome, now: float, cause: EndCause = None) -> None:
        """Frees the batch's slot, stops its attempts, and puts any unfinished items at the head of the queue."""
        for loser in batch.running[:]:
            self._close(loser, "stopped", now)
            if loser.reply:  # Its process is free already, and only an injected time held the reply.
                self._release(loser, now)
            else:
                grace = GRACE_SECONDS if outcome == "replied" else SHORT_GRACE_SECONDS
                self._pool.abandon(loser.worker, grace, now)
        del self._active[batch]
        self._orphans.pop(batch, None)
        self._timers.clear(batch)
        if batch.budget:
            batch.budget.running -= 1
            self._schedule_backup(batch, math.inf)
        split = outcome == "split"
        reply = cause.reply if isinstance(cause, BatchAttempt) else None
        ended = 0 if split else reply.done if reply else len(batch.items)
        self._requeue(batch.workload, batch.items[ended:], alone=split)
        self._actions.append(BatchEnded(batch.workload, batch.items[:ended], outcome, batch.attempts, cause))
        self._count_ended(batch.workload, ended, now)
        # A loser may run on, and must not keep the items alive. Nor may a cycle keep the results until a collection.
        batch.items, batch.attempts, batch.failure = [], [], None

    def _requeue(self, workload: Workload, items: list[object], alone: bool) -> None:
        if items:
            self._queue.appendleft(_QueuedItems(workload, deque(items), admitted=True, alone=alone))
            self._queued += len(items)

    def _count_ended(self, workload: Workload, items: int, now: float) -> None:
        self.workloads[workload] -= items
        if not self.workloads[workload]:
            del self.workloads[workload]
            self._pool.release_setup(workload.setup, now)
