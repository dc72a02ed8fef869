"""Signs that a plan's assumptions do not hold: enough samples, a visible tail, and independent tasks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from ..models.distributions import Floats
from .changes import changes
from .comparisons import Comparison
from .differences import Differences
from .formatting import seconds
from .lifetables import lateness, tied_tasks
from .naming import described, title
from .timings import Timings


def doubts(main: Comparison) -> Iterator[str]:
    timings, tables, goal = main.timings, main.estimate.tables, main.goal
    yield from timings.warnings
    yield from changes(timings.records) if timings.records else ()
    for row in main.measured:
        if row.predicted and row.agrees is False:
            yield (
                f"{title(described(row.setting, row.workers)).capitalize()} took {seconds(row.seconds.mean())} on "
                f"average in the log, and {seconds(row.predicted.mean)} is predicted from its tasks' times. The plan "
                "trusts the measurement, and is less sure of settings that the log lacks."
            )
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
    if differences := main.estimate.differences:
        yield from _differing(differences)
    yield from _dependent(timings, differences is not None and not timings.items)


def _listed(names: Sequence[Any]) -> str:
    return ", ".join(map(repr, list(dict.fromkeys(names))[:8])) + ", …" * (len(set(names)) > 8)


def _differing(found: Differences) -> Iterator[str]:
    if found.items:
        yield (
            "An item that is slow in one try is slow in the others, so its own data is the cause, and a copy would "
            "be as slow. The plan counts only what is left to chance. Starting the slow items first may gain more."
        )
        return
    if found.silent:
        yield (
            f"These workers never finished a task: {_listed(found.silent)}. The plan does without them, though they "
            "may be only a little slower. If they are up, log some jobs with no redundancy."
        )
    usual = np.quantile(found.factors, 0.25, method="lower")
    if slow := [name for name, f in zip(found.names, found.factors, strict=True) if 1.2 * usual < f < np.inf]:
        yield (
            f"The same workers are always the slow ones: {_listed(slow)}. The plan allows for that, and holds while "
            "they stay so. Repairing or removing them may gain more, at no cost."
        )


def _dependent(timings: Timings, modelled: bool) -> Iterator[str]:
    """`modelled` says that each worker has its own law, and so each node too."""
    tied = tied_tasks(timings)
    stopped = timings.stopped & ~tied
    if timings.workers is not None and not modelled:
        level = np.setdiff1d(timings.workers[tied], timings.workers[~timings.stopped]).tolist()
        if level and not timings.items:
            yield (
                f"These workers were stopped in every job, as others finished: {_listed(level)}. The plan takes them "
                "to be as fast, and they may be far slower. Log some jobs with no redundancy."
            )
    late, relative = lateness(timings, stopped), np.zeros(len(stopped))
    complete = np.zeros(len(stopped), bool)
    for here in (timings.sizes == size for size in np.unique(timings.sizes)):
        relative[here] = timings.seconds[here] / (np.median(timings.seconds[here]) or 1e-30)
        complete[here] = timings.stopped[here].mean() < 0.02
    # A worker that is last by a hair is always stopped too, so sizes that ran to the end are better evidence.
    seen = complete if complete.sum() >= 60 else np.ones_like(complete)
    for kind, labels in ("workers", None if modelled else timings.workers), ("nodes", timings.nodes):
        if labels is not None and (
            slow := _always_slow(labels[seen], late[seen], relative[seen], stopped[seen])
        ):
            yield (
                f"The same {kind} are always the slow ones: {_listed(slow)}. "
                + "The plan takes slowness to strike at random. " * (not modelled)
                + "Repairing or removing them may gain more, at no cost."
                + " A node's workers slow down together, so keep as many spare as one node holds."
                * (kind == "nodes")
            )
    # Where times hardly vary, what they share is harmless. Ties say nothing of the order of tasks.
    varied = stopped.any() or np.quantile(relative, 0.98) > 1.3
    usable = ~np.isin(timings.sizes, timings.sizes[tied])
    if varied and (together := _node_correlation(timings, late, usable)):
        yield (
            f"A node's workers slow down together (correlation {together:.2f}), and the plan takes them to be "
            "independent, so it overstates the gain. Spread them over more nodes, and keep as many spare as one holds."
        )


def _always_slow(
    labels: NDArray[Any], late: Floats, relative: Floats, stopped: NDArray[np.bool_]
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
    chance = special.gammaincc(finished + 1, np.maximum(np.bincount(at, late) + finished, 0))
    time, others = means(relative)
    matters = (time > 1.2 * others) | (np.subtract(*means(stopped)) > 0.3)
    return list(names[(chance < 0.002 / len(names)) & matters & (counts >= 3)].tolist())


def _node_correlation(timings: Timings, late: Floats, usable: NDArray[np.bool_]) -> float:
    """The correlation of two tasks on one node in one job, or 0 unless it is clear and large."""
    if timings.jobs is None or timings.nodes is None or timings.workers is None or not usable.any():
        return 0.0
    _, worker = np.unique(timings.workers[usable], return_inverse=True)
    _, node = np.unique(timings.nodes[usable], return_inverse=True)
    _, group = np.unique(timings.jobs[usable] + 1j * node, return_inverse=True)
    scores = late[usable] - (np.bincount(worker, late[usable]) / np.bincount(worker))[worker]
    products = np.bincount(group, scores) ** 2 - np.bincount(group, scores**2)
    counts = np.bincount(group)
    if products.sum() <= 3 * products.std() * np.sqrt(len(products)) + 1e-9 or len(counts) < 10:
        return 0.0
    correlation = float(products.sum() / (counts * (counts - 1)).sum() / scores.var())
    return min(correlation, 1.0) if correlation > 0.2 else 0.0
