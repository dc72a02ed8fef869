"""Resizing, healing and draining, on a virtual clock."""

import math
from collections import Counter

import pytest
from virtual.world import SHARE, TracedJob, World, check_holders

from coded_exec.codes.layout import layout
from coded_exec.codes.seating import seated
from coded_exec.scheduling.forecast import LatencyHistory
from coded_exec.scheduling.membership import START_GRACE


class Busy(World):
    """A quiet world with one scattering, on which one sum follows another. `times` has when each ended."""

    def __init__(self, n, tolerate=1, **options):
        super().__init__(0, n, noise=0, **options)
        key = self.scatter(24, tolerate)
        self.placed, self.times = self.data[key], []
        self.run(lambda: not self.waiting)
        self.history = LatencyHistory()
        self.next_job()

    def next_job(self):
        self.times.append(self.now)
        key, code = self.placed.layout.key, self.placed.layout.code
        self.submit(TracedJob(key, code, self.history, data=self.placed, runs_user_code=True, then=self.rest))

    def rest(self):
        self.after(5 * SHARE, self.next_job)

    def settle(self, *size):
        self.resize(*size)
        self.run(lambda: not self.waiting)
        return self.ends[None].enough

    def when(self, kind):
        return [time for time, news in self.news if news.kind == kind]

    @property
    def holders(self):
        return list(self.placed.layout.code.workers)

    @property
    def alive(self):
        return sorted(worker for worker, process in self.processes.items() if process.alive)

    @property
    def longest_wait(self):
        return max(after - before for before, after in zip(self.times, self.times[1:], strict=False))

    def assert_undisturbed(self):
        assert set(self.outcomes) == {"done"} and self.longest_wait < 9 * SHARE


def test_the_start_waits_for_the_workers_that_have_room_and_fails_without_its_least():
    assert len(World(0, (2, 9), nodes=2, capacity=3).mover.placement.workers) == 6
    world = World(0, 4, capacity=3)
    assert (
        not world.ends[None].enough
        and len(world.ends[None].missing) == 1
        and world.now == pytest.approx(60, abs=0.1)
    )


def test_a_resize_ends_with_the_data_in_place_and_the_other_workers_gone():
    world = Busy(4)
    for n in 7, 2, 5:
        began = world.now
        assert world.settle(n) and world.holders == list(range(n))
        assert world.now < began + START_GRACE  # It waits for no further workers once all are up.
        world.wait(0.1)
        assert world.alive == list(range(n)) and len(world.supervisor.wanted) == 1
    world.assert_undisturbed()
    assert len(world.when("resized")) == len(world.when("data_moved")) == 3


@pytest.mark.parametrize(("lacking", "n"), [("room", 6), ("memory", 6), ("memory", 2)])
def test_a_resize_that_cannot_be_met_leaves_the_cluster_as_it_was(lacking, n):
    world = Busy(4, capacity=5 if lacking == "room" else 9)
    world.move_error, key = MemoryError() if lacking == "memory" else None, world.placed.layout.key
    assert not world.settle(n, 5)
    world.move_error = None
    world.wait(3)
    assert (
        world.alive == world.holders == [0, 1, 2, 3] and world.placed.layout.key == key and not world.pending
    )
    world.assert_undisturbed()


def test_losses_one_at_a_time_are_survived_to_the_last_worker_which_then_gives_the_pieces_back():
    world = Busy(4, nodes=4, capacity=1)
    for left in 3, 2, 1:
        lost = world.now
        world.lose_node(world.nodes[-1])
        world.wait(6)
        assert len(world.holders) == left and 4 <= world.when("data_moved")[-1] - lost < 5
        assert [member.index for member in world.membership.listed()] == [0, 1, 2, 3]
    assert len(world.when("no_room")) == 3
    for _ in range(3):
        world.add_node()
    world.wait(3)
    assert world.holders == [0, 1, 2, 3] and len(world.when("data_moved")) == 4
    check_holders(world.placed.layout.code, world.mover.placement, 1)
    world.assert_undisturbed()


def test_loading_does_not_wait_for_a_worker_that_has_no_room():
    world = Busy(3, nodes=3, capacity=1)
    world.lose_node("node 2")
    world.wait(6)
    began = world.now
    world.scatter(4), world.load(layout(None, 3, 2))
    world.run(lambda: not world.waiting)
    assert world.now - began < 0.1


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_job_that_has_lost_too_many_begins_again_on_the_healed_layout_unless_restarts_are_off(restarts):
    world = Busy(3, tolerate=0, restarts=restarts)
    for _ in range(2):
        world.kill(2)
        world.wait(2)
    assert world.supervisor.members[2].state == "dead"
    assert (world.holders, "failed" in world.outcomes) == (([0, 1], False) if restarts else ([0, 1, 2], True))


