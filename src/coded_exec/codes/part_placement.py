"""Chooses who owns each part of a sum and who holds its copies, so that a change of workers moves few of them.

The shares are runs of parts, and those of one host follow each other. A sum can then be added up from host to host,
visiting each once. Within that rule, a share's ends stay as near as they can to where they were, and a worker that had
a part keeps it if some copy is needed on its host. Workers are named here by their positions in `hosts`.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

# Shares are cut between bundles if that lengthens the longest by no more than this. A split bundle costs more replies.
WHOLE_BUNDLE_FACTOR = 1.1
T = TypeVar("T")


class Holding(NamedTuple):
    share: range
    spares: list[int]


def even_starts(count: int, runs: int) -> list[int]:
    """Where each of so many even runs begins, with the longer ones first, and then `count`."""
    return [0, *itertools.accumulate(len(range(run, count, runs)) for run in range(runs))]


def arrange(
    bundle_starts: list[int], hosts: Sequence[str], copies: int, before: Sequence[Holding | None]
) -> list[Holding]:
    """Each worker's holding, with so many `copies` of a part besides its owner's. `before` is None for a new worker."""
    order = _order(hosts, before)
    cuts = _cuts(bundle_starts, [had.share if (had := before[worker]) else None for worker in order])
    shares = [range(0)] * len(hosts)
    for worker, ends in zip(order, itertools.pairwise(cuts), strict=True):
        shares[worker] = range(*ends)
    return list(
        map(Holding, shares, _spares(shares, np.unique(hosts, return_inverse=True)[1], copies, before))
    )


def _order(hosts: Sequence[str], before: Sequence[Holding | None]) -> list[int]:
    """The workers in the order of their shares. New ones go between the others, where they displace fewest parts."""
    old: dict[str, list[int]] = defaultdict(list)
    new: dict[str, list[int]] = defaultdict(list)
    for worker, (host, had) in enumerate(zip(hosts, before, strict=True)):
        (old if had else new)[host].append(worker)
    place = {worker: had.share.start + had.share.stop for worker, had in enumerate(before) if had}
    old_hosts = sorted(old, key=lambda host: statistics.median(place[worker] for worker in old[host]))
    return [
        worker
        for host in _interleaved(old_hosts, [host for host in new if host not in old])
        for worker in _interleaved(sorted(old.get(host, []), key=place.__getitem__), new.get(host, []))
    ]


def _interleaved(old: list[T], new: list[T]) -> list[T]:
    placed = [((place + 0.5) / len(some), each) for some in (old, new) for place, each in enumerate(some)]
    return [each for _, each in sorted(placed, key=lambda pair: pair[0])]


def _cuts(bundle_starts: list[int], before: Sequence[range | None]) -> list[int]:
    """Where each share begins, and then the number of parts. Shares differ by at most one part, or one bundle."""
    n, parts, bundles = len(before), bundle_starts[-1], len(bundle_starts) - 1
    whole = bundle_starts[math.ceil(bundles / n)] <= WHOLE_BUNDLE_FACTOR * math.ceil(parts / n)
    allowed: Sequence[int] = bundle_starts if whole and bundles >= n else range(parts + 1)
    units, cuts = len(allowed) - 1, [0]
    least, most = units // n, math.ceil(units / n)
    for place, (had, following) in enumerate(itertools.pairwise([*before, None]), 1):
        wanted = had.stop if had is not None else following.start if following is not None else parts
        low, high = (
            max(cuts[-1] + least, units - most * (n - place)),
            min(cuts[-1] + most, units - least * (n - place)),
        )
        cuts.append(min(low, high, key=lambda cut: abs(allowed[cut] - wanted)))
    return [allowed[cut] for cut in cuts]


def _spares(
    shares: list[range], hosts: np.ndarray, copies: int, before: Sequence[Holding | None]
) -> list[list[int]]:
    """The copies that each worker holds for others, in the order of the parts.

    A copy that is not kept goes to the host with the fewest copies of that part. After a change, ties go to a worker
    that does not yet have its even number of copies. They then go to the worker with the fewest copies of that owner's
    parts, to the one with the fewest parts in all, and to the next after the owner. So the loss of a host takes few
    copies of a part, and several workers make up for a lost one at once.
    """
    n, parts = len(shares), sum(map(len, shares))
    even = math.ceil(copies * parts / n) if any(before) else math.inf
    spares: list[list[int]] = [[] for _ in shares]
    kept = _kept(shares, hosts.tolist(), copies, before, even)
    for part, workers in kept.items():
        for worker in workers:
            spares[worker].append(part)
    # The criteria are the digits of one score, and the lowest score wins. The last two give a rank below n, which holds
    # for a whole share. A copy of one of the owner's parts adds n, and each other criterion outweighs all after it.
    full = n * (max(map(len, shares)) + 1.0)
    on_host = [2 * full * (hosts == host) for host in range(hosts.max() + 1)]
    counts, sizes = np.array(list(map(len, spares))), np.array(list(map(len, shares)))
    for owner, share in enumerate(shares):
        if not share:
            continue
        scores = on_host[hosts[owner]] + full * (counts >= even)
        scores[np.lexsort(((np.arange(n) - owner) % n, sizes + counts))] += np.arange(n)
        scores[owner] = np.inf
        for part in share:
            holders = list(kept.get(part, ()))
            while len(holders) < copies:
                for_part = sum((on_host[hosts[holder]] for holder in holders), scores)
                for_part[holders] = np.inf
                holders.append(worker := int(for_part.argmin()))
                spares[worker].append(part)
                counts[worker] += 1
                scores[worker] += n + full * (counts[worker] == even)
    return [sorted(each) for each in spares]


def _kept(
    shares: list[range], hosts: list[int], copies: int, before: Sequence[Holding | None], even: float
) -> dict[int, list[int]]:
    """For each part, the workers that had it and go on to hold it as a spare."""
    had, host_count = defaultdict(list), len(set(hosts))
    for worker, holding in enumerate(before):
        for part in (*holding.share, *holding.spares) if holding else ():
            had[part].append(worker)
    kept: dict[int, list[int]] = defaultdict(list)
    counts = [0] * len(shares)
    for owner, share in enumerate(shares):
        for part in share if had else ():
            used = {hosts[owner]}
            for worker in sorted(
                had[part], key=lambda worker: (hosts[worker] == hosts[owner], counts[worker])
            ):
                left = copies - len(kept[part])
                # A second copy on a host must leave enough copies for the hosts that have none.
                apart = hosts[worker] not in used or left > host_count - len(used)
                if worker != owner and left and apart and counts[worker] < even:
                    kept[part].append(worker)
                    used.add(hosts[worker])
                    counts[worker] += 1
    return kept
