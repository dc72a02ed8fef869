"""The real dispatcher and supervisor, with model workers behind an in-memory channel, on a virtual clock.

`soak(seed, jobs)` throws faults at them in any order, and checks the invariants after every event.
`Script` is for the tests that give a dispatcher each of its events themselves.
"""

import functools
import heapq
import itertools
import math
import random
from collections import Counter, deque

import numpy as np
from msgspec import field

import coded_exec as ce
from coded_exec.codes.layout import adaptive_code, layout
from coded_exec.codes.replicated import ReplicatedParts
from coded_exec.scheduling.adaptive import NO_BASELINE_TIMEOUT
from coded_exec.scheduling.broadcast import IN_FRAME, MASTER
from coded_exec.scheduling.dispatcher import (
    HUNG_AFTER,
    HUNG_POLL_INTERVAL,
    BeginJob,
    CheckAccuracy,
    Dispatcher,
    FinishJob,
    ReplaceIfNeeded,
    ReplaceWorker,
    StopTask,
)
from coded_exec.scheduling.forecast import LatencyHistory
from coded_exec.scheduling.job import JobSpec, Task, is_due
from coded_exec.scheduling.supervisor import (
    ConnectWorker,
    KillWorker,
    ListNodes,
    LoadData,
    SpawnWorker,
    Supervisor,
    WaitEnded,
    WorkerStatus,
)

SHARE = 0.01  # seconds for a worker's share of a job
AMPLE = 4.0  # a timeout that only faults can use up
STOP_TIMEOUT = 2.0  # before a worker that ignores a stop is replaced
HANG = 40.0  # how long a function hangs


class Script:
    """A dispatcher alone, whose every event the test gives. Its workers are linked, and hold the keys 1 and 2.

    Each event returns its actions in words, such as "run 1 on 0" for a task of job 1 to worker 0. `nodes` has a
    letter for each worker, where "m" is the master's node.
    """

    def __init__(self, n, in_flight=1, stop_timeout=math.inf, nodes=None):
        self.dispatcher, self.nodes = Dispatcher(n, in_flight, stop_timeout), nodes or "m" * n
        self.dispatcher.keys.update([1, 2])
        self.now, self._links = 0.0, itertools.count(1)
        self.specs, self.jobs = {}, {}  # by id
        self.tasks = {}  # the last one sent for each job and worker
        self.started = {}  # by worker, the pieces of the task that the last event sent it
        for worker in range(n):
            self.link(worker)

    def at(self, now):
        self.now = now
        return self

    def do(self, event, *arguments):
        self.returned = getattr(self.dispatcher, event)(*arguments, self.now)
        actions, self.dispatcher.actions, self.started = self.dispatcher.actions, [], {}
        self.jobs.update((spec.job_id, job) for spec, job in self.dispatcher.serving.items())
        return [self._note(action) for action in actions]

    def _note(self, action):
        match action:
            case BeginJob(spec):
                return f"begin {spec.job_id}"
            case Task(job=job, worker=worker):
                self.tasks[job.spec.job_id, worker] = action
                self.started[worker] = list(job.code.held[worker][action.first : action.end])
                return f"run {job.spec.job_id} on {worker}"
            case StopTask(task):
                return f"stop {task.job.spec.job_id} on {task.worker}"
            case CheckAccuracy(spec, pieces):
                return f"check {spec.job_id}: {list(pieces)}"
            case FinishJob(spec, job):
                self.jobs[spec.job_id] = job
                return f"{job.outcome} {spec.job_id}"
            case ReplaceWorker(worker):
                return f"replace {worker}"
            case ReplaceIfNeeded(abandoned, hung, needs):
                self.needs = needs
                return f"replace {abandoned} of {hung} if needed"

    def submit(self, code, policy=None, key=1, **options):
        spec = self.specs[len(self.specs) + 1] = JobSpec(key, code, policy or ce.Immediately(), **options)
        return self.do("submit", spec)

    def cancel(self, job):
        return self.do("cancel", self.specs[job], "by the test")

    def judge(self, job, accurate):
        return self.do("judged", self.specs[job], accurate)

    def reply(self, job, worker, count=None, duration=0.0):
        """The task's next `count` pieces, or all that are left."""
        task = self.tasks[job, worker]
        return self.do("pieces", worker, job, task.next, count or task.end - task.next, duration)

    def answer(self, event, job, worker, *arguments):
        """A final reply that has no pieces: "stopped", "failed" or "missed"."""
        return self.do(event, worker, job, self.tasks[job, worker].first, *arguments)

    def link(self, worker, **fields):
        node = self.nodes[worker]
        status = WorkerStatus(worker, next(self._links), MASTER if node == "m" else worker, node, {1, 2})
        return self.do("changed", status._replace(**fields))

    def update(self, worker, **fields):
        return self.do("changed", self.dispatcher.status[worker]._replace(**fields))

    def unlink(self, worker, **fields):
        return self.update(worker, link=0, **fields)

    @property
    def next_tick(self):
        return self.dispatcher.next_tick

    def tick(self, now=None):
        """By default, at the time that the dispatcher asks for."""
        return self.at(self.next_tick if now is None else now).do("tick")

    def attempts(self, job, worker):
        return [(a.start, a.end, a.outcome) for a in self.jobs[job].attempts if a.worker == worker]


