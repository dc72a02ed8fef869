"""How measured times set the size of a batch, and how the budget for backups is spent and earned."""

import math

import pytest

import coded_exec as ce
from coded_exec.executor.history import FunctionHistory


def batch_sizes(*timings):
    """The size that is advised after each timing, which is (items, seconds for each)."""
    history, sizes = FunctionHistory(1), []
    for items, seconds in timings:
        history.record_work(items, items * seconds)
        sizes.append(history.batch_size)
    return sizes


def budget_with_a_batch(policy=None, history=None):
    """Its one candidate began at time 100. By default the policy's delay is 1 s."""
    budget = (history or FunctionHistory(1)).budget(policy or ce.After(1))
    budget.candidates.set("batch", 100)
    return budget


def waste(budget, seconds=10):
    budget.record_race(seconds, seconds, backup_won=False, loser_finished=True)


def win(budget):
    budget.record_race(10, 1, backup_won=True, loser_finished=True)


def backups_left(budget):
    """Wastes backups until the delay grows, and counts them."""
    return next(wasted for wasted in range(1, 99) if waste(budget) or budget.next_tick() > 101)


def test_a_function_that_has_never_run_goes_one_item_at_a_time():
    assert FunctionHistory(4).batch_size == 1


def test_a_batch_takes_about_20_ms_and_has_at_least_one_item():
    assert batch_sizes((100, 0.0019)) == [10]
    assert batch_sizes((1, 5)) == [1]


def test_batches_grow_eightfold_from_the_largest_that_was_timed_up_to_1024():
    assert batch_sizes((1, 0), (8, 0), (2, 0), (64, 0), (512, 0)) == [8, 64, 64, 512, 1024]


def test_batches_shrink_at_once_and_grow_back_by_halving_the_estimate():
    assert batch_sizes((200, 0), (200, 0.0064), (200, 0), (200, 0), (200, 0.0008)) == [1024, 3, 6, 12, 16]


@pytest.mark.parametrize(("slots", "kept"), [(1, 256), (100, 800)])
def test_only_the_latest_durations_are_kept_and_they_are_sorted(slots, kept):
    history, times = FunctionHistory(slots), [number * 37 % 1009 for number in range(1000)]
    for seconds in times:
        history.record_latency(seconds)
    assert history.durations == sorted(times[-kept:])


def test_each_of_the_latest_16_policies_keeps_its_own_budget():
    history = FunctionHistory(1)
    budgets = [history.budget(ce.After(seconds)) for seconds in range(17)]
    assert [history.budget(ce.After(seconds)) for seconds in range(1, 17)] == budgets[1:]
    assert history.budget(ce.After(0)) not in budgets


def test_the_earliest_candidate_is_late_first():
    budget = FunctionHistory(1).budget(ce.After(1))
    assert budget.next_tick() == math.inf
    budget.candidates.set("second", 7)
    budget.candidates.set("first", 5)
    assert budget.next_tick() == 6


@pytest.mark.parametrize(("running", "delay"), [(0, 3), (2, 3), (3, 10)])
def test_the_peers_are_the_finished_batches_and_the_running_ones(running, delay):
    history = FunctionHistory(1)
    budget = budget_with_a_batch(ce.Speculative(), history)
    for _ in range(3):
        history.record_latency(2)
    budget.running += running
    assert budget.next_tick() == 100 + delay


def test_after_three_wasted_backups_only_twice_the_slowest_is_late():
    budget = budget_with_a_batch()
    for seconds in 4, 6, 5:
        assert budget.next_tick() == 101
        waste(budget, seconds)
    assert budget.next_tick() == 112
    for seconds in 8, 2:
        budget.record_success(seconds)
        assert budget.next_tick() == 116


def test_a_spent_budget_never_makes_a_backup_earlier_than_the_policy_would():
    budget = budget_with_a_batch()
    for _ in range(3):
        waste(budget, 0.1)
    assert budget.next_tick() == 101


def test_slow_items_from_before_the_budget_ran_out_are_forgotten():
    budget = budget_with_a_batch()
    waste(budget, 50)
    waste(budget, 50)
    budget.record_success(50)
    waste(budget, 3)
    assert budget.next_tick() == 106


@pytest.mark.parametrize(
    ("original", "backup_won", "loser_finished", "left"),
    [
        pytest.param(3.1, True, True, 6, id="a much quicker winner pays for three"),
        pytest.param(3.1, True, False, 6, id="also if the original was killed"),
        pytest.param(3.0, True, True, 2, id="a slightly quicker winner was wasted"),
        pytest.param(3.0, True, False, 3, id="unless the original was killed before that showed"),
        pytest.param(3.1, False, True, 3, id="a quick loser only started late"),
        pytest.param(3.1, False, False, 2, id="but one that was killed was not quick"),
        pytest.param(2.0, False, True, 2, id="an equally slow loser was wasted"),
    ],
)
def test_what_a_backup_of_two_seconds_costs(original, backup_won, loser_finished, left):
    budget = budget_with_a_batch()
    budget.record_race(original, 2, backup_won, loser_finished)
    assert backups_left(budget) == left


def test_the_budget_stays_between_none_and_ten():
    budget = budget_with_a_batch()
    for _ in range(20):
        waste(budget)
    win(budget)
    assert backups_left(budget) == 3
    for _ in range(20):
        win(budget)
    budget.record_success(1)
    assert backups_left(budget) == 10


def test_500_finished_batches_pay_for_a_backup_but_for_no_more_than_three():
    budget = budget_with_a_batch()
    backups_left(budget)
    for batches, late_at in (490, 120), (20, 101), (2000, 101):
        for _ in range(batches):
            budget.record_success(1)
        assert budget.next_tick() == late_at
    assert backups_left(budget) == 3
