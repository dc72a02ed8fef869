"""The distribution that a plan rests on: the best good fit, or else the measured times themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..models.service import SCALINGS
from .differences import Differences, of_items, of_workers
from .families import Parametric
from .fitting import Fit, fits, refit
from .lifetables import LifeTable, life_tables
from .task_times import TaskTimes, mixture
from .timings import Timings
from .worker_times import WorkerTimes

_CLOSE = 6.0  # two fits whose scores differ by less than this cannot be told apart


@dataclass(frozen=True, eq=False)
class Estimate:
    """What the measured times say, under one scaling."""

    tables: Sequence[LifeTable]  # one for each task size, the best observed first
    fits: Sequence[Fit]  # one for each family, the best first
    differences: Differences | None = None  # None if the workers, or a map's items, are alike
    # Whether to use only the exponential fit, as the best fit's tail allowed no plan.
    light_tail: bool = False

    @property
    def scaling(self) -> str:
        return self.fits[0].model.scaling

    @cached_property
    def fit(self) -> Fit:
        """The fit in use. If it is not good, it only completes a tail that censoring hid."""
        if self.light_tail:
            return next(fit for fit in self.fits if fit.model.family == "exponential")
        close = (fit for fit in self.fits if fit.good and fit.score < self.fits[0].score + _CLOSE)
        return next(close, self.fits[0])

    @property
    def parametric(self) -> bool:
        """Whether the plan uses the fit, and not the measured times themselves."""
        # Measured times can be summed into tasks of every size only if they are those of one unit.
        return self.fit.good or (self.scaling == "additive" and self.tables[0].size != 1)

    @property
    def family(self) -> str:
        return self.fit.model.family if self.parametric else "empirical"

    @cached_property
    def times(self) -> TaskTimes:
        return self._times(self.tables, self.fit.model)

    def _times(self, tables: Sequence[LifeTable], model: Parametric) -> TaskTimes:
        return model.task_times if self.parametric else _empirical(tables, model)

    @cached_property
    def worker_times(self) -> WorkerTimes:
        return self._worker_times(self.times, self.fit.model, None)

    def _worker_times(
        self, times: TaskTimes, model: Parametric, rng: np.random.Generator | None
    ) -> WorkerTimes:
        """Adds the workers' differences to the common times. With `rng` they are resampled, for the bootstrap."""
        if (found := self.differences) is None:
            return WorkerTimes(times)
        own = {
            name: _empirical([table.resampled(rng) if rng else table for table in tables], model)
            for name, tables in found.own.items()
            if tables and (self.scaling != "additive" or tables[0].size == 1)
        }
        factors = found.factors * np.exp(rng.normal(0, found.errors)) if rng else found.factors
        places = {i: own[name] for i, name in enumerate(found.names) if name in own}
        return WorkerTimes(times, factors, places, found.items)

    def allows(self, size: float) -> bool:
        """Whether times can be predicted for tasks of this size.

        If they truly are sums of whole draws, a fraction of a draw means nothing. If the additive model is only
        an approximation anyway, sizes in between are interpolated.
        """
        summed = self.scaling == "additive" and self.fit.model.family != "exponential"
        return not (summed and self.fit.plausible and not self.differences) or size == int(size)

    def resampled(self, rng: np.random.Generator) -> WorkerTimes:
        """The workers' times, estimated again from one bootstrap replicate of the measurements."""
        tables, model = [table.resampled(rng) for table in self.tables], self.fit.model
        if self.parametric or tables[0].survival[-1]:
            model = refit(model, tables)
        return self._worker_times(self._times(tables, model), model, rng)


def estimates(timings: Timings, scaling: str | None) -> list[Estimate]:
    """An estimate under each scaling that the times leave possible. Where they cannot choose, server is first."""
    differences = of_items(timings) if timings.items else of_workers(timings)
    tables = life_tables(differences.common if differences else timings)
    scalings = [scaling] if scaling else SCALINGS
    found = [Estimate(tables, fits(tables, name, timings.n), differences) for name in scalings]
    # One size cannot tell the scalings apart, and nor can times that hardly vary.
    if len(tables) == 1 or all(table.times[-1] <= 1.01 * table.times[0] for table in tables):
        return found
    best = min((estimate.fits[0] for estimate in found), key=lambda fit: fit.score)
    # Where even the best model misfits, differences between models count for less.
    behind = {e: (e.fits[0].score - best.score) / max(best.misfit, 1) ** 0.5 for e in found}
    # Those within 2 of the best count as tied with it, and so keep their order.
    return sorted((e for e in found if behind[e] < _CLOSE), key=lambda e: behind[e] if behind[e] > 2 else 0)


def _empirical(tables: Sequence[LifeTable], model: Parametric) -> TaskTimes:
    """The Kaplan–Meier curves of the least censored sizes, brought to size 1 and pooled."""
    fixed, per_unit = _line(tables, model)
    pool = [table for table in tables if abs(table.censored - tables[0].censored) <= 0.05]
    values, masses, index = [], [], np.inf
    for table in pool[:1] if model.scaling == "additive" else pool:
        times, survival = table.times, table.survival
        if survival[-1]:  # the slowest tasks were all stopped, so the model supplies their times
            tail = model.task_times.at(table.size)
            assert tail.atoms is not None
            beyond = tail.atoms[tail.atoms > times[-1]]
            hidden = tail.sf(beyond) / tail.sf(times[-1]) if len(beyond) and tail.sf(times[-1]) else None
            if hidden is None:
                survival = np.append(survival[:-1], 0)
            else:
                times, survival = np.append(times, beyond), np.append(survival, survival[-1] * hidden)
                index = tail.tail_index
        excess = np.maximum(times - fixed - table.size * per_unit, 0)
        values.append(excess / table.size if model.scaling == "server" else excess)
        masses.append(-np.diff(survival, prepend=1) * table.count)
    pooled = mixture(np.concatenate(values), np.concatenate(masses), index)
    return TaskTimes(pooled, model.scaling, fixed, per_unit)


def _line(tables: Sequence[LifeTable], model: Parametric) -> tuple[float, float]:
    """`fixed` and `per_unit` from how the low quantiles move with size, without trusting a model that misfits."""
    sizes = np.array([table.size for table in tables])
    fastest = float(tables[0].quantile(1e-9))
    if len(tables) == 1:
        return 0.0, fastest / sizes[0]
    if model.scaling == "additive":
        return min(model.fixed, fastest), 0.0
    shares = np.linspace(0.1, 0.7, 7) * min(1 - table.survival[-1] for table in tables)
    slope, intercept = np.median(np.polyfit(sizes, [table.quantile(shares) for table in tables], 1), axis=1)
    usual = float(tables[0].quantile(shares[3]))
    if model.scaling == "server":
        return float(np.clip(intercept, 0, usual)), 0.0
    return 0.0, float(np.clip(slope, 0, usual / sizes[0]))
