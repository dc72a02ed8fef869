"""The errors that name which workers let a job, a load or a start down, and what to do about it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..errors import CodedExecError, JobTimeout, NotEnoughWorkers, summary
from ..scheduling.dispatcher import CLOSED
from ..scheduling.job import Job
from ..scheduling.members import SupervisedWorker
from ..scheduling.membership import Size
from ..scheduling.supervisor import WaitEnded


class TaskRaised(NamedTuple):
    """A task raised an exception on this worker. The channel carries only its text."""

    worker: int
    text: str


def name(member: SupervisedWorker) -> str:
    return f"worker {member.index} on {member.node}" if member.node else f"worker {member.index}"


def _problem(member: SupervisedWorker, key: int) -> str:
    if isinstance(error := member.failed.get(key), BaseException):
        return f"loading its data raised {summary(error)}"
    if member.has_no_room:
        return "Ray has no room to start it" + f" after its death: {member.last_exit}" * bool(
            member.last_exit
        )
    return error or member.problem


def _names(members: Sequence[SupervisedWorker], indices: Iterable[int], key: int) -> str:
    named = []
    for member in (members[index] for index in sorted(indices)):
        problem = _problem(member, key)
        named.append(name(member) + (f" ({problem})" if problem else ""))
    return ", ".join(named[:64]) + (f" and {len(named) - 64} more" if len(named) > 64 else "")


def of_job(job: Job, members: Sequence[SupervisedWorker], now: float) -> BaseException:
    """The error of a job that ended without a result."""
    code, key, reason = job.code, job.spec.key, job.reason
    safer = "raise tolerate=" if code.adaptive else "encode with a smaller k"
    if isinstance(reason, BaseException):
        return reason
    if reason is CLOSED:
        return CodedExecError(
            "the matrix or data was closed before this job ended. Wait for results before closing."
        )
    if isinstance(reason, TaskRaised) and job.outcome == "failed":
        return CodedExecError(f"{name(members[reason.worker])} could not compute its task: {reason.text}")
    if job.crashing_piece is not None:
        crashed = members[next(a.worker for a in reversed(job.attempts) if a.outcome == "failed")]
        return CodedExecError(
            f"part {job.crashing_piece} crashed each worker that ran the function on it"
            + f" ({name(crashed)}: {crashed.last_exit})" * bool(crashed.last_exit)
            + ". Try it on that part in the driver."
        )
    if job.outcome == "failed":
        sum_parts = range(code.groups if job.spec.runs_user_code else 0)
        lost = [
            str(part) for part in sum_parts if part not in job.pieces and job.gone >= {*code.holders[part]}
        ]
        parts = (
            f" No holder is left of part {', '.join(lost[:16])}, which may be what killed them."
            if lost
            else ""
        )
        dead = any(members[worker].is_gone for worker in job.gone)
        unloaded = any(key in members[worker].failed for worker in job.gone)
        causes = ["their restarts are used up or switched off"] * dead
        causes += ["they could not load the data again after a restart"] * unloaded
        remedies = ["make a new Cluster with more restarts="] * dead
        remedies += [
            "mend what load= or the data's source needs and give the data to the cluster again"
        ] * unloaded
        remedy = ", or ".join([*remedies, safer])
        return NotEnoughWorkers(
            f"too few of the {code.n} workers are left for k={code.k}, since {' or '.join(causes) or 'tasks failed'}. "
            f"Lost: {_names(members, job.gone, key)}.{parts} {remedy[0].upper()}{remedy[1:]}."
        )
    late = job.down | {attempt.worker for attempt in job.attempts if attempt.outcome == "stopped"}
    if not late:
        return JobTimeout(
            "the job's time ran out while it waited behind earlier jobs. Raise timeout=, or queue fewer."
        )
    return JobTimeout(
        f"the job had {len(job.pieces)} of the {code.groups * code.quota} results that it needs after "
        f"{now - job.began:.3g} s. No answer from {_names(members, late, key)}. Raise timeout=, or {safer}."
    )


def of_load(
    ended: WaitEnded, members: Sequence[SupervisedWorker], key: int, remedy: str
) -> BaseException | None:
    """The error of an `encode` or a `scatter`, or None if enough workers took their data."""
    for member in members:
        if (error := member.failed.get(key)) is not None:
            failure = CodedExecError(f"{name(member)} could not load its shard: {error}")
            failure.__cause__ = error if isinstance(error, BaseException) else None
            return failure
    if ended.enough:
        return None
    return NotEnoughWorkers(
        f"too few workers took their shards. Missing: {_names(members, ended.missing, key)}. "
        f"{remedy}, or make a new Cluster."
    )


def of_resize(
    ended: WaitEnded, members: Sequence[SupervisedWorker], size: Size, seconds: float, error: object
) -> BaseException | None:
    """The error of a new cluster or a resize, or None if it has its workers. `error` is why data could not move."""
    if ended.enough:
        return None
    if error is not None:
        failure = CodedExecError(f"the cluster keeps its size, since its data could not be moved: {error}")
        failure.__cause__ = error if isinstance(error, BaseException) else None
        return failure
    for member in (members[index] for index in ended.missing):
        if member.problem and not member.has_no_room:
            return NotEnoughWorkers(f"{name(member)} did not start: {member.problem}")
    return NotEnoughWorkers(
        f"only {size.most - len(ended.missing)} of {size.least} workers had started after {seconds:g} s. "
        f"Missing: {_names(members, ended.missing, 0)}. See `ray status` for what is free, and ask for fewer workers "
        "or less in ray_options, or raise start_timeout=."
    )
