"""Reed–Solomon for ordinary numbers: integers exactly, and floats in fixed point.

The matrix is coded modulo a few primes, and the Chinese remainder theorem gives back each result. Decoding
rounds nothing, so the bits do not depend on which workers answered. The matrix alone sets how many primes
there are. An x too large for them is split into *limbs* of a few bits each, which travel as extra columns.

A matrix of floats is first rounded to *fixed point*: each row is scaled to a norm of about 2^precision, and its
entries are rounded to integers. So is an x of floats. That rounding, and the last one back to floats, are the
only errors.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix, check_vector
from ..errors import AccuracyError, checked_int
from .blocks import BlockPartition
from .code import Code
from .fields.prime import PrimeField
from .finite import FieldDecoder, FieldEncoder
from .scaling import row_exponents, scale_back, scaled, strips
from .scheme import Codec, Exponents, Query, Scheme
from .shard import Block, ResidueStack, Shard
from .survey import Survey

PRIMES = (2147483647, 2147483629, 2147483587, 2147483579)  # These are the largest below 2³¹.
PRECISION = 45  # The default bits of fixed point: the most whose products three primes hold.
MIN_PRECISION, MAX_PRECISION = 8, 60  # The range of `precision=`, in bits.
MIN_LIMB = 12  # The fewest bits in a limb. With fewer, another prime costs less than the extra columns.


def _fixed_point(values: np.ndarray, exponents: np.ndarray, precision: int) -> np.ndarray:
    """Rows rounded to integers, at a norm of about 2^precision. Complex numbers become pairs."""
    return np.rint(scaled(values, exponents - precision)).astype(np.int64)


def _modulo(integers: np.ndarray, p: int) -> np.ndarray:
    wide = integers.astype(np.uint64 if integers.dtype.kind == "u" else np.int64, copy=False)
    return wide - wide // p * p  # NumPy vectorises division by a constant, but not the remainder.


def _digits(residues: list[np.ndarray]) -> list[np.ndarray]:
    """The mixed-radix digits of the number nearest 0 that has these residues, by Garner's algorithm.

    That number is d₀ + d₁p₀ + d₂p₀p₁ + …, with |dᵢ| < pᵢ/2. It may be far beyond 64 bits, but no step here is.
    """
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
    """Σ digit · weight as int64, or an error if it does not fit. It is known to be below 2^largest.

    Where it might not fit, an estimate in floats picks the doubtful entries, and Python's integers check those.
    """
    total = np.zeros(terms[0][0].shape, np.int64)
    for digit, weight in terms:
        total += digit * np.uint64(weight % 2**64).view(np.int64)  # Wrapping is harmless if the sum fits.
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
class IntegerScheme(Scheme):
    """Its dtype is int64 if the matrix is held exactly. Otherwise the matrix is `scaled` into fixed point."""

    encoders: tuple[FieldEncoder, ...]  # There is one for each prime.
    precision: int  # The bits of fixed point.
    gain: float  # The most bits that a product adds to those of x: at least log₂ of the largest ‖row‖₁.
    limb: int  # The bits of x that one column may hold without its product wrapping the primes.
    bound: float  # The error bound if the matrix or x is in fixed point, as a share of ‖row‖·‖x‖.
    tolerance: float

    def pieces(self, part: Matrix, exponents: Exponents) -> Iterator[Sequence[Block]]:
        by_prime = [each.encode(self._residues(part, exponents, each.field.order)) for each in self.encoders]
        return ([ResidueStack(blocks)] for blocks in zip(*by_prime, strict=True))

    def plain(self, blocks: list[Any]) -> list[Matrix]:
        columns = self.partition.columns * (2 if self.dtype.kind == "c" else 1)
        return [
            each.plain(layer, columns) for each, layer in zip(self.encoders, blocks[0].layers, strict=True)
        ]

    def recode(self, layers: list[Matrix], exponents: Exponents) -> tuple[Exponents, Iterator[Shard]]:
        by_prime = [each.encode(layer) for each, layer in zip(self.encoders, layers, strict=True)]
        return exponents, self._shards([ResidueStack(blocks)] for blocks in zip(*by_prime, strict=True))

    def codec(self, exponents: Sequence[Exponents]) -> Codec:
        return IntegerCodec(self, exponents)

    def require_tolerance(self) -> None:
        if self.bound > self.tolerance:
            raise AccuracyError(
                f"in fixed point with {self.precision} bits, the error could be {self.bound:.1e} of "
                f"‖row‖·‖x‖, above the tolerance of {self.tolerance:.1e}. Raise tolerance=, or precision= "
                f"(at most {MAX_PRECISION})."
            )

    def _residues(self, part: Matrix, exponents: np.ndarray | None, p: int) -> Matrix:
        """The part modulo p. A complex entry becomes two columns."""
        pair = 2 if self.dtype.kind == "c" else 1
        if not isinstance(part, np.ndarray):
            each = None if exponents is None else np.repeat(exponents, np.diff(part.indptr))
            values = self._residues(part.data[:, None], each, p).ravel()
            indices = (pair * part.indices.astype(np.int64)[:, None] + np.arange(pair)).ravel()
            shape = part.shape[0], pair * part.shape[1]
            return sparse.csr_array((values, indices, pair * part.indptr.astype(np.int64)), shape)
        residues = np.empty((len(part), pair * part.shape[1]), np.uint32)
        for rows in strips(part):
            strip = part[rows]
            if exponents is not None:
                strip = _fixed_point(strip.astype(self.dtype, copy=False), exponents[rows], self.precision)
            residues[rows] = _modulo(strip, p)
        return residues


class IntegerCodec(Codec):
    _scheme: IntegerScheme

    def __init__(self, scheme: IntegerScheme, exponents: Sequence[Exponents]) -> None:
        super().__init__(scheme, exponents)
        self._decoders = [FieldDecoder(encoder) for encoder in scheme.encoders]

    def prepare(self, x: object) -> Query:
        scheme, array = self._scheme, check_vector(x, self.shape[1])
        rows = array.reshape(len(array), -1).T  # The kernels take each column of x as a row.
        paired, exponents = "c" in (array.dtype.kind, self.dtype.kind), None
        if self.dtype.kind == "i" and array.dtype.kind in "biu":
            rows = rows.astype(np.uint64 if array.dtype.kind == "u" else np.int64, copy=False)
        else:
            scheme.require_tolerance()
            exponents = row_exponents(rows, "x")
            rows = rows.astype(complex if paired else float, copy=False)
            rows = _fixed_point(rows, exponents, scheme.precision)
            if paired:
                rows, exponents = self._unpaired(rows), exponents.repeat(2)
        sizes = np.abs(rows).view(np.uint64)
        bits = max(1, int(sizes.max()).bit_length())
        shifts = range(0, bits, scheme.limb)
        if len(shifts) > 1:
            limbs = [(sizes >> shift) & (2**scheme.limb - 1) for shift in shifts]
            rows = np.concatenate([limb.view(np.int64) * np.where(rows < 0, -1, 1) for limb in limbs])
        payload = np.array([_modulo(rows, p) for p in PRIMES[: len(scheme.encoders)]], np.uint32, order="C")
        return Query(payload, array.ndim == 1, paired, exponents, bits, len(shifts))

    def _unpaired(self, rows: np.ndarray) -> np.ndarray:
        """For each complex column, the two real ones that give the result's real and imaginary parts."""
        parts = [rows[:, ::2], rows[:, 1::2]]
        if self.dtype.kind == "c":
            parts = [np.stack([parts[0], -parts[1]], axis=2), np.stack(parts[::-1], axis=2)]
        return np.stack(parts, axis=1).reshape(2 * len(rows), -1)

    def decode(self, query: Query, results: dict[int, np.ndarray]) -> tuple[np.ndarray, float | None]:
        scheme = self._scheme
        residues = [
            decoder({piece: result[:, prime] for piece, result in results.items()})
            for prime, decoder in enumerate(self._decoders)
        ]
        terms = []  # The product is Σ digit · weight over these, with one for each prime and each limb.
        for place, digit in enumerate(_digits(residues)):
            by_limb, weight = digit.reshape(len(digit), query.limbs, -1), math.prod(PRIMES[:place])
            terms += [(by_limb[:, limb], weight << limb * scheme.limb) for limb in range(query.limbs)]
        if query.exponents is None:
            value, bound = _exact_sum(terms, scheme.gain + query.bits), None
        else:
            value, bound = _rounded_sum(terms), scheme.bound
            fraction_bits = scheme.precision * (2 if scheme.scaled else 1)
            scale_back(value, self._exponents, query.exponents, -fraction_bits)
            value = value.view(complex) if query.paired else value
        return value[:, 0] if query.vector else value, bound


