"""A sum, or a product with no k: every worker starts on its own share, and spares start only once an owner is late.

So a job in which nobody is late does the plain work and no more. Each worker passes through these states:

    on time ──its timeout passes──> late
       │                             │
       └──its share is in──> idle <──┘
                             │  ^
     it holds a wanted piece v  │ that is in, or has become needless
                            on a spare

When an owner is late or down, the groups of its pieces become *wanted*, and stay so. A late owner is not stopped: it
races the spares, and whatever it finishes counts. A worker that comes back after being down begins as idle.

The timeout comes from the owner's peers in the same job, since nothing else is known of how long a user's work should
take. It is loose until a majority have finished, and tight once they give a median. A `Forecast` from earlier jobs
fills in before any has finished. It may also make the job *eager*, so that every group is wanted from the start. Only
parity starts early in that way. A plain copy waits for its owner to be late, unless earlier jobs have shown that owner
to be slow: its groups are then wanted from the start. docs/sums.md gives these rules to users.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable

from ..codes.code import Code
from ..codes.replicated import ReplicatedParts
from ..records.record import JobOutcome
from .forecast import LatencyHistory
from .job import Job, Task, WorkerView

ADAPTIVE = {"name": "adaptive"}  # this policy, as the log stores it
LATE_FACTOR = 1.25  # an owner is late after this many times the median share's time
NO_MEDIAN_FACTOR = 4.0  # until there is a median, it is late after this many times the longest share known
NO_BASELINE_TIMEOUT = 10.0  # seconds after which it is late if no share's time is known at all
STUCK_AFTER = 0.25  # seconds for which a worker may leave a stop unanswered before it counts as stuck
JITTER = 0.002  # seconds. Waking a process can take this long, so no smaller lag counts.
# A worker may start late because it is finishing a spare from the previous job. It is allowed this fraction of the
# timeout for that, or each job's spares would make the next job look late too.
STOP_GRACE = 0.4


class AdaptiveJob(Job):
    _longest = 0.0  # the longest time of a share so far; it stops growing once it is the median
    _median = 0.0  # the median share's time, or 0 until a quorum of the owners has finished

    _slack = JITTER  # the lag behind the median that never counts

    def __init__(self, history: LatencyHistory, code: Code, workers: WorkerView, now: float) -> None:
        super().__init__(code, workers, now)
        self.forecast, self._history = history.forecast, history
        self._own = code.own  # by worker: how many pieces its share has
        self._on_time: dict[int, Task] = {}  # the owners that are at work on their shares and not yet late
        self._late: set[int] = set()  # the owners that became late in this job and have not finished
        self._idle: dict[int, None] = {}  # an ordered set, so that the longest idle is asked first
        self._wanted: set[int] = set()  # the groups whose spare pieces may start
        self._spares: Counter[int] = Counter()  # by group: the spares that were started and have not come
        # By worker: a heap of the wanted pieces that it holds, made when it is first free. See `_most_needed`.
        self._candidates: dict[int, list[tuple[int, int, int]]] = {}
        self._share_times: dict[int, float] = {}  # by owner, once it has finished

    def _begin(self, now: float) -> None:
        code, (usual, eager, _, slow, futile) = self.code, self.forecast
        # Plain pieces alone are as accurate as can be, so the wait rule applies only once a spare has started.
        self._check_spares, self._checked = self._checked, self._checked and eager
        # An owner that keeps to the usual time sends one reply. If no time is known, it sends each piece.
        hold = JITTER if eager else usual and max(LATE_FACTOR * usual, usual + JITTER)
        if eager:
            self._want(range(code.groups))
        for worker in code.workers:
            own = self._own[worker]
            if worker in self.down:
                self._want_share(worker)
            elif own and worker in slow and not eager and code.k < code.n:
                self._start(worker, 0, own, 0.0, now)  # It sends each piece, so that no spare repeats one.
                self._want({code.group(piece) for piece in self._held[worker][:own]} - futile)
            elif own:
                self._start(worker, 0, len(self._held[worker]) if eager and code.mds else own, hold, now)
            else:
                self._idle[worker] = None
        # How many owners give a median: a majority, but no more than are left if all that the code tolerates hang.
        self._owners = list(self.running.values())
        owners = len(self._owners)
        self._quorum = min(owners // 2 + 1, owners - (code.n - code.k))
        # No owner's timeout counts from before this. Keeping that bound saves a pass over them for each reply.
        self._earliest = min(now, min(self._busy_since))
        if not eager and code.k < code.n:
            self._on_time = dict(self.running)
            self._set_timeout()
        self._offer_all(now)

    def _progress(self, task: Task, first: int, now: float) -> None:
        worker = task.worker
        if not task.first and first < self._own[worker] <= task.next:  # this reply completes its share
            self._on_time.pop(worker, None)
            self._late.discard(worker)
            # An eager task's reply may hold parity too, whose time is left out.
            self._share_times[worker] = time = task.spent * self._own[worker] / task.next
            if not self._median:
                self._longest = max(self._longest, time)
                if len(self._share_times) >= self._quorum:
                    self._median = self._longest
                if self._on_time:
                    self._set_timeout()
        elif task.end == task.first + 1:
            self._spares[self.code.group(self._held[worker][first])] -= 1
        if worker not in self.running:
            self._offer(worker, now)

    def _set_timeout(self) -> None:
        """Sets how long an owner may take over its share, and the timer for the first that could exceed that."""
        usual, median = self.forecast.share_time, self._median
        if median:
            # Earlier jobs guard against a lucky median. They count only up to twice it, as the work may have shrunk.
            self._timeout = max(LATE_FACTOR * max(median, min(usual, 2 * median)), median + self._slack)
        elif known := max(usual, self._longest):
            self._timeout = NO_MEDIAN_FACTOR * known + self._slack
        else:
            self._timeout = NO_BASELINE_TIMEOUT
        self.next_tick = min(self.deadline, self._earliest + self._timeout_from(self._earliest))

    def _timeout_from(self, since: float) -> float:
        """A worker that is stuck on an earlier job is plainly late, even with no share to compare it with."""
        return STUCK_AFTER if self._timeout == NO_BASELINE_TIMEOUT and since < self.began else self._timeout

    def _on_timer(self, now: float) -> None:
        """Finds the owners that are now late, and sets the timer for the next."""
        timeout, lags, soonest = self._timeout, self.forecast.lags, math.inf
        for worker, task in list(self._on_time.items()):
            since = min(self._busy_since[worker], min(task.start, now) + STOP_GRACE * timeout)
            if (due := since + self._timeout_from(since) * lags.get(worker, 1.0)) > now:
                soonest = min(soonest, due)
                continue
            del self._on_time[worker]
            self._want_share(worker)
            # One that was stuck before this job is no reason to be eager: the next job will see that for itself.
            if since >= self.began:
                self._late.add(worker)
        self._earliest, self.next_tick = min(now, soonest - timeout), min(self.deadline, soonest)
        self._offer_all(now)

    def _start_spares(self, now: float) -> None:
        self._want(range(self.code.groups))
        self._on_time.clear()
        self.next_tick = self.deadline
        self._offer_all(now)

    def hurry(self, worker: int, now: float) -> None:
        if not self.outcome and worker in self.code.workers:
            self._on_time.pop(worker, None)
            self._want_share(worker)
            self._offer_all(now)

    def _cover(self, worker: int, now: float) -> None:
        self._idle.pop(worker, None)
        self.hurry(worker, now)

    def _reassign(self, worker: int, now: float) -> None:
        self._on_time.pop(worker, None)
        self._offer(worker, now)

    def _want_share(self, worker: int) -> None:
        self._want(map(self.code.group, self._held[worker][: self._own[worker]]))

    def _want(self, groups: Iterable[int]) -> None:
        self._wanted.update(groups)
        self._candidates.clear()

    def _offer_all(self, now: float) -> None:
        if self._wanted:
            for worker in list(self._idle):
                self._offer(worker, now)

    def _offer(self, worker: int, now: float) -> None:
        """Starts a free worker on the wanted piece that is most needed, or leaves it idle if it holds none."""
        self._idle[worker] = None
        if not self._wanted or (self._needed <= 0 and not self._rejected):
            return
        held, counts = self._held[worker], self._counts
        if counts is None:
            place = next((i for i, piece in enumerate(held) if not self._is_needless(piece)), None)
        else:
            place = self._most_needed(worker, counts)
        if place is None:
            return
        del self._idle[worker]
        self._checked = self._check_spares
        if counts is None:  # with one group, any piece is as good as another, so one task takes them all
            self._start(worker, place, len(held), JITTER, now)
        else:
            self._spares[self.code.group(held[place])] += 1
            self._start(worker, place, place + 1, 0.0, now)

    def _most_needed(self, worker: int, counts: list[int]) -> int | None:
        """The place of the worker's wanted piece whose group has the fewest pieces in or under way.

        Among equals it is the last piece, since a late owner may still be working from the start of its share. An
        entry of the heap is that number, the piece negated, and its place. The number only ever grows, so it is
        enough to bring an entry up to date when it reaches the top.
        """
        held, group = self._held[worker], self.code.group
        if (heap := self._candidates.get(worker)) is None:
            heap = [(0, -piece, place) for place, piece in enumerate(held) if group(piece) in self._wanted]
            heapq.heapify(heap)
            self._candidates[worker] = heap
        while heap:
            known, _, place = heap[0]
            piece = held[place]
            covered = counts[group(piece)] + self._spares[group(piece)]
            if self._is_needless_on(worker, piece):
                heapq.heappop(heap)
            elif covered > known:
                heapq.heapreplace(heap, (covered, -piece, place))
            else:
                return place
        return None

    def _is_needless_on(self, worker: int, piece: int) -> bool:
        return self._is_needless(piece)

    # A worker that is back gets its parts one at a time, which also shows which of them it crashed on.
    _rejoin = _offer

    def _learn_paces(self, median: float, lags: dict[int, float], now: float) -> None:
        """Also adds to `lags` each slow owner that ran long before spares ended its share, as with one large part."""
        paces, slow = {}, self.forecast.slow
        stopped_at = {a.worker: self.began + a.end for a in reversed(self.attempts) if a.outcome != "done"}
        for task in self._owners if median > 0 else ():
            own = self._own[task.worker]
            share_time = task.worked * own / task.next if task.next else 0.0
            if task.next < own:  # It was cut short, so its time so far is a lower bound.
                ended = stopped_at.get(task.worker, now)
                # Within its hold, its silence shows only that it had not finished them all.
                pieces = own if ended - self.began < task.hold else task.next + 1
                share_time = max(share_time, (task.worked + max(0.0, ended - task.start)) * own / pieces)
                if task.worker in slow and task.spent > LATE_FACTOR * median:
                    lags[task.worker] = task.spent / median
            if task.worker not in self.down:
                paces[task.worker] = share_time / median if share_time > median + self._slack else 1.0
        # Any parity is as good as any other, so only a sum has spares that may be futile.
        spared = self._spares.keys() if slow and isinstance(self.code, ReplicatedParts) else ()
        lost = {
            part for part in spared if self.pieces[part] in slow and self._is_owner(self.pieces[part], part)
        }
        self._history.learn_paces(paces, {*spared} - lost, lost)

    def _is_owner(self, worker: int, part: int) -> bool:
        held, own = self._held[worker], self._own[worker]
        return bool(own) and held[0] <= part <= held[own - 1]

    def end(self, outcome: JobOutcome, now: float, reason: object = None) -> None:
        if not self.outcome and outcome == "done":
            # If no owner finished, a share's time is estimated from the fastest spare. The job's own time would not
            # do: it includes the wait for a hung owner, and so would lengthen the next job's wait.
            paces = ((a.end - a.start) / a.size for a in self.attempts if a.outcome == "done")
            median = self._longest or max(self._own) * self._piece_size * min(paces)
            lags = {w: t / median for w, t in self._share_times.items() if t > LATE_FACTOR * median > 0}
            if self._wanted or lags or self._history.slowness:
                self._learn_paces(median, lags, now)
            rescued = bool(self._late) and not self.code.repeats
            self._history.learn(median, None if self.forecast.eager else rescued, lags)
        super().end(outcome, now, reason)
