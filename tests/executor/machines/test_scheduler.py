"""The scheduler's rules one at a time, with each reply and death given by hand. Times are virtual seconds."""

import math

import pytest

import coded_exec as ce
from coded_exec.executor.history import FunctionHistory
from coded_exec.executor.pool import (
    KillProcess,
    PrepareProcess,
    ProcessPool,
    ResourceClaims,
    SetupFailed,
    SpawnProcess,
)
from coded_exec.executor.scheduler import (
    BatchEnded,
    BatchReply,
    BatchScheduler,
    ReclaimBatch,
    RunBatch,
    Workload,
)

AFTER_1 = ce.After(1)
ERROR = RuntimeError("stop")


class Driver:
    """Processes start and load at once, on the node `self.node`. While that is None they wait to start."""

    def __init__(self, slots=1, cpu=False):
        self.pool = ProcessPool(slots, 60, ResourceClaims(cpu=cpu))
        self.scheduler, self.history = BatchScheduler(self.pool), FunctionHistory(slots)
        self.now, self.node, self.starting = 0, "a", []
        self.log = []  # Each action, after its time.

    def add(self, items, policy=None, timeout=math.inf, retries=0, chunk=1, setup="f", kind=Workload):
        """The items are the characters of a string."""
        workload = kind(self.history, setup, policy, timeout, retries, chunk)
        self.scheduler.add(workload, list(items), self.now)
        self.step()
        return workload

    def step(self):
        """Steps once, and again only if a process has answered, as the loop does."""
        actions = self.scheduler.step(self.now)
        self.log += [(self.now, action) for action in actions]
        self.starting += [action.worker for action in actions if type(action) is SpawnProcess]
        loading = [action.worker for action in actions if type(action) is PrepareProcess]
        starting, self.starting = (self.starting, []) if self.node else ([], self.starting)
        for worker in loading:
            self.pool.prepared(worker, self.now)
        for worker in starting:
            self.pool.started(worker, self.node, self.now)
        if loading or starting:
            self.step()

    def wait(self, until):
        for _ in range(100):
            if self.scheduler.next_tick > until:
                self.now = until
                return
            self.now = max(self.now, self.scheduler.next_tick)
            self.step()
        raise AssertionError("it spins")

    def reply(self, attempt, at, failed=False, done=None, seconds=1):
        """Attempts are numbered in the order in which they started."""
        self.wait(at)
        run = self.seen(RunBatch)[attempt][1]
        self.scheduler.replied(run.attempt.worker, BatchReply(done or len(run.items), failed, seconds), at)
        self.step()

    def crash(self, attempt, at):
        self.wait(at)
        self.scheduler.died(self.attempts[attempt].worker, at)
        self.step()

    def seen(self, kind):
        return [(time, action) for time, action in self.log if type(action) is kind]

    @property
    def attempts(self):
        return [run.attempt for _, run in self.seen(RunBatch)]

    @property
    def runs(self):
        """The time and the items of each attempt, which are in capitals for a backup."""
        runs = [(time, "".join(run.items), run.attempt.backup) for time, run in self.seen(RunBatch)]
        return [(time, items.upper() if backup else items) for time, items, backup in runs]

    @property
    def ends(self):
        return [(time, "".join(end.items), end.outcome) for time, end in self.seen(BatchEnded)]

    @property
    def cause(self):
        return self.seen(BatchEnded)[-1][1].cause

    @property
    def kills(self):
        return [time for time, _ in self.seen(KillProcess)]


def racing(items="a", slots=1, **options):
    """A driver at time 1, when the first item's backup has just started."""
    driver = Driver(slots)
    driver.add(items, AFTER_1, **options)
    driver.wait(1)
    return driver


def timed(slots=1):
    """A driver that has seen items take 1/512 s each, so that ten make a batch."""
    driver = Driver(slots)
    driver.history.record_work(512, 1)
    return driver


