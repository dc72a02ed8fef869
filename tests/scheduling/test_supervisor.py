"""The supervisor's rules, one event at a time."""

import math

import pytest

from coded_exec.scheduling.members import LoadData, WorkerStatus
from coded_exec.scheduling.supervisor import (
    ConnectWorker,
    KillWorker,
    SpawnWorker,
    Supervisor,
    WaitEnded,
)

NOTHING = []


class Fleet:
    """A supervisor whose events return their actions, each with its class, since equal tuples would be equal."""

    def __init__(self, nodes="a", restarts=9, up=True):
        self.now, self.nodes, self.stuck, self.status, self.loads = 0, list(nodes), set(), {}, {}
        self.supervisor = Supervisor(restarts, self._notify, lambda worker, now: worker in self.stuck)
        self.members = self.supervisor.members
        self.supervisor.grow(len(nodes))
        self.spawns = [spawn for worker in range(len(nodes)) for spawn in self.do("seek", worker)]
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


def test_a_worker_that_is_sought_is_spawned_and_connected():
    fleet = Fleet("ab", up=False)
    assert fleet.spawns == does(SpawnWorker(0, 0), SpawnWorker(1, 0)) and fleet.do("seek", 0) == NOTHING
    assert fleet.spawned(1) == does(ConnectWorker(1, 0))
    assert fleet.status[1] == WorkerStatus(1, node="address of b")
    assert fleet.news("connected", 1, 7) == NOTHING
    assert fleet.status[1] == WorkerStatus(1, link=1, source=7, node="address of b")
    assert [(m.state, m.pid) for m in fleet.members] == [("starting", 0), ("up", 101)]


def test_a_retired_worker_is_killed_and_has_all_its_restarts_when_it_is_sought_again():
    fleet = Fleet(restarts=1)
    fleet.die(0)
    assert (
        fleet.do("retire", 0) == does(KillWorker(0, 1))
        and fleet.status[0].dead
        and fleet.do("retire", 0) == NOTHING
    )
    assert fleet.do("seek", 0) == does(SpawnWorker(0, 2)) and not fleet.status[0].dead
    fleet.bring_up(0)
    assert fleet.die(0) == does(KillWorker(0, 2), SpawnWorker(0, 3))


def test_a_move_uses_up_no_restart():
    fleet = Fleet(restarts=1)
    assert fleet.do("move", 0) == does(KillWorker(0, 0), SpawnWorker(0, 1)) and fleet.status[0].dismissed
    fleet.bring_up(0)
    assert fleet.die(0) == does(KillWorker(0, 1), SpawnWorker(0, 2)) and fleet.members[0].restarts == 1


def test_a_death_and_the_recovery_are_news():
    fleet = Fleet(restarts=1)
    for key in 1, 2:
        fleet.want(key)
        fleet.loaded(0, key)
    fleet.die(0)
    fleet.bring_up(0)
    for key in 1, 2:
        fleet.loaded(0, key)
    fleet.die(0)
    assert [(news.kind, news.detail, news.keys) for news in fleet.supervisor.news] == [
        ("started", "", ()),
        ("died", "killed", ()),
        ("copy_lost", "", (1, 2)),
        ("replaced", "", ()),
        ("copy_restored", "", (1, 2)),
        ("died", "killed. It has no restart left", ()),
        ("copy_lost", "", (1, 2)),
    ]
    assert {news.pid for news in fleet.supervisor.news} == {100} and fleet.members[0].restarts == 1


def test_only_its_holders_load_a_key_or_are_waited_for():
    fleet = Fleet("abc")
    assert fleet.want(1, holders=[0, 2]) == does(LoadData(0, 0, 1, ()), LoadData(2, 0, 1, ()))
    fleet.loaded(0, 1)
    assert fleet.loaded(2, 1) == does(WaitEnded(1, True, ()))
    assert [fleet.supervisor.holds(worker, movable=False) for worker in range(3)] == [True, False, True]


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


def test_replacing_a_hung_worker_counts_as_a_restart_with_its_cause():
    fleet = Fleet()
    fleet.do("replace", 0)
    assert fleet.members[0].restarts == 1 and "did not return from a function" in fleet.members[0].last_exit
