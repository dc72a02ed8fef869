"""Keeps a cluster's workers running, connected and loaded with the data that is wanted.

    starting ──> up ──its process dies, hangs or is moved──> restarting ──> up, and so on
        └────────┴────its process dies with no restart left────────┴──> dead

A process that dies before its worker is up leads to "restarting" too.

On the way to "up", a worker's process is spawned, then connected, and then given each shard in turn. It stays "up"
while it loads later shards or reconnects. The supervisor has no script for those steps. After each event it compares
what a worker has with what is wanted, and asks for the next thing that is missing. So a start, a restart, a lost link
and new data all take one path, in whatever order they come.

Each process that a worker has is an *incarnation*. Actions and their answers carry its number, so late news of an
earlier process is ignored.

Callers wait for the start, and for data to be loaded. The start needs every worker. A load needs only enough of them
for a job, and gives the rest a grace period, so that a hung worker cannot block it. All times are in seconds.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, get_args

from ..errors import summary
from ..records.events import EventKind
from .broadcast import IN_FRAME

WorkerState = Literal["starting", "up", "restarting", "dead"]
# A worker loads one thing of each kind at a time, so something small, such as a function, never waits behind a shard.
LoadKind = Literal["small", "shard"]
Sufficiency = Callable[[Collection[int]], bool]  # says whether these workers alone could finish a job

RESPAWN_DELAY = 0.5  # before another process is spawned, if the last one never came up
RECONNECT_DELAY = 1.0  # before another attempt to connect to a running process
REBALANCE_INTERVAL = 1.0  # between looks at the nodes, for one that should get a worker
NO_ROOM_SECONDS = 3.0  # for which a process may be pending on a full Ray, before it counts as having no room
MAX_CRASHES = 3  # deaths in a row while loading one shard, after which a worker does without it
CRASHED_LOADING = f"its process died {MAX_CRASHES} times while loading it, perhaps for want of memory"
MIN_LOAD_GRACE = 3.0  # the least that a load waits for the other workers, once enough have their shards
STUCK_POLL_INTERVAL = 0.05  # between looks, during that grace, at whether those workers are all stuck


class WorkerStatus(NamedTuple):
    """What the dispatcher knows of a worker."""

    worker: int
    link: int = 0  # a new number for each connection, or 0 for none
    source: int = IN_FRAME  # how it can be given an argument: see broadcast.py
    node: str = ""  # its node's address
    loaded: frozenset[int] = frozenset()  # the keys of the data that it holds
    failed: Mapping[int, BaseException | str] = {}  # by key: why it could not load that data
    dead: bool = False  # whether it will never come back
    dismissed: bool = False  # whether we have just killed it ourselves, so that no task is to blame

    def serves(self, key: int) -> bool:
        return bool(self.link) and key in self.loaded


class SpawnWorker(NamedTuple):
    """Asks for a new process. The answer is `spawned`, and `died` whenever it ends."""

    worker: int
    incarnation: int


class ConnectWorker(NamedTuple):
    """Asks for a link to a running process. The answer is `connected` or `unreachable`."""

    worker: int
    incarnation: int


class LoadData(NamedTuple):
    """Has a worker drop the `unwanted` keys, and then load `key` if there is one. The answer is `loaded`."""

    worker: int
    incarnation: int
    key: int | None
    unwanted: tuple[int, ...]


class KillWorker(NamedTuple):
    """Ends the process, if it still runs, and its link. There is no answer."""

    worker: int
    incarnation: int


class ListNodes(NamedTuple):
    """Asks which nodes could take a worker. The answer is `surveyed`."""


class WaitEnded(NamedTuple):
    """A caller's wait is over."""

    key: int | None  # of the data that it waited for, or None for the cluster's start
    enough: bool  # whether enough workers are ready
    missing: tuple[int, ...]  # the workers that are not


class WorkerNews(NamedTuple):
    """Something that users are to hear of, as an `Event`."""

    kind: EventKind
    worker: int
    pid: int  # or 0, if the process had not started
    node: str
    cause: str = ""
    keys: tuple[int, ...] = ()  # of the data that it concerns


