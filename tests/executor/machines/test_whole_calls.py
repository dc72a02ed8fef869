"""Whole calls through the scheduler and the pool, on a virtual clock, with processes that a script plays."""

import heapq
import itertools
import math
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
from coded_exec.executor.scheduler import BatchEnded, BatchReply, BatchScheduler, RunBatch, Workload

SPECULATIVE = ce.Speculative()
HANG = math.inf


class World:
    """Stands in for the loop and for Ray, where a process takes 1 s to start.

    A call's `script(item, attempts so far)` gives the seconds that the item takes, or (seconds, "raise" or "crash").
    `build(worker, setup)` gives the seconds that a setup takes, or "raise" or "crash".
    """

    def __init__(self, slots, nodes=1, claims=None, room=math.inf, build=lambda worker, setup: 0.0):
        self.claims = claims or ResourceClaims()
        self.pool = ProcessPool(slots, 60, self.claims)
        self.pool.nodes, self.pool.room = nodes, room
        self.scheduler = BatchScheduler(self.pool)
        self.slots, self.build, self.now, self.history = slots, build, 0.0, FunctionHistory(slots)
        self.events, self.sequence = [], itertools.count()
        self.alive, self.unplaced, self.at_work, self.scripts = {}, [], set(), {}
        self.actions, self.ended, self.attempts = [], {}, Counter()

    def call(
        self,
        script,
        items,
        policy=SPECULATIVE,
        timeout=math.inf,
        retries=3,
        chunk=None,
        setup="f",
        history=None,
    ):
        workload = Workload(history or self.history, setup, policy, timeout, retries, chunk)
        self.scripts[workload], self.began = script, self.now
        self.scheduler.add(workload, list(range(items)), self.now)
        return workload

    def map(self, *arguments, **options):
        """The seconds that it takes. `self.workload` then has its outcomes."""
        self.workload = self.call(*arguments, **options)
        self.run()
        return self.now - self.began

    def outcomes(self, workload=None):
        return [
            self.ended[key]
            for key in sorted(key for key in self.ended if key[0] is (workload or self.workload))
        ]

    def seen(self, kind, since=0.0):
        return [(time, action) for time, action in self.actions if type(action) is kind and time >= since]

    def backups(self):
        return [action.attempt for _, action in self.seen(RunBatch, self.began) if action.attempt.backup]

    def run(self, seconds=None):
        until = math.inf if seconds is None else self.now + seconds
        for _ in range(10**6):
            for action in self.scheduler.step(self.now):
                self.actions.append((self.now, action))
                self.obey(action)
            self.check()
            following = min(self.scheduler.next_tick, self.events[0][0] if self.events else math.inf)
            if seconds is None and not self.scheduler.workloads:
                return
            if following > until:
                self.now = until
                return
            assert following < math.inf, "it hangs"
            self.now = max(self.now, following)
            if self.events and self.events[0][0] <= self.now:
                _, _, worker, incarnation, event = heapq.heappop(self.events)
                if self.alive.get(worker) is incarnation:
                    self.at_work.discard(worker)
                    event()
        raise AssertionError("it spins")

    def later(self, seconds, worker, event):
        assert worker not in self.at_work, "a process is given two things at once"
        self.at_work.add(worker)
        if seconds < math.inf:
            heapq.heappush(
                self.events, (self.now + seconds, next(self.sequence), worker, self.alive[worker], event)
            )

    def obey(self, action):
        if type(action) is SpawnProcess:
            self.alive[action.worker] = action
            self.unplaced.append(action)
        elif type(action) is KillProcess:
            gone = self.alive.pop(action.worker)
            self.unplaced = [spawn for spawn in self.unplaced if spawn is not gone]
            self.at_work.discard(action.worker)
        elif type(action) is PrepareProcess:
            self.prepare(action.worker, self.build(*action))
        elif type(action) is RunBatch:
            self.work(action.attempt, action.items)
        elif type(action) is BatchEnded:
            raised = action.cause.reply.content if action.outcome == "replied" else ()
            for item in action.items:
                assert (action.workload, item) not in self.ended, "an item ends twice"
                self.ended[action.workload, item] = "raised" if item in raised else action.outcome
        for spawn in list(self.unplaced):
            holders = [s for s in self.alive.values() if self.needs_room(s) and s not in self.unplaced]
            if not self.needs_room(spawn) or len(holders) < self.pool.room:
                self.unplaced.remove(spawn)
                nodes = [str((spawn.worker + turn) % self.pool.nodes) for turn in range(2)]
                node = nodes[nodes[0] == spawn.avoid]
                self.later(1, spawn.worker, lambda w=spawn.worker, n=node: self.pool.started(w, n, self.now))

    def needs_room(self, spawn):
        return self.claims.other or (self.claims.cpu and not spawn.backup)

    def prepare(self, worker, how):
        if how == "crash":
            self.later(0.1, worker, lambda: self.scheduler.died(worker, self.now))
        else:
            seconds, error = (0.1, "no module") if how == "raise" else (how, None)
            self.later(seconds, worker, lambda: self.pool.prepared(worker, self.now, error))

    def work(self, attempt, items):
        workload, worker, seconds, raised, done = attempt.batch.workload, attempt.worker, 0.0, [], 0
        for item in items:
            step = self.scripts[workload](item, self.attempts[workload, item])
            took, how = step if isinstance(step, tuple) else (step, None)
            self.attempts[workload, item] += 1
            seconds, done = seconds + took, done + 1
            if how == "crash":
                self.later(seconds, worker, lambda: self.scheduler.died(worker, self.now))
                return
            raised += [item] * (how == "raise")
            if seconds == math.inf or (seconds > 0.04 and not workload.chunk):
                break
        reply = BatchReply(done, bool(raised), seconds, raised)
        self.later(seconds + 0.001, worker, lambda: self.scheduler.replied(worker, reply, self.now))

    def check(self):
        live = Counter(t.batch for t in self.scheduler.attempts.values() if t.end == math.inf)
        assert len(live) <= self.slots and max(live.values(), default=0) <= 2
        assert self.alive.keys() == self.pool._processes.keys()


