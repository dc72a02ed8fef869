"""The code for no k: every worker holds a share of the plain rows, and some parity behind it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import combinations

import numpy as np

from .code import Code
from .generators import unit_rows
from .kinds.gaussian import Gaussian

PIECES_PER_WORKER = 8  # more follow a slow worker more closely, and each costs the master a reply
MAX_STRIPE_PIECES = 1024  # pieces. Encoding takes a pass over the matrix for each parity piece of a stripe.
MAX_LOSSES = 1000  # sets of lost workers that are tried, to vouch for one large real code
SEEDS = 6
MANY_ROWS = 1 << 40


@dataclass(frozen=True)
class StripedCode(Code):
    """`count` stripes of a systematic code. The blocks go round the workers, and parity follows its stripe's blocks.

    One stripe is one large code, in which any piece stands in for any other. Otherwise a stripe has at most one
    piece on each worker, so it bears the loss of n − k workers exactly as its own small code does.
    """

    inner: Code = field(kw_only=True)
    count: int = field(kw_only=True)

    adaptive = True

    def __post_init__(self) -> None:
        for trait in ("name", "exact", "in_fields", "repeats"):
            object.__setattr__(self, trait, getattr(self.inner, trait))
        object.__setattr__(self, "interleaved", True)
        object.__setattr__(self, "chunks", max(map(len, self.held)))

    @cached_property
    def groups(self) -> int:
        return self.count

    @cached_property
    def quota(self) -> int:
        return self.inner.k

    def group(self, piece: int) -> int:
        return piece // self.inner.n

    @property
    def group_sizes(self) -> dict[int, int]:
        return {self.inner.n: self.count}

    @cached_property
    def held(self) -> Sequence[Sequence[int]]:
        width, need = self.stripe
        held: list[list[int]] = [[] for _ in range(self.n)]
        for places in range(need), range(need, width):
            for stripe in range(self.count):
                for place in places:
                    held[(stripe * need + place) % self.n].append(stripe * width + place)
        if self.count > 1:  # slow workers must not all leave the same stripes for last
            for worker, (pieces, own) in enumerate(zip(held, self.own, strict=True)):
                turn = worker % max(own, 1)
                pieces[:own] = pieces[turn:own] + pieces[:turn]
        return held

    @cached_property
    def own(self) -> Sequence[int]:
        return [len(range(worker, self.blocks, self.n)) for worker in range(self.n)]

    @cached_property
    def originals(self) -> tuple[int, ...]:
        return tuple(range(min(self.n, self.blocks)))

    @property
    def size(self) -> float:
        return self.chunks * self.n / self.blocks

    @property
    def stripes(self) -> int:
        return self.count

    @property
    def stripe(self) -> tuple[int, int]:
        return self.inner.n, self.inner.k

    @property
    def most_mixed(self) -> int:
        return max(len(pieces) - own for pieces, own in zip(self.held, self.own, strict=True))

    @property
    def _large(self) -> bool:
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
    """The ways to bear `tolerate` losses, the best first, for row parts of these heights over a field of `order`."""
    k = n - tolerate
    if not tolerate:
        return [StripedCode(n, k, inner=kind(n, n), count=1)]
    # Where the field has too few points for n pieces, narrower stripes cost more storage, down to plain copies.
    width = tolerate + 1 if kind.repeats else max(tolerate + 1, int(min(n, order)))
    count = _count(n, width, width - tolerate, rows)
    striped = StripedCode(n, k, inner=kind(width, width - tolerate), count=count)
    vouched = kind.exact or (kind is Gaussian and math.comb(n, tolerate) <= MAX_LOSSES)
    if sparse or not vouched or count == 1 or count * n > min(order, MAX_STRIPE_PIECES):
        return [striped]
    return [StripedCode(n, k, inner=kind(count * n, count * k), count=1), striped]


def _count(n: int, width: int, need: int, rows: Sequence[int]) -> int:
    """The number of stripes nearest to PIECES_EACH a worker at which the shares are even and little is padding."""
    wanted, heights = -(-PIECES_PER_WORKER * n // width), Counter(rows)

    def longest_share(count: int) -> int:
        blocks = count * need
        return -(-blocks // n) * sum(parts * -(-height // blocks) for height, parts in heights.items())

    shares = {count: longest_share(count) for count in range(1, 3 * wanted + 1)}
    enough = 1.015 * min(shares.values())
    return min((c for c in shares if shares[c] <= enough), key=lambda c: (c < wanted, abs(c - wanted)))


@lru_cache(maxsize=8)
def _best_generator(n: int, k: int, width: int, need: int) -> tuple[np.ndarray, frozenset[int]]:
    """Of a few random generators, the one whose worst loss of n − k workers is mildest, and what that loss leaves."""
    holder, best = np.arange(width) % n, []
    for seed in range(SEEDS):
        parity = unit_rows(np.random.default_rng(seed).standard_normal((width - need, need)))
        losses = []
        for lost in combinations(range(n), n - k):
            gone = np.isin(holder, lost)
            system = parity[~gone[need:]][:, gone[:need]]
            losses.append((np.abs(np.linalg.inv(system)).sum(axis=1).max(initial=0), lost))
        best.append((*max(losses), seed, parity))
    _, lost, _, parity = min(best)
    return np.concatenate([np.eye(need), parity]), frozenset(np.flatnonzero(~np.isin(holder, lost)).tolist())
