"""Which kept pieces count. There are two workers, which own two parts each and hold each other's."""

import math

from coded_exec.codes.replicated import ReplicatedParts
from coded_exec.scheduling.chained_sum import ChainedSum
from coded_exec.scheduling.forecast import LatencyHistory
from coded_exec.scheduling.job import WorkerView


def begun():
    code = ReplicatedParts(2, 1, parts=4, hosts=("a", "b"))
    job = ChainedSum(LatencyHistory(), code, WorkerView(["a", "b"], [0.0, 0.0]), 0.0)
    job.begin((), (), math.inf, checked=False)
    return job


def test_a_plan_is_outdated_only_when_a_segment_takes_the_place_of_a_shorter_one():
    job = begun()
    assert not job.keep(0, [(0, 1)], b"form", 1.0)
    assert not job.keep(1, [(0, 1)], b"form", 1.0)
    assert job.keep(0, [(0, 2), (2, 3)], b"form", 1.0)
    assert job.segments == {0: {0: 2, 1: 1}, 2: {0: 3}}


def test_what_an_avoided_worker_keeps_is_asked_of_the_other_holder():
    job = begun()
    job.avoided = {0}
    for worker, name in (1, (2, 4)), (0, (0, 2)):
        job.keep(worker, [name], b"form", 1.0)
        job.result(job.running[worker], 2, 0.01, 0.01)
    assert job.pieces == {2: 1, 3: 1} and not job.is_settled
    assert job.code.held[1][job.running[1].first] in (0, 1)
