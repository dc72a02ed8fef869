"""What is known of one function: how long it takes, how many items make a batch, and whether copies help."""

import math
from bisect import bisect_left, insort
from collections import deque
from typing import Any

from ..scheduling.policies import Policy
from ..scheduling.timers import Timers

BATCH_SECONDS = 0.02  # some thirty times the cost of a call, and well below a delay that anyone would notice
MAX_BATCHED = 1024
GROWTH = 8  # a batch is at most this many times the largest that has been timed
QUICKER = 1.5  # a copy was worth starting if its original took this many times as long
# A budget, in copies. One that helps pays for three that do not, and each 500 batches pay for one more.
START, MOST, REWARD, REFILL = 3.0, 10.0, 3.0, 0.002


class FunctionHistory:
    def __init__(self, slots: int) -> None:
        self.durations: list[float] = []  # sorted, of the latest
        self.pace = 0.0  # seconds for an item, as the workers measure it
        self.batch = 1
        self._latest: deque[float] = deque()
        self._window = max(256, 8 * slots)
        self._largest = 0
        self._watches: dict[Policy, SpeculationBudget] = {}

    def took(self, seconds: float) -> None:
        insort(self.durations, seconds)
        self._latest.append(seconds)
        if len(self._latest) > self._window:
            del self.durations[bisect_left(self.durations, self._latest.popleft())]

    def worked(self, items: int, seconds: float) -> None:
        """Batches shrink at once, and grow by steps."""
        self.pace = max(seconds / items, (self.pace + seconds / items) / 2, 1e-9)
        self._largest = max(self._largest, items)
        self.batch = max(1, min(int(BATCH_SECONDS / self.pace), GROWTH * self._largest, MAX_BATCHED))

    def watch(self, policy: Policy) -> "SpeculationBudget":
        if policy not in self._watches:
            if len(self._watches) >= 16:  # a program may make a new policy for each call
                del self._watches[next(iter(self._watches))]
            self._watches[policy] = SpeculationBudget(self.durations, policy)
        return self._watches[policy]


class SpeculationBudget:
    """One function's batches that have no copy yet, and its budget for copies, under one policy.

    With the budget spent, only a batch that outlasts twice the slowest honest one is copied. So a hang is still
    covered, while items that are slow by their own data are left alone.
    """

    def __init__(self, durations: list[float], policy: Policy) -> None:
        self.since: Timers[Any] = Timers()
        self.running = 0
        self._durations, self._policy = durations, policy
        self._budget, self._slowest = START, 0.0

    def patience(self) -> float:
        # The peers are those begun so far. Counting those still queued would let early hangs fill every slot.
        usual = self._policy.patience(self._durations, len(self._durations) + self.running)
        return usual if self._budget >= 1 else max(usual, 2 * self._slowest)

    def next_tick(self) -> float:
        return self.since.first()[0] + self.patience() if self.since else math.inf

    def finished(self, seconds: float) -> None:
        self._slowest = max(self._slowest, seconds) if self._budget < 1 else 0.0
        self._budget = max(self._budget, min(self._budget + REFILL, START))

    def judge(self, original: float, copy: float, copy_won: bool, sure: bool) -> None:
        """Takes the two durations. Unless `sure`, the loser was killed, and its duration is a lower bound."""
        if original > QUICKER * copy and (copy_won or sure):
            # A quick copy that lost had waited for a process, which says nothing against copies.
            self._budget = min(MOST, self._budget + REWARD * copy_won)
        elif sure or not copy_won:
            self.charge(original)

    def charge(self, seconds: float) -> None:
        self._budget, self._slowest = max(0.0, self._budget - 1), max(self._slowest, seconds)
