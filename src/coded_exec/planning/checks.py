"""A plan's warnings: too few samples, a tail that was never seen, or tasks that are not independent."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ..models.distributions import Floats
from .changes import changes
from .comparisons import Comparison
from .formatting import seconds
from .grouping import Mask, first_rows, group_numbers
from .lifetables import lateness, tied_tasks
from .naming import title
from .slow_workers import RankTest
from .timings import Timings

_MAX_NAMES = 8  # of workers or nodes in one warning
_MIN_CORRELATION = 0.2  # between the tasks of one node, to be worth a warning


def doubts(main: Comparison) -> Iterator[str]:
    timings, tables, goal = main.timings, main.estimate.tables, main.goal
    yield from timings.warnings
    yield from changes(timings.records)
    for row in main.measured:
        if row.predicted and row.agrees is False:
            yield (
                f"{title(row.setting, row.workers).capitalize()} took {seconds(row.seconds.mean())} on "
                f"average in the log, and {seconds(row.predicted.mean)} is predicted from its tasks' times. The plan "
                "trusts the measurement, and is less sure of settings that the log lacks."
            )
    finished = int((~timings.stopped).sum())
    # Splitting waits for the slowest of n tasks, so its p-quantile lies at 1 − (1 − p)/n of theirs.
    per_worker = 10 if goal.quantile is None else max(10, 3 / (1 - goal.quantile))
    needed = max(100, round(goal.workers * per_worker))
    if finished < needed:
        yield (
            f"Too few samples: {finished:,} tasks finished, and the {goal.aim} of {goal.workers:,} workers needs "
            f"about {needed:,} to show its stragglers. Measure more."
        )
    if main.estimate.light_tail:
        yield (
            "The best fit has so heavy a tail that no strategy would do, but these times cannot prove that. The plan "
            "assumes a light tail beyond them, so jobs may take far longer than it says. Measure more, or aim at a "
            "quantile."
        )
    clearest = min(tables, key=lambda table: table.survival[-1])
    if clearest.survival[-1] > 0.002:
        yield (
            f"The slowest {100 * clearest.survival[-1]:.2g}% of tasks, those beyond {seconds(clearest.times[-1])}, "
            "were always stopped, so their times and the gain are extrapolated, a risk that the interval leaves out. "
            "Log some jobs with no redundancy."
        )
    differences = main.estimate.differences
    if differences and differences.items:
        yield (
            "An item that is slow in one try is slow in the others, so its own data is the cause, and a copy would "
            "be as slow. The plan counts only what is left to chance. Starting the slow items first may gain more."
        )
    if silent := differences.silent if differences else []:
        yield (
            f"These workers never finished a task: {_listed(silent)}. The plan does without them, though they "
            "may be only a little slower. If they are up, log some jobs with no redundancy."
        )
    yield from _dependence(timings, differences is not None and not differences.items, silent)


def _listed(names: Sequence[object]) -> str:
    return ", ".join(map(repr, names[:_MAX_NAMES])) + (", …" if len(names) > _MAX_NAMES else "")


def _dependence(timings: Timings, modelled: bool, silent: Sequence[object]) -> Iterator[str]:
    """Warns where a task's time depends on its worker or node. `modelled` says that the plan has workers' factors."""
    if timings.workers is None and timings.nodes is None:
        return
    tied = tied_tasks(timings)
    stopped = timings.stopped & ~tied  # a task that was stopped in a tie may have been just as fast
    if timings.workers is not None and not modelled and not timings.items:
        always_tied = np.setdiff1d(timings.workers[tied], timings.workers[~timings.stopped]).tolist()
        if always_tied:
            yield (
                f"These workers were stopped in every job, as others finished: {_listed(always_tied)}. The plan takes "
                "them to be as fast, and they may be far slower. Log some jobs with no redundancy."
            )
    at_random = "" if modelled else "The plan takes slowness to strike at random. "
    remedy = "Repairing or removing them may gain more, at no cost."
    if slow := [name for name in _slow(timings, stopped, timings.workers) if name not in silent]:
        allowance = at_random or "The plan allows for that, and holds while they stay so. "
        yield f"The same workers are always the slow ones: {_listed(slow)}. {allowance}{remedy}"
    if slow := _slow(timings, stopped, timings.nodes):
        yield (
            f"The same nodes are always the slow ones: {_listed(slow)}. {at_random}{remedy} A node's workers slow "
            "down together, so keep as many spare as one node holds."
        )
    relative = np.zeros(len(stopped))
    for here in (timings.sizes == size for size in np.unique(timings.sizes)):
        relative[here] = timings.seconds[here] / (np.median(timings.seconds[here]) or 1e-30)
    # Where times hardly vary, a correlation between them is harmless.
    varied = stopped.any() or np.quantile(relative, 0.98) > 1.3
    usable = ~np.isin(timings.sizes, timings.sizes[tied])  # ties say nothing of the order of tasks
    if varied and (together := _node_correlation(timings, lateness(timings, stopped), usable)):
        yield (
            f"A node's workers slow down together (correlation {together:.2f}), and the plan takes them to be "
            "independent, so it overstates the gain. Spread them over more nodes, and keep as many spare as one holds."
        )


def _slow(timings: Timings, stopped: Mask, labels: NDArray[np.int64 | np.str_] | None) -> list[object]:
    """The slow workers, or the slow nodes, where `labels` gives each task's."""
    if labels is None:
        return []
    if timings.jobs is None or timings.waves is None or timings.workers is None:
        # A trace does not say which tasks ran together, so all those of one size are ranked as one job.
        rows, jobs = np.arange(len(labels)), group_numbers(timings.sizes)
    else:
        # A task in chunks has two rows, which share their luck. Only the first is ranked.
        rows, jobs = first_rows(timings.waves, timings.workers), timings.jobs
    names, owners = np.unique(labels[rows], return_inverse=True)
    _, slow = RankTest(jobs[rows], timings.seconds[rows], stopped[rows]).judge(owners)
    return list(names[slow].tolist())


def _node_correlation(timings: Timings, late: Floats, usable: Mask) -> float:
    """The correlation between the lateness of two tasks on one node in one job, or 0 unless it is clear and large."""
    if timings.jobs is None or timings.nodes is None or timings.workers is None or not usable.any():
        return 0.0
    worker = group_numbers(timings.workers[usable])
    group = group_numbers(timings.jobs[usable], group_numbers(timings.nodes[usable]))
    # Each worker's own mean is taken off, so that a node which is always slow does not count.
    scores = late[usable] - (np.bincount(worker, late[usable]) / np.bincount(worker))[worker]
    products = np.bincount(group, scores) ** 2 - np.bincount(group, scores**2)  # summed over a group's pairs
    counts = np.bincount(group)
    if products.sum() <= 3 * products.std() * np.sqrt(len(products)) + 1e-9 or len(counts) < 10:
        return 0.0
    correlation = float(products.sum() / (counts * (counts - 1)).sum() / scores.var())
    return min(correlation, 1.0) if correlation > _MIN_CORRELATION else 0.0
