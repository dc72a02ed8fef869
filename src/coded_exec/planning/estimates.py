"""The law that a plan rests on: the best good fit, or else the measured times themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..models.service import SCALINGS
from .differences import Differences, of_items, of_workers
from .families import Parametric
from .fitting import Fit, fits, refit, task_times
from .lifetables import LifeTable, life_tables
from .task_times import TaskTimes, mixture
from .timings import Timings
from .worker_times import Crew

# A difference in score below this is not evidence.
_CLOSE = 6.0


@dataclass(frozen=True, eq=False)
class Estimate:
    """The fits under one scaling, the best first."""

    tables: Sequence[LifeTable]
    fits: Sequence[Fit]
    differences: Differences | None = None

    @property
    def scaling(self) -> str:
        return self.fits[0].model.scaling

    @cached_property
    def fit(self) -> Fit:
        """The fit in use. If it is not good, it only completes a tail that censoring hid."""
        close = (fit for fit in self.fits if fit.good and fit.score < self.fits[0].score + _CLOSE)
        return next(close, self.fits[0])

    @property
    def parametric(self) -> bool:
        # Measured times can be summed into tasks of every size only if they are those of one unit.
        return self.fit.good or (self.scaling == "additive" and self.tables[0].size != 1)

    @property
    def family(self) -> str:
        return self.fit.model.family if self.parametric else "empirical"

    @cached_property
    def times(self) -> TaskTimes:
        return task_times(self.fit.model) if self.parametric else _empirical(self.tables, self.fit.model)

    @cached_property
    def crew(self) -> Crew:
        return self._crew(self.times, self.fit.model, None)

    def _crew(self, times: TaskTimes, model: Parametric, rng: np.random.Generator | None) -> Crew:
        if (found := self.differences) is None:
            return Crew(times)
        own = {
            name: _empirical([table.resampled(rng) if rng else table for table in tables], model)
            for name, tables in found.own.items()
            if tables and (self.scaling != "additive" or tables[0].size == 1)
        }
        factors = found.factors * np.exp(rng.normal(0, found.errors)) if rng else found.factors
        places = {i: own[name] for i, name in enumerate(found.names) if name in own}
        return Crew(times, factors, places, found.items)

    def allows(self, size: float) -> bool:
        """A sum of whole draws says nothing of a fraction of one. An approximate law is interpolated instead."""
        summed = self.scaling == "additive" and self.fit.model.family != "exponential"
        return not (summed and self.fit.plausible and not self.differences) or size == int(size)

    def resampled(self, rng: np.random.Generator) -> Crew:
        """The same estimate from a bootstrap's replicate of the times."""
        tables, model = [table.resampled(rng) for table in self.tables], self.fit.model
        if self.parametric or tables[0].survival[-1]:
            model = refit(model, tables)
        return self._crew(task_times(model) if self.parametric else _empirical(tables, model), model, rng)


def estimates(timings: Timings, scaling: str | None) -> list[Estimate]:
    """An estimate under each scaling that the times leave possible. Where they cannot choose, server is first."""
    differences = of_items(timings) if timings.items else of_workers(timings)
    tables, names = (
        life_tables(differences.common if differences else timings),
        [scaling] if scaling else SCALINGS,
    )
    found = [Estimate(tables, fits(tables, name, timings.n), differences) for name in names]
    if len(tables) == 1 or all(table.times[-1] <= 1.01 * table.times[0] for table in tables):
        return found
    best = min((estimate.fits[0] for estimate in found), key=lambda fit: fit.score)
    # Where even the best model misfits, differences between models count for less.
    lead = {e: (e.fits[0].score - best.score) / max(best.misfit, 1) ** 0.5 for e in found}
    return sorted((e for e in found if lead[e] < _CLOSE), key=lambda e: lead[e] if lead[e] > 2 else 0)


def _empirical(tables: Sequence[LifeTable], model: Parametric) -> TaskTimes:
    """The Kaplan–Meier laws of the least censored sizes, brought to size 1 and pooled."""
    fixed, per_unit = _line(tables, model)
    pool = [table for table in tables if abs(table.censored - tables[0].censored) <= 0.05]
    values, masses, index = [], [], np.inf
    for table in pool[:1] if model.scaling == "additive" else pool:
        times, survival = table.times, table.survival
        if survival[-1]:
            tail = task_times(model).at(table.size)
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
    return TaskTimes(
        mixture(np.concatenate(values), np.concatenate(masses), index), model.scaling, fixed, per_unit
    )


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