def warm(slots=4, **options):
    world = World(slots, **options)
    world.map(lambda item, attempts: 0.05, slots)
    world.run(2)
    return world


def test_a_function_that_only_a_spare_can_load_is_refused():
    world = World(1, claims=ResourceClaims(cpu=True), build=lambda worker, setup: 0 if worker else "raise")
    world.map(lambda item, attempts: 0.1, 1)
    assert world.outcomes() == ["dropped"]
    assert [action.error for _, action in world.seen(SetupFailed)] == ["no module"]


def test_two_functions_that_each_exclude_the_others_process_do_not_wait_for_each_other():
    broken = set()
    world = warm(2, build=lambda *pair: "raise" if pair in broken else 0)
    first, *others = world.alive
    broken.update({(first, "g"), *((worker, "h") for worker in others)})
    for setup in "g", "f":
        world.map(lambda item, attempts: 0.05, 4, setup=setup)
    workloads = [world.call(lambda item, attempts: 0.05, 40, setup=setup) for setup in ("h", "g")]
    world.run()
    assert [len(world.outcomes(workload)) for workload in workloads] == [40, 40]


@pytest.mark.parametrize("original_ends", [0.5, 50])
def test_a_backup_that_fails_does_not_beat_a_healthy_original(original_ends):
    world = warm()
    took = world.map(lambda item, attempts: (0.1, "raise") if attempts else original_ends, 1, ce.After(0.2))
    assert world.outcomes() == ["replied"] and took == pytest.approx(original_ends, abs=0.01)
    assert [attempt.outcome for attempt in world.backups()] == ["failed"]


def test_backups_start_although_every_slot_is_hung():
    world = World(2)
    assert (
        world.map(
            lambda item, attempts: HANG if item < 2 and not attempts else 0.1, 10, ce.Speculative(fallback=3)
        )
        < 6
    )


def test_hung_items_are_compared_with_earlier_calls_of_their_function_only():
    def half_hang(item, attempts):
        return HANG if item < 2 and not attempts else 0.05

    assert warm().map(half_hang, 4) < 0.15
    assert warm().map(half_hang, 4, history=FunctionHistory(4)) > 10
    world = warm()
    world.map(lambda item, attempts: 5, 4, history=FunctionHistory(4))
    assert not world.backups()


def test_a_loser_that_soon_ends_is_reused_and_one_that_does_not_is_killed():
    world = warm()
    for stall in [1] * 60 + [HANG]:
        took = world.map(lambda item, attempts, stall=stall: stall if item == 1 and not attempts else 0.05, 4)
    assert took < 0.13 and len(world.alive) <= 16 and not world.seen(KillProcess)
    lost = world.now
    world.run(20)
    assert [time - lost for time, _ in world.seen(KillProcess)] == [pytest.approx(5)]


