"""Every job, window and deadline of a cluster. docs/architecture.md states the invariants."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ..codes.code import Code
from ..errors import CodedExecError
from .adaptive import STUCK, AdaptiveJob, LatencyHistory
from .broadcast import IN_FRAME, MASTER, RELAYED_FROM, Broadcast, SharedArgument
from .fixed import FixedJob
from .job import Job, JobOutcome, Task, WorkerView
from .policies import Policy
from .supervisor import WorkerStatus

STOP_DELAY = 0.001  # seconds that a finished job's stops wait, to travel with the next job's tasks
SPARE_SLOTS = 8  # for the arguments that hung workers pin
CLOSED = "closed"  # a job's `reason`, where its data has gone


class JobSpec(msgspec.Struct, eq=False):
    """A job from its arrival on. `deadline` counts the time in the queue too, and `timeout` only that in service."""

    key: int  # of its data
    code: Code
    policy: Policy | LatencyHistory
    size: int = 0  # of its argument, in bytes
    deadline: float = math.inf
    timeout: float = math.inf
    checked: bool = False  # it has a wait rule
    runs_user_code: bool = False  # it runs a user's function, which may raise, crash or never return
    job_id: int = 0
    argument: SharedArgument | None = None


class BeginJob(NamedTuple):
    spec: JobSpec


class StopTask(NamedTuple):
    task: Task


class CheckAccuracy(NamedTuple):
    """Asks for the wait rule's verdict, through `judged`."""

    spec: JobSpec
    pieces: tuple[int, ...]


class FinishJob(NamedTuple):
    spec: JobSpec
    job: Job


class ReplaceWorker(NamedTuple):
    worker: int


DispatcherAction = (
    BeginJob | Task | StopTask | CheckAccuracy | FinishJob | ReplaceWorker
)  # a task is to be sent


def new_job(policy: Policy | LatencyHistory, *arguments: Any) -> Job:
    return (
        AdaptiveJob(policy, *arguments)
        if isinstance(policy, LatencyHistory)
        else FixedJob(policy, *arguments)
    )


