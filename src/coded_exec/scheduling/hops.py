"""Watches one job's values on their way between workers, and finds what holds them up.

A *hop* is one worker pulling one value from another. While any is unfinished, the workers at both ends are asked in
rounds how many bytes they have. A stall shows all down the chain, so the answers are needed to tell where it begins:

- A worker is *silent* if it leaves a question unanswered for two rounds. It is paused, dead or cut off.
- A hop is *slow* if its source has had bytes to give for two rounds, and they came far below the usual rate.
- A hop is *blocked* if both ends answer, and yet no byte has come for seconds. A firewall does that.

Going round a fault puts two hops on some links. They fill the links' queues, which delays answers, and TCP shares the
rate between them unevenly. So a watch is more patient from then on, or one fault would get healthy workers blamed too.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .broadcast import DEFAULT_PACE, MASTER
from .chain_plan import ARGUMENT, Origin, ValueName

ROUNDS_PER_TRANSFER = 12  # at the usual rate
MIN_ROUND = 0.025  # seconds. A busy host can take about this long to give a thread its turn.
ROUND_PER_WORKER = 0.0001  # seconds, so that asking a thousand workers does not take all the master's time
PATIENCE, STRAINED_PATIENCE = 2, 10  # rounds
SLOW_FACTOR = 3.0  # A hop is slow below the usual rate divided by this, and by the square of its link's hops.
BLOCKED_AFTER = 2.0  # seconds, which allow for a handshake and for a lost packet or two


@dataclass(slots=True)
class Hop:
    source: int
    size: int
    began: float  # when it was ordered
    offset: int  # the bytes that its worker had when it began
    received: int
    is_timed: bool  # If it takes over from another, it may begin with bytes that were not yet reported.
    stalled: float = 0.0  # seconds since its last byte, in which both ends answered and the source had more
    # For the last few rounds: when its worker answered, the bytes that it had, and those that the source had.
    samples: deque[tuple[float, int, int]] = field(
        default_factory=lambda: deque(maxlen=STRAINED_PATIENCE + 1)
    )


class Findings(NamedTuple):
    """What a round has shown. A hop is given as its source and its worker."""

    ask: list[int]  # the workers to ask for their progress
    silent: list[int]
    slow: tuple[int, int] | None
    blocked: tuple[int, int] | None


class HopWatch:
    def __init__(self, host: Callable[[int], str], usual_rate: float) -> None:
        """`usual_rate` is in bytes a second, or 0 if no transfer has been timed."""
        self.next_tick = math.inf
        self.best_rate = 0.0  # of any of this job's hops between two hosts, from its start
        self.patience = PATIENCE  # It grows after a fault, or once hops share a link.
        self._host, self._usual_rate = host, usual_rate
        self._hops: dict[tuple[int, ValueName], Hop] = {}  # the unfinished ones, by worker and value
        self._begun: set[tuple[int, ValueName]] = set()  # all that there have been
        self._ready: dict[int, dict[ValueName, int]] = {}  # each worker's last answer
        self._answered_at: dict[int, float] = {}
        self._unanswered: dict[int, int] = {}  # by worker: the rounds since it was asked

    def has(self, worker: int, name: ValueName) -> int:
        return self._ready.get(worker, {}).get(name, 0)

    def round_seconds(self, size: int) -> float:
        transfer = size / (max(self._usual_rate, self.best_rate) or 1 / DEFAULT_PACE)
        return max(MIN_ROUND, transfer / ROUNDS_PER_TRANSFER, ROUND_PER_WORKER * len(self._hops))

    def begin(
        self, worker: int, origins: Mapping[ValueName, Origin], size: int, offset: int, now: float
    ) -> None:
        for name, source in origins.items():
            if isinstance(source, int):
                had = max(offset, self.has(worker, name))
                self._hops[worker, name] = Hop(source, size, now, had, had, (worker, name) not in self._begun)
                self._begun.add((worker, name))
        if self.next_tick == math.inf:
            self.next_tick = now + self.round_seconds(size)

    def drop_total(self) -> None:
        """The plan has changed. Only the master is sure to keep what it had of the total."""
        self._hops = {key: hop for key, hop in self._hops.items() if key[1] == ARGUMENT}
        for worker in self._ready.keys() - {MASTER}:
            self._ready[worker] = {ARGUMENT: self.has(worker, ARGUMENT)}

    def drop_argument(self, worker: int) -> None:
        self._hops.pop((worker, ARGUMENT), None)

    def forget(self, worker: int) -> None:
        """The worker's link has gone, and all that it had with it."""
        self._hops = {key: hop for key, hop in self._hops.items() if key[0] != worker}
        self._ready.pop(worker, None)
        self._unanswered.pop(worker, None)

    def answered(self, worker: int, ready: dict[ValueName, int], now: float) -> None:
        self._ready[worker], self._answered_at[worker] = ready, now
        self._unanswered.pop(worker, None)
        for name, count in ready.items():
            if (hop := self._hops.get((worker, name))) and count > hop.received:
                hop.received, hop.stalled = count, 0.0
                if hop.is_timed and now > hop.began and self._host(worker) != self._host(hop.source):
                    self.best_rate = max(self.best_rate, (count - hop.offset) / (now - hop.began))
                if count >= hop.size:
                    del self._hops[worker, name]

    def tick(
        self, now: float, known_silent: Collection[int], avoided: Collection[int], jobs: int
    ) -> Findings:
        """Ends a round. `jobs` is how many are using the network."""
        ends = {end for (worker, _), hop in self._hops.items() for end in (worker, hop.source)}
        self._unanswered = {worker: rounds + 1 for worker, rounds in self._unanswered.items()}
        pairs = [(self._host(hop.source), self._host(worker)) for (worker, _), hop in self._hops.items()]
        leaving, entering = (Counter(pair[end] for pair in pairs if pair[0] != pair[1]) for end in (0, 1))
        if max([*leaving.values(), *entering.values()], default=0) > 1 or jobs > 1:
            self.patience = STRAINED_PATIENCE
        silent = [
            worker
            for worker, rounds in self._unanswered.items()
            if rounds >= self.patience and worker in ends and worker != MASTER and worker not in known_silent
        ]
        rate = max(self._usual_rate, self.best_rate) / SLOW_FACTOR / jobs
        slow = blocked = None
        for ((worker, name), hop), (there, here) in zip(self._hops.items(), pairs, strict=True):
            offered = self.has(hop.source, name)
            unheard = [self._unanswered.get(end, 0) for end in (worker, hop.source)]
            if max(unheard) < PATIENCE and offered > hop.received:
                hop.stalled += (seconds := self.round_seconds(hop.size))
                if hop.stalled > max(BLOCKED_AFTER, 2 * STRAINED_PATIENCE * seconds):
                    blocked = hop.source, worker
            # Until its first byte a hop may be connecting, which says nothing of its rate.
            if any(unheard) or hop.received == hop.offset:
                continue
            hop.samples.append((self._answered_at[worker], hop.received, offered))
            judged = there != here and worker not in avoided and hop.source not in avoided
            if judged and not slow and self._is_slow(hop, rate / max(leaving[there], entering[here]) ** 2):
                slow = hop.source, worker
        ask = sorted(ends - self._unanswered.keys())
        self._unanswered.update(dict.fromkeys(ask, 0))
        sizes = {hop.size for hop in self._hops.values()}
        self.next_tick = now + self.round_seconds(min(sizes)) if sizes else math.inf
        return Findings(ask, silent, slow, blocked)

    def _is_slow(self, hop: Hop, least_rate: float) -> bool:
        if len(hop.samples) <= self.patience:
            return False
        (then, had, offered), (now, has, _) = hop.samples[-1 - self.patience], hop.samples[-1]
        return has < min(offered, had + least_rate * (now - then))
