"""Chooses among the strategies, under one estimate of the task times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..scheduling.policies import Immediately
from .candidates import Goal, Option, options, permitted
from .estimates import Estimate
from .measured import Measured, measurements
from .timings import Timings

# What a family must gain over a plain code, or over doing nothing, to be worth its moving parts.
_HANDICAP = {"mds": 1.001, "hedged": 1.005, "backups": 1.005, "chunks": 1.02, "map": 1.02}
_COPY = 0.005  # seconds that backups of a map must also gain, since a copy takes about that long to start
_STORAGE = 0.02  # what storing the data once more must gain, where spare pieces cost nothing else
_NEARLY = 1.05  # what a delay may cost in time to save work, where no cap says how much work to save


@dataclass(frozen=True, eq=False)
class Comparison:
    estimate: Estimate
    goal: Goal
    families: Sequence[str]
    timings: Timings
    _candidates: dict[str, list[Option]] = field(default_factory=dict)

    @cached_property
    def _plain(self) -> Option:
        n, crew = self.goal.workers, self.estimate.crew
        if "map" in self.families:
            return Option(self.goal, crew, "map", min(self.timings.items or n, n), None)
        return Option(self.goal, crew, "sum" if "sum" in self.families else "mds", n, Immediately())

    @cached_property
    def splitting(self) -> Option:
        return self._corrected(self._plain)

    @cached_property
    def measured(self) -> list[Measured]:
        # A measured job has its overhead in it, whatever `overhead=` supposes.
        return measurements(self.timings, replace(self._plain, goal=replace(self.goal, overhead=0.0)))

    def _corrected(self, option: Option) -> Option:
        """Where the log belies a prediction, it is trusted, and the predictions of other k are doubted."""
        told = sorted((m for m in self.measured if m.agrees is not None), key=lambda m: m.setting.k)
        if own := next((m for m in told if m.setting == option.setting), None):
            return option if own.agrees else replace(option, measured=own.seconds)
        if all(m.optimism == 1 for m in told):
            return option
        stretch = np.interp(option.k, [m.setting.k for m in told], [m.optimism for m in told])
        return replace(option, stretch=float(stretch))

    def candidates(self, family: str) -> list[Option]:
        if family not in self._candidates:
            found = {o.setting: o for o in options(family, self._plain, self.estimate.allows)}
            for row in self.measured:
                if row.setting.family == family and row.predicted and not row.predicted.splitting:
                    logged = replace(row.predicted, goal=self.goal)
                    if (row.agrees is False or logged.tolerate) and permitted(logged, self._plain):
                        found.setdefault(logged.setting, logged)
            self._candidates[family] = [self._corrected(option) for option in found.values()]
        return self._candidates[family]

    def best(self, family: str) -> list[Option]:
        """The family's best. Backups have two: at once, and delayed."""
        found = self.candidates(family)
        if family == "chunks":
            return [min(found, key=lambda option: option.time * (1 + option.chunks / 200))] if found else []
        best = [min(at_once, key=_cost)] if (at_once := [o for o in found if not o.delayed]) else []
        if delayed := [option for option in found if option.delayed]:
            fastest = min(delayed, key=_cost)
            near = (option for option in delayed if option.time <= _NEARLY * fastest.time)
            best.append(fastest if self.goal.max_busy else min(near, key=lambda option: option.busy))
        return best

    @cached_property
    def choice(self) -> Option:
        goal = self.goal
        found = [option for family in self.families for option in self.best(family)]
        if not goal.tolerate and (goal.max_busy or 1) >= 1 and (not goal.ks or goal.workers in goal.ks):
            found.append(self.splitting)
        if not found:
            caps = {name: getattr(goal, name) for name in ("tolerate", "max_storage", "max_busy", "ks")}
            raise ValueError(
                f"no strategy among {', '.join(self.families)} meets "
                f"{' and '.join(f'{name}={cap}' for name, cap in caps.items() if cap)} on {goal.workers} "
                "workers. Surviving f failures takes n/(n − f) times the storage. Loosen a cap, or add workers."
            )
        choice = min(found, key=_cost)
        if choice.time < math.inf:
            return choice
        if choice.silent:
            raise ValueError(
                f"{choice.crew.silent} of the workers never finished a task, and no strategy within the caps does "
                "without that many. Loosen a cap, or log some jobs with no redundancy to see how long they take."
            )
        fastest = min(
            option.mean for family in self.families for option in [*self.candidates(family), choice]
        )
        if goal.arrival_rate and goal.arrival_rate * fastest >= 1 and fastest < math.inf:
            raise ValueError(
                f"no strategy keeps up with {goal.arrival_rate:g} jobs a second: the fastest serves "
                f"{1 / fastest:.3g}. Lower the arrival rate, or add workers."
            )
        raise ValueError(
            f"the fitted tail is so heavy that the {goal.aim} is infinite under every strategy. Aim at a "
            "quantile, or allow more workers or storage."
        )


def _cost(option: Option) -> tuple[float, int]:
    handicap = _HANDICAP.get(option.family) or 1.005 + _STORAGE * (option.storage - 1)
    time = option.time if option.splitting else option.time * handicap + _COPY * (option.family == "map")
    return time, -option.k


def gain(splitting: Option, option: Option) -> float:
    return ratio(splitting.time, option.time)


def ratio(a: float, b: float) -> float:
    return 1.0 if a == b else a / b if b else math.inf