class TracedJob(JobSpec):
    """A job's spec, with what the checks of a `World` need to remember of it."""

    begun: float = math.inf
    # Workers that something was wrong with while it was in service.
    troubled: set = field(default_factory=set)
    replies: dict = field(default_factory=dict)
    then: object = None
    poison: int = -1  # a part that kills whoever computes it
    hanging: int = -1  # a part that hangs whoever computes it
    ended: object = None
    abandoned_at: float = math.inf  # when it ended without a result
    blocked_since: float = math.inf  # from when it has needed a worker that could be replaced


class Run:
    """A task as its worker has it."""

    def __init__(self, task, memory):
        self.spec, self.first, self.end, self.hold = task.job.spec, task.first, task.end, task.hold
        self.memory = memory  # where its argument lies, or None if it has its own copy
        self.done = self.sent = 0
        self.stopped, self.hung_at = False, math.inf


class Link:
    """A connection. Each way delivers in order, or not at all."""

    def __init__(self, process):
        self.process, self.open, self.cut = process, True, False
        self.memory = {}
        self.clocks = [0.0, 0.0]
        self.held = []


class Process:
    def __init__(self, worker, incarnation, node):
        self.worker, self.incarnation, self.node = worker, incarnation, node
        self.alive, self.paused = True, 0
        self.keys, self.queue, self.frozen = set(), deque(), []
        self.link = self.current = None


