"""The report's tables of who straggles: each worker's and each node's tasks, and their mean rank."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..planning.slow_workers import RankTest
from ..planning.task_runs import TaskRun, adaptive, task_runs
from ..records import Record

_FAILED = 1e100  # the seconds that a failed task counts as, so that it ranks last


class Standing(NamedTuple):
    """A worker's row, or a node's, where `run` is empty and `worker` is None."""

    node: str
    run: str
    worker: int | None
    outcomes: Counter[str]  # how many of its tasks ended in each way
    rank: float | None  # the mean share of a job's other tasks that were faster, if any task could be ranked
    slow: bool  # whether that is more than chance explains


def standings(records: Sequence[Record]) -> tuple[list[Standing], list[Standing]]:
    """The workers and the nodes, each with the slowest first. Every run has workers of its own."""
    tasks = [(job, record, task) for job, record in enumerate(records) for task in task_runs(record)]
    if not tasks:
        return [], []
    speeds = [(job, *_speed(record, task)) for job, record, task in tasks]
    test = RankTest(*map(np.array, zip(*speeds, strict=True)))

    def table(owners: list[tuple[str, str, int | None]]) -> list[Standing]:
        outcomes: dict[tuple[str, str, int | None], Counter[str]] = defaultdict(Counter)
        for owner, (_, _, task) in zip(owners, tasks, strict=True):
            outcomes[owner][task.last.outcome] += 1
        numbers = {owner: number for number, owner in enumerate(outcomes)}
        means, slow = test.judge(np.array([numbers[owner] for owner in owners]))
        ranks = [None if math.isnan(mean) else mean for mean in means.tolist()]
        rows = [Standing(*owner, outcomes[owner], ranks[i], slow[i]) for owner, i in numbers.items()]
        return sorted(rows, key=lambda row: (row.slow, row.rank or 0), reverse=True)

    workers = table([(task.last.node, record.run, task.last.worker) for _, record, task in tasks])
    return workers, table([(task.last.node, "", None) for _, _, task in tasks])


def _speed(record: Record, task: TaskRun) -> tuple[float, bool, int]:
    """What a task is ranked by: its time, whether it was cut short, and its last chunk. A batch is timed per item."""
    if task.last.outcome == "failed":
        return _FAILED, True, 0
    items = max(task.last.size, 1) if record.kind == "map" else 1
    return task.seconds / items, task.last.outcome == "stopped", 0 if adaptive(record) else task.last.chunk
