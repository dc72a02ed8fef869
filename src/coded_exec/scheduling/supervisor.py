"""Keeps a cluster's workers running, connected and loaded with the data that is wanted.

    starting ──> up ──its process dies, hangs or is moved──> restarting ──> up, and so on
        └────────┴────its process dies with no restart left────────┴──> dead

A process that dies before its worker is up leads to "restarting" too. A worker is "retired" before it is first sought,
and whenever it no longer is. membership.py decides that, and when a worker is moved.

On the way to "up", a worker's process is spawned, then connected, and then given each shard in turn. It stays "up"
while it loads later shards or reconnects. The supervisor has no script for those steps. After each event it compares
what a worker has with what is wanted, and asks for the next thing that is missing. So a start, a restart, a lost link
and new data all take one path, in whatever order they come.

Each process that a worker has is an *incarnation*. Actions and their answers carry its number, so late news of an
earlier process is ignored.

Callers wait for data to be loaded. A load needs only enough workers for a job, and gives the rest a grace period, so
that a hung worker cannot block it. All times are in seconds.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, get_args

from ..errors import summary
from ..records.events import EventKind
from .members import LoadData, LoadKind, News, SupervisedWorker, WorkerState, WorkerStatus

Sufficiency = Callable[[Collection[int]], bool]  # says whether these workers alone could finish a job

RESPAWN_DELAY = 0.5  # before another process is spawned, if the last one never came up
RECONNECT_DELAY = 1.0  # before another attempt to connect to a running process
MAX_CRASHES = 3  # deaths in a row while loading one shard, after which a worker does without it
CRASHED_LOADING = f"its process died {MAX_CRASHES} times while loading it, perhaps for want of memory"
MIN_LOAD_GRACE = 3.0  # the least that a load waits for the other workers, once enough have their shards
STUCK_POLL_INTERVAL = 0.05  # between looks, during that grace, at whether those workers are all stuck


class SpawnWorker(NamedTuple):
    """Asks for a new process. The answer is `spawned`, and `died` whenever it ends."""

    worker: int
    incarnation: int


class ConnectWorker(NamedTuple):
    """Asks for a link to a running process. The answer is `connected` or `unreachable`."""

    worker: int
    incarnation: int


class KillWorker(NamedTuple):
    """Ends the process, if it still runs, and its link. There is no answer."""

    worker: int
    incarnation: int


class WaitEnded(NamedTuple):
    """A caller's wait is over."""

    key: int | None  # of the data that it waited for, or None for the cluster's start or a resize
    enough: bool  # whether enough workers are ready
    missing: tuple[int, ...]  # the workers that are not


SupervisorAction = SpawnWorker | ConnectWorker | LoadData | KillWorker | WaitEnded


