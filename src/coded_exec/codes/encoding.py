"""The way into the algebra: survey the row parts, choose a scheme, encode each part, then make the codec."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ..data.inputs import Matrix, check_matrix
from ..errors import AccuracyError, real
from .blocks import BlockPartition
from .code import Code
from .finite import field_scheme
from .kinds.reed_solomon import ReedSolomon
from .real import real_scheme
from .shard import Shard
from .striped import MANY_ROWS, StripedCode, striped_codes
from .survey import Survey, survey, symmetry

__all__ = ["Codec", "Matrix", "Query", "Scheme", "Survey", "check_matrix", "scheme", "survey", "symmetry"]

MAX_PIECES = 4096
TINY = 100_000  # entries, below which padding costs nothing worth avoiding


class Query(Protocol):
    @property
    def payload(self) -> np.ndarray:
        """What every worker is sent: a private, plain, C-contiguous array."""


class Codec(Protocol):
    """The driver's half of an encoded matrix. It holds nothing of the source, and threads may share it."""

    shape: tuple[int, int]
    dtype: np.dtype
    field: Any

    def prepare(self, x: Any) -> Query:
        """Checks x and copies it."""

    def accurate(self, pieces: Collection[int]) -> bool:
        """The wait rule, for a set that decodes: False if one more result is wanted."""

    def decode(self, query: Any, results: dict[int, np.ndarray]) -> tuple[np.ndarray, float | None]:
        """The product, and the bound on its error as a share of ‖row‖·‖x‖ (None if it is exact)."""


class Scheme(Protocol):
    """Every choice about one matrix, so that its parts can be encoded anywhere, and again, alike."""

    @property
    def code(self) -> Code:
        """The code that was asked for, as it was fitted to the matrix."""

    @property
    def shard_bytes(self) -> int:
        """About the memory of the worker that holds most."""

    def encode(self, part: Matrix, norms: np.ndarray | None = None) -> tuple[Any, Iterator[Shard]]:
        """The decoder's notes on this part, and its shard for each worker, which may be a view of it.

        If the part is only a band of columns, `norms` has log₂ of the whole rows' norms.
        """

    def codec(self, notes: Sequence[Any]) -> Codec: ...


def _working_dtype(surveys: Sequence[Survey], asked: Any) -> np.dtype:
    dtype = np.dtype(float if asked is None else asked)
    if dtype not in (np.float32, np.float64, np.complex64, np.complex128):
        raise ValueError(
            f"dtype must be float32, float64, complex64 or complex128, not {dtype}. "
            "For exact integers, use code='reed-solomon'."
        )
    return np.result_type(dtype, np.complex64) if any(part.dtype.kind == "c" for part in surveys) else dtype


def _refuse(what: str, **options: Any) -> None:
    for option, value in options.items():
        if value is not None:
            raise ValueError(f"{option}= does not apply to {what}.")


def scheme(
    code: Code,
    surveys: Sequence[Survey],
    *,
    default_code: bool,
    dtype: Any = None,
    tolerance: float | None = None,
    precision: int | None = None,
) -> Scheme:
    """`surveys` has one entry for each row part. `default_code` says that the user named no code."""
    if not surveys:
        raise ValueError("the list of row parts is empty")
    columns = surveys[0].shape[1]
    for index, part in enumerate(surveys):
        if part.shape[1] != columns:
            raise ValueError(
                f"row parts must have the same number of columns, but part 1 has {columns} "
                f"and part {index + 1} has {part.shape[1]}"
            )
    if tolerance is not None:
        tolerance = real("tolerance", tolerance, positive=True)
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
        _refuse(
            "a galois array, whose results are exact", dtype=dtype, tolerance=tolerance, precision=precision
        )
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
        partition = BlockPartition(
            heights, columns, code.blocks, code.interleaved and all(sparse) and not code.exact
        )
        if field is not None:
            return field_scheme(code, surveys, partition)
        if code.exact:
            from .integers import integer_scheme  # imports Numba

            return integer_scheme(code, surveys, partition, tolerance, precision)
        return real_scheme(code, surveys, partition, _working_dtype(surveys, dtype), tolerance)

    if not isinstance(code, StripedCode):
        return fitted(code if type(code) is kind else kind(code.n, code.k, code.chunks))
    rows = heights if sum(heights) * columns > TINY else [MANY_ROWS]
    *better, last = striped_codes(
        kind, code.n, code.n - code.k, rows, field.order if field else math.inf, any(sparse)
    )
    for choice in better:
        with contextlib.suppress(AccuracyError):
            return fitted(choice)
    return fitted(last)
