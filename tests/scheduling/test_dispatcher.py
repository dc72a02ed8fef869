"""The dispatcher's rules, one event at a time."""

import gc
import math
import weakref

import pytest
from virtual.script import Script

import coded_exec as ce
from coded_exec.codes.layout import layout
from coded_exec.scheduling.dispatcher import CLOSED

ONE, EITHER, BOTH = layout(None, 1, 1), layout(None, 2, 1), layout(None, 2, 2)
HALVES = layout(None, 2, 1, chunks=2)
NOTHING = []


# The queue


def test_jobs_begin_in_order_as_places_come_free():
    script = Script(1)
    assert script.submit(ONE) == ["begin 1", "run 1 on 0"]
    assert script.submit(ONE) == script.submit(ONE) == NOTHING
    assert script.next_tick == math.inf
    assert script.at(1).reply(1, 0) == ["done 1", "begin 2", "run 2 on 0"]
    assert script.jobs[2].began == 1


@pytest.mark.parametrize("ending", ["cancel", "timeout", "raise", "death", "verdict"])
def test_however_a_job_ends_the_next_takes_its_place(ending):
    script = Script(2)
    script.submit(EITHER if ending == "verdict" else BOTH, timeout=5, checked=True)
    script.submit(EITHER)
    script.reply(1, 0)
    actions = {
        "cancel": lambda: script.cancel(1),
        "timeout": script.tick,
        "raise": lambda: script.answer("failed", 1, 1, "why"),
        "death": lambda: script.unlink(1, dead=True),
        "verdict": lambda: script.judge(1, True),
    }[ending]()
    outcome = {"cancel": "cancelled", "timeout": "timeout", "verdict": "done"}.get(ending, "failed")
    assert actions[:3] == [f"{outcome} 1", "begin 2", "run 2 on 0"]


def test_a_cancelled_job_ends_once_with_its_reason_whether_queued_or_running():
    script = Script(1)
    script.submit(ONE)
    script.submit(ONE)
    assert (script.cancel(2), script.cancel(1)) == (["cancelled 2"], ["cancelled 1"])
    assert script.jobs[1].reason == script.jobs[2].reason == "by the test"
    assert script.cancel(1) == script.cancel(2) == script.judge(1, True) == NOTHING


def test_a_deadline_counts_the_time_in_the_queue_and_a_timeout_does_not():
    script = Script(1)
    script.submit(ONE)
    for options in {"deadline": 7}, {"deadline": 3}, {"timeout": 2}, {"deadline": 20, "timeout": 15}:
        script.submit(ONE, **options)
    assert (script.next_tick, script.tick(2.9)) == (3, NOTHING)
    assert (script.tick(3), script.next_tick, script.tick()) == (["timeout 3"], 7, ["timeout 2"])
    script.at(10).reply(1, 0)
    assert (script.next_tick, script.tick()[:2]) == (12, ["timeout 4", "begin 5"])
    assert (script.tick(13), script.next_tick) == (NOTHING, 20)


def test_a_job_whose_deadline_has_come_is_never_sent():
    script = Script(1)
    assert script.at(5).submit(ONE, deadline=5) == ["timeout 1"]


def test_the_earliest_deadline_is_kept_when_most_of_the_queue_is_cancelled():
    script = Script(1)
    script.submit(ONE)
    for deadline in 1, 9, 2, 10, 11, 3, 4:
        script.submit(ONE, deadline=deadline)
    for job in 2, 4, 5, 6:
        script.cancel(job)
    assert [script.tick() for _ in range(3)] == [["timeout 7"], ["timeout 8"], ["timeout 3"]]


def test_the_queue_lets_go_of_cancelled_jobs():
    script, policies = Script(1), weakref.WeakSet()
    script.submit(ONE)
    for job in range(2, 12):
        policies.add(policy := ce.After(job))
        script.submit(ONE, policy, deadline=99)
    for job in range(3, 12):
        script.cancel(job)
        script.specs[job] = policy = None
    gc.collect(0)
    assert len(policies) <= 2


def test_closing_data_cancels_its_jobs_and_no_others():
    script = Script(1)
    for key in 1, 1, 2:
        script.submit(ONE, key=key)
    assert script.do("release", 1) == ["cancelled 2", "cancelled 1", "begin 3", "stop 1 on 0", "run 3 on 0"]
    assert script.submit(ONE, key=1) == ["cancelled 4"]
    assert [script.jobs[job].reason for job in (1, 2, 4)] == [CLOSED] * 3


# Replies


