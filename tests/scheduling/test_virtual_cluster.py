"""The dispatcher and the supervisor on a virtual clock. `make soak` runs many more seeds."""

import math
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from virtual.faults import soak
from virtual.world import AMPLE, HANG, SHARE, STOP_TIMEOUT, TracedJob, World

import coded_exec as ce
from coded_exec.codes.layout import adaptive_code, layout
from coded_exec.codes.replicated import ReplicatedParts
from coded_exec.scheduling.broadcast import Broadcast
from coded_exec.scheduling.dispatcher import Dispatcher
from coded_exec.scheduling.forecast import LatencyHistory
from coded_exec.scheduling.job import Job

SEEDS, JOBS = [*range(25), 82, 157], 120  # The last two have a total that is resumed, and a blocked hop.


def test_the_invariants_hold_under_faults_in_any_order():
    seen = Counter()
    for seed in SEEDS:
        world = soak(seed, JOBS)
        seen += world.outcomes + world.seen
    assert all(seen[outcome] for outcome in ("done", "timeout", "failed", "cancelled"))
    assert all(seen[event] for event in ("kills", "relayed", "replaced", "replaced early"))
    assert all(seen[event] for event in ("pulled", "chained sums", "resumed", "slow links", "blocked"))
    assert all(
        seen[event] for event in ("notices", "nodes lost", "no_room", "resized", "data_moved", "not_moved")
    )


def test_a_chained_sum_does_not_wait_for_an_avoided_owner_that_is_behind_other_jobs():
    assert soak(902, 500).outcomes.total() == 500


def a_slot_is_freed_with_its_job(patch):
    route = Broadcast.route

    def uncounted(self, argument, *rest):
        source = route(self, argument, *rest)
        self.free.add(argument.slot)
        return source

    patch.setattr(Broadcast, "route", uncounted)


def a_late_reply_is_taken_for_the_newest_job(patch):
    pieces = Dispatcher.pieces

    def trusting(self, worker, job_id, *rest):
        window = self.windows.sent[worker]
        return pieces(self, worker, window[-1].job.spec.job_id if window else 0, *rest)

    patch.setattr(Dispatcher, "pieces", trusting)


def the_queue_has_no_deadlines(patch):
    patch.setattr("coded_exec.scheduling.dispatcher.heapq", SimpleNamespace(heappush=lambda *_: None))


def a_paused_relay_is_waited_for(patch):
    patch.setattr("coded_exec.scheduling.broadcast.RELAY_TIMEOUT", 100)


def a_hung_worker_is_never_needed(patch):
    patch.setattr(Job, "can_end_with", lambda job, workers: bool(workers))


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (a_slot_is_freed_with_its_job, "a slot was written while"),
        (a_late_reply_is_taken_for_the_newest_job, "another job's reply"),
        (the_queue_has_no_deadlines, "outlived its deadline"),
        (a_paused_relay_is_waited_for, "waited for tolerable faults"),
        (a_hung_worker_is_never_needed, "waited for a hung worker"),
    ],
)
def test_a_planted_bug_is_found_with_its_seed_and_events(monkeypatch, plant, symptom):
    plant(monkeypatch)
    for seed in range(300):
        try:
            soak(seed, JOBS)
        except AssertionError as error:
            if symptom in (told := str(error)):
                break
    else:
        pytest.fail("it was not found")
    assert f"seed {seed} " in told and re.search(r"^\d+\.\d{6} client", told, re.M)


class Quiet(World):
    """No faults but those of the test."""

    def __init__(self, code, policy=None, **options):
        super().__init__(0, code.n, noise=0, **options)
        self.code, self.policy, self.key = code, policy or LatencyHistory(), self.load(code)
        self.run(lambda: not self.waiting)

    def start(self, **options):
        options = {"timeout": AMPLE, "runs_user_code": isinstance(self.code, ReplicatedParts)} | options
        self.submit(spec := TracedJob(self.key, self.code, self.policy, **options))
        return spec

    def job(self, **options):
        spec = self.start(**options)
        self.run(lambda: spec.ended)
        spec.ended.elapsed = self.now - spec.begun
        return spec.ended


