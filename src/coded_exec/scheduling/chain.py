"""Carries one job's large values from host to host, so that the master's link carries each only once.

    argument   master ──> host a ──> host b ──> host c
    total                 host a ──> host b ──> host c ──> master      each adds its own bundles on the way

A host passes on each chunk as it comes, so a chain takes little longer than one transfer. On each host the argument
goes to one worker, which then serves its neighbours as any relay does (broadcast.py). The total sets out once every
part is kept somewhere (chained_sum.py), by the plan of chain_plan.py. In a job, a worker is in one of these states:

    trusted ──found silent or slow (hops.py)──> avoided
       ^                                           │
       └────the fault was its partner's────────────┘

An avoided worker gets the argument from the end of the chain, and passes it to nobody. Other holders compute its parts.
Its own results are used until theirs are ready, so blaming the wrong worker costs time and never the job. After any
change, each value goes on from the byte that it had reached.

A chain *gives up* if a hop is blocked or the results cannot be added as bytes. The job then goes on over the star.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from ..codes.replicated import ReplicatedParts
from .broadcast import MASTER, Broadcast
from .chain_plan import ARGUMENT, ChainPlan, Origin, ValueName, plan_chain
from .chained_sum import ChainedSum
from .hops import PATIENCE, STRAINED_PATIENCE, HopWatch
from .job import Job, Task
from .network_history import NetworkHistory

# A chain costs a few round trips more than the star. So it takes only values of this size, and only if it spares the
# master's link this many bytes.
MIN_CHAINED_BYTES, MIN_SPARED_BYTES = 2**18, 2**20
MAX_SLOW_HOPS = 3  # in one job. With more, it is the network that has slowed down.
# A total goes on from a multiple of this many bytes, which is between two entries of any dtype.
OFFSET_STEP = 16


class Route(NamedTuple):
    """Tells a worker, or `MASTER`, how to get the job's argument, or else all its values of the total."""

    job: Job
    worker: int
    origins: dict[ValueName, Origin]
    size: int  # of each value, in bytes
    offset: int  # No byte before this is needed any more.


class AskProgress(NamedTuple):
    job_id: int
    worker: int


class FreeValues(NamedTuple):
    """The job has ended, so the worker may drop all that it has pulled and kept for it."""

    job_id: int
    worker: int


class ReportBlocked(NamedTuple):
    """Users are to hear that this worker cannot reach its source."""

    source: int
    worker: int


ChainAction = Route | AskProgress | FreeValues | ReportBlocked


