"""Reed–Solomon for ordinary numbers: integers exactly, and floats in fixed point.

The matrix is coded modulo a few primes, and the Chinese remainder theorem gives back each result. Decoding
rounds nothing, so the bits do not depend on which workers answered. The matrix alone sets how many primes
there are. An x too large for them is split into limbs, which travel as extra columns.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix, check_vector
from ..errors import AccuracyError, whole
from .blocks import BlockPartition, shards
from .code import Code
from .fields.prime import PrimeField
from .finite import FieldDecoder, FieldEncoder
from .scaling import row_exponents, scale_back, scaled, strips
from .shard import ResidueStack, Shard
from .survey import Survey

PRIMES = (2147483647, 2147483629, 2147483587, 2147483579)  # the largest below 2³¹
PRECISION = 45  # bits, by default: the most that three primes hold
MIN_PRECISION, MAX_PRECISION = 8, 60
MIN_LIMB = 12  # bits. With fewer, another prime costs less than the extra columns.


def _fixed(values: np.ndarray, exponents: np.ndarray, precision: int) -> np.ndarray:
    """Rows rounded to integers, at a norm of about 2^precision. Complex numbers become pairs."""
    return np.rint(scaled(values, exponents - precision)).astype(np.int64)


def _modulo(integers: np.ndarray, p: int) -> np.ndarray:
    wide = integers.astype(np.uint64 if integers.dtype.kind == "u" else np.int64, copy=False)
    return wide - wide // p * p  # NumPy vectorises division by a constant, but not the remainder


def _digits(residues: list[np.ndarray]) -> list[np.ndarray]:
    """Garner's algorithm: the number nearest 0 with these residues is d₀ + d₁p₀ + d₂p₀p₁ + …, |dᵢ| < pᵢ/2."""
    digits: list[np.ndarray] = []
    for residue, p in zip(residues, PRIMES, strict=False):
        rest = residue.astype(np.int64)
        for digit, earlier in zip(digits, PRIMES, strict=False):
            rest = _modulo((rest - digit) * pow(earlier, -1, p), p)
        digits.append(rest - (rest > p // 2) * p)
    return digits


def _rounded_sum(terms: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """Σ digit · weight in floating point, in a fixed order that no BLAS can change."""
    total = np.zeros(terms[0][0].shape)
    for digit, weight in terms:
        total += digit * float(weight)
    return total


def _exact_sum(terms: list[tuple[np.ndarray, int]], largest: float) -> np.ndarray:
    """Σ digit · weight as int64, if it fits. It is known to be below 2^largest."""
    total = np.zeros(terms[0][0].shape, np.int64)
    for digit, weight in terms:
        total += digit * np.uint64(weight % 2**64).view(np.int64)  # wrapping is harmless if the sum fits
    if largest > 62:
        doubtful = _rounded_sum([(np.abs(digit), weight) for digit, weight in terms]) > 2**63 * 0.999
        for place in zip(*np.nonzero(doubtful), strict=True):
            if (true := sum(int(digit[place]) * weight for digit, weight in terms)) != int(total[place]):
                raise AccuracyError(
                    f"row {place[0]} of the product is {true:,}, which does not fit int64. "
                    "Pass x as floats for a rounded result, or work modulo a prime with a galois array."
                )
    return total


@dataclass(frozen=True)
class IntegerScheme:
    code: Code
    encoders: tuple[FieldEncoder, ...]  # one for each prime
    dtype: np.dtype  # int64 for a matrix that is held exactly; else the matrix is in fixed point
    precision: int
    gain: float  # log₂ of the largest ‖row‖₁, or more
    limb: int  # the bits of x that one column may hold
    bound: float  # on the error, wherever something is rounded
    tolerance: float
    shard_bytes: int

    def encode(
        self, part: Matrix, norms: np.ndarray | None = None
    ) -> tuple[np.ndarray | None, Iterator[Shard]]:
        """The notes are the rows' exponents, if they are in fixed point."""
        exponents = None if self.dtype.kind == "i" else row_exponents(part, norms=norms)
        by_prime = [each.encode(self._residues(part, exponents, each.field.order)) for each in self.encoders]
        return exponents, shards(
            ([ResidueStack(blocks)] for blocks in zip(*by_prime, strict=True)), self.code
        )

    def codec(self, notes: Sequence[np.ndarray | None]) -> "IntegerCodec":
        exponents = [part for part in notes if part is not None]
        return IntegerCodec(self, np.concatenate(exponents)[:, None] if exponents else None)

    def _residues(self, part: Matrix, exponents: np.ndarray | None, p: int) -> Matrix:
        """The part modulo p. A complex entry becomes two columns."""
        pair = 2 if self.dtype.kind == "c" else 1
        if sparse.issparse(part):
            each = None if exponents is None else np.repeat(exponents, np.diff(part.indptr))
            values = self._residues(part.data[:, None], each, p).ravel()
            indices = (pair * part.indices.astype(np.int64)[:, None] + np.arange(pair)).ravel()
            shape = part.shape[0], pair * part.shape[1]
            return sparse.csr_array((values, indices, pair * part.indptr.astype(np.int64)), shape)
        residues = np.empty((len(part), pair * part.shape[1]), np.uint32)
        for rows in strips(part):
            strip = part[rows]
            if exponents is not None:
                strip = _fixed(strip.astype(self.dtype, copy=False), exponents[rows], self.precision)
            residues[rows] = _modulo(strip, p)
        return residues


class IntegerQuery(NamedTuple):
    payload: np.ndarray
    vector: bool
    paired: bool  # the result's columns are real and imaginary parts in turn
    exponents: np.ndarray | None  # of the columns, if x is in fixed point
    bits: int
    limbs: int


class IntegerCodec:
    field = None

    def __init__(self, scheme: IntegerScheme, exponents: np.ndarray | None) -> None:
        self.shape, self.dtype = scheme.encoders[0].partition.shape, scheme.dtype
        self._scheme, self._exponents = scheme, exponents
        self._decoders = [FieldDecoder(encoder) for encoder in scheme.encoders]

    def prepare(self, x: object) -> IntegerQuery:
        scheme, array = self._scheme, check_vector(x, self.shape[1])
        rows = array.reshape(len(array), -1).T  # the kernels take each column of x as a row
        paired, exponents = "c" in (array.dtype.kind, self.dtype.kind), None
        if self.dtype.kind == "i" and array.dtype.kind in "biu":
            rows = rows.astype(np.uint64 if array.dtype.kind == "u" else np.int64, copy=False)
        else:
            _require_tolerance(scheme)
            exponents = row_exponents(rows, "x")
            rows = _fixed(rows.astype(complex if paired else float, copy=False), exponents, scheme.precision)
            if paired:
                rows, exponents = self._unpaired(rows), exponents.repeat(2)
        sizes = np.abs(rows).view(np.uint64)
        bits = max(1, int(sizes.max()).bit_length())
        shifts = range(0, bits, scheme.limb)
        if len(shifts) > 1:
            limbs = [(sizes >> shift) & (2**scheme.limb - 1) for shift in shifts]
            rows = np.concatenate([limb.view(np.int64) * np.where(rows < 0, -1, 1) for limb in limbs])
        payload = np.array([_modulo(rows, p) for p in PRIMES[: len(scheme.encoders)]], np.uint32, order="C")
        return IntegerQuery(payload, array.ndim == 1, paired, exponents, bits, len(shifts))

    def _unpaired(self, rows: np.ndarray) -> np.ndarray:
        """For each complex column, the two real ones that give the result's real and imaginary parts."""
        parts = [rows[:, ::2], rows[:, 1::2]]
        if self.dtype.kind == "c":
            parts = [np.stack([parts[0], -parts[1]], axis=2), np.stack(parts[::-1], axis=2)]
        return np.stack(parts, axis=1).reshape(2 * len(rows), -1)

    def accurate(self, pieces: Collection[int]) -> bool:
        return True

    def decode(self, query: IntegerQuery, results: dict[int, np.ndarray]) -> tuple[np.ndarray, float | None]:
        scheme = self._scheme
        residues = [
            decoder({piece: result[:, prime] for piece, result in results.items()})
            for prime, decoder in enumerate(self._decoders)
        ]
        terms = [
            (
                digit.reshape(len(digit), query.limbs, -1)[:, limb],
                math.prod(PRIMES[:place]) << limb * scheme.limb,
            )
            for place, digit in enumerate(_digits(residues))
            for limb in range(query.limbs)
        ]
        if query.exponents is None:
            value, bound = _exact_sum(terms, scheme.gain + query.bits), None
        else:
            value, bound = _rounded_sum(terms), scheme.bound
            points = scheme.precision * (1 if self._exponents is None else 2)
            scale_back(value, self._exponents, query.exponents, -points)
            value = value.view(complex) if query.paired else value
        return value[:, 0] if query.vector else value, bound


def _require_tolerance(scheme: IntegerScheme) -> None:
    if scheme.bound > scheme.tolerance:
        raise AccuracyError(
            f"in fixed point with {scheme.precision} bits, the error could be {scheme.bound:.1e} of "
            f"‖row‖·‖x‖, above the tolerance of {scheme.tolerance:.1e}. Raise tolerance=, or precision= "
            f"(at most {MAX_PRECISION})."
        )


def integer_scheme(
    code: Code,
    surveys: Sequence[Survey],
    partition: BlockPartition,
    tolerance: float | None,
    precision: int | None,
) -> IntegerScheme:
    kinds = {part.dtype.kind for part in surveys}
    dtype = np.dtype(complex if "c" in kinds else float if "f" in kinds else np.int64)
    if partition.columns >= 2**30:
        raise ValueError(f"code='reed-solomon' takes fewer than 2³⁰ columns, not {partition.columns:,}")
    # Rounding moves each of a row's terms, and x's, by up to 2^−precision of the norm: √2 of it if complex.
    spread = math.sqrt(2 * max(1, *(part.terms for part in surveys)))

    def bound(bits: int) -> float:
        moved = spread * 2.0**-bits
        return moved * (2 + moved) + 2.0**-49

    if precision is not None:
        precision = whole("precision, in bits,", precision, MIN_PRECISION, MAX_PRECISION)
    elif tolerance is None:
        precision = PRECISION
    else:  # the most bits that the fewest primes hold
        precision = next((bits for bits in (30, PRECISION) if bound(bits) <= tolerance), MAX_PRECISION)
    capacities = [math.log2(math.prod(PRIMES[:count]) / 2) - 0.01 for count in range(1, len(PRIMES) + 1)]
    gain = max(0, *(part.max_log_norm for part in surveys)) + math.log2(spread)
    # In fixed point, Cauchy–Schwarz bounds the result, and x needs no limbs.
    needed = gain + MIN_LIMB if dtype.kind == "i" else 2 * math.log2(2.0**precision + spread / 2)
    primes = next(count for count, capacity in enumerate(capacities, 1) if capacity > needed)
    layers = primes * (2 if dtype.kind == "c" else 1)
    weight = code.stripe[1] if code.n > code.k else 1
    chosen = IntegerScheme(
        code,
        tuple(FieldEncoder(PrimeField(p), partition, code) for p in PRIMES[:primes]),
        dtype,
        precision,
        gain,
        limb=min(62, int(capacities[primes - 1] - gain)) if dtype.kind == "i" else 62,
        bound=bound(precision),
        tolerance=math.inf if tolerance is None else tolerance,
        shard_bytes=layers * partition.shard_bytes(code, surveys, 4, weight),
    )
    if dtype.kind != "i":
        _require_tolerance(chosen)
    return chosen
