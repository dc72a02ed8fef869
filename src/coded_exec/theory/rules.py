"""The chance that a job has not ended, from the chance that each of its tasks has not.

A rule stands for a code, and knows which sets of results decode. Its methods take two arrays with an entry for each
time: the chance that an original task has not ended, and the same for a redundant one, which may have started later.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import Protocol

import numpy as np
from scipy import special

from ..codes.code import Code
from ..models.distributions import Floats

# Past these limits a formula would take more than seconds.
MAX_SETS = 300_000  # the sets of results that are tried for a `LinearCode`
MAX_HEDGED_TASKS = 2000  # the lesser of k and n − k, in a delayed code
MAX_CHUNK_STEPS = 100_000  # for `AnyChunks.steps`


class Rule(Protocol):
    @property
    def distance(self) -> int:
        """The fewest tasks that can hold up a job."""

    def unfinished(self, original: Floats, redundant: Floats) -> Floats:
        """The chance that the results so far do not decode."""

    def running(self, original: Floats, redundant: Floats) -> tuple[Floats, Floats]:
        """The mean numbers of original and of redundant tasks that are still wanted."""


@lru_cache(maxsize=16)
def rule(code: Code, delayed: bool = False) -> Rule:
    """The rule of a code, or a refusal where it would take more than seconds."""
    n, k = code.n, code.k
    if not code.counted:
        most = int(MAX_SETS * min(1, 12 / k) ** 2)  # a rank costs about k²
        if n - k > 18 or sum(math.comb(n, missing) for missing in range(n - k + 1)) > most:
            raise ValueError(
                f"theory tries every set of k or more results of a LinearCode, and a ({n}, {k}) code has more "
                f"than the limit of {most:,}. Use simulate()."
            )
        return Enumerated.of(code)
    if code.chunks > 1:
        chunked = AnyChunks(n, k, code.chunks)
        if delayed or chunked.steps > MAX_CHUNK_STEPS:
            raise ValueError(
                f"theory of chunks needs tasks started at once, and chunks² · n · (n − k) up to about "
                f"{MAX_CHUNK_STEPS:,}. Use simulate()."
            )
        return chunked
    if delayed and min(code.quota, max(code.group_sizes) - code.quota) > MAX_HEDGED_TASKS:
        raise ValueError(
            f"theory of a delayed code needs k or n − k up to {MAX_HEDGED_TASKS:,}. Use simulate()."
        )
    groups = tuple((count, AnyK(size, code.quota)) for size, count in code.group_sizes.items())
    return groups[0][1] if code.groups == 1 else Groups(groups)


def _at_least(least: int, count: int, q: Floats) -> Floats:
    """P(Binomial(count, q) ≥ least)."""
    return special.betainc(least, count - least + 1, q) if 0 < least <= count else np.full_like(q, least <= 0)


def _binomial(count: int, q: Floats, values: np.ndarray | None = None) -> Floats:
    """P(Binomial(count, q) = j), with a row for each j of `values`, by default 0..count."""
    values = np.arange(count + 1) if values is None else values
    j = np.clip(values, 0, count)
    ways = np.where(j == values, -math.log(count + 1) - special.betaln(j + 1, count - j + 1), -np.inf)
    with np.errstate(divide="ignore"):  # log 0 is kept finite, so that 0 · log 0 is 0
        logs = np.maximum([np.log(q), np.log1p(-q)], -1e200)
    return np.exp(ways[:, None] + np.outer(j, logs[0]) + np.outer(count - j, logs[1]))


def _missing(least: int, first: int, first_q: Floats, second: int, second_q: Floats) -> Floats:
    """The chance that at least `least` tasks of two groups are unfinished."""
    if first_q is second_q or not second:
        return _at_least(least, first + second, first_q)
    if first > second:
        first, first_q, second, second_q = second, second_q, first, first_q
    # Row i is the chance that at least least − i of the second group are unfinished. Only row 0 needs betainc.
    exactly = _binomial(second, second_q, least - np.arange(1, first + 1))
    tails = np.cumsum([_at_least(least, second, second_q), *exactly], axis=0)
    return (_binomial(first, first_q) * tails).sum(axis=0)


@dataclass(frozen=True)
class AnyK:
    """n tasks of which any k will do: an MDS code, or the copies of one task."""

    n: int
    k: int

    @property
    def distance(self) -> int:
        return self.n - self.k + 1

    def unfinished(self, original: Floats, redundant: Floats) -> Floats:
        return _missing(self.distance, self.k, original, self.n - self.k, redundant)

    def running(self, original: Floats, redundant: Floats) -> tuple[Floats, Floats]:
        k, spare = self.k, self.n - self.k
        # A task is still wanted if it has not ended, and at least n − k of the others have not either.
        return (
            k * original * _missing(spare, k - 1, original, spare, redundant),
            spare * redundant * _missing(spare, k, original, max(spare - 1, 0), redundant),
        )


@dataclass(frozen=True)
class AnyChunks:
    """An MDS code over chunks, started at once. Row j of `original` is the chance that chunk j is missing."""

    n: int
    k: int
    chunks: int

    @property
    def distance(self) -> int:
        return self.n - self.k + 1

    @property
    def steps(self) -> int:
        """The number of operations that the rule takes for each time."""
        return self.n * self.chunks**2 * self.distance

    def _stuck(self, original: Floats) -> Floats:
        """Row j is the chance that a given task lacks exactly j chunks, and the job lacks more than it can spare."""
        lacks = np.maximum(-np.diff(original[::-1], axis=0, prepend=1, append=0), 0)
        spare = self.chunks * (self.n - self.k)
        # tails[chunks + m] is the chance that the other tasks so far lack more than m chunks.
        tails = np.zeros((self.chunks + spare + 1, original.shape[1]))
        tails[: self.chunks] = 1
        for _ in range(self.n - 1):
            windows = np.lib.stride_tricks.sliding_window_view(tails, self.chunks + 1, axis=0)
            tails[self.chunks :] = np.einsum("mtj,jt->mt", windows, lacks[::-1])
        return lacks * tails[::-1][: self.chunks + 1]

    def unfinished(self, original: Floats, redundant: Floats) -> Floats:
        return self._stuck(original).sum(axis=0)

    def running(self, original: Floats, redundant: Floats) -> tuple[Floats, Floats]:
        return self.n * self._stuck(original)[1:].sum(axis=0), np.zeros(original.shape[1])


@dataclass(frozen=True)
class Groups:
    """Several groups of tasks, all of which must finish, as in a repetition code."""

    kinds: tuple[tuple[int, AnyK], ...]  # for each kind of group, how many there are and its rule

    @property
    def distance(self) -> int:
        return min(group.distance for _, group in self.kinds)

    def unfinished(self, original: Floats, redundant: Floats) -> Floats:
        chances = [(count, group.unfinished(original, redundant)) for count, group in self.kinds]
        return -np.expm1(sum(special.xlog1py(count, -np.minimum(q, 1)) for count, q in chances))

    def running(self, original: Floats, redundant: Floats) -> tuple[Floats, Floats]:
        each = [count * np.array(group.running(original, redundant)) for count, group in self.kinds]
        first, second = np.sum(each, axis=0)
        return first, second


@dataclass(frozen=True, eq=False)
class Enumerated:
    """Any code, by trying every set of results.

    `stuck[i, j]` is the share of the sets that do not decode, among those that lack i originals and j redundant tasks.
    """

    stuck: Floats

    @classmethod
    def of(cls, code: Code) -> "Enumerated":
        n, k = code.n, code.k
        decodes = np.zeros((k + 1, n - k + 1))
        for size in range(k, n + 1):
            sets = np.array(list(combinations(range(n), size)))
            for part in np.array_split(sets, len(sets) // 4096 + 1):
                good = part[code.which_decode(part)]
                originals = np.isin(good, code.originals).sum(axis=1)
                np.add.at(decodes, (k - originals, n - k - size + originals), 1)
        first, second = ([float(math.comb(m, j)) for j in range(m + 1)] for m in (k, n - k))
        return cls(1 - decodes / np.outer(first, second))

    @property
    def distance(self) -> int:
        return int(np.argwhere(self.stuck > 0).sum(axis=1).min())

    def _weighted(self, weights: Floats, original: Floats, redundant: Floats) -> Floats:
        k, spare = np.subtract(self.stuck.shape, 1)
        return (_binomial(k, original) * (weights @ _binomial(spare, redundant))).sum(axis=0)

    def unfinished(self, original: Floats, redundant: Floats) -> Floats:
        return self._weighted(self.stuck, original, redundant)

    def running(self, original: Floats, redundant: Floats) -> tuple[Floats, Floats]:
        # Weighted by the number missing of each kind.
        first, second = self.stuck * np.indices(self.stuck.shape)
        return self._weighted(first, original, redundant), self._weighted(second, original, redundant)