class World:
    def __init__(self, seed, n, nodes=1, in_flight=1, restarts=10**6, noise=1.0, stop_timeout=STOP_TIMEOUT):
        self.random, self.n, self.noise = random.Random(seed), n, noise
        self.now, self.story, self._events, self._order = 0.0, deque(maxlen=300), [], itertools.count()
        self.dispatcher = Dispatcher(n, in_flight, stop_timeout)
        self.supervisor = Supervisor(n, restarts, self.dispatcher.changed, self.dispatcher.is_stuck)
        self.nodes = [f"node {index}" for index in range(nodes)]
        self.processes, self.links, self.memory = {}, {}, {}
        self.codes, self.waiting, self.unfinished = {}, set(), set()
        self.outcomes, self.seen = Counter(), Counter()
        self._keys = itertools.count(1)
        self.waiting.add(None)
        self.supervisor.start(60, 0.0)
        self.run(lambda: not self.waiting)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self, until):
        dispatcher, supervisor, events = self.dispatcher, self.supervisor, self._events
        self.obey()
        ticks = 0
        while not until():
            next_tick = min(dispatcher.next_tick, supervisor.next_tick)
            if events and events[0][0] <= next_tick:
                self.now, _, action, arguments = heapq.heappop(events)
                self.story.append((self.now, action.__name__, arguments))
                action(*arguments)
                ticks = 0
            else:
                ticks += 1
                assert next_tick < 1e6 and ticks < 1000, "nothing more will happen"
                self.now = max(self.now, next_tick)
                self.story.append((self.now, "tick", ()))
                dispatcher.tick(self.now)
                supervisor.tick(self.now)
            self.obey()
            self.check()

    def check(self):
        dispatcher, now = self.dispatcher, self.now
        assert len(dispatcher.serving) <= dispatcher.in_flight
        assert not dispatcher.queue or len(dispatcher.serving) == dispatcher.in_flight, "a place is idle"
        assert max(map(len, dispatcher.sent)) <= dispatcher.in_flight + 1, "a window overflowed"
        assert all(len(waiting) <= dispatcher.in_flight for waiting in dispatcher.unsent.values())
        assert len(dispatcher._deadlines) <= 2 * len(dispatcher.queue) + 1
        assert len(dispatcher.queue) + len(dispatcher.serving) == len(self.unfinished), "a job was lost"
        for spec in self.unfinished:
            assert now <= spec.deadline and now <= spec.begun + spec.timeout, "a job outlived its deadline"
        if self.seen["hangs"]:
            self._check_no_job_waits_for_an_abandoned_function()

    def _check_no_job_waits_for_an_abandoned_function(self):
        replaceable = {
            worker
            for worker, link in self.links.items()
            if (run := link.process.current)
            and self.now > max(run.hung_at, run.spec.abandoned_at) + HUNG_AFTER + 1  # a reply may be 1 s late
            and self.supervisor.members[worker].incarnations_left > 1
        }
        for spec, job in self.dispatcher.serving.items():
            blocked = replaceable and not self._decodes_without(job, replaceable)
            spec.blocked_since = min(spec.blocked_since, self.now) if blocked else math.inf
            assert self.now <= spec.blocked_since + 1.01 * HUNG_POLL_INTERVAL, "it waited for a hung worker"

    def _decodes_without(self, job, workers):
        held = (pieces for worker, pieces in enumerate(job.code.held) if worker not in workers | job.gone)
        pieces = frozenset(itertools.chain(job.pieces, *held))
        return bool(pieces) and decodes(job.code, pieces)

    # What users do

    def load(self, code):
        key = next(self._keys)
        self.codes[key] = code
        self.waiting.add(key)
        self.dispatcher.keys.add(key)
        self.supervisor.want(key, code.decodable_by, 10, self.now)
        return key

    def release(self, key):
        self.codes.pop(key, None)
        self.dispatcher.release(key, self.now)
        self.supervisor.drop(key, self.now)

    def submit(self, spec):
        self.unfinished.add(spec)
        self.dispatcher.submit(spec, self.now)

    def cancel(self, spec):
        self.dispatcher.cancel(spec, "cancelled", self.now)

    # The master's loop

    def obey(self):
        dispatcher, supervisor = self.dispatcher, self.supervisor
        while dispatcher.actions or supervisor.actions:
            actions = dispatcher.actions + supervisor.actions
            dispatcher.actions, supervisor.actions = [], []
            for action in actions:
                _OBEY[type(action)](self, action)

    def _begin(self, action):
        spec = action.spec
        spec.begun = self.now
        spec.troubled = {worker for worker in range(self.n) if not self._is_well(worker, spec.key)}
        if spec.argument:
            self.memory[spec.argument.slot] = spec.job_id

    def _is_well(self, worker, key):
        link = self.links.get(worker)
        return (
            link
            and not link.cut
            and link.process.alive
            and not link.process.paused
            and not (link.process.current and link.process.current.hung_at < math.inf)
            and key in link.process.keys
        )

    def _trouble(self, worker):
        for spec in self.dispatcher.serving:
            spec.troubled.add(worker)

    def _send(self, task):
        if link := self.links.get(task.worker):
            relay = task.source >= 0 and self.links.get(task.source)
            assert not relay or relay.process.node == link.process.node, "memory was shared between nodes"
            memory = self.memory if task.source == MASTER else relay.memory if relay else None
            self.seen["copies"] += task.carries or task.source == IN_FRAME
            self.seen["relayed"] += bool(relay) and not task.carries
            self._transmit(link, 0, self.take, link, Run(task, memory), task.carries, relay)

    def _stop(self, action):
        if link := self.links.get(action.task.worker):
            self._transmit(link, 0, self.halt, link, action.task.job.spec, action.task.first)

    def _check(self, action):
        self.after(self.random.random() * SHARE, self.judge, action.spec, self.random.random() < 0.7)

    def judge(self, spec, accurate):
        self.dispatcher.judged(spec, accurate, self.now)

    def _finish(self, action):
        spec, job = action
        assert spec in self.unfinished, "a job ended twice"
        self.unfinished.remove(spec)
        self.outcomes[job.outcome] += 1
        spec.ended, spare = job, spec.code.n - spec.code.k
        spec.abandoned_at = math.inf if job.outcome == "done" else self.now
        if job.outcome == "done":
            assert all(spec.replies.get(piece) == spec.job_id for piece in job.pieces), "another job's reply"
            assert decodes(spec.code, frozenset(job.pieces)), "it ended on a set that does not decode"
            assert spec.poison < 0
        elif (
            job.outcome == "timeout"
            and spec.timeout == AMPLE
            and getattr(job, "_timeout", 0) != NO_BASELINE_TIMEOUT
        ):
            # With nothing to compare its only owner with, a job is meant to wait longer than this.
            assert len(spec.troubled) > tolerance(spec.code) or spec.poison >= 0, (
                "it waited for tolerable faults"
            )
        elif job.outcome == "failed" and job.crashing_piece is None:
            assert len(job.gone) > min(spare, tolerance(spec.code))
        assert all(0 <= attempt.start <= attempt.end for attempt in job.attempts)
        if spec.then:
            self.after(self.random.random() * 1e-4, spec.then)

    def _replace(self, action):
        self.seen["replaced"] += 1
        self.supervisor.replace(action.worker, self.now)

    def _replace_if_needed(self, action):
        oldest = {worker: window[0] for worker, window in enumerate(self.dispatcher.sent) if window}
        stopped = {worker for worker, task in oldest.items() if not task.live}
        jobs, before = list(self.dispatcher.serving.values()), len(self.supervisor.actions)
        needed = self.waiting or not all(self._decodes_without(job, stopped) for job in jobs)
        self.supervisor.replace_if_needed(*action, self.now)
        for kill in self.supervisor.actions[before:]:
            if isinstance(kill, KillWorker):
                self.seen["replaced early"] += 1
                spec = oldest[kill.worker].job.spec
                assert spec.runs_user_code and self.now >= spec.abandoned_at + HUNG_AFTER, "replaced too soon"
                assert needed, "a worker was replaced that nothing needed"

    def _spawn(self, action):
        self.after(0.1 + self.random.random() * 0.3, self.spawned, *action)

    def spawned(self, worker, incarnation):
        load = Counter(p.node for p in self.processes.values() if p.alive)
        self.processes[worker] = process = Process(
            worker, incarnation, min(self.nodes, key=lambda node: load[node])
        )
        self.supervisor.spawned(worker, incarnation, 1, process.node, process.node, self.now)

    def _connect(self, action):
        self._call(action, self.connect)

    def connect(self, process, action):
        process.link, process.current = Link(process), None
        process.queue.clear()
        if self.supervisor.is_current(*action):
            self.links[process.worker] = process.link
            self.supervisor.connected(
                *action, MASTER if process.node == self.nodes[0] else process.worker, self.now
            )

    def _load(self, action):
        self._call(action, self.hold)

    def hold(self, process, action):
        process.keys = process.keys.difference(action.unwanted) | {action.key} - {None}
        self.after(0.001, self.loaded, action)

    def loaded(self, action):
        self.supervisor.loaded(action, None, self.now)

    def _call(self, action, step):
        if (process := self.processes.get(action.worker)) and process.incarnation == action.incarnation:
            self.after(self.random.random() * 0.02, self.on, process, step, process, action)

    def _kill(self, action):
        self._trouble(action.worker)
        if (process := self.processes.get(action.worker)) and process.incarnation == action.incarnation:
            process.alive = False
        if link := self.links.pop(action.worker, None):
            link.open = False

    def _survey(self, action):
        self.after(0.001, self.surveyed)

    def surveyed(self):
        self.supervisor.surveyed(self.nodes, self.now)

    def _settled(self, action):
        self.waiting.remove(action.key)

    # The channel

    def _transmit(self, link, way, action, *arguments):
        late = 0.05 if self.random.random() < 0.002 * self.noise else 0
        link.clocks[way] = max(
            link.clocks[way], self.now + 1e-4 * (1 + self.noise * self.random.random()) + late
        )
        heapq.heappush(
            self._events, (link.clocks[way], next(self._order), self.arrive, (link, way, action, arguments))
        )

    def arrive(self, link, way, action, arguments):
        if link.cut:
            link.held.append((link, way, action, arguments))
        elif link.open and way:
            action(link.process.worker, *arguments, self.now)
        elif link.open:
            self.on(link.process, action, *arguments)

    def pieces(self, worker, spec, first, values, duration, now):
        if task := self.dispatcher.pieces(worker, spec.job_id, first, len(values), duration, now):
            task.job.spec.replies.update(zip(spec.code.held[worker][first:], values, strict=False))

    # A worker

    def on(self, process, action, *arguments):
        if process.paused:
            process.frozen.append((action, arguments))
        elif process.alive:
            action(*arguments)

    def take(self, link, run, carries, relay):
        job_id = run.spec.job_id
        if carries:
            link.memory[run.spec.argument.slot] = job_id
            self._transmit(link, 1, self.dispatcher.relayed, job_id)
        elif relay and not relay.process.alive:
            self._transmit(link, 1, self.dispatcher.missed, job_id, run.first)
            return
        link.process.queue.append(run)
        assert len(link.process.queue) <= self.dispatcher.window, "a worker has a backlog"
        self._next(link)

    def halt(self, link, spec, first):
        process = link.process
        for run in [process.current, *process.queue]:
            if run and (run.spec, run.first) == (spec, first):
                run.stopped = True
                if run is not process.current:
                    process.queue.remove(run)
                elif spec.runs_user_code:  # a user's function cannot be interrupted
                    return
                else:
                    process.current = None
                self._transmit(link, 1, self.dispatcher.stopped, spec.job_id, first)
                self._next(link)
                return

    def _next(self, link):
        process = link.process
        if process.current is None and process.queue:
            process.current = run = process.queue.popleft()
            run.began = run.replied = self.now
            run.values = []
            self._compute(link, run)

    def _compute(self, link, run):
        luck = 1 + self.noise * self.random.expovariate(2) + 0.02 * self.random.random()
        seconds = SHARE * run.spec.code.piece_size * luck
        if run.spec.code.held[link.process.worker][run.first + run.done] == run.spec.hanging:
            seconds, run.hung_at = HANG, self.now
            self.seen["hangs"] += 1
            self._trouble(link.process.worker)
        self.after(seconds, self.on, link.process, self.computed, link, run)

    def computed(self, link, run):
        process, spec = link.process, run.spec
        if process.current is not run:
            return
        if spec.code.held[process.worker][run.first + run.done] == spec.poison:
            self.kill(process.worker)
            return
        read = spec.job_id if run.memory is None else run.memory.get(spec.argument.slot)
        assert read == spec.job_id or not link.open, "a slot was written while a task was reading it"
        run.values.append(read)
        run.done += 1
        total = run.end - run.first
        if run.sent or is_due(self.now - run.began, run.done, total, run.hold):
            self._transmit(
                link, 1, self.pieces, spec, run.first + run.sent, run.values, self.now - run.replied
            )
            run.sent, run.values, run.replied = run.done, [], self.now
        if run.done < total and not run.stopped:
            self._compute(link, run)
            return
        if run.done < total:
            self._transmit(link, 1, self.dispatcher.stopped, spec.job_id, run.first)
        process.current = None
        self._next(link)

    # Faults

    def kill(self, worker):
        if (process := self.processes.get(worker)) and process.alive:
            process.alive = False
            self._trouble(worker)
            self.seen["kills"] += 1
            self.after(self.random.random() * 0.01, self.unlink, process.link)
            self.after(self.random.random() * 0.01, self.died, process)

    def died(self, process):
        self.supervisor.died(process.worker, process.incarnation, "killed", self.now)

    def unlink(self, link):
        if link and link.open:
            link.open = False
            if self.links.get(worker := link.process.worker) is link:
                del self.links[worker]
                self._trouble(worker)
                self.supervisor.unlinked(worker, self.now)

    def pause(self, worker, seconds):
        if process := self.processes.get(worker):
            process.paused += 1
            self._trouble(worker)
            self.after(seconds, self.resume, process)

    def resume(self, process):
        process.paused -= 1
        frozen, process.frozen = process.frozen, []
        for action, arguments in frozen:
            self.on(process, action, *arguments)

    def partition(self, node, seconds):
        for link in self.links.values():
            if link.process.node == node and not link.cut:
                link.cut = True
                self._trouble(link.process.worker)
                self.after(seconds, self.heal if seconds < 1 else self.unlink, link)

    def heal(self, link):
        link.cut = False
        held, link.held = link.held, []
        for message in held:
            self.arrive(*message)


