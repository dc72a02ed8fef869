"""What the three kinds of arithmetic share: a `Scheme` encodes a matrix, and its `Codec` decodes the products."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..data.inputs import GaloisField, Matrix
from .blocks import BlockPartition
from .code import Code
from .scaling import row_exponents
from .shard import Block, Shard

# The powers of two by which some rows were divided before they were coded, or None if they were not scaled.
Exponents = np.ndarray | None


@dataclass(frozen=True)
class Scheme:
    """Every choice about how one matrix is encoded.

    It is sent to the tasks that encode row parts, so that every part is encoded alike, on any node, and again if
    a shard is lost.
    """

    code: Code  # The code that was asked for, as it was fitted to the matrix.
    partition: BlockPartition
    dtype: np.dtype  # The type of the matrix, as users of the product see it.
    scaled: bool  # Whether each row is first scaled to a norm near 1.
    shard_bytes: int  # An estimate of the memory of the worker that holds most.

    def encode(self, part: Matrix, norms: np.ndarray | None = None) -> tuple[Exponents, Iterator[Shard]]:
        """The exponents of the part's rows, and its shard for each worker. A shard may be a view of the part.

        If the part is only a band of columns, `norms` has log₂ of the whole rows' norms.
        """
        exponents = row_exponents(part, norms=norms) if self.scaled else None
        return exponents, self._shards(self.pieces(part, exponents))

    def pieces(self, part: Matrix, exponents: Exponents) -> Iterator[Sequence[Block]]:
        """The part's pieces, in the order of their numbers."""
        raise NotImplementedError

    def codec(self, exponents: Sequence[Exponents]) -> "Codec":
        """The codec, given the exponents that `encode` returned for each part."""
        raise NotImplementedError

    def _shards(self, pieces: Iterator[Sequence[Block]]) -> Iterator[Shard]:
        """Yields each worker's shard as soon as its last piece is made, so that few are in memory at once."""
        made: dict[int, Sequence[Block]] = {}
        numbered = enumerate(pieces)
        for held in self.code.held:
            for piece in held:
                while piece not in made:
                    made.update([next(numbered)])
            yield Shard([made.pop(piece) for piece in held])


class Query(NamedTuple):
    """One x, ready to be sent, with what the codec must remember of it in order to decode."""

    payload: np.ndarray  # What every worker is sent: a private, plain, C-contiguous array.
    vector: bool  # Whether x had one dimension, so that the product has too.
    paired: bool = False  # Whether the result's columns are real and imaginary parts in turn.
    exponents: Exponents = None  # One for each of the result's columns, if x was scaled.
    bits: int = 0  # For exact integers: the length of x's largest entry.
    limbs: int = 1  # For exact integers: how many columns each column of x was split into.


class Codec:
    """The driver's half of an encoded matrix. It holds nothing of the source, and threads may share it."""

    field: "GaloisField | None" = None

    def __init__(self, scheme: Scheme, exponents: Sequence[Exponents]) -> None:
        self.shape, self.dtype, self._scheme = scheme.partition.shape, scheme.dtype, scheme
        known = [part for part in exponents if part is not None]
        self._exponents = np.concatenate(known)[:, None] if known else None

    def prepare(self, x: object) -> Query:
        """Checks x, and copies it into the form that the workers' blocks take."""
        raise NotImplementedError

    def accurate(self, pieces: Collection[int]) -> bool:
        """Whether a decodable set of pieces is accurate enough. If it is not, the job waits for one more."""
        return True

    def decode(self, query: Query, results: dict[int, np.ndarray]) -> tuple[np.ndarray, float | None]:
        """The product, and the bound on its error as a share of ‖row‖·‖x‖, or None if it is exact."""
        raise NotImplementedError
