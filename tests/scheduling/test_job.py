"""What every job does, and when one with a given k starts its spares."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple
from virtual.script import Script

import coded_exec as ce
from coded_exec.codes.layout import layout
from coded_exec.codes.replicated import ReplicatedParts
from coded_exec.scheduling.fixed import FixedJob
from coded_exec.scheduling.forecast import Forecast, LatencyHistory
from coded_exec.scheduling.job import WorkerView, is_due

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


def test_a_spare_starts_at_once_for_each_original_that_is_down_and_no_more_when_it_is_back():
    job = job_of(6, 3, ce.After(0.5))
    assert job.begin(down=[0, 1, 3]).start == [2, 4, 5]
    assert job.back(0, 0.1).start == [] and job.lost(4, 0.2).start == [0]
    assert job.lost(5, 0.3).start == [] and job.back(1, 0.4).start == [1]


def test_under_repetition_only_a_copy_of_the_lost_block_makes_up_for_it():
    job = job_of(9, 3, ce.After(2), "repetition")
    job.begin()
    job.result(0, 0, 1)
    assert job.lost(2, 1).start == [5]
    job = job_of(9, 3, ce.After(2), "repetition")
    assert job.begin(down=[0, 2, 5]).start == [1, 3, 8]


def test_the_pieces_that_a_lost_worker_sent_need_no_making_up():
    job = job_of(4, 2, ce.After(2))
    job.begin()
    job.result(0, 0, 1)
    assert job.lost(0, 1).start == [] and job.lost(1, 1).start == [2]


@pytest.mark.parametrize("policy", [ce.Immediately(), ce.After(1)])
def test_once_all_have_started_a_worker_that_is_back_starts_too_and_only_the_deadline_is_left(policy):
    job = job_of(4, 2, policy, timeout=9)
    job.begin(down=[3])
    job.tick(1)
    job.result(0, 0, 1)
    assert (job.back(3, 2).start, job.back(3, 2).start, job.next_tick) == ([3], [], 9)
    job.lost(0, 3)
    assert job.back(0, 4).start == []  # its piece is in


def test_a_worker_that_is_back_starts_its_shard_again_unless_all_of_it_is_in():
    job = job_of(2, 2, chunks=3)
    job.begin()
    job.result(0, 0, 1)
    job.result(0, 1, 1)
    job.lost(0, 2)
    assert job.back(0, 3).start == [0]


def test_a_delay_and_the_durations_that_set_it_count_from_the_jobs_beginning_and_only_whole_tasks_count():
    script = Script(3)
    policy = ce.Speculative(quantile=0.5, multiplier=2, fallback=50)
    script.at(100).submit(layout(None, 3, 2, chunks=2), policy, timeout=40)
    script.at(101).reply(1, 0, count=1)
    assert script.next_tick == 140
    script.at(103).reply(1, 0)
    assert (script.next_tick, script.tick()) == (106, ["run 1 on 2"])


def test_a_job_that_has_ended_ignores_every_event():
    job = job_of(3, 2, ce.After(1))
    job.begin(down=[2])
    job.end("cancelled", 1, "why")
    job.answers(1)
    job.judged(False, 2)
    job.end("failed", 2)
    assert job.back(2, 2).start == job.lost(0, 2).start == job.tick(math.inf).start == []
    assert (job.outcome, job.reason, job.down, job.used) == ("cancelled", "why", {2}, ())


def test_a_job_that_cannot_finish_fails_but_pieces_from_a_worker_that_has_gone_still_count():
    job = job_of(3, 2)
    job.begin()
    job.result(0, 0, 1)
    job.lost(0, 2, for_good=True)
    job.lost(1, 2, for_good=True)
    job.lost(2, 2)
    assert (job.outcome, job.back(1, 3).start) == (None, [])
    job.lost(2, 3, for_good=True)
    assert job.outcome == "failed"


def test_enough_pieces_do_not_end_a_job_unless_they_decode():
    job = job_of(9, 4, code=ce.LinearCode(PRODUCT))
    job.begin()
    for worker in 0, 1, 2, 3:  # the third is the sum of the first two
        job.result(worker, 0, 1)
    assert job.outcome is None
    job.result(4, 0, 1)
    assert job.outcome == "done"


@pytest.mark.parametrize(
    ("spent", "done", "total", "hold", "due"),
    [(4, 2, 9, 6.1, False), (4, 2, 9, 6, True), (4, 2, 2, 99, True), (0, 1, 9, 0, True)],
)
def test_a_worker_keeps_its_pieces_while_the_next_should_end_within_the_hold(spent, done, total, hold, due):
    assert is_due(spent, done, total, hold) == due


# The wait rule, with verdicts that take time


def checked(n=5, k=2, policy=None, **options):
    """A job that began at time 10, and at 12 asked about the pieces of its first k workers."""
    script = Script(n)
    script.at(10).submit(layout(None, n, k), policy, checked=True, **options)
    actions = [script.at(12).reply(1, worker) for worker in range(k)]
    assert actions[-1] == ([f"check 1: {list(range(k))}"] if k < n else ["done 1"])
    return script


def test_a_job_with_no_redundancy_is_not_checked():
    assert checked(2, 2).jobs[1].outcome == "done"


def test_an_accurate_set_is_decoded_without_the_pieces_that_came_after_it():
    script = checked()
    assert (script.reply(1, 4), script.judge(1, True)) == ([], ["done 1"])
    assert script.jobs[1].used == (0, 1)


def test_an_inaccurate_set_is_asked_about_again_with_the_pieces_that_came_after_it():
    script = checked()
    script.reply(1, 4)
    assert script.judge(1, False) == ["check 1: [0, 1, 4]"]
    assert (script.judge(1, False), script.reply(1, 2)) == ([], ["check 1: [0, 1, 4, 2]"])


@pytest.mark.parametrize(("timeout", "end"), [(math.inf, 16), (5, 15)])
def test_the_first_inaccurate_set_starts_every_spare_and_doubles_the_jobs_time_at_most(timeout, end):
    script = checked(4, policy=ce.After(99), timeout=timeout)
    assert script.at(13).judge(1, False) == ["run 1 on 2", "run 1 on 3"]
    script.at(14).reply(1, 2)
    script.judge(1, False)
    assert (script.next_tick, script.tick()) == (end, ["done 1"])


def test_a_death_does_not_end_a_job_while_a_verdict_or_a_piece_may_still_come():
    script = checked(3)
    assert (script.unlink(2, dead=True), script.judge(1, False)) == ([], ["done 1"])
    script = checked(4)
    script.judge(1, False)
    assert (script.unlink(2, dead=True), script.unlink(3)) == ([], ["done 1"])


def test_a_copy_is_not_stopped_by_the_piece_that_completes_a_set_which_is_still_to_be_judged():
    script = Script(4)
    script.submit(layout("repetition", 4, 2), checked=True)
    assert (script.reply(1, 0), script.reply(1, 1)) == (["stop 1 on 2"], ["check 1: [0, 1]"])


# Attempts and crashes


def sum_of(parts, n=2, k=1):
    return ReplicatedParts(n, k, parts=parts, hosts=("",) * n)


def test_an_attempt_names_its_task_place_worker_node_and_size():
    script = Script(2, nodes="ma")
    script.at(10).submit(layout(None, 2, 1, chunks=4))
    script.at(11).reply(1, 1, count=1)
    script.at(13).reply(1, 1, count=2)
    script.at(14).cancel(1)
    assert list(map(astuple, script.jobs[1].attempts)) == [
        (1, 0, 1, "a", 0.5, 0, 1, "done"),
        (1, 1, 1, "a", 1.0, 1, 3, "done"),
        (0, 0, 0, "m", 0.5, 0, 4, "stopped"),
        (1, 3, 1, "a", 0.5, 3, 4, "stopped"),
    ]
    assert script.jobs[1].pieces == {4: 1, 5: 1, 6: 1}


@pytest.mark.parametrize(("silence", "size"), [(4.9, 0.75), (5, 0.25)])
def test_a_stopped_attempt_covers_all_that_the_worker_may_have_been_holding_back(silence, size):
    script = Script(2)
    script.submit(sum_of(8), LatencyHistory(Forecast(share_time=4)))
    script.at(1).reply(1, 1, count=1)
    script.at(1 + silence).cancel(1)
    attempts = [(a.task, a.chunk, a.size) for a in script.jobs[1].attempts if a.worker == 1]
    assert attempts == [(4, 0, 0.25), (5, 1, size)]


@pytest.mark.parametrize("tolerate", [0, 1, 2])
def test_a_part_is_blamed_once_it_has_crashed_two_more_workers_than_the_job_tolerates(tolerate):
    script = Script(3)
    script.submit(sum_of(3, 3, 3 - tolerate), LatencyHistory(), runs_user_code=True)
    for _ in range(tolerate + 1):
        assert script.link(1) == ["run 1 on 1"] and script.started == {1: [1]}
    assert script.link(1) == ["failed 1"] and script.jobs[1].crashing_piece == 1


def test_a_loss_that_is_not_called_a_crash_blames_no_piece():
    job = job_of(1, 1)
    job.begin()
    for now in range(3):
        job.lost(0, now)
        assert job.back(0, now).start == [0]


def test_a_crash_in_a_longer_task_counts_against_each_piece_that_it_owed_but_blames_none():
    script = Script(1)
    script.submit(sum_of(3, 1), LatencyHistory(), runs_user_code=True)
    script.reply(1, 0, count=1)
    script.link(0)
    script.reply(1, 0)
    assert script.link(0) == ["failed 1"] and script.jobs[1].crashing_piece == 1
    script = Script(1)
    script.submit(layout(None, 1, 1, chunks=2), runs_user_code=True)
    assert [script.link(0) for _ in range(4)] == [["run 1 on 0"]] * 4


# Any events in any order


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


@settings(max_examples=300)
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
