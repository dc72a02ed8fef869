"""The Executor's processes as a state machine, which decides when to start, prepare, reuse and kill each one.

    starting → preparing ⇄ idle ⇄ busy → loser → idle, or killed when its grace period ends
                  ⇅
               excluded

A process is *starting* until Ray has placed it and it has answered. It is then *preparing* while it goes through the
setups. A setup is anything that must be loaded before an item's clock starts: the initializer, or a function's
modules and `per_process` objects. Loading ahead of time keeps a slow import from looking like a straggler. A process
is *idle* only once it has done every setup in use, so any idle process will do for any item, and a new setup sends
the idle ones back to preparing. A process whose setup raised is *excluded* while others can do the work. If none
can, the pool reports `SetupFailed`.

A *busy* process runs one attempt at a batch. It becomes a *loser* when its attempt is no longer wanted, or the setup
that it is loading. Only killing it can stop it, and a replacement is expensive, so a loser first gets a grace period
in which to finish by itself. A process may die in any state.

There are two subpools. Primary processes claim the resources that the user asked for, and run anything. If that
claim includes CPUs, hung originals could hold every CPU and so block their own backups. The pool then also starts
backup processes, which claim no CPU and run only backups. Otherwise all processes are primary.

The pool has no clock and does no I/O, so tests can drive it through any order of events. Each method is told the
time, in seconds, and appends what must be done to `actions`. `scheduler.py` hands out the work, and `loop.py`
carries out the actions on Ray.
"""

import math
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from ..scheduling.timers import Timers

GRACE_SECONDS = 5.0  # A loser gets this long to finish, because a new process costs a second of a core.
SPARES_PER_SLOT = 3  # This bounds the extra processes that backups and losers may add.
MAX_PAST_SETUPS = 64  # So many unused setups are remembered, so that a function can return without loading.
EXTRA_DEATHS = 8  # Starting or a setup fails after more deaths in a row than this plus one for each slot.
ProcessState = Literal["starting", "preparing", "idle", "excluded", "busy", "loser"]


class SpawnProcess(NamedTuple):
    """Start a process, and report with `started` or `died`."""

    worker: int
    backup: bool  # A backup process claims no CPU.
    avoid: str  # A node to keep off if possible, or the empty string.


class PrepareProcess(NamedTuple):
    """Have a process load a setup, and report with `prepared` or `died`."""

    worker: int
    setup: Hashable


class KillProcess(NamedTuple):
    """Kill a process, and report nothing more of it, because its number will be used again."""

    worker: int


class SetupFailed(NamedTuple):
    """No process can load this setup or, if `setup` is None, no process can start."""

    setup: Hashable
    reason: Literal["error", "deaths", "timeout"]
    error: BaseException | None = None  # What the setup raised, or why the last process died.


PoolAction = SpawnProcess | PrepareProcess | KillProcess | SetupFailed


@dataclass(frozen=True)
class ResourceClaims:
    """Which kinds of Ray resource a primary process claims."""

    cpu: bool = False
    other: bool = False  # A GPU, memory or a custom resource, which a backup process claims too.


class _Subpool:
    """The primary or the backup processes, indexed so that no routine event has to scan them."""

    def __init__(self) -> None:
        self.size = 0
        # The numbers of the processes in each state, in the order in which they entered it.
        self.by_state: dict[ProcessState, dict[int, None]] = {state: {} for state in get_args(ProcessState)}
        # The idle processes again, by node. The first node is next in turn, and its last process is next to work.
        self.idle: dict[str, OrderedDict[int, None]] = {}


@dataclass(eq=False)
class PooledProcess:
    worker: int  # The number by which events and actions name it.
    subpool: _Subpool
    state: ProcessState = "starting"
    node: str = ""  # It is known once the process has started.
    setup: Hashable = None  # The setup that it is loading, or that it is excluded for.
    tasks: int = 0  # How many attempts it has finished.


@dataclass(eq=False)
class _Setup:
    timeout: float = math.inf  # The seconds that a process may take to load it.
    users: int = 0  # How many calls of `require_setup` have not been undone.
    ready: set[int] = field(default_factory=set)  # The processes that have loaded it.


