"""The code of a sum: each part is a piece, held by its owner and, as a spare, by a few others."""

from collections.abc import Collection, Sequence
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
        # The criteria are the digits of one score, and the lowest score wins. The last two give a rank below n, which
        # holds for a whole share. A copy of one of the owner's parts adds n, and a copy on the host outweighs those.
        on_host = [n * (self.own[0] + 1.0) * (hosts == host) for host in range(hosts.max() + 1)]
        loads = np.array(self.own)
        for owner, share in enumerate(self.shares[: self.parts]):
            scores = on_host[hosts[owner]].copy()
            scores[np.lexsort(((np.arange(n) - owner) % n, loads))] += np.arange(n)
            scores[owner] = np.inf
            for part in share:
                for_part = scores
                for copies_left in reversed(range(n - self.k)):
                    worker = for_part.argmin()
                    held[worker].append(part)
                    scores[worker] += n
                    loads[worker] += 1
                    if copies_left:
                        for_part = for_part + on_host[hosts[worker]]
                        for_part[worker] = np.inf
        return held

    def decodable_by(self, workers: Collection[int], besides: Collection[int] = ()) -> bool:
        """Any k workers hold every part between them, which saves a pass over the parts."""
        return len(workers) >= self.k or super().decodable_by(workers, besides)

    @property
    def size(self) -> float:
        """Injected times are drawn for a worker's own share, not for all that it holds."""
        return 1.0

    @property
    def piece_size(self) -> float:
        return self.n / self.parts
