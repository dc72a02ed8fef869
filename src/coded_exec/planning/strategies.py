"""What each strategy would take and cost, under a law of task times."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..scheduling.policies import After, Immediately, Policy
from ..theory.decoding import MOST_HEDGED_TASKS, AnyK, Copies, Pieces, Rule
from ..theory.jobs import JobTime
from ..theory.queues import mean_wait, response_quantile
from .laws import TaskTimes

FAMILIES = ("mds", "hedged", "backups", "chunks", "map")
MESSAGE = 50e-6  # seconds that the master is taken to spend on each further reply
_MOST_CHUNK_STEPS = 20_000
_LATE_SHARES = np.array([0.95, 0.75, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.005])


@dataclass(frozen=True)
class Goal:
    """What to minimise, and within which caps. `max_busy` is a multiple of splitting's busy time."""

    workers: int
    quantile: float | None = None
    arrival_rate: float | None = None
    max_storage: float | None = None
    max_busy: float | None = None
    tolerate: int = 0
    overhead: float = 0.0
    ks: tuple[int, ...] | None = None

    @property
    def aim(self) -> str:
        figure = "mean" if self.quantile is None else f"p{100 * self.quantile:.10g}"
        return f"{figure} response" if self.arrival_rate else figure


@dataclass(frozen=True, eq=False)
class Option:
    """One way to run a job. A "map" of k tasks has copies of the same size, or none if `delay` is infinite."""

    goal: Goal = field(repr=False)
    times: TaskTimes = field(repr=False)
    family: str
    k: int
    delay: float = 0.0
    chunks: int = 1

    @property
    def splitting(self) -> bool:
        return self.delay == math.inf if self.family == "map" else self.k == self.goal.workers

    @property
    def backup(self) -> Policy | None:
        return None if self.delay == math.inf else After(self.delay) if self.delay else Immediately()

    @property
    def storage(self) -> float:
        return 1.0 if self.family == "map" else self.goal.workers / self.k

    @property
    def survives(self) -> int:
        """How many workers can fail, whichever they are."""
        return self._rule.distance - 1

    @cached_property
    def _rule(self) -> Rule:
        n, k = self.goal.workers, self.k
        if self.family == "map":
            return Copies(k if self.splitting else 2 * k, k)
        if self.chunks > 1:
            return Pieces(n, k, self.chunks)
        return Copies(n, k) if self.family == "backups" else AnyK(n, k)

    @cached_property
    def _job(self) -> JobTime:
        stages = [self.times.at(self.storage * j / self.chunks) for j in range(1, self.chunks + 1)]
        return JobTime(stages, self._rule, 0.0 if self.splitting else self.delay)

    @property
    def _overhead(self) -> float:
        return self.goal.overhead + (self.chunks - 1) * self.k * MESSAGE

    @property
    def mean(self) -> float:
        return self._job.mean + self._overhead

    @property
    def busy(self) -> float:
        return self._job.busy

    def quantile(self, p: float) -> float:
        return self._job.quantile(p) + self._overhead

    @cached_property
    def time(self) -> float:
        """The figure that the goal minimises."""
        p, rate, extra = self.goal.quantile, self.goal.arrival_rate, self._overhead
        if not rate:
            return self.mean if p is None else self.quantile(p)
        if rate * self.mean >= 1:
            return math.inf
        if p is not None:
            return response_quantile(lambda t: self._job.sf(t - extra), self.mean, rate, p)
        second_moment = self._job.second_moment + extra * (2 * self._job.mean + extra)
        return self.mean + mean_wait(self.mean, second_moment, rate)


def options(family: str, splitting: Option, sizes: Callable[[float], bool]) -> Iterator[Option]:
    """The candidates of one family that meet the goal's caps. `sizes` says which task sizes are possible."""
    goal, times, n = splitting.goal, splitting.times, splitting.goal.workers
    most_busy = math.inf if goal.max_busy is None else goal.max_busy * splitting.busy * (1 + 1e-9)
    ks = [
        k
        for k in goal.ks or range(1, n + 1)
        if k <= n - goal.tolerate and sizes(n / k) and n / k <= (goal.max_storage or n) + 1e-9
    ]
    coded = _spread([k for k in ks if k < n], n)
    shapes = {
        "mds": [(k, 1) for k in ks],
        "hedged": [(k, 1) for k in coded if min(k, n - k) <= MOST_HEDGED_TASKS],
        "backups": [(k, 1) for k in sorted({n // 2, n // 3, n // 4, n // (goal.tolerate + 1)} & {*ks} - {n})],
        "chunks": [(k, c) for k in coded for c in (2, 4, 8) if Pieces(n, k, c).steps <= _MOST_CHUNK_STEPS],
        "map": [(splitting.k, 1)],
    }[family]
    for k, chunks in shapes:
        at_once = Option(goal, times, family, k, chunks=chunks)
        if family != "map" and at_once.survives < goal.tolerate:
            continue
        if family in ("mds", "chunks"):
            if most_busy == math.inf or at_once.busy <= most_busy:
                yield at_once
        else:
            yield from _delayed(at_once, most_busy)


def _spread(ks: list[int], n: int) -> list[int]:
    """At most 12 of the ks, closest together near n, where the best usually is."""
    if len(ks) <= 12:
        return ks
    return sorted({ks[-round(step)] for step in np.geomspace(1, len(ks), 12)})


def _delayed(at_once: Option, most_busy: float) -> Iterator[Option]:
    goal, family, k = at_once.goal, at_once.family, at_once.k

    def after(delay: float) -> Option:
        return Option(goal, at_once.times, family, k, float(f"{delay:.3g}"))

    # A map's copy needs a free worker. Without spares, half of the workers are free once half of the tasks end.
    crowded = family == "map" and 2 * k > goal.workers
    shares = _LATE_SHARES[_LATE_SHARES <= 0.5] if crowded else _LATE_SHARES
    # 2% past a quantile, so that where times bunch, those tasks have reported back.
    delays = sorted({after(1.02 * t).delay for t in at_once.times.at(at_once.storage).isf(shares)} - {0})
    if family != "hedged" and not crowded:
        delays.insert(0, 0.0)
    too_early = delays[0] if crowded and delays else 0.0
    for option in map(after, delays):
        if most_busy < math.inf and option.busy > most_busy:
            too_early = option.delay
            continue
        yield option
        if (
            most_busy < math.inf
        ):  # waiting only costs time, so the best delay is the least that the cap allows
            for _ in range(5):
                sooner = after((too_early + option.delay) / 2)
                option, too_early = (
                    (sooner, too_early) if sooner.busy <= most_busy else (option, sooner.delay)
                )
            yield option
            most_busy = math.inf