def test_only_a_reply_that_matches_a_sent_task_counts():
    script = Script(2)
    assert script.do("pieces", 0, 1, 0, 1, 0.0) == NOTHING
    script.submit(HALVES)
    for job, first, count in (7, 0, 1), (1, 1, 1), (1, 0, 0), (1, 0, 3):
        assert (script.do("pieces", 0, job, first, count, 0.0), script.returned) == (NOTHING, None)
    script.reply(1, 0, count=1)
    assert script.returned is script.tasks[1, 0]
    for first, count in (0, 1), (1, 2):
        assert (script.do("pieces", 0, 1, first, count, 0.0), script.returned) == (NOTHING, None)
    assert script.do("failed", 0, 7, 0, "why") == script.do("failed", 0, 1, 1, "why") == NOTHING
    assert script.answer("stopped", 1, 0) == NOTHING  # nobody asked it to
    assert script.reply(1, 0) == ["done 1"] and script.jobs[1].pieces == {0: 0, 1: 0}


def test_a_reply_may_overtake_that_of_an_earlier_task():
    script = Script(2, in_flight=2)
    script.submit(HALVES)
    script.submit(HALVES)
    script.do("pieces", 0, 2, 1, 1, 0.0)
    assert script.returned is None
    assert script.reply(2, 0) == ["stop 2 on 1", "done 2"]
    assert script.dispatcher.windows.sent[0] == [script.tasks[1, 0]] and not script.jobs[1].pieces


def test_the_pieces_of_a_stopped_task_count_for_nothing_but_the_last_frees_its_place():
    script = Script(2)
    script.submit(HALVES)
    script.reply(1, 0)
    for left in [script.tasks[1, 1]], []:
        assert (script.reply(1, 1, count=1), script.returned) == (NOTHING, None)
        assert script.dispatcher.windows.sent[1] == left
    assert script.jobs[1].used == (0,) and script.tick(1) == NOTHING


def test_other_workers_make_up_for_a_shard_that_raises():
    script = Script(2)
    script.submit(EITHER, ce.After(9))
    assert script.answer("failed", 1, 0, "first") == ["run 1 on 1"]
    assert script.update(0) == NOTHING  # it is up, but would only raise again
    assert script.answer("failed", 1, 1, "second") == ["failed 1"]
    assert script.jobs[1].reason == "second" and script.dispatcher.windows.sent == [[], []]


def test_a_shard_that_raised_is_blamed_only_if_the_job_fails():
    script = Script(2)
    script.submit(EITHER, checked=True)
    script.reply(1, 0)
    script.judge(1, False)
    assert (script.answer("failed", 1, 1, "why"), script.jobs[1].reason) == (["done 1"], None)


def test_a_users_function_that_raises_fails_the_job_at_once():
    script = Script(2)
    script.submit(EITHER, runs_user_code=True)
    assert script.answer("failed", 1, 0, "first") == ["failed 1"]
    assert script.answer("failed", 1, 1, "second") == NOTHING
    assert script.jobs[1].reason == "first" and script.dispatcher.windows.sent == [[], []]


# Stops and windows


def test_a_finished_jobs_stop_waits_a_millisecond_for_the_next_task():
    script = Script(2)
    script.submit(EITHER)
    assert (script.at(1).reply(1, 0), script.next_tick) == (["done 1"], 1.001)
    assert (script.tick(1.0005), script.tick(1.001)) == (NOTHING, ["stop 1 on 1"])
    assert script.next_tick == math.inf
    assert script.submit(EITHER) == ["begin 2", "run 2 on 0", "run 2 on 1"]


def test_a_stop_that_is_waiting_travels_with_the_next_task():
    script = Script(2)
    script.submit(EITHER)
    script.reply(1, 0)
    assert script.submit(EITHER) == ["begin 2", "run 2 on 0", "stop 1 on 1", "run 2 on 1"]
    assert script.tick() == NOTHING


def test_a_stop_goes_on_waiting_while_other_workers_answer():
    script = Script(2)
    script.submit(EITHER)
    script.reply(1, 0)
    script.submit(EITHER, ce.After(9))
    assert (script.reply(2, 0), script.tick()) == (["done 2"], ["stop 1 on 1"])


def test_a_later_stop_does_not_put_off_an_earlier_one():
    script = Script(2)
    script.submit(EITHER)
    script.reply(1, 0)
    script.at(0.0005).submit(EITHER, ce.After(9))
    script.cancel(2)
    assert script.tick(0.001) == ["stop 1 on 1", "stop 2 on 0"]


def test_a_stop_does_not_wait_if_its_job_goes_on():
    script = Script(4)
    script.submit(layout("repetition", 4, 2))
    assert script.reply(1, 0) == ["stop 1 on 2"]


