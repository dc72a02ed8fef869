"""The systematic Reed–Solomon code over a finite field.

Block j is the value at point j of a polynomial of degree below k, and piece i is its value at point i.
So encoding and decoding are both Lagrange interpolation, and any k pieces decode, for any n ≤ q.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from ..data.inputs import Matrix, check_vector
from .blocks import BlockPartition, shards
from .code import Code
from .fields.general import GeneralField
from .recovery import Recovery, arrange, by_stripe, cached
from .shard import Block, Shard
from .survey import Survey


class Field(Protocol):
    """Arithmetic on plain arrays of elements."""

    @property
    def order(self) -> int: ...

    @property
    def dtype(self) -> np.dtype: ...

    def interpolation(self, points: list[int], targets: list[int]) -> np.ndarray:
        """The matrix that takes a polynomial's values at `points` to its values at the other `targets`."""

    def mix(self, weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """weights @ blocks, for a small `weights` and a wide `blocks`."""

    def block(self, rows: np.ndarray) -> Block: ...

    def payload(self, x: np.ndarray) -> np.ndarray:
        """A copy of the (d, c) array x, in the form that the blocks take."""

    def elements(self, results: np.ndarray) -> np.ndarray:
        """The elements in what the blocks return."""


@dataclass(frozen=True)
class FieldEncoder:
    """The pieces of a code over a field, for the blocks of `partition`."""

    field: Field
    partition: BlockPartition
    code: Code

    @property
    def copies(self) -> list[int]:
        width, k = self.code.stripe
        return [piece % k if piece < k or k == 1 or self.code.repeats else -1 for piece in range(width)]

    def encode(self, part: Matrix) -> Iterator[Block]:
        """Each piece of a part whose entries are elements of the field."""
        k, height = self.code.stripe[1], self.partition.height(part.shape[0])
        if sparse.issparse(part):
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

    def _encode_sparse(self, part: Matrix, k: int, height: int) -> Iterator[Block]:
        """Only prime fields come here, by way of the integers. A stripe's mixtures share one pattern of entries."""
        from .fields.prime import SparseResidues

        p, copies, columns = self.field.order, self.copies, part.indices.astype(np.uint32)
        starts = np.pad(
            part.indptr.astype(np.int64), (0, self.partition.blocks * height - part.shape[0]), "edge"
        )
        for first in range(0, self.partition.blocks * height, k * height):
            bounds = starts[first : first + k * height + 1]
            indices, data = columns[bounds[0] : bounds[-1]], part.data[bounds[0] : bounds[-1]]
            bounds = bounds - bounds[0]
            if -1 in copies:
                block, row = np.divmod(np.repeat(np.arange(k * height), np.diff(bounds)), height)
                pattern, place = np.unique(row * part.shape[1] + indices, return_inverse=True)
                shared = (
                    np.searchsorted(pattern, np.arange(height + 1) * part.shape[1]),
                    (pattern % part.shape[1]).astype(np.uint32),
                )
            for piece, copy in enumerate(copies):
                if copy >= 0:
                    own = bounds[copy * height : (copy + 1) * height + 1]
                    entries = slice(own[0], own[-1])
                    yield SparseResidues(own - own[0], indices[entries], data[entries], p)
                else:
                    weights = self.field.interpolation(list(range(k)), [piece])[0].astype(np.int64)
                    sums = np.bincount(place, weights[block] * data % p)  # exact: far below 2⁵³
                    yield SparseResidues(*shared, (sums.astype(np.int64) % p).astype(np.uint32), p)


def _recover(field: Field, copies: list[int], k: int, pieces: frozenset[int]) -> Recovery:
    sources, _, missing = arrange(copies, k, pieces)
    return Recovery(sources, [], missing, field.interpolation(sources, missing) if missing else np.empty(0))


class FieldDecoder:
    def __init__(self, encoder: FieldEncoder) -> None:
        self._field, self._partition, self._code = encoder.field, encoder.partition, encoder.code
        k = encoder.code.stripe[1]
        self._recovery = cached(_recover, k, encoder.field, encoder.copies, k)

    def __call__(self, results: Mapping[int, np.ndarray]) -> np.ndarray:
        """The (rows, c) product, as plain elements."""
        stripes = []
        for stripe in by_stripe(results, self._code):
            recovery = self._recovery(frozenset(stripe))
            stripes.append(self._field.elements(recovery.gather(stripe)))
            if recovery.missing:
                flat = stripes[-1].reshape(len(stripes[-1]), -1)
                flat[recovery.missing] = self._field.mix(recovery.weights, flat)
        return self._partition.join(stripes[0] if len(stripes) == 1 else np.concatenate(stripes))


@dataclass(frozen=True)
class FieldScheme:
    """A galois array, coded over its own field."""

    code: Code
    encoder: FieldEncoder
    home: Any  # the user's galois class
    shard_bytes: int

    def encode(self, part: Matrix, norms: np.ndarray | None = None) -> tuple[None, Iterator[Shard]]:
        return None, shards(([block] for block in self.encoder.encode(part.view(np.ndarray))), self.code)

    def codec(self, notes: Sequence[None]) -> "FieldCodec":
        return FieldCodec(self.encoder, self.home)


class FieldQuery(NamedTuple):
    payload: np.ndarray
    vector: bool


class FieldCodec:
    def __init__(self, encoder: FieldEncoder, field: Any) -> None:
        self.shape, self.field = encoder.partition.shape, field
        self.dtype = np.dtype(field.dtypes[0])
        self._arithmetic, self._decoder = encoder.field, FieldDecoder(encoder)

    def prepare(self, x: object) -> FieldQuery:
        array = check_vector(x, self.shape[1], self.field)
        return FieldQuery(self._arithmetic.payload(array.reshape(len(array), -1)), array.ndim == 1)

    def accurate(self, pieces: Collection[int]) -> bool:
        return True

    def decode(self, query: FieldQuery, results: dict[int, np.ndarray]) -> tuple[np.ndarray, None]:
        value = self._decoder(results).astype(self.dtype, copy=False)
        return (value[:, 0] if query.vector else value).view(self.field), None


def _arithmetic(field: Any) -> Field:
    """The fastest arithmetic for a galois class. Importing a kind of field compiles its kernels."""
    if field.degree == 1 and field.order < 2**32:
        from .fields.prime import PrimeField

        return PrimeField(field.order)
    if field.characteristic == 2 and field.degree <= 32:
        from .fields.binary import BinaryField

        return BinaryField(field.order, int(field.irreducible_poly))
    return GeneralField(field)


def field_scheme(code: Code, surveys: Sequence[Survey], partition: BlockPartition) -> FieldScheme:
    home = surveys[0].field
    encoder = FieldEncoder(_arithmetic(home), partition, code)
    if code.stripe[0] > home.order and -1 in encoder.copies:
        raise ValueError(
            f"a Reed–Solomon code over {home.name} has at most {home.order} pieces, and workers × chunks is "
            f"{code.stripe[0]}. Use fewer, a larger field, code='repetition', or no k."
        )
    entry_bytes = 48 if encoder.field.dtype.kind == "O" else encoder.field.dtype.itemsize
    return FieldScheme(code, encoder, home, partition.shard_bytes(code, surveys, entry_bytes, 1))
