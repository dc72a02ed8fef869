"""The code of a sum: each part is a piece, held by its owner and, as a spare, by a few others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from .code import Code


@dataclass(frozen=True)
class ReplicatedParts(Code):
    """Worker w owns a run of the parts, its share. n − k others hold each part too. `hosts` names each worker's."""

    parts: int = field(kw_only=True)
    hosts: tuple[str, ...] = field(kw_only=True)

    name = "repetition"
    adaptive = repeats = True

    @cached_property
    def groups(self) -> int:
        return self.parts

    @cached_property
    def quota(self) -> int:
        return 1

    def group(self, piece: int) -> int:
        return piece

    @cached_property
    def own(self) -> Sequence[int]:
        return [len(range(worker, self.parts, self.n)) for worker in range(self.n)]

    @cached_property
    def originals(self) -> tuple[int, ...]:
        return tuple(range(min(self.n, self.parts)))

    @cached_property
    def shares(self) -> list[range]:
        ends = np.cumsum(self.own).tolist()
        return [range(end - count, end) for end, count in zip(ends, self.own, strict=True)]

    @cached_property
    def held(self) -> Sequence[Sequence[int]]:
        """A copy goes to a host without one, then to a worker with few of that owner's, then to one with few in all.

        So a lost worker's share is made up for by several others at once.
        """
        n, held = self.n, [list(share) for share in self.shares]
        hosts = np.unique(self.hosts, return_inverse=True)[1]
        loads = np.array(self.own, float)
        for owner, share in enumerate(self.shares):
            helped, distance = np.zeros(n), (np.arange(n) - owner) % n
            for part in share:
                crowding = 1.0 * (hosts == hosts[owner])
                crowding[owner] = np.inf
                for _ in range(n - self.k):
                    worker = int(np.lexsort((distance, loads, helped, crowding))[0])
                    held[worker].append(part)
                    crowding += hosts == hosts[worker]
                    crowding[worker] = np.inf
                    helped[worker] += 1
                    loads[worker] += 1
        return held

    @property
    def size(self) -> float:
        """Times are drawn for a worker's own share."""
        return 1.0

    @property
    def piece_size(self) -> float:
        return self.n / self.parts
