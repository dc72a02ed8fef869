"""The supervisor's rules, one event at a time."""

import math

import pytest

from coded_exec.scheduling.supervisor import (
    ConnectWorker,
    KillWorker,
    ListNodes,
    LoadData,
    SpawnWorker,
    Supervisor,
    WaitEnded,
    WorkerStatus,
)

NOTHING = []


class Fleet:
    """A supervisor whose events return their actions, each with its class, since equal tuples would be equal."""

    def __init__(self, nodes="a", restarts=9, up=True):
        self.now, self.nodes, self.stuck, self.status, self.loads = 0, list(nodes), set(), {}, {}
        self.supervisor = Supervisor(
            len(nodes), restarts, self._notify, lambda worker, now: worker in self.stuck
        )
        self.members = self.supervisor.members
        self.spawns = self.do("start", 60)
        for worker in range(len(nodes) if up else 0):
            self.bring_up(worker)

    def _notify(self, status, now):
        self.status[status.worker] = status

    def at(self, now):
        self.now = now
        return self

    def do(self, event, *arguments, **options):
        getattr(self.supervisor, event)(*arguments, self.now, **options)
        actions, self.supervisor.actions = self.supervisor.actions, []
        self.loads.update(((a.worker, a.key), a) for a in actions if isinstance(a, LoadData))
        return does(*actions)

    def news(self, event, worker, *arguments, **options):
        """An event from the worker's present incarnation."""
        return self.do(event, worker, self.members[worker].incarnation, *arguments, **options)

    def spawned(self, worker):
        return self.news(
            "spawned", worker, 100 + worker, f"address of {self.nodes[worker]}", self.nodes[worker]
        )

    def bring_up(self, worker):
        self.spawned(worker)
        return self.news("connected", worker, worker)

    def die(self, worker, **options):
        return self.news("died", worker, "killed", **options)

    def want(self, key, enough=1, seconds=50, **options):
        return self.do("want", key, enough and (lambda workers: len(workers) >= enough), seconds, **options)

    def loaded(self, worker, key, error=None):
        return self.do("loaded", self.loads[worker, key], error)

    def tick(self, now=None):
        return self.at(self.next_tick if now is None else now).do("tick")

    @property
    def next_tick(self):
        return self.supervisor.next_tick


def does(*actions):
    return [(type(action), *action) for action in actions]


# The start


def test_the_start_spawns_and_connects_every_worker_and_ends_when_the_last_is_up():
    fleet = Fleet("ab", up=False)
    assert (fleet.spawns, fleet.next_tick) == (does(SpawnWorker(0, 0), SpawnWorker(1, 0)), 60)
    assert fleet.spawned(1) == does(ConnectWorker(1, 0))
    assert fleet.status[1] == WorkerStatus(1, node="address of b")
    assert fleet.news("connected", 1, 7) == NOTHING
    assert fleet.status[1] == WorkerStatus(1, link=1, source=7, node="address of b")
    assert [(m.state, m.pid) for m in fleet.members] == [("starting", 0), ("up", 101)]
    assert fleet.bring_up(0) == does(WaitEnded(None, True, ()))


def test_the_start_fails_when_its_time_is_up():
    fleet = Fleet("ab", up=False)
    fleet.bring_up(0)
    assert (fleet.tick(59), fleet.tick(60)) == (NOTHING, does(WaitEnded(None, False, (1,))))
    assert fleet.next_tick == math.inf


def test_the_start_fails_at_the_first_problem():
    fleet = Fleet("ab", up=False)
    fleet.spawned(0)
    assert fleet.news("unreachable", 0, "refused") == does(WaitEnded(None, False, (0, 1)))
    assert fleet.members[0].problem == "refused"


# Links and restarts


def test_a_lost_link_is_made_again_once_and_the_data_stays():
    fleet = Fleet(restarts=0)
    fleet.want(1)
    fleet.loaded(0, 1)
    links = [fleet.status[0].link]
    assert (fleet.do("unlinked", 0), fleet.status[0].link) == (does(ConnectWorker(0, 0)), 0)
    assert fleet.do("unlinked", 0) == fleet.want(2) == NOTHING
    assert fleet.news("connected", 0, 0) == does(LoadData(0, 0, 2, ()))
    assert fleet.status[0].link not in (0, *links) and fleet.status[0].loaded == {1}


def test_an_unreachable_worker_is_tried_again_after_a_second():
    fleet = Fleet(restarts=0)
    fleet.do("unlinked", 0)
    assert fleet.at(5).news("unreachable", 0, "refused") == fleet.tick(5.9) == NOTHING
    assert (fleet.next_tick, fleet.tick(), fleet.next_tick) == (6, does(ConnectWorker(0, 0)), math.inf)
    fleet.news("connected", 0, 0)
    assert fleet.members[0].problem == ""