class ProcessPool:
    """Keeps enough processes for `slots` batches and their backups. Each is replaced after `max_tasks` attempts."""

    def __init__(
        self, slots: int, start_timeout: float, claims: ResourceClaims, max_tasks: float = math.inf
    ) -> None:
        self.actions: list[PoolAction] = []  # What must be done. The scheduler adds its own, and empties it.
        self.room = math.inf  # How many processes that claim resources fit in Ray. The loop updates it.
        self.nodes = 1  # How many nodes take work. The loop updates it.
        self.slots = slots  # The loop updates it.
        self._start_timeout, self._max_tasks, self._claims = start_timeout, max_tasks, claims
        self._draining: Collection[str] = ()  # The nodes whose processes are killed as soon as they are free.
        self._processes: dict[int, PooledProcess] = {}
        self._primary, self._backup = _Subpool(), _Subpool()
        self._spares = self._backup if claims.cpu else self._primary  # Where processes for backups start.
        # The subpools whose processes claim some resource, and so count against `room`.
        self._claiming = [self._primary] if claims.cpu or claims.other else []
        self._claiming += [self._backup] if claims.other else []
        self._setups: dict[Hashable, _Setup] = {}  # Those that a process must load before it is idle.
        self._past_setups: dict[Hashable, _Setup] = {}  # Those that are no longer in use, the oldest first.
        # The setup that last lost its users stays in use, so that spares are ready for that function's next call.
        self._warm_setup: Hashable = None
        self._deaths: dict[Hashable, int] = {}  # Deaths in a row in each setup, and under None in starting.
        self._deadlines: Timers[int] = Timers()  # When each loser and each preparing process is killed.
        self._start_deadline = math.inf  # When to give up, while originals wait and no primary has started.
        self._peak = 0  # The most originals that have needed a process at once.

    @property
    def next_tick(self) -> float:
        """The time by which `tick` must be called."""
        return min(self._deadlines.first()[0], self._start_deadline)

    @property
    def _max_size(self) -> int:
        return self.slots * (1 + SPARES_PER_SLOT)

    @property
    def placed(self) -> int:
        """How many processes hold resources."""
        return sum(subpool.size - len(subpool.by_state["starting"]) for subpool in self._claiming)

    @property
    def lacks_room(self) -> bool:
        """Whether work waits for a first process, and Ray has no room for one."""
        return self._start_deadline < math.inf and self.room < 1

    def has_idle(self, backup: bool = False) -> bool:
        """Whether a process is free to run an original or, with `backup`, a backup."""
        return bool(self._primary.idle or (backup and self._backup.idle))

    def requires_setup(self, key: Hashable) -> bool:
        return key in self._setups

    def require_setup(self, key: Hashable, timeout: float, now: float) -> None:
        """Makes every process load this setup before it takes more work, until `release_setup` undoes the call."""
        if new := key not in self._setups:
            self._setups[key] = self._past_setups.pop(key, _Setup())
        setup = self._setups[key]
        setup.users, setup.timeout = setup.users + 1, max(timeout, self._start_timeout)
        self._keep_warm(None, now)
        if new and len(setup.ready) < len(self._processes):
            for process in self._in_state("idle"):
                self._advance(process, now)

    def release_setup(self, key: Hashable, now: float) -> None:
        if setup := self._setups.get(key):  # A setup that failed is gone already.
            setup.users -= 1
            if not setup.users:
                self._keep_warm(key, now)

    def started(self, worker: int, node: str, now: float) -> None:
        self._deaths.pop(None, None)
        self._processes[worker].node = node
        self._advance(self._processes[worker], now)

    def prepared(self, worker: int, now: float, error: BaseException | None = None) -> None:
        """A process has finished loading a setup, which raised `error` unless that is None."""
        process = self._processes[worker]
        key = process.setup
        if process.state == "loser":  # The setup went out of use while it was loading.
            self._advance(process, now)
        elif error is None:
            self._setups[key].ready.add(worker)
            self._deaths.pop(key, None)
            self._advance(process, now)
        else:
            self._set_state(process, "excluded")
            loading = any(other.subpool is self._primary for other in self._held_by(key, "preparing"))
            if process.subpool is self._primary and not (loading or self._can_serve(key)):
                self._fail(SetupFailed(key, "error", error), now)

    def take(self, backup: bool = False, avoid: str | None = None) -> PooledProcess | None:
        """Makes an idle process busy, if there is one that is not on the node `avoid`.

        Nodes take turns. Within a node the process that worked last is chosen, because its caches are warm. A
        `backup` prefers a backup process, which leaves the primary ones for originals.
        """
        for idle in (self._backup.idle, self._primary.idle) if backup else (self._primary.idle,):
            for node in idle:
                if node != avoid:
                    idle[node] = idle.pop(node)
                    process = self._processes[next(reversed(idle[node]))]
                    self._set_state(process, "busy")
                    return process
        return None

    def release(self, worker: int, now: float) -> None:
        """A busy process or a loser has finished its attempt."""
        process = self._processes[worker]
        process.tasks += 1
        if process.tasks >= self._max_tasks:
            self._kill(process, now)
        else:
            self._advance(process, now)

    def abandon(self, worker: int, grace: float, now: float) -> None:
        """Makes a process a loser, which is killed unless it finishes within `grace` seconds."""
        self._set_state(self._processes[worker], "loser")
        self._deadlines.set(worker, now + grace)

    def died(self, worker: int, now: float, error: BaseException | None = None) -> None:
        process = self._processes[worker]
        state, key = process.state, process.setup
        self._kill(process, now)
        if state in ("starting", "preparing"):
            self._deaths[key] = self._deaths.get(key, 0) + 1
            if self._deaths[key] > self.slots + EXTRA_DEATHS:
                self._fail(SetupFailed(key, "deaths", error), now)
        elif state == "busy":  # Whatever killed it may have killed idle processes too.
            self.probe_idle(now)

    def probe_idle(self, now: float) -> None:
        """Prepares the idle processes again. A death shows only in a call, and this call costs no item an attempt."""
        for process in self._in_state("idle"):
            self._forget_setups(process)
            self._advance(process, now)

    def dismiss(self, now: float) -> None:
        """Kills every process. New ones start when there is work again."""
        self._peak = 0
        self._keep_warm(None, now)
        for process in list(self._processes.values()):
            self._remove(process)

    def drain(self, nodes: Collection[str], now: float) -> None:
        """These nodes are about to go. Their processes take no more work, so others start in their place."""
        self._draining = nodes
        for process in list(self._processes.values()):
            if (
                process.node in nodes
                and process.state not in ("busy", "loser")
                and process.worker in self._processes
            ):
                self._kill(process, now)

    def spawn_spare(self, avoid: str = "") -> None:
        """Starts a process for backups, if possible not on the node `avoid`, unless the pool is full."""
        if len(self._processes) < self._max_size:
            self._spawn(self._spares, avoid)

    def tick(self, now: float) -> None:
        """Acts on the deadlines that have passed."""
        for worker in self._deadlines.due(now):
            process = self._processes[worker]
            loading = process.state == "preparing"
            self._kill(process, now)
            if loading and not self._can_serve(process.setup):
                self._fail(SetupFailed(process.setup, "timeout"), now)
        if now >= self._start_deadline:
            self._fail(SetupFailed(None, "timeout"), now)

    def scale(self, running: int, originals: int, backups: int, keep_spare: bool, now: float) -> None:
        """Starts processes for the `originals` and `backups` that wait, beside the `running` originals.

        With `keep_spare` the pool holds one process more than originals have needed, so that the first backup does
        not have to wait for one to start.
        """
        primary, spares = self._primary, self._spares
        self._peak = max(self._peak, running + originals)
        if originals or backups:
            if spares is primary:
                self._grow(primary, originals + backups, now)
            else:
                self._grow(primary, originals, now)
                self._grow(spares, backups, now)
            # Losers give up their resources if waiting work needs them, and so do idle backup processes for originals.
            while (originals or self._claims.other) and self._claimed() > self.room:
                idle = self._backup.idle.values() if originals and self._claims.other else ()
                if not self._evict(self._claiming, idle, now):
                    break
        stalled = originals and primary.size == len(primary.by_state["starting"])
        self._start_deadline = min(self._start_deadline, now + self._start_timeout) if stalled else math.inf
        for_originals = self._peak if spares is primary else 0
        lacking = keep_spare and self._peak and spares.size - len(spares.by_state["loser"]) <= for_originals
        if lacking and (not self._claims.other or self._claimed() < self.room):
            self.spawn_spare()

    def _grow(self, subpool: _Subpool, waiting: int, now: float) -> None:
        """Gives each waiting attempt a process. An excluded one counts, since its replacement would fail too."""
        other = self._backup if subpool is self._primary else self._primary
        available = subpool.size - len(subpool.by_state["busy"]) - len(subpool.by_state["loser"])
        for _ in range(waiting - available):
            if len(self._processes) >= self._max_size:
                self._evict([subpool, other], other.idle.values(), now)
            self._spawn(subpool)

    def _evict(self, subpools: list[_Subpool], idle: Iterable[Iterable[int]], now: float) -> bool:
        """Kills the oldest loser of the first subpool that has any, or else one of `idle`. Says whether one died."""
        for workers in *(subpool.by_state["loser"] for subpool in subpools), *idle:
            for worker in workers:
                self._kill(self._processes[worker], now)
                return True
        return False

    def _claimed(self) -> int:
        """How many processes hold resources or are waiting for them."""
        return sum(subpool.size for subpool in self._claiming)

    def _can_serve(self, key: Hashable) -> bool:
        """Whether some process has loaded this setup and may come to run an original."""
        ready = (self._processes[worker] for worker in self._setups[key].ready)
        return any(process.subpool is self._primary and process.state != "excluded" for process in ready)

    def _in_state(self, state: ProcessState) -> list[PooledProcess]:
        workers = *self._primary.by_state[state], *self._backup.by_state[state]
        return [self._processes[worker] for worker in workers]

    def _held_by(self, key: Hashable, state: ProcessState) -> list[PooledProcess]:
        """The processes that are loading this setup, or those that are excluded for it."""
        return [process for process in self._in_state(state) if process.setup == key]

    def _advance(self, process: PooledProcess, now: float) -> None:
        """Gives a free process the next setup that it lacks, or makes it idle if it lacks none."""
        if process.node in self._draining:
            self._remove(process)
            return
        for key, setup in self._setups.items():
            if process.worker not in setup.ready:
                self._set_state(process, "preparing")
                process.setup = key
                self._deadlines.set(process.worker, now + setup.timeout)
                self.actions.append(PrepareProcess(process.worker, key))
                return
        if process.state != "idle":
            self._set_state(process, "idle")

    def _keep_warm(self, key: Hashable, now: float) -> None:
        """Makes this the one setup that stays in use without users, and retires the one before it."""
        before, self._warm_setup = self._warm_setup, key
        if before in self._setups and not self._setups[before].users:
            self._past_setups[before] = self._retire(before, now)
            if len(self._past_setups) > MAX_PAST_SETUPS:
                del self._past_setups[next(iter(self._past_setups))]

    def _retire(self, key: Hashable, now: float) -> _Setup:
        """Takes a setup out of use, so that it no longer keeps any process from other work."""
        setup = self._setups.pop(key)
        self._deaths.pop(key, None)
        # Loading may never end, so a process that is still at it must not count as available.
        for process in self._held_by(key, "preparing"):
            self.abandon(process.worker, GRACE_SECONDS, now)
        for process in self._held_by(key, "excluded"):
            self._advance(process, now)
        return setup

    def _fail(self, failure: SetupFailed, now: float) -> None:
        """Reports a failure and forgets it, so that a later call tries afresh."""
        self.actions.append(failure)
        self._peak, self._start_deadline = 0, math.inf
        if failure.setup is None:
            self._deaths.pop(None, None)
            for process in self._in_state("starting"):
                self._kill(process, now)
        else:
            self._retire(failure.setup, now)

    def _spawn(self, subpool: _Subpool, avoid: str = "") -> None:
        """Starts a process under the lowest free number, so that a log names no more workers than ran at once."""
        worker = next(number for number in range(len(self._processes) + 1) if number not in self._processes)
        self._processes[worker] = PooledProcess(worker, subpool)
        subpool.by_state["starting"][worker] = None
        subpool.size += 1
        self.actions.append(SpawnProcess(worker, subpool is self._backup, avoid))

    def _kill(self, process: PooledProcess, now: float) -> None:
        """Removes a process. If that leaves none to serve a setup, those excluded for it try it again."""
        self._remove(process)
        for key in self._setups:
            if not self._can_serve(key):
                for excluded in self._held_by(key, "excluded"):
                    self._advance(excluded, now)

    def _remove(self, process: PooledProcess) -> None:
        self._set_state(process, "busy")  # A busy process has no deadline and no place among the idle.
        del process.subpool.by_state["busy"][process.worker], self._processes[process.worker]
        process.subpool.size -= 1
        self._forget_setups(process)
        self.actions.append(KillProcess(process.worker))

    def _forget_setups(self, process: PooledProcess) -> None:
        for setup in (*self._setups.values(), *self._past_setups.values()):
            setup.ready.discard(process.worker)

    def _set_state(self, process: PooledProcess, state: ProcessState) -> None:
        """Every transition comes through here, which keeps the subpool's indexes and the deadlines in step."""
        worker, subpool, before = process.worker, process.subpool, process.state
        if before == "idle":
            del subpool.idle[process.node][worker]
            if not subpool.idle[process.node]:
                del subpool.idle[process.node]
        elif before != "busy":
            self._deadlines.clear(worker)
        if state == "idle":
            neighbours = subpool.idle.setdefault(process.node, OrderedDict())
            neighbours[worker] = None
            # A process that has just worked goes next. One that is new, or has just lost a race, goes last.
            neighbours.move_to_end(worker, last=before == "busy")
        del subpool.by_state[before][worker]
        subpool.by_state[state][worker] = None
        process.state = state