class Dispatcher:
    """Each method is an event. What is to be done gathers in `actions`, and `tick` is due at `next_tick`.

    A worker answers each task with pieces and then exactly one final reply. It has at most `in_flight` + 1
    unanswered tasks, so one that is paused costs no memory and has no backlog.
    """

    def __init__(self, n: int, in_flight: int = 1, patience: float = math.inf) -> None:
        """A worker that leaves the stop of a user's function unanswered for `patience` is replaced."""
        self.actions: list[DispatcherAction] = []
        self.in_flight, self.window = in_flight, in_flight + 1
        self.keys: set[int] = set()
        self.queue: dict[JobSpec, None] = {}
        self.serving: dict[JobSpec, Job] = {}
        self.status = [WorkerStatus(worker) for worker in range(n)]
        self.sent: list[list[Task]] = [[] for _ in range(n)]
        self.unsent: dict[int, list[Task]] = {}  # waiting for room in the window, or for a relay
        self._nodes, self._since = [""] * n, [math.inf] * n
        self._workers = WorkerView(self._nodes, self._since)
        self.broadcast = Broadcast(self._nodes, self.window + SPARE_SLOTS)
        self._absent: dict[int, list[int]] = {}  # by key, the workers that cannot serve it
        self._job_ids = itertools.count(1)
        self._deadlines: list[tuple[float, int, JobSpec]] = []
        self._unstopped: dict[int, Task] = {}
        self._stop_at = math.inf
        self._patience = patience
        self._ignored: dict[Task, float] = {}  # stopped calls of users' functions, oldest first

    @property
    def next_tick(self) -> float:
        next_tick = self._stop_at
        for spec, job in self.serving.items():
            next_tick = min(next_tick, job.next_tick)
            if spec.argument and spec.argument.filling:
                next_tick = min(next_tick, Broadcast.next_tick(spec.argument))
        if self._deadlines:
            next_tick = min(next_tick, self._deadlines[0][0])
        return min(next_tick, next(iter(self._ignored.values()))) if self._ignored else next_tick

    def submit(self, spec: JobSpec, now: float) -> None:
        spec.job_id = next(self._job_ids)
        if spec.key not in self.keys:
            self._turn_away(spec, "cancelled", now, CLOSED)
        elif len(self.serving) < self.in_flight:
            self._begin(spec, now)
        else:
            self.queue[spec] = None
            if spec.deadline < math.inf:
                heapq.heappush(self._deadlines, (spec.deadline, spec.job_id, spec))

    def cancel(self, spec: JobSpec, reason: Any, now: float, outcome: JobOutcome = "cancelled") -> None:
        if spec in self.queue:
            self._dequeue(spec)
            self._turn_away(spec, outcome, now, reason)
        elif job := self.serving.get(spec):
            job.end(outcome, now, reason)
            self._follow(job, now)
            self._admit(now)

    def cancel_all(self, chosen: Callable[[JobSpec], bool], reason: Any, now: float) -> None:
        # The queue goes first, so that none of it begins.
        for spec in [*filter(chosen, self.queue), *filter(chosen, self.serving)]:
            self.cancel(spec, reason, now)

    def release(self, key: int, now: float) -> None:
        self.keys.discard(key)
        self._absent.pop(key, None)
        self.cancel_all(lambda spec: spec.key == key, CLOSED, now)

    def pieces(
        self, worker: int, job_id: int, first: int, count: int, duration: float, now: float
    ) -> Task | None:
        """A reply with the pieces from place `first`. Returns their task, if they count."""
        line = self.sent[worker]
        task = line[0] if line else None
        if task is None or task.job.spec.job_id != job_id or task.next != first:
            task = next((t for t in line if t.job.spec.job_id == job_id and t.next == first), None)
        if task is None or not 0 < count <= task.end - first:
            return None
        job, live = task.job, task.live
        if live:
            job.result(task, count, duration, now)
        else:
            task.next += count
        if task.next == task.end:
            self._answered(task, now)
        if live and (job.outcome or job.starts or job.stops or job.question):
            self._follow(job, now)
            self._admit(now)
        return task if live else None

    def stopped(self, worker: int, job_id: int, first: int, now: float) -> None:
        if (task := self._find(worker, job_id, first)) and not task.live:
            self._answered(task, now)

    def failed(self, worker: int, job_id: int, first: int, why: Any, now: float) -> None:
        """The task raised. A user's function would do so anywhere, but other workers may make up for a shard."""
        if task := self._find(worker, job_id, first):
            job, live = task.job, task.live
            if live:
                job.lost(worker, now, for_good=True)
                if job.spec.runs_user_code:
                    job.end("failed", now)
                job.reason = why if job.outcome in (None, "failed") else None
            self._answered(task, now)
            if live:
                self._follow(job, now)
                self._admit(now)

    def relayed(self, worker: int, job_id: int, now: float) -> None:
        """The worker has put this job's argument where its neighbours can read it."""
        for spec in self.serving:
            if spec.job_id == job_id and spec.argument:
                self.broadcast.filled(spec.argument, worker, now)
                self._pump_all(now)

    def missed(self, worker: int, job_id: int, first: int, now: float) -> None:
        """The worker did not find the argument, so its task is sent again."""
        if task := self._find(worker, job_id, first):
            if task.live and task.source >= 0:
                self.broadcast.missed(task.job.spec.argument, worker, task.source)
            elif task.live:
                self.broadcast.sources[worker] = IN_FRAME
            if task.live:
                self.unsent.setdefault(worker, []).insert(0, task)
            self._answered(task, now)

    def judged(self, spec: JobSpec, accurate: bool, now: float) -> None:
        if job := self.serving.get(spec):
            job.judged(accurate, now)
            self._follow(job, now)
            self._admit(now)

    def changed(self, status: WorkerStatus, now: float) -> None:
        """News of a worker, from the roster."""
        worker = status.worker
        before, self.status[worker] = self.status[worker], status
        relinked, culprit = status.link != before.link, None
        self._absent.clear()
        if relinked:
            culprit = self._drop(worker)
            self.broadcast.sources[worker] = status.source if status.link else IN_FRAME
        self._nodes[worker] = status.node or self._nodes[worker]
        for spec, job in list(self.serving.items()):
            serves, error = self._serves(status, spec.key), status.failed.get(spec.key)
            if spoilt := self._spoilt([worker], spec.key):
                job.end("failed", now, spoilt)
            elif relinked or not serves:
                crashed = spec.runs_user_code and culprit is job and not status.dismissed
                job.lost(worker, now, for_good=status.dead or error is not None, crashed=crashed)
            if serves:
                job.back(worker, now)
            self._follow(job, now)
        self._pump_all(now)
        self._admit(now)

    def tick(self, now: float) -> None:
        for spec, job in list(self.serving.items()):
            if now >= job.next_tick:
                job.tick(now)
                self._follow(job, now)
            if spec.argument and Broadcast.overdue(spec.argument, now):
                self._pump_all(now)
        while self._deadlines and self._deadlines[0][0] <= now:
            if (spec := heapq.heappop(self._deadlines)[2]) in self.queue:
                self.cancel(spec, None, now, "timeout")
        self._admit(now)
        if now >= self._stop_at:
            self.send_stops()
        while self._ignored and self._ignored[task := next(iter(self._ignored))] <= now:
            del self._ignored[task]
            self.actions.append(ReplaceWorker(task.worker))

    def send_stops(self) -> None:
        self.actions += map(StopTask, self._unstopped.values())
        self._unstopped.clear()
        self._stop_at = math.inf

    def is_stuck(self, worker: int, now: float) -> bool:
        line = self.sent[worker]
        return bool(line) and not line[0].live and now - self._since[worker] >= STUCK

    @staticmethod
    def _serves(status: WorkerStatus, key: int) -> bool:
        return bool(status.link) and key in status.loaded

    def _spoilt(self, workers: list[int], key: int) -> CodedExecError | None:
        """Our own error from loading says that the data's source has changed, which no spare should hide."""
        errors = (self.status[worker].failed.get(key) for worker in workers)
        return next(
            (CodedExecError(*error.args) for error in errors if isinstance(error, CodedExecError)), None
        )

    def _find(self, worker: int, job_id: int, first: int) -> Task | None:
        for task in self.sent[worker]:
            if task.job.spec.job_id == job_id and task.first == first:
                return task
        return None

    def _dequeue(self, spec: JobSpec) -> None:
        del self.queue[spec]
        if len(self._deadlines) > 2 * len(self.queue):  # each holds its job's argument
            self._deadlines = [entry for entry in self._deadlines if entry[2] in self.queue]
            heapq.heapify(self._deadlines)

    def _admit(self, now: float) -> None:
        while self.queue and len(self.serving) < self.in_flight:
            self._dequeue(spec := next(iter(self.queue)))
            self._begin(spec, now)

    def _turn_away(self, spec: JobSpec, outcome: JobOutcome, now: float, reason: Any) -> None:
        job = Job(spec.code, self._workers, now)
        job.end(outcome, now, reason)
        self.actions.append(FinishJob(spec, job))

    def _begin(self, spec: JobSpec, now: float) -> None:
        if spec.deadline <= now:
            self._turn_away(spec, "timeout", now, None)
            return
        key, deadline = spec.key, min(spec.deadline, now + spec.timeout)
        job = self.serving[spec] = new_job(spec.policy, spec.code, self._workers, now, deadline, spec.checked)
        job.spec, spec.argument = spec, self.broadcast.open(spec.size)
        if (absent := self._absent.get(key)) is None:
            absent = self._absent[key] = [s.worker for s in self.status if not self._serves(s, key)]
        self.actions.append(BeginJob(spec))
        if absent and (spoilt := self._spoilt(absent, key)):
            job.end("failed", now, spoilt)
        else:
            job.begin(absent, [w for w in absent if self.status[w].dead or key in self.status[w].failed])
        self._follow(job, now)

    def _follow(self, job: Job, now: float) -> None:
        """Does what a job has answered."""
        spec = job.spec
        if job.stops:
            stops, job.stops = job.stops, []
            for task in stops:
                self._stop(task, now)
        if job.starts:
            starts, job.starts = job.starts, []
            # The first on each node is its relay, and should be free to listen.
            if spec.size >= RELAYED_FROM:
                starts.sort(key=lambda task: len(self.sent[task.worker]))
            self._start(starts, spec.argument, now)
        if job.question:
            self.actions.append(CheckAccuracy(spec, job.question))
            job.question = ()
        if job.outcome:
            del self.serving[spec]
            if spec.argument:
                self.broadcast.release(spec.argument)
            self.actions.append(FinishJob(spec, job))

    def _start(self, tasks: list[Task], argument: SharedArgument | None, now: float) -> None:
        sent, unsent, since, sources = self.sent, self.unsent, self._since, self.broadcast.sources
        for task in tasks:
            line = sent[worker := task.worker]
            if not task.live:
                continue
            if self.in_flight > 1 and line and (line[-1].live or any(other.live for other in line)):
                task.start = math.inf
            elif not line and not unsent and (not argument or sources[worker] == MASTER):
                # The usual case of `_send`, without a call for each worker.
                if argument:
                    task.source, argument.readers = MASTER, argument.readers + 1
                since[worker] = now
                line.append(task)
                self.actions.append(task)
                continue
            if worker in unsent:
                task.start = math.inf if self.in_flight > 1 else task.start
                unsent[worker].append(task)
            elif not self._send(task, now):
                unsent[worker] = [task]

    def _send(self, task: Task, now: float) -> bool:
        worker, argument = task.worker, task.job.spec.argument
        line = self.sent[worker]
        if not line:
            self._since[worker] = now
        elif worker in self._unstopped:
            self.actions.append(StopTask(self._unstopped.pop(worker)))
        if len(line) >= self.window:
            return False
        if argument:
            if (source := self.broadcast.route(argument, worker, now)) is None:
                return False
            task.source, task.carries = source, worker in argument.sent
        line.append(task)
        self.actions.append(task)
        return True

    def _stop(self, task: Task, now: float) -> None:
        worker = task.worker
        line = self.sent[worker]
        if task in line:
            if task is line[0]:  # it owes an answer from before any job that begins now
                self._since[worker] = math.nextafter(now, -math.inf)
            if task.job.spec.runs_user_code:
                self._ignored[task] = now + self._patience
            if task.job.outcome and len(line) == 1:
                self._unstopped[worker], self._stop_at = task, min(self._stop_at, now + STOP_DELAY)
            else:
                self.actions.append(StopTask(task))
        elif task in self.unsent.get(worker, ()):
            self.unsent[worker].remove(task)
            self._pump(worker, now)
        if self.in_flight > 1:
            self._next_turn(worker, now)

    def _answered(self, task: Task, now: float) -> None:
        """The task has had its final reply."""
        worker = task.worker
        line = self.sent[worker]
        if task is line[0]:
            del line[0]
            self._since[worker] = now if line else math.inf
        else:
            line.remove(task)
        if task.source != IN_FRAME:
            self.broadcast.release(task.job.spec.argument)
        if self._unstopped and self._unstopped.get(worker) is task:
            del self._unstopped[worker]
        if self._ignored:
            self._ignored.pop(task, None)
        if worker in self.unsent:
            self._pump(worker, now)
        if self.in_flight > 1:
            if line and line[0].live:
                line[0].start = min(line[0].start, now)
            else:
                self._next_turn(worker, now)

    def _next_turn(self, worker: int, now: float) -> None:
        for task in itertools.chain(self.sent[worker], self.unsent.get(worker, ())):
            if task.live:
                task.start = min(task.start, now)
                return

    def _pump(self, worker: int, now: float) -> None:
        waiting = self.unsent[worker]
        while waiting and (not waiting[0].live or self._send(waiting[0], now)):
            del waiting[0]
        if not waiting:
            del self.unsent[worker]

    def _pump_all(self, now: float) -> None:
        for worker in sorted(self.unsent, key=lambda worker: len(self.sent[worker])):
            self._pump(worker, now)

    def _drop(self, worker: int) -> Job | None:
        """Forgets what a lost link owed, and returns the job that its worker was on."""
        line, self.sent[worker], self._since[worker] = self.sent[worker], [], math.inf
        self.unsent.pop(worker, None)
        self._unstopped.pop(worker, None)
        self.broadcast.forget(worker, [spec.argument for spec in self.serving if spec.argument])
        for task in line:
            self._ignored.pop(task, None)
            if task.source != IN_FRAME:
                self.broadcast.release(task.job.spec.argument)
        return line[0].job if line and line[0].live else None
