"""What users are told of a cluster's workers: the supervisor's news as events, and the rows of `status()`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import cast

from ..backend.exits import is_stopped
from ..records import Recorder
from ..records.status import STALL_FACTOR, STALL_SECONDS, Status, WorkerRow, relative_speeds
from ..scheduling.broadcast import MASTER
from ..scheduling.chain import ReportBlocked
from ..scheduling.dispatcher import Dispatcher
from ..scheduling.job import Task
from ..scheduling.members import News, SupervisedWorker
from .explanations import name
from .submission import SubmittedJob

SPEED_JOBS, SPEED_ATTEMPTS = 32, 2000  # Speeds come from the latest jobs, up to either of these.
MIN_TASKS = 5  # from which a worker's speed is given


def announce(recorder: Recorder, news: News, names: Mapping[int, str]) -> None:
    """`names` has that of each key's data."""
    who = f"worker {news.worker}" + f" (pid {news.pid} on {news.node})" * bool(news.pid)
    named = list(dict.fromkeys(repr(names[key]) for key in news.keys if key in names))
    data = ", ".join(named[:4]) + f" and {len(named) - 4} more" * (len(named) > 4)
    messages = {
        "started": f"{who} has started",
        "died": f"{who} died: {news.detail}",
        "replaced": f"{who} replaces the one before",
        "moved": f"{who} is ended, to start again on another node",
        "no_room": f"worker {news.worker} cannot start, since Ray has no room for it. Others take over its pieces, "
        "except those of a matrix with a given k. See `ray status`.",
        "copy_lost": f"the copy of {data} on worker {news.worker} is lost"
        + f": {news.detail}" * bool(news.detail),
        "copy_restored": f"{who} holds its copy of {data} again",
        "resized": f"the cluster now has {news.detail}",
        "data_moved": f"{data} now lies on {news.detail}",
        "not_moved": f"{data} stays where it was, since it could not be moved: {news.detail}",
    }
    if named or not news.keys:
        recorder.event(news.kind, messages[news.kind], news.worker, news.node)


def announce_blocked(recorder: Recorder, blocked: ReportBlocked, members: Sequence[SupervisedWorker]) -> None:
    source, worker = ("the master" if end == MASTER else name(members[end]) for end in blocked)
    message = (
        f"{worker} cannot reach {source}, so large values go through the master, which is slower. "
        "Let the cluster's hosts connect to each other on any TCP port."
    )
    recorder.event("blocked", message)


def cluster_status(
    members: Sequence[SupervisedWorker], dispatcher: Dispatcher, recorder: Recorder, done: int, here: str
) -> Status:
    """It is for any thread, and waits for none. `here` is the id of the driver's node."""
    latest = itertools.islice(reversed(recorder.records.copy()), SPEED_JOBS)
    jobs = [record.attempts for record in latest if record.kind != "map"]
    within = sum(total < SPEED_ATTEMPTS for total in itertools.accumulate(map(len, jobs)))
    now, speeds, rows = perf_counter(), relative_speeds(jobs[: within + 1], MIN_TASKS), []
    for member in list(members):
        state: str = "unreachable" if member.state == "up" and not member.link else member.state
        running = seconds = None
        for owed in dispatcher.windows.sent[member.index][:1]:
            spec = cast(SubmittedJob, owed.job.spec)
            running, seconds = f"{spec.name}, job {spec.number}", max(0.0, now - owed.start)
            state = "stalled" if seconds > _stall_seconds(owed) else state
        if member.running and member.node_id == here and is_stopped(member.pid):
            state = "stopped"
        history = member.restarts, member.last_exit
        speed = speeds.get(member.index) if member.state == "up" else None
        rows.append(
            WorkerRow(member.index, member.pid, member.node, state, *history, running, seconds, speed)
        )
    return Status(tuple(rows), done, len(dispatcher.serving), len(dispatcher.queue))


def _stall_seconds(task: Task) -> float:
    """Only the other workers' times in the same job say how long a task should take."""
    spent: dict[int, float] = {}
    for attempt in task.job.attempts[:]:
        if attempt.outcome == "done":
            spent[attempt.worker] = spent.get(attempt.worker, 0.0) + attempt.end - attempt.start
    return max(STALL_SECONDS, STALL_FACTOR * max(spent.values(), default=math.inf))