def test_jobs_fail_once_healing_has_failed_and_it_is_tried_again():
    world = Busy(2, tolerate=0, restarts=1)
    world.move_error = MemoryError()
    for _ in range(2):
        world.kill(1)
        world.wait(2)
    assert world.outcomes["failed"] and len(world.when("not_moved")) == 1
    world.move_error = None
    world.wait(31)
    assert world.holders == [0]


def test_a_range_grows_into_a_node_that_joins_in_one_move():
    world = Busy((2, 8), capacity=3)
    assert len(world.pending) == 5 and len(world.membership.listed()) == 3
    world.add_node()
    world.wait(3)
    assert len(world.holders) == len(world.membership.listed()) == 6 and len(world.when("data_moved")) == 1
    world.wait(30)
    assert not world.when("no_room")
    world.assert_undisturbed()


def test_new_room_goes_first_to_a_worker_whose_shard_has_a_given_k():
    world = Busy((1, 9), nodes=3, capacity=1)
    workers = world.holders
    world.load(seated(layout(None, 3, 2), workers))
    world.lose_node("node 2")
    world.wait(6)
    world.add_node()
    world.wait(3)
    assert world.alive == workers and len(world.pending) == 6


@pytest.mark.parametrize("tolerate", [0, 1])
@pytest.mark.parametrize(("nodes", "capacity", "left"), [(2, math.inf, 4), (2, 2, 2), (1, math.inf, 4)])
def test_a_notice_empties_its_node_and_no_job_waits(tolerate, nodes, capacity, left):
    world = Busy(4, tolerate, nodes=nodes, capacity=capacity)
    world.drain("node 0", 30)
    if nodes == 1:
        world.add_node()
    notice = world.now
    world.wait(10)
    assert world.when("data_moved")[0] < notice + 1 and len(world.holders) == left
    assert "node 0" not in {world.processes[worker].node for worker in world.alive}
    world.wait(25)
    assert not world.when("died") and not any(member.restarts for member in world.supervisor.members)
    world.assert_undisturbed()


def test_workers_with_a_given_k_leave_a_draining_node_one_at_a_time_and_only_for_room():
    world = Busy(4, nodes=2, capacity=2)
    world.load(layout(None, 4, 3))
    world.drain("node 0", 60)
    world.wait(20)
    assert not world.when("moved")
    world.add_node()
    world.wait(5)
    first, second = world.when("moved")
    assert first < world.when("replaced")[0] <= second


def test_a_worker_restarts_elsewhere_if_its_data_cannot_leave_before_it():
    world = Busy(2, nodes=2)
    world.move_error = MemoryError()
    world.drain("node 1", 30)
    world.wait(12)
    assert 10 < world.when("moved")[0] - world.when("not_moved")[0] + 0.1 < 11


def test_nodes_that_flap_cause_few_moves_and_one_that_stays_is_used():
    world = Busy((2, 8), capacity=2)
    for _ in range(20):
        node = world.add_node()
        world.wait(4)
        world.lose_node(node)
        world.wait(1)
    assert len(world.when("data_moved")) <= 4
    world.add_node()
    world.wait(305)
    assert len(world.holders) == 4


@pytest.mark.parametrize(
    ("n", "joining", "expected"), [(3, 1, [2, 1]), (4, 1, [2, 2]), (2, 2, [1, 1]), (6, 2, [2, 2, 2])]
)
def test_workers_spread_over_nodes_that_join_and_their_copies_follow(n, joining, expected):
    world = Busy(n, restarts=1)
    for _ in range(joining):
        world.add_node()
    world.wait(15)
    assert [
        count for _, count in Counter(each.node for each in world.processes.values()).most_common()
    ] == expected
    assert len(world.when("moved")) == n - expected[0]
    check_holders(world.placed.layout.code, world.mover.placement, 1)
    world.assert_undisturbed()


def test_a_node_that_never_takes_a_worker_is_tried_only_once_for_each():
    world = Busy(3)
    world.surveyed = lambda: world.membership.surveyed(
        world.membership._survey._replace(candidates=["node 0", "x"]), world.now
    )
    world.wait(30)
    assert len(world.when("moved")) == 3


def test_a_worker_leaves_a_node_that_should_have_none():
    """So does one on a head with no CPUs, once another node has joined."""
    world = Busy(2, nodes=2)
    survey = world.membership._survey._replace(candidates=["node 1"])
    world.surveyed = lambda: world.membership.surveyed(survey, world.now)
    world.wait(0.6)
    assert [news.node for _, news in world.news if news.kind == "moved"] == ["node 0"]


def test_without_restarts_nobody_looks_at_the_nodes():
    assert World(0, 2, restarts=0).membership.next_tick == math.inf


@pytest.mark.parametrize(("tolerate", "words"), [(0, "none"), (2, "2")])
def test_the_news_of_a_move_says_how_many_workers_may_be_lost(tolerate, words):
    world = Busy(3, tolerate)
    assert world.settle(4)
    details = [news.detail for _, news in world.news if news.kind == "data_moved"]
    assert details == [f"4 workers, of which {words} may be lost"]
