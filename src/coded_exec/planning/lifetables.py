"""Censored times of one task size as counts: the Kaplan–Meier curve, and the likelihood of a model.

Counting in bins lets one likelihood compare discrete and continuous distributions, and makes a million tasks
cost no more to fit than a thousand.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from ..models.distributions import Floats
from .grouping import Ints, Mask, first_rows, group_numbers, rounded
from .timings import Timings

_SURE = 1e-6  # no model is trusted to rule out an event more firmly than this
_HAZARDS = special.expit(np.linspace(-14, 14, 561))  # the grid for hazards that have no formula


@dataclass(frozen=True, eq=False)
class Ties:
    """Jobs that ended on an atom, which is a time that many tasks take exactly. Each array has an entry for each case.

    In so many `jobs`, `done` tasks finished at `time`, and `stopped` more were stopped at that instant, when they might
    have finished too. Counting those as slower would bias the fit. All that such a job shows is that at least `done`
    of them take exactly that long.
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
        """How many of the tied tasks finished, and how many were stopped, at each of `times`."""
        at = np.searchsorted(self.times, self.ties.time)
        ties, count = self.ties, len(self.times)
        return _tally(at, ties.jobs * ties.done, count), _tally(at, ties.jobs * ties.stopped, count)

    @cached_property
    def finished(self) -> Floats:
        return self.done + self._tied[0]

    @cached_property
    def leaving(self) -> Floats:
        """How many tasks finished or were stopped at each of `times`."""
        return self.finished + self.stopped + self._tied[1]

    @property
    def count(self) -> int:
        return int(self.leaving.sum())

    @property
    def censored(self) -> float:
        """The share of the tasks that were stopped."""
        return 1 - float(self.finished.sum()) / max(self.count, 1)

    @cached_property
    def survival(self) -> Floats:
        """The Kaplan–Meier estimate of the share of tasks still running after each of `times`."""
        later = self.count - np.cumsum(self.leaving) + self.stopped
        hazards = _best_hazards(self.done, later, self.ties, np.searchsorted(self.times, self.ties.time))
        return np.cumprod(1 - hazards, dtype=np.float64)

    def quantile(self, p: float | Floats) -> Floats:
        """If fewer than a share p of the tasks were seen to finish, this is the last time, which is a lower bound."""
        return self.times.take(np.searchsorted(1 - self.survival, np.subtract(p, 1e-12)), mode="clip")

    def resampled(self, rng: np.random.Generator) -> Self:
        """One replicate of a Poisson bootstrap."""
        ties = replace(self.ties, jobs=rng.poisson(self.ties.jobs))
        table = replace(self, done=rng.poisson(self.done), stopped=rng.poisson(self.stopped), ties=ties)
        return table if table.finished.any() else self

    @cached_property
    def edges(self) -> Floats:
        """The bins' upper ends. They hold equal counts, but are finer in the tail, and a few more span any gap."""
        seen = self.finished > 0
        times, ranks = self.times[seen], np.cumsum(self.finished[seen])
        last = [self.times[-1] * 0.999] if self.stopped[-1] and not seen[-1] else []
        if not len(times):
            return np.array(last)
        total = ranks[-1]
        if len(times) <= min(16, total / 3):  # atoms get narrow bins, so that no continuous model fits them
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
        """What `residuals` needs, whatever the model.

        That is how many tasks finished in each bin, how many outlived it, the bin of each tie, and each bin's
        likeliest hazard with its log-likelihood.
        """
        edges, count = self.edges, len(self.edges)
        at = np.searchsorted(edges, self.times)
        lower, upper = np.append(0, edges)[at], np.append(edges, np.inf)[at]
        # A task that was stopped within a bin counts as having outlived the part that it saw.
        partly = self.stopped * (self.times - lower) / np.maximum(upper - lower, 1e-300)
        done, leaving, partly = (_tally(at, each, count) for each in (self.done, self.leaving, partly))
        outlived = self.count - np.cumsum(leaving) + partly
        tied = np.searchsorted(edges, self.ties.time)
        best = _best_hazards(done, outlived, self.ties, tied).clip(_SURE, 1 - _SURE)
        return done, outlived, tied, best, _log_likelihood(best, done, outlived, self.ties, tied)

    @property
    def bins(self) -> int:
        """The number of bins that some task reached."""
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
    """That of each bin, given its hazard: the chance that a task which reaches the bin finishes in it."""
    total = done * np.log(hazard) + outlived * np.log1p(-hazard)
    if len(tied):
        total += _tally(tied, ties.log_likelihood(np.append(hazard, 1)[tied]), len(hazard))
    return total


def _best_hazards(done: Floats | Ints, outlived: Floats, ties: Ties, tied: Ints) -> Floats:
    """The likeliest hazard of each bin. `tied` gives the bin of each tie, and such bins need a search."""
    hazards = done / np.maximum(done + outlived, 1e-300)
    for at in np.unique(tied[tied < len(hazards)]):
        here = Ties(*(column[tied == at] for column in (ties.time, ties.done, ties.stopped, ties.jobs)))
        curve = done[at] * np.log(_HAZARDS) + outlived[at] * np.log1p(-_HAZARDS)
        curve += here.log_likelihood(_HAZARDS[:, None]).sum(axis=1)
        hazards[at] = _HAZARDS[curve.argmax()] if outlived[at] or not here.jobs.any() else 1
    return hazards


def tied_tasks(timings: Timings) -> Mask:
    """The tasks that `Ties` describes: those of one job that finished or were stopped together, on an atom."""
    if timings.waves is None or not timings.stopped.any():
        return np.zeros(len(timings.seconds), bool)
    size = group_numbers(timings.sizes)
    value = group_numbers(rounded(timings.seconds, 10), size)
    event = group_numbers(value, timings.waves)  # tasks that started together and ended together
    done, stopped = (np.bincount(event, which) > 0 for which in (~timings.stopped, timings.stopped))
    repeated = np.bincount(value[first_rows(event)], done) > 1
    # Where most times are atoms, so is one that was seen only once.
    atomic = np.bincount(size, repeated[value]) > np.bincount(size) / 2
    return (done & stopped)[event] & (repeated[value] | atomic[size])


def lateness(timings: Timings, stopped: Mask) -> Floats:
    """Each task's log-rank score among those of its size, which has mean 0 even under censoring."""
    scores = np.zeros(len(stopped))
    for size in np.unique(timings.sizes):
        here = timings.sizes == size
        at = group_numbers(rounded(timings.seconds[here], 6))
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
        done = np.bincount(at[plain & ~stopped], minlength=len(times))
        censored = np.bincount(at[plain & stopped], minlength=len(times))
        events = np.zeros((0, 3), int)
        if timings.waves is not None and not plain.all():
            event = group_numbers(at[~plain], timings.waves[here][~plain])
            counts = (np.bincount(event, which[~plain]).astype(int) for which in (~stopped, stopped))
            events = np.column_stack([at[~plain][first_rows(event)], *counts])
        kinds, jobs = np.unique(events, axis=0, return_counts=True)
        ties = Ties(times[kinds[:, 0]], kinds[:, 1], kinds[:, 2], jobs)
        tables.append(LifeTable(float(size), times, done, censored, ties))
    return sorted(tables, key=lambda table: -table.finished.sum() * (1 - table.censored) ** 4)
