"""The policy of sums and of products with no k, as docs/sums.md states it."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from virtual.script import Script

import coded_exec as ce
from coded_exec.codes.kinds.gaussian import Gaussian
from coded_exec.codes.layout import default_tolerate
from coded_exec.codes.replicated import ReplicatedParts
from coded_exec.codes.striped import StripedCode
from coded_exec.scheduling.forecast import Forecast, LatencyHistory
from coded_exec.scheduling.simulator import play


def placed(shares, spares, tolerate=1):
    """The code of a sum whose workers own these parts, and hold those spare ones."""
    n = len(shares)
    code = ReplicatedParts(n, n - tolerate, parts=sum(map(len, shares)), hosts=("",) * n)
    held = [share + spare for share, spare in zip(shares, spares, strict=True)]
    vars(code).update(own=list(map(len, shares)), held=held)
    return code


RING = placed([[0], [1], [2], [3], [4]], [[4], [0], [1], [2], [3]])  # each holds a copy of the one before
PAIRS = placed([[0, 1], [2, 3], [4, 5]], [[2, 3, 4, 5], [0, 1, 4, 5], [0, 1, 2, 3]])  # each holds everything
LONE = placed([[0], []], [[], [0]])
# Any 12 pieces decode. Worker w holds the plain pieces w, w + 3, w + 6 and w + 9, and then two of parity.
LARGE = StripedCode(3, 2, inner=Gaussian(18, 12), count=1)
# Each of the stripes 0-2, 3-5 and 6-8 needs two pieces. The workers hold 0 4 8, 6 1 5 and 3 7 2, with parity last.
STRIPES = StripedCode(3, 2, inner=Gaussian(3, 2), count=3)


class Adaptive(Script):
    """Its first job begins at time 0, with this forecast."""

    def __init__(self, code, *forecast, down=(), in_flight=1, **options):
        super().__init__(code.n, in_flight)
        self.history = LatencyHistory(Forecast(*forecast))
        for worker in down:
            self.unlink(worker)
        self.submit(code, self.history, **options)

    def finish(self, times, job=1):
        """Each of these workers answers its whole task at its time. Returns the pieces that the last one starts."""
        for worker, time in times.items():
            self.at(time).reply(job, worker)
        return self.started

    def wait(self):
        """Returns when the next spares start, and their pieces."""
        for _ in range(9):
            self.tick()
            if self.started or self.next_tick == math.inf:
                return self.now, self.started


# When an owner is late


def test_an_owner_is_late_at_five_quarters_of_the_median_share():
    script = Adaptive(RING)
    assert script.started == {0: [0], 1: [1], 2: [2], 3: [3], 4: [4]}
    assert script.finish({0: 6, 1: 7, 2: 8, 4: 9}) == {}
    assert (script.next_tick, script.tick(9.9)) == (10, [])
    assert script.wait() == (10, {4: [3]}) and script.next_tick == math.inf


def test_no_lag_under_two_milliseconds_counts():
    script = Adaptive(RING)
    script.finish(dict.fromkeys([0, 1, 2, 4], 0.001))
    assert script.wait() == (0.003, {4: [3]})


@pytest.mark.parametrize(("usual", "late"), [(2, 5), (6, 7.5), (50, 10)])
def test_recent_jobs_count_up_to_twice_this_ones_median(usual, late):
    script = Adaptive(RING, usual)
    script.finish(dict.fromkeys([0, 1, 2, 4], 4))
    assert script.wait() == (late, {4: [3]})


def test_until_a_majority_has_finished_the_limit_is_four_times_the_longest_share_known_or_ten_seconds():
    script = Adaptive(RING)
    assert script.next_tick == 10
    script.finish({0: 1})
    assert script.next_tick == 4.002
    script.finish({1: 2})
    assert script.wait() == (8.002, {0: [4]})
    assert Adaptive(RING, 3).next_tick == 12.002


def test_the_median_needs_no_more_owners_than_are_left_when_all_that_may_hang_do():
    script = Adaptive(placed([[0], [1], [2]], [[1, 2], [0, 2], [0, 1]], tolerate=2))
    script.finish({0: 4})
    assert script.wait() == (5, {0: [2]})


def test_with_no_spares_nobody_is_ever_late():
    assert Adaptive(placed([[0], [1]], [[], []], tolerate=0), timeout=99).next_tick == 99


def test_the_deadline_comes_before_any_later_timer():
    script = Adaptive(RING, 0, False, {3: 9}, timeout=8)
    assert script.next_tick == 8
    script.finish(dict.fromkeys([0, 1, 2, 4], 4))
    assert (script.tick(5), script.next_tick, script.tick()) == ([], 8, ["timeout 1"])


def test_an_owner_that_has_been_beating_its_spares_is_allowed_its_lag():
    script = Adaptive(RING, 0, False, {1: 2, 3: 3})
    script.finish({0: 4, 2: 4, 4: 4})
    assert (script.wait(), script.wait()) == ((10, {2: [1]}), (15, {4: [3]}))


def behind_a_stop(code, *forecast):
    """Job 2 begins at time 100, and worker 0 has owed the answer to a stop since 99.9."""
    script = Adaptive(code)
    script.finish(dict.fromkeys(code.originals[1:], 1))
    script.at(99.9).cancel(1)
    script.history = LatencyHistory(Forecast(*forecast))
    script.at(100).submit(code, script.history)
    return script


def test_the_time_of_an_owner_that_leaves_a_stop_unanswered_counts_from_that_stop():
    script = behind_a_stop(RING)
    script.finish(dict.fromkeys([1, 2, 3, 4], 104), job=2)
    assert script.wait() == (approx(99.9 + 5), {1: [0]})


def test_with_nothing_to_compare_it_with_such_an_owner_is_late_after_a_quarter_of_a_second():
    assert behind_a_stop(LONE).wait() == (approx(99.9 + 0.25), {1: [0]})
    assert behind_a_stop(LONE, 1).wait() == (approx(99.9 + 4.002), {1: [0]})
    assert Adaptive(LONE).wait() == (10, {1: [0]})


@pytest.mark.parametrize(("answered", "late"), [(101, 106), (103, 107)])
def test_an_owner_is_given_up_to_two_fifths_of_the_limit_to_finish_a_needless_spare(answered, late):
    script = behind_a_stop(RING)
    script.at(answered).answer("stopped", 1, 0)
    script.finish(dict.fromkeys([1, 2, 3, 4], 104), job=2)
    assert script.wait() == (late, {1: [0]})


def test_an_owner_whose_turn_came_late_is_still_judged_by_the_median_that_comes_afterwards():
    script = behind_a_stop(RING, 1)
    script.at(101).answer("stopped", 1, 0)
    script.tick(103.95)  # nobody is late yet
    script.finish(dict.fromkeys([1, 2, 3, 4], 103.96), job=2)
    assert script.wait() == (approx(101 + 1.25 * 3.96), {1: [0]})


def test_an_owner_that_is_late_or_down_needs_no_further_timer():
    script = Adaptive(RING)
    script.finish({0: 1})
    script.wait()
    script.finish({1: 5})
    assert script.next_tick == math.inf
    script = Adaptive(RING)
    script.finish(dict.fromkeys([0, 1, 2, 4], 4))
    script.unlink(3)
    assert (script.tick(5), script.next_tick) == ([], math.inf)


# Which spares start


def test_idle_holders_take_a_late_share_from_its_end_one_piece_each():
    script = Adaptive(PAIRS)
    script.finish({2: 4, 1: 4})
    assert script.wait() == (5, {2: [1], 1: [0]})
    assert script.reply(1, 2) == ["run 1 on 2"] and script.started == {2: [0]}
    assert script.reply(1, 1) == ["done 1"]
    assert script.jobs[1].pieces == {4: 2, 5: 2, 2: 1, 3: 1, 1: 2, 0: 1}


def test_a_late_owners_pieces_count_and_its_task_goes_on_while_any_of_them_is_needed():
    script = Adaptive(PAIRS)
    script.finish({2: 4, 1: 4})
    script.wait()
    assert script.reply(1, 0, count=1) == ["stop 1 on 1", "run 1 on 1"] and script.started == {1: [1]}
    assert script.reply(1, 0) == ["stop 1 on 1", "done 1"]


def test_an_owner_whose_share_others_have_done_is_stopped_and_then_helps():
    script = Adaptive(RING)
    script.finish({0: 4, 1: 4, 4: 4})
    assert script.wait() == (5, {4: [3]})
    assert script.reply(1, 4) == ["stop 1 on 3", "run 1 on 3"] and script.started == {3: [2]}


def test_a_worker_finishes_its_own_share_before_it_takes_a_spare():
    script = Adaptive(PAIRS, down=[0])
    assert script.started == {1: [2, 3], 2: [4, 5]}
    assert script.reply(1, 1, count=1) == []
    assert script.finish({1: 1}) == {1: [1]}


def test_the_spares_of_a_worker_that_is_down_start_at_once():
    assert Adaptive(LONE, down=[0]).started == {1: [0]}
    script = Adaptive(RING)
    script.finish({1: 1})
    assert script.unlink(0) == ["run 1 on 1"] and script.started == {1: [0]}


def test_an_idle_worker_that_dies_gets_no_spare_until_it_is_back():
    script = Adaptive(RING)
    script.finish({0: 4, 1: 4, 2: 4, 4: 4})
    script.unlink(4)
    assert script.wait() == (5, {})
    assert script.link(4) == ["run 1 on 4"] and script.started == {4: [3]}


def test_a_worker_that_comes_back_gets_its_parts_one_at_a_time():
    script = Adaptive(PAIRS)
    script.unlink(0)
    script.link(0)
    assert script.started == {0: [1]} and script.finish({0: 1}) == {0: [0]}
    assert script.next_tick == 10  # the time of one part is not taken for that of a share


def test_in_one_large_code_an_idle_worker_takes_all_its_parity_in_one_task():
    script = Adaptive(LARGE)
    script.finish({0: 4, 1: 4})
    assert script.wait() == (5, {0: [12, 15], 1: [13, 16]})
    assert script.tasks[1, 0].hold == 0.002
    assert script.finish({0: 6}) == {} and script.reply(1, 1) == ["done 1"]


def test_of_stripes_only_the_parity_of_those_that_are_short_starts():
    script = Adaptive(STRIPES)
    script.finish({0: 4, 1: 4})
    script.reply(1, 2, count=1)
    assert script.wait() == (5, {0: [8]})
    assert script.reply(1, 0) == ["done 1"]


def test_the_stripe_with_the_fewest_pieces_in_or_under_way_goes_first():
    """Workers 3 to 5 hold the parity of the stripes 0-5 and 12-17, all of whose plain pieces are lost."""
    script = Adaptive(StripedCode(6, 3, inner=Gaussian(6, 3), count=4), down=[0, 1, 2])
    assert [script.finish({worker: 1}) for worker in (3, 3, 4, 5)] == [
        {3: [15]},
        {3: [3]},
        {4: [16]},
        {5: [5]},
    ]


@pytest.mark.parametrize(("forecast", "hold"), [((), 0), ((4,), 5), ((0.001,), 0.003), ((4, True), 0.002)])
def test_an_owner_may_keep_its_pieces_for_the_usual_time_unless_the_job_is_eager(forecast, hold):
    assert Adaptive(LARGE, *forecast).tasks[1, 0].hold == hold


def test_an_eager_job_starts_parity_behind_each_share_with_no_timer():
    script = Adaptive(LARGE, 4, True)
    assert script.started[0] == [0, 3, 6, 9, 12, 15] and script.next_tick == math.inf
    script = Adaptive(STRIPES, 4, True)
    assert script.started[0] == [0, 4] and script.finish({0: 1}) == {0: [8]}
    assert script.next_tick == math.inf


# The wait rule


def test_plain_pieces_alone_are_not_checked():
    script = Adaptive(STRIPES, checked=True)
    script.finish({0: 1, 1: 1})
    assert script.reply(1, 2) == ["done 1"]


@pytest.mark.parametrize("checked", [False, True])
def test_an_eager_job_is_checked_if_it_has_a_wait_rule(checked):
    script = Adaptive(LARGE, 4, True, checked=checked)
    script.reply(1, 0)
    assert script.reply(1, 1)[0].startswith("check" if checked else "done")


def test_no_spare_starts_while_a_set_that_decodes_is_being_judged():
    script = Adaptive(LARGE, checked=True)
    script.finish({0: 4, 1: 4})
    script.wait()
    assert script.reply(1, 2)[0].startswith("check") and script.started == {}


def test_an_inaccurate_set_starts_the_parity_that_is_left_even_of_stripes_that_have_enough():
    script = Adaptive(STRIPES, 0, False, {2: 99}, checked=True, timeout=90)
    script.at(1).unlink(0)
    script.finish({1: 4, 2: 4})
    script.reply(1, 1)
    assert script.at(5).reply(1, 2) == ["check 1: [6, 1, 3, 7, 5, 2]"]
    assert script.link(0) == []
    assert script.judge(1, False) == ["run 1 on 0"] and script.started == {0: [8]}
    assert script.next_tick == 10


# What a job teaches the next


def test_a_finished_job_teaches_its_median_and_the_lags_of_late_owners():
    script = Adaptive(RING)
    for job, lags in (1, {}), (2, {4: 1.5}):
        script.finish({worker: script.now + (2 + worker) / 8 for worker in range(5)}, job)
        script.jobs[job].end("done", script.now)  # a second end teaches nothing
        assert script.history.forecast == Forecast(4 / 8, False, lags)
        script.submit(RING, script.history)


def test_if_too_few_owners_finish_for_a_median_the_longest_share_stands_in_for_it():
    script = Adaptive(PAIRS)
    script.finish({1: 2})
    script.wait()
    for _ in range(4):
        script.finish({1: script.now + 0.1})
    assert (script.jobs[1].outcome, script.history.forecast.share_time) == ("done", 2)


def test_a_job_that_did_not_finish_teaches_nothing():
    script = Adaptive(RING)
    script.finish({0: 1, 1: 1, 2: 1})
    script.cancel(1)
    assert script.history.forecast == Forecast()


def test_a_shares_time_adds_up_its_replies_and_leaves_out_parity():
    script = Adaptive(LARGE, 4, True)
    for worker in 0, 1:
        script.at(1).reply(1, worker, count=1)
    script.finish({0: 6, 1: 6})
    assert script.history.forecast.share_time == 4


def test_the_parity_that_follows_a_share_does_not_change_its_time():
    script = Adaptive(LARGE, 4, True)
    script.at(4).reply(1, 0, count=4)
    script.finish({0: 60})
    script.at(61).reply(1, 1, count=3)
    script.reply(1, 2, count=3)
    assert script.history.forecast.share_time == 4


def test_if_no_owner_finishes_the_fastest_spare_gives_a_shares_time():
    script = Adaptive(placed([[0, 1], [], []], [[], [0, 1], [0, 1]]))
    assert script.wait() == (10, {1: [1], 2: [0]})
    script.finish({1: 13, 2: 15})
    assert script.history.forecast.share_time == 2 * 3


@pytest.mark.parametrize(
    ("code", "case", "eager"),
    [
        (LARGE, "hangs", True),
        (LARGE, "catches up", False),
        (LARGE, "is stuck", False),
        (PAIRS, "hangs", False),
    ],
)
def test_only_parity_that_beats_an_owner_which_was_not_stuck_already_makes_jobs_eager(code, case, eager):
    script = Adaptive(code)
    if case == "is stuck":
        script.cancel(1)
        script.submit(code, script.history)
    for _ in range(2):
        job = len(script.specs)
        for worker in (1, 2) if case == "is stuck" else ():
            script.do("stopped", worker, job - 1, 0)
        script.finish(dict.fromkeys([1, 2], script.now + 4), job)
        script.wait()
        script.finish(dict.fromkeys([0] if case == "catches up" else [1, 2], script.now + 1), job)
        assert script.jobs[job].outcome == "done"
        for worker in range(3) if case != "is stuck" else ():
            script.answer("stopped", job, worker)
        script.submit(code, script.history)
    assert script.history.forecast.eager == eager


# Many jobs, in the simulator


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


def test_a_copy_waits_for_its_owner_to_be_late_until_that_is_known_to_be_slow():
    records = ce.simulate(times(lambda job: [1] * 11 + [99]), 12, jobs=20, parts=48)
    starts = [{attempt.start for attempt in record.attempts if attempt.chunk >= 4} for record in records]
    assert starts[0] == {1.25} and all(each == {1} for each in starts[4:])
    assert (records[0].elapsed, records[-1].elapsed) == (1.5, 1.25)


@pytest.mark.parametrize("options", [{"parts": 16}, {}], ids=["sum", "no k"])
@pytest.mark.parametrize("slower", [1.5, 2, 3])
def test_a_worker_that_is_always_slower_is_helped_at_once_and_then_no_longer(options, slower):
    """It is worker 3 for 30 jobs, worker 0 for the next 30, and then none."""
    slowness = times(lambda job: [slower if 30 <= job < 60 else 1, 1, 1, slower if job < 30 else 1])
    records, ideal = ce.simulate(slowness, 4, jobs=90, **options), 4 / (3 + 1 / slower)
    assert max(record.elapsed for record in records[8:30] + records[38:60]) <= 1.16 * ideal
    assert {round(work(record), 9) for record in records[72:]} == {4}


def test_noise_among_equal_workers_seldom_starts_a_spare_early():
    noisy = ce.Stragglers.custom(lambda job, n, size, rng: 1 + 0.1 * rng.exponential(size=n))
    records = ce.simulate(noisy, 4, jobs=500, parts=16)
    assert sum(map(work, records)) < 1.03 * 4 * 500


def test_a_large_part_is_told_from_a_slow_worker():
    """Part 0 takes ten times as long as any other, whoever runs it."""
    code, history, tried = ReplicatedParts(4, 3, parts=16, hosts=("",) * 4), LatencyHistory(), []
    ends = [np.cumsum([10 if part == 0 else 1 for part in held]).tolist() for held in code.held]
    for _ in range(200):
        job, elapsed = play(code, history, ends)
        tried.append(any(attempt.task == 0 and attempt.worker for attempt in job.attempts))
    assert sum(tried[20:]) <= 6 and elapsed == 10


def test_an_owner_that_keeps_beating_its_copies_is_left_alone():
    records = ce.simulate(times(lambda job: [1, 1, 1, 1.6]), 4, jobs=100, parts=4)
    assert work(records[0]) > 4 and sum(work(record) > 4 for record in records[20:]) <= 3


@pytest.mark.parametrize(
    ("n", "fullest", "expected"), [(1, 0, 0), (2, 0, 1), (13, 0, 4), (12, 6, 6), (12, 7, 3)]
)
def test_the_default_tolerance(n, fullest, expected):
    assert default_tolerate(n, fullest) == expected


@given(st.integers(2, 12), st.integers(1, 4), st.integers(1, 50), st.integers(0, 3))
def test_copies_go_to_different_hosts_and_are_spread(n, hosts, parts, tolerate):
    tolerate, names = min(tolerate, n - 1), tuple(f"host {worker % hosts}" for worker in range(n))
    code = ReplicatedParts(n, n - tolerate, parts=parts, hosts=names)
    assert sorted(part for share in code.shares for part in share) == list(range(parts))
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


def test_a_late_owner_is_stopped_only_once_all_of_its_parts_are_in():
    script = Adaptive(placed([[0, 1], [2], [3]], [[2, 3], [0], [1]]))
    script.finish({1: 1, 2: 1})
    assert script.wait()[1] == {1: [0], 2: [1]}
    assert script.reply(1, 1) == [] and 0 in script.jobs[1].running
