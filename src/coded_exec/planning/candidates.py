"""What each strategy would take and cost, under a law of task times."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..codes.kinds.repetition import Repetition
from ..models.distributions import Floats
from ..scheduling.policies import After, Immediately, Policy
from ..theory.jobs import JobTime
from ..theory.queues import mean_wait, response_quantile
from ..theory.rules import MAX_HEDGED_TASKS, AnyK, Pieces, Rule, rule
from .task_times import mixture
from .worker_times import Crew, Sample

PRODUCTS = ("mds", "hedged", "backups", "chunks", "adaptive")
FAMILIES = (*PRODUCTS, "map", "sum")
MESSAGE = 50e-6  # seconds that the master is taken to spend on each further reply
_MAX_CHUNK_STEPS = 20_000
_LATE_SHARES = np.array([0.95, 0.75, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.005])
_PARTS = 4  # for each worker, as `Cluster.scatter` cuts them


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
    latency: float = 0.0  # what a log's jobs took beyond their tasks
    parts: int | None = None  # of a sum
    effort: float = 1.0  # the share of the usual number of jobs to draw

    @property
    def aim(self) -> str:
        figure = "mean" if self.quantile is None else f"p{100 * self.quantile:.10g}"
        return f"{figure} response" if self.arrival_rate else figure


class Setting(NamedTuple):
    """An option's arguments."""

    family: str
    k: int
    backup: Policy | None = Immediately()
    chunks: int = 1


