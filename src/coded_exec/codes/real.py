"""Encoding and decoding in floating point, under any real generator.

Errors are stated row by row: |errorᵢ| ≤ bound · ‖rowᵢ‖ · ‖x‖. Rows that are added together share their
rounding errors, so rows of unlike size are first scaled by powers of two, which rounds nothing.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix, check_vector
from ..errors import AccuracyError
from .blocks import BlockPartition, shards, sparse_blocks
from .code import Code
from .kinds.gaussian import Gaussian
from .recovery import Recovery, arrange, by_stripe, cached
from .scaling import STRIP, ZERO_ROW, as_real, row_exponents, scale_back, scaled, strips
from .shard import Block, DenseBlock, Shard
from .survey import Survey

OWN_ROUNDING = 8  # added to the amplification, for what any product loses
MAX_FACTORS = 1 << 22  # rows whose scales are also kept as floats


class FloatSettings(NamedTuple):
    tolerance: float  # the default
    patience: float  # one more result is wanted while the amplification is above this
    spread: float  # rows whose norms are within this factor need no scaling
    tame: int  # norms within 2^±tame can neither overflow nor underflow on the way
    growth: float  # a sum's error is taken to grow as this power of its terms


FLOAT_SETTINGS = {8: FloatSettings(1e-8, 1e4, 4, 300, 0.5), 4: FloatSettings(1e-4, 1e3, 2, 30, 0)}


def _copies(rows: np.ndarray) -> list[int]:
    alone = (np.count_nonzero(rows, axis=1) == 1) & (rows.max(axis=1) == 1)
    return np.where(alone, rows.argmax(axis=1), -1).tolist()


def _recover(rows: np.ndarray, copies: list[int], dtype: np.dtype, pieces: frozenset[int]) -> Recovery:
    """Solves for the missing blocks alone, by least squares if there are pieces to spare."""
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
                inverse = np.linalg.inv(system.T).T  # this way round, inverse @ system is closest to I
        except np.linalg.LinAlgError:
            inverse = np.full(system.T.shape, np.nan)
        weights = np.concatenate([-inverse @ mixtures, inverse[:, len(missing) :]], axis=1)
        weights[:, missing] = inverse[:, : len(missing)]
        worst = float((np.abs(inverse) @ np.abs(mixtures).sum(axis=1)).max())
        amplification = math.inf if math.isnan(worst) else max(worst, 1.0)
        return Recovery(sources, extra, missing, weights.astype(dtype, copy=False), amplification)


@dataclass(frozen=True)
class RealScheme:
    code: Code
    partition: BlockPartition
    generator: np.ndarray  # carried, not redrawn, so that nodes with another NumPy encode alike
    dtype: np.dtype
    tolerance: float
    scaled: bool
    rounding: float  # the error bound, before amplification
    shard_bytes: int

    def bound(self, recovery: Recovery) -> float:
        return self.rounding * (recovery.amplification + OWN_ROUNDING)

    @cached_property
    def real(self) -> np.dtype:
        return np.finfo(self.dtype).dtype

    def encode(
        self, part: Matrix, norms: np.ndarray | None = None
    ) -> tuple[np.ndarray | None, Iterator[Shard]]:
        """The notes are the rows' exponents, if they are scaled."""
        exponents = row_exponents(part, norms=norms) if self.scaled else None
        return exponents, shards(self._pieces(part, exponents), self.code)

    def codec(self, notes: Sequence[np.ndarray | None]) -> "RealCodec":
        exponents = [part for part in notes if part is not None]
        return RealCodec(self, np.concatenate(exponents)[:, None] if exponents else None)

    def _converted(self, values: np.ndarray, exponents: np.ndarray | None) -> np.ndarray:
        """Dense rows in the working precision, each divided by 2^exponent."""
        if exponents is None:
            return np.ascontiguousarray(values, self.dtype)
        converted = np.empty(values.shape, self.dtype)
        for rows in strips(values):
            strip = values[rows].astype(np.result_type(self.dtype, values.dtype), copy=False)
            as_real(converted[rows])[:] = scaled(strip, exponents[rows])
        return converted

    def _pieces(self, part: Matrix, exponents: np.ndarray | None) -> Iterator[Sequence[Block]]:
        if sparse.issparse(part):
            each = None if exponents is None else np.repeat(exponents, np.diff(part.indptr))
            values = self._converted(part.data[:, None], each)[:, 0]
            yield from self._sparse_pieces(sparse.csr_array((values, part.indices, part.indptr), part.shape))
        else:
            rows = self._converted(part, exponents)
            for piece in self.partition.dense_pieces(
                rows, _copies(self.generator), self.code.stripe[1], self._mix
            ):
                yield [DenseBlock(piece)]

    def _mix(self, part: np.ndarray, height: int, pieces: list[int]) -> np.ndarray:
        """Mixes the blocks where they lie. A short block is added on its own, to save padding the part."""
        weights = self.generator[pieces].astype(self.real)
        values, whole = as_real(part), len(part) // height
        mixed = weights[:, :whole] @ values[: whole * height].reshape(whole, height * values.shape[1])
        if (rest := values[whole * height :].ravel()).size:
            for mixture, weight in zip(mixed, weights[:, whole], strict=True):
                mixture[: rest.size] += weight * rest
        return mixed.view(self.dtype).reshape(len(weights), height, -1)

    def _sparse_pieces(self, part: Matrix) -> Iterator[Sequence[Block]]:
        k, height = self.partition.blocks, self.partition.height(part.shape[0])
        place = np.arange(part.shape[0], dtype=part.indices.dtype)
        row, block = np.divmod(place, k) if self.partition.interleaved else np.divmod(place, height)[::-1]
        need = self.code.stripe[1]
        for start, own in product(range(0, k, need), self.generator.astype(self.real)):
            weights = np.pad(own, (start, k - need - start))
            used = (weights != 0)[block]
            mixer = sparse.csr_array((weights[block[used]], (row[used], place[used])), (height, len(place)))
            yield sparse_blocks(mixer @ part)


