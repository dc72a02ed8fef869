"""The systematic Reed–Solomon code over a finite field, and the scheme that applies it to galois arrays.

Block j is the value at point j of a polynomial of degree below k, and piece i is its value at point i. So
encoding and decoding are both Lagrange interpolation, and any k pieces decode, for any n up to the field's order.
Nothing is rounded. `integers.py` uses the same encoder and decoder, once for each of its primes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from ..data.inputs import GaloisField, Matrix, check_vector
from .blocks import BlockPartition
from .code import Code
from .fields.general import GeneralField
from .recovery import Recovery, arrange, by_stripe, cached
from .scheme import Codec, Exponents, Query, Scheme
from .shard import Block
from .survey import Survey


class Field(Protocol):
    """Arithmetic on plain NumPy arrays of a field's elements. The implementations are in `fields/`."""

    @property
    def order(self) -> int: ...

    @property
    def dtype(self) -> np.dtype: ...

    def interpolation(self, points: list[int], targets: list[int]) -> np.ndarray:
        """The matrix that takes a polynomial's values at `points` to its values at the other `targets`."""

    def mix(self, weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """weights @ blocks, for a small `weights` and a wide `blocks`."""

    def block(self, rows: np.ndarray) -> Block:
        """The rows as a worker holds them."""

    def payload(self, x: np.ndarray) -> np.ndarray:
        """A copy of the (d, c) array x, in the form that the blocks take."""

    def elements(self, results: np.ndarray) -> np.ndarray:
        """The elements in a block's product, undoing any packing that they needed in order to travel."""


@dataclass(frozen=True)
class FieldEncoder:
    """Makes the pieces of a code over one field."""

    field: Field
    partition: BlockPartition
    code: Code

    @property
    def copies(self) -> list[int]:
        """For each piece of a stripe, the block that it copies, or −1 if it is a mixture."""
        width, k = self.code.stripe
        return [piece % k if piece < k or k == 1 or self.code.repeats else -1 for piece in range(width)]

    def encode(self, part: Matrix) -> Iterator[Block]:
        """Each piece of a part whose entries are elements of the field."""
        k, height = self.code.stripe[1], self.partition.height(part.shape[0])
        if not isinstance(part, np.ndarray):
            return self._encode_sparse(part, k, height)
        if len(part) < self.partition.blocks * height:
            rows = np.zeros((self.partition.blocks * height, part.shape[1]), self.field.dtype)
            rows[: len(part)] = part
        else:
            rows = np.ascontiguousarray(part, self.field.dtype)

        def mix(stripe: np.ndarray, height: int, pieces: list[int]) -> np.ndarray:
            weights = self.field.interpolation(list(range(k)), pieces)
            return self.field.mix(weights, stripe.reshape(k, -1)).reshape(len(pieces), height, -1)

        return map(self.field.block, self.partition.dense_pieces(rows, self.copies, k, mix))

    def plain(self, block: Any, columns: int) -> Matrix:
        """The elements in one of its blocks, which a binary field packs into words."""
        if hasattr(block, "bounds"):
            return sparse.csr_array(
                (block.values, block.indices.astype(np.int64), block.bounds), (len(block), columns)
            )
        rows = block.rows
        return (rows if rows.dtype == self.field.dtype else rows.view(self.field.dtype))[:, :columns]

    def _encode_sparse(self, part: sparse.csr_array, k: int, height: int) -> Iterator[Block]:
        """The pieces of a sparse part. galois has no sparse arrays, so the field is one of `integers.py`'s primes.

        All of a stripe's mixtures have entries in the same places, so they share one set of indices.
        """
        from .fields.prime import SparseResidues

        p, copies, columns = self.field.order, self.copies, part.indices.astype(np.uint32)
        padded_rows = self.partition.blocks * height
        starts = np.pad(part.indptr.astype(np.int64), (0, padded_rows - part.shape[0]), "edge")
        for first in range(0, padded_rows, k * height):
            bounds = starts[first : first + k * height + 1]
            indices, data = columns[bounds[0] : bounds[-1]], part.data[bounds[0] : bounds[-1]]
            bounds = bounds - bounds[0]
            if -1 in copies:
                # Find each entry's block, and its place among the entries of a mixture.
                block, row = np.divmod(np.repeat(np.arange(k * height), np.diff(bounds)), height)
                pattern, place = np.unique(row * part.shape[1] + indices, return_inverse=True)
                mixed_bounds = np.searchsorted(pattern, np.arange(height + 1) * part.shape[1])
                mixed_indices = (pattern % part.shape[1]).astype(np.uint32)
            for piece, copy in enumerate(copies):
                if copy >= 0:
                    own = bounds[copy * height : (copy + 1) * height + 1]
                    entries = slice(own[0], own[-1])
                    yield SparseResidues(own - own[0], indices[entries], data[entries], p)
                else:
                    weights = self.field.interpolation(list(range(k)), [piece])[0].astype(np.int64)
                    # bincount adds in floats, which is exact since the sums stay far below 2⁵³.
                    sums = np.bincount(place, weights[block] * data % p).astype(np.int64)
                    yield SparseResidues(mixed_bounds, mixed_indices, (sums % p).astype(np.uint32), p)


def _recover(field: Field, copies: list[int], k: int, pieces: frozenset[int]) -> Recovery:
    sources, _, missing = arrange(copies, k, pieces)
    return Recovery(sources, [], missing, field.interpolation(sources, missing) if missing else np.empty(0))


class FieldDecoder:
    """Decodes what one encoder's pieces give. It holds a cache, so it stays on the driver."""

    def __init__(self, encoder: FieldEncoder) -> None:
        k = encoder.code.stripe[1]
        self._encoder, self._recovery = encoder, cached(_recover, k, encoder.field, encoder.copies, k)

    def __call__(self, results: Mapping[int, np.ndarray]) -> np.ndarray:
        """The (rows, c) product, as plain elements."""
        field, stripes = self._encoder.field, []
        for stripe in by_stripe(results, self._encoder.code):
            recovery = self._recovery(frozenset(stripe))
            stripes.append(field.elements(recovery.gather(stripe)))
            if recovery.missing:
                flat = stripes[-1].reshape(len(stripes[-1]), -1)
                flat[recovery.missing] = field.mix(recovery.weights, flat)
        return self._encoder.partition.join(stripes)


@dataclass(frozen=True)
class FieldScheme(Scheme):
    """A galois array, coded over its own field."""

    encoder: FieldEncoder
    field: GaloisField

    def pieces(self, part: Matrix, exponents: Exponents) -> Iterator[Sequence[Block]]:
        return ([block] for block in self.encoder.encode(part.view(np.ndarray)))

    def plain(self, blocks: list[Any]) -> list[Matrix]:
        return [self.encoder.plain(blocks[0], self.partition.columns)]

    def codec(self, exponents: Sequence[Exponents]) -> Codec:
        return FieldCodec(self)


class FieldCodec(Codec):
    field: GaloisField

    def __init__(self, scheme: FieldScheme) -> None:
        super().__init__(scheme, [])
        self.field, self._arithmetic = scheme.field, scheme.encoder.field
        self._decoder = FieldDecoder(scheme.encoder)

    def prepare(self, x: object) -> Query:
        array = check_vector(x, self.shape[1], self.field)
        return Query(self._arithmetic.payload(array.reshape(len(array), -1)), array.ndim == 1)

    def decode(self, query: Query, results: dict[int, np.ndarray]) -> tuple[np.ndarray, None]:
        value = self._decoder(results).astype(self.dtype, copy=False)
        return (value[:, 0] if query.vector else value).view(self.field), None


def _arithmetic(field: GaloisField) -> Field:
    """The fastest arithmetic for a galois class. The imports are late because they compile kernels."""
    if field.degree == 1 and field.order < 2**32:
        from .fields.prime import PrimeField

        return PrimeField(field.order)
    if field.characteristic == 2 and field.degree <= 32:
        from .fields.binary import BinaryField

        return BinaryField(field.order, int(field.irreducible_poly))
    return GeneralField(field)


def field_scheme(
    code: Code, surveys: Sequence[Survey], partition: BlockPartition, field: GaloisField
) -> Scheme:
    encoder = FieldEncoder(_arithmetic(field), partition, code)
    if code.stripe[0] > field.order and -1 in encoder.copies:
        raise ValueError(
            f"a Reed–Solomon code over {field.name} has at most {field.order} pieces, and workers × chunks is "
            f"{code.stripe[0]}. Use fewer, a larger field, code='repetition', or no k."
        )
    # An element that is a Python integer takes about 48 bytes, with its pointer.
    entry_bytes = 48 if encoder.field.dtype.kind == "O" else encoder.field.dtype.itemsize
    size = partition.shard_bytes(code, surveys, entry_bytes, 1)
    dtype = np.dtype(field.dtypes[0])
    return FieldScheme(code, partition, dtype, scaled=False, shard_bytes=size, encoder=encoder, field=field)