def test_a_lost_link_takes_its_waiting_stop_with_it():
    script = Script(2)
    script.submit(EITHER)
    script.reply(1, 0)
    script.link(1)
    assert script.tick() == NOTHING


@pytest.mark.parametrize("in_flight", [1, 3])
def test_a_paused_worker_is_sent_one_task_more_than_the_jobs_in_flight_and_wakes_to_no_backlog(in_flight):
    script, actions = Script(2, in_flight), []
    for job in range(1, 9):
        actions += script.submit(EITHER) + script.reply(job, 0)
    assert [a for a in actions if a.startswith("run") and a.endswith("on 1")] == [
        f"run {job} on 1" for job in range(1, in_flight + 2)
    ]
    assert not script.dispatcher.windows.unsent
    assert script.submit(EITHER) == ["begin 9", "run 9 on 0"]
    assert script.answer("stopped", 1, 1) == ["run 9 on 1"]


def with_a_full_window(in_flight, **options):
    """One worker that owes an answer to the stops of `in_flight` + 1 jobs."""
    script = Script(1, in_flight, **options)
    for job in range(1, in_flight + 2):
        script.submit(ONE)
        script.cancel(job)
    return script


def test_tasks_that_wait_for_the_window_keep_their_order():
    script = with_a_full_window(2)
    assert script.submit(ONE) + script.submit(ONE) == ["begin 4", "begin 5"]
    assert (script.answer("stopped", 1, 0), script.answer("stopped", 2, 0)) == (
        ["run 4 on 0"],
        ["run 5 on 0"],
    )


def test_cancelled_tasks_do_not_pile_up_behind_one_that_waits():
    script = with_a_full_window(2)
    script.submit(ONE)
    for job in 5, 6:
        script.submit(ONE)
        script.cancel(job)
    assert [task.job for task in script.dispatcher.windows.unsent[0]] == [script.jobs[4]]


def test_a_task_that_waits_is_never_sent_once_its_data_has_gone_from_the_worker():
    script = with_a_full_window(1)
    script.submit(ONE)
    assert script.update(0, loaded=set()) == script.answer("stopped", 1, 0) == NOTHING


def test_a_task_that_waited_for_an_old_link_is_replaced_on_the_new_one():
    script = with_a_full_window(2)
    script.submit(ONE)
    assert script.at(1).link(0) == ["run 4 on 0"] and script.at(3).reply(4, 0) == ["done 4"]
    assert script.attempts(4, 0) == [(0, 1, "failed"), (1, 3, "done")]


# An attempt's clock


@pytest.mark.parametrize("size", [0, 10**6])
def test_an_attempt_includes_a_stall_before_an_idle_worker_saw_its_task(size):
    script = Script(1, nodes="a")
    script.at(10).submit(ONE, size=size)
    script.at(15).reply(1, 0, duration=1)
    assert script.attempts(1, 0) == [(0, 5, "done")]


def test_an_attempt_leaves_out_the_time_behind_a_stopped_task():
    script = Script(1)
    script.submit(ONE)
    script.cancel(1)
    script.at(10).submit(ONE)
    script.at(12).answer("stopped", 1, 0)
    script.at(15).reply(2, 0, duration=1)
    assert script.attempts(2, 0) == [(2, 5, "done")]


@pytest.mark.parametrize(("duration", "start"), [(1, 3), (2, 2), (3, 1), (9, 0)])
def test_an_attempt_is_as_long_as_its_worker_says_but_no_longer_than_its_job(duration, start):
    script = Script(1, in_flight=2)
    script.at(10).submit(ONE)
    script.submit(ONE)
    script.at(13).reply(1, 0)
    script.at(14).reply(2, 0, duration=duration)
    assert script.attempts(2, 0) == [(start, 4, "done")]


@pytest.mark.parametrize("ending", ["reply", "cancel"])
def test_the_clock_of_a_task_starts_when_the_one_before_it_ends(ending):
    script = Script(1, in_flight=3)
    for _ in range(3):
        script.submit(ONE)
    script.at(2).reply(1, 0) if ending == "reply" else script.at(2).cancel(1)
    script.at(5).cancel(3)
    script.cancel(2)
    assert (script.attempts(2, 0), script.attempts(3, 0)) == ([(2, 5, "stopped")], [(5, 5, "stopped")])


