"""Model workers behind an in-memory channel, and the invariants that are checked after every event."""

import functools
import heapq
import itertools
import math
import random
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
from msgspec import field

from coded_exec.codes.layout import adaptive_code
from coded_exec.codes.replicated import ReplicatedParts
from coded_exec.codes.seating import seated
from coded_exec.scheduling.adaptive import NO_BASELINE_TIMEOUT
from coded_exec.scheduling.broadcast import IN_FRAME, MASTER
from coded_exec.scheduling.chain import AskProgress, FreeValues, ReportBlocked, Route
from coded_exec.scheduling.chain_plan import ARGUMENT
from coded_exec.scheduling.dispatcher import (
    BeginJob,
    CheckAccuracy,
    Dispatcher,
    FinishJob,
)
from coded_exec.scheduling.forecast import LatencyHistory
from coded_exec.scheduling.hangs import HUNG_AFTER, HUNG_POLL_INTERVAL, ReplaceIfNeeded, ReplaceWorker
from coded_exec.scheduling.job import JobSpec, PlacedData, Task, is_due
from coded_exec.scheduling.members import LoadData
from coded_exec.scheduling.membership import ListNodes, Membership, NodeSurvey, Size
from coded_exec.scheduling.placement import FreeLayout, Mover, PrepareLayout
from coded_exec.scheduling.supervisor import (
    ConnectWorker,
    KillWorker,
    SpawnWorker,
    Supervisor,
    WaitEnded,
)
from coded_exec.scheduling.windows import StopTask

from .hubs import ModelHub, ModelNetwork, formula_of, formula_of_total

SHARE = 0.01  # seconds for a worker's share of a job
AMPLE = 4.0  # a timeout that only faults can use up
STOP_TIMEOUT = 2.0  # before a worker that ignores a stop is replaced
HANG = 40.0  # how long a function hangs


class TracedJob(JobSpec):
    """A job's spec, with what the checks of a `World` need to remember of it."""

    begun: float = math.inf
    # Workers that something was wrong with while it was in service.
    troubled: set = field(default_factory=set)
    replies: dict = field(default_factory=dict)
    then: object = None
    poison: int = -1  # a part that kills whoever computes it
    hanging: int = -1  # a part that hangs whoever computes it
    result_size: int = 8  # in bytes
    odd_part: int = -1  # a part whose result has another form than the rest
    total: int | None = None  # the formula of what a chain has brought the master
    ended: object = None
    abandoned_at: float = math.inf  # when it ended without a result
    blocked_since: float = math.inf  # from when it has needed a worker that could be replaced

    def move_to(self, layout):
        super().move_to(layout)
        self.replies, self.policy = {}, LatencyHistory()


class Run:
    """A task as its worker has it."""

    def __init__(self, task, memory):
        self.spec, self.first, self.end, self.hold = task.job.spec, task.first, task.end, task.hold
        self.job_id, self.key, self.code = self.spec.job_id, self.spec.key, self.spec.code
        self.argument, self.keep_from, self.pulled = self.spec.argument, self.spec.keep_from, task.pulled
        self.memory = memory  # where its argument lies, or None if it has its own copy
        self.done = self.sent = 0
        self.stopped, self.hung_at = False, math.inf


class Link:
    """A connection. Each way delivers in order, or not at all."""

    def __init__(self, process):
        self.process, self.open, self.cut = process, True, False
        self.memory, self.hub = {}, None
        self.clocks = [0.0] * 4  # of the tasks' connection and of the hub's, each to the worker and back
        self.held = []


class Process:
    def __init__(self, worker, incarnation, node):
        self.worker, self.incarnation, self.node = worker, incarnation, node
        self.alive, self.paused = True, 0
        self.keys, self.queue, self.frozen = set(), deque(), []
        self.link = self.current = None