def test_losers_make_way_once_there_are_three_spares_for_each_slot():
    world = warm(1)
    for _ in range(20):
        world.map(lambda item, attempts: 0.05 if attempts else HANG, 1)
        assert len(world.alive) <= 4


def test_a_loser_that_holds_a_needed_resource_is_killed_at_once():
    world = warm(1, claims=ResourceClaims(cpu=True), room=1)
    assert world.map(lambda item, attempts: HANG if not (item or attempts) else 0.05, 2) < 1.3
    world.map(lambda item, attempts: 0.05 if attempts else HANG, 1)
    world.run(4)
    assert not world.seen(KillProcess, world.began)  # nothing waits for this one's


@pytest.mark.parametrize("policy", [SPECULATIVE, ce.After(0.08), ce.Immediately()])
def test_items_that_are_slow_by_their_data_stop_being_backed_up_but_a_hang_is_not(policy):
    def uneven(item, attempts):
        return 0.5 if item % 10 == 9 else 0.05

    world = warm()
    world.map(uneven, 40, policy)
    assert world.backups()
    world.map(uneven, 40, policy)
    world.map(uneven, 40, policy)
    assert not world.backups()
    assert world.map(lambda item, attempts: 0.05 if attempts else HANG, 1, policy) < 1.1


def test_backups_that_help_keep_their_budget():
    world = warm()
    for _ in range(30):  # for each stall, two items are slow by their data
        took = world.map(
            lambda item, attempts: 0.2 if item < 2 else 3 if item == 2 and not attempts else 0.05, 12
        )
        world.run(5)
    assert took < 0.4 and len(world.backups()) == 3


def test_short_items_are_batched_and_long_ones_are_not():
    world = warm()
    world.map(lambda item, attempts: 1e-6, 50_000, history=FunctionHistory(4))
    assert len(world.seen(RunBatch, world.began)) < 150 and not world.backups()
    world.map(lambda item, attempts: 0.05, 100, history=FunctionHistory(4))
    assert len(world.seen(RunBatch, world.began)) == 100


def test_items_that_turn_slow_are_not_left_in_one_batch():
    world = World(4)
    world.map(lambda item, attempts: 1e-6, 50_000, None)
    assert world.map(lambda item, attempts: 1, 40, None) < 10.1
    assert set(world.attempts.values()) == {1}


@pytest.mark.parametrize(
    ("step", "outcome"), [((0, "raise"), "raised"), ((0, "crash"), "crashed"), (HANG, "timeout")]
)
@pytest.mark.parametrize("policy", [None, SPECULATIVE])
def test_one_bad_item_in_a_batch_fails_alone(step, outcome, policy):
    world = World(4)
    world.map(lambda item, attempts: step if item == 1500 else 1e-6, 3000, policy, timeout=20)
    assert world.outcomes() == ["replied"] * 1500 + [outcome] + ["replied"] * 1499
    assert any(len(run.items) > 50 and 1500 in run.items for _, run in world.seen(RunBatch))


def test_an_item_that_always_hangs_does_not_hold_up_its_batch():
    world = World(4)
    workload = world.call(lambda item, attempts: HANG if item == 1500 else 1e-6, 3000)
    world.run(8)
    assert len(world.outcomes(workload)) == 2999


def test_spares_build_beforehand_and_building_is_not_straggling():
    world = World(2, build=lambda worker, setup: 30)
    world.map(lambda item, attempts: 0.05, 8, timeout=1)
    assert world.outcomes() == ["replied"] * 8 and not world.backups()
    world.run(2)
    assert world.map(lambda item, attempts: 0.05 if attempts else HANG, 2) < 0.2
    assert not world.seen(PrepareProcess, world.began)


def test_a_spare_that_cannot_build_costs_nothing_and_a_function_that_none_can_load_is_refused():
    world = World(2, build=lambda worker, setup: "raise" if worker == 2 or setup == "bad" else 0)
    world.map(lambda item, attempts: 1, 20)
    assert world.outcomes() == ["replied"] * 20 and len(world.seen(SpawnProcess)) == 3
    world.map(lambda item, attempts: 1, 2, setup="bad")
    assert world.outcomes() == ["dropped"] * 2 and world.seen(SetupFailed)[0][1].error == "no module"
    assert world.map(lambda item, attempts: 1, 2) < 1.1


