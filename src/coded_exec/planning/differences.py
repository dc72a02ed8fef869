"""Models workers, or a map's items, whose times differ in every job.

Each gets a factor on one common distribution, so that all of them inform its tail. A worker whose times have another
shape, such as one that pauses, gets a distribution of its own. This serves the predictions. Which workers a warning
names as slow is decided in `slow_workers`.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..models.distributions import Floats
from .grouping import Ints, Mask, first_rows, group_numbers, group_quantiles, rounded
from .lifetables import LifeTable, lateness, life_tables, tied_tasks
from .timings import Timings

_FALSE_ALARM = 0.01  # a bound on the chance that any of a set of equal workers is singled out
_MIN_DIFFERENCE = 0.1  # in the logarithm of a time, so about 10%. Smaller differences are not modelled.
# The exponents at which Chernoff's bound is tried.
_TILTS = np.outer([1, -1], np.geomspace(0.02, 40, 30)).ravel()


@dataclass(frozen=True, eq=False)
class Differences:
    """The first three fields have an entry for each worker to plan for, or for each of a map's last items."""

    names: list[int | str]
    factors: Floats  # each one's time over the usual time. It is infinite for a worker that never finished.
    errors: Floats  # the standard errors of the factors' logarithms
    common: Timings  # the times that follow the common distribution, divided by their factors
    own: dict[int | str, list[LifeTable]]  # likewise the times of each worker that has its own distribution
    items: bool = False  # whether these are a map's items, and not workers

    @property
    def by_name(self) -> dict[int | str, float]:
        return dict(zip(self.names, self.factors.tolist(), strict=True))

    @property
    def silent(self) -> list[int | str]:
        """The workers that never finished a task."""
        return [name for name, factor in self.by_name.items() if factor == np.inf]


def of_workers(timings: Timings) -> Differences | None:
    """None if the workers are alike, or if more than n were measured, since n of those are then a random pick."""
    if timings.workers is None:
        return None
    # A log also shows the workers that never started a task.
    logged = min(timings.records[-1].n, timings.n + 1) if timings.records else 0
    if logged and timings.workers.max() >= logged:  # Some were missing, so the workers are not 0 to n − 1.
        logged = 0
    names = np.union1d(timings.workers, np.arange(logged)) if logged else np.unique(timings.workers)
    if not 1 < len(names) <= timings.n:
        return None
    who, count = np.searchsorted(names, timings.workers), len(names)
    stopped = timings.stopped & ~tied_tasks(timings)
    # A worker's chunks give two rows in one job. They share their luck, so the tests count only the first.
    once = np.arange(len(who)) if timings.jobs is None else first_rows(timings.jobs, who)
    late = lateness(timings, stopped)
    factors, errors = np.ones(count), np.zeros(count)
    if (unusual := _unusual(late[once], who[once], timings.sizes[once], count)).any():
        factors, errors = _factors(timings, who, count)
        if np.ptp(np.log(factors)) < _MIN_DIFFERENCE:
            factors = np.ones(count)
        factors[unusual & (np.bincount(who, ~timings.stopped, count) == 0)] = np.inf
    evened = replace(timings, seconds=timings.seconds / factors[who])
    odd = _oddly_spread(evened, who, once, count) & (factors < np.inf)
    usual = (factors < np.inf) & ~odd
    if not (usual[who] & ~timings.stopped).any() or (usual.all() and (factors == 1).all()):
        return None
    own = {names[i].item(): life_tables(evened.only(who == i)) for i in np.flatnonzero(odd)}
    # A plan for more workers than were measured keeps their proportions.
    places = np.arange(timings.n) * count // timings.n
    return Differences(names[places].tolist(), factors[places], errors[places], evened.only(usual[who]), own)


def _unusual(scores: Floats, who: Ints, sizes: Floats | Ints, count: int) -> Mask:
    """The workers whose sum of scores is too high or too low for a random pick of tasks, by Chernoff's bound."""
    scores = scores.round(2)
    bounds = -np.outer(np.bincount(who, scores, count), _TILTS)
    for size in np.unique(sizes):
        values, repeats = np.unique(scores[sizes == size], return_counts=True)
        generating = np.logaddexp.reduce(np.outer(_TILTS, values) + np.log(repeats / repeats.sum()), axis=1)
        bounds += np.outer(np.bincount(who[sizes == size], minlength=count), generating)
    return bounds.min(axis=1) < np.log(_FALSE_ALARM / count)