@dataclass(frozen=True, eq=False)
class Option:
    """One way to run a job. A "map" of k tasks has copies of the same size, or none if `backup` is None.

    For "adaptive" and "sum", k is n − tolerate. Where a log belies the prediction, `measured` holds its jobs' times
    instead, and where it belies those of like options, `stretch` corrects this one.
    """

    goal: Goal = field(repr=False)
    crew: Crew = field(repr=False)
    family: str
    k: int
    backup: Policy | None = field(default_factory=Immediately)
    chunks: int = 1
    measured: Floats | None = field(default=None, repr=False)
    stretch: float = 1.0

    @property
    def setting(self) -> Setting:
        return Setting(self.family, self.k, self.backup, self.chunks)

    @property
    def splitting(self) -> bool:
        return self.backup is None if self.family == "map" else self.k == self.goal.workers

    @property
    def delayed(self) -> bool:
        return self.backup not in (None, Immediately())

    @property
    def tolerate(self) -> int | None:
        return self.goal.workers - self.k if self.family in ("adaptive", "sum") else None

    @property
    def storage(self) -> float:
        n = self.goal.workers
        return 1.0 if self.family == "map" else n - self.k + 1.0 if self.family == "sum" else n / self.k

    @property
    def survives(self) -> int:
        """How many workers can fail, whichever they are."""
        return self._rule.distance - 1

    @property
    def silent(self) -> bool:
        """Whether a job might wait for workers that never finish."""
        return self.measured is None and self.crew.silent > self.survives

    @property
    def simulated(self) -> bool:
        """Whether the policy reacts to what it sees, so that only the simulator can follow it."""
        reacts = self.tolerate is not None or not isinstance(self.backup, Immediately | After)
        return reacts and not self.splitting

    @property
    def _tasks(self) -> int:
        return self.goal.workers if self.family != "map" else self.k if self.splitting else 2 * self.k

    @cached_property
    def _rule(self) -> Rule:
        if self.family in ("map", "backups"):
            return rule(Repetition(self._tasks, self.k))
        return Pieces(self._tasks, self.k, self.chunks) if self.chunks > 1 else AnyK(self._tasks, self.k)

    @property
    def size(self) -> float:
        return 1.0 if self.family in ("map", "sum") else self.storage

    @property
    def delay(self) -> float:
        return self.backup.seconds if isinstance(self.backup, After) and not self.splitting else 0.0

    @cached_property
    def _sample(self) -> Sample | None:
        """Drawn jobs, unless the theory has a formula."""
        goal, n, k, copies = self.goal, self._tasks, self.k, self.family in ("map", "backups")

        def jobs(tasks: int, fewest: int, most: int) -> int:
            usual = min(tasks // n, most)
            if goal.quantile is not None:
                usual = max(usual, min(round(20 / (1 - goal.quantile)), 8 * usual))
            return max(round(goal.effort * usual), fewest)

        if self.simulated:
            count, size = jobs(2400, 2, 200), self.size
            if self.tolerate is not None:
                parts = (
                    {"parts": min(goal.parts or _PARTS * n, 4 * _PARTS * n)} if self.family == "sum" else {}
                )
                return self.crew.simulated(count, n, None, k=None, tolerate=self.tolerate, **parts)
            code = "repetition" if copies else None
            return self.crew.simulated(count, n, size, k=k, code=code, backup=self.backup, chunks=self.chunks)
        hard = self.chunks > 1 and (self.delayed or Pieces(n, k, self.chunks).steps > _MAX_CHUNK_STEPS)
        if self.crew.factors is None and not hard:
            return None
        return self.crew.sample(jobs(36_000, 10, 3000), n, k, self.size, self.chunks, self.delay, copies)

    @cached_property
    def _job(self) -> JobTime:
        if self.measured is not None:
            return _observed(self.measured, math.inf)
        if self._sample:
            # A sample's moments are all finite, and the law's may not be.
            return _observed(self._sample.seconds, self.crew.times.excess.tail_index * self._rule.distance)
        stages = [self.crew.times.at(self.size * j / self.chunks) for j in range(1, self.chunks + 1)]
        return JobTime(stages, self._rule, self.delay)

    @property
    def _overhead(self) -> float:
        if self.measured is not None:
            return self.goal.overhead
        further: float = (self.chunks - 1) * self.k
        if self.tolerate and self._sample:
            further = max(self._sample.replies - self.goal.workers, 0)
        return self.goal.overhead + self.stretch * (self.goal.latency + further * MESSAGE)

    @property
    def mean(self) -> float:
        return math.inf if self.silent else self.stretch * self._job.mean + self._overhead

    @property
    def busy(self) -> float:
        if self.measured is not None:
            return replace(self, measured=None).busy
        return math.inf if self.silent else self._sample.busy if self._sample else self._job.busy

    def quantile(self, p: float) -> float:
        return math.inf if self.silent else self.stretch * self._job.quantile(p) + self._overhead

    def sf(self, t: Floats) -> Floats:
        return self._job.sf((t - self._overhead) / self.stretch)

    @cached_property
    def time(self) -> float:
        """The figure that the goal minimises."""
        p, rate = self.goal.quantile, self.goal.arrival_rate
        if not rate:
            return self.mean if p is None else self.quantile(p)
        if rate * self.mean >= 1:
            return math.inf
        if p is not None:
            return response_quantile(self.sf, self.mean, rate, p)
        extra = self._overhead
        second_moment = self.stretch**2 * self._job.second_moment + extra * (2 * self.mean - extra)
        return self.mean + mean_wait(self.mean, second_moment, rate)


def _observed(seconds: Floats, tail_index: float) -> JobTime:
    law = mixture(seconds, np.ones(len(seconds)), tail_index)
    return JobTime([law], AnyK(1, 1))


def permitted(option: Option, splitting: Option) -> bool:
    """Whether it meets the goal's caps."""
    goal = option.goal
    return (
        (option.family == "map" or (option.survives >= goal.tolerate and option.k in (goal.ks or [option.k])))
        and option.storage <= (goal.max_storage or math.inf) + 1e-9
        and (goal.max_busy is None or option.busy <= goal.max_busy * splitting.busy * (1 + 1e-9))
    )


def options(family: str, splitting: Option, sizes: Callable[[float], bool]) -> Iterator[Option]:
    """The candidates of one family that meet the goal's caps. `sizes` says which task sizes are possible."""
    goal, crew, n = splitting.goal, splitting.crew, splitting.goal.workers
    uncapped = replace(goal, max_busy=None)
    each = (Option(uncapped, crew, family, k) for k in goal.ks or range(1, n + 1))
    ks = [option.k for option in each if sizes(option.size) and permitted(option, splitting)]
    coded = _spread([k for k in ks if k < n], n)
    if crew.factors is not None and family == "mds":  # each k is then a sample of its own
        ks = sorted({*coded, *ks[:: -(len(ks) // 48 + 1)], *{*ks} & {*crew.steps}})
    spare = [k for k in ks if k < n and k <= n - crew.silent]
    shapes = {
        "mds": [(k, 1) for k in ks],
        "hedged": [(k, 1) for k in coded if min(k, n - k) <= MAX_HEDGED_TASKS],
        "backups": [(k, 1) for k in sorted({n // 2, n // 3, n // 4, n // (goal.tolerate + 1)} & {*ks} - {n})],
        "chunks": [(k, c) for k in coded for c in (2, 4, 8) if Pieces(n, k, c).steps <= _MAX_CHUNK_STEPS],
        "adaptive": [
            (k, 1) for k in _nearest(spare, [0.75, 0.9, 0.5, 0.33, 0.15][: 5 if n <= 200 else 1], n)
        ],
        "sum": [(k, 1) for k in spare[-(4 if n <= 200 else 2) :]],
        "map": [(splitting.k, 1)],
    }[family]
    for k, chunks in shapes:
        at_once = Option(goal, crew, family, k, chunks=chunks)
        if family in ("hedged", "backups", "map"):
            most_busy = math.inf if goal.max_busy is None else goal.max_busy * splitting.busy * (1 + 1e-9)
            yield from _delayed(at_once, most_busy)
        elif permitted(at_once, splitting):
            yield at_once


def _nearest(ks: list[int], shares: list[float], n: int) -> list[int]:
    return sorted({min(ks, key=lambda k: abs(k - share * n)) for share in shares if ks})


def _spread(ks: list[int], n: int) -> list[int]:
    """At most 12 of the ks, closest together near n, where the best usually is."""
    if len(ks) <= 12:
        return ks
    return sorted({ks[-round(step)] for step in np.geomspace(1, len(ks), 12)})


def _delayed(at_once: Option, most_busy: float) -> Iterator[Option]:
    goal, family, k = at_once.goal, at_once.family, at_once.k

    def after(delay: float) -> Option:
        return replace(at_once, backup=After(float(f"{delay:.3g}")) if delay else Immediately())

    # A map's copy needs a free worker. Without spares, half of the workers are free once half of the tasks end.
    crowded = family == "map" and 2 * k > goal.workers
    shares = _LATE_SHARES[_LATE_SHARES <= 0.5] if crowded else _LATE_SHARES
    # 2% past a quantile, so that where times bunch, those tasks have reported back.
    delays = sorted({after(1.02 * t).delay for t in at_once.crew.outlived_by(shares, at_once.size)} - {0})
    if family != "hedged" and not crowded:
        delays.insert(0, 0.0)
    too_early = delays[0] if crowded and delays else 0.0
    for option in map(after, delays):
        if most_busy < math.inf and option.busy > most_busy:
            too_early = option.delay
            continue
        yield option
        # Waiting only costs time, so the best delay is the least that the cap allows.
        if most_busy < math.inf:
            for _ in range(5):
                sooner = after((too_early + option.delay) / 2)
                option, too_early = (
                    (sooner, too_early) if sooner.busy <= most_busy else (option, sooner.delay)
                )
            yield option
            most_busy = math.inf