def test_a_build_that_hangs_for_a_cancelled_call_does_not_hold_up_the_next():
    world = World(2, build=lambda worker, setup: HANG if setup == "bad" else 0)
    workload = world.call(lambda item, attempts: 1, 2, setup="bad")
    world.run(3)
    world.scheduler.cancel({workload}, world.now, None)
    assert world.map(lambda item, attempts: 1, 2) < 2.1


def test_processes_that_never_start_are_an_error():
    world = World(2, claims=ResourceClaims(other=True), room=0)
    assert world.map(lambda item, attempts: 1, 2) == 60 and world.outcomes() == ["dropped"] * 2


def test_a_backup_goes_to_another_node():
    world = warm(1, nodes=3)
    for _ in range(6):
        world.map(lambda item, attempts: 0.05 if attempts else HANG, 1)
        original, backup = (run.attempt for _, run in world.seen(RunBatch, world.began))
        assert original.node != backup.node
        world.run(0.01)


def test_the_work_for_an_event_does_not_grow_with_the_slots():
    def lines_for_each_item(slots):
        def count(frame, event, argument):
            lines[0] += 1
            return count if "coded_exec" in frame.f_code.co_filename else None

        world, lines = warm(slots), [0]
        world.check = lambda: None
        world.call(lambda item, attempts: 0.05 + item % 7 / 1000, 1000, timeout=60)
        before = sys.gettrace()
        sys.settrace(count)
        try:
            world.run()
        finally:
            sys.settrace(before)
        return lines[0] / 1000

    assert lines_for_each_item(200) < 1.2 * lines_for_each_item(4)


STEPS = st.one_of(
    st.sampled_from([1e-5, 1e-5, 0.1, 3, HANG]),
    st.tuples(st.sampled_from([1e-5, 2]), st.sampled_from(["raise", "crash"])),
)
CALLS = st.fixed_dictionaries(
    {
        "items": st.integers(1, 40),
        "policy": st.sampled_from([None, ce.Immediately(), ce.After(1), SPECULATIVE]),
        "retries": st.integers(0, 2),
        "chunk": st.sampled_from([None, None, 1, 3]),
        "setup": st.sampled_from("fg"),
        "steps": st.dictionaries(st.tuples(st.integers(0, 20), st.integers(0, 3)), STEPS, max_size=12),
        "then": st.sampled_from(["wait", "go on", "cancel", "kill"]),
    }
)
CLAIMS = st.sampled_from(
    [
        ResourceClaims(),
        ResourceClaims(cpu=True),
        ResourceClaims(other=True),
        ResourceClaims(cpu=True, other=True),
    ]
)


@settings(max_examples=300)
@given(
    st.integers(1, 4),
    st.integers(1, 2),
    CLAIMS,
    st.integers(1, 6),
    st.lists(st.sampled_from([0, 0, 2, HANG, "raise", "crash"]), max_size=8),
    st.lists(CALLS, min_size=1, max_size=4),
)
def test_every_item_ends_once_whatever_happens(slots, nodes, claims, room, builds, calls):
    world = World(slots, nodes, claims, room, lambda worker, setup: builds.pop() if builds else 0)
    for call in calls:
        steps, then = call.pop("steps"), call.pop("then")
        workload = world.call(lambda *key, steps=steps: steps.get(key, 1e-5), timeout=30, **call)
        world.run({"wait": None, "go on": 0}.get(then, 1.5))
        if then == "cancel":
            world.scheduler.cancel({workload}, world.now, None)
        elif then == "kill" and world.alive:
            world.scheduler.died(min(world.alive), world.now)
    world.run()
    assert len(world.ended) == sum(call["items"] for call in calls)
    for (workload, item), outcome in world.ended.items():
        history = [
            world.scripts[workload](item, attempts) for attempts in range(world.attempts[workload, item])
        ]
        if outcome == "replied":
            assert any(not isinstance(step, tuple) and step < HANG for step in history)
        elif outcome == "raised":
            assert any(isinstance(step, tuple) and step[1] == "raise" for step in history)
    world.run(200 + 61 * builds.count(HANG))  # a spare that hangs in loading is replaced after a minute
    # No loser is left, and nothing is due.
    assert not world.scheduler.attempts and world.scheduler.next_tick == math.inf
    assert len(world.alive) <= 4 * slots
