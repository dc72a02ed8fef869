"""A `map` call as a state machine: items, their backup copies, and retries after a crash."""

import math
from bisect import insort
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..records import Attempt
from .policies import Policy


class Try(NamedTuple):
    item: int
    node: str
    start: float
    copy: bool


class Want(NamedTuple):
    """An item that needs a worker. For a copy, `beside` is the worker of its original."""

    item: int
    beside: int | None


class Verdict(NamedTuple):
    """An item has ended, so these workers must stop."""

    item: int
    outcome: Literal["done", "failed", "timeout"]
    stop: list[int]


@dataclass
class _Item:
    deadline: float
    since: float
    workers: list[int] = field(default_factory=list)
    copied: bool = False
    crashes: int = 0


class MapJob:
    """At most `slots` items are under way at a time, each on one worker or, with its copy, on two.

    Copies take no slot, so they never wait behind hung originals. An item fails only when no try is left
    running, so a copy that fails cannot beat a healthy original.
    """

    def __init__(self, items: int, slots: int, policy: Policy | None, timeout: float, retries: int) -> None:
        self.tries: dict[int, Try] = {}  # by worker
        self.attempts: list[Attempt] = []
        self._items, self._slots, self._policy, self._timeout, self._retries = (
            items,
            slots,
            policy,
            timeout,
            retries,
        )
        self._begun = 0
        self._active: dict[int, _Item] = {}
        self._durations: list[float] = []

    @property
    def over(self) -> bool:
        return self._begun == self._items and not self._active

    def wants(self, now: float) -> list[Want]:
        """What should start, the most urgent first. New items must be started in this order."""
        patience = self._patience()
        again = [
            Want(number, item.workers[0] if item.workers else None)
            for number, item in self._active.items()
            if not item.workers or (not item.copied and now >= item.since + patience)
        ]
        last = min(self._items, self._begun + self._slots - len(self._active))
        return again + [Want(number, None) for number in range(self._begun, last)]

    def alarm(self, now: float) -> float:
        """When `wants` or `expired` will next change by itself."""
        patience = self._patience()
        copies = [item.since + patience for item in self._active.values() if not item.copied]
        deadlines = [item.deadline for item in self._active.values()]
        return min([*deadlines, *(due for due in copies if due > now)], default=math.inf)

    def started(self, number: int, worker: int, node: str, now: float) -> Try:
        if number == self._begun:
            self._begun += 1
            self._active[number] = _Item(now + self._timeout, now)
        item = self._active[number]
        item.copied = bool(item.workers)
        if not item.copied:
            item.since = now
        item.workers.append(worker)
        self.tries[worker] = Try(number, node, now, item.copied)
        return self.tries[worker]

    def done(self, worker: int, now: float) -> Verdict:
        ended = self._close(worker, now, "done")
        insort(self._durations, now - ended.start)
        return self._end(ended.item, "done", now)

    def failed(self, worker: int, now: float, *, crashed: bool) -> Verdict | None:
        """The function raised or, if `crashed`, its process died. Only a crash is tried again."""
        number = self._close(worker, now, "failed").item
        item = self._active[number]
        item.crashes += crashed
        if crashed and item.crashes <= self._retries:
            item.copied = False
            return None
        item.copied = True
        return None if item.workers else self._end(number, "failed", now)

    def expired(self, now: float) -> list[Verdict]:
        return [
            self._end(n, "timeout", now) for n, item in list(self._active.items()) if now >= item.deadline
        ]

    def abandon(self, now: float) -> None:
        for number in list(self._active):
            self._end(number, "failed", now)

    def _patience(self) -> float:
        # The peers are the items begun so far. Counting all would let early hangs fill every slot.
        return self._policy.patience(self._durations, self._begun) if self._policy else math.inf

    def _end(self, number: int, outcome: Literal["done", "failed", "timeout"], now: float) -> Verdict:
        losers = list(self._active[number].workers)
        for worker in losers:
            self._close(worker, now, "stopped")
        del self._active[number]
        return Verdict(number, outcome, losers)

    def _close(self, worker: int, now: float, outcome: Literal["done", "stopped", "failed"]) -> Try:
        ended = self.tries.pop(worker)
        self._active[ended.item].workers.remove(worker)
        self.attempts.append(Attempt(ended.item, 0, worker, ended.node, 1.0, ended.start, now, outcome))
        return ended
