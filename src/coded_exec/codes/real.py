"""Encoding and decoding in floating point, under any real generator.

Errors are stated row by row: |errorᵢ| ≤ bound · ‖rowᵢ‖ · ‖x‖. Three things keep the bound small.

- Rows that are added together share their rounding errors, so a large row would drown a small one. Rows of unlike
  size are therefore first scaled by powers of two, which rounds nothing.
- Decoding multiplies the pieces' errors by a factor, the *amplification*, which depends on the set of pieces. It
  is computed for each set, and a job whose set is ill conditioned waits for one more piece.
- Long sums are made in short runs: see `long_sums`.

If the bound is still above the tolerance, there is an `AccuracyError` and no result.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix, check_vector
from ..errors import AccuracyError
from .blocks import BlockPartition, sparse_blocks, sparse_rows
from .code import Code
from .kinds.gaussian import Gaussian
from .recovery import Recovery, arrange, by_stripe, cached
from .scaling import STRIP, ZERO_ROW, as_real, row_exponents, scale_back, scaled, strips
from .scheme import Codec, Exponents, Query, Scheme
from .shard import Block, DenseBlock
from .survey import Survey

OWN_ROUNDING = 8  # This is added to the amplification, to cover what even an uncoded product loses.
MAX_FACTORS = 1 << 22  # Up to this many rows, the codec also keeps each row's scale as a float, for speed.


class FloatSettings(NamedTuple):
    """What is tuned differently in single and in double precision."""

    tolerance: float  # The default of `tolerance=`.
    max_amplification: float  # Above this, a job waits for one more piece.
    max_spread: float  # Rows whose norms are within this factor of each other need no scaling.
    safe_exponent: int  # Norms within 2 to ± this power can neither overflow nor underflow on the way.
    growth: float  # A sum's error is taken to grow as this power of the number of its terms.


# The key is the bytes in a real number.
FLOAT_SETTINGS = {8: FloatSettings(1e-8, 1e4, 4, 300, 0.5), 4: FloatSettings(1e-4, 1e3, 2, 30, 0)}


def _copies(rows: np.ndarray) -> list[int]:
    """For each row of a generator, the block that it copies, or −1 if it is a mixture."""
    alone = (np.count_nonzero(rows, axis=1) == 1) & (rows.max(axis=1) == 1)
    return np.where(alone, rows.argmax(axis=1), -1).tolist()


def _recover(rows: np.ndarray, copies: list[int], dtype: np.dtype, pieces: frozenset[int]) -> Recovery:
    """Solves for the missing blocks alone, by least squares if there are pieces to spare.

    A mixture's rounding error is about the sum of its weights' sizes, and the inverse passes that on to each
    block. So the amplification is the largest entry of |inverse| · |mixtures| · 1. It is infinite for a singular
    system.
    """
    k = rows.shape[1]
    sources, extra, missing = arrange(copies, k, pieces)
    if not missing:
        return Recovery(sources, extra, missing, np.empty((0, k), dtype))
    mixtures = rows[[sources[block] for block in missing] + extra]
    system = mixtures[:, missing]
    with np.errstate(all="ignore"):
        try:
            if extra:
                q, r = np.linalg.qr(system)
                inverse = np.linalg.inv(r.T).T @ q.T
            else:
                # Inverting the transpose makes inverse @ system, which decoding relies on, closest to I.
                inverse = np.linalg.inv(system.T).T
        except np.linalg.LinAlgError:
            inverse = np.full(system.T.shape, np.nan)
        # The missing blocks are inverse @ (the mixtures' results − what the known blocks put into them).
        weights = np.concatenate([-inverse @ mixtures, inverse[:, len(missing) :]], axis=1)
        weights[:, missing] = inverse[:, : len(missing)]
        worst = float((np.abs(inverse) @ np.abs(mixtures).sum(axis=1)).max())
        amplification = math.inf if math.isnan(worst) else max(worst, 1.0)
        return Recovery(sources, extra, missing, weights.astype(dtype, copy=False), amplification)


@dataclass(frozen=True)
class RealScheme(Scheme):
    # It is carried, and not drawn again, so that nodes with another NumPy encode alike.
    generator: np.ndarray
    tolerance: float
    rounding: float  # The error bound before amplification, as a share of ‖row‖·‖x‖.

    def bound(self, recovery: Recovery) -> float:
        return self.rounding * (recovery.amplification + OWN_ROUNDING)

    @cached_property
    def real(self) -> np.dtype:
        """The real type with the working precision."""
        return np.finfo(self.dtype).dtype

    def codec(self, exponents: Sequence[Exponents]) -> Codec:
        return RealCodec(self, exponents)

    def plain(self, blocks: list[Any]) -> list[Matrix]:
        return [blocks[0].rows if isinstance(blocks[0], DenseBlock) else sparse_rows(blocks)]

    def _converted(self, values: np.ndarray, exponents: np.ndarray | None) -> np.ndarray:
        """Dense rows in the working precision, each divided by 2^exponent."""
        if exponents is None:
            return np.ascontiguousarray(values, self.dtype)
        converted = np.empty(values.shape, self.dtype)
        for rows in strips(values):
            strip = values[rows].astype(np.result_type(self.dtype, values.dtype), copy=False)
            as_real(converted[rows])[:] = scaled(strip, exponents[rows])
        return converted

    def pieces(self, part: Matrix, exponents: Exponents) -> Iterator[Sequence[Block]]:
        if isinstance(part, np.ndarray):
            rows, copies = self._converted(part, exponents), _copies(self.generator)
            pieces = self.partition.dense_pieces(rows, copies, self.code.stripe[1], self._mix)
            return ([DenseBlock(piece)] for piece in pieces)
        by_entry = None if exponents is None else np.repeat(exponents, np.diff(part.indptr))
        values = self._converted(part.data[:, None], by_entry)[:, 0]
        return self._sparse_pieces(sparse.csr_array((values, part.indices, part.indptr), part.shape))

    def _mix(self, part: np.ndarray, height: int, pieces: list[int]) -> np.ndarray:
        """Those pieces of a stripe, without copying its blocks. A short last block is added apart, to save padding."""
        weights = self.generator[pieces].astype(self.real)
        values, whole = as_real(part), len(part) // height
        mixed = weights[:, :whole] @ values[: whole * height].reshape(whole, height * values.shape[1])
        if (rest := values[whole * height :].ravel()).size:
            for mixture, weight in zip(mixed, weights[:, whole], strict=True):
                mixture[: rest.size] += weight * rest
        return mixed.view(self.dtype).reshape(len(weights), height, -1)

    def _sparse_pieces(self, part: sparse.csr_array) -> Iterator[Sequence[Block]]:
        """Each piece is a sparse product: `mixer` adds each of the part's rows, weighted, to its row of the piece."""
        blocks, height = self.partition.blocks, self.partition.height(part.shape[0])
        place = np.arange(part.shape[0], dtype=part.indices.dtype)
        row, block = (
            np.divmod(place, blocks) if self.partition.interleaved else np.divmod(place, height)[::-1]
        )
        k = self.code.stripe[1]
        for start, in_stripe in product(range(0, blocks, k), self.generator.astype(self.real)):
            weights = np.pad(in_stripe, (start, blocks - k - start))
            used = (weights != 0)[block]
            mixer = sparse.csr_array((weights[block[used]], (row[used], place[used])), (height, len(place)))
            yield sparse_blocks(mixer @ part)