class Cancellable(Workload):
    """The item "x" has been cancelled, and no item may be asked about twice."""

    asked = ""

    def admit(self, items):
        assert not set(items) & set(self.asked)
        self.asked += "".join(items).replace("x", "")
        return [item for item in items if item != "x"]


class Heavy(Workload):
    """Each item stands for four calls."""

    def count_calls(self, items):
        return 4 * len(items)


class TestQueue:
    def test_items_start_in_order_as_slots_come_free(self):
        driver = Driver(2)
        driver.add("abc")
        driver.add("d")
        driver.reply(1, at=1)
        driver.reply(0, at=2)
        assert driver.runs == [(0, "a"), (0, "b"), (1, "c"), (2, "d")]
        assert (
            driver.ends == [(1, "b", "replied"), (2, "a", "replied")] and driver.cause is driver.attempts[0]
        )
        assert len(driver.seen(SpawnProcess)) == 2 and list(driver.scheduler.workloads.values()) == [1, 1]

    @pytest.mark.parametrize(("policy", "processes"), [(None, 2), (AFTER_1, 3)])
    def test_processes_start_for_the_items_there_are_and_a_spare_for_a_policy(self, policy, processes):
        driver = Driver(8)
        driver.add("ab", policy)
        assert len(driver.seen(SpawnProcess)) == processes

    def test_a_spare_process_adds_no_slot(self):
        driver = Driver()
        driver.add("ab", AFTER_1)
        driver.step()
        assert driver.runs == [(0, "a")]

    def test_items_that_come_one_by_one_share_a_batch_only_with_their_own_workload(self):
        driver = Driver(3)
        driver.node = None
        first, second = driver.add("a", chunk=3), driver.add("b", chunk=3)
        driver.scheduler.add(second, ["c"], 0)
        driver.scheduler.add(first, ["d"], 0)
        assert driver.scheduler.workloads == {first: 2, second: 2}
        driver.node = "a"
        driver.step()
        assert driver.runs == [(0, "a"), (0, "bc"), (0, "d")]

    def test_batches_follow_measured_times_and_shrink_near_the_end(self):
        driver = timed(3)
        driver.add("a" * 31, chunk=None)
        assert [len(items) for _, items in driver.runs] == [10, 7, 5]

    def test_a_function_that_is_slow_to_copy_gets_longer_batches_and_the_time_for_its_copy(self):
        driver = Driver()
        driver.history.record_work(64, 1)
        driver.add("a")
        driver.scheduler.replied(0, BatchReply(1, False, 1 / 64, overhead=0.25), 0)
        driver.add("b" * 999, timeout=10, chunk=None)
        assert len(driver.runs[1][1]) == 20 * 0.25 * 64 and driver.scheduler.next_tick == 10 + 2 * (
            319 / 64 + 0.25
        )

    def test_what_a_process_leaves_of_a_batch_goes_first_and_stays_together(self):
        driver = Driver()
        driver.add("abcde", chunk=3, kind=Cancellable)
        driver.reply(0, at=1, done=1)
        driver.reply(1, at=2)
        assert driver.runs == [(0, "abc"), (1, "bc"), (2, "de")]
        assert driver.ends == [(1, "a", "replied"), (2, "bc", "replied")] and driver.attempts[0].size == 1

    def test_cancelled_items_are_skipped(self):
        driver = Driver()
        driver.add("xxaxx", chunk=2, kind=Cancellable)
        driver.reply(0, at=1)
        assert driver.runs == [(0, "a")] and not driver.scheduler.workloads

    def test_a_new_item_does_not_join_those_of_a_split(self):
        driver = Driver()
        workload = driver.add("ab", chunk=2, kind=Cancellable)
        driver.crash(0, at=1)
        driver.scheduler.add(workload, list("xc"), 1)
        driver.reply(1, at=2)
        driver.reply(2, at=3)
        assert [items for _, items in driver.runs] == ["ab", "a", "b", "c"]

    def test_times_are_learnt_for_each_call_and_a_failure_is_no_peer(self):
        driver = Driver()
        driver.wait(10)
        driver.add("abcd", chunk=2, kind=Heavy)
        assert driver.attempts[0].size == 8
        driver.reply(0, at=14, seconds=2)
        assert (driver.history.durations, driver.history.seconds_per_item) == ([0.5], 0.25)
        driver.reply(1, at=30, failed=True, seconds=16)
        assert (driver.history.durations, driver.history.seconds_per_item) == ([0.5], 2)

    def test_an_attempt_never_ends_before_it_starts(self):
        driver = Driver()
        driver.wait(10)
        driver.add("a")
        driver.scheduler.died(0, 9)
        assert driver.attempts[0].end == 10


