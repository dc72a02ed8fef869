"""`plan`, which turns measured task times into the right redundancy, and the `Plan` that it returns."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import checked_float, checked_int
from ..models.service import SCALINGS
from ..scheduling.policies import Policy
from .candidates import Candidate, Goal
from .checks import doubts
from .comparisons import Comparison, ratio
from .estimates import estimates
from .observations import latency
from .plan_text import as_text
from .strategy import ADAPTIVE, CHUNKS, MAP, PRODUCTS, STRATEGIES, SUM, Strategy
from .summary import Summary
from .task_runs import adaptive, parts
from .timings import Timings, timings
from .worker_times import WorkerTimes

MAX_WORKERS = 10_000
# The number of bootstrap replicates behind the gain's interval. The more that one costs, the fewer there are.
_REPLICATES = 200
_SLOW_REPLICATES = 80  # where each needs a new fit or newly drawn jobs
_SIMULATED_REPLICATES = 40  # where each needs the simulator


class Plan:
    """What `plan` chose, for `Cluster.encode(matrix, plan=)`.

    `k`, `code`, `backup` and `chunks` are arguments of `Cluster.encode`. Where `strategy` is "adaptive", or the plan
    is for a sum, `tolerate` is the only argument, and k is `workers` − `tolerate`. Elsewhere `tolerate` is None.

    `time` is the figure that was minimised, and `gain` is splitting's divided by it. `family` and `scaling` name the
    distribution of task times. `str(plan)` gives the choice, `details` explains it, and `as_dict()` holds it as data.
    """

    def __init__(self, comparisons: Sequence[Comparison], shown: Sequence[str], seed: int) -> None:
        """`comparisons` has one for each possible scaling, the assumed one first. `shown` names strategies."""
        self._comparisons, self._shown, self._seed = comparisons, shown, seed
        choice, estimate = comparisons[0].choice, comparisons[0].estimate
        self.workers: int = choice.goal.workers
        self.strategy: str = choice.strategy.label(self.workers, choice.k, choice.backup)
        self.tolerate: int | None = self.workers - choice.k if choice.strategy.takes_tolerate else None
        self.k: int = choice.k
        self.code: str | None = choice.strategy.code
        self.backup: Policy | None = choice.backup
        self.chunks: int = choice.chunks
        self.time: float = choice.time
        self.gain: float = comparisons[0].gain(choice)
        self.family: str = estimate.family
        self.scaling: str = estimate.scaling

    @cached_property
    def interval(self) -> tuple[float, float]:
        """A 95% bootstrap interval of the gain."""
        main = self._comparisons[0]
        if main.choice.splitting or main.splitting.may_hang:
            return self.gain, self.gain
        rng, gains = np.random.default_rng(self._seed), []
        slow = main.estimate.parametric or main.estimate.differences
        count = _SIMULATED_REPLICATES if main.choice.simulated else _SLOW_REPLICATES if slow else _REPLICATES
        cheaper = replace(main.goal, effort=0.25)

        def replicated_time(candidate: Candidate, times: WorkerTimes) -> float:
            logged = candidate.measured
            measured = None if logged is None else rng.choice(logged, len(logged))
            return replace(candidate, goal=cheaper, worker_times=times, measured=measured).time

        for _ in range(count):
            times = main.estimate.resampled(rng)
            gains.append(ratio(replicated_time(main.splitting, times), replicated_time(main.choice, times)))
        low, high = np.quantile(gains, [0.025, 0.975], method="nearest").tolist()
        return min(low, self.gain), max(high, self.gain)

    @cached_property
    def warnings(self) -> list[str]:
        """Reasons to doubt the plan."""
        return list(doubts(self._comparisons[0]))

    @property
    def details(self) -> str:
        """The plan in words, with the runners-up and the fits."""
        return as_text(self._summary(), self.interval, self.warnings, details=True)

    def as_dict(self) -> dict[str, Any]:
        """The choice, its rivals, the fits and the warnings, as `coded-exec plan --json` prints them."""
        return self._summary().as_dict() | {"interval": list(self.interval), "warnings": list(self.warnings)}

    def _summary(self) -> Summary:
        return Summary(self._comparisons, [STRATEGIES[name] for name in self._shown])

    def __str__(self) -> str:
        return as_text(self._summary(), self.interval, self.warnings, details=False)

    def __repr__(self) -> str:
        if self.tolerate is not None:
            return f"Plan(strategy={self.strategy!r}, tolerate={self.tolerate})"
        return f"Plan(k={self.k}, code={self.code!r}, backup={self.backup}, chunks={self.chunks})"


def plan(
    durations_or_records: object,
    workers: int | None = None,
    *,
    scaling: str | None = None,
    quantile: float | None = None,
    arrival_rate: float | None = None,
    max_storage: float | None = None,
    max_busy: float | None = None,
    tolerate: int = 0,
    strategies: Collection[str] | None = None,
    ks: Collection[int] | None = None,
    overhead: float = 0.0,
    seed: int = 0,
    column: str | None = None,
    name: str | None = None,
    last: int | None = None,
) -> Plan:
    """Fits a distribution to measured task times, and chooses the strategy that ends a job on `workers` soonest.

    The times are durations in seconds, each of one worker's share of a job; or records; or the path of a log
    or a trace. `column` picks a trace's column, and `name` a log's matrix, sum or function. `last` keeps only
    the latest jobs, or the last rows of a trace. `workers` is by default that of the log's latest job.

    The aim is the mean or a `quantile` of a job's time, with its wait in the queue if `arrival_rate` is given.
    `max_storage` and `max_busy` are caps in multiples of splitting's cost, `tolerate` is the number of
    failures to survive, and `overhead` is seconds added to every job. `ks` and `strategies` narrow the choice.
    The strategies are "mds", "hedged", "backups", "chunks" and "adaptive"; or "sum" for `Cluster.scatter`; or
    "map" for work that cannot be cut or coded.

    >>> from coded_exec import plan
    >>> plan([1.0] * 95 + [20.0] * 5, workers=12, scaling="server").k
    9
    """
    workers = None if workers is None else checked_int("workers", workers, 1, MAX_WORKERS)
    last = None if last is None else checked_int("last", last)
    if scaling is not None and scaling not in SCALINGS:
        raise ValueError(f"scaling must be one of {', '.join(SCALINGS)}, not {scaling!r}")
    if quantile is not None and not 0 < checked_float("quantile", quantile) <= 0.999999:
        raise ValueError(f"quantile must be above 0 and at most 0.999999, such as 0.99, not {quantile}")
    if max_storage is not None and checked_float("max_storage", max_storage) < 1:
        raise ValueError(f"max_storage is a multiple of the matrix's size, so at least 1, not {max_storage}")
    found = timings(durations_or_records, workers, column, name, last)
    workers = checked_int("the log's number of workers", found.n, 1, MAX_WORKERS)
    goal = Goal(
        workers,
        quantile,
        None if arrival_rate is None else checked_float("arrival_rate", arrival_rate),
        max_storage,
        None if max_busy is None else checked_float("max_busy", max_busy, positive=True),
        checked_int("tolerate", tolerate, 0, workers - 1),
        checked_float("overhead", overhead),
        None if ks is None else tuple(sorted({checked_int("each of ks", k, 1, workers) for k in ks})),
        latency(found.records),
        parts(found.records[-1]) if found.records and found.records[-1].n == workers else None,
    )
    if goal.ks == ():
        raise ValueError("ks must hold at least one k to choose from")
    seed = checked_int("seed", seed, 0)
    chosen, shown = _strategies(strategies, found)
    if MAP in chosen:  # a backup is the same size as its original, so scaling plays no part
        if tolerate:
            raise ValueError("tolerate is for coded jobs. A map retries the items of a failed worker anyway.")
        scaling = scaling or "server"
    scaling = scaling or found.scaling or ("server" if SUM in chosen else None)
    comparisons = [Comparison(estimate, goal, chosen, found) for estimate in estimates(found, scaling)]
    names = [strategy.name for strategy in shown]
    with contextlib.suppress(ValueError):
        return Plan(comparisons, names, seed)
    # A fitted tail reaches far beyond the times that were seen, so it alone is no ground for refusing a plan.
    # Any other cause of the refusal raises again here.
    cautious = [Comparison(replace(c.estimate, light_tail=True), goal, chosen, found) for c in comparisons]
    return Plan(cautious, names, seed)


def _strategies(
    asked: Collection[str] | None, found: Timings
) -> tuple[Sequence[Strategy], Sequence[Strategy]]:
    """The strategies to choose from, and those to show."""
    kind = found.records[0].kind if found.records else "product"
    if asked is None and kind not in (MAP.kind, SUM.kind):
        # Whole tasks' times cannot show that a slow worker makes steady progress, and a program that applies `plan.k`
        # would not get the adaptive strategy. So the strategies that need progress are chosen only if the log has them.
        used = {ADAPTIVE if adaptive(r) else CHUNKS for r in found.records if adaptive(r) or r.chunks > 1}
        return [each for each in PRODUCTS if not each.needs_progress or each in used], PRODUCTS
    names = {kind} if asked is None else {asked} if isinstance(asked, str) else set(asked)
    if not names or not names <= set(STRATEGIES):
        raise ValueError(f"strategies must be some of {', '.join(STRATEGIES)}, not {asked!r}")
    chosen = [strategy for name, strategy in STRATEGIES.items() if name in names]
    for alone in MAP, SUM:
        if chosen != [alone] and (alone in chosen or kind == alone.kind):
            raise ValueError(
                f"the work of a {alone.kind} cannot be cut or coded, so its only strategy is {alone.name!r}"
            )
    # Beside any strategy for a product, the adaptive one is shown too.
    return chosen, [*chosen, ADAPTIVE] if chosen[-1] in PRODUCTS and ADAPTIVE not in chosen else chosen
