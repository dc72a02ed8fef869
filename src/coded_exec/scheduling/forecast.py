"""What an `AdaptiveJob` learns from the jobs of its kind that went before it."""

import math
from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

HISTORY_JOBS = 16  # how many jobs' median share times are kept
# How many jobs in a row start their parity at once. Such a job uses parity even when nobody is late, so it cannot tell
# whether that is still needed. Every tenth job therefore waits again.
EAGER_JOBS = 9
# A worker's *lag* in a job is its pace against the median's. It is known to be slow once a moving average of the lag's
# logarithm passes that of this factor. A worker 1.5 times slower gets there in three jobs.
SLOW_FACTOR = 1.25
NEWEST_WEIGHT = 0.25  # of the latest job in that average
MAX_LAG = 2.0  # No one job counts for more, so a single pause does not make a worker slow.
# A job with no more lag than the first multiplies the average by the second.
ON_TIME_LAG, ON_TIME_DECAY = 1.1, 0.4
# A piece whose owner has beaten its spare twice in a row is left to the owner for a job, and then for twice as many
# after each further loss, up to this.
MAX_REST_JOBS = 64
# After results that a chain could not add, so many jobs stay on the star. Each further time multiplies it by as much.
STAR_JOBS = 8


class Forecast(NamedTuple):
    """What earlier jobs say of the next. It never changes, so a job can be replayed on the forecast that it had."""

    share_time: float = 0.0  # the seconds that a share usually takes, or 0 if that is unknown
    eager: bool = False  # whether parity starts at once
    # By owner: how many times the median it took, if it was late in the last two jobs and still beat its spares.
    lags: Mapping[int, float] = {}
    slow: frozenset[int] = frozenset()  # the workers whose pieces idle holders take without waiting
    # The groups that they leave alone, since a spare has not helped there.
    futile: frozenset[int] = frozenset()


class LatencyHistory:
    """There is one for each kind of job on some data."""

    def __init__(self, forecast: Forecast | None = None) -> None:
        self.forecast = forecast or Forecast()
        self._medians: deque[float] = deque(maxlen=HISTORY_JOBS)
        self._last_lags: dict[int, float] = {}
        self._rescues = 0  # how many jobs in a row parity has saved, of those that waited
        self._eager_left = 0  # how many more jobs start their parity at once
        self.slowness: dict[int, float] = {}  # by worker: the moving average, unless it is next to 0
        self._losses: dict[int, int] = {}  # by group: how many early spares in a row its owner has beaten
        self._resting: dict[int, int] = {}  # by group: for how many more jobs it is futile
        self.star_jobs = 0  # how many more jobs keep off the chain
        self._next_star_jobs = STAR_JOBS

    def learn_mixed(self) -> None:
        """A job's results have differed in form, so it had to begin again on the star."""
        self.star_jobs, self._next_star_jobs = self._next_star_jobs, STAR_JOBS * self._next_star_jobs

    def learn_paces(self, lags: Mapping[int, float], won: Collection[int], lost: Collection[int]) -> None:
        """Comes before `learn`. It takes each owner's lag, and the groups where an early spare has won or lost.

        A slow worker and a large part look alike until a spare is tried, which wins only against the first.
        """
        for worker, lag in lags.items():
            before = self.slowness.pop(worker, 0.0)
            if lag <= ON_TIME_LAG:
                average = before * ON_TIME_DECAY
            else:
                average = before + NEWEST_WEIGHT * (math.log(min(lag, MAX_LAG)) - before)
            if average > 0.02:
                self.slowness[worker] = average
        self._resting = {group: jobs - 1 for group, jobs in self._resting.items() if jobs > 1}
        for group in won:
            self._losses.pop(group, None)
        for group in lost:
            self._losses[group] = losses = self._losses.get(group, 0) + 1
            if losses > 1:
                self._resting[group] = min(2 ** min(losses - 2, 30), MAX_REST_JOBS)

    def learn(self, median: float, rescued: bool | None, lags: dict[int, float]) -> None:
        """Takes a finished job's median share time, and the lags of the late owners that finished their shares.

        `rescued` says whether parity beat a late owner, and is None if parity started at once.
        """
        self._medians.append(median)
        if self.star_jobs:
            self.star_jobs -= 1
        if rescued is None:
            self._eager_left -= 1
        else:
            self._rescues = self._rescues + 1 if rescued else 0
            self._eager_left = EAGER_JOBS if self._rescues >= 2 else 0
        last, self._last_lags = self._last_lags, lags
        repeated = {worker: min(lag, last[worker]) for worker, lag in lags.items() if worker in last}
        upper_quartile = sorted(self._medians)[3 * len(self._medians) // 4]
        self.forecast = Forecast(upper_quartile, self._eager_left > 0, repeated)
        if self.slowness:
            slow = frozenset(worker for worker, each in self.slowness.items() if each > math.log(SLOW_FACTOR))
            self.forecast = self.forecast._replace(slow=slow, futile=frozenset(self._resting if slow else ()))
