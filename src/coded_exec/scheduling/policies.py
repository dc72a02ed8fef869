"""The policies that say when redundant tasks start, for a job with a given k and for the Executor's backups."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import checked_float


@dataclass(frozen=True)
class Policy:
    """A rule with no state of its own, so one object can serve any number of jobs."""

    def patience(self, durations: Sequence[float], tasks: int) -> float:
        """The seconds that a task may run before it is backed up.

        `durations` are those of the tasks that have finished, sorted, and `tasks` is how many the job needs.
        """
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The policy as plain data, which is how the log stores it."""
        return {"name": type(self).__name__.lower()} | asdict(self)


@dataclass(frozen=True)
class Immediately(Policy):
    """Redundant tasks start together with the originals."""

    def patience(self, durations: Sequence[float], tasks: int) -> float:
        return 0.0


@dataclass(frozen=True)
class After(Policy):
    """Redundant tasks start once an original has run for `seconds`."""

    seconds: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "seconds", checked_float("After's seconds", self.seconds))

    def patience(self, durations: Sequence[float], tasks: int) -> float:
        return self.seconds


@dataclass(frozen=True)
class Speculative(Policy):
    """Redundant tasks start when an original is slow compared with its peers.

    Once a share `quantile` of the tasks has finished, a task is late when it has run `multiplier` times
    their median duration, and at least `minimum` seconds. Until then there is too little to compare with,
    and it is late after `fallback` seconds, or after that multiple of the median so far if that is longer.
    """

    quantile: float = 0.75
    multiplier: float = 1.5
    minimum: float = 0.05
    fallback: float = 10.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            most = 1 if name == "quantile" else math.inf
            checked = checked_float(f"Speculative's {name}", value, positive=name != "minimum", most=most)
            object.__setattr__(self, name, checked)

    def patience(self, durations: Sequence[float], tasks: int) -> float:
        usual = self.multiplier * durations[len(durations) // 2] if durations else 0.0
        enough = len(durations) >= max(1, math.floor(self.quantile * tasks))
        return max(usual, self.minimum) if enough else max(usual, self.minimum, self.fallback)


def policy(backup: object) -> Policy:
    """Checks the public `backup=` argument, where None means `Immediately()`."""
    if backup is None:
        return Immediately()
    if not isinstance(backup, Policy):
        raise TypeError(f"backup must be Immediately(), After(seconds) or Speculative(), not {backup!r}")
    return backup


def from_description(description: dict[str, Any]) -> Policy:
    """The inverse of `Policy.describe`."""
    parameters = dict(description)
    kinds = {kind.__name__.lower(): kind for kind in (Immediately, After, Speculative)}
    return kinds[parameters.pop("name")](**parameters)
