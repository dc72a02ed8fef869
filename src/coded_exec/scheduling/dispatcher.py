"""Shares a cluster's workers among its jobs. It owns every job and deadline.

A job is *queued* until one of the `in_flight` places is free, and then *in service* until its `Job` has an outcome.
It runs wholly on the layout that its data has when it begins (placement.py).
Whatever happens to it, it leaves through exactly one `FinishJob`.

The dispatcher has four parts. `Windows` holds each worker's tasks, `Broadcast` routes the arguments, and `HangWatch`
finds workers that hang. A job on several hosts may also have a `Chain`, which carries its large values between them.

docs/architecture.md lists the invariants, and tests/virtual/ checks them after every event.
"""

import copy
import heapq
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..codes.code import Code
from ..errors import CodedExecError
from ..records.record import JobOutcome
from .adaptive import AdaptiveJob
from .broadcast import IN_FRAME, MIN_RELAYED_BYTES, Broadcast
from .chain import Chain, ChainAction, FreeValues, least_chained
from .chain_plan import ValueName
from .chained_sum import ChainedSum
from .fixed import FixedJob
from .forecast import LatencyHistory
from .hangs import HangWatch, ReplaceIfNeeded, ReplaceWorker
from .job import Job, JobSpec, Task, WorkerView
from .members import WorkerStatus
from .network_history import NetworkHistory
from .policies import Policy
from .windows import StopTask, Windows

SPARE_SLOTS = 8  # slots beyond a window's worth, for the arguments that hung workers pin
CLOSED = "closed"  # a job's `reason` if its data was released


class BeginJob(NamedTuple):
    """The job has left the queue. This comes before any of its tasks."""

    spec: JobSpec


class CheckAccuracy(NamedTuple):
    """Asks for the wait rule's verdict on these pieces, through `judged`."""

    spec: JobSpec
    pieces: tuple[int, ...]


class FinishJob(NamedTuple):
    """The job has ended, and `job.outcome` says how."""

    spec: JobSpec
    job: Job


# A `Task` is itself the action of sending it, which saves an object for each worker of each job.
DispatcherAction = (
    BeginJob | Task | StopTask | CheckAccuracy | FinishJob | ReplaceWorker | ReplaceIfNeeded | ChainAction
)


def new_job(policy: Policy | LatencyHistory, code: Code, workers: WorkerView, now: float) -> Job:
    if isinstance(policy, LatencyHistory):
        return AdaptiveJob(policy, code, workers, now)
    return FixedJob(policy, code, workers, now)


