"""From measured task times to the right redundancy."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import real, whole
from ..models.service import SCALINGS
from ..scheduling.policies import Policy
from .checks import doubts
from .comparison import Comparison, gain
from .estimates import estimates
from .explanation import as_text
from .lifetables import life_tables
from .strategies import FAMILIES, Goal
from .summary import summary
from .timings import Timings, timings

MOST_WORKERS = 10_000
_REPLICATES = 200
_REFITTED_REPLICATES = 80


class Plan:
    """What `plan` chose. `k`, `code`, `backup` and `chunks` are arguments of `Cluster.encode`.

    `time` is the predicted figure that was minimised, and `gain` is splitting's divided by it. `family` and
    `scaling` name the law of task times. `str(plan)` explains the choice, and `as_dict()` is the same as data.
    """

    def __init__(
        self, found: Timings, comparisons: Sequence[Comparison], shown: Sequence[str], seed: int
    ) -> None:
        self._timings, self._comparisons, self._shown, self._seed = found, comparisons, shown, seed
        choice, estimate = comparisons[0].choice, comparisons[0].estimate
        self.workers: int = choice.goal.workers
        self.strategy: str = choice.family
        self.tolerate: int | None = self.workers - choice.k if choice.family == "adaptive" else None
        self.k: int = choice.k
        self.code: str | None = "repetition" if choice.family == "backups" else None
        self.backup: Policy | None = choice.backup
        self.chunks: int = choice.chunks
        self.time: float = choice.time
        self.gain: float = gain(comparisons[0].splitting, choice)
        self.family: str = estimate.family
        self.scaling: str = estimate.scaling

    @cached_property
    def interval(self) -> tuple[float, float]:
        """A 95% bootstrap interval of the gain."""
        main = self._comparisons[0]
        if main.choice.splitting:
            return 1.0, 1.0
        rng, gains = np.random.default_rng(self._seed), []
        for _ in range(_REFITTED_REPLICATES if main.estimate.parametric else _REPLICATES):
            times = main.estimate.resampled(rng)
            gains.append(gain(replace(main.splitting, times=times), replace(main.choice, times=times)))
        low, high = np.quantile(gains, [0.025, 0.975], method="nearest").tolist()
        return min(low, self.gain), max(high, self.gain)

    @cached_property
    def warnings(self) -> list[str]:
        """Reasons to doubt the plan."""
        main = self._comparisons[0]
        return list(doubts(self._timings, main.estimate.tables, main.goal))

    def as_dict(self) -> dict[str, Any]:
        """The choice, its rivals, the fits and the warnings, as `coded-exec plan --json` prints them."""
        data = summary(self._timings, self._comparisons, self._shown)
        return data | {"interval": list(self.interval), "warnings": list(self.warnings)}

    def __str__(self) -> str:
        return as_text(self.as_dict())

    def __repr__(self) -> str:
        return f"Plan(k={self.k}, code={self.code!r}, backup={self.backup}, chunks={self.chunks})"


def plan(
    durations_or_records: Any,
    workers: int,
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
) -> Plan:
    """Fits a law to measured task times, and chooses the strategy that ends a job on `workers` soonest.

    The times are durations in seconds, each of one worker's share of a job; or records; or the path of a log
    or a trace. `column` picks a trace's column, and `name` a log's matrix or function.

    The aim is the mean or a `quantile` of a job's time, with its wait in the queue if `arrival_rate` is given.
    `max_storage` and `max_busy` are caps in multiples of splitting's cost, `tolerate` is the number of
    failures to survive, and `overhead` is seconds added to every job. `ks` and `strategies` narrow the choice.
    The strategies are "mds", "hedged", "backups" and "chunks", or "map" for work that cannot be cut or coded.

    >>> from coded_exec import plan
    >>> plan([1.0] * 95 + [20.0] * 5, workers=12, scaling="server").k
    9
    """
    workers = whole("workers", workers, 1, MOST_WORKERS)
    if scaling is not None and scaling not in SCALINGS:
        raise ValueError(f"scaling must be one of {', '.join(SCALINGS)}, not {scaling!r}")
    if quantile is not None and not 0 < real("quantile", quantile) <= 0.999999:
        raise ValueError(f"quantile must be above 0 and at most 0.999999, such as 0.99, not {quantile}")
    if max_storage is not None and real("max_storage", max_storage) < 1:
        raise ValueError(f"max_storage is a multiple of the matrix's size, so at least 1, not {max_storage}")
    goal = Goal(
        workers,
        quantile,
        None if arrival_rate is None else real("arrival_rate", arrival_rate),
        max_storage,
        None if max_busy is None else real("max_busy", max_busy, positive=True),
        whole("tolerate", tolerate, 0, workers - 1),
        real("overhead", overhead),
        None if ks is None else tuple(sorted({whole("each of ks", k, 1, workers) for k in ks})),
    )
    if goal.ks == ():
        raise ValueError("ks must hold at least one k to choose from")
    seed = whole("seed", seed, 0)
    found = timings(durations_or_records, workers, column, name)
    chosen, shown = _families(strategies, found)
    if "map" in chosen:  # a copy is the same size as its original, so scaling plays no part
        if tolerate:
            raise ValueError("tolerate is for coded jobs. A map retries the items of a failed worker anyway.")
        scaling = scaling or "server"
    possible = estimates(life_tables(found), scaling, workers)
    return Plan(
        found, [Comparison(estimate, goal, chosen, found.items) for estimate in possible], shown, seed
    )


def _families(strategies: Collection[str] | None, found: Timings) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those to choose from, and those to show."""
    if strategies is None and found.items is None:
        # Whole tasks' times cannot show that a slow worker makes steady progress, which chunks depend on.
        return FAMILIES[: 4 if found.chunked else 3], FAMILIES[:4]
    names = (
        ("map",)
        if strategies is None
        else (strategies,)
        if isinstance(strategies, str)
        else tuple(strategies)
    )
    if not names or any(name not in FAMILIES for name in names):
        raise ValueError(f"strategies must be some of {', '.join(FAMILIES)}, not {strategies!r}")
    if set(names) != {"map"} and ("map" in names or found.items is not None):
        raise ValueError("the work of a map cannot be cut or coded, so its only strategy is 'map'")
    names = tuple(family for family in FAMILIES if family in names)
    return names, names
