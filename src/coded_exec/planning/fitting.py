"""Maximum likelihood for each family and scaling, and how well each fits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special

from ..models.distributions import Floats
from .families import SHAPES, Parametric
from .lifetables import LifeTable

MAX_FITTED_TERMS = 64  # the largest size for which an additive fit sums excesses by convolution
# A fit is good only within all of these limits.
MIN_FINISHED = 20  # tasks
MIN_P_VALUE = 0.01
MAX_TAIL_ERROR = 0.15
MAX_JITTER = 0.02  # with more blur, the bi-modal family is only imitating a continuous distribution


@dataclass(frozen=True)
class Fit:
    """A fitted model, and how well it fits."""

    model: Parametric
    score: float  # the Bayesian information criterion, of which less is better
    misfit: float  # the deviance for each degree of freedom, which is near 1 for the true model
    p_value: float  # of the deviance
    tail_error: float  # the relative error in the mean of the slowest of n tasks, up to the longest time seen
    enough: bool  # whether enough tasks finished to judge it

    @property
    def plausible(self) -> bool:
        return self.enough and self.p_value >= MIN_P_VALUE and self.model.jitter <= MAX_JITTER

    @property
    def good(self) -> bool:
        return self.plausible and abs(self.tail_error) <= MAX_TAIL_ERROR


def fits(tables: Sequence[LifeTable], scaling: str, workers: int) -> list[Fit]:
    """A fit of each family, the best first. Only exponential times can be summed a fractional number of times."""
    whole = all(table.size == int(table.size) <= MAX_FITTED_TERMS for table in tables)
    families = [name for name in SHAPES if whole or scaling != "additive" or name == "exponential"]
    found = []
    for family in families:
        start = min(_starts(tables, family, scaling), key=lambda model: _deviance(model, tables))
        found.append(_judged(refit(start, tables), tables, workers))
    return sorted(found, key=lambda fit: fit.score)


def _residuals(model: Parametric, tables: Sequence[LifeTable]) -> Floats:
    return np.concatenate([table.residuals(model.sf(table.edges, table.size)) for table in tables])


def _deviance(model: Parametric, tables: Sequence[LifeTable]) -> float:
    return float((_residuals(model, tables) ** 2).sum())


def refit(start: Parametric, tables: Sequence[LifeTable]) -> Parametric:
    """The likeliest parameters near `start`. One size cannot show a fixed part, so there it stays as it is."""
    unit = float(tables[0].quantile(0.5)) or float(max(table.times[-1] for table in tables)) or 1.0
    low, high, _ = SHAPES[start.family]
    held = int(len(tables) == 1)  # 1 if the first parameter, the fixed part, is kept from the optimiser

    def model(free: Floats) -> Parametric:
        # The two times are offset by 1. The optimiser's first step is as long as this vector, and must not be tiny.
        fixed, per_unit, scale, *shape = [1.0] * held + free.tolist()
        times = (fixed - 1) * unit, (per_unit - 1) * unit, start.scale * math.exp(scale)
        return Parametric(start.family, start.scaling, *times, tuple(shape))

    bounds = np.array([[1, 1, -20, *low], [np.inf, np.inf, 20, *high]])[:, held:]
    first = np.clip([1 + start.fixed / unit, 1 + start.per_unit / unit, 0, *start.shape][held:], *bounds)
    if not any(len(table.edges) for table in tables):
        return start
    best = optimize.least_squares(
        lambda free: _residuals(model(free), tables),
        first,
        bounds=bounds,
        x_scale="jac",
        diff_step=1e-7,
        ftol=1e-3,
        max_nfev=25,
    )
    return model(best.x)


def _starts(tables: Sequence[LifeTable], family: str, scaling: str) -> Iterator[Parametric]:
    """Rough models to start a fit from. The likelihood has several maxima, so the best of many is taken."""
    base = tables[0]
    growth = 1 if scaling == "data" else base.size
    for fixed, per_unit in _floors(tables, family):
        start = fixed + base.size * per_unit
        least = 1e-4 * (float(base.times[-1]) or 1.0)
        if family != "bimodal":
            # The scale is set so that the model matches one measured quantile.
            share = 0.7 * (1 - base.survival[-1])
            excess = max(float(base.quantile(share)) - start, least)
            for shape in SHAPES[family][2]:
                one = Parametric(family, scaling, fixed, per_unit, 1.0, tuple(shape))
                terms = base.size if scaling == "additive" else 1
                standard = float(one.excess.isf(np.array(1 - share))) if terms == 1 else 1 - (1 - share) / 2
                yield replace(one, scale=excess / growth / max(standard, 1e-9))
            continue
        for share, slow in _modes(base):
            each = share ** (1 / base.size) if scaling == "additive" else share
            odds = float(np.clip(special.logit(1 - each), -9, 9))
            for gap in {max(slow - start, least) / parts for parts in (1, growth)}:
                for jitter in 2e-4, 0.01, 0.1:
                    yield Parametric(family, scaling, fixed, per_unit, gap, (odds, math.log(jitter)))


def _modes(table: LifeTable) -> Iterator[tuple[float, float]]:
    """Guesses at the share of fast tasks, and at the slow time."""
    seen = np.flatnonzero(table.finished)
    yield 1 - table.survival[-1], 2 * float(table.times[-1])  # every slow task was stopped
    if len(seen) > 1:
        # The two modes probably lie on either side of one of the widest gaps between times.
        ratios = np.diff(np.log(table.times[seen] + 1e-3 * table.times[seen[-1]]))
        for split in np.argsort(ratios)[-2:]:
            share = 1 - table.survival[seen[split]]
            yield share, float(table.quantile((share + 1 - table.survival[-1]) / 2))
            yield share, float(table.times[seen[split + 1]])


def _floors(tables: Sequence[LifeTable], family: str) -> Iterator[tuple[float, float]]:
    """Guesses at `fixed` and `per_unit`, from the fastest tasks of the two smallest sizes."""
    smallest = sorted(tables, key=lambda table: table.size)[:2]
    for share in (1e-9, 0.03, 0.25) if family == "bimodal" else (1e-9,):
        for shrink in (1.0,) if family == "bimodal" else (0.995, 0.9, 0.5):
            (size, floor), *others = [(t.size, shrink * float(t.quantile(share))) for t in smallest]
            yield 0.0, floor / size
            for other, other_floor in others:
                slope = min(max((other_floor - floor) / (other - size), 0), floor / size)
                yield max(floor - slope * size, 0), slope


def _judged(model: Parametric, tables: Sequence[LifeTable], workers: int) -> Fit:
    """Scores a model. The tail is compared at the best observed size."""
    deviance = _deviance(model, tables)
    parameters = 2 + (len(tables) > 1) + len(model.shape)
    finished = sum(table.finished.sum() for table in tables)
    freedom = max(sum(table.bins for table in tables) - parameters, 1)
    base = tables[0]
    times = np.append(0, base.times[np.unique(np.linspace(0, len(base.times) - 1, 2000).astype(int))])
    grid = np.union1d(times, np.geomspace(times[-1] * 1e-3 + 1e-300, times[-1] + 1e-300, 300))
    middles = (grid[:-1] + grid[1:]) / 2
    seen = np.append(1, base.survival)[np.searchsorted(base.times, middles)]
    # The mean of the slowest of n tasks is the integral of 1 − (1 − survival)ⁿ.
    curves = model.sf(middles, base.size), seen
    fitted, measured = ((1 - (1 - survival) ** workers) @ np.diff(grid) for survival in curves)
    return Fit(
        model,
        score=deviance + parameters * math.log(finished),
        misfit=deviance / freedom,
        p_value=float(special.chdtrc(freedom, deviance)),
        tail_error=float(fitted / measured - 1) if measured else 0.0,
        enough=bool(finished >= MIN_FINISHED),
    )
