"""The code of a sum: each part is a piece, held by its owner and, as a spare, by a few others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from .code import AdaptiveCode


@dataclass(frozen=True)
class ReplicatedParts(AdaptiveCode):
    """Each worker owns a run of the parts, its share, and n − k other workers hold a copy of each part.

    Piece i is part i, whoever holds it, and a job needs every piece once. `hosts` names each worker's host.
    """

    parts: int = field(kw_only=True)
    hosts: tuple[str, ...] = field(kw_only=True)

    name = "repetition"
    repeats = True
    stripe = 1, 1  # Each part is a stripe of its own, so it is also a group with a quota of one.

    @property
    def stripes(self) -> int:
        return self.parts

    @cached_property
    def shares(self) -> list[range]:
        """The parts that each worker owns."""
        ends = np.cumsum(self.own).tolist()
        return [range(end - count, end) for end, count in zip(ends, self.own, strict=True)]

    @cached_property
    def held(self) -> Sequence[Sequence[int]]:
        """Each worker's share, followed by the copies that it holds for others.

        A copy goes to the host with the fewest copies of that part. Ties go to the worker with the fewest copies
        of that owner's parts, then to the one with the fewest parts in all, then to the next after the owner. So
        the loss of a host takes few copies of a part, and several workers make up for a lost one at once.
        """
        n, held = self.n, [list(share) for share in self.shares]
        hosts = np.unique(self.hosts, return_inverse=True)[1]
        loads = np.array(self.own, float)
        for owner, share in enumerate(self.shares):
            from_owner, distance = np.zeros(n), (np.arange(n) - owner) % n
            for part in share:
                on_host = 1.0 * (hosts == hosts[owner])
                on_host[owner] = np.inf
                for _ in range(n - self.k):
                    worker = int(np.lexsort((distance, loads, from_owner, on_host))[0])
                    held[worker].append(part)
                    on_host += hosts == hosts[worker]
                    on_host[worker] = np.inf
                    from_owner[worker] += 1
                    loads[worker] += 1
        return held

    @property
    def size(self) -> float:
        """Injected times are drawn for a worker's own share, not for all that it holds."""
        return 1.0

    @property
    def piece_size(self) -> float:
        return self.n / self.parts
