"""Censored times of one task size as counts: the Kaplan–Meier curve, and the likelihood of a model.

Counting in bins lets one likelihood compare discrete and continuous laws, and makes a million tasks cost no
more to fit than a thousand.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from ..models.distributions import Floats
from .timings import Timings

Ints = NDArray[np.int64]

_SURE = 1e-6  # no model is trusted to rule out an event more firmly than this
_HAZARDS = special.expit(np.linspace(-14, 14, 561))


@dataclass(frozen=True, eq=False)
class Ties:
    """Jobs that ended on an atom: `done` tasks finished at `time`, and `stopped` might have at that instant.

    All that such a job shows is that at least `done` of them take exactly that long.
    """

    time: Floats
    done: Ints
    stopped: Ints
    jobs: Ints

    def log_likelihood(self, hazard: Floats) -> Floats:
        return self.jobs * np.log(np.maximum(special.betainc(self.done, self.stopped + 1, hazard), 1e-300))


@dataclass(frozen=True, eq=False)
class LifeTable:
    """How many tasks finished, and how many were stopped, at each of `times`. `ties` holds the other tasks."""

    size: float
    times: Floats
    done: Ints
    stopped: Ints
    ties: Ties

    @cached_property
    def _tied(self) -> tuple[Floats, Floats]:
        at = np.searchsorted(self.times, self.ties.time)
        ties, count = self.ties, len(self.times)
        return _tally(at, ties.jobs * ties.done, count), _tally(at, ties.jobs * ties.stopped, count)

    @cached_property
    def finished(self) -> Floats:
        return self.done + self._tied[0]

    @cached_property
    def leaving(self) -> Floats:
        return self.finished + self.stopped + self._tied[1]

    @property
    def count(self) -> int:
        return int(self.leaving.sum())

    @property
    def censored(self) -> float:
        return 1 - float(self.finished.sum()) / max(self.count, 1)

    @cached_property
    def survival(self) -> Floats:
        """The Kaplan–Meier estimate of P(Y > t) at each of `times`."""
        later = self.count - np.cumsum(self.leaving) + self.stopped
        hazards = _best_hazards(self.done, later, self.ties, np.searchsorted(self.times, self.ties.time))
        return np.cumprod(1 - hazards, dtype=np.float64)

    def quantile(self, p: float | Floats) -> Floats:
        """Beyond the share that was seen to finish, this is the last time, a lower bound."""
        return self.times.take(np.searchsorted(1 - self.survival, np.subtract(p, 1e-12)), mode="clip")

    def resampled(self, rng: np.random.Generator) -> Self:
        """A Poisson bootstrap's replicate."""
        ties = replace(self.ties, jobs=rng.poisson(self.ties.jobs))
        table = replace(self, done=rng.poisson(self.done), stopped=rng.poisson(self.stopped), ties=ties)
        return table if table.finished.any() else self

    @cached_property
    def edges(self) -> Floats:
        """Upper ends of bins: equal counts, finer in the tail, and a few more across any gap."""
        seen = self.finished > 0
        times, ranks = self.times[seen], np.cumsum(self.finished[seen])
        last = [self.times[-1] * 0.999] if self.stopped[-1] and not seen[-1] else []
        if not len(times):
            return np.array(last)
        total = ranks[-1]
        if len(times) <= min(16, total / 3):  # atoms, which a continuous law must not pass for
            return np.unique([*times * 0.998, *times * 1.002, *last])
        step = max(5, total / 20)
        halves = step / 2.0 ** np.arange(1, np.log2(step / 2))
        at = np.searchsorted(ranks, [*halves[:1], *np.arange(step, total - 2, step), *(total - halves)])
        at = at[at < len(times) - 1]
        positive = times[times > 0]
        gaps = np.geomspace(positive[0], positive[-1], 8)[1:-1] if len(positive) else positive
        edges = np.unique([*(times[at] + times[at + 1]) / 2, *gaps, *last])
        # Differences of under 1% never change a plan, and in real times they are noise that no model has.
        return edges[np.unique(np.floor(np.log(edges) * 100), return_index=True)[1]]

    @cached_property
    def _bins(self) -> tuple[Floats, Floats, Ints, Floats, Floats]:
        """For each bin the tasks that ended in it and that outlived it; the ties' bins; the best fit of all."""
        edges, count = self.edges, len(self.edges)
        at = np.searchsorted(edges, self.times)
        lower, upper = np.append(0, edges)[at], np.append(edges, np.inf)[at]
        partly = self.stopped * (self.times - lower) / np.maximum(upper - lower, 1e-300)
        done, leaving, partly = (_tally(at, each, count) for each in (self.done, self.leaving, partly))
        outlived = self.count - np.cumsum(leaving) + partly
        tied = np.searchsorted(edges, self.ties.time)
        best = _best_hazards(done, outlived, self.ties, tied).clip(_SURE, 1 - _SURE)
        return done, outlived, tied, best, _log_likelihood(best, done, outlived, self.ties, tied)

    @property
    def bins(self) -> int:
        """The bins that some task reached."""
        return int((self._bins[4] < 0).sum())

    def residuals(self, survival: Floats) -> Floats:
        """A model's signed deviances, from its survival at `edges`. The least sum of squares is the likeliest."""
        done, outlived, tied, best, saturated = self._bins
        hazard = (1 - survival / np.maximum(np.append(1, survival[:-1]), 1e-300)).clip(_SURE, 1 - _SURE)
        loss = saturated - _log_likelihood(hazard, done, outlived, self.ties, tied)
        return np.copysign(np.sqrt(2 * np.maximum(loss, 0)), best - hazard)


