"""One job as a state machine: its tasks, its pieces and its end. A subclass says when spare pieces start."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec

from ..codes.code import Code
from ..records import Attempt

JobOutcome = Literal["done", "timeout", "failed", "cancelled"]


class Task(msgspec.Struct, eq=False):
    """An order to one worker: to compute the pieces that it holds from place `first` to just before `end`."""

    job: "Job"
    worker: int
    first: int
    end: int
    hold: float  # see `is_due`
    start: float  # when its turn came, or its last reply
    next: int  # the first place that is not yet answered
    live: bool = True  # the job still wants it
    spent: float = 0.0
    source: int = -1  # where the worker finds the argument: see broadcast.py
    carries: bool = False  # it brings the argument to a relay


def is_due(spent: float, done: int, total: int, hold: float) -> bool:
    """Whether a worker sends what it has. It keeps its pieces as long as the next should end within `hold`."""
    return done == total or spent * (done + 1) >= hold * done


class WorkerView(NamedTuple):
    """What a job sees of the workers, kept current by its dispatcher."""

    nodes: Sequence[str]
    since: Sequence[float]  # from when each has owed an answer, or infinity


class Job:
    """Takes events until `outcome` is set, and ignores them after that.

    It answers in `starts`, `stops` and `question`, which its driver empties. The driver must call `tick` once the
    time reaches `next_tick`. A `checked` job asks whether a set that decodes is accurate, and hears back in `judged`.
    If it is not, the job waits for more results, but at most as long as it has already run.
    """

    spec: Any = None  # its driver's
    reason: Any = None  # why it was ended from outside
    crasher: int | None = None  # a piece that killed whoever computed it
    question: tuple[int, ...] = ()
    _decodable = _refused = False
    _asked = 0
    _follows = True  # whether `_progress` has anything to do

    def __init__(
        self,
        code: Code,
        workers: WorkerView,
        now: float = 0.0,
        deadline: float = math.inf,
        checked: bool = False,
    ) -> None:
        self.code, self.began = code, now
        self.outcome: JobOutcome | None = None
        self.next_tick = self._deadline = deadline
        self.starts: list[Task] = []
        self.stops: list[Task] = []
        self.pieces: dict[int, int] = {}  # each result so far, in order of arrival, and its worker
        self.attempts: list[Attempt] = []
        self.running: dict[int, Task] = {}
        self.down: set[int] = set()
        self.gone: set[int] = set()
        self._nodes, self._since = workers
        self._checked, self._held, self._size = checked, code.held, code.piece_size
        self._counts = [0] * code.groups if code.groups > 1 else None
        self._quota, self._lacking = code.quota, code.groups * code.quota
        self._crashes: dict[int, int] = {}

    def begin(self, down: Iterable[int] = (), gone: Iterable[int] = ()) -> None:
        """`down` workers may come back during the job, and `gone` ones will not."""
        self.gone.update(gone)
        self.down.update(down, self.gone)
        if self.gone and self._hopeless():
            self.end("failed", self.began)
        else:
            self._begin(self.began)

    def result(self, task: Task, count: int, duration: float, now: float) -> None:
        """The task's next `count` pieces have come. They took the worker `duration`."""
        worker, first, began, pieces = task.worker, task.next, self.began, self.pieces
        held, since = self._held[worker], self._since[worker]
        # Time spent behind other tasks is left out. A stall before an idle worker saw the task is not.
        start = task.start if task.start > since else since
        if start > now - duration:
            start = max(now - duration, began)
        name = held[first] if self.code.adaptive else worker
        self.attempts.append(
            Attempt(
                name,
                first,
                worker,
                self._nodes[worker],
                self._size * count,
                start - began,
                now - began,
                "done",
            )
        )
        task.next, task.start = first + count, now
        task.spent += now - start
        if task.next == task.end:
            task.live = False
            del self.running[worker]
        if self._counts is None:
            if count == 1:
                pieces[held[first]] = worker
            else:
                pieces.update(dict.fromkeys(held[first : first + count], worker))
            self._lacking = self._quota - len(pieces)
        else:
            self._tally(held[first : first + count], worker, now)
        if self._follows:
            self._progress(task, first, now)
        if self._lacking <= 0 and (self.code.counted or self.code.decodable(pieces)):
            self._consider(now)

    def judged(self, accurate: bool, now: float) -> None:
        if self.outcome:
            return
        asked, self._asked = self._asked, 0
        if accurate:
            if len(self.pieces) > asked:
                self.pieces = dict(islice(self.pieces.items(), asked))
            self.end("done", now)
            return
        if not self._refused:
            self._refused, self._deadline = True, min(self._deadline, 2 * now - self.began)
            self._release(now)
        if len(self.pieces) > asked:
            self._consider(now)
        elif not self.running:
            self.end("done", now)

    def lost(self, worker: int, now: float, *, for_good: bool = False, crashed: bool = False) -> None:
        """The worker is down. With `crashed`, this job's task may be what killed it."""
        if self.outcome:
            return
        self.down.add(worker)
        if for_good:
            self.gone.add(worker)
        if task := self.running.get(worker):
            self._close(task, now, "failed")
            if crashed:
                self._blame(task)
        if self._decodable:
            if not self.running and not self._asked:
                self.end("done", now)
        elif self.crasher is not None or self._hopeless():
            self.end("failed", now)
        else:
            self._cover(worker, now)

    def back(self, worker: int, now: float) -> None:
        """The worker is up again, with its pieces."""
        if not self.outcome and worker in self.down and worker not in self.gone:
            self.down.remove(worker)
            self._rejoin(worker, now)

    def tick(self, now: float) -> None:
        if now >= self._deadline:
            self.end("done" if self._decodable else "timeout", now)
        elif now >= self.next_tick:
            self._review(now)

    def end(self, outcome: JobOutcome, now: float, reason: Any = None) -> None:
        if not self.outcome:
            self.outcome, self.next_tick, self.reason, self.question = outcome, math.inf, reason, ()
            for task in list(self.running.values()):
                self._stop(task, now)

    @property
    def used(self) -> tuple[int, ...]:
        """The workers to decode from."""
        return tuple(sorted(set(self.pieces.values()))) if self.outcome == "done" else ()

    def _begin(self, now: float) -> None:
        raise NotImplementedError

    def _progress(self, task: Task, first: int, now: float) -> None:
        """The task has answered for its places from `first`."""

    def _review(self, now: float) -> None:
        """The alarm has rung."""

    def _release(self, now: float) -> None:
        """Every piece that has not come is now wanted."""

    def _cover(self, worker: int, now: float) -> None:
        """Makes up for a worker that is down."""

    def _rejoin(self, worker: int, now: float) -> None:
        """Gives work to a worker that is back."""

    def _freed(self, worker: int, now: float) -> None:
        """The worker's task was stopped, since others have done it."""

    def _needless(self, piece: int) -> bool:
        if piece in self.pieces:
            return True
        return bool(
            self._counts and not self._refused and self._counts[self.code.group(piece)] >= self.code.quota
        )

    def _tally(self, pieces: Iterable[int], worker: int, now: float) -> None:
        code, counts, filled = self.code, self._counts or [], []
        for piece in pieces:
            if piece not in self.pieces:
                self.pieces[piece] = worker
                counts[group := code.group(piece)] += 1
                self._lacking -= counts[group] <= code.quota
                if counts[group] == code.quota:
                    filled.append(group)
        if self._lacking <= 0:
            return
        for group in filled:
            for holder in code.holders[group]:
                task = self.running.get(holder)
                if task and all(map(self._needless, self._held[holder][task.next : task.end])):
                    self._stop(task, now)
                    self._freed(holder, now)

    def _consider(self, now: float) -> None:
        self._decodable = True
        if not self._checked or self.code.k == self.code.n:
            self.end("done", now)
        elif not self._asked:
            self._asked, self.question = len(self.pieces), tuple(self.pieces)

    def _blame(self, task: Task) -> None:
        """A kill from outside looks the same, so a piece is condemned only once it has outnumbered its holders."""
        suspects = self._held[task.worker][task.next : task.end]
        self._crashes = Counter(self._crashes) + Counter(suspects)
        holders = self.code.holders[self.code.group(suspects[0])]
        # Of a longer task, replies may have been lost in the crash.
        if task.end == task.first + 1 and self._crashes[suspects[0]] > len(holders):
            self.crasher = suspects[0]

    def _hopeless(self) -> bool:
        return bool(self.gone) and not self.code.decodable_by(
            set(range(self.code.n)) - self.gone, self.pieces
        )

    def _start(self, worker: int, first: int, end: int, hold: float, now: float) -> None:
        self.running[worker] = task = Task(self, worker, first, end, hold, now, first)
        self.starts.append(task)

    def _stop(self, task: Task, now: float) -> None:
        self._close(task, now, "stopped")
        self.stops.append(task)

    def _close(self, task: Task, now: float, outcome: Literal["stopped", "failed"]) -> None:
        worker, start, task.live = task.worker, min(task.start, now), False
        del self.running[worker]
        name = self._held[worker][task.next] if self.code.adaptive else worker
        size = self._size * (task.end - task.next if now - start < task.hold else 1)
        self.attempts.append(
            Attempt(
                name,
                task.next,
                worker,
                self._nodes[worker],
                size,
                start - self.began,
                now - self.began,
                outcome,
            )
        )