def _factors(timings: Timings, who: Ints, count: int) -> tuple[Floats, Floats]:
    """Each worker's factor, and the standard error of its logarithm.

    As in a Q–Q plot, each finished task is compared with the task at the same quantile of the pooled times. The pool
    is corrected by the factors found so far, in three rounds. A factor within two standard errors of 1 becomes 1.
    """
    logs, stopped, size = timings.log_seconds, timings.stopped, group_numbers(timings.sizes)
    levels = _hazards(logs, stopped, size * count + who)
    # The first pool holds only the worker that finished most tasks, since a mix of unequal workers is no yardstick.
    known, shifts = np.arange(count) == np.bincount(who, ~stopped).argmax(), np.zeros(count)
    for _ in range(3):
        gaps = np.full(len(logs), np.nan)
        for here in (size == each for each in range(size.max() + 1)):
            pool = here & known[who]
            times, done = (logs - shifts[who])[pool], ~stopped[pool]
            if done.any():
                hazards = np.sort(_hazards(times, ~done, np.zeros(len(times), int))[done])
                yardstick = np.append(np.sort(times[done]), np.nan)
                gaps[here] = logs[here] - yardstick[np.searchsorted(hazards, levels[here] - 1e-9)]
        seen = ~stopped & ~np.isnan(gaps)
        shifts = group_quantiles(gaps[seen], who[seen], count, 0.5)
        counts = np.bincount(who[seen], minlength=count)
        known = counts > 0
    residuals = (logs - shifts[who])[seen]
    residuals -= group_quantiles(residuals, size[seen], size.max() + 1, 0.5)[size[seen]]
    errors = 2 * np.median(np.abs(residuals)) / np.sqrt(np.maximum(counts, 1))
    shifts -= np.quantile(shifts[known], 0.5, method="lower")
    return rounded(np.exp(np.where(known & (np.abs(shifts) > 2 * errors), shifts, 0)), 12), errors


def _hazards(times: Floats, stopped: Mask, groups: Ints) -> Floats:
    """The Nelson–Aalen cumulative hazard of each task, within its group."""
    order = np.lexsort((stopped, times, groups))
    ends, counts = np.cumsum(np.bincount(groups))[groups[order]], np.bincount(groups)[groups[order]]
    sums = np.append(0, np.cumsum(~stopped[order] / (ends - np.arange(len(times)))))
    hazards = np.empty(len(times))
    hazards[order] = sums[1:] - sums[ends - counts]
    return hazards


def _oddly_spread(evened: Timings, who: Ints, once: Ints, count: int) -> Mask:
    """The workers whose times are spread more or less than is usual, judged at the sizes that were seldom stopped."""
    sizes, size = np.unique(evened.sizes, return_inverse=True)
    complete = np.bincount(size, evened.stopped) < 0.02 * np.bincount(size)
    rows = once[complete[size[once]] & ~evened.stopped[once]]
    if not len(rows):
        return np.zeros(count, bool)
    logs = evened.log_seconds[rows]
    spread = np.abs(logs - group_quantiles(logs, size[rows], len(sizes), 0.5)[size[rows]]).clip(0, 3)
    counts = np.bincount(who[rows], minlength=count)
    means = np.bincount(who[rows], spread, count) / np.maximum(counts, 1)
    matters = np.abs(means - np.quantile(means[counts > 0], 0.5, method="lower")) > _MIN_DIFFERENCE
    return _unusual(spread, who[rows], size[rows], count) & matters


def of_items(timings: Timings) -> Differences | None:
    """None unless an item that was slow in one attempt is slow in others too: in other calls, or as a backup."""
    assert timings.numbers is not None and timings.items is not None and timings.jobs is not None
    names, item = np.unique(timings.numbers, return_inverse=True)
    logs, done = timings.log_seconds, ~timings.stopped
    typical = np.median(logs[done])
    # An attempt that was stopped early says nothing. One that had run 1.5 times the typical time was slow.
    telling = done | (logs > typical + 0.4)
    if not _repeats(logs[telling], item[telling]):
        return None
    # Bad luck only adds time, so an item's true time is among its shortest. A lone attempt may have been unlucky.
    shifts = group_quantiles(logs[done] - typical, item[done], len(names), 0.25)
    shifts[np.bincount(item[telling], minlength=len(names)) < 2] = 0
    factors = np.exp(shifts - np.median(shifts))
    if np.ptp(shifts) < 2 * _MIN_DIFFERENCE:
        return None
    call = max(i for i, record in enumerate(timings.records) if len(record.started) == timings.items)
    last = np.unique(item[timings.jobs == call])[-timings.n :]
    evened = replace(timings, seconds=timings.seconds / factors[item])
    return Differences(names[last].tolist(), factors[last], np.zeros(len(last)), evened, {}, items=True)


def _repeats(logs: Floats, item: Ints) -> bool:
    """Whether two attempts at one item are more alike than shuffled ones, by enough to matter."""
    kept = np.argsort(item, kind="stable")[:20_000]
    logs, item = logs[kept] - logs[kept].mean(), item[kept]
    others = np.bincount(item)[item] - 1

    def alike(values: Floats) -> float:
        return float(values @ (np.bincount(item, values)[item] - values))

    if not (most := float(logs**2 @ others)):
        return False
    rng, seen = np.random.default_rng(0), alike(logs)
    chance = np.mean([alike(rng.permutation(logs)) >= 0.999 * seen for _ in range(300)])
    # A few calls can give no strong evidence, but items that differ by their data are the common case.
    return bool((seen > 0.5 * most and chance < 0.12) or (seen > 0.05 * most and not chance))
