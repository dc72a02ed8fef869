"""The processes that run functions, as a state machine: which to start, prepare, reuse and kill.

    starting → preparing → idle ⇄ busy → loser → idle, or killed once its grace is over
                   ↓
                benched, if it cannot load what others can

A *need* is something to load before any clock runs: an initializer, or a function's modules and `per_process`
objects. An idle process has met every current need, so any of them will do for any item.
"""

import heapq
import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..scheduling.timers import Timers

GRACE = 5.0  # seconds that a loser gets to end by itself, since a new process costs a second of a core
SPARES = 3  # for each slot
REMEMBERED = 64  # needs of the past, so that a function that comes back is not prepared again
ProcessState = Literal["starting", "preparing", "idle", "benched", "busy", "loser"]
_FREE = "starting", "preparing", "idle", "benched"


class SpawnProcess(NamedTuple):
    worker: int
    light: bool
    avoid: str  # a node, or empty


class PrepareProcess(NamedTuple):
    worker: int
    setup: Hashable


class KillProcess(NamedTuple):
    worker: int


class SetupFailed(NamedTuple):
    """No process can meet this need, or with None, none can start."""

    setup: Hashable
    why: Literal["error", "deaths", "timeout"]
    error: Any = None


@dataclass(frozen=True)
class ResourceClaims:
    """What processes claim from Ray. A *light* one is for copies: it claims no CPU, as hung originals may hold all."""

    cpu: bool = False
    other: bool = False

    def by(self, light: bool) -> bool:
        return self.other or (self.cpu and not light)


@dataclass(eq=False)
class PooledProcess:
    number: int
    light: bool
    state: ProcessState = "starting"
    node: str = ""
    setup: Hashable = None  # what it is preparing, or failed to
    tasks: int = 0


@dataclass(eq=False)
class _Setup:
    limit: float = math.inf
    users: int = 0
    ready: set[int] = field(default_factory=set)
    trying: set[int] = field(default_factory=set)
    benched: set[int] = field(default_factory=set)


