"""The policy of sums, and of products with no k: every worker starts on its own share, and spare pieces start on
idle workers once an owner is late.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from .job import Job, JobOutcome, Task

ADAPTIVE = {"name": "adaptive"}  # as the log stores it
LATE = 1.25  # times the median share's time
UNSURE = 4.0  # times the longest share so far, while too few have finished to give a median
NO_BASELINE_TIMEOUT = 10.0  # seconds, where there is nothing at all to compare with
STUCK = 0.25  # seconds for which a stop has gone unanswered
JITTER = 0.002  # seconds. Waking a process can take this long, so no smaller lag counts.
# Of the patience: how long a worker may go on with stopped work before its own share's time counts.
GRACE = 0.4
EAGER_JOBS = 9  # Parity that starts at once is used even when nobody is late, so every tenth job looks again.
REMEMBERED = 16  # jobs


class Forecast(NamedTuple):
    """What earlier jobs say of the next."""

    usual: float = 0.0  # a share's time, if known
    eager: bool = False  # parity starts at once
    slack: Mapping[int, float] = {}  # owners that are often late and yet beat their spares: by how much


class LatencyHistory:
    """One for each kind of job on some data. Only parity may start early: a copy always waits for its owner."""

    def __init__(self, outlook: Forecast | None = None) -> None:
        self.outlook = outlook or Forecast()
        self._medians: deque[float] = deque(maxlen=REMEMBERED)
        self._lags: dict[int, float] = {}
        self._rescues = self._eager_left = 0

    def learn(self, median: float, rescued: bool | None, lags: dict[int, float]) -> None:
        """`rescued` says whether parity beat a late worker, and is None if it started at once."""
        self._medians.append(median)
        if rescued is None:
            self._eager_left = max(self._eager_left - 1, 0)
        else:
            self._rescues = self._rescues + 1 if rescued else 0
            self._eager_left = EAGER_JOBS if self._rescues >= 2 else 0
        slack = {worker: min(lag, self._lags[worker]) for worker, lag in lags.items() if worker in self._lags}
        self._lags = lags
        self.outlook = Forecast(
            sorted(self._medians)[3 * len(self._medians) // 4], self._eager_left > 0, slack
        )


class AdaptiveJob(Job):
    _median = 0.0
    _longest = 0.0

    def __init__(self, memory: LatencyHistory, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.outlook, self._memory = memory.outlook, memory
        self._own = self.code.own
        # Plain pieces alone are as accurate as can be, so the wait rule comes in with the first spare.
        self._fussy, self._checked = self._checked, self._checked and self.outlook.eager
        self._watched: dict[int, Task] = {}  # owners at work on their shares, and not yet late
        self._overtaken: set[int] = set()  # owners that became late in this job, and have not finished
        self._wanted: set[int] = set()  # the groups of late owners' pieces
        self._idle: dict[int, None] = {}
        self._spares: Counter[int] = Counter()  # those running, by group
        self._times: dict[int, float] = {}

    def _begin(self, now: float) -> None:
        code, (usual, eager, _) = self.code, self.outlook
        hold = JITTER if eager else usual and max(LATE * usual, usual + JITTER)
        if eager:
            self._wanted.update(range(code.groups))
        for worker, own in enumerate(self._own):
            if worker in self.down:
                self._want(worker)
            elif own:
                self._start(worker, 0, len(self._held[worker]) if eager and code.mds else own, hold, now)
            else:
                self._idle[worker] = None
        owners = len(self.running)
        self._quorum = max(1, min(owners // 2 + 1, owners - (code.n - code.k)))
        self._earliest = min(now, min(self._since))
        if not eager and code.k < code.n:
            self._watched = dict(self.running)
            self._set_patience()
        self._offer_all(now)

    def _progress(self, task: Task, first: int, now: float) -> None:
        worker = task.worker
        if not task.first and first < self._own[worker] <= task.next:
            self._watched.pop(worker, None)
            self._overtaken.discard(worker)
            self._times[worker] = time = task.spent * self._own[worker] / task.next
            if not self._median:
                self._longest = max(self._longest, time)
                if len(self._times) >= self._quorum:
                    self._median = self._longest
                if self._watched:
                    self._set_patience()
        elif task.end == task.first + 1:
            self._spares[self.code.group(self._held[worker][first])] -= 1
        if not task.live and worker not in self.running:
            self._offer(worker, now)

    def _set_patience(self) -> None:
        usual, median = self.outlook.usual, self._median
        if median:  # earlier jobs guard against a lucky median, but the work may also have shrunk
            self._patience = max(LATE * max(median, min(usual, 2 * median)), median + JITTER)
        else:
            self._patience = (
                UNSURE * known + JITTER if (known := max(usual, self._longest)) else NO_BASELINE_TIMEOUT
            )
        self.next_tick = min(self._deadline, self._earliest + self._allowed(self._earliest))

    def _allowed(self, since: float) -> float:
        """A worker that is stuck on an earlier job needs no comparison."""
        return STUCK if self._patience == NO_BASELINE_TIMEOUT and since < self.began else self._patience

    def _review(self, now: float) -> None:
        patience, slack, soonest = self._patience, self.outlook.slack, math.inf
        for worker, task in list(self._watched.items()):
            # A needless spare of the job before delays a worker a little. Hedging that would never end.
            since = min(self._since[worker], min(task.start, now) + GRACE * patience)
            if (due := since + self._allowed(since) * slack.get(worker, 1.0)) > now:
                soonest = min(soonest, due)
                continue
            del self._watched[worker]
            self._want(worker)
            if since >= self.began:  # otherwise it was stuck already, which the next job will see for itself
                self._overtaken.add(worker)
        self._earliest, self.next_tick = soonest - patience, min(self._deadline, soonest)
        self._offer_all(now)

    def _release(self, now: float) -> None:
        self._wanted.update(range(self.code.groups))
        self._watched.clear()
        self.next_tick = self._deadline
        self._offer_all(now)

    def _cover(self, worker: int, now: float) -> None:
        self._idle.pop(worker, None)
        self._watched.pop(worker, None)
        self._want(worker)
        self._offer_all(now)

    def _freed(self, worker: int, now: float) -> None:
        self._watched.pop(worker, None)
        self._offer(worker, now)

    def _want(self, worker: int) -> None:
        self._wanted.update(map(self.code.group, self._held[worker][: self._own[worker]]))

    def _offer_all(self, now: float) -> None:
        if self._wanted:
            for worker in list(self._idle):
                self._offer(worker, now)

    def _offer(self, worker: int, now: float) -> None:
        """Gives an idle worker the piece that is most needed."""
        self._idle[worker] = None
        if not self._wanted or (self._lacking <= 0 and not self._refused):
            return
        held, group, counts = self._held[worker], self.code.group, self._counts
        places = [
            place
            for place in range(len(held))
            if group(held[place]) in self._wanted and not self._needless(held[place])
        ]
        if not places:
            return
        del self._idle[worker]
        self._checked = self._fussy
        if counts is None:  # any piece is as good as another
            self._start(worker, places[0], len(held), JITTER, now)
            return
        # From the end of a share, while its owner may still be working from the start.
        place = min(places, key=lambda p: (counts[g := group(held[p])] + self._spares[g], -held[p]))
        self._spares[group(held[place])] += 1
        self._start(worker, place, place + 1, 0.0, now)

    _rejoin = _offer  # piece by piece, which also shows which one it crashed on

    def end(self, outcome: JobOutcome, now: float, reason: Any = None) -> None:
        if not self.outcome and outcome == "done":
            # Not the job's own time, which holds its wait for a hung owner and so would lengthen the next one's.
            paces = ((a.end - a.start) / a.size for a in self.attempts if a.outcome == "done")
            median = self._median or self._longest or self._own[0] * self._size * min(paces)
            lags = {worker: time / median for worker, time in self._times.items() if time > LATE * median > 0}
            rescued = bool(self._overtaken) and not self.code.repeats
            self._memory.learn(median, None if self.outlook.eager else rescued, lags)
        super().end(outcome, now, reason)
