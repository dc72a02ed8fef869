"""What one job's chain leaves for the next: how fast the network is, and which workers to keep out of the way."""

import math
import statistics
from collections import deque
from collections.abc import Collection, Iterable

# A worker that has held up a chain *rests* for some jobs: it gets the argument last, and others add its parts. If it
# holds up the first job after that too, its next rest is longer by a factor.
FIRST_REST, REST_FACTOR, MAX_REST = 2, 4, 128
FIRST_STAR_SECONDS, MAX_STAR_SECONDS = 60.0, 3600.0  # after a blocked hop. Each further one doubles the time.


class NetworkHistory:
    def __init__(self) -> None:
        # The workers that have not been heard from since they were found silent.
        self.silent: set[int] = set()
        self.star_until = -math.inf  # No chain begins before this.
        # Of the last slow hop: the host that was blamed, and the one at its other end.
        self.accused: tuple[str, str] | None = None
        self.chains = 0  # how many have carried something
        self._rates: deque[float] = deque(maxlen=5)
        self._resting: dict[int, int] = {}  # by worker: for how many more jobs
        # By worker, for those that have not done well since their last fault.
        self._next_rest: dict[int, int] = {}
        self._star_seconds = FIRST_STAR_SECONDS

    @property
    def rate(self) -> float:
        """The usual bytes a second of a hop, or 0 if that is unknown."""
        return statistics.median(self._rates) if self._rates else 0.0

    def to_avoid(self) -> set[int]:
        return self.silent | self._resting.keys()

    def worst(self, workers: Collection[int]) -> int | None:
        """The one of these that has held up the most jobs in a row, or else was blamed first."""
        return max(
            (each for each in self._next_rest if each in workers),
            key=self._next_rest.__getitem__,
            default=None,
        )

    def found_silent(self, worker: int) -> None:
        """One pause earns no rest. But a slow link delays answers too, and then this happens in job after job."""
        self.silent.add(worker)
        if worker in self._next_rest:
            self.rest([worker])
        else:
            self._next_rest[worker] = FIRST_REST

    def rest(self, workers: Iterable[int]) -> None:
        for worker in workers:
            jobs = self._next_rest.get(worker, FIRST_REST)
            self._resting[worker] = jobs + 1  # The job that found the fault does not count.
            self._next_rest[worker] = min(MAX_REST, REST_FACTOR * jobs)

    def acquit(self, workers: Iterable[int]) -> None:
        for worker in workers:
            self._resting.pop(worker, None)
            self._next_rest.pop(worker, None)

    def forget_rate(self) -> None:
        """The whole network has slowed down, which is nobody's fault."""
        self._rates.clear()

    def blocked(self, now: float) -> bool:
        """Returns whether this is the first time."""
        first = self.star_until == -math.inf
        if now >= self.star_until:
            self.star_until = now + self._star_seconds
            self._star_seconds = min(MAX_STAR_SECONDS, 2 * self._star_seconds)
        return first

    def learn(self, rate: float, trusted: Collection[int], had_fault: bool) -> None:
        """A chain has ended. The `trusted` workers were on its critical path throughout."""
        self.chains += 1
        if rate:
            self._rates.append(rate)
        if not had_fault:
            self.accused = None
        self._resting = {worker: jobs - 1 for worker, jobs in self._resting.items() if jobs > 1}
        self.acquit(self._next_rest.keys() & trusted)
