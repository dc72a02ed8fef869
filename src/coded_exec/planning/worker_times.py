"""The workers of a plan, each with its law, and jobs drawn from them where the theory has no formula."""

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

_NEVER = 1e60  # seconds. A true infinity would make NaN of differences.


class Sample(NamedTuple):
    """Jobs' times, and their mean busy time and number of replies."""

    seconds: Floats
    busy: float
    replies: float = 0.0


@lru_cache(maxsize=4)
def _luck(jobs: int, count: int) -> Floats:
    """A Latin hypercube. Every strategy gets the same one, so that their differences are precise."""
    rng = np.random.default_rng(0)
    # Each worker gets one level from each of `jobs` bands, and no two get the same, so few jobs still have a tail.
    levels = (np.arange(jobs * count).reshape(jobs, count) + 0.5) / (jobs * count)
    return rng.permuted(rng.permuted(levels, axis=1), axis=0)


@dataclass(frozen=True, eq=False)
class Crew:
    """Worker i takes `factors[i]` times a draw from `own[i]`, or else from `times`. With no factors all are alike.

    In a map the factors are the `items`', and a copy has its original's. There a factor above 1 adds to the usual
    time and leaves the luck as it is, since a long item's jitter is seldom longer in proportion.
    """

    times: TaskTimes
    factors: Floats | None = None
    own: Mapping[int, TaskTimes] = field(default_factory=dict)
    items: bool = False

    @property
    def silent(self) -> int:
        """How many never finish."""
        return 0 if self.factors is None else int(np.isinf(self.factors).sum())

    @property
    def steps(self) -> list[int]:
        """The numbers of fastest workers after which the next is slower by the most."""
        ordered = np.sort(np.minimum([] if self.factors is None else self.factors, _NEVER))
        return list((np.argsort(ordered[1:] / ordered[:-1])[-8:] + 1).tolist())

    def outlived_by(self, shares: Floats, size: float) -> Floats:
        """The times that these shares of all tasks exceed."""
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
        """Jobs whose last n − k tasks start after `delay`, and are parity or else copies."""
        starts = np.where(np.arange(n) < k, 0, delay)
        ends = self.ends(jobs, n, size, chunks) + starts[:, None]
        if copies:
            padded = np.pad(ends[:, :, -1], [(0, 0), (0, -n % k)], constant_values=math.inf)
            needed = padded.reshape(jobs, -1, k).min(axis=1)[:, np.arange(n) % k]
        else:
            needed = np.partition(ends.reshape(jobs, -1), k * chunks - 1, axis=1)[:, [k * chunks - 1]]
        busy = np.maximum(np.minimum(ends[:, :, -1], needed) - starts, 0).sum() / jobs
        return Sample(needed.max(axis=1), float(busy))

    def simulated(self, jobs: int, n: int, size: float | None, **options: Any) -> Sample:
        """Jobs under a policy that reacts to what it sees. `size` replaces the one that k implies."""
        records = simulate(_Drawn(self, jobs, size), n, jobs=jobs, **options)
        replies = sum(attempt.outcome == "done" for record in records for attempt in record.attempts)
        busy = sum(record.busy for record in records)
        return Sample(np.array([record.elapsed for record in records]), busy / jobs, replies / jobs)


class _Drawn(Stragglers):
    def __init__(self, crew: Crew, jobs: int, size: float | None) -> None:
        self.model, self.unit, self.seed, self.description = None, 1.0, 0, {"kind": "custom", "name": "plan"}
        self._ends = lru_cache(lambda n, asked, chunks: crew.ends(jobs, n, size or asked, chunks))

    def times(self, job: int, n: int, size: float, chunks: int = 1) -> Floats:
        return self._ends(n, size, chunks)[job].copy()
