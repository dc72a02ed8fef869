"""How to get a stripe's blocks back from one set of its pieces, and a cache of those answers.

Copies of blocks are used as they are, so only the blocks that no piece copies are solved for.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from .code import Code

CACHE_BYTES = 32 << 20  # The memory that one decoder's cache may take.

T = TypeVar("T")


@dataclass(frozen=True)
class Recovery:
    """The recipe for one set of pieces: `blocks = gather(results)`, then `blocks[missing] = weights @ blocks`."""

    sources: list[int]  # For each block, the piece that copies it or, if it is missing, some mixture.
    extra: list[int]  # Further mixtures, which make the solution more accurate.
    missing: list[int]  # The blocks that no piece copies.
    weights: np.ndarray
    amplification: float = 1.0  # The most by which the pieces' rounding errors are multiplied.

    def gather(self, results: Mapping[int, np.ndarray]) -> np.ndarray:
        """A new array of the pieces, in the order that `weights` takes them."""
        return np.array([results[piece] for piece in self.sources + self.extra])


def arrange(copies: list[int], k: int, pieces: frozenset[int]) -> tuple[list[int], list[int], list[int]]:
    """A `Recovery`'s sources, extra and missing. Piece i copies block `copies[i]`, or is a mixture if −1."""
    ordered = sorted(pieces)
    have = {copies[piece]: piece for piece in ordered}
    mixtures = iter([piece for piece in ordered if copies[piece] < 0])
    sources = [have[block] if block in have else next(mixtures) for block in range(k)]
    missing = [block for block in range(k) if block not in have]
    return sources, list(mixtures) if missing else [], missing


def cached(solve: Callable[..., Recovery], k: int, *known: object) -> Callable[[frozenset[int]], Recovery]:
    """`solve(*known, pieces)` with a cache that holds as many recoveries of k blocks as fit in CACHE_BYTES."""
    return lru_cache(maxsize=max(2, CACHE_BYTES // (8 * k * k + 200 * k + 1000)))(partial(solve, *known))


def by_stripe(results: Mapping[int, T], code: Code) -> list[Mapping[int, T]]:
    """Splits the results by stripe, and numbers each piece within its stripe."""
    if code.stripes == 1:
        return [results]
    stripes: list[dict[int, T]] = [{} for _ in range(code.stripes)]
    for piece, result in results.items():
        stripe, place = divmod(piece, code.stripe[0])
        stripes[stripe][place] = result
    return list(stripes)