class World:
    """`n` is a number of workers, or a pair. With a `capacity`, each node has room for only so many.

    The master is on node 0, which has no workers if the `first_node` is 1.
    """

    def __init__(
        self,
        seed,
        n,
        nodes=1,
        in_flight=1,
        restarts=10**6,
        noise=1.0,
        stop_timeout=STOP_TIMEOUT,
        capacity=math.inf,
        chains=False,
        first_node=0,
    ):
        self.random, self.noise, self.capacity = random.Random(seed), noise, capacity
        self.now, self.story, self._events, self._order = 0.0, deque(maxlen=300), [], itertools.count()
        self.dispatcher = Dispatcher(0, in_flight, stop_timeout, chains)
        self.network = ModelNetwork(self.after, rate=1e8, step=0.002)
        self.hub = ModelHub(
            self.network, "node 0", functools.partial(self.after, 1e-5, self.progress_at_master)
        )
        self.supervisor = Supervisor(restarts, self._changed, self.dispatcher.windows.is_stuck)
        self.mover = Mover(self.supervisor, self.dispatcher, 10)
        self.membership = Membership(self.supervisor, self.mover, heals=restarts > 0)
        self.machines = self.dispatcher, self.supervisor, self.mover, self.membership
        self.nodes, self.draining, self._node_numbers = (
            [f"node {i}" for i in range(first_node, first_node + nodes)],
            set(),
            itertools.count(first_node + nodes),
        )
        self.processes, self.links, self.memory, self.pending = {}, {}, {}, {}
        self.codes, self.waiting, self.unfinished = {}, set(), set()
        self.data = {}  # what can be moved, by its first key
        self.outcomes, self.seen, self.news, self.ends = Counter(), Counter(), [], {}
        self.move_seconds, self.move_error = 0.05, None
        self.relay_pauses = 0  # the chance that a relay stops just as it is chosen
        self._keys = itertools.count(1)
        self.resize(n)
        self.run(lambda: not self.waiting)

    def _changed(self, status, now):
        self.dispatcher.changed(status, now)
        self.membership.changed(now)

    def wait(self, seconds):
        self.after(seconds, int)
        end = self.now + seconds
        self.run(lambda: self.now >= end)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self, until):
        events = self._events
        self.obey()
        ticks = 0
        while not until():
            next_tick = min(machine.next_tick for machine in self.machines)
            if events and events[0][0] <= next_tick:
                self.now, _, action, arguments = heapq.heappop(events)
                if action != self.network.flow:  # which would crowd all else out
                    self.story.append((self.now, action.__name__, arguments))
                action(*arguments)
                ticks = 0
            else:
                ticks += 1
                assert next_tick < 1e6 and ticks < 1000, "nothing more will happen"
                self.now = max(self.now, next_tick)
                self.story.append((self.now, "tick", ()))
                for machine in self.machines:
                    if machine.next_tick <= self.now:
                        machine.tick(self.now)
            self.obey()
            self.check()

    def check(self):
        dispatcher, now = self.dispatcher, self.now
        assert len(dispatcher.serving) <= dispatcher.in_flight
        assert not dispatcher.queue or len(dispatcher.serving) == dispatcher.in_flight, "a place is idle"
        assert max(map(len, dispatcher.windows.sent), default=0) <= dispatcher.in_flight + 1, (
            "a window overflowed"
        )
        assert all(len(waiting) <= dispatcher.in_flight for waiting in dispatcher.windows.unsent.values())
        assert len(dispatcher._deadlines) <= 2 * len(dispatcher.queue) + 1
        assert len(dispatcher.queue) + len(dispatcher.serving) == len(self.unfinished), "a job was lost"
        for spec in self.unfinished:
            assert now <= spec.deadline and now <= spec.begun + spec.timeout, "a job outlived its deadline"
        for spec in dispatcher.serving:
            assert spec.key in self.supervisor.wanted, "a layout was dropped under a job"
        assert dispatcher.chains.keys() <= {spec.job_id for spec in dispatcher.serving}, (
            "a chain outlived its job"
        )
        if self.network.is_walled and dispatcher.network:
            # One late answer reroutes the chain, and behind a firewall the new hop takes seconds to be found blocked.
            for worker in dispatcher.network.silent:
                self._trouble(worker)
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
            blocked = (
                replaceable
                and not self._decodes_without(job, replaceable)
                and self._decodes_without(job, set())
            )
            spec.blocked_since = min(spec.blocked_since, self.now) if blocked else math.inf
            assert self.now <= spec.blocked_since + 1.01 * HUNG_POLL_INTERVAL, "it waited for a hung worker"

    def _decodes_without(self, job, workers):
        held = (pieces for worker, pieces in enumerate(job.code.held) if worker not in workers | job.gone)
        pieces = frozenset(itertools.chain(job.pieces, *held))
        return bool(pieces) and decodes(job.code, pieces)

    # What users do

    def load(self, code, tolerate=None):
        """With `tolerate`, the data follows the placement. Its code must then be seated on the present one."""
        key, movable = next(self._keys), tolerate is not None
        self.codes[key] = code
        self.waiting.add(key)
        self.dispatcher.keys.add(key)
        if movable:
            self.data[key] = data = PlacedData(
                SimpleNamespace(key=key, code=code), self.mover.placement.epoch
            )
            data.tolerate, data.is_followed = tolerate, False
        self.supervisor.want(key, code.decodable_by, 10, self.now, holders=code.workers, movable=movable)
        return key

    def scatter(self, parts, tolerate=1):
        _, workers, hosts = self.mover.placement
        n, bundles = len(workers), self.membership.size.most
        code = ReplicatedParts(n, max(1, n - tolerate), parts=parts, hosts=hosts, bundles=bundles)
        return self.load(seated(code, workers), tolerate)

    def encode(self, tolerate=1):
        return self.load(_striped(self.mover.placement.workers, tolerate), tolerate)

    def release(self, key):
        self.codes.pop(key, None)
        self.data.pop(key, None)
        self.mover.remove(key, self.now)
        self.dispatcher.release(key, self.now)
        self.supervisor.drop(key, self.now)
        self.membership.changed(self.now)

    def resize(self, n, seconds=60):
        size = Size(n, n) if isinstance(n, int) else Size(*n)
        room = self.capacity * len({*self.nodes} - self.draining or [0])
        self.waiting.add(None)
        self.membership.resize(size, min(size.most, max(size.least, room)), seconds, self.now)

    def submit(self, spec):
        self.unfinished.add(spec)
        self.dispatcher.submit(spec, self.now)

    def cancel(self, spec):
        self.dispatcher.cancel(spec, "cancelled", self.now)

    # The master's loop

    def obey(self):
        while actions := [action for machine in self.machines for action in machine.actions]:
            for machine in self.machines:
                machine.actions.clear()
            for action in actions:
                _OBEY[type(action)](self, action)
        if self.supervisor.news:
            self.news += [(self.now, news) for news in self.supervisor.news]
            self.seen.update(news.kind for news in self.supervisor.news if news.kind != "replaced")
            self.supervisor.news.clear()

    def _begin(self, action):
        spec = action.spec
        spec.begun, spec.total, spec.replies = self.now, None, {}
        spec.troubled = {worker for worker in spec.code.workers if not self._is_well(worker, spec.key)}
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
            and not any(host == link.process.node for host, _ in self.network.slowed)
        )

    def _trouble(self, worker):
        for spec in self.dispatcher.serving:
            if worker in spec.code.workers:
                spec.troubled.add(worker)

    def _send(self, task):
        if link := self.links.get(task.worker):
            assert task.job.spec.key in link.process.keys or not link.process.alive, (
                "a worker lacks the job's layout"
            )
            relay = task.source >= 0 and self.links.get(task.source)
            assert not relay or relay.process.node == link.process.node, "memory was shared between nodes"
            memory = self.memory if task.source == MASTER else relay.memory if relay else None
            if task.carries and self.random.random() < self.relay_pauses:
                self.pause(task.worker, 6)
            self.seen["copies"] += (task.carries and not task.pulled) or task.source == IN_FRAME
            self.seen["relayed"] += bool(relay) and not task.carries
            self._transmit(link, 0, self.take, link, Run(task, memory), task.carries, relay)

    def _stop(self, action):
        if link := self.links.get(action.task.worker):
            self._transmit(link, 0, self.halt, link, action.task.job.spec.job_id, action.task.first)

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
            assert all(spec.replies.get(piece) == (spec.job_id, spec.key) for piece in job.pieces), (
                "another job's reply, or layout's"
            )
            assert decodes(spec.code, frozenset(job.pieces)), "it ended on a set that does not decode"
            assert spec.poison < 0
            if getattr(job, "form", None):
                self.seen["chained sums"] += 1
                assert spec.total == formula_of_total(spec.job_id, spec.code.bundle_starts), (
                    "a bundle was not added exactly once and in order"
                )
                assert spec.odd_part < 0 or job.form == bytes([True]), "results of two forms were added"
        elif (
            job.outcome == "timeout"
            and spec.timeout == AMPLE
            and getattr(job, "_timeout", 0) != NO_BASELINE_TIMEOUT
        ):
            # With nothing to compare its only owner with, a job is meant to wait longer than this.
            assert (
                len(spec.troubled) > tolerance(spec.code)
                or spec.poison >= 0
                or job.began > spec.deadline - AMPLE
            ), "it waited for tolerable faults"
        elif job.outcome == "failed" and job.crashing_piece is None:
            assert len(job.gone) > min(spare, tolerance(spec.code))
        assert all(0 <= attempt.start <= attempt.end for attempt in job.attempts)
        if spec.then:
            self.after(self.random.random() * 1e-4, spec.then)

    def _replace(self, action):
        self.seen["replaced"] += 1
        self.supervisor.replace(action.worker, self.now)

    def _replace_if_needed(self, action):
        oldest = {worker: window[0] for worker, window in enumerate(self.dispatcher.windows.sent) if window}
        stopped = {worker for worker, task in oldest.items() if not task.live}
        stopped |= {member.index for member in self.supervisor.members if member.is_gone}
        jobs, before = list(self.dispatcher.serving.values()), len(self.supervisor.actions)
        needed = self.supervisor._waits or not all(self._decodes_without(job, stopped) for job in jobs)
        self.supervisor.replace_if_needed(*action, self.now)
        for kill in self.supervisor.actions[before:]:
            if isinstance(kill, KillWorker):
                self.seen["replaced early"] += 1
                job = oldest[kill.worker].job
                # A job that has begun again has abandoned its first run, which no `FinishJob` tells of.
                since = job.ended_at if job.outcome == "cancelled" else job.spec.abandoned_at
                assert job.spec.runs_user_code and self.now >= since + HUNG_AFTER, "replaced too soon"
                assert needed, "a worker was replaced that nothing needed"

    def _spawn(self, action):
        self.pending[action.worker] = action
        self.after(0.1 + self.random.random() * 0.3, self.spawned, action)

    def spawned(self, action):
        """As in Ray, a process stays pending until some node has room for it."""
        load = Counter(p.node for p in self.processes.values() if p.alive)
        free = [node for node in self.nodes if node not in self.draining and load[node] < self.capacity]
        if self.pending.get(action.worker) is not action:
            return
        if not free:
            self.after(0.3 + self.random.random() * 0.3, self.spawned, action)
            return
        del self.pending[action.worker]
        self.processes[action.worker] = process = Process(*action, min(free, key=lambda node: load[node]))
        self.supervisor.spawned(*action, 1, process.node, process.node, self.now)

    def _connect(self, action):
        self._call(action, self.connect)

    def connect(self, process, action):
        process.link, process.current = Link(process), None
        process.queue.clear()
        link = process.link
        link.hub = ModelHub(
            self.network,
            process.node,
            functools.partial(self._transmit, link, 3, self.progress),
            lambda: process.alive and link.open and not (process.paused or link.cut),
        )
        if self.supervisor.is_current(*action):
            self.links[process.worker] = process.link
            self.supervisor.connected(
                *action, MASTER if process.node == "node 0" else process.worker, self.now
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
        self.pending.pop(action.worker, None)
        self._trouble(action.worker)
        if (process := self.processes.get(action.worker)) and process.incarnation == action.incarnation:
            process.alive = False
        if link := self.links.pop(action.worker, None):
            link.open = False

    def _survey(self, action):
        self.after(0.001, self.surveyed)

    def surveyed(self):
        lasting = [node for node in self.nodes if node not in self.draining]
        room = self.capacity * len(lasting) if lasting else 0
        survey = NodeSurvey(
            {*self.nodes}, {*self.draining}, lasting if self.capacity == math.inf else [], room
        )
        self.membership.surveyed(survey, self.now)

    def _settled(self, action):
        if self.mover.is_loading(action.key):
            self.mover.load_ended(action, self.now)
            self.membership.changed(self.now)
        elif action.key in self.waiting:
            self.waiting.remove(action.key)
            self.ends[action.key] = action
            if data := self.data.get(action.key):
                data.is_followed = True
                self.mover.add(data, self.now)

    def _prepare(self, action):
        self.after(self.move_seconds * self.random.random(), self.prepared, *action)

    def prepared(self, data, placement):
        old = data.layout.code
        if isinstance(old, ReplicatedParts):
            code = old.moved_to(placement.workers, placement.hosts, data.tolerate)
            check_holders(code, placement, data.tolerate)
            assert code.bundle_starts == old.bundle_starts
        else:
            code = _striped(placement.workers, data.tolerate)
        if self.move_error:
            self.mover.failed(self.move_error, self.now)
        elif (code.held, code.own) == (old.held, old.own):
            self.mover.prepared(None, self.now)
        else:
            self.codes[key := next(self._keys)] = code
            self.mover.prepared(SimpleNamespace(key=key, code=code), self.now)

    def _free(self, action):
        self.codes.pop(action.key, None)
        self.membership.changed(self.now)

    # Chains

    def _hub_of(self, worker):
        return self.hub if worker == MASTER else (link := self.links.get(worker)) and link.hub

    def _tell_hub(self, worker, method, *arguments):
        if worker == MASTER:
            method(self.hub, *arguments)
        elif link := self.links.get(worker):
            self._transmit(link, 2, method, link.hub, *arguments)

    def _route(self, route):
        job_id = route.job.spec.job_id
        if route.origins.get(ARGUMENT) == MASTER:
            self.hub.keep(job_id, ARGUMENT, route.size, job_id)
        self.seen["resumed"] += route.offset > 0
        origins = {
            name: each if isinstance(each, list) else self._hub_of(each)
            for name, each in route.origins.items()
        }
        self._tell_hub(route.worker, ModelHub.route, job_id, origins, route.size, route.offset)

    def _ask(self, action):
        self._tell_hub(action.worker, ModelHub.tell, action.job_id)

    def _free_values(self, action):
        self._tell_hub(action.worker, ModelHub.free, action.job_id)

    def _blocked(self, action):
        self.seen["blocked"] += 1
        assert self.seen["walls"], "a hop was taken for blocked"

    def progress(self, worker, job_id, ready, now):
        self.dispatcher.progress(worker, job_id, ready, False, now)

    def progress_at_master(self, job_id, ready):
        if (chain := self.dispatcher.chains.get(job_id)) and (names := ready.keys() - {ARGUMENT}):
            start, _, chain.job.spec.total = self.hub.offer(job_id, *names)
            assert start == 0, "the master has lost the start of the total"
        self.progress(MASTER, job_id, ready, self.now)

    def _reply(self, link, run):
        """As a real worker does, it keeps its results if they are large and alike."""
        first, spec, held = run.first + run.sent, run.spec, run.code.held[link.process.worker]
        reply = run, first, run.values, self.now - run.replied
        if run.keep_from and spec.result_size >= run.keep_from:
            names = run.code.segments(held[run.first], held[first], held[first] + len(run.values))
            forms = {start <= spec.odd_part < end for start, end in names}
            if len(forms) == 1:
                for name in names:
                    link.hub.keep(run.job_id, name, spec.result_size, formula_of(run.job_id, *name))
                self._transmit(link, 1, self.kept, *reply, bytes(forms))
                return
        self._transmit(link, 1, self.pieces, *reply)

    def kept(self, worker, run, first, values, duration, form, now):
        size = run.spec.result_size
        if task := self.dispatcher.kept(worker, run.job_id, first, len(values), duration, form, size, now):
            task.job.spec.replies.update(zip(run.code.held[worker][first:], values, strict=False))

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
        elif link.open and way % 2:
            action(link.process.worker, *arguments, self.now)
        elif link.open:
            self.on(link.process, action, *arguments)

    def pieces(self, worker, run, first, values, duration, now):
        if task := self.dispatcher.pieces(worker, run.job_id, first, len(values), duration, now):
            task.job.spec.replies.update(zip(run.code.held[worker][first:], values, strict=False))

    # A worker

    def on(self, process, action, *arguments):
        if process.paused:
            process.frozen.append((action, arguments))
        elif process.alive:
            action(*arguments)

    def take(self, link, run, carries, relay):
        job_id = run.job_id
        if carries and run.pulled and link.hub.offer(job_id, ARGUMENT)[1:] != (run.spec.size, job_id):
            assert job_id not in self.dispatcher.chains, "a relay lacks the argument of a job in service"
            self._transmit(link, 1, self.dispatcher.missed, job_id, run.first)
            return
        if carries:
            self.seen["pulled"] += run.pulled
            link.memory[run.argument.slot] = job_id
            self._transmit(link, 1, self.dispatcher.relayed, job_id)
        elif relay and not relay.process.alive:
            self._transmit(link, 1, self.dispatcher.missed, job_id, run.first)
            return
        link.process.queue.append(run)
        assert len(link.process.queue) <= self.dispatcher.windows.size, "a worker has a backlog"
        self._next(link)

    def halt(self, link, job_id, first):
        process = link.process
        for run in [process.current, *process.queue]:
            if run and (run.job_id, run.first) == (job_id, first):
                run.stopped = True
                if run is not process.current:
                    process.queue.remove(run)
                elif run.spec.runs_user_code:  # a user's function cannot be interrupted
                    return
                else:
                    process.current = None
                self._transmit(link, 1, self.dispatcher.stopped, job_id, first)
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
        seconds = SHARE * run.code.piece_size * luck
        if run.code.held[link.process.worker][run.first + run.done] == run.spec.hanging:
            seconds, run.hung_at = HANG, self.now
            self.seen["hangs"] += 1
            self._trouble(link.process.worker)
        self.after(seconds, self.on, link.process, self.computed, link, run)

    def computed(self, link, run):
        process, spec = link.process, run.spec
        if process.current is not run:
            return
        if run.code.held[process.worker][run.first + run.done] == spec.poison:
            self.kill(process.worker)
            return
        read = run.job_id if run.memory is None else run.memory.get(run.argument.slot)
        assert read == run.job_id or not link.open, "a slot was written while a task was reading it"
        run.values.append((read, run.key))
        run.done += 1
        total = run.end - run.first
        if run.sent or is_due(self.now - run.began, run.done, total, run.hold):
            self._reply(link, run)
            run.sent, run.values, run.replied = run.done, [], self.now
        if run.done < total and not run.stopped:
            self._compute(link, run)
            return
        if run.done < total:
            self._transmit(link, 1, self.dispatcher.stopped, run.job_id, run.first)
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

    def add_node(self):
        self.nodes.append(f"node {next(self._node_numbers)}")
        self.seen["joins"] += 1
        return self.nodes[-1]

    def lose_node(self, node):
        if node in self.nodes:
            self.nodes.remove(node)
            self.draining.discard(node)
            self.seen["nodes lost"] += 1
            for worker, process in self.processes.items():
                if process.node == node:
                    self.kill(worker)

    def drain(self, node, notice):
        self.draining.add(node)
        self.seen["notices"] += 1
        self.after(notice, self.lose_node, node)

    def partition(self, node, seconds):
        for link in self.links.values():
            if link.process.node == node and not link.cut:
                link.cut = True
                self._trouble(link.process.worker)
                self.after(seconds, self.heal if seconds < 1 else self.unlink, link)

    def slow_down(self, node, ways, seconds):
        self.seen["slow links"] += 1
        for worker, process in self.processes.items():
            if process.node == node:
                self._trouble(worker)
        for way in ways:
            self.network.slowed[node, way] = 0.1
            self.after(seconds, self.network.slowed.pop, (node, way), None)

    def wall(self):
        self.seen["walls"] += 1
        self.network.is_walled = True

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
    PrepareLayout: World._prepare,
    FreeLayout: World._free,
    Route: World._route,
    AskProgress: World._ask,
    FreeValues: World._free_values,
    ReportBlocked: World._blocked,
}