def test_a_worker_that_dies_is_restarted_and_is_up_once_it_has_its_shards_again():
    fleet = Fleet()
    for key in 1, 2:
        fleet.want(key)
        fleet.loaded(0, key)
    assert fleet.die(0) == does(KillWorker(0, 0), SpawnWorker(0, 1))
    assert fleet.status[0] == WorkerStatus(0, source=0, node="address of a")
    assert (fleet.members[0].state, fleet.members[0].problem) == ("restarting", "killed")
    assert fleet.bring_up(0) == does(LoadData(0, 1, 1, ()))
    assert (fleet.loaded(0, 1), fleet.members[0].state) == (does(LoadData(0, 1, 2, ())), "restarting")
    assert (fleet.loaded(0, 2), fleet.members[0].state, fleet.status[0].loaded) == (NOTHING, "up", {1, 2})


def test_a_worker_that_dies_before_it_is_up_is_respawned_after_half_a_second():
    fleet = Fleet()
    fleet.die(0)
    fleet.spawned(0)
    assert (fleet.at(0.25).die(0), fleet.next_tick) == (does(KillWorker(0, 1)), 0.75)
    assert fleet.tick() == does(SpawnWorker(0, 2))
    assert fleet.spawned(0) == does(ConnectWorker(0, 2))


def test_a_death_cancels_the_wait_to_reconnect():
    fleet = Fleet()
    fleet.do("unlinked", 0)
    fleet.news("unreachable", 0, "refused")
    fleet.die(0)
    assert fleet.spawned(0) == does(ConnectWorker(0, 1))


def test_news_of_an_earlier_incarnation_is_ignored():
    fleet = Fleet()
    fleet.want(1)
    fleet.die(0)
    before = fleet.status[0]
    for event, *rest in ("spawned", 1, "a", "a"), ("connected", 0), ("unreachable", "x"), ("died", "x"):
        assert fleet.do(event, 0, 0, *rest) == NOTHING
    assert fleet.loaded(0, 1) == fleet.do("unlinked", 0) == NOTHING and fleet.status[0] is before
    assert not fleet.supervisor.is_current(0, 0) and fleet.supervisor.is_current(0, 1)


@pytest.mark.parametrize("restarts", [0, 1, 3])
def test_a_worker_is_dead_once_its_restarts_are_used_up(restarts):
    fleet = Fleet(restarts=restarts)
    for _ in range(restarts):
        fleet.die(0)
        fleet.bring_up(0)
    assert fleet.die(0) == does(KillWorker(0, restarts))
    assert fleet.status[0].dead and fleet.members[0].state == "dead"
    assert fleet.spawned(0) == NOTHING and fleet.tick(0.9) == NOTHING


def test_a_worker_may_die_for_good_with_restarts_left():
    fleet = Fleet()
    assert fleet.die(0, for_good=True) == does(KillWorker(0, 0)) and fleet.status[0].dead


def test_replacing_a_hung_worker_counts_as_a_restart_and_without_one_it_stays():
    fleet = Fleet(restarts=2)
    for incarnation in 0, 1:
        assert fleet.do("replace", 0) == does(KillWorker(0, incarnation), SpawnWorker(0, incarnation + 1))
        assert fleet.status[0].dismissed and "replaced" in fleet.members[0].problem
        assert fleet.do("replace", 0) == NOTHING  # the new process has not started
        fleet.bring_up(0)
    assert fleet.do("replace", 0) == NOTHING and fleet.members[0].state == "up"


def any_of(count):
    return lambda workers: len(workers) >= count


def replaced(fleet, abandoned, hung, *needs):
    before = [member.incarnation for member in fleet.members]
    fleet.do("replace_if_needed", abandoned, hung, needs)
    return [member.index for member in fleet.members if member.incarnation > before[member.index]]


@pytest.mark.parametrize(
    ("counts", "expected"), [([], []), ([1], []), ([2], [3]), ([1, 3], [2, 3]), ([4], [1, 2, 3])]
)
def test_as_few_hung_workers_are_replaced_as_all_the_jobs_need(counts, expected):
    fleet, needs = Fleet("aaaa"), [any_of(count) for count in counts]
    assert replaced(fleet, [1, 2, 3], [1, 2, 3], *needs) == expected
    assert replaced(fleet, [1, 2, 3], [1, 2, 3], *needs) == []  # those that are restarting will do


def test_a_restarting_worker_is_counted_on_and_a_dead_one_is_not():
    fleet = Fleet("aaa")
    fleet.die(0)
    assert replaced(fleet, [0, 2], [0, 2], any_of(2)) == []
    fleet.die(0, for_good=True)
    assert replaced(fleet, [2], [2], any_of(2)) == [2]