class RealCodec(Codec):
    _scheme: RealScheme

    def __init__(self, scheme: RealScheme, exponents: Sequence[Exponents]) -> None:
        super().__init__(scheme, exponents)
        self._settings = FLOAT_SETTINGS[scheme.real.itemsize]
        self._complex = np.result_type(scheme.dtype, np.complex64)
        rows, safe = scheme.generator, self._settings.safe_exponent
        self._recovery = cached(_recover, rows.shape[1], rows, _copies(rows), scheme.real)
        self._safe_squares = 4.0**-safe, 4.0**safe  # The range of ‖x‖² in which x needs no scaling.
        # Each row's scale as a float. Multiplying is faster than ldexp, and as exact for safe exponents.
        self._factors = None
        if self._exponents is not None and len(self._exponents) <= MAX_FACTORS:
            all_safe = ((np.abs(self._exponents) < safe) | (self._exponents == ZERO_ROW)).all()
            with np.errstate(under="ignore"):
                self._factors = np.ldexp(scheme.real.type(1), self._exponents) if all_safe else None

    def prepare(self, x: object) -> Query:
        array = check_vector(x, self.shape[1])
        # A complex x for a real matrix travels as twice as many real columns.
        paired = array.dtype.kind == "c" and self.dtype.kind != "c"
        columns = np.array(array, complex if paired or self.dtype.kind == "c" else float, order="C")
        columns = columns.reshape(len(array), -1)
        exponents = None
        if not self._is_safe(columns):
            exponents = row_exponents(columns.T, "x")
            columns = np.ascontiguousarray(scaled(columns.T, exponents).view(columns.dtype).T)
            exponents = exponents.repeat(columns.itemsize // 8)
        payload = (as_real(columns) if paired else columns).astype(self.dtype, copy=False)
        return Query(payload, array.ndim == 1, paired, exponents)

    def _is_safe(self, columns: np.ndarray) -> bool:
        """Whether x is finite and needs no scaling. `vdot` and `einsum` are used since neither warns of overflow."""
        low, high = self._safe_squares
        if columns.shape[1] == 1:
            return low < np.vdot(columns, columns).real < high
        values = as_real(columns)
        squares = np.einsum("ij,ij->j", values, values).reshape(columns.shape[1], -1).max(axis=1)
        return low < squares.min() and squares.max() < high

    def accurate(self, pieces: Collection[int]) -> bool:
        scheme, limit = self._scheme, self._settings.max_amplification
        for stripe in by_stripe(dict.fromkeys(pieces), scheme.code):
            recovery = self._recovery(frozenset(stripe))
            if recovery.amplification > limit or scheme.bound(recovery) > scheme.tolerance:
                return False
        return True

    def decode(self, query: Query, results: dict[int, np.ndarray]) -> tuple[np.ndarray, float]:
        scheme, stripes, bound = self._scheme, [], 0.0
        for stripe in by_stripe(results, scheme.code):
            recovery = self._recovery(frozenset(stripe))
            bound = max(bound, scheme.bound(recovery))
            if bound > scheme.tolerance:
                raise AccuracyError(f"from the {len(results)} results that came, {_shortfall(scheme, bound)}")
            blocks = as_real(recovery.gather(stripe))
            if recovery.missing:
                flat = blocks.reshape(len(blocks), -1)
                step = max(256, STRIP // 2 // len(flat))  # This many columns at a time stay in cache.
                for start in range(0, flat.shape[1], step):
                    strip = flat[:, start : start + step]
                    strip[recovery.missing] = recovery.weights @ strip
            stripes.append(blocks[: len(recovery.sources)])
        value = scheme.partition.join(stripes)
        if query.exponents is None and self._factors is not None:
            value *= self._factors
        elif query.exponents is not None or self._exponents is not None:
            scale_back(value, self._exponents, query.exponents)
        if query.paired or self.dtype.kind == "c":
            value = value.view(self._complex)
        return value[:, 0] if query.vector else value, bound


def _shortfall(scheme: RealScheme, bound: float) -> str:
    """The end of an error's message: by how much the tolerance is missed, and what the user can do."""
    remedies = ["raise tolerance=", "use code='reed-solomon', which loses nothing in decoding"]
    if scheme.code.name != Gaussian.name and not scheme.code.repeats:
        remedies.insert(0, "use code='gaussian'")
    if scheme.real.itemsize == 4:
        remedies.insert(0, "leave dtype= out for double precision")
    return (
        f"the {scheme.code.name} code's error could be {bound:.1e} of ‖row‖·‖x‖, above the tolerance of "
        f"{scheme.tolerance:.1e}. You can {', or '.join(remedies)}."
    )


def real_scheme(
    code: Code, surveys: Sequence[Survey], partition: BlockPartition, dtype: np.dtype, tolerance: float | None
) -> RealScheme:
    """Decides whether to scale the rows, and refuses a code that could not meet the tolerance."""
    rows, limits = code.rows(), np.finfo(dtype)
    settings, copies = FLOAT_SETTINGS[limits.dtype.itemsize], _copies(rows)
    least, most = min(part.min_log_norm for part in surveys), max(part.max_log_norm for part in surveys)
    mixes = -1 in copies
    uneven = most - least > math.log2(settings.max_spread) or any(part.zero_rows for part in surveys)
    scale = max(most, -least) > settings.safe_exponent or (mixes and uneven)
    # A row takes on the errors of the rows that it is mixed with, which may be larger by this factor.
    spread = 1.0 if not mixes else 2.0 if scale else 2 ** (most - least)
    terms = max(1, *(part.terms for part in surveys))
    rounding = float(limits.eps) * spread * terms**settings.growth
    size = partition.shard_bytes(code, surveys, dtype.itemsize, int(np.count_nonzero(rows, axis=1).max()))
    tolerance = settings.tolerance if tolerance is None else tolerance
    chosen = RealScheme(code, partition, dtype, scale, size, rows, tolerance, rounding)
    hardest = _recover(rows, copies, limits.dtype, code.hardest or frozenset(range(len(rows))))
    if (bound := chosen.bound(hardest)) > tolerance:
        raise AccuracyError(f"at ({code.n}, {code.k}), even with every result, {_shortfall(chosen, bound)}")
    return chosen