class ProcessPool:
    """Appends what must be done to `actions`. `room` and `nodes` are for the runtime to keep up to date."""

    def __init__(
        self,
        slots: int,
        start_timeout: float,
        claims: ResourceClaims | None = None,
        max_tasks: float = math.inf,
    ) -> None:
        self.actions: list[Any] = []
        self.room = math.inf  # for processes that claim something
        self.nodes = 1
        self.members: dict[int, PooledProcess] = {}
        self._slots, self._start_timeout, self._max_tasks = slots, start_timeout, max_tasks
        self._claims = claims or ResourceClaims()
        self._vacant: list[int] = []
        # These are by `light`.
        self._counts = [dict.fromkeys((*_FREE, "busy", "loser", "all"), 0) for _ in range(2)]
        self._idle: list[dict[str, OrderedDict[int, None]]] = [{}, {}]
        self._losers: list[dict[int, None]] = [{}, {}]
        self._setups: dict[Hashable, _Setup] = {}
        self._past: dict[Hashable, _Setup] = {}
        # The latest need stays current, so that spares are ready for the next call.
        self._lingering: Hashable = None
        self._deaths: dict[Hashable, int] = {}
        self._timers: Timers[int] = Timers()
        self._stalled = math.inf
        self._peak = 0

    @property
    def next_tick(self) -> float:
        return min(self._timers.first()[0], self._stalled)

    @property
    def has_idle(self) -> bool:
        return any(self._idle)

    @property
    def can_take(self) -> bool:
        """Whether there is a process for an original."""
        return bool(self._idle[False])

    @property
    def placed(self) -> int:
        """How many processes hold resources."""
        return sum(
            c["all"] - c["starting"] for light, c in enumerate(self._counts) if self._claims.by(bool(light))
        )

    def wants(self, key: Hashable) -> bool:
        return key in self._setups

    def want(self, key: Hashable, timeout: float, now: float) -> None:
        """Each call of this is undone by one of `unwant`."""
        if new := key not in self._setups:
            self._setups[key] = self._past.pop(key) if key in self._past else _Setup()
        setup = self._setups[key]
        setup.users, setup.limit = setup.users + 1, max(timeout, self._start_timeout)
        self._linger(None, now)
        if new and len(setup.ready) < len(self.members):
            for member in self._idlers():
                self._advance(member, now)

    def unwant(self, key: Hashable, now: float) -> None:
        if setup := self._setups.get(key):
            setup.users -= 1
            if not setup.users:
                self._linger(key, now)

    def started(self, worker: int, node: str, now: float) -> None:
        self._deaths.pop(None, None)
        self.members[worker].node = node
        self._advance(self.members[worker], now)

    def prepared(self, worker: int, now: float, error: Any = None) -> None:
        member = self.members[worker]
        key, setup = member.setup, self._setups.get(member.setup)
        if member.state == "preparing" and setup:
            setup.trying.discard(worker)
            if error is None:
                setup.ready.add(worker)
                self._deaths.pop(key, None)
            else:
                self._set(member, "benched")
                setup.benched.add(worker)
                if not (member.light or self._any_usable(setup.ready | setup.trying)):
                    self._refuse(SetupFailed(key, "error", error), now)
                return
        self._advance(member, now)

    def take(self, copy: bool, avoid: str | None = None) -> int | None:
        """The process that worked last, whose caches are warm, from the node whose turn it is."""
        for idle in reversed(self._idle) if copy else self._idle[:1]:
            for node in idle:
                if node != avoid:
                    idle[node] = idle.pop(node)
                    member = self.members[next(reversed(idle[node]))]
                    self._set(member, "busy")
                    return member.number
        return None

    def free(self, worker: int, now: float) -> None:
        member = self.members[worker]
        member.tasks += 1
        if member.tasks >= self._max_tasks:
            self._kill(member, now)
        else:
            self._advance(member, now)

    def lose(self, worker: int, grace: float, now: float) -> None:
        self._set(self.members[worker], "loser")
        self._timers.set(worker, now + grace)

    def died(self, worker: int, now: float, error: Any = None) -> None:
        member = self.members[worker]
        state, key = member.state, member.setup
        self._kill(member, now)
        if state in ("starting", "preparing"):
            self._deaths[key] = self._deaths.get(key, 0) + 1
            if self._deaths[key] > self._slots + 8:
                self._refuse(SetupFailed(key, "deaths", error), now)
        elif state == "busy":
            self.doubt(now)

    def doubt(self, now: float) -> None:
        """Prepares the idle again, so that any that are dead are found at no item's expense."""
        for member in self._idlers():
            for setup in (*self._setups.values(), *self._past.values()):
                setup.ready.discard(member.number)
            self._advance(member, now)

    def dismiss(self, now: float) -> None:
        self._peak = 0
        self._linger(None, now)
        for setup in self._setups.values():
            setup.benched.clear()
        for member in list(self.members.values()):
            self._kill(member, now)

    def reach_out(self, avoid: str) -> None:
        """Starts a process for a copy on another node than this."""
        if len(self.members) < self._slots * (1 + SPARES):
            self._spawn(self._claims.cpu, avoid)

    def tick(self, now: float) -> None:
        for worker in self._timers.due(now):
            member = self.members[worker]
            key = member.setup if member.state == "preparing" else None
            self._kill(member, now)
            if (setup := self._setups.get(key)) and not self._any_usable(setup.ready):
                self._refuse(SetupFailed(key, "timeout"), now)
        if now >= self._stalled:
            self._refuse(SetupFailed(None, "timeout"), now)

    def supply(self, running: int, originals: int, copies: int, spare: bool, now: float) -> None:
        """Orders processes for the originals and copies that wait, and if `spare`, one more."""
        light, most = self._claims.cpu, self._slots * (1 + SPARES)
        self._peak = max(self._peak, running + originals)
        self._stalled = self._stalled if originals else math.inf
        if originals or copies:
            for kind, waiting in (
                [(False, originals), (True, copies)] if light else [(False, originals + copies)]
            ):
                for _ in range(waiting - sum(self._counts[kind][state] for state in _FREE)):
                    if len(self.members) >= most:
                        self._evict([kind, not kind], not kind, now)
                    self._spawn(kind)
            claiming = [kind for kind in (False, True) if self._claims.by(kind)]
            in_the_way = True if originals and self._claims.other else None
            if originals or self._claims.other:
                while self._claiming() > self.room and self._evict(claiming, in_the_way, now):
                    pass
            stuck = originals and self._counts[False]["all"] == self._counts[False]["starting"]
            self._stalled = min(self._stalled, now + self._start_timeout) if stuck else math.inf
        standing = self._counts[light]["all"] - self._counts[light]["loser"]
        short = spare and self._peak and standing <= (0 if light else self._peak)
        if short and len(self.members) < most and not (self._claims.other and self._claiming() >= self.room):
            self._spawn(light)

    def _any_usable(self, workers: set[int]) -> bool:
        """Whether one of them may come to take an original."""
        members = (self.members[worker] for worker in workers)
        return any(not member.light and member.state != "benched" for member in members)

    def _claiming(self) -> int:
        return sum(self._counts[light]["all"] for light in (False, True) if self._claims.by(light))

    def _evict(self, losers: list[bool], idle: bool | None, now: float) -> bool:
        """Kills the oldest loser of these kinds, or else an idle process of that kind."""
        idlers = [] if idle is None else self._idle[idle].values()
        for group in *(self._losers[kind] for kind in losers), *idlers:
            for worker in group:
                self._kill(self.members[worker], now)
                return True
        return False

    def _idlers(self) -> list[PooledProcess]:
        return [self.members[worker] for idle in self._idle for group in idle.values() for worker in group]

    def _advance(self, member: PooledProcess, now: float) -> None:
        for key, setup in self._setups.items():
            if member.number not in setup.ready:
                self._set(member, "preparing")
                member.setup = key
                setup.trying.add(member.number)
                self._timers.set(member.number, now + setup.limit)
                self.actions.append(PrepareProcess(member.number, key))
                return
        if member.state != "idle":
            self._set(member, "idle")

    def _linger(self, key: Hashable, now: float) -> None:
        before, self._lingering = self._lingering, key
        if before != key and before in self._setups and not self._setups[before].users:
            self._past[before] = self._retire(before, now)
            if len(self._past) > REMEMBERED:
                del self._past[next(iter(self._past))]

    def _retire(self, key: Hashable, now: float) -> _Setup:
        setup = self._setups.pop(key)
        self._deaths.pop(key, None)
        while setup.trying:  # it may never end, and must not pass for a process that is on its way
            self.lose(setup.trying.pop(), GRACE, now)
        while setup.benched:
            self._advance(self.members[setup.benched.pop()], now)
        return setup

    def _refuse(self, refusal: SetupFailed, now: float) -> None:
        self.actions.append(refusal)
        self._peak, self._stalled = 0, math.inf
        self._deaths.pop(refusal.setup, None)
        if refusal.setup is not None:
            self._retire(refusal.setup, now)
            return
        for member in [member for member in self.members.values() if member.state == "starting"]:
            self._kill(member, now)

    def _spawn(self, light: bool, avoid: str = "") -> None:
        number = heapq.heappop(self._vacant) if self._vacant else len(self.members)
        self.members[number] = PooledProcess(number, light)
        self._counts[light]["starting"] += 1
        self._counts[light]["all"] += 1
        self.actions.append(SpawnProcess(number, light, avoid))

    def _kill(self, member: PooledProcess, now: float) -> None:
        self._set(member, "busy")
        self._counts[member.light]["busy"] -= 1
        self._counts[member.light]["all"] -= 1
        del self.members[member.number]
        heapq.heappush(self._vacant, member.number)
        self.actions.append(KillProcess(member.number))
        for setup in (*self._setups.values(), *self._past.values()):
            for group in setup.ready, setup.trying, setup.benched:
                group.discard(member.number)
            # Nobody else is left to do the work, so they try again.
            while setup.benched and not self._any_usable(setup.ready):
                self._advance(self.members[setup.benched.pop()], now)

    def _set(self, member: PooledProcess, state: ProcessState) -> None:
        number, idle, before = member.number, self._idle[member.light], member.state
        if before == "idle":
            del idle[member.node][number]
            if not idle[member.node]:
                del idle[member.node]
        elif before != "busy":
            self._losers[member.light].pop(number, None)
            self._timers.clear(number)
        if state == "idle":
            group = idle.setdefault(member.node, OrderedDict())
            group[number] = None
            group.move_to_end(number, last=before == "busy")
        elif state == "loser":
            self._losers[member.light][number] = None
        member.state = state
        self._counts[member.light][before] -= 1
        self._counts[member.light][state] += 1