class Submitted(Workload):
    reclaimable = True


class TestReclaiming:
    @staticmethod
    def held_up(done, at=0.07, slots=1, failed=False, **options):
        """The batch "abcd" began at time 0, and is found to have finished that many items, in 0.01 s."""
        driver = Driver(slots)
        driver.add("abcd", chunk=4, kind=Submitted, **options)
        driver.wait(at)
        driver.scheduler.reclaimed(driver.attempts[0], BatchReply(done, failed, 0.01), at)
        driver.step()
        return driver

    @pytest.mark.parametrize(
        ("kind", "items", "ends_at", "asked"),
        [
            (Submitted, "ab", 1, [0.06]),
            (Submitted, "ab", 0.05, []),
            (Submitted, "a", 1, []),
            (Workload, "ab", 1, []),
        ],
    )
    def test_only_a_batch_of_several_submitted_calls_that_overruns_is_reclaimed(
        self, kind, items, ends_at, asked
    ):
        driver = Driver()
        driver.add(items, chunk=2, kind=kind)
        driver.reply(0, at=ends_at)
        driver.wait(5)
        assert [time for time, _ in driver.seen(ReclaimBatch)] == asked

    @pytest.mark.parametrize("failed", [False, True])
    def test_finished_items_end_and_unstarted_ones_go_to_another_process(self, failed):
        driver = self.held_up(1, slots=2, failed=failed)
        assert driver.ends == [(0.07, "a", "replied")] and driver.runs[1:] == [(0.07, "cd")]
        past, going_on = driver.cause, driver.attempts[0]
        assert (past.size, past.end, past.outcome, past.reply.done) == (
            1,
            0.01,
            "failed" if failed else "done",
            1,
        )
        assert (going_on.start, going_on.first_item, going_on.kept, going_on.size) == (0.01, 1, 1, 1)
        driver.reply(1, at=0.1)
        driver.reply(0, at=9, done=1)
        assert (
            driver.ends[1:] == [(0.1, "cd", "replied"), (9, "b", "replied")]
            and not driver.scheduler.workloads
        )

    def test_with_nothing_finished_nothing_ends(self):
        driver = self.held_up(0, slots=2)
        assert driver.ends == [] and driver.runs[1:] == [(0.07, "bcd")]

    def test_an_answer_that_the_reply_overtakes_changes_nothing(self):
        driver = self.held_up(4)
        driver.reply(0, at=0.08)
        driver.scheduler.reclaimed(driver.attempts[0], BatchReply(0, False, 0), 0.09)
        driver.step()
        assert driver.ends == [(0.08, "abcd", "replied")] and len(driver.runs) == 1

    def test_an_item_that_its_process_never_began_is_queued_again(self):
        driver = self.held_up(3)
        driver.scheduler.replied(0, BatchReply(0, False, 0), 0.07)
        driver.step()
        assert driver.runs[1:] == [(0.07, "d")] and driver.attempts[0].outcome == "stopped"

    def test_after_a_crash_only_the_item_that_was_running_is_tried_again(self):
        driver = self.held_up(3, retries=1)
        driver.crash(0, at=1)
        assert driver.runs[1:] == [(1, "d")]

    def test_a_backup_of_the_whole_batch_is_left_with_the_same_item_and_the_batch_its_full_time(self):
        driver = timed()
        driver.add("abcd", ce.After(0.01), timeout=50, chunk=None, kind=Submitted)
        driver.wait(0.07)
        driver.scheduler.reclaimed(driver.attempts[0], BatchReply(3, False, 0.01), 0.07)
        driver.scheduler.replied(driver.attempts[1].worker, BatchReply(0, False, 0), 0.07)
        driver.step()
        driver.wait(40)
        assert [attempt.kept for attempt in driver.attempts] == [3, 3] and driver.ends == [
            (0.07, "abc", "replied")
        ]


