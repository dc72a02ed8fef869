"""Every job, window and deadline of a cluster. docs/architecture.md states the invariants."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ..codes.code import Code
from ..errors import CodedExecError
from .adaptive import STUCK, AdaptiveJob, Memory
from .broadcast import IN_FRAME, MASTER, RELAYED_FROM, Argument, Broadcast
from .fixed import FixedJob
from .job import Job, Outcome, Task, Workers
from .policies import Policy
from .supervisor import Status

STOP_DELAY = 0.001  # seconds that a finished job's stops wait, to travel with the next job's tasks
SPARE_SLOTS = 8  # for the arguments that hung workers pin
CLOSED = "closed"  # a job's `reason`, where its data has gone


class Ticket(msgspec.Struct, eq=False):
    """A job from its arrival on. `deadline` counts the time in the queue too, and `timeout` only that in service."""

    key: int  # of its data
    code: Code
    policy: Policy | Memory
    size: int = 0  # of its argument, in bytes
    deadline: float = math.inf
    timeout: float = math.inf
    checked: bool = False  # it has a wait rule
    foreign: bool = False  # it runs a user's function, which may raise, crash or never return
    serial: int = 0
    argument: Argument | None = None


class Begin(NamedTuple):
    ticket: Ticket


class Stop(NamedTuple):
    task: Task


class Check(NamedTuple):
    """Asks for the wait rule's verdict, through `judged`."""

    ticket: Ticket
    pieces: tuple[int, ...]


class Finish(NamedTuple):
    ticket: Ticket
    job: Job


class Replace(NamedTuple):
    worker: int


Action = Begin | Task | Stop | Check | Finish | Replace  # a task is to be sent


def new_job(policy: Policy | Memory, *arguments: Any) -> Job:
    return AdaptiveJob(policy, *arguments) if isinstance(policy, Memory) else FixedJob(policy, *arguments)