def _tally(at: Ints, amounts: Floats | Ints, count: int) -> Floats:
    """The sum of the amounts at each place below `count`."""
    return np.bincount(at, amounts, count)[:count].astype(float)


def _log_likelihood(hazard: Floats, done: Floats, outlived: Floats, ties: Ties, tied: Ints) -> Floats:
    total = done * np.log(hazard) + outlived * np.log1p(-hazard)
    if len(tied):
        total += _tally(tied, ties.log_likelihood(np.append(hazard, 1)[tied]), len(hazard))
    return total


def _best_hazards(done: Floats | Ints, outlived: Floats, ties: Ties, tied: Ints) -> Floats:
    hazards = done / np.maximum(done + outlived, 1e-300)
    for at in np.unique(tied[tied < len(hazards)]):
        here = Ties(*(column[tied == at] for column in (ties.time, ties.done, ties.stopped, ties.jobs)))
        curve = done[at] * np.log(_HAZARDS) + outlived[at] * np.log1p(-_HAZARDS)
        curve += here.log_likelihood(_HAZARDS[:, None]).sum(axis=1)
        hazards[at] = _HAZARDS[curve.argmax()] if outlived[at] or not here.jobs.any() else 1
    return hazards


def rounded(values: Floats, digits: int) -> Floats:
    """To so many significant digits."""
    scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.maximum(values, 1e-30))))
    # The nudge sends a half the same way whether it was read as 10.005 s or as 10005 ms.
    return np.round(values * scale * (1 + 1e-14)) / scale


def tied_tasks(timings: Timings) -> NDArray[np.bool_]:
    """The tasks that ended together with a stopped one of their job, at a time that other jobs repeat exactly."""
    if timings.waves is None or not timings.stopped.any():
        return np.zeros(len(timings.seconds), bool)
    _, size = np.unique(timings.sizes, return_inverse=True)
    _, value = np.unique(rounded(timings.seconds, 10) + 1j * size, return_inverse=True)
    _, first, event = np.unique(value + 1j * timings.waves, return_index=True, return_inverse=True)
    done, stopped = (np.bincount(event, which) > 0 for which in (~timings.stopped, timings.stopped))
    repeated = np.bincount(value[first], done) > 1
    # Where most times are atoms, so is one that was seen only once.
    atomic = np.bincount(size, repeated[value]) > np.bincount(size) / 2
    return (done & stopped)[event] & (repeated[value] | atomic[size])


def lateness(timings: Timings, stopped: NDArray[np.bool_]) -> Floats:
    """Each task's log-rank score among those of its size, which has mean 0 even under censoring."""
    scores = np.zeros(len(stopped))
    for size in np.unique(timings.sizes):
        here = timings.sizes == size
        _, at = np.unique(rounded(timings.seconds[here], 6), return_inverse=True)
        at_risk = np.cumsum(np.bincount(at)[::-1])[::-1]
        scores[here] = np.cumsum(np.bincount(at, ~stopped[here]) / at_risk)[at] - ~stopped[here]
    return scores


def life_tables(timings: Timings) -> list[LifeTable]:
    """A table for each size at which some task finished, the best observed first."""
    tied, seconds, tables = tied_tasks(timings), rounded(timings.seconds, 4), []
    for size in np.unique(timings.sizes[~timings.stopped]):
        here = timings.sizes == size
        times, at = np.unique(seconds[here], return_inverse=True)
        stopped, plain = timings.stopped[here], ~tied[here]
        done, censored = (
            np.bincount(at[plain & which], minlength=len(times)) for which in (~stopped, stopped)
        )
        events = np.zeros((0, 3), int)
        if timings.waves is not None and not plain.all():
            _, first, event = np.unique(
                (at + 1j * timings.waves[here])[~plain], return_index=True, return_inverse=True
            )
            counts = (np.bincount(event, which[~plain]).astype(int) for which in (~stopped, stopped))
            events = np.column_stack([at[~plain][first], *counts])
        kinds, jobs = np.unique(events, axis=0, return_counts=True)
        ties = Ties(times[kinds[:, 0]], kinds[:, 1], kinds[:, 2], jobs)
        tables.append(LifeTable(float(size), times, done, censored, ties))
    return sorted(tables, key=lambda table: -table.finished.sum() * (1 - table.censored) ** 4)
