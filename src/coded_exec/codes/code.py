"""What a code is: which pieces there are, who holds each, and which sets of them finish a job."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np


@dataclass(frozen=True)
class Code:
    """An (n, k) code: n workers hold a shard each, and each shard is `chunks` pieces.

    The defaults are those of an MDS code, in which any k · chunks pieces finish a job. In general the pieces fall
    into `groups`, and a job needs `quota` pieces of each group.

    The scheduler, the simulator and the theory work from that description and from the traits below, and never
    look at a code's name. They do branch on the traits: an `adaptive` code gets another kind of job, an `mds`
    code has a faster simulation, and for a code that is not `counted` the theory tries the sets of pieces one by
    one.

    Released pickles name the subclasses and their fields, so those must keep their names.
    """

    n: int
    k: int
    chunks: int = 1

    name: ClassVar[str]  # What `code=` and the log call it.
    chunkable: ClassVar[bool] = True  # It allows chunks > 1, since any piece can stand in for any other.
    counted: ClassVar[bool] = True  # A quota of each group is enough, whichever pieces they are.
    exact: ClassVar[bool] = False  # It codes ordinary numbers in prime fields, so decoding rounds nothing.
    in_fields: ClassVar[bool] = False  # It takes galois arrays.
    interleaved: ClassVar[bool] = False  # A sparse matrix's rows go to the blocks in turn, and not in runs.
    repeats: ClassVar[bool] = False  # Every piece is a copy of a block.
    adaptive: ClassVar[bool] = False  # It is an `AdaptiveCode`.

    # Which sets finish a job

    @cached_property
    def groups(self) -> int:
        """How many groups of pieces there are. By default, each stripe is one."""
        return self.stripes

    @cached_property
    def quota(self) -> int:
        """How many pieces of each group a job needs."""
        return self.stripe[1]

    def group(self, piece: int) -> int:
        return piece // self.stripe[0]

    @property
    def group_sizes(self) -> dict[int, int]:
        """How many groups there are of each number of pieces."""
        return {self.stripe[0]: self.stripes}

    @property
    def mds(self) -> bool:
        """Whether any k · chunks pieces are known to decode."""
        return self.counted and self.groups == 1

    def decodable(self, pieces: Collection[int]) -> bool:
        """Whether these pieces are enough to finish a job."""
        if len(pieces) < self.groups * self.quota:
            return False
        if self.groups == 1:
            return True
        return sum(count >= self.quota for count in Counter(map(self.group, pieces)).values()) == self.groups

    def which_decode(self, sets: np.ndarray) -> np.ndarray:
        """Whether each row of `sets`, taken as a set of pieces, is decodable."""
        return np.array([self.decodable(pieces) for pieces in sets.tolist()])

    def decodable_by(self, workers: Collection[int], besides: Collection[int] = ()) -> bool:
        """Whether all the pieces that these workers hold, with the pieces `besides`, are enough."""
        held = (self.held[worker] for worker in workers if worker in self.workers)
        return self.decodable({piece for pieces in held for piece in pieces}.union(besides))

    # Who holds what

    @cached_property
    def workers(self) -> Collection[int]:
        """The numbers of the n workers, by which `held` and `own` are indexed. See seating.py for other numbers."""
        return range(self.n)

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
        """The work in one piece, in the same unit as `size`."""
        return self.size / self.chunks

    # The algebra. The matrix's blocks are split among `stripes` stripes, which all use the same generator.
    # Pieces are numbered stripe by stripe.

    @property
    def stripes(self) -> int:
        return 1

    @cached_property
    def stripe(self) -> tuple[int, int]:
        """The numbers of pieces and of blocks in one stripe."""
        return self.n * self.chunks, self.k * self.chunks

    @property
    def blocks(self) -> int:
        """How many blocks the data is cut into, over all the stripes."""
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
        """The pieces of a stripe that are left by the worst loss of n − k workers, if every loss has been tried.

        Encoding checks the tolerance against this set. Without one, it checks against all the pieces.
        """
        return None

    @property
    def generator(self) -> list[list[float]] | None:
        """The generator for the log to store, if the code's name is not enough to rebuild it."""
        return None


class AdaptiveCode(Code):
    """A code in which every worker owns an even share of the blocks, and holds spare pieces behind them.

    All workers start on their own blocks, so a job with no straggler does no redundant work.
    """

    adaptive = True

    @cached_property
    def own(self) -> Sequence[int]:
        return [len(range(worker, self.blocks, self.n)) for worker in range(self.n)]

    @cached_property
    def originals(self) -> tuple[int, ...]:
        return tuple(range(min(self.n, self.blocks)))