def integer_scheme(
    code: Code,
    surveys: Sequence[Survey],
    partition: BlockPartition,
    tolerance: float | None,
    bits: int | None,
) -> IntegerScheme:
    """Chooses the fewest primes that hold every result. `bits` is the user's `precision=`."""
    kinds = {part.dtype.kind for part in surveys}
    dtype = np.dtype(complex if "c" in kinds else float if "f" in kinds else np.int64)
    fixed_point = dtype.kind != "i"
    if partition.columns >= 2**30:
        raise ValueError(f"code='reed-solomon' takes fewer than 2³⁰ columns, not {partition.columns:,}")
    # Rounding moves each entry of a row or of x by up to 2^−bits of the norm, or √2 times that if it is complex.
    # So it moves the whole row by up to this many times 2^−bits of the norm.
    spread = math.sqrt(2 * max(1, *(part.terms for part in surveys)))

    def bound(bits: int) -> float:
        moved = spread * 2.0**-bits
        return moved * (2 + moved) + 2.0**-49  # The last term is for rounding the result to a float.

    if bits is not None:
        bits = checked_int("precision, in bits,", bits, MIN_PRECISION, MAX_PRECISION)
    elif tolerance is None:
        bits = PRECISION
    else:  # These are the most bits that two, three and four primes hold.
        bits = next((each for each in (30, PRECISION) if bound(each) <= tolerance), MAX_PRECISION)
    # The bits of a signed result that one prime holds, that two hold, and so on.
    capacities = [math.log2(math.prod(PRIMES[:count]) / 2) - 0.01 for count in range(1, len(PRIMES) + 1)]
    gain = max(0, *(part.max_log_norm for part in surveys)) + math.log2(spread)
    # In fixed point, Cauchy–Schwarz bounds the result, and x needs no limbs.
    needed = 2 * math.log2(2.0**bits + spread / 2) if fixed_point else gain + MIN_LIMB
    primes = next(count for count, capacity in enumerate(capacities, 1) if capacity > needed)
    limb = 62 if fixed_point else min(62, int(capacities[primes - 1] - gain))
    layers = primes * (2 if dtype.kind == "c" else 1)
    size = layers * partition.shard_bytes(code, surveys, 4, code.stripe[1] if code.n > code.k else 1)
    encoders = tuple(FieldEncoder(PrimeField(p), partition, code) for p in PRIMES[:primes])
    limit = math.inf if tolerance is None else tolerance
    chosen = IntegerScheme(
        code, partition, dtype, fixed_point, size, encoders, bits, gain, limb, bound(bits), limit
    )
    if fixed_point:
        chosen.require_tolerance()
    return chosen