SupervisorAction = SpawnWorker | ConnectWorker | LoadData | KillWorker | ListNodes | WaitEnded


@dataclass(eq=False)
class SupervisedWorker:
    """One of the cluster's workers, through all of its incarnations."""

    index: int
    incarnations_left: int  # the present one, and one for each restart that it may still have
    incarnation: int = 0
    state: WorkerState = "starting"
    pid: int = 0
    node: str = ""  # its node's address
    node_id: str = ""  # Ray's name for that node
    problem: str = ""  # what last went wrong with it, for error messages, until it recovers
    running: bool = False  # whether this incarnation's process has started
    connecting: bool = False  # whether a `ConnectWorker` is unanswered
    link: int = 0  # this and the next three are as in `WorkerStatus`
    source: int = IN_FRAME
    loaded: frozenset[int] = frozenset()
    failed: Mapping[int, BaseException | str] = field(default_factory=dict)
    # Its unanswered loads. There is at most one of each kind, so nothing piles up for a paused worker.
    loads: dict[LoadKind, LoadData] = field(default_factory=dict)
    crashes: Counter[int] = field(default_factory=Counter)  # by key: its deaths in a row while loading that
    restarts: int = 0  # how many of its processes have died or been replaced, and been followed by another
    last_exit: str | None = None  # why the last of those ended
    lost: frozenset[int] = frozenset()  # the keys of the shards that it has had, and has not got back
    asked_at: float = 0.0  # when this incarnation's process was asked for
    has_no_room: bool = False  # whether that is pending, because Ray is full
    unresponsive: bool = False  # it let a whole grace pass, so no load waits for it until it answers one


@dataclass
class _LoadWait:
    """A caller's wait for the workers to load one key."""

    enough: Sufficiency
    began: float
    deadline: float  # the caller's at first, and the end of the grace once it is `ready`
    grace: float | None  # None means twice the time that it took to be ready, and at least `MIN_LOAD_GRACE`
    ready: bool = False  # whether enough workers have loaded it


