"""From a source to shards on the workers."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend.nodes import capacities
from ..codes.code import Code
from ..codes.encoding import Codec, Scheme, scheme
from ..engine.context import Context
from ..engine.resident import ResidentData
from .matrix_sources import MatrixSource
from .product import EncodedCopy
from .shard_kernel import ShardRecipe

MAX_PRESOLVED_WORKERS = 12  # workers, for at most 924 sets


@dataclass(frozen=True)
class EncodingInputs:
    """All that `encode` was told, apart from k. `sources` holds the matrix, and then perhaps its transpose."""

    sources: list[MatrixSource]
    options: dict[str, Any]

    def schemes(self, code: Code) -> list[Scheme]:
        return [scheme(code, source.surveys, **self.options) for source in self.sources]

    def bytes_each(self, code: Code) -> int:
        return sum(chosen.shard_bytes for chosen in self.schemes(code))


def load(
    resident: ResidentData,
    inputs: EncodingInputs,
    code: Code,
    kind: str = "product",
    enough: Callable[[Collection[int]], bool] | None = None,
) -> list[EncodedCopy]:
    """`enough` says which workers' shards are worth going on with. By default, those that decode."""
    context, schemes = resident.context, inputs.schemes(code)
    products: list[EncodedCopy] = []
    check_fit(context, size := sum(chosen.shard_bytes for chosen in schemes), code)
    remedy = "Raise tolerate=" if code.adaptive else "Use a smaller k"
    nodes = context.homes()
    try:
        context.held[resident] = size
        copies = list(zip(inputs.sources, schemes, ("forward", "transpose"), strict=False))
        # The transpose goes first, so that the other copy fills the holes that joining it leaves in the store.
        for source, chosen, direction in reversed(copies):
            notes, shards = source.encode(chosen, code.n, nodes)
            codec, lease = chosen.codec(notes), resident.lease()
            _presolve(codec, chosen.code)
            recipes = [ShardRecipe(references) for references in shards]
            context.master.load(
                lease.key, recipes, enough or chosen.code.decodable_by, context.timeout, remedy
            )
            copy = resident.copy(lease, chosen.code, kind=kind, direction=direction, shape=codec.shape)
            products.insert(0, EncodedCopy(copy, codec, source.labels))
    except BaseException:
        resident.close()
        raise
    return products


def _presolve(codec: Codec, code: Code) -> None:
    """A set of results not seen before adds 0.3 ms to its job. Where there are few sets, all are solved now."""
    if code.mds and code.chunks == 1 and code.n <= MAX_PRESOLVED_WORKERS:
        for pieces in itertools.combinations(range(code.n), code.k):
            codec.accurate(pieces)


def check_dense_fit(context: Context, matrix: Any, code: Code) -> None:
    """Refuses by shape alone, since reading a huge memory-mapped array to the end would take long."""
    if isinstance(matrix, np.ndarray):
        entry = 1 if hasattr(type(matrix), "characteristic") else 4  # the least that any code stores
        check_fit(context, matrix.size * entry / code.k, code)


def check_fit(context: Context, bytes_each: float, code: Code) -> None:
    setting, remedy = (
        (f"tolerate={code.n - code.k}", "Lower tolerate=") if code.adaptive else (f"k={code.k}", "Raise k")
    )
    context.check_fit(bytes_each, f"shards do not fit in memory: at {setting}", remedy)


def fullest_host(context: Context) -> tuple[str, int]:
    """The node with the most workers, and their number. On a single machine there is no such thing."""
    by_node = Counter(worker.node for worker in context.master.workers())
    return by_node.most_common(1)[0] if len(by_node) > 1 or len(capacities()) > 1 else ("", 0)


def warn_if_crowded(context: Context, code: Code) -> None:
    node, most = fullest_host(context)
    if 0 < (spare := code.n - code.k) < most:
        warnings.warn(
            f"node {node} holds {most} of this matrix's {code.n} workers, more than n−k = {spare}, so jobs will wait "
            f"if it is slow or lost. Add nodes, or {'raise tolerate=' if code.adaptive else 'lower k'}.",
            stacklevel=4,
        )
