"""Which workers straggle. A stopped task's time is unknown, so tasks are ranked within their job."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

from ..planning.task_runs import adaptive, shares
from ..records import Attempt, Record

FALSE_ALARM = 0.01  # the chance that any of a set of equal workers is called a straggler
MIN_RANK = 0.55  # over many jobs, a difference too small to matter would pass the test


@dataclass
class Laggard:
    """A worker's or a node's tasks. A rank is the share of a job's other tasks that were faster."""

    node: str
    run: str = ""
    worker: int | None = None
    outcomes: Counter[str] = field(default_factory=Counter)
    ranks: list[float] = field(default_factory=list)
    variance: float = 0.0  # of the sum of the ranks, were all workers equal

    @property
    def rank(self) -> float | None:
        return sum(self.ranks) / len(self.ranks) if self.ranks else None

    def stands_out(self, among: int) -> bool:
        if self.rank is None or self.rank < MIN_RANK:
            return False
        excess = (self.rank - 0.5) * len(self.ranks)
        return excess > -NormalDist().inv_cdf(FALSE_ALARM / among) * math.sqrt(self.variance)


def laggards(records: Iterable[Record]) -> tuple[list[Laggard], list[Laggard]]:
    """The workers and the nodes, each with the slowest first. Every run has workers of its own."""
    workers: dict[tuple[str, str, int], Laggard] = {}
    nodes: dict[str, Laggard] = {}
    for record in records:
        ranked = list(_ranked(record))
        squares = [(rank - 0.5) ** 2 for _, rank in ranked if rank is not None]
        variance = sum(squares) / max(1, len(squares))
        for last, rank in ranked:
            if (key := (last.node, record.run, last.worker)) not in workers:
                workers[key] = Laggard(*key)
                nodes.setdefault(last.node, Laggard(last.node))
            for laggard in workers[key], nodes[last.node]:
                laggard.outcomes[last.outcome] += 1
                if rank is not None:
                    laggard.ranks.append(rank)
                    laggard.variance += variance
    return _slowest_first(list(workers.values())), _slowest_first(list(nodes.values()))


def _slowest_first(everyone: Sequence[Laggard]) -> list[Laggard]:
    return sorted(everyone, key=lambda one: (one.stands_out(len(everyone)), one.rank or 0), reverse=True)


def _tasks(record: Record) -> list[tuple[Attempt, float]]:
    """Each task's last attempt and its time. For a batch, that is the time for each item."""
    tries: defaultdict[tuple[int, int], list[list[Attempt]]] = defaultdict(list)
    for attempt in record.attempts:
        earlier = tries[attempt.worker, attempt.task]
        if attempt.chunk and earlier:
            earlier[-1].append(attempt)
        else:
            earlier.append([attempt])
    return [
        (last, (last.end - chunks[0].start) / (max(last.size, 1) if record.kind == "map" else 1))
        for each in tries.values()
        for chunks in each
        for last in chunks[-1:]
    ]


def _ranked(record: Record) -> Iterator[tuple[Attempt, float | None]]:
    """Each task's last attempt, and its rank if that can be told."""
    tasks = [(share.last, share.seconds) for share in shares(record)] if adaptive(record) else _tasks(record)
    done = sorted(time for last, time in tasks if last.outcome == "done")
    usual = done[len(done) // 2] if done else 0.0

    def slowness(last: Attempt, time: float) -> tuple[float, ...] | None:
        # A late backup, stopped before it could show its speed.
        if last.outcome == "stopped" and time < usual:
            return None
        if last.outcome == "failed":
            return (math.inf,)
        return float(f"{time:.9g}"), last.outcome == "stopped", 0 if adaptive(record) else -last.chunk

    keys = [slowness(*task) for task in tasks]
    order = sorted(key for key in keys if key)
    for (last, _), key in zip(tasks, keys, strict=True):
        if key and len(order) > 1:
            yield last, (bisect_left(order, key) + bisect_right(order, key) - 1) / 2 / (len(order) - 1)
        else:
            yield last, None
