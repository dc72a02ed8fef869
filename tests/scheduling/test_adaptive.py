"""The policy of sums and of products with no k, on the simulator's clock."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coded_exec as ce
from coded_exec.codes.layout import default_tolerate
from coded_exec.codes.replicated import ReplicatedParts


def times(slowness):
    return ce.Stragglers.custom(lambda job, n, size, rng: size * np.array(slowness(job), float))


def work(record):
    return sum(attempt.size for attempt in record.attempts)


@pytest.mark.parametrize("options", [{}, {"code": "sparse"}, {"parts": 48}, {"tolerate": 6}])
def test_a_quiet_job_does_the_plain_work_alone_in_one_reply_a_worker(options):
    *_, record = ce.simulate(times(lambda job: np.linspace(1, 1.2, 12)), 12, jobs=3, **options)
    assert (record.elapsed, work(record), len(record.attempts)) == pytest.approx((1.2, 12, 12))


def test_parity_starts_at_once_while_it_is_needed_and_stops_within_ten_quiet_jobs():
    for calm in range(20, 31):
        slowness = times(lambda job, calm=calm: [1] * 11 + [1 if job >= calm else 99])
        records = ce.simulate(slowness, 12, jobs=calm + 30)
        assert [record.elapsed for record in records[1:3]] == pytest.approx([1.25 + 1 / 6, 1 + 1 / 6])
        assert all(max(a.chunk for a in r.attempts) == 0 for r in records[calm + 9 :])


def test_a_slow_workers_finished_pieces_count():
    """With four of twelve at half speed, three spare workers alone would not help."""
    records = ce.simulate(times(lambda job: [1] * 8 + [2] * 4), 12, jobs=5)
    assert records[-1].elapsed == pytest.approx(4 / 3)


def test_a_copy_never_starts_before_its_owner_is_late():
    records = ce.simulate(times(lambda job: [1] * 11 + [99]), 12, jobs=20, parts=48)
    assert {attempt.start for record in records for attempt in record.attempts if attempt.chunk >= 4} == {
        1.25
    }
    assert {record.elapsed for record in records} == {1.5}


def test_an_owner_that_keeps_beating_its_copies_is_left_alone():
    records = ce.simulate(times(lambda job: [1, 1, 1, 1.6]), 4, jobs=6, parts=4)
    assert work(records[0]) > 4 and work(records[-1]) == 4


@pytest.mark.parametrize(
    ("n", "fullest", "expected"), [(1, 0, 0), (2, 0, 1), (13, 0, 4), (12, 6, 6), (12, 7, 3)]
)
def test_the_default_tolerance(n, fullest, expected):
    assert default_tolerate(n, fullest) == expected


@given(st.integers(2, 12), st.integers(1, 4), st.integers(1, 50), st.integers(0, 3))
def test_copies_go_to_different_hosts_and_are_spread(n, hosts, parts, tolerate):
    tolerate, names = min(tolerate, n - 1), tuple(f"host {worker % hosts}" for worker in range(n))
    code = ReplicatedParts(n, n - tolerate, parts=parts, hosts=names)
    assert [part for share in code.shares for part in share] == list(range(parts))
    for part in range(parts):
        holders = [worker for worker, held in enumerate(code.held) for each in held if each == part]
        assert len(set(holders)) == len(holders) == tolerate + 1
        assert len({names[worker] for worker in holders}) == min(tolerate + 1, hosts, n)
    if hosts == 1:
        for owner, share in enumerate(code.shares):
            helpers = Counter(w for part in share for w in code.holders[part] if w != owner)
            assert len(helpers) == min(len(share) * tolerate, n - 1)


def test_the_wait_for_a_lone_owner_that_hangs_does_not_grow_from_job_to_job():
    records = ce.simulate(times(lambda job: [999 if job else 1, 1]), 2, jobs=30, parts=1)
    assert max(record.elapsed for record in records) == pytest.approx(4 + 1, abs=0.01)
