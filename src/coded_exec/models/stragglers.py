"""Injects task times, into the cluster and the simulator alike."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import checked_float, checked_int
from .distributions import Floats
from .service import ServiceModel

FOREVER = 1e9  # Longer times are cut to this many seconds, since the log is JSON, which has no infinity.
# The tasks whose times are drawn together. Seeding a generator for each job would be a third of simulating it.
_BATCH = 256

Draw = Callable[[int, int, float, np.random.Generator], ArrayLike]


class Stragglers:
    """Makes each task take a time drawn from `model`, one unit of whose time is `unit` seconds.

    A job's times depend only on the seed and on the job's number, which each matrix counts from 0. So
    comparisons between strategies, and between the cluster and the simulator, are paired.
    """

    model: ServiceModel | None  # It is None for `fixed` and `custom`, whose times come from `_draw`.
    _draw: Draw
    # The arguments that the latest batch was drawn for, and its times. One tuple, so threads see them agree.
    _batch: tuple[tuple[float, ...], Floats] = (), np.empty(0)

    def __init__(self, model: ServiceModel, unit: float = 1.0, seed: int = 0) -> None:
        if not isinstance(model, ServiceModel):
            raise TypeError(
                f"Stragglers needs a ServiceModel, such as ServiceModel(Exponential(5)), not {model!r}"
            )
        self.model = model
        self.unit = checked_float("unit", unit, positive=True)
        self.seed = checked_int("seed", seed, 0, 2**63 - 1)
        self.description: dict[str, Any] = {"kind": "model", "model": model.describe(), "unit": self.unit}

    @classmethod
    def fixed(cls, seconds: Mapping[int, float]) -> Self:
        """Each listed worker always takes that many seconds. The others are not delayed."""
        if not isinstance(seconds, Mapping):
            raise TypeError(
                f"Stragglers.fixed needs a dict from worker to seconds, such as {{0: 30}}, not {seconds!r}"
            )
        times = {}
        for worker, time in seconds.items():
            number = checked_int("a worker's number", worker, 0)
            times[number] = FOREVER if time == math.inf else checked_float("a worker's time", time)

        def draw(job: int, n: int, size: float, rng: np.random.Generator) -> list[float]:
            if times and max(times) >= n:
                raise ValueError(
                    f"Stragglers.fixed names worker {max(times)}, but the workers are 0 to {n - 1}"
                )
            return [times.get(worker, 0.0) for worker in range(n)]

        stragglers = cls.custom(draw)
        logged = {str(worker): time for worker, time in times.items()}  # JSON's keys are strings.
        stragglers.description = {"kind": "fixed", "seconds": logged}
        return stragglers

    @classmethod
    def custom(cls, draw: Draw, seed: int = 0) -> Self:
        """`draw(job, n, size, rng)` gives the n times of a job, in seconds: any model, or a replay."""
        if not callable(draw):
            raise TypeError(f"Stragglers.custom needs a function draw(job, n, size, rng), not {draw!r}")
        stragglers = cls.__new__(cls)
        stragglers.model, stragglers.unit, stragglers._draw = None, 1.0, draw
        stragglers.seed = checked_int("seed", seed, 0, 2**63 - 1)
        stragglers.description = {"kind": "custom", "name": getattr(draw, "__name__", type(draw).__name__)}
        return stragglers

    def reseeded(self, seed: int) -> Self:
        """A copy that draws from another seed."""
        other = copy.copy(self)
        other.seed = checked_int("seed", seed, 0, 2**63 - 1)
        return other

    def allows(self, size: float) -> bool:
        """Whether times can be drawn for tasks of this size."""
        return self.model is None or self.model.allows(size)

    def times(self, job: int, n: int, size: float, chunks: int = 1) -> Floats:
        """Seconds from each task's arrival to the end of each of its chunks, as an (n, chunks) array."""
        if self.model is not None:
            jobs = max(1, _BATCH // n)
            wanted, (held, batch) = (self.seed, job // jobs, n, size, chunks, self.unit), self._batch
            if held != wanted:
                units = self.model.sample(np.random.default_rng(wanted[:2]), jobs * n, size, chunks)
                batch = np.minimum(self.unit * units, FOREVER).reshape(jobs, n, chunks)
                self._batch = wanted, batch
            return batch[job % jobs].copy()
        rng = np.random.default_rng((self.seed, job))
        totals = np.asarray(self._draw(job, n, size, rng), dtype=float)
        if totals.shape != (n,) or not (totals >= 0).all():
            raise ValueError(
                f"draw must return {n} times, none negative or NaN, but for job {job} gave {totals}"
            )
        return np.minimum(totals, FOREVER)[:, None] * (np.arange(1, chunks + 1) / chunks)

    def __repr__(self) -> str:
        if self.model is None:
            return f"Stragglers({self.description})"
        return f"Stragglers({self.model}, unit={self.unit:g}, seed={self.seed})"


def checked_stragglers(stragglers: object) -> Stragglers | None:
    if stragglers is not None and not isinstance(stragglers, Stragglers):
        raise TypeError(f"stragglers must be None or Stragglers(model, unit=...), not {stragglers!r}")
    return stragglers
