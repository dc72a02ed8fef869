"""Encodes a matrix and loads its shards onto the workers, once it is known that they fit in memory."""

import itertools
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codes.code import Code
from ..codes.encoding import scheme
from ..codes.scheme import Codec, Scheme
from ..data.inputs import field_of
from ..engine.context import Context
from ..engine.resident import ResidentData
from ..scheduling.placement import Placement
from .matrix_sources import MatrixSource
from .product import EncodedCopy
from .recoding import Recoder, arrangement

MAX_PRESOLVED_WORKERS = 12  # With this many workers there are at most 924 sets of k.


@dataclass(frozen=True)
class EncodingInputs:
    """All that encoding needs apart from the code, so that several codes can be tried on one matrix."""

    sources: list[MatrixSource]  # The matrix, and then its transpose if that needs a copy of its own.
    options: dict[str, Any]  # Keyword arguments for `codes.encoding.scheme`, as the user gave them.
    placement: Placement
    # With no k, the user's `code=` and `tolerate=`, by which the matrix is encoded again for other workers.
    adapts: tuple[object, int | None] | None = None

    def schemes(self, code: Code) -> list[Scheme]:
        return [scheme(code, source.surveys, **self.options) for source in self.sources]

    def bytes_each(self, code: Code) -> int:
        """An estimate of the memory of the worker that would hold most."""
        return sum(chosen.shard_bytes for chosen in self.schemes(code))


def load(
    resident: ResidentData,
    inputs: EncodingInputs,
    code: Code,
    kind: str = "product",
    enough: Callable[[Collection[int]], bool] | None = None,
) -> list[EncodedCopy]:
    """Encodes each source and loads it onto the workers. If anything fails, `resident` is closed.

    `kind` is what the jobs' records call them. `enough` says whether to go on when only these workers have taken
    their shards. By default, they must be able to finish a job.
    """
    context, schemes = resident.context, inputs.schemes(code)
    products: list[EncodedCopy] = []
    placement = inputs.placement
    check_fit(context, sum(chosen.shard_bytes for chosen in schemes), code, placement)
    remedy = "Raise tolerate=" if code.adaptive else "Use a smaller k"
    nodes = context.homes(placement)
    try:
        copies = list(zip(inputs.sources, schemes, ("forward", "transpose"), strict=False))
        # The transpose goes first, so that the other copy fills the holes that joining it leaves in the store.
        for source, chosen, direction in reversed(copies):
            exponents, shards, runs = source.encode(chosen, code.n, nodes)
            arranged = arrangement(chosen, exponents, shards, placement.workers)
            _presolve(codec := arranged.details.codec, chosen.code)
            recoder = Recoder(source.surveys, runs, inputs.options, *inputs.adapts) if inputs.adapts else None
            fields = {"kind": kind, "direction": direction, "shape": codec.shape}
            copy = resident.load(arranged, placement.epoch, remedy, recoder, enough, **fields)
            products.insert(0, EncodedCopy(copy, codec, source.labels))
    except BaseException:
        resident.close()
        raise
    return products


def _presolve(codec: Codec, code: Code) -> None:
    """Fills the codec's cache, where there are few sets of pieces. A set not seen before adds 0.3 ms to its job."""
    if code.mds and code.chunks == 1 and code.n <= MAX_PRESOLVED_WORKERS:
        for pieces in itertools.combinations(range(code.n), code.k):
            codec.accurate(pieces)


def check_dense_fit(context: Context, matrix: object, code: Code, placement: Placement) -> None:
    """Refuses an array that is too large by its shape alone, since surveying a huge mapped one would take long."""
    if isinstance(matrix, np.ndarray):
        entry = 1 if field_of(matrix) else 4  # No code stores an entry in fewer bytes.
        check_fit(context, matrix.size * entry / code.k, code, placement)


def check_fit(context: Context, bytes_each: float, code: Code, placement: Placement) -> None:
    setting = f"tolerate={code.n - code.k}" if code.adaptive else f"k={code.k}"
    remedy = "Lower tolerate=" if code.adaptive else "Raise k"
    context.check_fit(bytes_each, f"shards do not fit in memory: at {setting}", remedy, placement)


def warn_if_crowded(context: Context, code: Code, placement: Placement) -> None:
    """Warns if one node holds more workers than the code can do without."""
    node, most = context.fullest_host(placement)
    if 0 < (spare := code.n - code.k) < most:
        warnings.warn(
            f"node {node} holds {most} of this matrix's {code.n} workers, more than n−k = {spare}, so jobs will wait "
            f"if it is slow or lost. Add nodes, or {'raise tolerate=' if code.adaptive else 'lower k'}.",
            stacklevel=4,
        )