_OBEY = {
    BeginJob: World._begin,
    Task: World._send,
    StopTask: World._stop,
    CheckAccuracy: World._check,
    FinishJob: World._finish,
    ReplaceWorker: World._replace,
    ReplaceIfNeeded: World._replace_if_needed,
    SpawnWorker: World._spawn,
    ConnectWorker: World._connect,
    LoadData: World._load,
    KillWorker: World._kill,
    ListNodes: World._survey,
    WaitEnded: World._settled,
}


@functools.lru_cache(100_000)
def decodes(code, pieces):
    """By the rank of the generator, which the scheduler never sees."""
    if isinstance(code, ReplicatedParts):
        return pieces == set(range(code.parts))
    return np.linalg.matrix_rank(_generator(code)[sorted(pieces)]) == code.blocks


@functools.cache
def _generator(code):
    return np.kron(np.eye(code.stripes), code.rows())


@functools.cache
def tolerance(code):
    """The most workers that may always be lost."""
    for lost in range(1, code.n + 1):
        for left in itertools.combinations(code.held, code.n - lost):
            if not (pieces := frozenset(itertools.chain(*left))) or not decodes(code, pieces):
                return lost - 1


@functools.cache
def _code(kind, n, k):
    if kind == "sum":
        return ReplicatedParts(n, k, parts=[1, n + 1, 2 * n][k % 3], hosts=("",) * n)
    if kind in ("large", "striped"):
        return adaptive_code(None if kind == "large" else "sparse", n, n - k)
    return layout(None, n, k, 2) if kind == "chunks" else layout(kind, n, k)