class TestCrashes:
    @pytest.mark.parametrize("retries", [0, 1, 3])
    def test_an_item_is_tried_once_and_once_more_for_each_retry(self, retries):
        driver = Driver()
        driver.add("a", retries=retries)
        for attempt in range(1 + retries):
            assert driver.ends == []
            driver.crash(attempt, at=attempt + 1)
        assert driver.runs == [(time, "a") for time in range(1 + retries)]
        assert driver.ends == [(1 + retries, "a", "crashed")] and not driver.scheduler.attempts
        assert [attempt.outcome for attempt in driver.seen(BatchEnded)[0][1].attempts] == ["failed"] * (
            1 + retries
        )

    def test_an_exception_is_not_retried(self):
        driver = Driver()
        driver.add("a", retries=3)
        driver.reply(0, at=1, failed=True)
        assert driver.runs == [(0, "a")] and driver.ends == [(1, "a", "replied")]

    def test_retries_go_in_order_before_new_items(self):
        driver = Driver(3)
        driver.add("abcd", retries=1)
        driver.node = None
        driver.crash(1, at=1)
        driver.crash(0, at=1)
        driver.reply(2, at=2)
        assert driver.runs[3:] == [(2, "b")] and len(driver.starting) == 2

    def test_a_retry_adds_no_spare_and_its_delay_starts_afresh(self):
        driver = Driver()
        driver.add("a", AFTER_1, retries=1)
        driver.crash(0, at=0.5)
        assert len(driver.seen(SpawnProcess)) == 3
        driver.wait(5)
        assert driver.runs == [(0, "a"), (0.5, "a"), (1.5, "A")]

    @pytest.mark.parametrize("crash_at", [0.5, 2])
    def test_an_item_that_awaits_a_retry_gets_no_backup_and_keeps_its_deadline(self, crash_at):
        driver = Driver(cpu=True)
        driver.add("z")
        driver.reply(0, at=0)
        driver.node = None
        driver.add("a", AFTER_1, timeout=10, retries=1)
        driver.crash(1, at=crash_at)
        driver.pool.started(driver.starting.pop(0), "a", driver.now)
        driver.step()
        driver.wait(20)
        driver.node = "a"
        driver.step()
        assert driver.runs[1:] == [(0, "a")] and driver.ends[1:] == [(10, "a", "timeout")]

    def test_a_batch_that_crashes_is_split_at_no_cost_to_its_items(self):
        driver = Driver(2)
        driver.add("ab", chunk=2)
        driver.crash(0, at=1)
        assert driver.runs == [(0, "ab"), (1, "a"), (1, "b")] and driver.ends == [(1, "", "split")]

    @pytest.mark.parametrize(("retries", "busy", "checks"), [(0, False, 1), (1, False, 0), (0, True, 0)])
    def test_after_a_pause_processes_are_checked_for_an_item_without_retries(self, retries, busy, checks):
        driver = Driver(2)
        driver.add("ab" if busy else "a")
        driver.reply(0, at=1)
        driver.log.clear()
        driver.add("c", retries=retries)
        assert len(driver.seen(PrepareProcess)) == checks


