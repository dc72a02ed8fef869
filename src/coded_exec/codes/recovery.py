"""How one set of pieces gives back the blocks, and the cache of such answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from .code import Code

CACHE_BYTES = 32 << 20


@dataclass(frozen=True)
class Recovery:
    """Block j starts as piece `sources[j]`. The `missing` ones are then `weights` @ (those, `extra`)."""

    sources: list[int]
    extra: list[int]
    missing: list[int]
    weights: np.ndarray
    amplification: float = 1.0  # of the pieces' rounding errors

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
    """`solve(*known, pieces)`, remembered for as many sets as fit in CACHE_BYTES."""
    return lru_cache(maxsize=max(2, CACHE_BYTES // (8 * k * k + 200 * k + 1000)))(partial(solve, *known))


def by_stripe(results: Mapping[int, Any], code: Code) -> list[Mapping[int, Any]]:
    """Each stripe's results, by their number within it."""
    if code.stripes == 1:
        return [results]
    stripes: list[dict[int, Any]] = [{} for _ in range(code.stripes)]
    for piece, result in results.items():
        stripe, place = divmod(piece, code.stripe[0])
        stripes[stripe][place] = result
    return list(stripes)
