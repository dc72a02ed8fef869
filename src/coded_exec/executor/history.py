"""What the Executor has learnt about one function: how long it takes, how to batch it, and whether backups help.

A history outlives any one map, so a later call of the function is batched and backed up from its first item.
"""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Hashable

from ..scheduling.policies import Policy
from ..scheduling.timers import Timers

# A batch aims to take this long: some thirty times the cost of a call, and well below a noticeable delay.
BATCH_SECONDS = 0.02
OVERHEAD_FACTOR = 20  # A batch lasts this many times as long as copying its function, if that is longer.
MAX_BATCH_ITEMS = 1024  # No batch is larger, however quick its items are.
MAX_BATCH_GROWTH = 8  # A batch is at most this many times the largest that has been timed.
MIN_SPEEDUP = 1.5  # A backup was worth starting if its original took more than this many times as long.
# The budget is counted in backups, and each one that does not help costs 1.
INITIAL_BUDGET = 3.0  # A new function may waste this many.
MAX_BUDGET = 10.0  # A long run of useful backups saves up no more than this.
BUDGET_PER_WIN = 3.0  # One backup that helps pays for three that do not.
BUDGET_PER_BATCH = 0.002  # Every 500 finished batches pay for one more, up to the initial budget.


class FunctionHistory:
    """Policies need times as the driver sees them, while batching needs the function's own time, so both are kept."""

    def __init__(self, slots: int) -> None:
        # Seconds per item of the latest batches, as the driver saw them. They are kept sorted, for the policy.
        self.durations: list[float] = []
        # Seconds per item as the processes measure it, smoothed. It is 0 until one has.
        self.seconds_per_item = 0.0
        self.overhead = 0.0  # Seconds that each batch spends on its own copy of the function.
        self.batch_size = 1  # How many items the next batch should have.
        self._arrivals: deque[float] = deque()  # The same values as `durations`, the oldest first.
        self._window = max(256, 8 * slots)  # How many are kept: enough to outnumber the batches in flight.
        self._largest = 0  # The most items that have been timed together.
        self._budgets: dict[Policy, SpeculationBudget] = {}  # One for each policy, the oldest first.

    def record_latency(self, seconds: float) -> None:
        """Notes a successful batch's time per item, from sending it to its reply."""
        insort(self.durations, seconds)
        self._arrivals.append(seconds)
        if len(self._arrivals) > self._window:
            del self.durations[bisect_left(self.durations, self._arrivals.popleft())]

    def record_work(self, items: int, seconds: float, overhead: float = 0.0) -> None:
        """Notes the time that a process spent on some items. Batches shrink at once, but grow by steps."""
        self.seconds_per_item = max(seconds / items, (self.seconds_per_item + seconds / items) / 2, 1e-9)
        self._largest, self.overhead = max(self._largest, items), overhead
        fitting = int(max(BATCH_SECONDS, OVERHEAD_FACTOR * overhead) / self.seconds_per_item)
        self.batch_size = max(1, min(fitting, MAX_BATCH_GROWTH * self._largest, MAX_BATCH_ITEMS))

    def budget(self, policy: Policy) -> "SpeculationBudget":
        if policy not in self._budgets:
            if len(self._budgets) >= 16:  # A program may make a new policy for each call, so drop the oldest.
                del self._budgets[next(iter(self._budgets))]
            self._budgets[policy] = SpeculationBudget(self.durations, policy)
        return self._budgets[policy]


class SpeculationBudget:
    """Decides when a batch of one function is late under one policy, and limits the backups that do not help.

    No backup helps an item that is slow because of its own data, and only running one shows whether it is. While
    the budget holds a whole backup, the policy alone sets the delay. Once it is spent, a batch is late only when it
    has also outlasted twice the slowest that finished unaided. So a hang is still covered, and slow items are left
    alone. All the batches share one delay, so only the earliest needs a timer, however often the delay changes.
    """

    def __init__(self, durations: list[float], policy: Policy) -> None:
        self.candidates: Timers[Hashable] = Timers()  # Batches not yet late, by when their delay began.
        self.running = 0  # How many batches are under way, late or not.
        self._durations, self._policy = durations, policy
        self._balance = INITIAL_BUDGET  # How many more backups may be wasted.
        self._slowest = 0.0  # Seconds of the slowest batch to finish unaided since the budget ran out.

    def next_tick(self) -> float:
        """When the first of the candidates becomes late."""
        if not self.candidates:
            return math.inf
        # The peers are those begun so far. Counting those still queued would let early hangs fill every slot.
        delay = self._policy.patience(self._durations, len(self._durations) + self.running)
        return self.candidates.first()[0] + (delay if self._balance >= 1 else max(delay, 2 * self._slowest))

    def record_success(self, seconds: float) -> None:
        """Notes how long the winning attempt at a batch took."""
        self._slowest = max(self._slowest, seconds) if self._balance < 1 else 0.0
        self._balance = max(self._balance, min(self._balance + BUDGET_PER_BATCH, INITIAL_BUDGET))

    def record_race(self, original: float, backup: float, backup_won: bool, loser_finished: bool) -> None:
        """Rewards or charges a backup, given the seconds that both attempts ran.

        The time of a loser that was killed is only a lower bound. A killed original therefore never counts against
        its backup, and a killed backup never counts as quick.
        """
        if original > MIN_SPEEDUP * backup and (backup_won or loser_finished):
            # A quick backup that lost had waited for a process, which says nothing against backups.
            self._balance = min(MAX_BUDGET, self._balance + BUDGET_PER_WIN * backup_won)
        elif loser_finished or not backup_won:
            self.charge(original)

    def charge(self, seconds: float) -> None:
        """Pays for a backup that did not help an original, which took `seconds`."""
        self._balance, self._slowest = max(0.0, self._balance - 1), max(self._slowest, seconds)
