"""The systematic Reed–Solomon code over a finite field.

Block j is the value at point j of a polynomial of degree below k, and piece i is its value at point i.
So encoding and decoding are both Lagrange interpolation, and any k pieces decode, for any n ≤ q.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from .blocks import Cut, shards
from .fields.general import GeneralField
from .inputs import Matrix, Survey, check_vector
from .layout import Layout
from .recovery import Recovery, arrange, cached
from .shard import Block, Shard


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
class ReedSolomon:
    """`pieces` pieces of the blocks of `cut`. With `repeated`, piece i only copies block i mod k."""

    field: Field
    cut: Cut
    pieces: int
    repeated: bool = False

    @property
    def copies(self) -> list[int]:
        k = self.cut.blocks
        return [piece % k if piece < k or k == 1 or self.repeated else -1 for piece in range(self.pieces)]

    def encode(self, part: Matrix) -> Iterator[Block]:
        """Each piece of a part whose entries are elements of the field."""
        if sparse.issparse(part):
            return self._encode_sparse(part)
        k, height = self.cut.blocks, self.cut.height(len(part))
        if len(part) < k * height:
            rows = np.zeros((k * height, part.shape[1]), self.field.dtype)
            rows[: len(part)] = part
        else:
            rows = np.ascontiguousarray(part, self.field.dtype)

        def mix(pieces: list[int]) -> np.ndarray:
            weights = self.field.interpolation(list(range(k)), pieces)
            return self.field.mix(weights, rows.reshape(k, -1)).reshape(len(pieces), height, -1)

        return map(self.field.block, self.cut.dense_pieces(rows, self.copies, mix))

    def _encode_sparse(self, part: Matrix) -> Iterator[Block]:
        """Only prime fields come here, by way of the integers. All mixtures share one pattern of entries."""
        from .fields.prime import SparseResidues

        p, k, height = self.field.order, self.cut.blocks, self.cut.height(part.shape[0])
        indices = part.indices.astype(np.uint32)
        bounds = np.pad(part.indptr.astype(np.int64), (0, k * height - part.shape[0]), "edge")
        if -1 in (copies := self.copies):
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
                yield SparseResidues(own - own[0], indices[entries], part.data[entries], p)
            else:
                weights = self.field.interpolation(list(range(k)), [piece])[0].astype(np.int64)
                sums = np.bincount(place, weights[block] * part.data % p)  # exact: far below 2⁵³
                yield SparseResidues(*shared, (sums.astype(np.int64) % p).astype(np.uint32), p)


def _recover(field: Field, copies: list[int], k: int, pieces: frozenset[int]) -> Recovery:
    sources, _, missing = arrange(copies, k, pieces)
    return Recovery(sources, [], missing, field.interpolation(sources, missing) if missing else np.empty(0))


class Decoder:
    def __init__(self, code: ReedSolomon) -> None:
        self._field, self._cut = code.field, code.cut
        self._recovery = cached(_recover, code.cut.blocks, code.field, code.copies, code.cut.blocks)

    def __call__(self, results: Mapping[int, np.ndarray]) -> np.ndarray:
        """The (rows, c) product, as plain elements."""
        recovery = self._recovery(frozenset(results))
        blocks = self._field.elements(recovery.gather(results))
        if recovery.missing:
            flat = blocks.reshape(len(blocks), -1)
            flat[recovery.missing] = self._field.mix(recovery.weights, flat)
        return self._cut.join(blocks)


@dataclass(frozen=True)
class FieldScheme:
    """A galois array, coded over its own field."""

    name: str
    chunks: int
    code: ReedSolomon
    home: Any  # the user's galois class
    shard_bytes: int

    def encode(self, part: Matrix) -> tuple[None, Iterator[Shard]]:
        return None, shards(([block] for block in self.code.encode(part.view(np.ndarray))), self.chunks)

    def codec(self, notes: Sequence[None]) -> "FieldCodec":
        return FieldCodec(self.code, self.home)


class FieldQuery(NamedTuple):
    payload: np.ndarray
    vector: bool


class FieldCodec:
    def __init__(self, code: ReedSolomon, field: Any) -> None:
        self.shape, self.field = code.cut.shape, field
        self.dtype = np.dtype(field.dtypes[0])
        self._arithmetic, self._decoder = code.field, Decoder(code)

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


def field_scheme(name: str, layout: Layout, surveys: Sequence[Survey], cut: Cut) -> FieldScheme:
    home = surveys[0].field
    code = ReedSolomon(_arithmetic(home), cut, layout.n * layout.chunks, repeated=name == "repetition")
    if code.pieces > home.order and -1 in code.copies:
        raise ValueError(
            f"a Reed–Solomon code over {home.name} has at most {home.order} pieces, and workers × chunks is "
            f"{code.pieces}. Use fewer, a larger field, or code='repetition'."
        )
    entry_bytes = 48 if code.field.dtype.kind == "O" else code.field.dtype.itemsize
    return FieldScheme(
        name, layout.chunks, code, home, layout.chunks * cut.piece_bytes(surveys, entry_bytes, 1)
    )