def least_chained(hosts: int) -> int:
    """The size from which a value takes the chain, with so many hosts besides the master's. It is 0 if none does."""
    return max(MIN_CHAINED_BYTES, MIN_SPARED_BYTES // (hosts - 1)) if hosts > 1 else 0


class Chain:
    """It is a part of the dispatcher, which takes its actions through `act` and empties `released` after each event."""

    def __init__(
        self, job: Job, history: NetworkHistory, broadcast: Broadcast, act: Callable[[ChainAction], None]
    ) -> None:
        self.job, self.job_id = job, job.spec.job_id
        self.released: list[int] = []  # the workers that have just got the whole argument
        self.gave_up = False
        self._history, self._broadcast, self._act = history, broadcast, act
        self._watch = HopWatch(self._host, history.rate)
        self._avoided = history.to_avoid()
        self._hurried: set[int] = set()  # those of them whose spares the job has been told to start
        self._involved: set[int] = set()  # those that have something to free
        self._slow_hops, self._had_fault = 0, False
        # For the argument. The order of `_relays` is the chain's, in which no host has more bytes than an earlier one.
        self._candidates: dict[str, list[int]] = {}  # by host: the workers that could be its relay
        self._relays: dict[str, int] = {}
        self._pulling: set[str] = set()  # the hosts that do not yet have all of it
        self._sources: dict[int, int] = {}  # by relay: from whom it has been told to pull
        # For the total.
        self._sum = job if isinstance(job, ChainedSum) else None
        self._plan: ChainPlan | None = None
        self._size = 0
        if self._sum:
            self._sum.avoided = self._avoided

    @property
    def next_tick(self) -> float:
        return -math.inf if self._sum and self._sum.is_mixed else self._watch.next_tick

    @property
    def is_busy(self) -> bool:
        return self._watch.next_tick < math.inf

    def spread(self, workers: Sequence[int], now: float) -> None:
        """Sends the argument to the hosts of these workers. Each host's first is the best choice for its relay."""
        assert self.job.spec.argument
        for worker in workers:
            self._candidates.setdefault(self._host(worker), []).append(worker)
        # A slow first host would make every hop look equally slow, so jobs take the hosts in both directions.
        for host in sorted(self._candidates, reverse=self._history.chains % 2 == 1):
            self._relays[host] = self._candidates[host][0]
        self._pulling.update(self._relays)
        self.job.spec.argument.awaiting.update(workers)
        self._route_argument(now)
        self._hurry_avoided(now)

    def keep(self, task: Task, count: int, form: bytes, size: int) -> bool:
        """The task's worker has kept the results of its next `count` pieces. Returns whether a plan is outdated."""
        assert self._sum
        held, self._size = self.job.code.held[task.worker], size
        names = self._code.segments(held[task.first], held[task.next], held[task.next] + count)
        self._involved.add(task.worker)
        return self._sum.keep(task.worker, names, form, PATIENCE * self._watch.round_seconds(size))

    def kept(self, counted: bool, outdated: bool, now: float) -> None:
        """Follows `keep`. `counted` says whether the job has taken the reply, as it does not from a stopped task."""
        assert self._sum
        if not counted:
            self._sum.recount(now)
        self._hurry_avoided(now)
        # A plan that uses avoided workers waits until it can do without them all, unless one has stopped it.
        unwanted = self._avoided if self._sum.is_settled else self._history.silent
        if outdated or not self._plan or any(segment.worker in unwanted for segment in self._plan.segments):
            self._route_total(now)

    def progress(self, worker: int, ready: dict[ValueName, int], failed: bool, now: float) -> None:
        """`ready` has the bytes of each of the worker's values. With `failed`, it could not add two of them."""
        self._watch.answered(worker, ready, now)
        argument, host = self.job.spec.argument, self._host(worker)
        if argument and host in self._pulling and ready.get(ARGUMENT) == argument.size:
            self._pulling.remove(host)
            argument.awaiting.difference_update(self._candidates[host])
            argument.pulled.add(worker)
            self.released += [worker, *self._candidates[host]]
            self._watch.drop_argument(self._relays[host])
            self._relays[host] = worker
        if self._sum and failed:
            self._sum.is_mixed = True
        elif worker == MASTER and self._size and ready.get((0, self._code.parts)) == self._size:
            self._finish(now)

    def review(self, now: float) -> None:
        """Some worker has been lost, blamed or heard from again."""
        self._route_argument(now)
        if self._sum:
            self._sum.recount(now)
            self._route_total(now)

    def lost(self, worker: int, now: float) -> None:
        """The job has been told already."""
        self._watch.forget(worker)
        self._sources.pop(worker, None)
        for workers in self._candidates.values():
            if worker in workers:
                workers.remove(worker)
        if self._plan:
            self._plan.origins.pop(worker, None)
        self.review(now)

    def tick(self, jobs: int, now: float) -> None:
        """`jobs` is how many chains are busy."""
        history = self._history
        if self._sum and self._sum.is_mixed:
            self._sum.finish_on_star()
            self.gave_up = True
            return
        ask, silent, slow, blocked = self._watch.tick(now, history.silent, self._avoided, jobs)
        for worker in ask:
            self._act(AskProgress(self.job_id, worker))
        if blocked:
            self.gave_up = True
            if history.blocked(now):
                self._act(ReportBlocked(*blocked))
            return
        for worker in silent:
            history.found_silent(worker)
        # Another job may have found one silent, and then it is not among ours.
        blamed = [*(history.silent & self._involved - self._avoided), *silent]
        if slow and not blamed and self._slow_hops < MAX_SLOW_HOPS:
            blamed = self._blame(*slow)
        elif not blamed:
            return
        self._had_fault, self._watch.patience = True, STRAINED_PATIENCE
        self._avoided.update(blamed)
        self._hurry_avoided(now)
        self.review(now)

    def close(self) -> None:
        """The job has ended, or goes on without the chain."""
        if self._involved:
            for worker in sorted(self._involved | {MASTER}):
                self._act(FreeValues(self.job_id, worker))
            rate = self._watch.best_rate
            self._history.learn(rate, self._involved - self._avoided, self._had_fault)
        if argument := self.job.spec.argument:
            argument.awaiting.clear()
            argument.pulled.clear()

    @property
    def _code(self) -> ReplicatedParts:
        return cast(ReplicatedParts, self.job.code)

    def _host(self, worker: int) -> str:
        """The master's host has no name."""
        return (
            ""
            if MASTER in (worker, self._broadcast.sources[max(worker, 0)])
            else self._broadcast.nodes[worker]
        )

    def _on_host(self, host: str) -> list[int]:
        return [worker for worker in self.job.code.workers if self._host(worker) == host]

    def _hurry_avoided(self, now: float) -> None:
        """Nobody waits for an avoided worker. Telling the job once is enough, since wanted pieces stay wanted."""
        for worker in sorted(self._avoided - self._hurried):
            self._hurried.add(worker)
            self.job.hurry(worker, now)

    def _blame(self, source: int, worker: int) -> list[int]:
        """Either end of a slow hop may be at fault. The receiver is tried first, since the sender got its bytes well.

        If the other end's next hop is slow as well, the fault was its own, as when a link is slow only outwards.
        """
        history, ends = self._history, (self._host(worker), self._host(source))
        self._slow_hops += 1
        if history.accused and history.accused[1] in ends and history.accused[0] not in ends:
            (innocent, culprit), history.accused = history.accused, None
            history.acquit(self._on_host(innocent))
            self._avoided.difference_update({*self._on_host(innocent)} - history.silent)
        else:
            history.accused = culprit, _ = ends if ends[0] else (ends[1], ends[0])
        if not culprit or self._slow_hops == MAX_SLOW_HOPS:
            history.forget_rate()
        if not culprit:  # There is no way round the master's link.
            self._slow_hops = MAX_SLOW_HOPS
            return []
        history.rest(self._on_host(culprit))
        return self._on_host(culprit)

    def _route(
        self, worker: int, origins: dict[ValueName, Origin], size: int, offset: int, now: float
    ) -> None:
        self._involved.add(worker)
        self._watch.begin(worker, origins, size, offset, now)
        self._act(Route(self.job, worker, origins, size, offset))

    def _route_argument(self, now: float) -> None:
        argument, silent, avoided = self.job.spec.argument, self._history.silent, self._avoided
        if not argument or not self._pulling:
            return
        for host, relay in list(self._relays.items()):
            if relay in self._candidates[host] and relay not in avoided:
                continue
            del self._relays[host]
            if host not in self._pulling:
                continue
            if not self._candidates[host]:  # A worker that starts there later gets its copy from the master.
                self._pulling.remove(host)
                continue
            # The host goes to the end, since it has fallen behind or must begin again with another worker.
            self._relays[host] = min(
                self._candidates[host], key=lambda w: (w in silent, w in avoided, w != relay)
            )
            if self._relays[host] != relay:
                self._watch.drop_argument(relay)
                self._sources.pop(relay, None)
        source = MASTER
        for host, relay in sorted(self._relays.items(), key=lambda pair: pair[1] in avoided):
            if host in self._pulling and relay not in silent and self._sources.get(relay) != source:
                self._sources[relay] = source
                self._route(relay, {ARGUMENT: source}, argument.size, 0, now)
            if relay not in avoided:
                source = relay

    def _route_total(self, now: float) -> None:
        assert self._sum
        job, code, old = self._sum, self._code, self._plan
        if job.outcome or job.is_mixed:
            return
        # Going round one fault strains the network, and others may then be blamed wrongly. So those are used first.
        silent, worst = self._history.silent, self._history.worst(self._avoided)
        exclusions = (
            self._avoided,
            silent.union(() if worst is None else self._on_host(self._host(worst))),
            silent,
            (),
        )
        plan = (
            plan_chain(code.bundle_starts, job.segments, exclusions)
            if len(job.covered) == code.parts
            else None
        )
        if plan == old:
            return
        self._plan, had = plan, self._watch.has(MASTER, (0, code.parts))
        self._watch.drop_total()
        # Those that have no more to add are told so, and those that only give what they have kept need no order.
        origins = plan.origins if plan else {}
        # The master is never among the first, or it would drop the start of the total.
        for worker in {*(old.origins if old else ())} - {MASTER} | origins.keys():
            self._route(worker, origins.get(worker, {}), self._size, had - had % OFFSET_STEP, now)

    def _finish(self, now: float) -> None:
        assert self._sum
        # The last bytes may have been on their way when a worker was lost, and then there is no plan.
        segments = self._plan.segments if self._plan else []
        owners = {part: holders[0] for part, holders in enumerate(self._code.holders)}
        added = {part: each.worker for each in segments for part in range(*each.name)}
        self._sum.pieces = owners | self._sum.pieces | added
        self._sum.end("done", now)
