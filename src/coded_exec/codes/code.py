"""What a code is: which pieces there are, who holds each, and which sets of them finish a job."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np


@dataclass(frozen=True)
class Code:
    """An (n, k) code whose shards come back in `chunks` pieces. The defaults are those of an MDS code.

    The pieces fall into `groups`, and a job needs `quota` of each. The scheduler, the simulator and the theory
    all work from that description, so none of them knows one code from another.
    """

    n: int
    k: int
    chunks: int = 1

    name: ClassVar[str]
    chunkable: ClassVar[bool] = True  # any piece can stand in for any other
    counted: ClassVar[bool] = True  # a quota of each group is enough, whichever pieces they are
    exact: ClassVar[bool] = False  # ordinary numbers are coded in prime fields
    in_fields: ClassVar[bool] = False  # it takes galois arrays
    interleaved: ClassVar[bool] = False  # a sparse matrix's rows are dealt to the blocks in turn
    repeats: ClassVar[bool] = False  # every piece is a copy of a block
    adaptive: ClassVar[bool] = False  # every worker starts on plain work, and holds spare pieces besides

    # Which sets finish a job

    @cached_property
    def groups(self) -> int:
        return 1

    @cached_property
    def quota(self) -> int:
        return self.k * self.chunks

    def group(self, piece: int) -> int:
        return 0

    @property
    def group_sizes(self) -> dict[int, int]:
        """How many groups there are of each number of pieces."""
        return {self.n * self.chunks: 1}

    @property
    def mds(self) -> bool:
        """Whether any k · chunks pieces are known to decode."""
        return self.counted and self.groups == 1

    def decodable(self, pieces: Collection[int]) -> bool:
        if len(pieces) < self.groups * self.quota:
            return False
        if self.groups == 1:
            return True
        return sum(count >= self.quota for count in Counter(map(self.group, pieces)).values()) == self.groups

    def which_decode(self, sets: np.ndarray) -> np.ndarray:
        """`decodable` for each row."""
        return np.array([self.decodable(pieces) for pieces in sets.tolist()])

    def decodable_by(self, workers: Collection[int], besides: Collection[int] = ()) -> bool:
        return self.decodable({piece for worker in workers for piece in self.held[worker]}.union(besides))

    # Who holds what

    @cached_property
    def held(self) -> Sequence[Sequence[int]]:
        """Each worker's pieces, in the order in which it computes them."""
        return [range(worker * self.chunks, (worker + 1) * self.chunks) for worker in range(self.n)]

    @cached_property
    def originals(self) -> tuple[int, ...]:
        """The workers that start at once. A policy starts the others."""
        return tuple(range(self.k))

    @cached_property
    def own(self) -> Sequence[int]:
        """How many of each worker's pieces, from its first, are not spare."""
        originals = set(self.originals)
        return [self.chunks * (worker in originals) for worker in range(self.n)]

    @cached_property
    def holders(self) -> Sequence[Sequence[int]]:
        """For each group, the workers that hold a piece of it."""
        holders: list[dict[int, None]] = [{} for _ in range(self.groups)]
        for worker, pieces in enumerate(self.held):
            for piece in pieces:
                holders[self.group(piece)][worker] = None
        return [tuple(workers) for workers in holders]

    @property
    def size(self) -> float:
        """The work in a shard, where 1 is a worker's share of the plain job."""
        return self.n / self.k

    @property
    def piece_size(self) -> float:
        return self.size / self.chunks

    # The algebra. The matrix is cut into `stripes` runs of blocks, and each run is coded alike.

    @property
    def stripes(self) -> int:
        return 1

    @property
    def stripe(self) -> tuple[int, int]:
        """The pieces and the blocks of one stripe."""
        return self.n * self.chunks, self.k * self.chunks

    @property
    def blocks(self) -> int:
        return self.stripes * self.stripe[1]

    @property
    def most_mixed(self) -> int:
        """The most pieces in one shard that may mix several blocks."""
        return self.chunks

    def rows(self) -> np.ndarray:
        """A stripe's real generator: piece i is Σⱼ rows[i, j] · blockⱼ. A row that copies a block holds a single 1."""
        raise NotImplementedError

    def systematic_rows(self) -> np.ndarray:
        """A generator of the same code whose first pieces are the blocks themselves."""
        rows, k = self.rows(), self.stripe[1]
        if np.array_equal(rows[:k], np.eye(k)):
            return rows
        return np.concatenate([np.eye(k), np.linalg.solve(rows[:k].T, rows[k:].T).T])

    @property
    def hardest(self) -> frozenset[int] | None:
        """The pieces left by the loss of n − k workers that is hardest to decode, if the code vouches for it."""
        return None

    @property
    def generator(self) -> list[list[float]] | None:
        """What the log must store beside the name."""
        return None
