"""How long each worker's tasks take, and jobs drawn from that where the theory has no formula."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..models.distributions import Floats
from ..models.stragglers import Stragglers
from ..scheduling.simulator import simulate
from .task_times import TaskTimes

# The seconds that a worker takes if it never finishes. Differences of true infinities would be NaN.
_NEVER = 1e60


class Sample(NamedTuple):
    """Drawn jobs: the time of each, and the workers' busy time and the number of replies in the mean job."""

    seconds: Floats
    busy: float
    replies: float = 0.0


@lru_cache(maxsize=4)
def _luck(jobs: int, count: int) -> Floats:
    """Uniform numbers for `count` tasks in each of `jobs` jobs, as a Latin hypercube.

    Every candidate gets the same ones, so that the differences between candidates are precise.
    """
    rng = np.random.default_rng(0)
    # Each worker gets one number from each of `jobs` bands, and no two are equal, so a few jobs still reach the tail.
    levels = (np.arange(jobs * count).reshape(jobs, count) + 0.5) / (jobs * count)
    return rng.permuted(rng.permuted(levels, axis=1), axis=0)


@dataclass(frozen=True, eq=False)
class WorkerTimes:
    """Worker i takes `factors[i]` times a draw from `own[i]`, or else from `times`. With no factors all are alike.

    If `items` is set, the factors belong to a map's items, and a backup has its original's. There a factor above 1 adds
    to the usual time and does not scale the draw, since a long item's jitter is seldom longer in proportion.
    """

    times: TaskTimes
    factors: Floats | None = None
    own: Mapping[int, TaskTimes] = field(default_factory=dict)
    items: bool = False

    @property
    def silent(self) -> int:
        """How many workers never finish a task."""
        return 0 if self.factors is None else int(np.isinf(self.factors).sum())

    @property
    def speed_gaps(self) -> list[int]:
        """Up to eight values of k at which the fastest k workers are furthest ahead of the next one."""
        ordered = np.sort(np.minimum([] if self.factors is None else self.factors, _NEVER))
        return list((np.argsort(ordered[1:] / ordered[:-1])[-8:] + 1).tolist())

    def outlived_by(self, shares: Floats, size: float) -> Floats:
        """The times at which these shares of all tasks of this size are still running."""
        if self.factors is None:
            return self.times.at(size).isf(shares)
        drawn = self.ends(max(20, 10_000 // len(self.factors)), len(self.factors), size, 1)
        return np.quantile(drawn[drawn < _NEVER], 1 - shares, method="higher")

    def ends(self, jobs: int, count: int, size: float, chunks: int) -> Floats:
        """When each of `count` tasks ends each of its chunks, as a (jobs, count, chunks) array."""
        luck, ends = _luck(jobs, count), np.empty((jobs, count, chunks))
        for chunk in range(chunks):
            work = size * (chunk + 1) / chunks
            ends[:, :, chunk] = self.times.at(work).isf(luck)
            for worker, times in self.own.items():
                ends[:, worker, chunk] = times.at(work).isf(luck[:, worker])
        ends = np.maximum.accumulate(ends, axis=2) if chunks > 1 else ends
        if self.factors is None:
            return ends
        factors = np.resize(self.factors, count)[:, None]
        if self.items:
            usual = self.times.at(size).isf(np.array(0.5))
            return ends * np.minimum(factors, 1) + np.maximum(factors - 1, 0) * usual
        return np.where(factors < math.inf, ends * np.minimum(factors, 1e100), _NEVER)

    def sample(
        self, jobs: int, n: int, k: int, size: float, chunks: int, delay: float, copies: bool
    ) -> Sample:
        """Jobs whose last n − k tasks start after `delay`. They are parity, unless they are `copies` of the others."""
        starts = np.where(np.arange(n) < k, 0, delay)
        ends = self.ends(jobs, n, size, chunks) + starts[:, None]
        # `needed` is the time until which each task is needed, after which it is stopped.
        if copies:
            padded = np.pad(ends[:, :, -1], [(0, 0), (0, -n % k)], constant_values=math.inf)
            needed = padded.reshape(jobs, -1, k).min(axis=1)[:, np.arange(n) % k]
        else:
            needed = np.partition(ends.reshape(jobs, -1), k * chunks - 1, axis=1)[:, [k * chunks - 1]]
        busy = np.maximum(np.minimum(ends[:, :, -1], needed) - starts, 0).sum() / jobs
        return Sample(needed.max(axis=1), float(busy))

    def simulated(self, jobs: int, n: int, size: float | None, **options: Any) -> Sample:
        """Jobs from `simulate`, which is given the options. `size` replaces the task size that k implies."""
        records = simulate(_DrawnStragglers(self, jobs, size), n, jobs=jobs, **options)
        replies = sum(attempt.outcome == "done" for record in records for attempt in record.attempts)
        busy = sum(record.busy for record in records)
        return Sample(np.array([record.elapsed for record in records]), busy / jobs, replies / jobs)


class _DrawnStragglers(Stragglers):
    """Feeds the simulator the same draws that the other candidates get."""

    def __init__(self, times: WorkerTimes, jobs: int, size: float | None) -> None:
        self.model, self.unit, self.seed, self.description = None, 1.0, 0, {"kind": "custom", "name": "plan"}
        self._ends = lru_cache(lambda n, asked, chunks: times.ends(jobs, n, size or asked, chunks))

    def times(self, job: int, n: int, size: float, chunks: int = 1) -> Floats:
        return self._ends(n, size, chunks)[job].copy()