def test_a_worker_that_hangs_for_another_reason_is_neither_counted_on_nor_replaced():
    assert replaced(Fleet("aaa"), [0], [0, 1], any_of(2)) == [0]
    assert replaced(Fleet("aaa"), [0], [0, 1], any_of(3)) == [0]
    assert replaced(Fleet("aaa"), [0], [0, 1], lambda workers: 1 in workers) == []


def test_of_two_hung_workers_the_one_with_more_restarts_left_is_replaced():
    fleet = Fleet("aa", restarts=1)
    fleet.die(1)
    fleet.bring_up(1)
    assert replaced(fleet, [0, 1], [0, 1], any_of(1)) == [0]


def test_a_hung_worker_is_replaced_for_a_load_that_has_waited_3_s_for_it():
    fleet = Fleet("aaaa")
    fleet.at(1).do("want", 7, any_of(3), 60)
    fleet.do("loaded", fleet.loads[3, 7], None)
    assert replaced(fleet.at(3.9), [1, 2, 3], [1, 2, 3]) == []
    assert replaced(fleet.at(4), [1, 2, 3], [1, 2, 3]) == [2]


# Data


def test_shards_load_one_at_a_time_and_something_small_does_not_wait_behind_them():
    fleet = Fleet()
    assert (fleet.want(1), fleet.want(2)) == (does(LoadData(0, 0, 1, ())), NOTHING)
    assert (fleet.want(3, None), fleet.want(4, None)) == (does(LoadData(0, 0, 3, ())), NOTHING)
    assert fleet.loaded(0, 3) == does(LoadData(0, 0, 4, ()))
    assert fleet.loaded(0, 1) == does(LoadData(0, 0, 2, ()), WaitEnded(1, True, ()))
    assert fleet.status[0].loaded == {1, 3}


def test_a_restarted_worker_is_up_without_waiting_for_something_small():
    fleet = Fleet()
    fleet.want(1, None)
    fleet.die(0)
    assert fleet.bring_up(0) == does(LoadData(0, 1, 1, ())) and fleet.members[0].state == "up"


def test_a_dropped_shard_is_freed_at_once_and_something_small_with_the_next_load():
    fleet = Fleet()
    for key, enough in (1, 1), (2, None):
        fleet.want(key, enough)
        fleet.loaded(0, key)
    assert fleet.do("drop", 1) == does(LoadData(0, 0, None, (1,)))
    assert fleet.loaded(0, None) == NOTHING and fleet.status[0].loaded == {2}
    assert fleet.do("drop", 2) == fleet.do("drop", 2) == NOTHING
    assert fleet.want(3, None) == does(LoadData(0, 0, 3, (2,)))


def test_freeing_a_shard_does_not_hold_up_something_small():
    fleet = Fleet()
    fleet.want(1)
    fleet.loaded(0, 1)
    fleet.want(2)
    assert (fleet.do("drop", 1), fleet.want(3, None)) == (NOTHING, does(LoadData(0, 0, 3, (1,))))


def test_dropping_a_shard_ends_the_wait_for_it_and_frees_it_once_it_has_loaded():
    fleet = Fleet(restarts=0)
    fleet.want(1)
    assert (fleet.do("drop", 1), fleet.next_tick) == (does(WaitEnded(1, False, ())), math.inf)
    assert fleet.loaded(0, 1) == does(LoadData(0, 0, None, (1,)))


def test_a_load_that_raises_ends_the_wait_and_is_not_repeated():
    fleet, error = Fleet("ab"), MemoryError()
    fleet.want(1)
    assert fleet.loaded(0, 1, error) == does(WaitEnded(1, False, (0,)))
    assert fleet.want(2) == does(LoadData(0, 0, 2, ()))
    fleet.loaded(0, 2)
    assert (fleet.status[0].failed, fleet.status[0].loaded) == ({1: error}, {2})
    assert fleet.do("drop", 1) == does(LoadData(0, 0, None, (1,)))
    assert fleet.loaded(0, None) == NOTHING and fleet.status[0].failed == {}


def test_a_shard_that_kills_its_worker_three_times_in_a_row_is_given_up():
    fleet = Fleet(restarts=99)
    fleet.want(1)

    def crash(times):
        for _ in range(times):
            fleet.die(0)
            fleet.bring_up(0)
        return fleet.status[0].failed

    assert not crash(2)
    fleet.loaded(0, 1)
    assert not crash(3)  # the first of these deaths is not during a load
    assert "died 3 times while loading" in crash(1)[1] and fleet.members[0].state == "up"


# The wait for a load


