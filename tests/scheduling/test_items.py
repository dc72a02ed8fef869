import itertools
import math
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

import coded_exec as ce
from coded_exec.scheduling.items import MapJob

POLICIES = [None, ce.Immediately(), ce.After(1), ce.Speculative(minimum=0, fallback=2)]
EVENTS = st.tuples(st.sampled_from(["done", "raise", "crash", "wait"]), st.integers(0, 99), st.floats(0, 2))


@settings(max_examples=400)
@given(st.integers(1, 9), st.integers(1, 4), st.sampled_from(POLICIES), st.lists(EVENTS, max_size=60))
def test_every_item_ends_once_whatever_happens(items, slots, policy, events):
    job, workers = MapJob(items, slots, policy, timeout=6, retries=2), itertools.count()
    running, verdicts, starts, now = {}, {}, Counter(), 0.0

    def settle(verdict):
        assert verdict.item not in verdicts
        verdicts[verdict.item] = verdict.outcome
        assert verdict.outcome != "failed" or not verdict.stop  # a failure never beats a running try
        for worker in verdict.stop:
            del running[worker]
        assert verdict.item not in running.values()

    for kind, choice, step in itertools.chain(events, [("done", 0, 0)] * items):
        for want in job.wants(now):
            worker = next(workers)
            job.started(want.item, worker, "", now)
            running[worker] = want.item
            starts[want.item] += 1
        assert len(set(running.values())) <= slots
        assert max(Counter(running.values()).values(), default=0) <= (2 if policy else 1)
        now += step
        if running and kind != "wait":
            worker = sorted(running)[choice % len(running)]
            del running[worker]
            verdict = (
                job.done(worker, now) if kind == "done" else job.failed(worker, now, crashed=kind == "crash")
            )
            if verdict:
                settle(verdict)
        for verdict in job.expired(now):
            settle(verdict)
    assert job.over and sorted(verdicts) == list(range(items)) and not running
    assert max(starts.values()) <= 2 * (1 + 2)  # an original and a copy, and both again for each retry
    assert len(job.attempts) == sum(starts.values())


def test_copies_start_although_every_slot_is_hung():
    job = MapJob(10, 2, ce.Speculative(fallback=3), math.inf, 0)
    for want in job.wants(0):
        job.started(want.item, want.item, "", 0)
    assert (job.wants(1), job.alarm(1)) == ([], 3)
    assert job.wants(3) == [(0, 0), (1, 1)]


def test_speculation_leaves_short_tasks_alone():
    job = MapJob(5, 5, ce.Speculative(), math.inf, 0)
    for item in range(5):
        job.started(item, item, "", 0)
    for item in range(4):
        job.done(item, 0.002)
    assert job.wants(0.02) == []
    assert job.wants(1) == [(4, 4)]
