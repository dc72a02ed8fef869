"""Signs that a plan's assumptions do not hold: enough samples, a visible tail, and independent tasks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from ..models.distributions import Floats
from .lifetables import LifeTable, rounded, tied_tasks
from .strategies import Goal
from .text import seconds
from .timings import Timings


def doubts(timings: Timings, tables: Sequence[LifeTable], goal: Goal) -> Iterator[str]:
    finished = int((~timings.stopped).sum())
    # Splitting waits for the slowest of n tasks, so its p-quantile lies at 1 − (1 − p)/n of theirs.
    needed = max(
        100, round(goal.workers * (10 if goal.quantile is None else max(10, 3 / (1 - goal.quantile))))
    )
    if finished < needed:
        yield (
            f"Too few samples: {finished:,} tasks finished, and the {goal.aim} of {goal.workers:,} workers needs "
            f"about {needed:,} to show its stragglers. Measure more."
        )
    clearest = min(tables, key=lambda table: table.survival[-1])
    if clearest.survival[-1] > 0.002:
        yield (
            f"The slowest {100 * clearest.survival[-1]:.2g}% of tasks, those beyond {seconds(clearest.times[-1])}, "
            "were always stopped, so their times and the gain are extrapolated, a risk that the interval leaves out. "
            "Log some jobs with no redundancy."
        )
    tied = tied_tasks(timings)
    stopped = timings.stopped & ~tied
    lateness, relative = _lateness(timings, stopped)
    # A worker that is last by a hair is always stopped too, so sizes that ran to the end are better evidence.
    complete = np.isin(timings.sizes, [table.size for table in tables if table.censored < 0.02])
    seen = complete if complete.sum() >= 60 else np.ones_like(complete)
    for kind, labels in ("workers", timings.workers), ("nodes", timings.nodes):
        if labels is not None and (
            slow := _always_slow(labels[seen], lateness[seen], relative[seen], stopped[seen])
        ):
            names = ", ".join(map(repr, slow[:8])) + ", …" * (len(slow) > 8)
            yield (
                f"The same {kind} are always the slow ones: {names}. The plan takes slowness to strike at random. "
                "Repairing or removing them may gain more, at no cost."
                + " A node's workers slow down together, so keep as many spare as one node holds."
                * (kind == "nodes")
            )
    # Where times hardly vary, what they share is harmless. Ties say nothing of the order of tasks.
    varied = stopped.any() or np.quantile(relative, 0.98) > 1.3
    usable = ~np.isin(timings.sizes, timings.sizes[tied])
    if varied and (together := _node_correlation(timings, lateness, usable)):
        yield (
            f"A node's workers slow down together (correlation {together:.2f}), and the plan takes them to be "
            "independent, so it overstates the gain. Spread them over more nodes, and keep as many spare as one holds."
        )


def _lateness(timings: Timings, stopped: NDArray[np.bool_]) -> tuple[Floats, Floats]:
    """Each task's log-rank score, which has mean 0 even under censoring, and its time over the median."""
    lateness, relative = np.zeros((2, len(stopped)))
    for size in np.unique(timings.sizes):
        here = timings.sizes == size
        _, at = np.unique(rounded(timings.seconds[here], 6), return_inverse=True)
        at_risk = np.cumsum(np.bincount(at)[::-1])[::-1]
        lateness[here] = np.cumsum(np.bincount(at, ~stopped[here]) / at_risk)[at] - ~stopped[here]
        relative[here] = timings.seconds[here] / (np.median(timings.seconds[here]) or 1e-30)
    return lateness, relative


def _always_slow(
    labels: NDArray[Any], lateness: Floats, relative: Floats, stopped: NDArray[np.bool_]
) -> list[Any]:
    names, at, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(names) < 2:
        return []

    def means(values: NDArray[Any]) -> tuple[Floats, Floats]:
        """Those of each label, and of all the others."""
        sums = np.bincount(at, values)
        return sums / counts, (sums.sum() - sums) / (len(at) - counts)

    # With no slow label, a label's sum of cumulative hazards has about a gamma law.
    finished = np.bincount(at, ~stopped)
    chance = special.gammaincc(finished + 1, np.maximum(np.bincount(at, lateness) + finished, 0))
    time, others = means(relative)
    matters = (time > 1.2 * others) | (np.subtract(*means(stopped)) > 0.3)
    return list(names[(chance < 0.002 / len(names)) & matters & (counts >= 3)].tolist())


def _node_correlation(timings: Timings, lateness: Floats, usable: NDArray[np.bool_]) -> float:
    """The correlation of two tasks on one node in one job, or 0 unless it is clear and large."""
    if timings.jobs is None or timings.nodes is None or timings.workers is None or not usable.any():
        return 0.0
    _, worker = np.unique(timings.workers[usable], return_inverse=True)
    _, node = np.unique(timings.nodes[usable], return_inverse=True)
    _, group = np.unique(timings.jobs[usable] + 1j * node, return_inverse=True)
    scores = lateness[usable] - (np.bincount(worker, lateness[usable]) / np.bincount(worker))[worker]
    products = np.bincount(group, scores) ** 2 - np.bincount(group, scores**2)
    counts = np.bincount(group)
    if (
        products.sum() <= 3 * np.sqrt((products**2).sum() - products.sum() ** 2 / len(products)) + 1e-9
        or len(counts) < 10
    ):
        return 0.0
    correlation = float(products.sum() / (counts * (counts - 1)).sum() / scores.var())
    return min(correlation, 1.0) if correlation > 0.2 else 0.0