def test_a_load_that_too_few_finish_fails_when_its_time_is_up():
    fleet = Fleet("abc", restarts=0)
    fleet.at(10).want(1, enough=2, seconds=50)
    assert fleet.next_tick == 60
    assert (fleet.loaded(0, 1), fleet.next_tick, fleet.tick(59)) == (NOTHING, 60, NOTHING)
    assert fleet.tick(60) == does(WaitEnded(1, False, (1, 2)))


def test_a_load_fails_as_soon_as_too_many_are_dead():
    fleet = Fleet("abc", restarts=0)
    fleet.want(1, enough=2)
    fleet.loaded(0, 1)
    assert fleet.die(1) == does(KillWorker(1, 0))
    assert fleet.die(2) == does(KillWorker(2, 0), WaitEnded(1, False, (1, 2)))


@pytest.mark.parametrize(
    ("took", "grace", "expected"), [(1, None, 3), (4, None, 8), (4, 0.5, 0.5), (49, None, 98)]
)
def test_once_enough_have_loaded_the_rest_get_twice_as_long_and_at_least_three_seconds(took, grace, expected):
    fleet = Fleet("ab", restarts=0)
    fleet.at(10).want(1, grace=grace)
    assert fleet.at(ready := 10 + took).loaded(0, 1) == fleet.tick(ready + expected - 0.01) == NOTHING
    assert (fleet.next_tick, fleet.tick()) == (ready + expected, does(WaitEnded(1, True, (1,))))


def test_the_grace_ends_early_once_all_the_rest_are_stuck_or_dead():
    fleet = Fleet("abcd", restarts=0)
    fleet.want(1)
    fleet.die(3)
    fleet.stuck.add(1)
    assert (fleet.at(1).loaded(0, 1), fleet.next_tick) == (NOTHING, 1.05)
    fleet.stuck.add(2)
    assert fleet.tick() == does(WaitEnded(1, True, (1, 2, 3)))


def test_a_load_that_loses_a_holder_during_the_grace_has_too_few_again():
    fleet = Fleet("ab", restarts=0)
    fleet.want(1)
    fleet.loaded(0, 1)
    fleet.die(0)
    assert fleet.tick(3) == does(WaitEnded(1, False, (0, 1)))


@pytest.mark.parametrize("since", ["nothing", "it answered", "it restarted", "it was not running"])
def test_a_worker_that_let_a_grace_pass_is_not_waited_for_again_until_it_shows_life(since):
    fleet = Fleet("ab")
    if since == "it was not running":
        fleet.die(1)
    fleet.want(1)
    fleet.loaded(0, 1)
    fleet.tick(3)
    if since == "it answered":
        fleet.loaded(1, 1)
    elif since == "it restarted":
        fleet.die(1)
    fleet.want(2)
    assert fleet.loaded(0, 2) == (does(WaitEnded(2, True, (1,))) if since == "nothing" else NOTHING)


# Spreading the workers over the nodes


def test_the_nodes_are_listed_a_second_after_the_last_answer_unless_restarts_are_off():
    assert Fleet(restarts=0).next_tick == math.inf
    fleet = Fleet(restarts=1)
    assert (fleet.tick(0.9), fleet.tick(1), fleet.next_tick) == (NOTHING, does(ListNodes()), math.inf)
    assert (fleet.at(5).do("surveyed", []), fleet.next_tick) == (NOTHING, 6)


@pytest.mark.parametrize(
    ("workers", "nodes", "mover"),
    [
        ("aab", "ab", None),
        ("aaab", "ab", 2),
        ("aab", "abc", 1),
        ("baa", "a", 0),
        ("ab", "abc", None),
    ],
)
def test_a_worker_leaves_a_node_that_should_have_none_or_has_two_more_than_another(workers, nodes, mover):
    fleet = Fleet(workers)
    expected = NOTHING if mover is None else does(KillWorker(mover, 0), SpawnWorker(mover, 1))
    assert fleet.do("surveyed", nodes) == expected


def test_moves_go_one_at_a_time_and_use_up_no_restart():
    fleet = Fleet("aaaa", restarts=1)
    fleet.do("surveyed", "ab")
    assert fleet.status[3].dismissed and fleet.do("surveyed", "ab") == NOTHING
    fleet.nodes[3] = "b"
    fleet.bring_up(3)
    assert fleet.do("surveyed", "ab") == does(KillWorker(2, 0), SpawnWorker(2, 1))
    assert fleet.die(3) == does(KillWorker(3, 1), SpawnWorker(3, 2))


def test_a_node_that_never_takes_a_worker_is_tried_only_once_for_each():
    fleet, moves = Fleet("aaa"), 0
    for _ in range(6):
        if fleet.do("surveyed", "ab"):
            moves += 1
            fleet.bring_up(2)
    assert moves == 3
