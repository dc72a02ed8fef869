"""The code for a matrix with no k: every worker holds a share of the plain rows, and parity pieces as spares."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import combinations

import numpy as np

from .code import AdaptiveCode, Code
from .generators import unit_rows
from .kinds.gaussian import Gaussian

# With more pieces, less of a slow worker's work is redone, but each piece may cost the master a reply.
PIECES_PER_WORKER = 8
# The most pieces in a single large stripe. Encoding takes a pass over the matrix for each of its parity pieces.
MAX_STRIPE_PIECES = 1024
# A single large stripe in floating point is used only if every set of lost workers can be tried: up to this many.
MAX_LOSSES = 1000
SEEDS = 6  # How many random generators are compared for such a stripe.
MANY_ROWS = 1 << 40  # The height of a matrix so tall that padding does not matter.


@dataclass(frozen=True)
class StripedCode(AdaptiveCode):
    """`count` stripes of the systematic code `inner`, laid round the workers as RAID lays stripes round disks.

    Block j goes to worker j mod n, and a stripe's parity goes to the workers that follow its blocks.

    With several stripes, each has at most one piece on a worker, so it bears the loss of n − k workers exactly as
    `inner` does. With one large stripe, any piece stands in for any other, so any spare helps with any straggler.
    """

    inner: Code = field(kw_only=True)
    count: int = field(kw_only=True)

    def __post_init__(self) -> None:
        # The arithmetic is the inner code's, so its traits are too.
        for trait in ("name", "exact", "in_fields", "repeats"):
            object.__setattr__(self, trait, getattr(self.inner, trait))
        object.__setattr__(self, "interleaved", True)
        object.__setattr__(self, "chunks", max(map(len, self.held)))

    @cached_property
    def held(self) -> Sequence[Sequence[int]]:
        width, need = self.stripe
        held: list[list[int]] = [[] for _ in range(self.n)]
        for places in range(need), range(need, width):  # Blocks come first, and then parity.
            for stripe in range(self.count):
                for place in places:
                    held[(stripe * need + place) % self.n].append(stripe * width + place)
        # Rotate each worker's own pieces. Otherwise all slow workers would leave the same stripes for last,
        # and those stripes would run out of parity.
        if self.count > 1:
            for worker, (pieces, own) in enumerate(zip(held, self.own, strict=True)):
                turn = worker % max(own, 1)
                pieces[:own] = pieces[turn:own] + pieces[:turn]
        return held

    @property
    def size(self) -> float:
        return self.chunks * self.n / self.blocks

    @property
    def stripes(self) -> int:
        return self.count

    @cached_property
    def stripe(self) -> tuple[int, int]:
        return self.inner.n, self.inner.k

    @property
    def most_mixed(self) -> int:
        return max(len(pieces) - own for pieces, own in zip(self.held, self.own, strict=True))

    @property
    def _large(self) -> bool:
        """Whether a stripe has several pieces on a worker, so that one lost worker erases several of them."""
        return self.inner.n > self.n

    def rows(self) -> np.ndarray:
        return (
            _best_generator(self.n, self.k, *self.stripe)[0] if self._large else self.inner.systematic_rows()
        )

    @property
    def hardest(self) -> frozenset[int] | None:
        return _best_generator(self.n, self.k, *self.stripe)[1] if self._large else None


def striped_codes(
    kind: type[Code],
    n: int,
    tolerate: int,
    rows: Sequence[int] = (MANY_ROWS,),
    order: float = math.inf,
    sparse: bool = False,
) -> list[StripedCode]:
    """The codes of this kind that bear the loss of `tolerate` workers, with the best first.

    `rows` has the heights of the matrix's row parts, and `order` is the size of its finite field, if it has one.
    A single large stripe is best, but it would fill in a sparse matrix, and its accuracy must be known.
    """
    k = n - tolerate
    if not tolerate:
        return [StripedCode(n, k, inner=kind(n, n), count=1)]
    # Where the field has too few points for n pieces, narrower stripes cost more storage, down to plain copies.
    width = tolerate + 1 if kind.repeats else max(tolerate + 1, int(min(n, order)))
    count = _stripe_count(n, width, width - tolerate, rows)
    striped = StripedCode(n, k, inner=kind(width, width - tolerate), count=count)
    known_accurate = kind.exact or (kind is Gaussian and math.comb(n, tolerate) <= MAX_LOSSES)
    if sparse or not known_accurate or count == 1 or count * n > min(order, MAX_STRIPE_PIECES):
        return [striped]
    return [StripedCode(n, k, inner=kind(count * n, count * k), count=1), striped]


def _stripe_count(n: int, width: int, need: int, rows: Sequence[int]) -> int:
    """How many stripes of `width` pieces and `need` blocks to use, for row parts of these heights.

    Uneven shares and padding both lengthen the longest share. Among the counts that keep it within 1.5% of the
    least possible, this takes the first that gives PIECES_PER_WORKER or more or, failing that, the largest.
    """
    wanted, heights = -(-PIECES_PER_WORKER * n // width), Counter(rows)

    def longest_share(count: int) -> int:
        blocks = count * need
        return -(-blocks // n) * sum(parts * -(-height // blocks) for height, parts in heights.items())

    shares = {count: longest_share(count) for count in range(1, 3 * wanted + 1)}
    enough = 1.015 * min(shares.values())
    return min((c for c in shares if shares[c] <= enough), key=lambda c: (c < wanted, abs(c - wanted)))


@lru_cache(maxsize=8)
def _best_generator(n: int, k: int, width: int, need: int) -> tuple[np.ndarray, frozenset[int]]:
    """A generator for one large stripe, and the pieces that its worst loss of n − k workers leaves.

    A loss is scored by the ∞-norm of the inverse that decodes it, which bounds the growth of rounding errors.
    Of a few random generators, this takes the one whose worst score is least.
    """
    holder, candidates = np.arange(width) % n, []
    for seed in range(SEEDS):
        parity = unit_rows(np.random.default_rng(seed).standard_normal((width - need, need)))
        losses = []
        for lost in combinations(range(n), n - k):
            gone = np.isin(holder, lost)
            system = parity[~gone[need:]][:, gone[:need]]
            losses.append((np.abs(np.linalg.inv(system)).sum(axis=1).max(initial=0), lost))
        candidates.append((*max(losses), seed, parity))
    _, lost, _, parity = min(candidates)
    return np.concatenate([np.eye(need), parity]), frozenset(np.flatnonzero(~np.isin(holder, lost)).tolist())