class RealQuery(NamedTuple):
    payload: np.ndarray
    vector: bool
    paired: bool  # a complex x for a real matrix travels as twice the columns
    exponents: np.ndarray | None  # of the columns, if they had to be scaled


class RealCodec:
    field = None

    def __init__(self, scheme: RealScheme, exponents: np.ndarray | None) -> None:
        self.shape, self.dtype = scheme.partition.shape, scheme.dtype
        self._scheme, self._exponents = scheme, exponents
        self._precision = FLOAT_SETTINGS[scheme.real.itemsize]
        self._complex = np.result_type(scheme.dtype, np.complex64)
        rows = scheme.generator
        self._recovery = cached(_recover, rows.shape[1], rows, _copies(rows), scheme.real)
        self._squares = 4.0**-self._precision.tame, 4.0**self._precision.tame
        self._factors = None  # multiplying is faster than ldexp, and as exact for tame exponents
        if exponents is not None and len(exponents) <= MAX_FACTORS:
            tame = (np.abs(exponents) < self._precision.tame) | (exponents == ZERO_ROW)
            with np.errstate(under="ignore"):
                self._factors = np.ldexp(scheme.real.type(1), exponents) if tame.all() else None

    def prepare(self, x: object) -> RealQuery:
        array = check_vector(x, self.shape[1])
        paired = array.dtype.kind == "c" and self.dtype.kind != "c"
        columns = np.array(array, complex if paired or self.dtype.kind == "c" else float, order="C")
        columns = columns.reshape(len(array), -1)
        exponents = None
        if not self._tame(columns):
            exponents = row_exponents(columns.T, "x")
            columns = np.ascontiguousarray(scaled(columns.T, exponents).view(columns.dtype).T)
            exponents = exponents.repeat(columns.itemsize // 8)
        payload = (as_real(columns) if paired else columns).astype(self.dtype, copy=False)
        return RealQuery(payload, array.ndim == 1, paired, exponents)

    def _tame(self, columns: np.ndarray) -> bool:
        """Whether x is finite and of ordinary size. Neither product below warns of overflow."""
        low, high = self._squares
        if columns.shape[1] == 1:
            return low < np.vdot(columns, columns).real < high
        values = as_real(columns)
        squares = np.einsum("ij,ij->j", values, values).reshape(columns.shape[1], -1).max(axis=1)
        return low < squares.min() and squares.max() < high

    def accurate(self, pieces: Collection[int]) -> bool:
        scheme = self._scheme
        for stripe in by_stripe(dict.fromkeys(pieces), scheme.code):
            recovery = self._recovery(frozenset(stripe))
            if recovery.amplification > self._precision.patience or scheme.bound(recovery) > scheme.tolerance:
                return False
        return True

    def decode(self, query: RealQuery, results: dict[int, np.ndarray]) -> tuple[np.ndarray, float]:
        scheme, stripes, bound = self._scheme, [], 0.0
        for stripe in by_stripe(results, scheme.code):
            recovery = self._recovery(frozenset(stripe))
            bound = max(bound, scheme.bound(recovery))
            if bound > scheme.tolerance:
                raise AccuracyError(f"from the {len(results)} results that came, {_shortfall(scheme, bound)}")
            blocks = as_real(recovery.gather(stripe))
            if recovery.missing:
                flat = blocks.reshape(len(blocks), -1)
                step = max(256, STRIP // 2 // len(flat))
                for start in range(0, flat.shape[1], step):
                    strip = flat[:, start : start + step]
                    strip[recovery.missing] = recovery.weights @ strip
            stripes.append(blocks[: len(recovery.sources)])
        value = scheme.partition.join(stripes[0] if len(stripes) == 1 else np.concatenate(stripes))
        if query.exponents is None and self._factors is not None:
            value *= self._factors
        elif query.exponents is not None or self._exponents is not None:
            scale_back(value, self._exponents, query.exponents)
        if query.paired or self.dtype.kind == "c":
            value = value.view(self._complex)
        return value[:, 0] if query.vector else value, bound


def _shortfall(scheme: RealScheme, bound: float) -> str:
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
    rows = code.rows()
    limits = np.finfo(dtype)
    precision = FLOAT_SETTINGS[limits.dtype.itemsize]
    min_log_norm, max_log_norm = (
        min(part.min_log_norm for part in surveys),
        max(part.max_log_norm for part in surveys),
    )
    mixes = -1 in _copies(rows)
    uneven = max_log_norm - min_log_norm > math.log2(precision.spread) or any(
        part.zero_rows for part in surveys
    )
    scale = max(max_log_norm, -min_log_norm) > precision.tame or (mixes and uneven)
    spread = 1.0 if not mixes else 2.0 if scale else 2 ** (max_log_norm - min_log_norm)
    terms = max(1, *(part.terms for part in surveys))
    weight = int(np.count_nonzero(rows, axis=1).max())
    chosen = RealScheme(
        code,
        partition,
        rows,
        dtype,
        precision.tolerance if tolerance is None else tolerance,
        scale,
        rounding=float(limits.eps) * spread * terms**precision.growth,
        shard_bytes=partition.shard_bytes(code, surveys, dtype.itemsize, weight),
    )
    hardest = _recover(rows, _copies(rows), limits.dtype, code.hardest or frozenset(range(len(rows))))
    if (bound := chosen.bound(hardest)) > chosen.tolerance:
        raise AccuracyError(f"at ({code.n}, {code.k}), even with every result, {_shortfall(chosen, bound)}")
    return chosen
