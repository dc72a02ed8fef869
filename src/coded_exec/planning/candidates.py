"""A plan's goal, the candidates for it under each strategy, and the time and the cost predicted for each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..codes.kinds.repetition import Repetition
from ..models.distributions import Floats
from ..scheduling.policies import After, Immediately, Policy
from ..theory.jobs import JobTime
from ..theory.queues import mean_wait, response_quantile
from ..theory.rules import AnyChunks, AnyK, Rule, rule
from .strategy import MAP, MAX_CHUNK_STEPS, SUM, SearchSpace, Setting, Strategy
from .task_times import mixture
from .worker_times import Sample, WorkerTimes

_REPLY_SECONDS = 50e-6  # what the master is taken to spend on each reply beyond one from each worker
_PARTS = 4  # the parts of a sum for each worker, as `Cluster.scatter` cuts them
# The delays to try are the times at which these shares of the tasks are still running.
_LATE_SHARES = np.array([0.95, 0.75, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.005])


@dataclass(frozen=True)
class Goal:
    """What to minimise, and within which caps. `plan` explains the fields that are its arguments."""

    workers: int
    quantile: float | None = None
    arrival_rate: float | None = None
    max_storage: float | None = None
    max_busy: float | None = None
    tolerate: int = 0
    overhead: float = 0.0
    ks: tuple[int, ...] | None = None
    latency: float = 0.0  # the seconds that a log's jobs took beyond their tasks, as in decoding
    parts: int | None = None  # how many parts a logged sum had
    effort: float = 1.0  # scales the number of jobs drawn for a prediction. The bootstrap lowers it.

    @property
    def aim(self) -> str:
        """The name of the figure to minimise, such as "mean" or "p99 response"."""
        figure = "mean" if self.quantile is None else f"p{100 * self.quantile:.10g}"
        return f"{figure} response" if self.arrival_rate else figure


@dataclass(frozen=True, eq=False)
class Candidate:
    """A setting, with predictions for its jobs. Times are in seconds.

    A prediction comes from the theory where it has a formula, and otherwise from a sample of drawn jobs. A log can
    overrule it, through the last two fields.
    """

    goal: Goal = field(repr=False)
    worker_times: WorkerTimes = field(repr=False)
    strategy: Strategy
    k: int
    backup: Policy | None = field(default_factory=Immediately)
    chunks: int = 1
    measured: Floats | None = field(default=None, repr=False)  # logged job times that replace the prediction
    stretch: float = 1.0  # multiplies the predicted times, where nearby settings took longer than predicted

    @property
    def setting(self) -> Setting:
        return Setting(self.strategy, self.k, self.backup, self.chunks)

    @property
    def splitting(self) -> bool:
        """Whether this is the job with no redundancy."""
        return self.backup is None if self.strategy is MAP else self.k == self.goal.workers

    @property
    def delayed(self) -> bool:
        return self.backup not in (None, Immediately())

    @property
    def delay(self) -> float:
        return self.backup.seconds if isinstance(self.backup, After) and not self.splitting else 0.0

    @property
    def storage(self) -> float:
        return self.strategy.storage(self.goal.workers, self.k)

    @property
    def size(self) -> float:
        """A task's size. Only a code makes tasks larger: a copy of a part or of an item is as large as it is."""
        return self.storage if self.strategy.kind == "product" else 1.0

    @property
    def survives(self) -> int:
        """How many workers can fail, whichever they are."""
        return self._rule.distance - 1

    @property
    def may_hang(self) -> bool:
        """Whether a job might wait for workers that never finish."""
        return self.measured is None and self.worker_times.silent > self.survives

    @property
    def simulated(self) -> bool:
        """Whether the policy reacts to what it sees, so that only the simulator can follow it."""
        reacts = self.strategy.takes_tolerate or not isinstance(self.backup, Immediately | After)
        return reacts and not self.splitting

    @property
    def _tasks(self) -> int:
        if self.strategy is MAP:
            return self.k if self.splitting else 2 * self.k
        return self.goal.workers

    @cached_property
    def _rule(self) -> Rule:
        if self.strategy.copies:
            return rule(Repetition(self._tasks, self.k))
        return AnyChunks(self._tasks, self.k, self.chunks) if self.chunks > 1 else AnyK(self._tasks, self.k)

    def _jobs_to_draw(self, total_tasks: int, at_least: int, at_most: int) -> int:
        """Enough jobs to hold `total_tasks`. For a quantile, up to eight times that, so that 20 lie beyond it."""
        jobs = min(total_tasks // self._tasks, at_most)
        if self.goal.quantile is not None:
            jobs = max(jobs, min(round(20 / (1 - self.goal.quantile)), 8 * jobs))
        return max(round(self.goal.effort * jobs), at_least)

    @cached_property
    def _sample(self) -> Sample | None:
        """Drawn jobs, or None where the theory has a formula."""
        times, n, k, chunks = self.worker_times, self._tasks, self.k, self.chunks
        copies = self.strategy.copies
        if self.simulated:
            jobs = self._jobs_to_draw(2400, 2, 200)
            if self.strategy.takes_tolerate:
                parts = min(self.goal.parts or _PARTS * n, 4 * _PARTS * n) if self.strategy is SUM else None
                return times.simulated(jobs, n, None, tolerate=n - k, parts=parts)
            code = "repetition" if copies else None
            return times.simulated(jobs, n, self.size, k=k, code=code, backup=self.backup, chunks=chunks)
        beyond_theory = chunks > 1 and (self.delayed or AnyChunks(n, k, chunks).steps > MAX_CHUNK_STEPS)
        if times.factors is None and not beyond_theory:
            return None
        return times.sample(self._jobs_to_draw(36_000, 10, 3000), n, k, self.size, chunks, self.delay, copies)

    @cached_property
    def _job(self) -> JobTime:
        """The distribution of a job's time, before `stretch` and the overhead."""
        if self.measured is not None:
            return JobTime([mixture(self.measured, np.ones(len(self.measured)))])
        times = self.worker_times.times
        if self._sample:
            # Every moment of a sample is finite. The tail index keeps infinite the ones that truly are.
            seconds, tail_index = self._sample.seconds, times.excess.tail_index * self._rule.distance
            return JobTime([mixture(seconds, np.ones(len(seconds)), tail_index)])
        stages = [times.at(self.size * chunk / self.chunks) for chunk in range(1, self.chunks + 1)]
        return JobTime(stages, self._rule, self.delay)

    @property
    def _overhead(self) -> float:
        """What a job takes beyond its tasks. Measured times already hold the latency and the replies."""
        if self.measured is not None:
            return self.goal.overhead
        extra_replies: float = (self.chunks - 1) * self.k
        if self.simulated and self.strategy.takes_tolerate and self._sample:
            extra_replies = max(self._sample.replies - self.goal.workers, 0)
        return self.goal.overhead + self.stretch * (self.goal.latency + extra_replies * _REPLY_SECONDS)

    @property
    def mean(self) -> float:
        return math.inf if self.may_hang else self.stretch * self._job.mean + self._overhead

    @property
    def busy(self) -> float:
        """The workers' total time on one job. It is always predicted, even where the job's time is measured."""
        if self.measured is not None:
            return replace(self, measured=None).busy
        return math.inf if self.may_hang else (self._sample or self._job).busy

    def quantile(self, p: float) -> float:
        return math.inf if self.may_hang else self.stretch * self._job.quantile(p) + self._overhead

    def sf(self, t: Floats) -> Floats:
        """The chance that a job takes longer than t."""
        return self._job.sf((t - self._overhead) / self.stretch)

    @cached_property
    def time(self) -> float:
        """The figure that the goal minimises."""
        p, rate = self.goal.quantile, self.goal.arrival_rate
        if not rate:
            return self.mean if p is None else self.quantile(p)
        if rate * self.mean >= 1:  # the queue grows for ever
            return math.inf
        if p is not None:
            return response_quantile(self.sf, self.mean, rate, p)
        extra = self._overhead
        second_moment = self.stretch**2 * self._job.second_moment + extra * (2 * self.mean - extra)
        return self.mean + mean_wait(self.mean, second_moment, rate)

    def meets_caps(self, max_busy_seconds: float = math.inf) -> bool:
        """Only the cap on busy time needs a prediction, so that is checked last. A map has no k to cap."""
        goal = self.goal
        allowed_k = self.survives >= goal.tolerate and (not goal.ks or self.k in goal.ks)
        return (
            (allowed_k or self.strategy is MAP)
            and self.storage <= (goal.max_storage or math.inf) + 1e-9
            and (max_busy_seconds == math.inf or self.busy <= max_busy_seconds)
        )


def search(
    strategy: Strategy, splitting: Candidate, allows_size: Callable[[float], bool], max_busy_seconds: float
) -> Iterator[Candidate]:
    """The candidates of one strategy that are worth trying, and that meet the goal's caps."""
    goal, times = splitting.goal, splitting.worker_times
    each_k = (Candidate(goal, times, strategy, k) for k in goal.ks or range(1, goal.workers + 1))
    ks = [candidate.k for candidate in each_k if allows_size(candidate.size) and candidate.meets_caps()]
    for k, chunks in strategy.shapes(SearchSpace(splitting.k, ks, goal.tolerate, times)):
        at_once = Candidate(goal, times, strategy, k, chunks=chunks)
        if strategy.delays:
            yield from _with_delays(at_once, max_busy_seconds)
        elif at_once.meets_caps(max_busy_seconds):
            yield at_once


def _with_delays(at_once: Candidate, max_busy_seconds: float) -> Iterator[Candidate]:
    """The same candidate with each of a range of delays, leaving out those that keep the workers too busy."""

    def after(delay: float) -> Candidate:
        return replace(at_once, backup=After(float(f"{delay:.3g}")) if delay else Immediately())

    # A map's backup needs a free worker. With none to spare, there are enough only once half of the tasks have ended.
    crowded = at_once.strategy is MAP and 2 * at_once.k > at_once.goal.workers
    shares = _LATE_SHARES[_LATE_SHARES <= 0.5] if crowded else _LATE_SHARES
    # Each delay is 2% past its quantile, so that where many tasks take the same time, they have all replied.
    late = at_once.worker_times.outlived_by(shares, at_once.size)
    delays = sorted({after(1.02 * time).delay for time in late} - {0})
    if at_once.strategy.copies and not crowded:  # parity with no delay belongs to the strategy "mds"
        delays.insert(0, 0.0)
    too_early = delays[0] if crowded and delays else 0.0
    for candidate in map(after, delays):
        if max_busy_seconds < math.inf and candidate.busy > max_busy_seconds:
            too_early = candidate.delay
            continue
        yield candidate
        if max_busy_seconds < math.inf:
            # This is the first delay within the cap. Waiting only costs time, so bisect for a shorter one.
            for _ in range(5):
                sooner = after((too_early + candidate.delay) / 2)
                if sooner.busy <= max_busy_seconds:
                    candidate = sooner
                else:
                    too_early = sooner.delay
            yield candidate
            max_busy_seconds = math.inf  # longer delays only do less work
