"""The workers' life: those wanted, with the data that they should hold, against those there are."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

WorkerState = Literal["starting", "up", "restarting", "dead"]

RESPAWN_DELAY = 0.5  # seconds, after a worker that never came up
RECONNECT_DELAY = 1.0
SURVEY_EVERY = 1.0
MAX_CRASHES = 3
CRASHES = f"its process died {MAX_CRASHES} times while loading it, perhaps for want of memory"
MIN_LOAD_GRACE = 3.0  # seconds that loading waits for the rest once enough have their data
LOOK_EVERY = 0.05  # seconds, during that wait, for workers that turn out to be stuck


class WorkerStatus(NamedTuple):
    """What the dispatcher knows of a worker."""

    worker: int
    link: int = 0  # a new number for each connection, or 0 for none
    source: int = -1  # how it can be given an argument: see broadcast.py
    node: str = ""
    loaded: frozenset[int] = frozenset()
    failed: Mapping[int, Any] = {}  # by key, why it could not be loaded
    dead: bool = False
    dismissed: bool = False  # we ended it ourselves


class SpawnWorker(NamedTuple):
    worker: int
    incarnation: int


class ConnectWorker(NamedTuple):
    worker: int
    incarnation: int


class LoadData(NamedTuple):
    """Has a worker drop the `unwanted` keys, and then load `key` if there is one."""

    worker: int
    incarnation: int
    key: int | None
    unwanted: tuple[int, ...]


class KillWorker(NamedTuple):
    worker: int
    incarnation: int


class ListNodes(NamedTuple):
    """Asks which nodes could take a worker, through `surveyed`."""


class WaitEnded(NamedTuple):
    """The wait for a key, or with None for the start, is over. `missing` are the workers that were not ready."""

    key: int | None
    enough: bool
    missing: tuple[int, ...]


SupervisorAction = SpawnWorker | ConnectWorker | LoadData | KillWorker | ListNodes | WaitEnded


@dataclass(eq=False)
class SupervisedWorker:
    """A worker. Each process of it is a `incarnation`, and news of an earlier life is ignored."""

    index: int
    incarnations_left: int
    incarnation: int = 0
    state: WorkerState = "starting"
    pid: int = 0
    node: str = ""
    node_id: str = ""
    problem: str = ""
    running: bool = False
    connecting: bool = False
    link: int = 0
    source: int = -1
    loaded: frozenset[int] = frozenset()
    failed: Mapping[int, Any] = field(default_factory=dict)
    # At most one light and one heavy, so a pause costs nothing.
    calls: dict[bool, LoadData] = field(default_factory=dict)
    crashes: Counter[int] = field(default_factory=Counter)  # by key: deaths in a row while loading it
    silent: bool = False  # it has let a whole grace pass


@dataclass
class _Wait:
    enough: Callable[[Collection[int]], bool]
    began: float
    deadline: float
    grace: float | None
    ready: bool = False


class Supervisor:
    """Each method is an event. What is to be done gathers in `actions`, and `tick` is due at `next_tick`.

    It `tell`s the dispatcher of each change, and asks it whether a worker `is_stuck`.
    """

    def __init__(
        self,
        n: int,
        restarts: int,
        tell: Callable[[WorkerStatus, float], None],
        is_stuck: Callable[[int, float], bool],
    ) -> None:
        self.actions: list[SupervisorAction] = []
        self.members = [SupervisedWorker(index, 1 + restarts) for index in range(n)]
        self.wanted: dict[int, bool] = {}  # by key: whether it is light, and so need not queue behind shards
        self.next_tick = math.inf
        self._tell, self._is_stuck = tell, is_stuck
        self._waits: dict[int, _Wait] = {}
        self._retries: dict[int, float] = {}
        self._start_by = self._survey_at = math.inf
        self._starting, self._balanced = False, restarts > 0
        self._moves: Counter[str] = Counter()  # bounds the moves towards a node that never takes any
        self._links = 0

    def start(self, seconds: float, now: float) -> None:
        self._starting, self._start_by = True, now + seconds
        for member in self.members:
            self._spawn(member)
        self._settle(now)

    def want(
        self,
        key: int,
        enough: Callable[[Collection[int]], bool] | None,
        seconds: float,
        now: float,
        grace: float | None = None,
    ) -> None:
        """Without `enough`, the key is light and nobody waits for it. A hung worker gets it whenever it wakes."""
        self.wanted[key] = enough is None
        if enough:
            self._waits[key] = _Wait(enough, now, now + seconds, grace)
        self._mend_all(now)

    def drop(self, key: int, now: float) -> None:
        if key in self._waits:
            del self._waits[key]
            self.actions.append(WaitEnded(key, False, ()))
        if self.wanted.pop(key, None) is False:  # a light one goes with the next call
            self._mend_all(now)

    def spawned(self, worker: int, incarnation: int, pid: int, node: str, node_id: str, now: float) -> None:
        if member := self._current(worker, incarnation):
            member.pid, member.node, member.node_id, member.running = pid, node, node_id, True
            self._changed(member, now)

    def connected(self, worker: int, incarnation: int, source: int, now: float) -> None:
        if member := self._current(worker, incarnation):
            self._links += 1
            member.link, member.source, member.connecting, member.problem = self._links, source, False, ""
            self._changed(member, now)

    def unreachable(self, worker: int, incarnation: int, problem: str, now: float) -> None:
        if member := self._current(worker, incarnation):
            member.problem, member.connecting, self._retries[worker] = problem, False, now + RECONNECT_DELAY
            self._changed(member, now)

    def unlinked(self, worker: int, now: float) -> None:
        if (member := self.members[worker]).link:
            member.link = 0
            self._changed(member, now)

    def loaded(self, call: LoadData, error: Any, now: float) -> None:
        if member := self._current(call.worker, call.incarnation):
            member.calls = {light: other for light, other in member.calls.items() if other is not call}
            member.silent = False
            member.crashes.pop(call.key or 0, None)
            if error is not None and call.key is not None:
                member.failed = {**member.failed, call.key: error}
            elif call.key is not None:
                member.loaded |= {call.key}
            self._changed(member, now)

    def died(
        self, worker: int, incarnation: int, problem: str, now: float, *, for_good: bool = False
    ) -> None:
        if member := self._current(worker, incarnation):
            member.incarnations_left = 0 if for_good else member.incarnations_left - 1
            member.problem = problem
            if (call := member.calls.get(False)) and call.key in self.wanted:
                member.crashes[call.key] += 1
            self._end_incarnation(member, now, dismissed=False)

    def replace(self, worker: int, now: float) -> None:
        """The worker is hung in a user's function. Without a restart left, it may as well stay."""
        if (member := self.members[worker]).running and member.incarnations_left > 1:
            member.incarnations_left -= 1
            member.problem = "it was replaced, since it did not return from a function that had been stopped"
            self._end_incarnation(member, now, dismissed=True)

    def surveyed(self, nodes: Sequence[str], now: float) -> None:
        """Moves one worker to a node that has joined or come back, first from any that should have none.

        Otherwise each lost host would leave more of them on the others, until one held more than n−k.
        """
        self._survey_at = now + SURVEY_EVERY
        up = [member for member in self.members if member.state == "up"]
        fit, nodes = set(nodes), [node for node in nodes if self._moves[node] < len(up)]
        if nodes and all(member.state != "restarting" for member in self.members):
            load = Counter(member.node_id for member in up)
            emptiest = min(nodes, key=lambda node: load[node])
            member = max(
                up, key=lambda member: (member.node_id not in fit, load[member.node_id], member.index)
            )
            if member.node_id not in fit or load[member.node_id] - load[emptiest] > 1:
                self._moves[emptiest] += 1
                self._end_incarnation(member, now, dismissed=True)
        self._settle(now)

    def tick(self, now: float) -> None:
        for worker in [worker for worker, due in self._retries.items() if due <= now]:
            del self._retries[worker]
            member = self.members[worker]
            self._mend(member) if member.running else self._spawn(member)
        if now >= self._survey_at:
            self._survey_at = math.inf
            self.actions.append(ListNodes())
        self._settle(now)

    def is_current(self, worker: int, incarnation: int) -> bool:
        return self._current(worker, incarnation) is not None

    def _current(self, worker: int, incarnation: int) -> SupervisedWorker | None:
        member = self.members[worker]
        return member if member.incarnation == incarnation and member.state != "dead" else None

    def _spawn(self, member: SupervisedWorker) -> None:
        self.actions.append(SpawnWorker(member.index, member.incarnation))

    def _end_incarnation(self, member: SupervisedWorker, now: float, dismissed: bool) -> None:
        self.actions.append(KillWorker(member.index, member.incarnation))
        was_up, member.state = member.state == "up", "restarting" if member.incarnations_left else "dead"
        member.incarnation += 1
        member.running = member.connecting = member.silent = False
        member.link, member.loaded, member.calls = 0, frozenset(), {}
        member.failed = {key: CRASHES for key in self.wanted if member.crashes[key] >= MAX_CRASHES}
        self._retries.pop(member.index, None)
        if member.incarnations_left and was_up:
            self._spawn(member)
        elif member.incarnations_left:
            self._retries[member.index] = now + RESPAWN_DELAY
        self._changed(member, now, dismissed)

    def _changed(self, m: SupervisedWorker, now: float, dismissed: bool = False) -> None:
        self._mend(m)
        self._tell(
            WorkerStatus(m.index, m.link, m.source, m.node, m.loaded, m.failed, m.state == "dead", dismissed),
            now,
        )
        self._settle(now)

    def _mend_all(self, now: float) -> None:
        for member in self.members:
            self._mend(member)
        self._settle(now)

    def _mend(self, member: SupervisedWorker) -> None:
        """Takes the next step towards a worker that is linked and holds what is wanted."""
        if not member.running:
            return
        if not member.link:
            if not member.connecting and member.index not in self._retries:
                member.connecting = True
                self.actions.append(ConnectWorker(member.index, member.incarnation))
            return
        for light in True, False:
            if light in member.calls:
                continue
            has = member.loaded.union(member.failed)
            key = next((key for key, its in self.wanted.items() if its == light and key not in has), None)
            unwanted = tuple(has.difference(self.wanted))
            if key is not None or (unwanted and not light):
                member.loaded = member.loaded.difference(unwanted)
                member.failed = {key: error for key, error in member.failed.items() if key in self.wanted}
                member.calls[light] = LoadData(member.index, member.incarnation, key, unwanted)
                self.actions.append(member.calls[light])
        if member.state != "up" and False not in member.calls:
            member.state, member.problem = "up", ""

    def _settle(self, now: float) -> None:
        members = self.members
        if self._starting:
            missing = tuple(member.index for member in members if member.state != "up")
            if not missing or now >= self._start_by or any(member.problem for member in members):
                self._starting, self._start_by = False, math.inf
                self._survey_at = now + SURVEY_EVERY if self._balanced and not missing else math.inf
                self.actions.append(WaitEnded(None, not missing, missing))
        alarms = [self._start_by, self._survey_at, *self._retries.values()]
        for key, wait in list(self._waits.items()):
            if self._is_over(key, wait, now):
                del self._waits[key]
                missing = tuple(member.index for member in members if key not in member.loaded)
                self.actions.append(WaitEnded(key, wait.ready, missing))
            else:
                alarms.append(min(wait.deadline, now + LOOK_EVERY if wait.ready else math.inf))
        self.next_tick = min(alarms)

    def _is_over(self, key: int, wait: _Wait, now: float) -> bool:
        has = [member.index for member in self.members if key in member.loaded]
        coming = [
            m for m in self.members if m.state != "dead" and key not in m.loaded and key not in m.failed
        ]
        if any(key in member.failed for member in self.members):
            return True
        if not wait.enough(has):
            wait.ready = False
            lost = len(has) + len(coming) < len(self.members)
            return now >= wait.deadline or (lost and not wait.enough(has + [m.index for m in coming]))
        if not wait.ready:
            grace = max(MIN_LOAD_GRACE, 2 * (now - wait.began)) if wait.grace is None else wait.grace
            wait.ready, wait.deadline = True, now + grace
        if now >= wait.deadline:
            for member in coming:
                member.silent = member.running
        return now >= wait.deadline or all(m.silent or self._is_stuck(m.index, now) for m in coming)
