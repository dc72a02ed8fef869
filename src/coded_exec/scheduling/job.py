"""One coded job as a state machine. Task i belongs to worker i, and times count from the job's start."""

import math
from bisect import insort
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from ..codes.code import Code
from ..records import Attempt
from .policies import Policy

Outcome = Literal["done", "timeout", "failed", "cancelled"]


class Actions(NamedTuple):
    """The tasks to start and to stop."""

    start: Sequence[int] = ()
    stop: Sequence[int] = ()


NOTHING = Actions()


class Job:
    """Takes events and answers with actions, until `outcome` is set. After that it ignores every event.

    The caller must call `tick` once the time reaches `alarm`. `accurate(pieces)` is the wait rule: where it
    says no to a set that decodes, the job waits for more results, but at most as long as it has already run.
    """

    def __init__(
        self,
        layout: Code,
        policy: Policy,
        nodes: Sequence[str],
        timeout: float = math.inf,
        accurate: Callable[[Collection[int]], bool] | None = None,
    ) -> None:
        self.layout = layout
        self.outcome: Outcome | None = None
        self.alarm = timeout
        self.pieces: dict[int, None] = {}  # the results so far, in order of arrival
        self.attempts: list[Attempt] = []
        self.running: dict[int, tuple[int, float]] = {}  # task: its current chunk, and when that began
        self.down: set[int] = set()
        self._gone: set[int] = set()
        self._complete: set[int] = set()
        self._durations: list[float] = []
        self._policy, self._nodes, self._accurate = policy, nodes, accurate
        self._deadline = timeout
        self._size = layout.size / layout.chunks
        self._copies = layout.groups > 1
        self._late = False  # whether the redundant tasks have been released
        self._decodable = False

    def begin(self, down: Iterable[int] = (), gone: Iterable[int] = ()) -> Actions:
        """`down` workers may come back during the job, and `gone` ones will not."""
        self._gone.update(gone)
        self.down.update(down, self._gone)
        if self._hopeless():
            return self.end("failed", 0.0)
        if self._patience() <= 0:
            return self._release(0.0)
        start = self._start(self.layout.originals, 0.0)
        return Actions(start + self._cover(0.0) if self.down else start)

    def result(self, task: int, chunk: int, now: float) -> Actions:
        state = self.running.get(task)
        if state is None or state[0] != chunk:
            return NOTHING
        layout = self.layout
        self._close(task, now, "done")
        self.pieces[task * layout.chunks + chunk] = None
        stop: Sequence[int] = ()
        if chunk + 1 < layout.chunks:
            self.running[task] = chunk + 1, now
        else:
            self._complete.add(task)
            if self._copies:
                twins = range(task % layout.k, layout.n, layout.k)
                self._complete.update(twins)
                stop = self._stop([twin for twin in twins if twin in self.running], now)
            if not self._late:
                insort(self._durations, now)
                self._patience()
        if not layout.decodable(self.pieces):
            return Actions((), stop) if stop else NOTHING
        if self._accurate is not None and not self._accurate(self.pieces):
            if not self._decodable:
                self._decodable = True
                self._deadline = min(self._deadline, 2 * now)
            start = self._release(now).start
            if self.running:
                return Actions(start, stop)
        return Actions((), [*stop, *self.end("done", now).stop])

    def lost(self, task: int, now: float, *, for_good: bool = False) -> Actions:
        """The task's worker is down."""
        if self.outcome:
            return NOTHING
        self.down.add(task)
        if for_good:
            self._gone.add(task)
        if task in self.running:
            self._close(task, now, "failed")
        if self._decodable:
            return NOTHING if self.running else self.end("done", now)
        return self.end("failed", now) if self._hopeless() else Actions(self._cover(now))

    def back(self, task: int, now: float) -> Actions:
        """The task's worker is up again, with its shard."""
        if self.outcome or task not in self.down or task in self._gone:
            return NOTHING
        self.down.remove(task)
        return Actions(self._start([task], now) if self._late else self._cover(now))

    def tick(self, now: float) -> Actions:
        if self.outcome or now < self.alarm:
            return NOTHING
        if now >= self._deadline:
            return self.end("done" if self._decodable else "timeout", now)
        return self._release(now)

    def end(self, outcome: Outcome, now: float) -> Actions:
        if self.outcome:
            return NOTHING
        self.outcome, self.alarm = outcome, math.inf
        return Actions((), self._stop(list(self.running), now))

    @property
    def used(self) -> tuple[int, ...]:
        """The workers to decode from."""
        if self.outcome != "done":
            return ()
        chunks = self.layout.chunks
        return tuple(sorted(self.pieces if chunks == 1 else {piece // chunks for piece in self.pieces}))

    def _patience(self) -> float:
        patience = self._policy.patience(self._durations, self.layout.k)
        self.alarm = min(self._deadline, patience)
        return patience

    def _release(self, now: float) -> Actions:
        self._late, self.alarm = True, self._deadline
        return Actions(self._start(range(self.layout.n), now))

    def _cover(self, now: float) -> list[int]:
        """Starts as few spare tasks as make up for the workers that are down."""
        started: list[int] = []
        if self._late:
            return started
        expected, k = self._pieces_with(self.running), self.layout.k
        for task in range(self.layout.n):
            if self.layout.decodable(expected):
                break
            covered = self._copies and any(twin in self.running for twin in range(task % k, self.layout.n, k))
            if not covered and self._start([task], now):
                started.append(task)
                expected |= self._pieces_of([task])
        return started

    def _hopeless(self) -> bool:
        left = (task for task in range(self.layout.n) if task not in self._gone)
        return bool(self._gone) and not self.layout.decodable(self._pieces_with(left))

    def _pieces_with(self, tasks: Iterable[int]) -> set[int]:
        return self._pieces_of(tasks).union(self.pieces)

    def _pieces_of(self, tasks: Iterable[int]) -> set[int]:
        chunks = self.layout.chunks
        return {task * chunks + chunk for task in tasks for chunk in range(chunks)}

    def _start(self, tasks: Iterable[int], now: float) -> list[int]:
        idle = [t for t in tasks if t not in self.running and t not in self._complete and t not in self.down]
        self.running.update(dict.fromkeys(idle, (0, now)))
        return idle

    def _stop(self, tasks: list[int], now: float) -> list[int]:
        for task in tasks:
            self._close(task, now, "stopped")
        return tasks

    def _close(self, task: int, now: float, outcome: Literal["done", "stopped", "failed"]) -> None:
        chunk, since = self.running.pop(task)
        self.attempts.append(Attempt(task, chunk, task, self._nodes[task], self._size, since, now, outcome))