class TestTimeouts:
    def test_time_counts_from_an_items_own_start_and_its_process_is_soon_killed(self):
        driver = Driver()
        driver.add("abc", timeout=10)
        driver.reply(0, at=4)
        driver.wait(20)
        assert driver.ends == [(4, "a", "replied"), (14, "b", "timeout")] and driver.cause is None
        assert driver.runs[2] == (14, "c") and driver.kills == [14.25]
        assert (driver.attempts[1].end, driver.attempts[1].outcome) == (14, "stopped")

    def test_a_batch_gets_extra_time_and_then_each_item_a_limit_of_its_own(self):
        driver = timed(3)
        driver.add("abc", timeout=10, chunk=3)
        driver.wait(30)
        split = 10 + 2 * 2 / 512
        assert driver.ends == [(split, "", "split")] + [(split + 10, item, "timeout") for item in "abc"]

    def test_an_item_that_stands_for_several_calls_gets_the_time_of_each(self):
        driver = Driver()
        driver.add("ab", timeout=10, chunk=2, kind=Heavy)
        assert driver.scheduler.next_tick == 40

    def test_a_timeout_names_the_attempt_that_had_raised(self):
        driver = racing(timeout=10)
        driver.reply(1, at=2, failed=True)
        driver.wait(10)
        assert driver.ends == [(10, "a", "timeout")] and driver.cause is driver.attempts[1]


class TestBackups:
    def test_each_late_item_gets_one_backup_which_takes_no_slot(self):
        driver = Driver(3, cpu=True)
        driver.add("ab", AFTER_1)
        driver.wait(0.5)
        driver.add("cd", AFTER_1)
        driver.wait(100)
        assert driver.runs == [(0, "a"), (0, "b"), (0.5, "c"), (1, "A"), (1, "B"), (1.5, "C")]

    def test_an_item_that_ends_in_time_gets_none(self):
        driver = Driver()
        driver.add("a", AFTER_1)
        driver.reply(0, at=0.5)
        assert driver.scheduler.next_tick == math.inf

    def test_a_backup_that_awaits_a_process_goes_before_a_new_item(self):
        driver = Driver(3)
        driver.add("abc")
        for attempt in range(3):
            driver.reply(attempt, at=0)
        driver.node = None
        driver.add("defg", AFTER_1)
        driver.reply(3, at=2)
        assert driver.runs[6:] == [(2, "E")]

    @pytest.mark.parametrize("winner", [0, 1])
    def test_the_first_result_wins_and_the_loser_is_killed_5_s_later(self, winner):
        driver = racing()
        driver.reply(winner, at=2)
        driver.wait(100)
        assert driver.ends == [(2, "a", "replied")] and driver.cause is driver.attempts[winner]
        assert [driver.attempts[n].outcome for n in (winner, 1 - winner)] == ["done", "stopped"]
        assert driver.kills == [7] and not driver.scheduler.attempts

    def test_a_loser_that_ends_in_time_keeps_its_process_and_holds_no_items(self):
        driver = racing()
        driver.reply(1, at=2)
        assert driver.attempts[0].batch.items == driver.attempts[0].batch.attempts == []
        driver.reply(0, at=6)
        driver.wait(100)
        assert len(driver.ends) == 1 and not driver.kills and not driver.scheduler.attempts

    def test_losers_that_are_killed_together_are_all_forgotten(self):
        driver = racing(timeout=2)
        driver.wait(3)
        assert driver.kills == [2.25, 2.25] and not driver.scheduler.attempts

    def test_the_death_of_a_loser_or_an_idle_process_ends_nothing(self):
        driver = racing()
        driver.reply(1, at=2)
        driver.crash(0, at=3)
        driver.crash(1, at=3)
        assert len(driver.ends) == 1 and len(driver.runs) == 2 and driver.kills == [3, 3]

    @pytest.mark.parametrize("first", [0, 1])
    @pytest.mark.parametrize("then", ["succeeds", "raises", "dies"])
    def test_an_exception_stands_only_when_the_other_attempt_has_ended(self, first, then):
        driver = racing(retries=3)
        driver.reply(first, at=2, failed=True)
        if then == "dies":
            driver.crash(1 - first, at=9)
        else:
            driver.reply(1 - first, at=9, failed=then == "raises")
        assert driver.ends == [(9, "a", "replied")] and len(driver.runs) == 2
        assert driver.cause is driver.attempts[first if then == "dies" else 1 - first]

    @pytest.mark.parametrize(
        ("dead", "retries", "more"), [(0, 1, [(2, "A")]), (1, 1, [(1.5, "A")]), (0, 0, [])]
    )
    def test_the_survivor_of_a_race_gets_a_new_backup_at_the_cost_of_a_retry(self, dead, retries, more):
        driver = racing(retries=retries)
        driver.crash(dead, at=1.5)
        driver.wait(100)
        assert driver.runs[2:] == more and driver.ends == []

    def test_speculation_starts_once_three_quarters_have_finished(self):
        driver = Driver(4)
        driver.add("abcd", ce.Speculative())
        driver.reply(0, at=2)
        driver.reply(1, at=2)
        assert driver.scheduler.next_tick == 10
        driver.reply(2, at=2)
        assert driver.scheduler.next_tick == 3

    def test_a_delay_that_grows_under_another_policy_is_still_kept(self):
        driver = Driver(2)
        driver.add("a", ce.Speculative(quantile=1, multiplier=2))
        driver.add("b")
        driver.reply(1, at=8)
        driver.wait(100)
        assert driver.runs[2:] == [(16, "A")]

    @pytest.mark.parametrize(
        ("items", "chunk", "timeout", "split_after"),
        [("ab", None, 50, 3), ("ab", None, 2, 2), ("ab", 2, 50, 50), ("a", None, 50, 50)],
    )
    def test_a_batch_of_automatic_size_is_split_2_s_after_its_backup_began(
        self, items, chunk, timeout, split_after
    ):
        driver = timed()
        driver.add(items, AFTER_1, timeout, chunk=chunk)
        driver.wait(51)
        allowance = 2 * (len(items) - 1) / 512
        assert (
            driver.runs[1] == (1 + allowance, items.upper()) and driver.ends[0][0] == split_after + allowance
        )


