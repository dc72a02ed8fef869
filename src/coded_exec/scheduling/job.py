"""One job as a state machine: which tasks run, which pieces have come, and when it ends.

    collecting ──the pieces decode──> checking ──accurate──> done
        │                              │    ^
        │                     inaccurate    another piece
        v                              v    │
    timeout, failed                   improving ──no task left, or no time──> done

A job collects pieces until its code says that they decode. Most jobs are then done. A *checked* job first asks
whether that set of pieces decodes accurately (the wait rule). If not, it starts every spare piece and asks again as
more come, for at most as long as it had already run. A job that decodes is done at its deadline too, since a less
accurate result is better than none. A job fails once the workers that are not gone for good cannot finish it, or once
one piece keeps crashing them. `end` finishes it from outside, in any state.

A job counts pieces and never sees their values, so the simulator runs this very code. It knows a code only as groups
of pieces with a quota each, so it treats products and sums alike. All that varies is when spare pieces start, which
`FixedJob` and `AdaptiveJob` decide in the hooks below.

A piece's *place* is its position among those that its worker holds. All times are in seconds.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

import msgspec

from ..codes.code import Code
from ..records import Attempt
from ..records.record import AttemptOutcome, JobOutcome
from .broadcast import IN_FRAME, SharedArgument
from .forecast import LatencyHistory
from .policies import Policy


class Layout(Protocol):
    """Some data as the workers hold it under one key."""

    key: int
    code: Code


class PlacedData:
    """Data that may be moved to other workers. placement.py changes all of this."""

    heals = False  # whether others will take over the pieces of a worker that is dead

    def __init__(self, layout: Layout, epoch: int) -> None:
        self.layout = layout
        self.epoch = epoch  # of the latest placement that the layout suits


class JobSpec(msgspec.Struct, eq=False):
    """What the dispatcher needs to know of a job. It stands for the job from its arrival to its end."""

    key: int  # names the resident data that it runs on
    code: Code
    policy: Policy | LatencyHistory  # a history makes it an `AdaptiveJob`
    size: int = 0  # of its argument, in bytes
    deadline: float = math.inf  # when it times out, even if it is still queued
    timeout: float = math.inf  # how long it may run once it has left the queue
    checked: bool = False  # whether it has a wait rule
    runs_user_code: bool = False  # a user's function may raise, crash or never return
    data: PlacedData | None = None  # if `key` and `code` are those of a layout that may be replaced
    adds: bool = False  # whether its results are added up, which a chain may do on the way back
    job_id: int = 0  # set by the dispatcher, and carried by every reply
    argument: SharedArgument | None = None  # set by the dispatcher, if the argument has a slot
    # Set by the dispatcher: the size from which workers keep their results for a chain, or 0.
    keep_from: int = 0

    @property
    def latest_key(self) -> int:
        return self.data.layout.key if self.data else self.key

    def move_to(self, layout: Layout) -> None:
        """The job is to begin on this layout of its data, in place of the one that it was made for."""
        self.key, self.code = layout.key, layout.code


class Task(msgspec.Struct, eq=False):
    """An order to one worker: to compute the pieces that it holds from place `first` to just before `end`."""

    job: "Job"
    worker: int
    first: int
    end: int
    hold: float  # how long the worker may keep finished pieces, so as to send them in one reply
    start: float  # when its turn came or it last replied; infinity while it is behind another job's task
    next: int  # the first place that is not yet answered
    live: bool = True  # whether the job still wants it
    spent: float = 0.0  # the time that its answered pieces took
    worked: float = 0.0  # the same by the worker's own clock, which leaves out any wait for a core
    source: int = IN_FRAME  # where the worker finds the argument: see broadcast.py
    carries: bool = False  # whether it brings the argument to a relay
    pulled: bool = False  # whether that relay has it already, from a chain
    pinned: SharedArgument | None = None  # the argument whose slot it reads, unless it has its own copy
    needless_until: int = 0  # the job is known to need none of its pieces before this place


def is_due(spent: float, done: int, total: int, hold: float) -> bool:
    """Whether a worker that has computed `done` of a task's `total` pieces in the time `spent` should send them now.

    It keeps them as long as, at this pace, the next one would also end within `hold`.
    """
    return done == total or spent * (done + 1) >= hold * done


class WorkerView(NamedTuple):
    """What a job sees of each worker. The dispatcher keeps both lists current."""

    nodes: Sequence[str]
    busy_since: Sequence[float]  # from when it has owed its next final reply, or infinity if it owes none


class Job:
    """Takes events until `outcome` is set, and ignores them after that.

    It answers in `starts`, `stops` and `to_check`, which its owner (the dispatcher or the simulator) empties. The
    owner must call `tick` once the time reaches `next_tick`, and answer each `to_check` through `judged`.
    """

    # These defaults are on the class, so that a job pays only for those that it changes.
    spec: JobSpec  # set by the dispatcher; a simulated job has none
    next_tick = deadline = math.inf
    ended_at = math.inf  # when it got its outcome
    reason: object = None  # why it was ended from outside, which only its error message reads
    crashing_piece: int | None = None  # a piece that has killed every worker that computed it
    to_check: tuple[int, ...] = ()  # a set of pieces for the wait rule
    _decodable = False  # whether it has left the state "collecting"
    _checking = 0  # how many pieces the wait rule is now judging, from the first that came
    _rejected = False  # whether the wait rule has found a set inaccurate
    _tracks_progress = True  # False saves a call of `_progress` for each reply

    def __init__(self, code: Code, workers: WorkerView, now: float = 0.0) -> None:
        self.code, self.began = code, now
        self.outcome: JobOutcome | None = None
        self.starts: list[Task] = []
        self.stops: list[Task] = []
        self.pieces: dict[int, int] = {}  # each piece so far, in order of arrival, and its worker
        self.attempts: list[Attempt] = []  # for the job's record
        self.running: dict[int, Task] = {}  # by worker: a job has at most one live task on each
        self.down: set[int] = set()  # the workers that cannot serve it now
        self.gone: set[int] = set()  # those of them that will not come back
        self._nodes, self._busy_since = workers
        self._held, self._piece_size, self._quota = code.held, code.piece_size, code.quota
        # How many pieces of each group have come. With one group, that is just the length of `pieces`.
        self._counts = [0] * code.groups if code.groups > 1 else None
        self._needed = code.groups * code.quota  # the fewest further pieces that could finish it
        self._crashes: dict[int, int] = {}  # by piece: how many workers died while they owed it

    def begin(self, down: Iterable[int], gone: Iterable[int], deadline: float, checked: bool) -> None:
        """Starts the first tasks. `down` workers may come back during the job, and `gone` ones will not."""
        self.next_tick = self.deadline = deadline
        self._checked = checked
        self.gone.update(gone)
        self.down.update(down, self.gone)
        if self.gone and self._is_impossible():
            self.end("failed", self.began)
        else:
            self._begin(self.began)

    def result(self, task: Task, count: int, duration: float, now: float) -> None:
        """The live task's next `count` pieces have come. By the worker's own clock, they took `duration`."""
        worker, first, began, pieces = task.worker, task.next, self.began, self.pieces
        held, busy_since = self._held[worker], self._busy_since[worker]
        # The attempt leaves out time spent behind other tasks, but includes a stall before an idle worker saw this
        # one. The reply that ended the task before may have been read late, so the worker's own count is the least.
        start = task.start if task.start > busy_since else busy_since
        if start > now - duration:
            start = max(now - duration, began)
        name = held[first] if self.code.adaptive else worker
        node, size = self._nodes[worker], self._piece_size * count
        self.attempts.append(Attempt(name, first, worker, node, size, start - began, now - began, "done"))
        task.next, task.start = first + count, now
        task.spent += now - start
        task.worked += duration
        if task.next == task.end:
            task.live = False
            del self.running[worker]
        if self._counts is None:
            if count == 1:
                pieces[held[first]] = worker
            else:
                pieces.update(dict.fromkeys(held[first : first + count], worker))
            self._needed = self._quota - len(pieces)
        else:
            self._tally(self._counts, held[first : first + count], worker, now)
        if self._tracks_progress:
            self._progress(task, first, now)
        if self._needed <= 0 and (self.code.counted or self.code.decodable(pieces)):
            self._finish_or_check(now)

    def judged(self, accurate: bool, now: float) -> None:
        """The wait rule's verdict on the last `to_check`. More pieces may have come since."""
        if self.outcome:
            return
        judged, self._checking = self._checking, 0
        if accurate:
            if len(self.pieces) > judged:  # the verdict holds for that very set
                self.pieces = dict(islice(self.pieces.items(), judged))
            self.end("done", now)
            return
        if not self._rejected:
            self._rejected, self.deadline = True, min(self.deadline, 2 * now - self.began)
            self._start_spares(now)
        if len(self.pieces) > judged:
            self._finish_or_check(now)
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
            self._abandon(task, now, "failed")
            if crashed:
                self._count_crash(task)
        if self._decodable:
            if not self.running and not self._checking:
                self.end("done", now)
        elif self.crashing_piece is not None or (self.gone and self._is_impossible()):
            self.end("failed", now)
        else:
            self._cover(worker, now)

    def back(self, worker: int, now: float) -> None:
        """The worker is up and holds its pieces. That is news only if it was down."""
        if not self.outcome and worker in self.down and worker not in self.gone:
            self.down.remove(worker)
            self._rejoin(worker, now)

    def hurry(self, worker: int, now: float) -> None:
        """The worker is up, but the network holds it back. A subclass may start spares without waiting for it."""

    def tick(self, now: float) -> None:
        if now >= self.deadline:
            self.end("done" if self._decodable else "timeout", now)
        elif now >= self.next_tick:
            self._on_timer(now)

    def end(self, outcome: JobOutcome, now: float, reason: object = None) -> None:
        """Stops every task. Only the first end counts."""
        if not self.outcome:
            self.outcome, self.next_tick, self.reason, self.to_check = outcome, math.inf, reason, ()
            self.ended_at = now
            for task in list(self.running.values()):
                self._abandon(task, now, "stopped")

    def can_end_with(self, workers: Collection[int]) -> bool:
        """Whether the pieces so far, and all that these workers could add, would decode."""
        return self.code.decodable_by(set(workers) - self.gone, self.pieces)

    @property
    def used(self) -> tuple[int, ...]:
        """The workers whose pieces the result is decoded from."""
        return tuple(sorted(set(self.pieces.values()))) if self.outcome == "done" else ()

    # The hooks in which a subclass starts tasks

    def _begin(self, now: float) -> None:
        """Starts the first tasks."""

    def _progress(self, task: Task, first: int, now: float) -> None:
        """The task has answered for its places from `first` to just before `task.next`."""

    def _on_timer(self, now: float) -> None:
        """The time has reached a `next_tick` that the subclass set."""

    def _start_spares(self, now: float) -> None:
        """Every piece that has not come is now wanted."""

    def _cover(self, worker: int, now: float) -> None:
        """Makes up for a worker that is down."""

    def _rejoin(self, worker: int, now: float) -> None:
        """Gives work to a worker that is back."""

    def _reassign(self, worker: int, now: float) -> None:
        """The worker is free, since others have made its task needless and it was stopped."""

    # Bookkeeping

    def _is_needless(self, piece: int) -> bool:
        """A piece of a group that has its quota adds nothing, unless the wait rule has asked for more."""
        if self._counts is None or self._rejected:
            return piece in self.pieces
        return piece in self.pieces or self._counts[self.code.group(piece)] >= self._quota

    def _tally(self, counts: list[int], pieces: Iterable[int], worker: int, now: float) -> None:
        """Counts pieces towards their groups' quotas, and stops each task that has only needless pieces left."""
        group_of, holders, quota = self.code.group, self.code.holders, self._quota
        affected: list[int] = []  # the holders of the groups that have now got their quota
        for piece in pieces:
            if piece not in self.pieces:
                self.pieces[piece] = worker
                group = group_of(piece)
                counts[group] = count = counts[group] + 1
                if count <= quota:
                    self._needed -= 1
                if count == quota:
                    affected += holders[group]
        if self._needed <= 0:  # the job's end stops them all, and until then the wait rule may want them
            return
        for holder in dict.fromkeys(affected):
            task = self.running.get(holder)
            if task and self._has_only_needless(task):
                self._abandon(task, now, "stopped")
                self._reassign(holder, now)

    def _has_only_needless(self, task: Task) -> bool:
        """Goes on from where it last stopped, since a long task is asked about once for each of its pieces."""
        held, place = self._held[task.worker], max(task.next, task.needless_until)
        while place < task.end and self._is_needless(held[place]):
            place += 1
        task.needless_until = place
        return place == task.end

    def _finish_or_check(self, now: float) -> None:
        """The pieces decode. With no redundancy there is no better set to wait for."""
        self._decodable = True
        if not self._checked or self.code.k == self.code.n:
            self.end("done", now)
        elif not self._checking:
            self._checking, self.to_check = len(self.pieces), tuple(self.pieces)

    def _count_crash(self, task: Task) -> None:
        """A kill from outside looks like a crash, so a piece is blamed only once its crashes outnumber its holders.

        The last crash must also be in a task of that piece alone. A longer task may have finished the piece, and
        lost its reply in the crash.
        """
        suspects = self._held[task.worker][task.next : task.end]
        self._crashes = Counter(self._crashes) + Counter(suspects)
        holders = self.code.holders[self.code.group(suspects[0])]
        if task.end == task.first + 1 and self._crashes[suspects[0]] > len(holders):
            self.crashing_piece = suspects[0]

    def _is_impossible(self) -> bool:
        return not self.can_end_with(self.code.workers)

    def _start(self, worker: int, first: int, end: int, hold: float, now: float) -> None:
        self.running[worker] = task = Task(self, worker, first, end, hold, now, first)
        self.starts.append(task)

    def _abandon(self, task: Task, now: float, outcome: AttemptOutcome) -> None:
        """Gives up an unfinished task, and records its time as a lower bound on that of the work which it owed."""
        worker, place, task.live = task.worker, task.next, False
        node, start, began = self._nodes[worker], min(task.start, now), self.began
        del self.running[worker]
        if outcome == "stopped":
            self.stops.append(task)
        name = self._held[worker][place] if self.code.adaptive else worker
        # Within its hold, a worker's silence shows only that it has not finished them all. After that it would have
        # sent any one piece.
        size = self._piece_size * (task.end - place if now - start < task.hold else 1)
        self.attempts.append(Attempt(name, place, worker, node, size, start - began, now - began, outcome))
