"""Workers, or a map's items, whose times differ in every job.

Each gets a factor on one common law, so that all of them inform the tail. A worker whose times have another
shape, such as one that pauses, gets a law of its own.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..models.distributions import Floats
from .lifetables import Ints, LifeTable, lateness, life_tables, rounded, tied_tasks
from .timings import Timings

_CHANCE = 0.01  # a bound on the chance that any of a set of equal workers is singled out
_MATTERS = 0.1  # in the logarithm of a time
_TILTS = np.outer([1, -1], np.geomspace(0.02, 40, 30)).ravel()


@dataclass(frozen=True, eq=False)
class Differences:
    """An entry for each worker to plan for, or for each of a map's last items.

    An infinite factor is a worker that never finished. `errors` are the standard errors of the factors'
    logarithms. `common` and the tables in `own` hold times that were divided by their factors.
    """

    names: list[Any]
    factors: Floats
    errors: Floats
    common: Timings
    own: dict[Any, list[LifeTable]]
    items: bool = False

    @property
    def silent(self) -> list[Any]:
        return list(dict.fromkeys(self.names[i] for i in np.flatnonzero(self.factors == np.inf)))


def of_workers(found: Timings) -> Differences | None:
    """None if the workers are alike, or if there are more than n, since any n of them are then a random draw."""
    if found.workers is None:
        return None
    everyone = np.arange(min(found.records[-1].n, found.n + 1)) if found.records else found.workers[:0]
    names = np.union1d(found.workers, everyone)
    if not 1 < len(names) <= found.n:
        return None
    who, count = np.searchsorted(names, found.workers), len(names)
    stopped = found.stopped & ~tied_tasks(found)
    # The two sizes that a worker's pieces give in one job share their luck, and so count once.
    once = np.arange(len(who)) if found.jobs is None else np.unique(found.jobs * count + who, True)[1]
    late = lateness(found, stopped)
    factors, errors = np.ones(count), np.zeros(count)
    if (unusual := _unusual(late[once], who[once], found.sizes[once], count)).any():
        factors, errors = _factors(found, who, count)
        if np.ptp(np.log(factors)) < _MATTERS:
            factors = np.ones(count)
        factors[unusual & (np.bincount(who, ~found.stopped, count) == 0)] = np.inf
    even = replace(found, seconds=found.seconds / factors[who])
    odd = _odd(even, who, once, count) & (factors < np.inf)
    usual = (factors < np.inf) & ~odd
    if not (usual[who] & ~found.stopped).any() or (usual.all() and (factors == 1).all()):
        return None
    own = {names[i].item(): life_tables(even.only(who == i)) for i in np.flatnonzero(odd)}
    places = np.arange(found.n) * count // found.n  # more workers than were measured keep their proportions
    return Differences(names[places].tolist(), factors[places], errors[places], even.only(usual[who]), own)


def _unusual(scores: Floats, who: Ints, sizes: NDArray[Any], count: int) -> NDArray[np.bool_]:
    """Whose sum of scores is too high or low for a random pick of tasks, by Chernoff's bound."""
    scores = scores.round(2)
    bounds = -np.outer(np.bincount(who, scores, count), _TILTS)
    for size in np.unique(sizes):
        values, repeats = np.unique(scores[sizes == size], return_counts=True)
        generating = np.logaddexp.reduce(np.outer(_TILTS, values) + np.log(repeats / repeats.sum()), axis=1)
        bounds += np.outer(np.bincount(who[sizes == size], minlength=count), generating)
    return bounds.min(axis=1) < np.log(_CHANCE / count)


