import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coded_exec as ce
from coded_exec.codes.layout import layout
from coded_exec.scheduling.fixed import FixedJob
from coded_exec.scheduling.job import WorkerView

POLICIES = [ce.Immediately(), ce.After(1), ce.Speculative(quantile=0.5, minimum=0, fallback=3)]
PARITY = np.vstack([np.eye(2), [1, 1]])
PRODUCT = np.kron(PARITY, PARITY)


class Job(FixedJob):
    """Each event returns the workers that it starts and stops. `accurate` answers the wait rule at once."""

    def __init__(self, code, policy, timeout=math.inf, accurate=None):
        super().__init__(policy, code, WorkerView([""] * code.n, [0.0] * code.n), 0.0)
        self.timeout, self.accurate = timeout, accurate

    def answers(self, now):
        while self.to_check:
            asked, self.to_check = self.to_check, ()
            self.judged(self.accurate(asked), now)
        start, stop = ([task.worker for task in tasks] for tasks in (self.starts, self.stops))
        self.starts, self.stops = [], []
        return SimpleNamespace(start=start, stop=stop)

    def begin(self, down=()):
        return self.answers(super().begin(down, (), self.timeout, bool(self.accurate)))

    def result(self, worker, chunk, now):
        if (task := self.running.get(worker)) and task.next == chunk:
            super().result(task, 1, 0.0, now)
        return self.answers(now)

    def lost(self, worker, now, **options):
        return self.answers(super().lost(worker, now, **options))

    def back(self, worker, now):
        return self.answers(super().back(worker, now))

    def tick(self, now):
        return self.answers(super().tick(now))


def job_of(n, k, policy=POLICIES[0], code=None, chunks=1, **options):
    return Job(layout(code, n, k, chunks), policy, **options)


@st.composite
def codes(draw):
    """A layout, and a generator whose rank is the oracle for which pieces decode."""
    kind = draw(st.sampled_from(["mds", "repetition", "product"]))
    if kind == "product":
        return layout(ce.LinearCode(PRODUCT), 9, 4), PRODUCT
    n = draw(st.integers(1, 7))
    k = draw(st.integers(1, n))
    if kind == "repetition":
        return layout(kind, n, k), np.eye(k)[np.arange(n) % k]
    chunks = draw(st.integers(1, 3))
    return layout(None, n, k, chunks), np.random.default_rng(0).standard_normal((n * chunks, k * chunks))


EVENTS = st.tuples(
    st.sampled_from(["result"] * 4 + ["lost", "gone", "back", "tick"]),
    st.integers(0, 99),
    st.floats(0, 1),
)


@settings(max_examples=600)
@given(
    codes(),
    st.sampled_from(POLICIES),
    st.lists(EVENTS, max_size=40),
    st.booleans(),
    st.sets(st.integers(0, 8)),
)
def test_a_job_ends_once_and_only_on_a_set_that_decodes(code, policy, events, checked, absent):
    plan, generator = code
    n, chunks = plan.n, plan.chunks
    job = Job(plan, policy, 100.0, (lambda pieces: len(pieces) > plan.k * chunks) if checked else None)
    working, sent, down, gone, now = {}, set(), {w for w in absent if w < n}, set(), 0.0

    def decodes(pieces):
        return bool(pieces) and np.linalg.matrix_rank(generator[sorted(pieces)]) == generator.shape[1]

    def obey(actions):
        for task in actions.stop:
            del working[task]
        for task in actions.start:
            assert task not in working and task not in down
            working[task] = 0

    def reply(task):
        chunk = working.pop(task)
        if chunk + 1 < chunks:
            working[task] = chunk + 1
        sent.add(task * chunks + chunk)
        obey(job.result(task, chunk, now))

    obey(job.begin(down))
    for kind, choice, step in events:
        now += step
        ended, task = job.outcome, choice % n
        if kind == "result" and working:
            reply(sorted(working)[choice % len(working)])
        elif kind in ("lost", "gone"):
            working.pop(task, None)
            down.add(task)
            gone.update([task] * (kind == "gone" and not ended))
            obey(job.lost(task, now, for_good=kind == "gone"))
        elif kind == "back" and task not in gone:
            down.discard(task)
            obey(job.back(task, now))
        elif kind == "tick":
            obey(job.tick(now))
        assert ended in (None, job.outcome)

    # From here on, every worker that can come back does, and answers without any timer.
    for task in sorted(down - gone):
        down.remove(task)
        obey(job.back(task, now))
    while working:
        reply(min(working))
    possible = sent | {task * chunks + chunk for task in set(range(n)) - gone for chunk in range(chunks)}
    assert job.outcome == ("done" if decodes(possible) else "failed")
    assert set(job.pieces) == sent
    assert decodes(sent) == (job.outcome == "done")
    assert all(attempt.start <= attempt.end for attempt in job.attempts)
    assert job.next_tick == math.inf


def test_hedging_starts_one_spare_for_a_lost_worker_and_all_when_late():
    job = job_of(6, 3, ce.After(2))
    assert list(job.begin().start) == [0, 1, 2]
    assert list(job.lost(1, 0.5).start) == [3]
    assert list(job.tick(1.9).start) == []
    assert list(job.tick(2).start) == [4, 5]


def test_only_unfinished_originals_get_a_copy_and_a_winner_stops_its_twin():
    job = job_of(6, 3, ce.After(2), "repetition")
    job.begin()
    job.result(0, 0, 1)
    assert list(job.tick(2).start) == [4, 5]
    assert list(job.result(4, 0, 3).stop) == [1]
    assert list(job.result(2, 0, 4).stop) == [5]
    assert (job.outcome, job.used) == ("done", (0, 2, 4))


def test_speculation_compares_with_the_median_or_falls_back():
    job = job_of(6, 4, ce.Speculative(quantile=0.75, multiplier=2, fallback=50))
    job.begin()
    for task, time in enumerate([1, 2]):
        job.result(task, 0, time)
    assert job.next_tick == 50
    job.result(2, 0, 3)
    assert job.next_tick == 4


@pytest.mark.parametrize("ending", ["time", "death", "result"])
def test_the_wait_for_a_better_set_is_bounded(ending):
    job = job_of(3, 2, accurate=lambda pieces: len(pieces) == 3)
    job.begin()
    job.result(0, 0, 1)
    job.result(1, 0, 5)
    assert (job.outcome, job.next_tick) == (None, 10)
    {"time": lambda: job.tick(10), "death": lambda: job.lost(2, 6), "result": lambda: job.result(2, 0, 6)}[
        ending
    ]()
    assert (job.outcome, len(job.pieces)) == ("done", 3 if ending == "result" else 2)


def test_there_is_no_wait_for_a_worker_that_is_already_down():
    job = job_of(3, 2, accurate=lambda pieces: False)
    job.begin(down=[2])
    job.result(0, 0, 1)
    job.result(1, 0, 2)
    assert job.outcome == "done"


def test_a_timeout_censors_the_running_attempts():
    job = job_of(3, 2, timeout=5)
    job.begin()
    job.result(1, 0, 1)
    assert list(job.tick(5).stop) == [0, 2]
    assert job.outcome == "timeout"
    assert [(a.task, a.end, a.outcome) for a in job.attempts] == [
        (1, 1, "done"),
        (0, 5, "stopped"),
        (2, 5, "stopped"),
    ]
