"""The distribution of a job's time, and what follows from it."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ..codes.layout import LinearCode, layout
from ..errors import checked_float, checked_int
from ..models.distributions import Distribution, Floats
from ..models.service import ServiceModel
from ..scheduling.policies import After, Immediately, Policy, policy
from .quadrature import Curve, panel_areas, refined
from .queues import Queue
from .rules import AnyK, Rule, rule
from .tasks import minimum, task_distribution

MAX_WORKERS = 10_000_000
_ONE_TASK = AnyK(1, 1)


class JobTime:
    """The distribution of a job's time, with no overhead. `job_time` makes one. An infinite figure is `inf`."""

    def __init__(
        self, stages: Sequence[Distribution], decoding: Rule = _ONE_TASK, delay: float = 0.0
    ) -> None:
        """`stages` are the distributions of the times at which a task ends each of its chunks.

        `decoding` says which results end the job, and `delay` is when the redundant tasks start.
        """
        self._stages, self._task, self._rule, self._delay = stages, stages[-1], decoding, delay

    @cached_property
    def mean(self) -> float:
        return self._moment(1)

    @cached_property
    def second_moment(self) -> float:
        return self._moment(2)

    @cached_property
    def busy(self) -> float:
        """The mean of the workers' total busy time. A task is stopped once it is no longer needed."""

        def running(t: Floats) -> Floats:
            originals, others = self._rule.running(*self._tasks(t))
            return originals + others * (t >= self._delay)

        return self._integral(running, 1)

    def sf(self, t: ArrayLike) -> Floats:
        """The chance that a job takes longer than t."""
        return self._survival(np.ravel(t).astype(float)).reshape(np.shape(t))[()]

    def quantile(self, p: float) -> float:
        """The least time within which a share p of the jobs ends."""
        if not 0 < checked_float("a quantile", p) < 1:
            raise ValueError(f"a quantile must be above 0 and below 1, such as 0.99, not {p}")
        edges = self._edges
        if self._task.atoms is not None:
            # The slack keeps rounding from stepping over an atom whose probability is exactly p.
            return float(edges[(self._steps > (1 - p) * (1 + 1e-12)).sum()])
        for _ in range(13):  # each round narrows the interval 16 times, so these reach float64's precision
            first = np.clip((self._survival(edges) > 1 - p).sum(), 1, len(edges) - 1)
            edges = np.linspace(edges[first - 1], edges[first], 17)
        return float(edges[-1])

    def queue(self, arrival_rate: float) -> Queue:
        """The figures of a cluster that serves a Poisson stream of these jobs, one at a time."""
        return Queue.of(self.mean, self.second_moment, self.busy, checked_float("arrival_rate", arrival_rate))

    def __repr__(self) -> str:
        return f"JobTime(mean={self.mean:.6g}, busy={self.busy:.6g})"

    def _tasks(self, t: Floats) -> tuple[Floats, Floats]:
        """The chances that an original task, and that a redundant one, has not ended by t."""
        original = np.array([stage.sf(t) for stage in self._stages]) if self._stages[1:] else self._task.sf(t)
        return original, self._task.sf(t - self._delay) if self._delay else original

    def _survival(self, t: Floats) -> Floats:
        return self._rule.unfinished(*self._tasks(t))

    @cached_property
    def _edges(self) -> Floats:
        """Times between which the survival is smooth, or for discrete times constant."""
        task, delay = self._task, self._delay
        if task.atoms is not None:
            kinks, steps = np.hstack([stage.atoms for stage in self._stages]), np.zeros(1)  # type: ignore[misc]
        else:
            with np.errstate(over="ignore"):
                median, rare, rarest = task.isf(np.array([0.5, 1e-22, 1e-200]))
            # A power tail is followed until shifts no longer matter. `_integral` adds the rest in closed form.
            top = rarest if task.tail_index == math.inf else max(rare, 1e14 * (median + delay))
            top = min(top, 1e100 * median, 1e150)
            if not top or task.sf(top) > 1e-12:
                raise ValueError("these times span more than float64 can hold. Use a lighter tail.")
            kinks = np.array([minimum(stage) for stage in self._stages])
            # The survival may be infinitely steep just after a task's least time, so the panels shrink towards it.
            steps = np.append(0, top / 4.0 ** np.arange(math.log(top / median, 4) + 60))
        edges = np.union1d([0, delay], np.add.outer(np.append(kinks, kinks + delay), steps))
        return refined(self._survival, edges) if task.atoms is None else edges

    @cached_property
    def _steps(self) -> Floats:
        """For discrete times, the survival between each edge and the next."""
        return self._survival((self._edges[:-1] + self._edges[1:]) / 2)

    def _moment(self, order: int) -> float:
        if self._task.atoms is not None and self._task.tail_index * self._rule.distance > order:
            return float(self._steps @ np.diff(self._edges**order))
        return self._integral(lambda t: order * t ** (order - 1) * self._survival(t), order)

    def _integral(self, curve: Curve, order: int) -> float:
        """The integral over all times of a curve that falls as t^(order − 1) times the survival."""
        # A job outlasts t only if `distance` of its tasks do, so its tail index is that multiple of a task's.
        decay = self._task.tail_index * self._rule.distance - order
        if decay <= 1e-12:
            return math.inf
        edges = self._edges
        body = panel_areas(curve, edges, 16 if self._task.atoms is None else 1).sum()
        return float(body + curve(edges[-1:])[0] * edges[-1] / decay)


def job_time(
    model: ServiceModel,
    n: int,
    k: int,
    code: str | LinearCode | None = None,
    backup: Policy | None = None,
    chunks: int = 1,
) -> JobTime:
    """The distribution of the time of a job cut into k tasks and coded onto n workers.

    `code` and `chunks` are as for `Cluster.encode`. `backup` is `Immediately()` or `After(t)`, with t in the
    model's unit.

    >>> from coded_exec import Exponential, ServiceModel, job_time
    >>> job = job_time(ServiceModel(Exponential(1), "data"), n=2, k=1)
    >>> round(job.mean, 9), round(job.busy, 9), round(job.quantile(0.99), 3)
    (0.5, 1.0, 2.303)
    """
    check_model(model)
    chosen = layout(code, checked_int("the number of workers", n, 1, MAX_WORKERS), k, chunks)
    start = policy(backup)
    if not isinstance(start, Immediately | After):
        raise ValueError(f"theory has no formula for {start}. Use After(t), or simulate() it.")
    delay = start.seconds if isinstance(start, After) and k < n else 0.0
    if chunks > 1 and not model.allows(chosen.size / chunks):
        raise ValueError("theory needs each chunk of an additive task to be whole units. Use simulate().")
    decoding = rule(chosen, delayed=delay > 0)
    stages = [task_distribution(model, n * chunk / (k * chunks)) for chunk in range(1, chunks + 1)]
    return JobTime(stages, decoding, delay)


def expected_time(
    model: ServiceModel,
    n: int,
    k: int,
    code: str | LinearCode | None = None,
    backup: Policy | None = None,
    chunks: int = 1,
) -> float:
    """The mean of `job_time`. By default, that of the k-th smallest of n task times."""
    return job_time(model, n, k, code, backup, chunks).mean


def check_model(model: object) -> None:
    if not isinstance(model, ServiceModel):
        raise TypeError(f"theory needs a ServiceModel, such as ServiceModel(Exponential(5)), not {model!r}")
