"""Chooses how to encode a matrix, from the code that was asked for and the surveys of its row parts.

A matrix goes through the algebra in these steps:

1. `survey` measures each row part.
2. `scheme`, here, checks the options and chooses the arithmetic.
3. `Scheme.encode` turns each part into a shard for each worker.
4. `Scheme.codec` makes the driver's `Codec`.
5. In each job, `Codec.prepare` lays out x, the workers call `Shard.multiply`, and `Codec.decode` gives the
   product.
"""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from ..data.inputs import require_same_width
from ..errors import AccuracyError, checked_float
from .blocks import BlockPartition
from .code import Code
from .finite import field_scheme
from .kinds.reed_solomon import ReedSolomon
from .real import real_scheme
from .scheme import Scheme
from .striped import MANY_ROWS, StripedCode, striped_codes
from .survey import Survey

MAX_PIECES = 4096  # The most pieces in one stripe.
TINY = 100_000  # In a matrix of up to this many entries, padding costs too little to be worth avoiding.


def _working_dtype(surveys: Sequence[Survey], asked: DTypeLike | None) -> np.dtype:
    """The type in which a real code works: the one asked for, made complex if any part is."""
    dtype = np.dtype(float if asked is None else asked)
    if dtype not in (np.float32, np.float64, np.complex64, np.complex128):
        raise ValueError(
            f"dtype must be float32, float64, complex64 or complex128, not {dtype}. "
            "For exact integers, use code='reed-solomon'."
        )
    return np.result_type(dtype, np.complex64) if any(part.dtype.kind == "c" for part in surveys) else dtype


def _refuse(what: str, **options: object) -> None:
    for option, value in options.items():
        if value is not None:
            raise ValueError(f"{option}= does not apply to {what}.")


def scheme(
    code: Code,
    surveys: Sequence[Survey],
    *,
    default_code: bool,
    dtype: DTypeLike | None = None,
    tolerance: float | None = None,
    precision: int | None = None,
) -> Scheme:
    """The scheme for a matrix whose row parts have these surveys.

    `default_code` says that the user named no code. For no k, the code is chosen again to suit the matrix: the best
    one that meets the tolerance is taken.
    """
    if not surveys:
        raise ValueError("the list of row parts is empty")
    columns = surveys[0].shape[1]
    for number, part in enumerate(surveys, 1):
        require_same_width("part 1", columns, f"part {number}", part.shape[1])
    if tolerance is not None:
        tolerance = checked_float("tolerance", tolerance, positive=True)
    field = next((part.field for part in surveys if part.field is not None), None)
    kind = type(code.inner if isinstance(code, StripedCode) else code)
    if field is not None:
        kind = ReedSolomon if default_code else kind
        if any(part.field is not field for part in surveys):
            raise TypeError("all row parts must be over the same field")
        if not kind.in_fields:
            raise TypeError(
                f"the {kind.name} code is for real numbers. For a galois array, use reed-solomon or repetition."
            )
        what = "a galois array, whose results are exact"
        _refuse(what, dtype=dtype, tolerance=tolerance, precision=precision)
    elif kind.exact:
        _refuse(f"code={kind.name!r}, whose accuracy is set by precision=", dtype=dtype)
    else:
        _refuse(f"the {kind.name} code. For fixed point, use code='reed-solomon'", precision=precision)
    heights, sparse = tuple(part.shape[0] for part in surveys), [part.nnz is not None for part in surveys]

    def fitted(code: Code) -> Scheme:
        if code.stripe[0] > MAX_PIECES:
            raise ValueError(
                f"workers × chunks must be at most {MAX_PIECES:,}, not {code.n} × {code.chunks}. Use fewer."
            )
        interleaved = code.interleaved and all(sparse) and not code.exact
        partition = BlockPartition(heights, columns, code.blocks, interleaved)
        if field is not None:
            return field_scheme(code, surveys, partition, field)
        if code.exact:
            from .integers import integer_scheme  # It imports Numba, which is slow.

            return integer_scheme(code, surveys, partition, tolerance, precision)
        return real_scheme(code, surveys, partition, _working_dtype(surveys, dtype), tolerance)

    if not isinstance(code, StripedCode):
        return fitted(code if type(code) is kind else kind(code.n, code.k, code.chunks))
    rows = heights if sum(heights) * columns > TINY else [MANY_ROWS]
    order = field.order if field else math.inf
    *better, last = striped_codes(kind, code.n, code.n - code.k, rows, order, any(sparse))
    for choice in better:
        with contextlib.suppress(AccuracyError):
            return fitted(choice)
    return fitted(last)
