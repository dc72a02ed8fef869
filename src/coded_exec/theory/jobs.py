"""The law of a job's time, and what follows from it."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..codes.layout import layout
from ..errors import real, whole
from ..models.distributions import Distribution, Floats
from ..models.service import ServiceModel
from ..scheduling.policies import After, Immediately, policy
from .decoding import Rule, rule
from .quadrature import Curve, panel_areas, refined
from .queues import Queue
from .tasks import least, task_law

MOST_WORKERS = 10_000_000
MOST_HEDGED_TASKS = 2000


class JobTime:
    """The law of a job's time, with no overhead. `job_time` makes one. An infinite figure is `inf`."""

    def __init__(self, task: Distribution, decoding: Rule, delay: float = 0.0) -> None:
        self._task, self._rule, self._delay = task, decoding, delay

    @cached_property
    def mean(self) -> float:
        return self._integral(self._survival, 1)

    @cached_property
    def second_moment(self) -> float:
        return self._integral(lambda t: 2 * t * self._survival(t), 2)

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
        if not 0 < real("a quantile", p) < 1:
            raise ValueError(f"a quantile must be above 0 and below 1, such as 0.99, not {p}")
        times = self._edges
        for _ in range(12):
            # The slack keeps rounding from stepping over an atom whose probability is exactly p.
            first = min(int((self._survival(times) > (1 - p) * (1 + 1e-12)).sum()), len(times) - 1)
            if not first or self._task.atoms is not None:
                break
            times, first = np.linspace(times[first - 1], times[first], 17), 16
        if self._task.atoms is not None and first:
            middle = (times[first - 1 : first] + times[first]) / 2
            first -= bool(self._survival(middle)[0] <= (1 - p) * (1 + 1e-12))
        return float(times[first])

    def queue(self, arrival_rate: float) -> Queue:
        """The figures of a cluster that serves a Poisson stream of these jobs, one at a time."""
        return Queue.of(self.mean, self.second_moment, self.busy, real("arrival_rate", arrival_rate))

    def __repr__(self) -> str:
        return f"JobTime(mean={self.mean:.6g}, busy={self.busy:.6g})"

    def _tasks(self, t: Floats) -> tuple[Floats, Floats]:
        original = self._task.sf(t)
        return original, self._task.sf(t - self._delay) if self._delay else original

    def _survival(self, t: Floats) -> Floats:
        return self._rule.unfinished(*self._tasks(t))

    @cached_property
    def _edges(self) -> Floats:
        """Times between which the survival is smooth, or for discrete times constant."""
        task, delay = self._task, self._delay
        if (atoms := task.atoms) is not None:
            return np.unique(np.concatenate([[0, delay], atoms, atoms + delay]))
        floor = least(task)
        with np.errstate(over="ignore"):
            median, rare, rarest = task.isf(np.array([0.5, 1e-22, 1e-200]))
        # A power tail is followed until it is pure, since the rest is added in closed form.
        top = rarest if task.tail_index == math.inf else max(rare, 1e14 * (median + delay))
        top = min(top, 1e100 * median, 1e150)
        if task.sf(top) > 1e-12:
            raise ValueError(
                "these times span more than float64 can hold. Use a lighter tail or another unit."
            )
        steps = top / 4.0 ** np.arange(math.log(top / median, 4) + 60)  # geometric, since a cusp may be at 0
        edges = np.concatenate([[0, floor, delay, delay + floor], floor + steps, delay + floor + steps])
        return refined(self._survival, np.unique(edges))

    def _integral(self, curve: Curve, order: int) -> float:
        """The integral over all times of a curve that falls as t^(order − 1) times the survival."""
        decay = self._task.tail_index * self._rule.distance - order
        if decay <= 1e-12:
            return math.inf
        edges = self._edges
        body = panel_areas(curve, edges, 16 if self._task.atoms is None else 1).sum()
        return float(body + curve(edges[-1:])[0] * edges[-1] / decay)


def job_time(model: ServiceModel, n: int, k: int, code: Any = None, backup: Any = None) -> JobTime:
    """The law of the time of a job cut into k tasks and coded onto n workers.

    `code` is as for `Cluster.encode`, and `backup` is `Immediately()` or `After(t)`, with t in the model's unit.

    >>> job = job_time(ServiceModel(Exponential(1), "data"), n=2, k=1)
    >>> round(job.mean, 9), round(job.busy, 9), round(job.quantile(0.99), 3)
    (0.5, 1.0, 2.303)
    """
    check_model(model)
    chosen = layout(code, whole("the number of workers", n, 1, MOST_WORKERS), k)
    start = policy(backup)
    if not isinstance(start, Immediately | After):
        raise ValueError(f"theory has no formula for {start}. Use After(t), or simulate() it.")
    delay = start.seconds if isinstance(start, After) else 0.0
    if delay and chosen.mds and min(k, n - k) > MOST_HEDGED_TASKS:
        raise ValueError(
            f"theory of a delayed MDS code needs k or n − k to be at most {MOST_HEDGED_TASKS:,}. Use simulate()."
        )
    return JobTime(task_law(model, chosen.size), rule(chosen), delay)


def expected_time(model: ServiceModel, n: int, k: int, code: Any = None, backup: Any = None) -> float:
    """The mean of `job_time`. For an MDS code started at once, that of the k-th smallest of n task times."""
    return job_time(model, n, k, code, backup).mean


def check_model(model: Any) -> None:
    if not isinstance(model, ServiceModel):
        raise TypeError(f"theory needs a ServiceModel, such as ServiceModel(Exponential(5)), not {model!r}")