def test_a_stopped_task_neither_hides_a_live_one_before_it_nor_holds_up_the_clock_after_it():
    script = Script(1, in_flight=2)
    script.submit(ONE)
    script.submit(ONE)
    script.at(1).cancel(2)
    script.submit(ONE)
    script.at(3).reply(1, 0)
    script.at(4).answer("stopped", 2, 0)
    script.at(5).cancel(3)
    assert script.attempts(3, 0) == [(2, 4, "stopped")]


@pytest.mark.parametrize("in_flight", [1, 2])
def test_the_clock_runs_behind_stopped_tasks_even_while_the_window_is_full(in_flight):
    script = with_a_full_window(in_flight)
    script.submit(ONE)
    script.at(5).cancel(job := in_flight + 2)
    assert script.attempts(job, 0) == [(0, 5, "stopped")]


def test_the_clock_does_not_run_behind_another_jobs_unsent_task():
    script = with_a_full_window(2)
    script.submit(ONE)
    script.submit(ONE)
    script.at(2).cancel(4)
    script.at(5).cancel(5)
    assert script.attempts(5, 0) == [(2, 5, "stopped")]


# Workers that hang, die and come back


def test_a_worker_is_stuck_once_it_has_left_a_stop_unanswered_for_a_quarter_of_a_second():
    script = Script(1)
    is_stuck = script.dispatcher.windows.is_stuck
    assert not is_stuck(0, 9)
    script.submit(ONE)
    assert not is_stuck(0, 9)
    script.at(10).cancel(1)
    script.at(10.1).submit(ONE)
    assert not is_stuck(0, 10.24) and is_stuck(0, 10.25)
    script.cancel(2)  # a later stop does not restart the count
    assert is_stuck(0, 10.25)
    script.at(11).answer("stopped", 1, 0)
    assert not is_stuck(0, 11.24) and is_stuck(0, 11.25)


def test_each_worker_that_ignores_the_stop_of_a_function_is_replaced_once():
    script = Script(4, stop_timeout=5)
    script.submit(layout("repetition", 4, 2), runs_user_code=True, timeout=99)
    script.at(1).reply(1, 0)
    assert script.next_tick == 6
    script.at(2).reply(1, 1)
    assert script.tick(5.9) == ["stop 1 on 3"]
    assert (script.tick(), script.tick(), script.now) == (["replace 2"], ["replace 3"], 7)
    assert script.next_tick == math.inf


@pytest.mark.parametrize("case", ["it answers", "it restarts", "it runs a product"])
def test_no_other_worker_is_replaced(case):
    script = Script(2, stop_timeout=5)
    script.submit(EITHER, runs_user_code=case != "it runs a product")
    script.reply(1, 0)
    script.tick()
    if case == "it answers":
        script.answer("stopped", 1, 1)
    elif case == "it restarts":
        script.link(1)
    assert (script.next_tick, script.tick(99)) == (math.inf, NOTHING)


def offers(script, until):
    """The times up to `until` at which hung workers are offered for replacement, and those offers."""
    found = {}
    while script.next_tick <= until:
        found.update((script.now, action) for action in script.tick() if "if needed" in action)
    return found


@pytest.mark.parametrize("how", ["timeout", "cancelled", "failed"])
def test_a_worker_in_a_function_of_an_abandoned_job_is_offered_after_5_s_until_it_answers(how):
    script = Script(2)
    script.submit(BOTH, runs_user_code=True, timeout=1)
    if how == "failed":
        script.at(1).answer("failed", 1, 0, "it raised")
    else:
        script.reply(1, 0)
        script.tick() if how == "timeout" else script.at(1).cancel(1)
    assert script.jobs[1].outcome == how
    script.tick(1.001)  # sends the stop
    assert script.next_tick == 6
    assert offers(script, 6.6) == dict.fromkeys([6, 6.25, 6.5], "replace [1] of [1] if needed")
    script.answer("stopped", 1, 1)
    assert (offers(script, 7), script.next_tick) == ({}, math.inf)


def test_the_5_s_count_from_the_end_of_the_job_though_its_task_was_stopped_before():
    script = Script(4)
    script.submit(layout("repetition", 4, 2), runs_user_code=True, timeout=9)
    assert script.at(1).reply(1, 0) == ["stop 1 on 2"]
    assert offers(script, 14) == {14: "replace [1, 2, 3] of [1, 2, 3] if needed"}


def test_a_stopped_function_is_spared_while_its_job_runs_and_for_5_s_more():
    script = Script(4, in_flight=2)
    for _ in range(2):
        script.submit(layout("repetition", 4, 2), runs_user_code=True)
    script.reply(1, 0)
    script.reply(2, 1)
    script.answer("stopped", 2, 3)
    script.cancel(2)  # its tasks on workers 0 and 2 stay unanswered, and that on 2 is behind one of job 1
    assert offers(script, 5) == {5: "replace [0] of [0, 2] if needed"}
    script.cancel(1)
    found = offers(script, 10)
    assert (found[9.75], found[10]) == (found[5.25], "replace [0, 1, 2, 3] of [0, 1, 2, 3] if needed")
    assert found[5.25] == "replace [0] of [0, 2] if needed"