class TestNodes:
    @staticmethod
    def late_on_node_a(nodes):
        driver = Driver()
        driver.pool.nodes = nodes
        driver.add("a", AFTER_1)
        driver.node = None
        driver.wait(2)
        driver.step()
        return driver

    def test_with_one_node_a_backup_starts_there_at_once(self):
        driver = self.late_on_node_a(nodes=1)
        assert driver.runs[1:] == [(1, "A")] and not driver.starting

    def test_a_backup_waits_for_a_process_on_another_node(self):
        driver = self.late_on_node_a(nodes=2)
        assert [spawn.avoid for _, spawn in driver.seen(SpawnProcess)] == ["", "", "a"]
        driver.node = "b"
        driver.step()
        assert driver.runs[1:] == [(2, "A")] and [attempt.node for attempt in driver.attempts] == ["a", "b"]

    @pytest.mark.parametrize("cpu", [False, True])
    def test_it_takes_one_that_is_there_already_and_starts_no_other(self, cpu):
        driver = Driver(cpu=cpu)
        driver.pool.nodes = 2
        driver.add("a")
        driver.reply(0, at=0)
        driver.node = "b"
        driver.add("b", AFTER_1)
        driver.wait(10)
        assert driver.runs[2:] == [(1, "B")] and len(driver.seen(SpawnProcess)) == 2

    def test_it_waits_no_longer_than_5_s(self):
        driver = self.late_on_node_a(nodes=2)
        driver.wait(100)
        assert driver.runs[1:] == [(6, "A")] and len(driver.starting) == 1

    def test_the_wait_begins_only_when_some_process_is_idle(self):
        driver = Driver()
        driver.pool.nodes = 2
        driver.add("a")
        driver.reply(0, at=0)
        driver.node = None
        driver.add("b", AFTER_1)
        driver.wait(20)
        driver.node = "a"
        driver.step()
        driver.wait(100)
        assert driver.runs[2:] == [(25, "B")]


