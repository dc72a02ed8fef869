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

    def plain_parts(self, shards: Sequence[Shard], parts: range) -> Iterator[list[Matrix]]:
        """The rows of each of these row parts, as they were coded, from every worker's shard of just those parts.

        The code must be a `StripedCode`, whose first pieces in each stripe are its blocks. A part is a list of layers:
        one for each prime if it is held as residues, and otherwise one.
        """
        width, need = self.code.stripe
        blocks: dict[int, Iterator[Block]] = {}
        for held, shard in zip(self.code.held, shards, strict=True):
            blocks |= {
                piece: iter(chunk)
                for piece, chunk in zip(held, shard.chunks, strict=True)
                if piece % width < need
            }
        for rows in (self.partition.rows[part] for part in parts):
            layers = [
                self.plain(_take(blocks[piece], self.partition.height(rows))) for piece in sorted(blocks)
            ]
            yield [self.partition.stacked(each, rows) for each in zip(*layers, strict=True)]

    def recode(self, layers: list[Matrix], exponents: Exponents) -> tuple[Exponents, Iterator[Shard]]:
        """As `encode`, for a part that `plain_parts` of another code's scheme gave, with its exponents there."""
        if exponents is None:
            return self.encode(layers[0])
        return exponents, self._shards(self.pieces(layers[0], None))

    def plain(self, blocks: list[Block]) -> list[Matrix]:
        """The layers of rows in one piece of one row part."""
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


def _take(blocks: Iterator[Block], rows: int) -> list[Block]:
    """The next blocks that have so many rows between them. A sparse piece is cut into several."""
    taken: list[Block] = []
    while rows:
        taken.append(next(blocks))
        rows -= len(taken[-1])
    return taken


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