def _factors(found: Timings, who: Ints, count: int) -> tuple[Floats, Floats]:
    """Each finished task is compared with one that is as late among the others' tasks, as in a Q–Q plot."""
    logs = np.log(np.maximum(found.seconds, 1e-9 * found.seconds.max()))
    stopped, size = found.stopped, np.unique(found.sizes, return_inverse=True)[1]
    levels = _hazards(logs, stopped, size * count + who)
    # At first the others are only the worker that finished most, since a pool of unequal times is no yardstick.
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
        shifts, counts = (
            _quantiles(gaps[seen], who[seen], count, 0.5),
            np.bincount(who[seen], minlength=count),
        )
        known = counts > 0
    residuals = (logs - shifts[who])[seen]
    residuals -= _quantiles(residuals, size[seen], size.max() + 1, 0.5)[size[seen]]
    errors = 2 * np.median(np.abs(residuals)) / np.sqrt(np.maximum(counts, 1))
    shifts -= np.quantile(shifts[known], 0.5, method="lower")
    return rounded(np.exp(np.where(known & (np.abs(shifts) > 2 * errors), shifts, 0)), 12), errors


def _hazards(times: Floats, stopped: NDArray[np.bool_], groups: Ints) -> Floats:
    """The Nelson–Aalen cumulative hazard of each task, within its group."""
    order = np.lexsort((stopped, times, groups))
    ends, counts = np.cumsum(np.bincount(groups))[groups[order]], np.bincount(groups)[groups[order]]
    sums = np.append(0, np.cumsum(~stopped[order] / (ends - np.arange(len(times)))))
    hazards = np.empty(len(times))
    hazards[order] = sums[1:] - sums[ends - counts]
    return hazards


def _quantiles(values: Floats, groups: Ints, count: int, p: float) -> Floats:
    """That of each group, or 0 for an empty one."""
    counts = np.bincount(groups, minlength=count)
    at = np.cumsum(counts) - counts + (p * (counts - 1)).astype(int)
    return np.where(counts, values[np.lexsort((values, groups))].take(at, mode="clip"), 0.0)


def _odd(even: Timings, who: Ints, once: Ints, count: int) -> NDArray[np.bool_]:
    """Whose times are spread more or less than the usual worker's, at sizes that ran to the end."""
    sizes, size = np.unique(even.sizes, return_inverse=True)
    complete = np.bincount(size, even.stopped) < 0.02 * np.bincount(size)
    rows = once[complete[size[once]] & ~even.stopped[once]]
    if not len(rows):
        return np.zeros(count, bool)
    logs = np.log(np.maximum(even.seconds[rows], 1e-9 * even.seconds.max() + 1e-300))
    spread = np.abs(logs - _quantiles(logs, size[rows], len(sizes), 0.5)[size[rows]]).clip(0, 3)
    counts = np.bincount(who[rows], minlength=count)
    means = np.bincount(who[rows], spread, count) / np.maximum(counts, 1)
    matters = np.abs(means - np.quantile(means[counts > 0], 0.5, method="lower")) > _MATTERS
    return _unusual(spread, who[rows], size[rows], count) & matters


def of_items(found: Timings) -> Differences | None:
    """None unless an item that was slow in one try is slow in others too, in other calls or as a copy."""
    assert found.numbers is not None and found.items is not None and found.jobs is not None
    names, item = np.unique(found.numbers, return_inverse=True)
    logs, done = np.log(np.maximum(found.seconds, 1e-9 * found.seconds.max())), ~found.stopped
    typical = np.median(logs[done])
    # A try that was stopped early says nothing. One that was stopped late was slow.
    telling = done | (logs > typical + 0.4)
    if not _repeats(logs[telling], item[telling]):
        return None
    # Luck only adds time, so an item's own is among its shortest. One try alone may have been unlucky.
    shifts = _quantiles(logs[done] - typical, item[done], len(names), 0.25)
    shifts[np.bincount(item[telling], minlength=len(names)) < 2] = 0
    factors = np.exp(shifts - np.median(shifts))
    if np.ptp(shifts) < 2 * _MATTERS:
        return None
    call = max(i for i, record in enumerate(found.records) if len(record.started) == found.items)
    last = np.unique(item[found.jobs == call])[-found.n :]
    even = replace(found, seconds=found.seconds / factors[item])
    return Differences(names[last].tolist(), factors[last], np.zeros(len(last)), even, {}, items=True)


def _repeats(logs: Floats, item: Ints) -> bool:
    """Whether two tries of one item are more alike than shuffled ones, by enough to matter."""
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
