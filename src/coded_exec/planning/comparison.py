"""Chooses among the strategies, under one estimate of the task times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from .estimates import Estimate
from .strategies import Goal, Option, options

# What a family must gain over a plain code, or over doing nothing, to be worth its moving parts.
_HANDICAP = {"mds": 1.001, "hedged": 1.005, "backups": 1.005, "chunks": 1.02, "map": 1.02}
_NEARLY = 1.05  # what a delay may cost in time to save work, where no cap says how much work to save


@dataclass(frozen=True, eq=False)
class Comparison:
    estimate: Estimate
    goal: Goal
    families: Sequence[str]
    items: int | None = None
    _candidates: dict[str, list[Option]] = field(default_factory=dict)

    @cached_property
    def splitting(self) -> Option:
        n, times = self.goal.workers, self.estimate.times
        if "map" in self.families:
            return Option(self.goal, times, "map", min(self.items or n, n), math.inf)
        return Option(self.goal, times, "mds", n)

    def candidates(self, family: str) -> list[Option]:
        if family not in self._candidates:
            self._candidates[family] = list(options(family, self.splitting, self.estimate.allows))
        return self._candidates[family]

    def best(self, family: str) -> list[Option]:
        """The family's best. Backups have two: at once, and delayed."""
        found = self.candidates(family)
        if family == "chunks":
            return [min(found, key=lambda option: option.time * (1 + option.chunks / 200))] if found else []
        best = [min(at_once, key=_cost)] if (at_once := [o for o in found if not o.delay]) else []
        if delayed := [option for option in found if option.delay]:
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
    return option.time * (1 if option.splitting else _HANDICAP[option.family]), -option.k


def gain(splitting: Option, option: Option) -> float:
    return ratio(splitting.time, option.time)


def ratio(a: float, b: float) -> float:
    return 1.0 if a == b else a / b if b else math.inf