class Supervisor:
    """Each public method is an event. What is to be done gathers in `actions`, and `tick` is due at `next_tick`.

    It tells the dispatcher of each change in a worker through `notify`, and asks it whether a worker `is_stuck`.
    """

    def __init__(
        self,
        n: int,
        restarts: int,
        notify: Callable[[WorkerStatus, float], None],
        is_stuck: Callable[[int, float], bool],
    ) -> None:
        self.actions: list[SupervisorAction] = []
        self.news: list[WorkerNews] = []
        self.members = [SupervisedWorker(index, 1 + restarts) for index in range(n)]
        self.wanted: dict[int, LoadKind] = {}  # the keys that every worker should hold, the oldest first
        self.next_tick = math.inf
        self._notify, self._is_stuck = notify, is_stuck
        self._waits: dict[int, _LoadWait] = {}  # by key
        self._retry_at: dict[int, float] = {}  # by worker: when to spawn it or connect to it again
        self._start_deadline: float | None = None  # None unless a caller is waiting for the start
        self._rebalances = restarts > 0  # a move is a restart, though one that is not counted
        self._rebalance_at = math.inf
        # By node: how many workers were killed so as to move there. It bounds the moves to a node that takes none.
        self._moves: Counter[str] = Counter()
        self._last_link = 0

    # Events from callers

    def start(self, seconds: float, now: float) -> None:
        """Spawns the workers. The wait ends when all are up, when one has a problem, or after `seconds`."""
        self._start_deadline = now + seconds
        for member in self.members:
            self._spawn(member, now)
        self._update_waits(now)

    def want(
        self, key: int, enough: Sufficiency | None, seconds: float, now: float, grace: float | None = None
    ) -> None:
        """Has every worker load this key, and waits up to `seconds` for `enough` of them.

        Without `enough`, the data is small and nobody waits for it. A hung worker gets it whenever it wakes.
        """
        self.wanted[key] = "shard" if enough else "small"
        if enough:
            self._waits[key] = _LoadWait(enough, now, now + seconds, grace)
        self._reconcile_all(now)

    def drop(self, key: int, now: float) -> None:
        """The key is no longer wanted. A shard is freed at once, and something small with each worker's next load."""
        if self._waits.pop(key, None):
            self.actions.append(WaitEnded(key, False, ()))
        if self.wanted.pop(key, None) == "shard":
            self._reconcile_all(now)

    # News of workers and nodes

    def spawned(self, worker: int, incarnation: int, pid: int, node: str, node_id: str, now: float) -> None:
        if member := self._current(worker, incarnation):
            member.pid, member.node, member.node_id, member.running = pid, node, node_id, True
            member.has_no_room = False
            self._tell("replaced" if incarnation else "started", member)
            self._changed(member, now)

    def connected(self, worker: int, incarnation: int, source: int, now: float) -> None:
        if member := self._current(worker, incarnation):
            self._last_link += 1
            member.link, member.source, member.connecting, member.problem = self._last_link, source, False, ""
            self._changed(member, now)

    def unreachable(self, worker: int, incarnation: int, problem: str, now: float) -> None:
        if member := self._current(worker, incarnation):
            member.problem, member.connecting, self._retry_at[worker] = problem, False, now + RECONNECT_DELAY
            self._changed(member, now)

    def unlinked(self, worker: int, now: float) -> None:
        """The link is lost. The process may be alive and still hold its data, so only the link is made again."""
        if (member := self.members[worker]).link:
            member.link = 0
            self._changed(member, now)

    def loaded(self, load: LoadData, error: BaseException | None, now: float) -> None:
        if member := self._current(load.worker, load.incarnation):
            member.loads = {kind: other for kind, other in member.loads.items() if other is not load}
            member.unresponsive = False
            if load.key is not None:
                del member.crashes[load.key]
                if error is None:
                    member.loaded |= {load.key}
                    if load.key in member.lost and not (member.lost - member.loaded) & self.wanted.keys():
                        self._tell("copy_restored", member, keys=member.lost)
                        member.lost = frozenset()
                else:
                    member.failed = {**member.failed, load.key: error}
                    if load.key in member.lost:
                        member.lost -= {load.key}
                        self._tell(
                            "copy_lost", member, f"loading it again raised {summary(error)}", [load.key]
                        )
            self._changed(member, now)

    def died(
        self, worker: int, incarnation: int, problem: str, now: float, *, for_good: bool = False
    ) -> None:
        if member := self._current(worker, incarnation):
            member.incarnations_left = 0 if for_good else member.incarnations_left - 1
            member.problem = problem
            if (load := member.loads.get("shard")) and load.key in self.wanted:
                member.crashes[load.key] += 1
            self._count_death(member)
            self._end_incarnation(member, now, dismissed=False)

    def replace(self, worker: int, now: float) -> None:
        """The worker is hung in a user's function. Without a restart left it stays, since it may yet return."""
        if (member := self.members[worker]).running and member.incarnations_left > 1:
            member.incarnations_left -= 1
            member.problem = "it was replaced, since it did not return from a function that had been stopped"
            self._count_death(member)
            self._end_incarnation(member, now, dismissed=True)

    def replace_if_needed(
        self, abandoned: Collection[int], hung: Collection[int], needs: Sequence[Sufficiency], now: float
    ) -> None:
        """Replaces those of the `abandoned` workers that a job, or a load that is slow, cannot end without.

        The `hung` workers are left out one at a time, for as long as the rest would do. Those that may not be replaced
        are tried first, and then those with the fewest restarts left. A worker that is restarting counts as available.
        """
        needs = [*needs, *(partial(self._could_load, key) for key in self._slow_loads(now))]
        available = {member.index for member in self.members if member.state != "dead"}
        linked = [self.members[worker] for worker in hung if self.members[worker].link]
        linked.sort(key=lambda member: member.incarnations_left if member.index in abandoned else 0)
        needed = []
        for member in linked:
            if all(enough(available - {member.index}) for enough in needs):
                available.remove(member.index)
            elif member.index in abandoned:
                needed.append(member.index)
        for worker in needed:
            self.replace(worker, now)

    def surveyed(self, nodes: Sequence[str], now: float, room: float = math.inf) -> None:
        """Takes the ids of the nodes that may have workers, and moves one worker if they are spread unevenly.

        Otherwise each lost host would leave more of them on the others, until one held more than n−k. A worker is
        moved by killing it, since it restarts on the emptiest node. Those on nodes that should have none go first,
        and none goes while another is restarting. `room` is how many workers fit in Ray, with those that run.
        """
        self._rebalance_at = now + REBALANCE_INTERVAL
        if sum(member.running for member in self.members) >= room:
            for member in self.members:
                pending = member.state != "dead" and not member.running and member.index not in self._retry_at
                if pending and not member.has_no_room and now >= member.asked_at + NO_ROOM_SECONDS:
                    member.has_no_room = True
                    self._tell("no_room", member)
        up = [member for member in self.members if member.state == "up"]
        targets = [node for node in nodes if self._moves[node] < len(up)]
        if targets and all(member.state != "restarting" for member in self.members):
            counts, allowed = Counter(member.node_id for member in up), set(nodes)
            emptiest = min(targets, key=lambda node: counts[node])
            mover = max(up, key=lambda m: (m.node_id not in allowed, counts[m.node_id], m.index))
            if mover.node_id not in allowed or counts[mover.node_id] - counts[emptiest] > 1:
                self._moves[emptiest] += 1
                self._tell("moved", mover)
                self._end_incarnation(mover, now, dismissed=True)
        self._update_waits(now)

    def tick(self, now: float) -> None:
        for worker in [worker for worker, due in self._retry_at.items() if due <= now]:
            del self._retry_at[worker]
            member = self.members[worker]
            self._reconcile(member) if member.running else self._spawn(member, now)
        if now >= self._rebalance_at:
            self._rebalance_at = math.inf  # until the answer comes
            self.actions.append(ListNodes())
        self._update_waits(now)

    def is_current(self, worker: int, incarnation: int) -> bool:
        """Whether news of this incarnation still counts. This is a query, and changes nothing."""
        return self._current(worker, incarnation) is not None

    # Workers

    def _current(self, worker: int, incarnation: int) -> SupervisedWorker | None:
        member = self.members[worker]
        return member if member.incarnation == incarnation and member.state != "dead" else None

    def _tell(
        self, kind: EventKind, member: SupervisedWorker, cause: str = "", keys: Collection[int] = ()
    ) -> None:
        pid, node = (member.pid, member.node) if member.running else (0, "")
        self.news.append(WorkerNews(kind, member.index, pid, node, cause, tuple(sorted(keys))))

    def _count_death(self, member: SupervisedWorker) -> None:
        member.last_exit = member.problem
        member.restarts += member.incarnations_left > 0
        final = "" if member.incarnations_left else ". It has no restart left"
        self._tell("died", member, member.problem + final)
        if shards := {key for key in member.loaded if self.wanted.get(key) == "shard"}:
            member.lost |= shards
            self._tell("copy_lost", member, keys=shards)

    def _spawn(self, member: SupervisedWorker, now: float) -> None:
        member.asked_at = now
        self.actions.append(SpawnWorker(member.index, member.incarnation))

    def _end_incarnation(self, member: SupervisedWorker, now: float, dismissed: bool) -> None:
        """Kills the process and, if a restart is left, spawns the next.

        If this one never came up, the next waits a little, or a passing fault would use up every restart at once.
        """
        self.actions.append(KillWorker(member.index, member.incarnation))
        was_up, member.state = member.state == "up", "restarting" if member.incarnations_left else "dead"
        member.incarnation += 1
        member.running = member.connecting = member.unresponsive = False
        member.link, member.loaded, member.loads = 0, frozenset(), {}
        member.failed = {key: CRASHED_LOADING for key in self.wanted if member.crashes[key] >= MAX_CRASHES}
        self._retry_at.pop(member.index, None)
        if member.incarnations_left and was_up:
            self._spawn(member, now)
        elif member.incarnations_left:
            self._retry_at[member.index] = now + RESPAWN_DELAY
        self._changed(member, now, dismissed)

    def _changed(self, m: SupervisedWorker, now: float, dismissed: bool = False) -> None:
        """Every event that changes a worker ends here."""
        self._reconcile(m)
        dead = m.state == "dead"
        status = WorkerStatus(m.index, m.link, m.source, m.node, m.loaded, m.failed, dead, dismissed)
        self._notify(status, now)
        self._update_waits(now)

    def _reconcile_all(self, now: float) -> None:
        for member in self.members:
            self._reconcile(member)
        self._update_waits(now)

    def _reconcile(self, member: SupervisedWorker) -> None:
        """Takes the next step towards a worker that is linked and holds just what is wanted."""
        if not member.running:
            return
        if not member.link:
            if not member.connecting and member.index not in self._retry_at:
                member.connecting = True
                self.actions.append(ConnectWorker(member.index, member.incarnation))
            return
        for kind in get_args(LoadKind):
            if kind in member.loads:
                continue
            tried = member.loaded.union(member.failed)
            key = next((key for key in self.wanted if self.wanted[key] == kind and key not in tried), None)
            unwanted = tuple(tried.difference(self.wanted))
            if key is not None or (unwanted and kind == "shard"):
                member.loaded = member.loaded.difference(unwanted)
                member.failed = {key: error for key, error in member.failed.items() if key in self.wanted}
                member.loads[kind] = LoadData(member.index, member.incarnation, key, unwanted)
                self.actions.append(member.loads[kind])
        if "shard" not in member.loads:
            member.state, member.problem = "up", ""

    # Callers' waits

    def _slow_loads(self, now: float) -> list[int]:
        """A worker can usually load while its function hangs, so a load is given a little time to show that."""
        return [key for key, wait in self._waits.items() if now >= wait.began + MIN_LOAD_GRACE]

    def _could_load(self, key: int, workers: Collection[int]) -> bool:
        """Whether the wait for this key would end well if these workers loaded it, besides those that have."""
        return self._waits[key].enough(
            [m.index for m in self.members if m.index in workers or key in m.loaded]
        )

    def _update_waits(self, now: float) -> None:
        """Ends each wait that is over, and sets `next_tick`."""
        members, timers = self.members, [*self._retry_at.values()]
        if self._start_deadline is not None:
            missing = tuple(member.index for member in members if member.state != "up")
            if not missing or now >= self._start_deadline or any(member.problem for member in members):
                self._start_deadline = None
                if self._rebalances and not missing:
                    self._rebalance_at = now + REBALANCE_INTERVAL
                self.actions.append(WaitEnded(None, not missing, missing))
            else:
                timers.append(self._start_deadline)
        for key, wait in list(self._waits.items()):
            if self._is_over(key, wait, now):
                del self._waits[key]
                missing = tuple(member.index for member in members if key not in member.loaded)
                if not wait.ready and now < wait.deadline:  # The others were only not waited for.
                    missing = tuple(
                        i for i in missing if members[i].state == "dead" or key in members[i].failed
                    )
                self.actions.append(WaitEnded(key, wait.ready, missing))
            else:
                timers.append(min(wait.deadline, now + STUCK_POLL_INTERVAL if wait.ready else math.inf))
        self.next_tick = min([self._rebalance_at, *timers])

    def _is_over(self, key: int, wait: _LoadWait, now: float) -> bool:
        """Whether the caller should hear now. This also begins the grace, and marks those who let it pass."""
        if any(key in member.failed for member in self.members):
            return True
        holders = [member.index for member in self.members if key in member.loaded]
        coming = [member for member in self.members if member.state != "dead" and key not in member.loaded]
        if not wait.enough(holders):
            wait.ready = False
            possible = holders + [member.index for member in coming]
            return now >= wait.deadline or (len(possible) < len(self.members) and not wait.enough(possible))
        if not wait.ready:
            grace = max(MIN_LOAD_GRACE, 2 * (now - wait.began)) if wait.grace is None else wait.grace
            wait.ready, wait.deadline = True, now + grace
        if now >= wait.deadline:
            for member in coming:
                member.unresponsive = member.running
            return True
        return all(member.unresponsive or self._is_stuck(member.index, now) for member in coming)