class TestBudget:
    @staticmethod
    def delay_after_three_races(winner, won_at, lost_at):
        """The delay of a fourth item. Times count from each original's start, and its backup starts after 1 s."""
        driver = Driver()
        for start in 100, 200, 300:
            driver.wait(start)
            driver.add("a", AFTER_1)
            driver.wait(start + 1)
            driver.reply(winner - 2, at=start + won_at)
            if lost_at:
                driver.reply(-1 - winner, at=start + lost_at)
        driver.wait(400)
        driver.add("b", AFTER_1)
        return driver.scheduler.next_tick - 400

    @pytest.mark.parametrize(
        ("winner", "won_at", "lost_at", "delay"),
        [
            pytest.param(0, 4, 5, 8, id="the backup was as slow as the original"),
            pytest.param(0, 4, None, 8, id="the backup lost and was killed"),
            pytest.param(0, 1.25, 1.5, 1, id="the backup was quick but too late"),
            pytest.param(1, 5, 5.5, 11, id="the backup won narrowly"),
            pytest.param(1, 2, 4, 1, id="the backup won by far"),
            pytest.param(1, 21, None, 1, id="the original was killed"),
        ],
    )
    def test_backups_that_do_not_help_lengthen_the_delay(self, winner, won_at, lost_at, delay):
        assert self.delay_after_three_races(winner, won_at, lost_at) == delay

    def test_a_running_items_delay_grows_as_soon_as_the_budget_is_spent(self):
        driver = racing("ab")
        for _ in range(2):
            driver.history.budget(AFTER_1).charge(0)
        driver.reply(0, at=4)
        assert driver.scheduler.next_tick == 5
        driver.reply(1, at=4.5)
        assert driver.scheduler.next_tick == 4 + 2 * 4

    def test_an_item_that_finishes_unaided_raises_the_bar(self):
        driver = Driver()
        for _ in range(3):
            driver.history.budget(AFTER_1).charge(2)
        driver.wait(10)
        driver.add("ab", AFTER_1)
        driver.reply(0, at=13)
        assert driver.scheduler.next_tick == 13 + 2 * 3

    @pytest.mark.parametrize(("timeout", "delay"), [(0.5, 1), (1.5, 20)])
    def test_a_split_is_charged_only_if_the_batch_had_a_backup(self, timeout, delay):
        driver = Driver()
        for _ in range(2):
            driver.history.budget(AFTER_1).charge(10)
        workload = driver.add("ab", AFTER_1, timeout, chunk=2)
        driver.wait(timeout)
        driver.scheduler.cancel({workload}, timeout, ERROR)
        driver.wait(100)
        driver.add("c", AFTER_1)
        assert driver.scheduler.next_tick == 100 + delay


class TestInjectedTimes:
    @pytest.mark.parametrize(
        ("at", "failed", "ends"), [(1, False, 5), (5, False, 5), (7, False, 7), (1, True, 1)]
    )
    def test_a_result_is_held_until_it_is_due_and_an_exception_is_not(self, at, failed, ends):
        driver = Driver()
        driver.add("a")
        driver.attempts[0].held_until = 5
        driver.reply(0, at, failed)
        driver.wait(100)
        assert driver.ends == [(ends, "a", "replied")]

    def test_a_held_loser_is_freed_at_once_and_judged_by_its_injected_time(self):
        driver = Driver()
        for _ in range(2):
            driver.history.budget(AFTER_1).charge(10)
        driver.add("a", AFTER_1)
        driver.attempts[0].held_until = 50
        driver.reply(0, at=0.5)
        driver.reply(1, at=5)
        assert not driver.scheduler.attempts and driver.scheduler.next_tick == math.inf
        driver.add("b", AFTER_1)
        assert driver.scheduler.next_tick == 6