def check_holders(code, placement, tolerate):
    """Each part has its copies on as many hosts as can be, and each host's own parts are one run."""
    host, copies = dict(zip(placement.workers, placement.hosts, strict=True)), min(tolerate + 1, code.n)
    owners = {part: worker for worker in host for part in code.held[worker][: code.own[worker]]}
    assert sorted(owners) == list(range(code.parts)) and sum(code.own) == code.parts
    runs = [name for name, _ in itertools.groupby(host[owners[part]] for part in range(code.parts))]
    assert len(runs) == len({*runs}), "a host's parts are not one run"
    for part in range(code.parts):
        holders = [worker for worker in host for held in code.held[worker] if held == part]
        assert len(holders) == len({*holders}) == copies
        assert len({host[worker] for worker in holders}) == min(copies, len({*placement.hosts})), (
            "copies share a host"
        )


@functools.cache
def _striped(workers, tolerate):
    return seated(adaptive_code(None, len(workers), min(tolerate, len(workers) - 1)), workers)


@functools.lru_cache(100_000)
def decodes(code, pieces):
    """By the rank of the generator, which the scheduler never sees."""
    if isinstance(code, ReplicatedParts):
        return pieces == set(range(code.parts))
    return np.linalg.matrix_rank(_generator(code)[sorted(pieces)]) == code.blocks


@functools.cache
def _generator(code):
    return np.kron(np.eye(code.stripes), code.rows())


def tolerance(code):
    """The most workers that may always be lost."""
    return _tolerance(code, tuple(tuple(code.held[worker]) for worker in code.workers))


@functools.lru_cache(10_000)
def _tolerance(code, held):
    for lost in range(1, code.n + 1):
        for left in itertools.combinations(held, code.n - lost):
            if not (pieces := frozenset(itertools.chain(*left))) or not decodes(code, pieces):
                return lost - 1