def soak(seed, jobs):
    """Returns the world, once that many jobs have ended and it has recovered from every fault."""
    luck = random.Random(seed)
    n = luck.randint(1, 6)
    nodes, in_flight, restarts = luck.randint(1, 3), luck.choice([1, 1, 2, 5]), luck.choice([10**6] * 9 + [1])
    hangs = (
        seed % 4 == 0
    )  # Functions hang for a long time in these worlds, and the general limit is long too.
    world = World(seed, n, nodes, in_flight, restarts, stop_timeout=HANG / 2 if hangs else STOP_TIMEOUT)
    try:
        _soak(world, luck, jobs, hangs)
    except Exception as error:
        story = "\n".join(f"{time:.6f} {name} {_told(arguments)}" for time, name, arguments in world.story)
        raise AssertionError(
            f"{error!r}, at seed {seed} with {jobs} jobs. The last events:\n{story}"
        ) from error
    return world


def _told(value):
    if isinstance(value, tuple):
        return " ".join(map(_told, value))
    if isinstance(value, Link | Process):
        return f"worker {getattr(value, 'process', value).worker}"
    if isinstance(value, Run | TracedJob):
        return f"job {getattr(value, 'spec', value).job_id}"
    return getattr(value, "__name__", str(value))


def _soak(world, luck, jobs, hangs):
    n, left, data = world.n, jobs, []

    def new_data():
        kind = luck.choice(["gaussian", "gaussian", "repetition", "chunks", "sum", "sum", "large", "striped"])
        code = _code(kind, n, luck.randint(1, n))
        policy = luck.choice([ce.Immediately(), ce.After(SHARE), ce.Speculative(minimum=0, fallback=0.1)])
        data.append((world.load(code), code, LatencyHistory() if code.adaptive else policy))

    def fault():
        kind, worker, seconds = luck.random(), luck.randrange(n), luck.choice([0.005, 0.1, 0.1, 0.5, 6])
        if kind < 0.2:
            world.kill(worker)
        elif kind < 0.5:
            world.pause(worker, seconds)
        elif kind < 0.6:
            world.partition(luck.choice(world.nodes), seconds)
        elif kind < 0.65:
            world.unlink(world.links.get(worker))
        elif kind < 0.66 and len(world.nodes) < 3:
            world.nodes.append(f"node {len(world.nodes)}")
        elif kind < 0.8:
            new_data()
        elif len(data) > 1:
            world.release(data[0][0])
            world.after(0.01, data.remove, data[0]) if data[0] not in closing else None
            closing.append(data[0])

    def client():
        nonlocal left
        if not left:
            return
        left -= 1
        key, code, policy = luck.choice(data or closing)
        runs_user_code, short = isinstance(code, ReplicatedParts), luck.random() < 0.1
        spec = TracedJob(key, code, policy, luck.choice(sizes), runs_user_code=runs_user_code, then=client)
        spec.checked = not runs_user_code and luck.random() < 0.3
        if short:
            spec.deadline = world.now + luck.random() * 5 * SHARE
        else:
            spec.timeout = AMPLE
        if runs_user_code and luck.random() < 0.005:
            spec.poison = luck.randrange(code.parts)
        elif runs_user_code and hangs and luck.random() < 0.05:
            spec.hanging = luck.randrange(code.parts)
        world.submit(spec)
        if luck.random() < 0.05:
            world.after(luck.random() * 3 * SHARE, world.cancel, spec)
        if luck.random() < 0.1:
            world.after(luck.random() * 3 * SHARE, fault)

    closing, sizes = [], luck.choice([[8], [10**6], [8, 5000, 10**6]])
    new_data()
    for _ in range(luck.randint(1, 8)):
        world.after(0, client)
    world.run(lambda: world.outcomes.total() == jobs)

    calm = world.now + 15 + HANG * hangs
    world.after(calm - world.now, int)
    world.run(lambda: world.now >= calm)
    dispatcher = world.dispatcher
    assert not any(dispatcher.sent) and not dispatcher.unsent and not world.waiting
    assert len(dispatcher.broadcast.free) == dispatcher.window + 8, "a slot was never freed"
    for member in world.supervisor.members:
        if member.state != "dead" and not member.failed:
            assert member.state == "up" and world.processes[member.index].keys == set(world.codes)
