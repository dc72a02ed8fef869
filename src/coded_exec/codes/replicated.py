"""The code of a sum: each part is a piece, held by its owner and, as a spare, by a few others."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from .code import AdaptiveCode
from .part_placement import Holding, arrange, even_starts
from .seating import seated


@dataclass(frozen=True)
class ReplicatedParts(AdaptiveCode):
    """Each worker owns a run of the parts, its share, and n − k other workers hold a copy of each part.

    Piece i is part i, whoever holds it, and a job needs every piece once. `hosts` names each worker's host.

    The parts also form `bundles` runs, by default n of them. Those fix the order of addition, whatever the shares are.
    """

    parts: int = field(kw_only=True)
    hosts: tuple[str, ...] = field(kw_only=True)
    bundles: int = field(kw_only=True, default=0)

    name = "repetition"
    repeats = True
    stripe = 1, 1  # Each part is a stripe of its own, so it is also a group with a quota of one.

    @property
    def stripes(self) -> int:
        return self.parts

    @cached_property
    def bundle_starts(self) -> list[int]:
        """The first part of each bundle, and then the number of parts."""
        return even_starts(self.parts, min(self.bundles or self.n, self.parts))

    @cached_property
    def _bundles(self) -> list[range]:
        return [range(*ends) for ends in pairwise(self.bundle_starts)]

    def bundle_of(self, part: int) -> range:
        return self._bundles[bisect_right(self.bundle_starts, part) - 1]

    def segments(self, task_start: int, start: int, end: int) -> list[tuple[int, int]]:
        """What a task that began at part `task_start` replies for the parts from `start` to before `end`.

        sums/bundles.py explains segments. Each is given as its first part and the part after its last.
        """
        segments = []
        while start < end:
            bundle = self.bundle_of(start)
            segments.append(
                (bundle.start, min(bundle.stop, end)) if bundle.start >= task_start else (start, start + 1)
            )
            start = segments[-1][1]
        return segments

    @cached_property
    def _holdings(self) -> list[Holding]:
        return arrange(self.bundle_starts, self.hosts, self.n - self.k, [None] * self.n)

    @cached_property
    def held(self) -> Sequence[Sequence[int]]:
        """Each worker's share, followed by the copies that it holds for others."""
        return [[*share, *spares] for share, spares in self._holdings]

    @cached_property
    def own(self) -> Sequence[int]:
        return [len(share) for share, _ in self._holdings]

    @cached_property
    def originals(self) -> tuple[int, ...]:
        return tuple(worker for worker, own in enumerate(self.own) if own)

    @property
    def shares(self) -> list[Sequence[int]]:
        """The parts that each worker owns."""
        return [held[:own] for held, own in zip(self.held, self.own, strict=True)]

    def moved_to(self, workers: Sequence[int], hosts: Sequence[str], tolerate: int) -> "ReplicatedParts":
        """The same parts and bundles on these workers, each of which keeps what it can."""
        n, bundles = len(workers), self.bundles or self.n
        code = ReplicatedParts(
            n, n - min(tolerate, n - 1), parts=self.parts, hosts=tuple(hosts), bundles=bundles
        )
        had = dict(zip(self.workers, self._holdings, strict=True))
        before = [had.get(worker) for worker in workers]
        vars(code)["_holdings"] = arrange(self.bundle_starts, hosts, n - code.k, before)
        return seated(code, workers)

    def decodable_by(self, workers: Collection[int], besides: Collection[int] = ()) -> bool:
        """Any k workers hold every part between them, which saves a pass over the parts."""
        return sum(worker in self.workers for worker in workers) >= self.k or super().decodable_by(
            workers, besides
        )

    @property
    def size(self) -> float:
        """Injected times are drawn for a worker's own share, not for all that it holds."""
        return 1.0

    @property
    def piece_size(self) -> float:
        return self.n / self.parts