class TestCancelling:
    def test_only_that_workloads_items_are_dropped_and_its_process_is_soon_killed(self):
        driver = Driver(2)
        kept, dropped = driver.add("a"), driver.add("bcd", setup="g")
        driver.scheduler.add(kept, ["e"], 0)
        driver.scheduler.cancel({dropped}, 0, ERROR)
        driver.step()
        assert driver.ends == [(0, "cd", "dropped"), (0, "b", "dropped")]
        assert [end.cause for _, end in driver.seen(BatchEnded)] == [ERROR, ERROR]
        driver.reply(0, at=1)
        assert (
            driver.runs[2:] == [(0, "e")]
            and driver.kills == [0.25]
            and driver.scheduler.workloads == {kept: 1}
        )

    def test_dropped_items_need_no_processes(self):
        driver = Driver(4)
        workload = Workload(driver.history, "f", None, math.inf, 0, 1)
        driver.scheduler.add(workload, list("abc"), 0)
        driver.scheduler.cancel({workload}, 0, ERROR)
        driver.add("d", setup="g")
        assert len(driver.seen(SpawnProcess)) == 1 and not driver.pool.requires_setup("f")

    @pytest.mark.parametrize(("begun", "dropped"), [(False, ["c"]), (True, ["b", "c", "a"])])
    def test_items_that_have_begun_can_be_spared_even_if_they_are_queued_again(self, begun, dropped):
        driver = Driver()
        workload = driver.add("abc", chunk=2)
        driver.crash(0, at=1)
        driver.scheduler.cancel({workload}, 1, ERROR, begun=begun)
        driver.step()
        assert [items for _, items, outcome in driver.ends if outcome == "dropped"] == dropped

    def test_a_failed_setup_drops_its_own_workloads_but_not_one_that_comes_after(self):
        driver = Driver()
        driver.node = None
        driver.add("a")
        driver.add("b", setup="g")
        driver.pool.started(driver.starting.pop(), "a", 0)
        driver.pool.actions.clear()
        driver.pool.prepared(0, 0, ERROR)
        driver.add("c")
        assert driver.ends == [(0, "a", "dropped")] and driver.cause == SetupFailed("f", "error", ERROR)
        assert driver.runs == [(0, "b")]

    def test_every_workload_is_dropped_if_no_process_starts(self):
        driver = Driver()
        driver.node = None
        driver.add("a")
        driver.add("b", setup="g")
        driver.wait(100)
        assert driver.ends == [(60, "a", "dropped"), (60, "b", "dropped")]
        assert driver.cause == SetupFailed(None, "timeout") and len(driver.seen(SpawnProcess)) == 1

    def test_a_loser_that_is_killed_for_its_cpu_is_forgotten_before_its_number_is_used_again(self):
        driver = Driver(cpu=True)
        driver.pool.room = 1
        driver.add("ab", timeout=1)
        driver.node = None
        driver.wait(1)
        assert driver.kills == [1] and not driver.scheduler.attempts


class TestDraining:
    def drain(self, driver, at):
        driver.wait(at)
        driver.node = "b"
        driver.scheduler.drain({"a"}, at)
        driver.step()

    def test_a_running_call_is_backed_up_elsewhere_at_once_and_its_process_takes_no_more(self):
        driver = Driver()
        driver.add("xy", ce.After(50))
        self.drain(driver, 2)
        assert driver.runs == [(0, "x"), (2, "X")]
        driver.reply(0, at=3)
        driver.reply(1, at=4)
        assert driver.runs[2][1] == "y" and [attempt.node for attempt in driver.attempts] == ["a", "b", "b"]

    def test_a_call_that_may_have_no_backup_is_left_to_finish(self):
        driver = Driver()
        driver.add("x")
        self.drain(driver, 2)
        assert driver.runs == [(0, "x")] and not driver.kills
        driver.reply(0, at=3)
        assert driver.ends == [(3, "x", "replied")] and driver.kills == [3]

    def test_an_idle_process_is_ended_and_calls_on_other_nodes_are_left_alone(self):
        driver = Driver()
        driver.add("x")
        driver.reply(0, at=1)
        self.drain(driver, 2)
        assert driver.kills == [2]
        driver.add("y", ce.After(50))
        self.drain(driver, 3)
        assert driver.runs == [(0, "x"), (2, "y")] and driver.kills == [2]