def hedged(job):
    return any(attempt.chunk >= job.code.own[attempt.worker] for attempt in job.attempts)


def sums(n=12, tolerate=1):
    return ReplicatedParts(n, n - tolerate, parts=4 * n, hosts=("",) * n)


@pytest.mark.parametrize(
    "code", [sums(), sums(tolerate=2), adaptive_code(None, 12, 3), adaptive_code("sparse", 12, 3)]
)
def test_one_pause_does_not_leave_later_jobs_hedging(code):
    world = Quiet(code)
    before = [world.job() for _ in range(5)]
    world.after(SHARE / 3, world.pause, 5, 10 * SHARE)
    after = [world.job() for _ in range(60)]
    assert not any(map(hedged, before)) and all(len(job.attempts) == 12 for job in before[1:])
    assert hedged(after[0]) and not any(map(hedged, after[10:]))
    assert max(job.elapsed for job in after) < 1.75 * SHARE


def test_the_spares_of_a_worker_that_is_known_to_be_stuck_start_at_once():
    world = Quiet(sums())
    world.pause(5, 1.5)
    assert [world.job().elapsed for _ in range(20)][-1] < 1.35 * SHARE


def test_a_worker_that_ignores_the_stop_of_a_function_is_replaced_but_not_that_of_a_product():
    for code, policy, restarts in (sums(4), None, 1), (layout(None, 4, 3), ce.Immediately(), 0):
        world = Quiet(code, policy)
        world.pause(0, 100)
        world.job()
        world.after(STOP_TIMEOUT + 1, int)
        end = world.now + STOP_TIMEOUT + 1
        world.run(lambda world=world, end=end: world.now >= end)
        assert world.supervisor.members[0].incarnation == restarts


class Hung(Quiet):
    """Four workers, of which the two that hold part 3 hang in a sum. It times out at the time `abandoned_at`."""

    def __init__(self, **options):
        super().__init__(sums(4), stop_timeout=600, **options)
        self.abandoned_at = self.job(hanging=3, timeout=1).ended_at

    @property
    def restarts(self):
        return sum(member.incarnation for member in self.supervisor.members)


@pytest.mark.parametrize("arrival", [0, 20])
@pytest.mark.parametrize(("k", "restarts"), [(2, 0), (3, 1), (4, 2)])
def test_as_few_hung_workers_are_replaced_as_the_next_job_needs(k, restarts, arrival):
    world = Hung()
    world.code, world.policy = layout(None, 4, k), ce.Immediately()
    world.key = world.load(world.code)
    world.wait(arrival)
    assert world.restarts == 0
    assert world.job(timeout=HANG).outcome == "done"
    earliest = max(arrival, 5 if restarts else 0)
    assert earliest < world.now - world.abandoned_at < earliest + 0.8
    world.wait(HANG)
    assert world.restarts == restarts


def test_without_a_restart_left_a_job_waits_for_the_hung_function():
    world = Hung(restarts=0)
    assert world.job(timeout=2 * HANG).outcome == "done" and world.now > HANG and world.restarts == 0


def test_a_load_does_not_wait_for_functions_that_keep_their_workers_from_loading():
    world = Hung()
    for worker in world.code.holders[3]:
        world.pause(worker, HANG)  # as a function does that holds the GIL
    key = world.load(world.code)
    world.run(lambda: not world.waiting)
    assert 5 < world.now - world.abandoned_at < 5.6 and world.restarts == 1
    assert sum(key in member.loaded for member in world.supervisor.members) == 3


@pytest.mark.parametrize("tolerate", [0, 1, 2])
def test_a_part_that_crashes_its_holders_is_named_after_a_few_restarts(tolerate):
    world = Quiet(sums(6, tolerate))
    world.job()
    assert world.job(poison=6).crashing_piece == 6
    assert world.seen["kills"] <= 2 * (tolerate + 1)
    assert world.job().outcome == "done"


