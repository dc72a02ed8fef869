"""For the tests that give a dispatcher each of its events themselves."""

import itertools
import math

import coded_exec as ce
from coded_exec.scheduling.broadcast import MASTER
from coded_exec.scheduling.dispatcher import (
    BeginJob,
    CheckAccuracy,
    Dispatcher,
    FinishJob,
)
from coded_exec.scheduling.hangs import ReplaceIfNeeded, ReplaceWorker
from coded_exec.scheduling.job import JobSpec, Task
from coded_exec.scheduling.members import WorkerStatus
from coded_exec.scheduling.windows import StopTask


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
        actions, self.started = self.dispatcher.actions.copy(), {}
        self.dispatcher.actions.clear()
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
