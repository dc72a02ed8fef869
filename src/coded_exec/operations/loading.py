"""From a source to shards on the workers."""

import itertools
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codes.code import Code
from ..codes.encoding import Codec, Scheme, scheme
from ..errors import CodedExecError
from ..runtime.pool import Pool, Stored
from ..scheduling.policies import Policy
from .products import Context, Copy, Products
from .sources import Source

MOST_REHEARSED = 12  # workers, for at most 924 sets


@dataclass(frozen=True)
class Recipe:
    """All that `encode` was told, apart from k. `sources` holds the matrix, and then perhaps its transpose."""

    name: str
    sources: list[Source]
    options: dict[str, Any]

    def schemes(self, layout: Code) -> list[Scheme]:
        return [scheme(layout, source.surveys, **self.options) for source in self.sources]

    def bytes_each(self, layout: Code) -> int:
        return sum(chosen.shard_bytes for chosen in self.schemes(layout))


def load(context: Context, recipe: Recipe, layout: Code, policy: Policy) -> Products:
    pool, schemes = context.master.pool, recipe.schemes(layout)
    layout = schemes[0].code
    check_fit(pool, sum(chosen.shard_bytes for chosen in schemes), layout.n, layout.k)
    copies: list[Copy] = []
    try:
        for source, chosen in zip(recipe.sources, schemes, strict=True):
            notes, shards = source.encode(chosen, layout.n)
            codec = chosen.codec(notes)
            _rehearse(codec, layout)
            key = pool.load(Stored(shards, chosen.shard_bytes), layout, context.timeout)
            copies.append(Copy(key, codec, "transpose" if copies else "forward"))
    except BaseException:
        for copy in copies:
            pool.unload(copy.key)
        raise
    return Products(context, recipe.name, layout, policy, copies)


def _rehearse(codec: Codec, layout: Code) -> None:
    """A set of results not seen before adds 0.3 ms to its job. Where there are few sets, all are solved now."""
    if layout.mds and layout.chunks == 1 and layout.n <= MOST_REHEARSED:
        for pieces in itertools.combinations(range(layout.n), layout.k):
            codec.accurate(pieces)


def check_dense_fit(pool: Pool, matrix: Any, layout: Code) -> None:
    """Refuses by shape alone, since reading a huge memory-mapped array to the end would take long."""
    if isinstance(matrix, np.ndarray):
        entry = 1 if hasattr(type(matrix), "characteristic") else 4  # the least that any code stores
        check_fit(pool, matrix.size * entry / layout.k, layout.n, layout.k)


def check_fit(pool: Pool, bytes_each: float, n: int, k: int) -> None:
    if bytes_each > (room := pool.room()):
        raise CodedExecError(
            f"the shards do not fit in memory: at k={k}, each of the {n} workers would hold at least "
            f"{bytes_each / 1e6:,.0f} MB, and there is room for {max(room, 0) / 1e6:,.0f} MB each. "
            "Raise k, close other matrices, or add nodes."
        )


def warn_if_crowded(pool: Pool, layout: Code) -> None:
    """On a single machine, or with no redundancy, there is nothing to learn from this warning."""
    by_node = defaultdict(list)
    for worker in pool.info():
        by_node[worker.node].append(worker.index)
    node, most = max(by_node.items(), key=lambda entry: len(entry[1]))
    spare = layout.n - layout.k
    if 0 < spare < len(most) and (len(by_node) > 1 or pool.has_other_nodes()):
        warnings.warn(
            f"node {node} holds {len(most)} of this matrix's {layout.n} workers, more than n−k = {spare}, so jobs "
            "will wait if it is slow or lost. Add nodes, or lower k.",
            stacklevel=3,
        )