class _Wanted(NamedTuple):
    kind: LoadKind
    holders: Collection[int] | None  # None stands for every worker, also those that come later.
    movable: bool  # whether the data can be spread over other workers

    def is_for(self, worker: int) -> bool:
        return self.holders is None or worker in self.holders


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
        restarts: int,
        notify: Callable[[WorkerStatus, float], None],
        is_stuck: Callable[[int, float], bool],
    ) -> None:
        self.actions: list[SupervisorAction] = []
        self.news: list[News] = []
        self.members: list[SupervisedWorker] = []
        self.wanted: dict[int, _Wanted] = {}  # by key, the oldest first
        self._restarts = restarts
        self.next_tick = math.inf
        self._notify, self._is_stuck = notify, is_stuck
        self._waits: dict[int, _LoadWait] = {}  # by key
        self._retry_at: dict[int, float] = {}  # by worker: when to spawn it or connect to it again
        self._last_link = 0

    # Events from the membership

    def grow(self, n: int) -> None:
        """Makes sure that there are records of so many workers."""
        self.members += [
            SupervisedWorker(i, 1 + self._restarts, state="retired") for i in range(len(self.members), n)
        ]

    def seek(self, worker: int, now: float) -> None:
        """Starts a worker that is retired."""
        if (member := self.members[worker]).state == "retired":
            member.state, member.incarnations_left, member.problem = "starting", 1 + self._restarts, ""
            self._spawn(member, now)
            self._changed(member, now)

    def retire(self, worker: int, now: float) -> None:
        if (member := self.members[worker]).state != "retired":
            member.incarnations_left, member.lost, member.pid = 0, frozenset(), 0
            self._end_incarnation(member, now, dismissed=True, last_state="retired")

    def move(self, worker: int, now: float) -> None:
        """Kills a worker's process, so that the next starts on another node. That uses up no restart."""
        self._tell("moved", member := self.members[worker])
        self._end_incarnation(member, now, dismissed=True)

    def holds(self, worker: int, movable: bool | None = None) -> bool:
        """Whether the worker should hold any shard, or any of that sort. This is a query, and is for any thread."""
        return any(
            each.kind == "shard" and each.is_for(worker) and movable in (None, each.movable)
            for each in list(self.wanted.values())
        )

    # Events from callers

    def want(
        self,
        key: int,
        enough: Sufficiency | None,
        seconds: float,
        now: float,
        grace: float | None = None,
        holders: Collection[int] | None = None,
        movable: bool = False,
    ) -> None:
        """Has the `holders`, by default all the workers, load this key, and waits up to `seconds` for `enough` of them.

        Without `enough`, the data is small and nobody waits for it. A hung worker gets it whenever it wakes.
        """
        self.wanted[key] = _Wanted("shard" if enough else "small", holders, movable)
        if enough:
            self._waits[key] = _LoadWait(enough, now, now + seconds, grace)
        self._reconcile_all(now)

    def drop(self, key: int, now: float) -> None:
        """The key is no longer wanted. A shard is freed at once, and something small with each worker's next load."""
        if self._waits.pop(key, None):
            self.actions.append(WaitEnded(key, False, ()))
        if (wanted := self.wanted.pop(key, None)) and wanted.kind == "shard":
            self._reconcile_all(now)

    # News of workers

    def spawned(self, worker: int, incarnation: int, pid: int, node: str, node_id: str, now: float) -> None:
        if member := self._current(worker, incarnation):
            kind: EventKind = "replaced" if member.pid else "started"
            member.pid, member.node, member.node_id, member.running = pid, node, node_id, True
            member.has_no_room, member.asked_at = False, None
            self._tell(kind, member)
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
        available = {member.index for member in self.members if not member.is_gone}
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

    def tick(self, now: float) -> None:
        for worker in [worker for worker, due in self._retry_at.items() if due <= now]:
            del self._retry_at[worker]
            member = self.members[worker]
            self._reconcile(member) if member.running else self._spawn(member, now)
        self._update_waits(now)

    def is_current(self, worker: int, incarnation: int) -> bool:
        """Whether news of this incarnation still counts. This is a query, and changes nothing."""
        return self._current(worker, incarnation) is not None

    # Workers

    def _current(self, worker: int, incarnation: int) -> SupervisedWorker | None:
        member = self.members[worker]
        return member if member.incarnation == incarnation and not member.is_gone else None

    def _tell(
        self, kind: EventKind, member: SupervisedWorker, cause: str = "", keys: Collection[int] = ()
    ) -> None:
        pid, node = (member.pid, member.node) if member.running else (0, "")
        self.news.append(News(kind, member.index, pid, node, cause, tuple(sorted(keys))))

    def _count_death(self, member: SupervisedWorker) -> None:
        member.last_exit = member.problem
        member.restarts += member.incarnations_left > 0
        final = "" if member.incarnations_left else ". It has no restart left"
        self._tell("died", member, member.problem + final)
        if shards := {
            key for key in member.loaded if key in self.wanted and self.wanted[key].kind == "shard"
        }:
            member.lost |= shards
            self._tell("copy_lost", member, keys=shards)

    def _spawn(self, member: SupervisedWorker, now: float) -> None:
        member.asked_at = now
        self.actions.append(SpawnWorker(member.index, member.incarnation))

    def _end_incarnation(
        self, member: SupervisedWorker, now: float, dismissed: bool, last_state: WorkerState = "dead"
    ) -> None:
        """Kills the process and, if a restart is left, spawns the next.

        If this one never came up, the next waits a little, or a passing fault would use up every restart at once.
        """
        self.actions.append(KillWorker(member.index, member.incarnation))
        was_up, member.state = member.state == "up", "restarting" if member.incarnations_left else last_state
        member.incarnation += 1
        member.running = member.connecting = member.unresponsive = member.has_no_room = False
        member.asked_at = None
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
        status = WorkerStatus(m.index, m.link, m.source, m.node, m.loaded, m.failed, m.is_gone, dismissed)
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
            its = (
                key for key, each in self.wanted.items() if each.kind == kind and each.is_for(member.index)
            )
            key = next((key for key in its if key not in tried), None)
            unwanted = tuple(tried.difference(self.wanted))
            if key is not None or (unwanted and kind == "shard"):
                member.loaded = member.loaded.difference(unwanted)
                member.failed = {key: error for key, error in member.failed.items() if key in self.wanted}
                member.loads[kind] = LoadData(member.index, member.incarnation, key, unwanted)
                self.actions.append(member.loads[kind])
        if "shard" not in member.loads:
            member.state, member.problem = "up", ""

    # Callers' waits

    def _holders(self, key: int) -> list[SupervisedWorker]:
        return [member for member in self.members if self.wanted[key].is_for(member.index)]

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
        for key, wait in list(self._waits.items()):
            if self._is_over(key, wait, now):
                del self._waits[key]
                missing = tuple(member.index for member in self._holders(key) if key not in member.loaded)
                if not wait.ready and now < wait.deadline:  # The others were only not waited for.
                    missing = tuple(i for i in missing if members[i].is_gone or key in members[i].failed)
                self.actions.append(WaitEnded(key, wait.ready, missing))
            else:
                timers.append(min(wait.deadline, now + STUCK_POLL_INTERVAL if wait.ready else math.inf))
        self.next_tick = min(timers, default=math.inf)

    def _is_over(self, key: int, wait: _LoadWait, now: float) -> bool:
        """Whether the caller should hear now. This also begins the grace, and marks those who let it pass."""
        if any(key in member.failed for member in self.members):
            return True
        asked = self._holders(key)
        holders = [member.index for member in asked if key in member.loaded]
        coming = [member for member in asked if not member.is_gone and key not in member.loaded]
        if not wait.enough(holders):
            wait.ready = False
            possible = holders + [member.index for member in coming]
            return now >= wait.deadline or (len(possible) < len(asked) and not wait.enough(possible))
        if not wait.ready:
            grace = max(MIN_LOAD_GRACE, 2 * (now - wait.began)) if wait.grace is None else wait.grace
            wait.ready, wait.deadline = True, now + grace
        if now >= wait.deadline:
            for member in coming:
                member.unresponsive = member.running
            return True
        return all(m.unresponsive or m.has_no_room or self._is_stuck(m.index, now) for m in coming)
