"""Chooses among the strategies, under one estimate of the task times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .candidates import Candidate, Goal, search
from .estimates import Estimate
from .measured import Measured, measurements
from .strategy import CHUNKS, MAP, MDS, SUM, Strategy
from .timings import Timings

_NEARLY = 1.05  # with no cap on busy time, a delay may lengthen a job by this factor in order to save work
_CHUNK_HANDICAP = 1 / 200  # the share of a job's time that each further chunk must gain


@dataclass(frozen=True, eq=False)
class Comparison:
    """The candidates under one estimate, and the choice among them. Each is worked out when first asked for."""

    estimate: Estimate
    goal: Goal
    strategies: Sequence[Strategy]  # those that may be chosen. Others can still be shown.
    timings: Timings
    _candidates: dict[str, list[Candidate]] = field(default_factory=dict)  # by the strategy's name

    @cached_property
    def _plain(self) -> Candidate:
        """Splitting as it is predicted, before the log corrects it."""
        n, times = self.goal.workers, self.estimate.worker_times
        if MAP in self.strategies:
            return Candidate(self.goal, times, MAP, min(self.timings.items or n, n), None)
        return Candidate(self.goal, times, SUM if SUM in self.strategies else MDS, n)

    @cached_property
    def splitting(self) -> Candidate:
        return self._corrected(self._plain)

    @cached_property
    def measured(self) -> list[Measured]:
        # A measured job has its true overhead in it, so it is compared with a prediction that lacks `overhead=`.
        return measurements(self.timings, replace(self._plain, goal=replace(self.goal, overhead=0.0)))

    def gain(self, candidate: Candidate) -> float:
        return ratio(self.splitting.time, candidate.time)

    def relative_busy(self, candidate: Candidate) -> float:
        return ratio(candidate.busy, self.splitting.busy)

    def _corrected(self, candidate: Candidate) -> Candidate:
        """Where the log contradicts a prediction, the log is trusted, and predictions for nearby k are raised."""
        judged = sorted((m for m in self.measured if m.agrees is not None), key=lambda m: m.setting.k)
        if own := next((m for m in judged if m.setting == candidate.setting), None):
            return candidate if own.agrees else replace(candidate, measured=own.seconds)
        if all(m.optimism == 1 for m in judged):
            return candidate
        stretch = np.interp(candidate.k, [m.setting.k for m in judged], [m.optimism for m in judged])
        return replace(candidate, stretch=float(stretch))

    def candidates(self, strategy: Strategy) -> list[Candidate]:
        """Those that the search finds, and the logged settings that it might have passed over."""
        if strategy.name not in self._candidates:
            cap = self.goal.max_busy
            max_busy = math.inf if cap is None else cap * self._plain.busy * (1 + 1e-9)
            found = {c.setting: c for c in search(strategy, self._plain, self.estimate.allows, max_busy)}
            for row in self.measured:
                if row.setting.strategy is strategy and row.predicted and not row.predicted.splitting:
                    logged = replace(row.predicted, goal=self.goal)
                    if (row.agrees is False or strategy.takes_tolerate) and logged.meets_caps(max_busy):
                        found.setdefault(logged.setting, logged)
            self._candidates[strategy.name] = [self._corrected(candidate) for candidate in found.values()]
        return self._candidates[strategy.name]

    def best(self, strategy: Strategy) -> list[Candidate]:
        """The strategy's best candidate with no delay and its best with one, where it has such."""
        found = self.candidates(strategy)
        if strategy is CHUNKS and found:
            return [min(found, key=lambda c: c.time * (1 + c.chunks * _CHUNK_HANDICAP))]
        at_once, delayed = [c for c in found if not c.delayed], [c for c in found if c.delayed]
        best = [min(at_once, key=_cost)] if at_once else []
        if delayed:
            fastest = min(delayed, key=_cost)
            nearly_as_fast = (c for c in delayed if c.time <= _NEARLY * fastest.time)
            best.append(fastest if self.goal.max_busy else min(nearly_as_fast, key=lambda c: c.busy))
        return best

    @cached_property
    def choice(self) -> Candidate:
        """The best of all. If none meets the caps in a finite time, a ValueError says why."""
        goal = self.goal
        found = [candidate for strategy in self.strategies for candidate in self.best(strategy)]
        if not goal.tolerate and (goal.max_busy or 1) >= 1 and (not goal.ks or goal.workers in goal.ks):
            found.append(self.splitting)
        if not found:
            caps = {name: getattr(goal, name) for name in ("tolerate", "max_storage", "max_busy", "ks")}
            raise ValueError(
                f"no strategy among {', '.join(strategy.name for strategy in self.strategies)} meets "
                f"{' and '.join(f'{name}={cap}' for name, cap in caps.items() if cap)} on {goal.workers} "
                "workers. Surviving f failures takes n/(n − f) times the storage. Loosen a cap, or add workers."
            )
        choice = min(found, key=_cost)
        if choice.time < math.inf:
            return choice
        if choice.may_hang:
            raise ValueError(
                f"{choice.worker_times.silent} of the workers never finished a task, and no strategy within the caps "
                "does without that many. Loosen a cap, or log some jobs with no redundancy to see how long they take."
            )
        fastest = min(c.mean for strategy in self.strategies for c in [*self.candidates(strategy), choice])
        if goal.arrival_rate and goal.arrival_rate * fastest >= 1 and fastest < math.inf:
            raise ValueError(
                f"no strategy keeps up with {goal.arrival_rate:g} jobs a second: the fastest serves "
                f"{1 / fastest:.3g}. Lower the arrival rate, or add workers."
            )
        raise ValueError(
            f"the fitted tail is so heavy that the {goal.aim} is infinite under every strategy. Aim at a "
            "quantile, or allow more workers or storage."
        )


def _cost(candidate: Candidate) -> tuple[float, int]:
    """What the choice minimises: the time with its strategy's handicap. A tie goes to the larger k."""
    strategy = candidate.strategy
    handicap = strategy.handicap + strategy.storage_handicap * (candidate.storage - 1)
    time = candidate.time if candidate.splitting else candidate.time * handicap + strategy.handicap_seconds
    return time, -candidate.k


def ratio(a: float, b: float) -> float:
    """a / b, where two zeros or two infinities are equal, and so give 1."""
    return 1.0 if a == b else a / b if b else math.inf