class Dispatcher:
    """Each method is an event. What is to be done gathers in `actions`, and `tick` is due at `alarm`.

    A worker answers each task with pieces and then exactly one final reply. It has at most `in_flight` + 1
    unanswered tasks, so one that is paused costs no memory and has no backlog.
    """

    def __init__(self, n: int, in_flight: int = 1, patience: float = math.inf) -> None:
        """A worker that leaves the stop of a user's function unanswered for `patience` is replaced."""
        self.actions: list[Action] = []
        self.in_flight, self.window = in_flight, in_flight + 1
        self.keys: set[int] = set()
        self.queue: dict[Ticket, None] = {}
        self.serving: dict[Ticket, Job] = {}
        self.status = [Status(worker) for worker in range(n)]
        self.sent: list[list[Task]] = [[] for _ in range(n)]
        self.unsent: dict[int, list[Task]] = {}  # waiting for room in the window, or for a relay
        self._nodes, self._since = [""] * n, [math.inf] * n
        self._workers = Workers(self._nodes, self._since)
        self.broadcast = Broadcast(self._nodes, self.window + SPARE_SLOTS)
        self._absent: dict[int, list[int]] = {}  # by key, the workers that cannot serve it
        self._serials = itertools.count(1)
        self._deadlines: list[tuple[float, int, Ticket]] = []
        self._unstopped: dict[int, Task] = {}
        self._stop_at = math.inf
        self._patience = patience
        self._ignored: dict[Task, float] = {}  # stopped calls of users' functions, oldest first

    @property
    def alarm(self) -> float:
        alarm = self._stop_at
        for ticket, job in self.serving.items():
            alarm = min(alarm, job.alarm)
            if ticket.argument and ticket.argument.filling:
                alarm = min(alarm, Broadcast.alarm(ticket.argument))
        if self._deadlines:
            alarm = min(alarm, self._deadlines[0][0])
        return min(alarm, next(iter(self._ignored.values()))) if self._ignored else alarm

    def submit(self, ticket: Ticket, now: float) -> None:
        ticket.serial = next(self._serials)
        if ticket.key not in self.keys:
            self._turn_away(ticket, "cancelled", now, CLOSED)
        elif len(self.serving) < self.in_flight:
            self._begin(ticket, now)
        else:
            self.queue[ticket] = None
            if ticket.deadline < math.inf:
                heapq.heappush(self._deadlines, (ticket.deadline, ticket.serial, ticket))

    def cancel(self, ticket: Ticket, reason: Any, now: float, outcome: Outcome = "cancelled") -> None:
        if ticket in self.queue:
            self._dequeue(ticket)
            self._turn_away(ticket, outcome, now, reason)
        elif job := self.serving.get(ticket):
            job.end(outcome, now, reason)
            self._follow(job, now)
            self._admit(now)

    def cancel_all(self, chosen: Callable[[Ticket], bool], reason: Any, now: float) -> None:
        # The queue goes first, so that none of it begins.
        for ticket in [*filter(chosen, self.queue), *filter(chosen, self.serving)]:
            self.cancel(ticket, reason, now)

    def release(self, key: int, now: float) -> None:
        self.keys.discard(key)
        self._absent.pop(key, None)
        self.cancel_all(lambda ticket: ticket.key == key, CLOSED, now)

    def pieces(
        self, worker: int, serial: int, first: int, count: int, duration: float, now: float
    ) -> Task | None:
        """A reply with the pieces from place `first`. Returns their task, if they count."""
        line = self.sent[worker]
        task = line[0] if line else None
        if task is None or task.job.ticket.serial != serial or task.next != first:
            task = next((t for t in line if t.job.ticket.serial == serial and t.next == first), None)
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

    def stopped(self, worker: int, serial: int, first: int, now: float) -> None:
        if (task := self._find(worker, serial, first)) and not task.live:
            self._answered(task, now)

    def failed(self, worker: int, serial: int, first: int, why: Any, now: float) -> None:
        """The task raised. A user's function would do so anywhere, but other workers may make up for a shard."""
        if task := self._find(worker, serial, first):
            job, live = task.job, task.live
            if live:
                job.lost(worker, now, for_good=True)
                if job.ticket.foreign:
                    job.end("failed", now)
                job.reason = why if job.outcome in (None, "failed") else None
            self._answered(task, now)
            if live:
                self._follow(job, now)
                self._admit(now)

    def relayed(self, worker: int, serial: int, now: float) -> None:
        """The worker has put this job's argument where its neighbours can read it."""
        for ticket in self.serving:
            if ticket.serial == serial and ticket.argument:
                self.broadcast.filled(ticket.argument, worker, now)
                self._pump_all(now)

    def missed(self, worker: int, serial: int, first: int, now: float) -> None:
        """The worker did not find the argument, so its task is sent again."""
        if task := self._find(worker, serial, first):
            if task.live and task.source >= 0:
                self.broadcast.missed(task.job.ticket.argument, worker, task.source)
            elif task.live:
                self.broadcast.sources[worker] = IN_FRAME
            if task.live:
                self.unsent.setdefault(worker, []).insert(0, task)
            self._answered(task, now)

    def judged(self, ticket: Ticket, accurate: bool, now: float) -> None:
        if job := self.serving.get(ticket):
            job.judged(accurate, now)
            self._follow(job, now)
            self._admit(now)

    def changed(self, status: Status, now: float) -> None:
        """News of a worker, from the roster."""
        worker = status.worker
        before, self.status[worker] = self.status[worker], status
        relinked, culprit = status.link != before.link, None
        self._absent.clear()
        if relinked:
            culprit = self._drop(worker)
            self.broadcast.sources[worker] = status.source if status.link else IN_FRAME
        self._nodes[worker] = status.node or self._nodes[worker]
        for ticket, job in list(self.serving.items()):
            serves, error = self._serves(status, ticket.key), status.failed.get(ticket.key)
            if spoilt := self._spoilt([worker], ticket.key):
                job.end("failed", now, spoilt)
            elif relinked or not serves:
                crashed = ticket.foreign and culprit is job and not status.dismissed
                job.lost(worker, now, for_good=status.dead or error is not None, crashed=crashed)
            if serves:
                job.back(worker, now)
            self._follow(job, now)
        self._pump_all(now)
        self._admit(now)

    def tick(self, now: float) -> None:
        for ticket, job in list(self.serving.items()):
            if now >= job.alarm:
                job.tick(now)
                self._follow(job, now)
            if ticket.argument and Broadcast.overdue(ticket.argument, now):
                self._pump_all(now)
        while self._deadlines and self._deadlines[0][0] <= now:
            if (ticket := heapq.heappop(self._deadlines)[2]) in self.queue:
                self.cancel(ticket, None, now, "timeout")
        self._admit(now)
        if now >= self._stop_at:
            self.send_stops()
        while self._ignored and self._ignored[task := next(iter(self._ignored))] <= now:
            del self._ignored[task]
            self.actions.append(Replace(task.worker))

    def send_stops(self) -> None:
        self.actions += map(Stop, self._unstopped.values())
        self._unstopped.clear()
        self._stop_at = math.inf

    def is_stuck(self, worker: int, now: float) -> bool:
        line = self.sent[worker]
        return bool(line) and not line[0].live and now - self._since[worker] >= STUCK

    @staticmethod
    def _serves(status: Status, key: int) -> bool:
        return bool(status.link) and key in status.loaded

    def _spoilt(self, workers: list[int], key: int) -> CodedExecError | None:
        """Our own error from loading says that the data's source has changed, which no spare should hide."""
        errors = (self.status[worker].failed.get(key) for worker in workers)
        return next(
            (CodedExecError(*error.args) for error in errors if isinstance(error, CodedExecError)), None
        )

    def _find(self, worker: int, serial: int, first: int) -> Task | None:
        for task in self.sent[worker]:
            if task.job.ticket.serial == serial and task.first == first:
                return task
        return None

    def _dequeue(self, ticket: Ticket) -> None:
        del self.queue[ticket]
        if len(self._deadlines) > 2 * len(self.queue):  # each holds its job's argument
            self._deadlines = [entry for entry in self._deadlines if entry[2] in self.queue]
            heapq.heapify(self._deadlines)

    def _admit(self, now: float) -> None:
        while self.queue and len(self.serving) < self.in_flight:
            self._dequeue(ticket := next(iter(self.queue)))
            self._begin(ticket, now)

    def _turn_away(self, ticket: Ticket, outcome: Outcome, now: float, reason: Any) -> None:
        job = Job(ticket.code, self._workers, now)
        job.end(outcome, now, reason)
        self.actions.append(Finish(ticket, job))

    def _begin(self, ticket: Ticket, now: float) -> None:
        if ticket.deadline <= now:
            self._turn_away(ticket, "timeout", now, None)
            return
        key, deadline = ticket.key, min(ticket.deadline, now + ticket.timeout)
        job = self.serving[ticket] = new_job(
            ticket.policy, ticket.code, self._workers, now, deadline, ticket.checked
        )
        job.ticket, ticket.argument = ticket, self.broadcast.open(ticket.size)
        if (absent := self._absent.get(key)) is None:
            absent = self._absent[key] = [s.worker for s in self.status if not self._serves(s, key)]
        self.actions.append(Begin(ticket))
        if absent and (spoilt := self._spoilt(absent, key)):
            job.end("failed", now, spoilt)
        else:
            job.begin(absent, [w for w in absent if self.status[w].dead or key in self.status[w].failed])
        self._follow(job, now)

    def _follow(self, job: Job, now: float) -> None:
        """Does what a job has answered."""
        ticket = job.ticket
        if job.stops:
            stops, job.stops = job.stops, []
            for task in stops:
                self._stop(task, now)
        if job.starts:
            starts, job.starts = job.starts, []
            # The first on each node is its relay, and should be free to listen.
            if ticket.size >= RELAYED_FROM:
                starts.sort(key=lambda task: len(self.sent[task.worker]))
            self._start(starts, ticket.argument, now)
        if job.question:
            self.actions.append(Check(ticket, job.question))
            job.question = ()
        if job.outcome:
            del self.serving[ticket]
            if ticket.argument:
                self.broadcast.release(ticket.argument)
            self.actions.append(Finish(ticket, job))

    def _start(self, tasks: list[Task], argument: Argument | None, now: float) -> None:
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
        worker, argument = task.worker, task.job.ticket.argument
        line = self.sent[worker]
        if not line:
            self._since[worker] = now
        elif worker in self._unstopped:
            self.actions.append(Stop(self._unstopped.pop(worker)))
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
            if task.job.ticket.foreign:
                self._ignored[task] = now + self._patience
            if task.job.outcome and len(line) == 1:
                self._unstopped[worker], self._stop_at = task, min(self._stop_at, now + STOP_DELAY)
            else:
                self.actions.append(Stop(task))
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
            self.broadcast.release(task.job.ticket.argument)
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
        self.broadcast.forget(worker, [ticket.argument for ticket in self.serving if ticket.argument])
        for task in line:
            self._ignored.pop(task, None)
            if task.source != IN_FRAME:
                self.broadcast.release(task.job.ticket.argument)
        return line[0].job if line and line[0].live else None