def test_a_large_argument_leaves_the_master_once_for_each_other_node():
    world = Quiet(layout(None, 12, 12), ce.Immediately(), nodes=4)
    assert [world.job(size=8_000_000).outcome for _ in range(10)] == ["done"] * 10
    assert world.seen["copies"] == 3 * 10


@pytest.mark.parametrize("fault", ["pause", "kill"])
def test_a_lost_relay_costs_its_neighbours_a_short_delay(fault):
    world = Quiet(layout(None, 12, 11), ce.Immediately(), nodes=4)
    quiet = [world.job(size=8_000_000) for _ in range(3)][-1]
    relay = min(worker for worker, process in world.processes.items() if process.node == "node 2")
    world.run(lambda: not any(world.dispatcher.windows.sent))
    world.pause(relay, 100) if fault == "pause" else world.kill(relay)
    first, second = world.job(size=8_000_000), world.job(size=8_000_000)
    assert first.elapsed < quiet.elapsed + 0.03 and second.elapsed < 1.1 * quiet.elapsed


def test_a_job_that_waits_for_a_hung_worker_takes_one_place_and_holds_up_no_other():
    world = Quiet(layout(None, 4, 3), ce.Immediately(), in_flight=2)
    key = world.load(split := layout(None, 4, 4))
    world.run(lambda: not world.waiting)
    world.pause(0, 100)
    world.submit(hung := TracedJob(key, split, ce.Immediately()))
    world.job()
    assert max(world.job().elapsed for _ in range(50)) < 1.5 * SHARE and not hung.ended


def test_time_behind_other_jobs_is_no_part_of_an_attempt():
    world = Quiet(layout(None, 2, 2), ce.Immediately(), in_flight=8)
    specs = [world.start() for _ in range(8)]
    world.run(lambda: not world.unfinished)
    attempts = [attempt for spec in specs for attempt in spec.ended.attempts]
    assert all(attempt.end - attempt.start == pytest.approx(SHARE, rel=0.06) for attempt in attempts)
    assert attempts[-1].end > 7 * SHARE


def test_loading_waits_only_once_for_a_paused_worker():
    world, waits = Quiet(layout(None, 4, 3)), []
    world.pause(0, math.inf)
    for _ in range(3):
        began = world.now
        world.load(world.code)
        world.run(lambda: not world.waiting)
        waits.append(world.now - began)
    assert waits[0] > 3 and max(waits[1:]) < 0.05


def test_workers_move_to_a_node_that_joins():
    world = Quiet(layout(None, 6, 3))
    world.add_node()
    world.run(lambda: world.now > 20)
    assert Counter(process.node for process in world.processes.values()) == {"node 0": 3, "node 1": 3}


def test_a_shard_whose_source_has_changed_fails_the_jobs_though_others_would_do():
    world = Quiet(layout(None, 4, 2), ce.Immediately())
    world.kill(0)
    world.loaded = lambda call: world.supervisor.loaded(
        call, ce.CodedExecError("part 3 has changed"), world.now
    )
    world.loaded.__name__ = "loaded"
    world.run(lambda: world.supervisor.members[0].failed)
    world.submit(spec := TracedJob(world.key, world.code, world.policy))
    (*_, finish) = world.dispatcher.actions
    assert (finish.spec, finish.job.outcome, str(finish.job.reason)) == (
        spec,
        "failed",
        "part 3 has changed",
    )


def test_a_lone_part_does_not_wait_for_an_owner_that_is_stuck_on_an_earlier_job():
    world = Quiet(sums(4))
    world.pause(0, 100)
    world.job()
    world.code, world.policy = ReplicatedParts(4, 3, parts=1, hosts=("",) * 4), LatencyHistory()
    job = world.job()
    assert (job.outcome, job.used) == ("done", (1,)) and job.elapsed < 0.3