class Dispatcher:
    """Each public method is an event. What is to be done gathers in `actions`, and `tick` is due at `next_tick`.

    A reply names its task by the worker, the job's id and a place. One that matches no sent task is ignored.
    """

    def __init__(
        self, n: int, in_flight: int = 1, stop_timeout: float = math.inf, chains: bool = False
    ) -> None:
        """A worker that leaves the stop of a user's function unanswered for `stop_timeout` seconds is replaced.

        `chains` says whether workers can pass values to each other.
        """
        # The parts add to this same list, so it is emptied in place.
        self.actions: list[DispatcherAction] = []
        self.in_flight = in_flight
        self.keys: set[int] = set()  # of the data that is open to jobs; the master adds to this
        self.queue: dict[JobSpec, None] = {}  # an ordered set, so that a cancelled job leaves it quickly
        self.serving: dict[JobSpec, Job] = {}
        self.status: list[WorkerStatus] = []  # the supervisor's last news of each worker
        self._nodes: list[str] = []  # see `WorkerView`
        self.broadcast = Broadcast(self._nodes, in_flight + 1 + SPARE_SLOTS)
        self.windows = Windows(in_flight, self.broadcast, self.actions.append)
        self.hangs = HangWatch(self.windows, stop_timeout)
        self._workers = WorkerView(self._nodes, self.windows.busy_since)
        self.network = NetworkHistory() if chains else None
        self.chains: dict[int, Chain] = {}  # by the id of a job in service
        # A cache, by key, of the size from which a value takes a chain.
        self._least_chained: dict[int, int] = {}
        self._absent: dict[int, list[int]] = {}  # a cache, by key, of the workers that cannot serve that data
        self._job_ids = itertools.count(1)
        # A heap of the queued jobs' deadlines and ids. It may still hold jobs that have left the queue.
        self._deadlines: list[tuple[float, int, JobSpec]] = []
        self._grow(n)

    @property
    def next_tick(self) -> float:
        next_tick = min(self.windows.send_stops_at, self.hangs.next_tick)
        for spec, job in self.serving.items():
            next_tick = min(next_tick, job.next_tick)
            if spec.argument and spec.argument.filling:
                next_tick = min(next_tick, spec.argument.next_tick())
        if self.chains:
            next_tick = min(next_tick, *(chain.next_tick for chain in self.chains.values()))
        return min(next_tick, self._deadlines[0][0]) if self._deadlines else next_tick

    # Events from callers

    def submit(self, spec: JobSpec, now: float) -> None:
        spec.job_id = next(self._job_ids)
        if spec.latest_key not in self.keys:
            self._finish_unserved(spec, "cancelled", now, CLOSED)
        elif len(self.serving) < self.in_flight:
            self._begin(spec, now)
        else:
            self.queue[spec] = None
            if spec.deadline < math.inf:
                heapq.heappush(self._deadlines, (spec.deadline, spec.job_id, spec))

    def cancel(self, spec: JobSpec, reason: object, now: float, outcome: JobOutcome = "cancelled") -> None:
        if spec in self.queue:
            self._dequeue(spec)
            self._finish_unserved(spec, outcome, now, reason)
        elif job := self.serving.get(spec):
            job.end(outcome, now, reason)
            self._apply(job, now)
            self._admit(now)

    def cancel_all(self, chosen: Callable[[JobSpec], bool], reason: object, now: float) -> None:
        # The queued jobs go first, or they would begin in the places that the others free.
        for spec in [*filter(chosen, self.queue), *filter(chosen, self.serving)]:
            self.cancel(spec, reason, now)

    def release(self, key: int, now: float) -> None:
        """The data is closed. Its jobs are cancelled, and so is any that comes later."""
        self.retire(key)
        self.cancel_all(lambda spec: spec.latest_key == key, CLOSED, now)

    def retire(self, key: int) -> None:
        """No job in service uses this key, and none will begin on it."""
        self.keys.discard(key)
        self._absent.pop(key, None)
        self._least_chained.pop(key, None)

    def judged(self, spec: JobSpec, accurate: bool, now: float) -> None:
        """The answer to `CheckAccuracy`."""
        if job := self.serving.get(spec):
            job.judged(accurate, now)
            self._apply(job, now)
            self._admit(now)

    # Replies from workers

    def pieces(
        self, worker: int, job_id: int, first: int, count: int, duration: float, now: float
    ) -> Task | None:
        """A reply with `count` pieces from place `first`. Returns their task if its job takes them."""
        window = self.windows.sent[worker]
        task = window[0] if window else None  # nearly always the right one, which saves the search
        if task is None or task.job.spec.job_id != job_id or task.next != first:
            task = self.windows.owing(worker, job_id, first)
        if task is None or not 0 < count <= task.end - first:
            return None
        job, live = task.job, task.live
        if live:
            job.result(task, count, duration, now)
        else:
            task.next += count
        if task.next == task.end:
            self.windows.answered(task, now)
        if live and (job.outcome or job.starts or job.stops or job.to_check):
            self._apply(job, now)
            self._admit(now)
        return task if live else None

    def kept(
        self,
        worker: int,
        job_id: int,
        first: int,
        count: int,
        duration: float,
        form: bytes,
        size: int,
        now: float,
    ) -> Task | None:
        """As `pieces`, from a worker that has kept `size` bytes of each result. Even a stopped task's are of use."""
        task = self.windows.owing(worker, job_id, first)
        if not (task and (chain := self.chains.get(job_id))):
            self.actions.append(FreeValues(job_id, worker))
            self.pieces(worker, job_id, first, count, duration, now)
            return None
        outdated = chain.keep(task, count, form, size)
        counted = self.pieces(worker, job_id, first, count, duration, now) is not None
        if job_id in self.chains:  # The reply may have ended the job.
            chain.kept(counted, outdated, now)
            self._follow(chain, now)
        return task

    def progress(
        self, worker: int, job_id: int, ready: dict[ValueName, int], failed: bool, now: float
    ) -> None:
        """A worker, or `MASTER`, says how many bytes it has of each of a job's values."""
        assert self.network
        was_silent = worker in self.network.silent
        self.network.silent.discard(worker)
        if chain := self.chains.get(job_id):
            chain.progress(worker, ready, failed, now)
            self._follow(chain, now)
        for chain in list(self.chains.values()) if was_silent else ():
            chain.review(now)
            self._follow(chain, now)
        self._admit(now)

    def stopped(self, worker: int, job_id: int, first: int, now: float) -> None:
        """The worker has obeyed the stop of the task that began at place `first`."""
        if (task := self.windows.find(worker, job_id, first)) and not task.live:
            self.windows.answered(task, now)

    def failed(self, worker: int, job_id: int, first: int, why: object, now: float) -> None:
        """The task raised. A user's function would do so anywhere, but other workers may make up for a shard."""
        if task := self.windows.find(worker, job_id, first):
            job, live = task.job, task.live
            if live:
                job.lost(worker, now, for_good=True)
                if job.spec.runs_user_code:
                    job.end("failed", now)
                job.reason = why if job.outcome in (None, "failed") else None
            self.windows.answered(task, now)
            if live:
                self._apply(job, now)
                self._admit(now)

    def relayed(self, worker: int, job_id: int, now: float) -> None:
        """The worker has put this job's argument where its neighbours can read it."""
        for spec in self.serving:
            if spec.job_id == job_id and spec.argument:
                self.broadcast.filled(spec.argument, worker, now)
                self.windows.flush_all(now)

    def missed(self, worker: int, job_id: int, first: int, now: float) -> None:
        """The worker did not find the argument, so its task is sent again, ahead of any others."""
        if task := self.windows.find(worker, job_id, first):
            if task.live:
                self.broadcast.missed(task.pinned, worker, task.source)
                self.windows.unsent.setdefault(worker, []).insert(0, task)
            self.windows.answered(task, now)

    # The supervisor and the clock

    def changed(self, status: WorkerStatus, now: float) -> None:
        """The supervisor's news of a worker. A new link, or none, means that every task on the old one is lost."""
        worker = status.worker
        self._grow(worker + 1)
        before, self.status[worker] = self.status[worker], status
        relinked, interrupted = status.link != before.link, None
        self._absent.clear()
        self._least_chained.clear()
        if relinked:
            if self.network:
                self.network.silent.discard(worker)
            self.broadcast.forget(worker, [spec.argument for spec in self.serving if spec.argument])
            interrupted = self.windows.drop(worker)
            self.broadcast.sources[worker] = status.source if status.link else IN_FRAME
        self._nodes[worker] = status.node or self._nodes[worker]
        for spec, job in list(self.serving.items()):
            if worker not in spec.code.workers:
                continue
            serves = status.serves(spec.key)
            if error := self._source_error([worker], spec.key):
                job.end("failed", now, error)
            elif relinked or not serves:
                crashed = spec.runs_user_code and interrupted is job and not status.dismissed
                job.lost(worker, now, for_good=self._is_gone(worker, spec), crashed=crashed)
                if chain := self.chains.get(spec.job_id):
                    chain.lost(worker, now)
            if serves:
                job.back(worker, now)
            if chain := self.chains.get(spec.job_id):
                self._follow(chain, now)
            else:
                self._apply(job, now)
            self._rescue(job, now)
        self.windows.flush_all(now)
        self._admit(now)

    def review(self, now: float) -> None:
        """Some data has a new layout, or can no longer expect one."""
        for spec, job in list(self.serving.items()):
            for worker in [worker for worker in job.down - job.gone if self._is_gone(worker, spec)]:
                job.lost(worker, now, for_good=True)
            self._apply(job, now)
            self._rescue(job, now)
        self._admit(now)

    def tick(self, now: float) -> None:
        for spec, job in list(self.serving.items()):
            if now >= job.next_tick:
                job.tick(now)
                self._apply(job, now)
            if spec.argument and spec.argument.expire(now):
                self.windows.flush_all(now)
        for chain in [chain for chain in self.chains.values() if now >= chain.next_tick]:
            chain.tick(max(1, sum(each.is_busy for each in self.chains.values())), now)
            self._follow(chain, now)
        while self._deadlines and self._deadlines[0][0] <= now:
            if (spec := heapq.heappop(self._deadlines)[2]) in self.queue:
                self.cancel(spec, None, now, "timeout")
        self._admit(now)
        if now >= self.windows.send_stops_at:
            self.windows.send_stops()
        self.actions += self.hangs.tick(self.serving.values(), now)

    # Jobs

    def _grow(self, n: int) -> None:
        for worker in range(len(self.status), n):
            self.status.append(WorkerStatus(worker))
            self.windows.add_worker()
            self._nodes.append("")
            self.broadcast.sources.append(IN_FRAME)

    def _is_gone(self, worker: int, spec: JobSpec) -> bool:
        """Whether the job must do without this worker's pieces, with no new layout to hope for."""
        status, data = self.status[worker], spec.data
        if data and data.layout.key != spec.key:
            return False
        return (status.dead and not (data and data.heals)) or spec.key in status.failed

    def _rescue(self, job: Job, now: float) -> None:
        """Begins a job again on its data's new layout, if it cannot end with the workers that the old one has left."""
        spec = job.spec
        if not (
            job.outcome or spec.latest_key == spec.key or job.can_end_with({*spec.code.workers} - job.down)
        ):
            self._begin_again(job, now)

    def _begin_again(self, job: Job, now: float) -> None:
        spec = job.spec
        self._close_chain(spec)
        # The old tasks are still answered under the old id, so they keep a copy of the spec, which nobody waits for.
        job.spec = old = copy.copy(spec)
        self.actions[:] = [
            BeginJob(old) if type(each) is BeginJob and each.spec is spec else each for each in self.actions
        ]
        job.end("cancelled", now)
        for task in job.stops:
            self.windows.stop(task, now)
        if old.argument:
            self.broadcast.release(old.argument)
        del self.serving[spec]
        spec.job_id, spec.deadline = next(self._job_ids), job.deadline
        self._begin(spec, now)

    def _source_error(self, workers: list[int], key: int) -> CodedExecError | None:
        """Our own error from loading says that the data's source has changed, which no spare should hide.

        Each job gets a copy, since raising an exception changes its traceback.
        """
        for worker in workers:
            if isinstance(error := self.status[worker].failed.get(key), CodedExecError):
                return CodedExecError(*error.args)
        return None

    def _dequeue(self, spec: JobSpec) -> None:
        del self.queue[spec]
        if len(self._deadlines) > 2 * len(self.queue):  # each stale entry keeps its job's argument alive
            self._deadlines = sorted(entry for entry in self._deadlines if entry[2] in self.queue)

    def _admit(self, now: float) -> None:
        """Fills the free places from the queue."""
        while self.queue and len(self.serving) < self.in_flight:
            self._dequeue(spec := next(iter(self.queue)))
            self._begin(spec, now)

    def _finish_unserved(self, spec: JobSpec, outcome: JobOutcome, now: float, reason: object) -> None:
        job = Job(spec.code, self._workers, now)
        job.end(outcome, now, reason)
        self.actions.append(FinishJob(spec, job))

    def _begin(self, spec: JobSpec, now: float) -> None:
        if spec.deadline <= now:
            self._finish_unserved(spec, "timeout", now, None)
            return
        if spec.data and spec.data.layout.key != spec.key:
            spec.move_to(spec.data.layout)
        key, deadline = spec.key, min(spec.deadline, now + spec.timeout)
        if (absent := self._absent.get(key)) is None:
            absent = self._absent[key] = [w for w in spec.code.workers if not self.status[w].serves(key)]
        least, policy = self._chained_from(spec, now) if self.network else 0, spec.policy
        if (
            least
            and spec.adds
            and spec.code.groups > 1
            and isinstance(policy, LatencyHistory)
            and not policy.star_jobs
        ):
            job: Job = ChainedSum(policy, spec.code, self._workers, now)
            spec.keep_from = least
        else:
            job, spec.keep_from = new_job(policy, spec.code, self._workers, now), 0
        self.serving[spec], job.spec, spec.argument = job, spec, self.broadcast.open(spec.size)
        self.actions.append(BeginJob(spec))
        if absent and (error := self._source_error(absent, key)):
            job.end("failed", now, error)
        else:
            gone = [worker for worker in absent if self._is_gone(worker, spec)]
            job.begin(absent, gone, deadline, spec.checked)
        if least and not job.outcome and (spec.keep_from or spec.size >= least):
            self._open_chain(job, spec.size >= least, now)
        self._apply(job, now)

    def _apply(self, job: Job, now: float) -> None:
        """Carries out what a job has decided since it was last asked."""
        spec = job.spec
        if job.stops:
            stops, job.stops = job.stops, []
            for task in stops:
                self.windows.stop(task, now)
        if job.starts:
            starts, job.starts = job.starts, []
            # The first worker of each node becomes its relay, so those that are free to listen go first.
            if spec.size >= MIN_RELAYED_BYTES:
                starts.sort(key=lambda task: len(self.windows.sent[task.worker]))
            self.windows.start(starts, spec.argument, now)
        if job.to_check:
            self.actions.append(CheckAccuracy(spec, job.to_check))
            job.to_check = ()
        if job.outcome:
            del self.serving[spec]
            if self.chains:
                self._close_chain(spec)
            if job.outcome != "done" and spec.runs_user_code:
                self.hangs.abandoned(now)
            if spec.argument:
                self.broadcast.release(spec.argument)
            self.actions.append(FinishJob(spec, job))

    # Chains

    def _relays(self, spec: JobSpec) -> list[int]:
        """The job's workers that could take its argument for a host other than the master's."""
        sources = self.broadcast.sources
        return [w for w in spec.code.workers if sources[w] >= 0 and self.status[w].serves(spec.key)]

    def _chained_from(self, spec: JobSpec, now: float) -> int:
        if (least := self._least_chained.get(spec.key)) is None:
            hosts = {self._nodes[worker] for worker in self._relays(spec)}
            least = self._least_chained[spec.key] = least_chained(len(hosts))
        return least if self.network and now >= self.network.star_until else 0

    def _open_chain(self, job: Job, spreads: bool, now: float) -> None:
        assert self.network
        chain = self.chains[job.spec.job_id] = Chain(job, self.network, self.broadcast, self.actions.append)
        if spreads and job.spec.argument:
            # A relay needs a task in order to serve its neighbours, and should be free to take that.
            sent = self.windows.sent
            chain.spread(
                sorted(self._relays(job.spec), key=lambda w: (w not in job.running, len(sent[w]))), now
            )

    def _follow(self, chain: Chain, now: float) -> None:
        """Carries out what a chain and its job have decided."""
        job, released, chain.released = chain.job, chain.released, []
        if chain.gave_up and isinstance(job, ChainedSum):  # Its workers may have kept their results.
            self._begin_again(job, now)
            return
        if chain.gave_up:
            self._close_chain(job.spec)
            self.windows.flush_all(now)
        self._apply(job, now)
        for worker in released:
            self.windows.flush(worker, now)

    def _close_chain(self, spec: JobSpec) -> None:
        if chain := self.chains.pop(spec.job_id, None):
            chain.close()
