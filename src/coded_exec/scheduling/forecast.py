"""What an `AdaptiveJob` learns from the jobs of its kind that went before it."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

HISTORY_JOBS = 16  # how many jobs' median share times are kept
# How many jobs in a row start their parity at once. Such a job uses parity even when nobody is late, so it cannot tell
# whether that is still needed. Every tenth job therefore waits again.
EAGER_JOBS = 9


class Forecast(NamedTuple):
    """What earlier jobs say of the next. It never changes, so a job can be replayed on the forecast that it had."""

    share_time: float = 0.0  # the seconds that a share usually takes, or 0 if that is unknown
    eager: bool = False  # whether parity starts at once
    # By owner: how many times the median it took, if it was late in the last two jobs and still beat its spares.
    lags: Mapping[int, float] = {}


class LatencyHistory:
    """There is one for each kind of job on some data."""

    def __init__(self, forecast: Forecast | None = None) -> None:
        self.forecast = forecast or Forecast()
        self._medians: deque[float] = deque(maxlen=HISTORY_JOBS)
        self._last_lags: dict[int, float] = {}
        self._rescues = 0  # how many jobs in a row parity has saved, of those that waited
        self._eager_left = 0  # how many more jobs start their parity at once

    def learn(self, median: float, rescued: bool | None, lags: dict[int, float]) -> None:
        """Takes a finished job's median share time, and the lags of the late owners that finished their shares.

        `rescued` says whether parity beat a late owner, and is None if parity started at once.
        """
        self._medians.append(median)
        if rescued is None:
            self._eager_left -= 1
        else:
            self._rescues = self._rescues + 1 if rescued else 0
            self._eager_left = EAGER_JOBS if self._rescues >= 2 else 0
        last, self._last_lags = self._last_lags, lags
        repeated = {worker: min(lag, last[worker]) for worker, lag in lags.items() if worker in last}
        upper_quartile = sorted(self._medians)[3 * len(self._medians) // 4]
        self.forecast = Forecast(upper_quartile, self._eager_left > 0, repeated)
