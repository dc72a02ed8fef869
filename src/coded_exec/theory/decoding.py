"""The chance that a job has not ended, from the chance that each of its tasks has not.

Each rule takes two arrays: the survival of an original task, and that of a redundant one, which may have
started later.
"""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Protocol

import numpy as np
from scipy import special

from ..codes.layout import Layout
from ..models.distributions import Floats

MOST_SETS = 300_000


class Rule(Protocol):
    @property
    def distance(self) -> int:
        """The fewest tasks that can hold up a job."""

    def unfinished(self, original: Floats, redundant: Floats) -> Floats:
        """The chance that the results so far do not decode."""

    def running(self, original: Floats, redundant: Floats) -> tuple[Floats, Floats]:
        """The mean numbers of original and of redundant tasks that are still wanted."""


def rule(layout: Layout) -> Rule:
    if layout.mds:
        return AnyK(layout.n, layout.k)
    return Copies(layout.n, layout.k) if layout.linear is None else Enumerated.of(layout)


def _at_least(least: int | np.ndarray, count: int, q: Floats) -> Floats:
    """P(Binomial(count, q) ≥ least)."""
    inside = special.betainc(np.maximum(least, 1), np.maximum(count - least + 1, 1), q)
    return np.where(least <= 0, 1.0, np.where(least > count, 0.0, inside))


def _binomial(count: int, q: Floats) -> Floats:
    """P(Binomial(count, q) = j), with a row for each j."""
    j = np.arange(count + 1)[:, None]
    ways = -math.log(count + 1) - special.betaln(j + 1, count - j + 1)
    return np.exp(ways + special.xlogy(j, q) + special.xlog1py(count - j, -q))


def _missing(least: int, first: int, first_q: Floats, second: int, second_q: Floats) -> Floats:
    """The chance that at least `least` tasks of two groups are unfinished."""
    if first_q is second_q or not second:
        return _at_least(least, first + second, first_q)
    if first > second:
        first, first_q, second, second_q = second, second_q, first, first_q
    rest = least - np.arange(first + 1)[:, None]
    return (_binomial(first, first_q) * _at_least(rest, second, second_q)).sum(axis=0)


@dataclass(frozen=True)
class AnyK:
    """An MDS code."""

    n: int
    k: int

    @property
    def distance(self) -> int:
        return self.n - self.k + 1

    def unfinished(self, original: Floats, redundant: Floats) -> Floats:
        return _missing(self.distance, self.k, original, self.n - self.k, redundant)

    def running(self, original: Floats, redundant: Floats) -> tuple[Floats, Floats]:
        k, spare = self.k, self.n - self.k
        return (
            k * original * _missing(spare, k - 1, original, spare, redundant),
            spare * redundant * _missing(spare, k, original, max(spare - 1, 0), redundant),
        )


@dataclass(frozen=True)
class Copies:
    """Repetition. Where k does not divide n, the first n mod k tasks have one copy more."""

    n: int
    k: int

    @property
    def distance(self) -> int:
        return self.n // self.k

    def _groups(self, original: Floats, redundant: Floats) -> list[tuple[int, int, Floats]]:
        """How many tasks have how many copies, and the chance that such a task has no result."""
        runs, longer = divmod(self.n, self.k)
        sizes = [(self.k - longer, runs - 1), (longer, runs)]
        return [(tasks, copies, original * redundant**copies) for tasks, copies in sizes]

    def unfinished(self, original: Floats, redundant: Floats) -> Floats:
        groups = self._groups(original, redundant)
        return -np.expm1(sum(special.xlog1py(tasks, -q) for tasks, _, q in groups))

    def running(self, original: Floats, redundant: Floats) -> tuple[Floats, Floats]:
        (a, a_copies, a_q), (b, b_copies, b_q) = self._groups(original, redundant)
        return a * a_q + b * b_q, a * a_copies * a_q + b * b_copies * b_q


@dataclass(frozen=True, eq=False)
class Enumerated:
    """Any linear code. With i originals and j others missing, a share stuck[i, j] of the sets fails to decode."""

    stuck: Floats

    @classmethod
    def of(cls, layout: Layout) -> "Enumerated":
        n, k = layout.n, layout.k
        if not countable(layout):
            raise ValueError(
                f"theory tries every set of results of a LinearCode, and a ({n}, {k}) code has more than the "
                f"limit of {MOST_SETS:,}. Estimate its time with simulate()."
            )
        assert layout.linear is not None
        decodes = np.zeros((k + 1, n - k + 1))
        for size in range(k, n + 1):
            sets = np.array(list(combinations(range(n), size)))
            for part in np.array_split(sets, len(sets) // 4096 + 1):
                good = part[np.linalg.matrix_rank(layout.linear.generator[part]) == k]
                originals = np.isin(good, layout.originals).sum(axis=1)
                np.add.at(decodes, (k - originals, n - k - size + originals), 1)
        ways = np.outer(*([math.comb(m, j) for j in range(m + 1)] for m in (k, n - k)))
        return cls(1 - decodes / ways.astype(float))

    @property
    def distance(self) -> int:
        return int(np.argwhere(self.stuck > 0).sum(axis=1).min())

    def _weighted(self, weights: Floats, original: Floats, redundant: Floats) -> Floats:
        k, spare = np.subtract(self.stuck.shape, 1)
        return (_binomial(k, original) * (weights @ _binomial(spare, redundant))).sum(axis=0)

    def unfinished(self, original: Floats, redundant: Floats) -> Floats:
        return self._weighted(self.stuck, original, redundant)

    def running(self, original: Floats, redundant: Floats) -> tuple[Floats, Floats]:
        first, second = (
            self._weighted(self.stuck * missing, original, redundant)
            for missing in np.indices(self.stuck.shape)
        )
        return first, second


def countable(layout: Layout) -> bool:
    """Whether the sets that decode are known, or few enough to try."""
    sets = (math.comb(layout.n, size) for size in range(layout.k, layout.n + 1))
    return layout.linear is None or sum(sets) <= MOST_SETS