def test_a_function_has_5_s_from_when_its_turn_came():
    script = Script(1, in_flight=2)
    script.submit(ONE)
    script.submit(ONE, runs_user_code=True)
    script.cancel(2)
    script.at(3).reply(1, 0)
    assert offers(script, 8) == {8: "replace [0] of [0] if needed"}


@pytest.mark.parametrize("case", ["its job is done", "it runs a product"])
def test_no_other_worker_is_offered(case):
    script = Script(2)
    script.submit(EITHER, runs_user_code=case == "its job is done")
    script.reply(1, 0) if case == "its job is done" else script.cancel(1)
    script.tick()
    assert script.next_tick == math.inf
    script.submit(EITHER, runs_user_code=True)
    script.answer("failed", 2, 0, "it raised") if case == "its job is done" else script.cancel(2)
    assert offers(script, 20) == {}


def test_an_offer_says_which_workers_each_job_could_end_with():
    script = Script(3)
    script.submit(layout(None, 3, 3), runs_user_code=True)
    script.cancel(1)
    for worker in 0, 1:
        script.answer("stopped", 1, worker)
    script.submit(layout(None, 3, 2))
    script.reply(2, 0)
    script.answer("failed", 2, 1, "its shard is damaged")
    assert offers(script, 5) == {5: "replace [2] of [2] if needed"}
    (enough,) = script.needs
    assert enough({2}) and not enough({0, 1})


@pytest.mark.parametrize("lack", [{"link": 0}, {"loaded": {2}}])
def test_a_worker_gets_its_task_only_once_it_is_linked_and_holds_the_data(lack):
    script = Script(2)
    script.submit(BOTH)
    script.reply(1, 0)
    script.reply(1, 1)
    script.update(1, **lack)
    assert script.submit(BOTH) == ["begin 2", "run 2 on 0"]
    assert script.update(1, node="") == NOTHING
    assert script.update(1, link=9, loaded={1}, node="") == ["run 2 on 1"]
    script.reply(2, 1)
    assert [attempt.node for attempt in script.jobs[2].attempts] == ["m"]


def test_news_that_changes_nothing_disturbs_no_task_but_a_new_link_gets_it_again():
    script = Script(1)
    script.submit(ONE)
    assert script.update(0, loaded={1}) == NOTHING
    assert script.at(1).link(0) == ["run 1 on 0"]
    assert script.at(3).reply(1, 0) == ["done 1"]
    assert script.attempts(1, 0) == [(0, 1, "failed"), (1, 3, "done")]


@pytest.mark.parametrize("loss", [{"dead": True}, {"failed": {1: MemoryError()}}])
def test_a_job_fails_at_once_if_a_worker_that_it_needs_will_never_serve_it(loss):
    script = Script(2)
    script.submit(BOTH)
    assert script.unlink(1, failed={2: MemoryError()}) == NOTHING
    assert script.update(1, **loss) == ["failed 1"]
    assert script.submit(BOTH) == ["begin 2", "failed 2"]
    assert script.submit(EITHER) == ["begin 3", "stop 1 on 0", "run 3 on 0"]


def test_a_source_that_has_changed_fails_each_job_on_it_with_an_error_of_its_own():
    script, error = Script(2), ce.CodedExecError("part 3 has changed")
    script.submit(EITHER)
    assert script.update(1, loaded={2}, failed={1: error}) == ["failed 1"]
    assert script.submit(EITHER) == ["begin 2", "failed 2"]
    first, second = script.jobs[1].reason, script.jobs[2].reason
    assert first.args == second.args == error.args and first is not second


@pytest.mark.parametrize("case", ["crashes", "is dismissed", "runs a product", "is busy", "is stopping"])
def test_a_death_counts_against_a_part_only_if_its_function_was_running(case):
    script = Script(1, in_flight=2)
    script.submit(ONE, runs_user_code=case != "runs a product")
    script.submit(ONE, runs_user_code=True)
    script.link(0)
    if case == "is stopping":
        script.cancel(1)
    script.unlink(0, dismissed=case == "is dismissed")
    job = 2 if case in ("is busy", "is stopping") else 1
    assert script.jobs[job].crashing_piece == (0 if case == "crashes" else None)
