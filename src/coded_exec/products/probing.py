"""Chooses k for `k="auto"`, by timing the live workers at two task sizes and planning from those times alone."""

import contextlib
import statistics
import time
from bisect import bisect_left
from dataclasses import replace

import numpy as np

from ..codes.code import Code
from ..engine.context import Context, Lease
from ..engine.resident import ResidentData
from ..errors import AccuracyError, CodedExecError, JobTimeout, NotEnoughWorkers
from ..planning.planner import Plan, plan
from ..records import Record
from ..scheduling.policies import Immediately, Policy
from .loading import EncodingInputs, check_fit, load
from .shard_kernel import RollCall

MAX_JOBS = 400  # The most probing jobs at each task size.
MEMORY_SHARE = 0.8  # The share of a worker's free memory that the shards of a chosen k may take.


def check_plannable(code: Code, policy: Policy) -> None:
    if code.repeats or not code.counted or code.chunks > 1 or policy != Immediately():
        raise ValueError(
            "k='auto' plans for an MDS code whose tasks all start at once, in one chunk. To compare backups or "
            "chunks, log some jobs and give the records to ce.plan."
        )


def choose(
    context: Context, name: str, inputs: EncodingInputs, code: Code, tolerate: int, seconds: float
) -> Plan:
    """Probes for `seconds` in all, and plans the best k that leaves at least `tolerate` workers spare."""
    n, master = code.n, context.master
    alive = sum(w.state != "dead" and w.index in inputs.placement.workers for w in master.workers())
    if alive <= tolerate:
        raise NotEnoughWorkers(
            f"only {alive} workers are left, so {tolerate} cannot be spare. Lower tolerate=."
        )
    # A worker that has hung is not known to be dead. Count only those that answer a load of nothing.
    lease = Lease(master)
    alive = n - len(
        master.load(
            lease.key, dict.fromkeys(inputs.placement.workers, RollCall()), bool, context.timeout, "Try again"
        )
    )
    tolerate = min(tolerate, alive - 1)  # A hung worker is itself one of those tolerated.
    possible = _possible(context, inputs, code, alive, tolerate)
    # The largest k waits for the most workers, so it sees their whole times. A k of about half the workers has
    # larger tasks, which shows how times grow with size.
    sizes = dict.fromkeys([possible[-1], min(possible, key=lambda k: abs(k - alive / 2))])
    forward = replace(inputs, sources=inputs.sources[:1])
    each = seconds / len(sizes)
    records = [record for k in sizes for record in _probe(context, name, forward, replace(code, k=k), each)]
    if not any(attempt.outcome == "done" for record in records for attempt in record.attempts):
        raise CodedExecError(f"no task finished in the {seconds:g} s of probing. Raise probe=, or give k.")
    ks = [k for k in possible if k <= alive - tolerate]
    return plan(records, n, tolerate=tolerate, strategies=["mds"], ks=ks)


def _possible(context: Context, inputs: EncodingInputs, code: Code, alive: int, tolerate: int) -> list[int]:
    """The values of k that fit in memory, and at which a job can run at all."""
    stragglers = context.injection.stragglers
    ks = [k for k in range(1, alive + 1) if stragglers is None or stragglers.allows(code.n / k)]
    most = replace(code, k=max(k for k in ks if k <= alive - tolerate))
    check_fit(context, inputs.bytes_each(most), most, inputs.placement)
    room = MEMORY_SHARE * context.room(inputs.placement)
    # Shards shrink as k grows, so the values that fit are those from some point on.
    first = bisect_left(ks, True, key=lambda k: k >= most.k or inputs.bytes_each(replace(code, k=k)) <= room)
    return ks[first:]


def _probe(context: Context, name: str, inputs: EncodingInputs, code: Code, seconds: float) -> list[Record]:
    """Loads the matrix under this code, multiplies by it for `seconds`, and returns those jobs' records."""
    records: list[Record] = []

    def keep(record: Record) -> None:
        records.append(record)
        context.recorder.write(record)

    with contextlib.closing(ResidentData(context, name, Immediately(), "matrix")) as resident:
        resident.keep = keep
        # A worker may have hung since the roll call, so go on with any that take their shards.
        (product,) = load(resident, inputs, code, "probe", enough=bool)
        x = (product.codec.field or np.asarray)(np.ones(product.codec.shape[1], dtype=int))
        end, timeout = time.monotonic() + seconds, seconds
        while len(records) < MAX_JOBS and (left := end - time.monotonic()) > 0:
            with contextlib.suppress(JobTimeout, AccuracyError):  # Such a job still shows its tasks' times.
                resident.run(product.prepare(x), min(left, timeout))
            if done := [attempt.end for attempt in records[-1].attempts if attempt.outcome == "done"]:
                # Cut later jobs short, so that waiting for one hung worker cannot use up all the time.
                timeout = max(seconds / 4, 20 * statistics.median(done))
    return records[1:] if len(records) > 3 else records  # The first job pays for paging the shards in.
