"""The process pool alone, told of each event by hand. Times are virtual seconds."""

import math

import pytest

from coded_exec.executor.pool import (
    KillProcess,
    PrepareProcess,
    ProcessPool,
    ResourceClaims,
    SetupFailed,
    SpawnProcess,
)

NOTHING, CPU = ResourceClaims(), ResourceClaims(cpu=True)
GPU, BOTH = ResourceClaims(other=True), ResourceClaims(cpu=True, other=True)
ERROR = ImportError("no module")


def actions(pool):
    """Those since the last look, with their types, because named tuples of different types can be equal."""
    found, pool.actions[:] = pool.actions[:], []
    return typed(*found)


def typed(*actions):
    return [(type(action), action) for action in actions]


def spawns(*workers, backup=False):
    return typed(*(SpawnProcess(worker, backup, "") for worker in workers))


def prepares(setup, *workers):
    return typed(*(PrepareProcess(worker, setup) for worker in workers))


def kills(*workers):
    return typed(*map(KillProcess, workers))


def failure(*fields):
    return typed(SetupFailed(*fields))


def scale(pool, running=0, originals=0, backups=0, keep_spare=False, now=0):
    pool.scale(running, originals, backups, keep_spare, now)
    return actions(pool)


def started(originals, backups=0, claims=NOTHING, slots=2, nodes="a", **options):
    """A pool of idle processes, the primary ones first, dealt to the nodes in turn. Its start timeout is 60 s."""
    pool = ProcessPool(slots, 60, claims, **options)
    for _, spawn in scale(pool, 0, originals, backups):
        pool.started(spawn.worker, nodes[spawn.worker % len(nodes)], 0)
    scale(pool)
    return pool


def loading(setup, *arguments, **options):
    pool = started(*arguments, **options)
    pool.require_setup(setup, 0, 0)
    actions(pool)
    return pool


def load(pool, setup):
    """Starts to use a setup, and returns how many processes had to load it."""
    pool.require_setup(setup, 0, 0)
    asked = actions(pool)
    for _, prepare in asked:
        pool.prepared(prepare.worker, 0)
    return len(asked)


def take_all(pool, **how):
    return [process.worker for process in iter(lambda: pool.take(**how), None)]


def lose(pool, *workers):
    for worker in workers:
        pool.abandon(worker, 5, 0)


class TestStarting:
    def test_nothing_starts_until_there_is_work(self):
        pool = ProcessPool(2, 60, NOTHING)
        assert scale(pool, keep_spare=True) == [] and pool.next_tick == math.inf and pool.nodes == 1

    def test_each_waiting_attempt_gets_one_process(self):
        pool = ProcessPool(2, 60, NOTHING)
        assert scale(pool, originals=2, backups=1) == spawns(0, 1, 2)
        assert scale(pool, originals=2, backups=1) == [] and not pool.has_idle(backup=True)

    def test_busy_processes_and_losers_are_not_available(self):
        pool = started(3)
        pool.take()
        lose(pool, pool.take().worker)
        assert scale(pool, 1, originals=1) == []
        assert scale(pool, 1, backups=2) == spawns(3)

    @pytest.mark.parametrize("claims", [NOTHING, CPU, GPU, BOTH])
    def test_backups_get_processes_that_claim_no_cpu(self, claims):
        pool = ProcessPool(2, 60, claims)
        assert scale(pool, originals=1, backups=2) == spawns(0) + spawns(1, 2, backup=claims.cpu)

    @pytest.mark.parametrize(("claims", "placed"), [(NOTHING, 0), (CPU, 2), (GPU, 3), (BOTH, 3)])
    def test_only_started_processes_with_a_claim_hold_resources(self, claims, placed):
        pool = started(2, 1, claims)
        scale(pool, originals=3, backups=2)
        assert pool.placed == placed

    def test_a_new_process_takes_the_lowest_free_number(self):
        pool = started(4)
        pool.died(2, 0)
        pool.died(0, 0)
        assert scale(pool, originals=5) == kills(2, 0) + spawns(0, 2, 4)

    def test_originals_wait_for_the_first_process_no_longer_than_the_start_timeout(self):
        pool = ProcessPool(2, 60, NOTHING)
        scale(pool, originals=2, now=10)
        scale(pool, originals=2, now=30)
        pool.tick(69)
        assert actions(pool) == [] and pool.next_tick == 70
        pool.tick(70)
        assert actions(pool) == failure(None, "timeout") + kills(0, 1)
        assert pool.next_tick == math.inf and scale(pool, keep_spare=True) == []

    @pytest.mark.parametrize(
        ("worker", "originals", "deadline"), [(0, 2, math.inf), (2, 2, 60), (2, 0, math.inf)]
    )
    def test_that_wait_ends_with_a_primary_process_or_with_the_work(self, worker, originals, deadline):
        pool = ProcessPool(2, 60, CPU)
        scale(pool, originals=2, backups=1)
        pool.started(worker, "a", 1)
        scale(pool, originals=originals, backups=1, now=1)
        assert pool.next_tick == deadline

    def test_starting_fails_after_eight_more_deaths_in_a_row_than_slots(self):
        def deaths_until_failure(at_most=99):
            for deaths in range(1, at_most + 1):
                pool.spawn_spare()
                pool.died(actions(pool)[0][1].worker, 0, ERROR)
                if failure(None, "deaths", ERROR)[0] in actions(pool):
                    return deaths

        pool = ProcessPool(2, 60, NOTHING)
        assert [deaths_until_failure(), deaths_until_failure(), deaths_until_failure(10)] == [11, 11, None]
        scale(pool, originals=1)
        pool.started(0, "a", 0)
        assert deaths_until_failure() == 11

    def test_dismissed_processes_stay_away_until_there_is_work(self):
        pool = started(2)
        load(pool, "f")
        pool.release_setup("f", 0)
        pool.dismiss(0)
        assert scale(pool, keep_spare=True) == kills(0, 1) and not pool.requires_setup("f")
        assert scale(pool, originals=1) == spawns(0)


class TestSpares:
    @pytest.mark.parametrize("claims", [NOTHING, CPU, GPU, BOTH])
    def test_there_is_one_beyond_the_most_originals_so_far(self, claims):
        pool = started(1, claims=claims)
        pool.take()
        assert scale(pool, 1, 1, keep_spare=True) == spawns(1) + spawns(2, backup=claims.cpu)
        assert scale(pool, keep_spare=True) == []
        pool.died(2, 0)
        assert scale(pool, keep_spare=True) == kills(2) + spawns(2, backup=claims.cpu)

    def test_a_loser_is_no_spare(self):
        pool = started(1, 1)
        take_all(pool)
        assert scale(pool, 1, keep_spare=True) == []
        lose(pool, 0)
        assert scale(pool, keep_spare=True) == spawns(2)

    @pytest.mark.parametrize(
        ("claims", "room", "count"), [(GPU, 1, 0), (GPU, 2, 1), (BOTH, 1, 0), (CPU, 1, 1)]
    )
    def test_one_that_claims_a_resource_starts_only_if_there_is_room(self, claims, room, count):
        pool = started(1, claims=claims)
        pool.room = room
        assert len(scale(pool, keep_spare=True)) == count

    def test_there_are_at_most_three_for_each_slot(self):
        pool = started(2, claims=CPU)
        for _ in range(9):
            pool.spawn_spare(avoid="a")
        assert actions(pool) == typed(*(SpawnProcess(worker, True, "a") for worker in range(2, 8)))


class TestChoosing:
    def test_nodes_take_turns(self):
        pool = started(4, nodes="aabb")
        assert [pool.take().node for _ in range(4)] == list("abab") and not pool.has_idle()

    def test_a_node_can_be_avoided(self):
        pool = started(3, nodes="aba")
        assert take_all(pool, avoid="a") == [1] and pool.has_idle()

    def test_the_process_that_worked_last_goes_first_and_a_former_loser_last(self):
        pool = started(4)
        assert take_all(pool) == [0, 1, 2, 3]
        lose(pool, 0)
        for worker in 2, 1, 0, 3:
            pool.release(worker, 0)
        assert take_all(pool) == [3, 1, 2, 0]

    def test_a_backup_prefers_a_backup_process_and_an_original_never_gets_one(self):
        assert take_all(started(1, 1, CPU), backup=True) == [1, 0]
        pool = started(1, 1, CPU)
        assert take_all(pool) == [0] and pool.has_idle(backup=True) and not pool.has_idle()

    def test_a_process_is_killed_after_its_quota_of_tasks(self):
        pool = started(1, max_tasks=2)
        for expected in [], kills(0):
            pool.release(pool.take().worker, 0)
            assert actions(pool) == expected


class TestLosers:
    def test_one_is_killed_when_its_grace_ends_unless_it_has_finished(self):
        pool = started(2)
        load(pool, "f")
        for worker in take_all(pool):
            pool.abandon(worker, 5, 10)
        pool.release(1, 12)
        pool.tick(14.9)
        assert actions(pool) == [] and pool.next_tick == 15
        pool.tick(15)
        assert actions(pool) == kills(0) and pool.next_tick == math.inf and take_all(pool) == [1]

    def test_the_oldest_makes_way_when_the_pool_is_full(self):
        pool = started(3, slots=1)
        take_all(pool)
        lose(pool, 2, 0)
        assert scale(pool, backups=2) == spawns(3) + kills(2) + spawns(2)

    def test_a_full_pool_gives_up_losers_of_the_same_kind_then_of_the_other_then_idle_backups(self):
        pool = started(1, 3, CPU, slots=1)
        pool.take()
        lose(pool, pool.take(backup=True).worker, 0)
        replaced = [action for worker in (0, 1, 3) for action in kills(worker) + spawns(worker)]
        assert scale(pool, originals=3) == replaced

    def test_a_full_pool_gives_up_a_primary_loser_for_a_backup(self):
        pool = started(4, claims=CPU, slots=1)
        lose(pool, take_all(pool)[1])
        assert scale(pool, backups=1) == kills(1) + spawns(1, backup=True)

    def test_only_as_many_are_killed_as_hold_cpus_that_originals_need(self):
        pool = started(3, 1, CPU)
        lose(pool, *take_all(pool, backup=True))
        pool.room = 3
        assert scale(pool, originals=2) == spawns(4, 5) + kills(0, 1)

    @pytest.mark.parametrize(("claims", "killed"), [(CPU, []), (BOTH, [0])])
    def test_one_is_killed_for_a_backup_only_if_that_needs_its_resource(self, claims, killed):
        pool = started(2, claims=claims)
        lose(pool, take_all(pool)[0])
        pool.room = 1
        assert scale(pool, 1, backups=1) == spawns(2, backup=True) + kills(*killed)

    @pytest.mark.parametrize(
        ("claims", "originals", "backups", "killed"), [(BOTH, 1, 0, [1]), (CPU, 1, 0, []), (BOTH, 0, 1, [])]
    )
    def test_an_idle_backup_process_yields_its_gpu_only_to_an_original(
        self, claims, originals, backups, killed
    ):
        pool = started(1, 1, claims)
        pool.take()
        pool.room = 1
        assert scale(pool, 1, originals, backups) == spawns(*[2] * originals) + kills(*killed)

    def test_none_is_killed_for_its_resource_while_nothing_waits(self):
        pool = started(2, claims=GPU)
        lose(pool, *take_all(pool))
        pool.room = 1
        assert scale(pool) == []


class TestSetups:
    def test_a_process_loads_every_setup_in_order_before_it_is_idle(self):
        pool = ProcessPool(1, 60, NOTHING)
        pool.require_setup("initializer", math.inf, 0)
        pool.require_setup("f", 0, 0)
        scale(pool, originals=1)
        pool.started(0, "a", 1)
        for setup in "initializer", "f":
            assert scale(pool, originals=1) == prepares(setup, 0) and not pool.has_idle()
            pool.prepared(0, 2)
        assert take_all(pool) == [0] and pool.next_tick == math.inf

    def test_idle_processes_load_a_new_setup_at_once_and_busy_ones_afterwards(self):
        pool = started(2, 1, CPU)
        pool.take()
        pool.require_setup("f", 0, 0)
        assert actions(pool) == prepares("f", 1, 2)
        pool.release(0, 0)
        assert actions(pool) == prepares("f", 0)

    def test_the_last_setup_stays_in_use_until_another_takes_its_place(self):
        pool = started(1)
        for setup in "fgg":
            load(pool, setup)
        pool.release_setup("f", 0)
        pool.release_setup("g", 0)
        assert pool.requires_setup("f") and pool.requires_setup("g")
        pool.release_setup("g", 0)
        assert not pool.requires_setup("f") and pool.requires_setup("g")
        assert load(pool, "g") == 0 and pool.requires_setup("g")
        pool.release_setup("g", 0)
        load(pool, "h")
        assert not pool.requires_setup("g")

    @pytest.mark.parametrize(("others", "loads"), [(64, 0), (65, 1)])
    def test_a_function_that_returns_is_not_loaded_again_unless_64_have_been_retired_since(
        self, others, loads
    ):
        pool = started(1)
        for setup in range(1 + others):
            load(pool, setup)
            pool.release_setup(setup, 0)
        assert load(pool, 0) == loads

    def test_a_new_process_inherits_nothing_from_the_last_with_its_number(self):
        pool = started(1)
        load(pool, "f")
        pool.release_setup("f", 0)
        load(pool, "g")
        pool.died(0, 0)
        scale(pool, originals=1)
        pool.started(0, "a", 0)
        assert actions(pool) == prepares("g", 0)
        pool.prepared(0, 0)
        assert load(pool, "f") == 1

    def test_a_process_that_loads_an_abandoned_setup_is_a_loser(self):
        pool = loading("f", 2)
        pool.release_setup("f", 0)
        pool.require_setup("g", 0, 10)
        assert scale(pool, originals=1) == spawns(2)
        pool.prepared(0, 11, ERROR)
        assert actions(pool) == prepares("g", 0) and pool.next_tick == 15
        pool.tick(15)
        assert actions(pool) == kills(1)

    def test_retiring_a_setup_leaves_alone_the_processes_at_another(self):
        pool = loading("f", 2)
        pool.prepared(1, 0, ERROR)
        pool.require_setup("g", 0, 0)
        pool.release_setup("g", 0)
        pool.require_setup("h", 0, 0)
        assert actions(pool) == [] and pool.next_tick == 60

    def test_the_death_of_a_busy_process_has_the_idle_ones_checked(self):
        pool = started(4)
        load(pool, "f")
        pool.died(3, 0)
        assert actions(pool) == kills(3)
        pool.died(pool.take().worker, 0)
        assert actions(pool) == kills(0) + prepares("f", 1, 2)

    def test_with_nothing_to_load_that_check_changes_nothing(self):
        pool = started(3)
        first, second = pool.take().worker, pool.take().worker
        pool.release(second, 0)
        pool.died(first, 0)
        assert actions(pool) == kills(0) and take_all(pool) == [1, 2]


class TestFailingSetups:
    @pytest.mark.parametrize("order", [(0, 1), (1, 0)])
    def test_a_process_that_cannot_load_what_another_can_is_neither_used_nor_replaced(self, order):
        pool = loading("f", 2)
        for worker in order:
            pool.prepared(worker, 0, ERROR if worker else None)
        assert scale(pool, originals=2) == [] and take_all(pool) == [0] and pool.next_tick == math.inf

    def test_a_setup_that_raises_everywhere_fails_and_frees_the_processes(self):
        pool = loading("f", 2)
        pool.prepared(0, 0, ImportError())
        pool.prepared(1, 0, ERROR)
        assert actions(pool) == failure("f", "error", ERROR) and not pool.requires_setup("f")
        pool.release_setup("f", 0)
        assert load(pool, "f") == 2

    def test_backup_processes_neither_fail_a_setup_nor_save_it(self):
        pool = loading("f", 1, 2, CPU)
        pool.prepared(1, 0)
        pool.prepared(0, 0, ERROR)
        assert actions(pool) == failure("f", "error", ERROR)
        pool = loading("f", 0, 1, CPU)
        pool.prepared(0, 0, ERROR)
        assert actions(pool) == []

    def test_a_process_that_is_excluded_for_one_setup_does_not_save_another(self):
        pool = loading("f", 2)
        pool.require_setup("g", 0, 0)
        pool.prepared(0, 0)
        pool.spawn_spare()
        pool.started(2, "a", 0)
        pool.prepared(2, 0)
        pool.prepared(0, 0, ERROR)  # Processes 0 and 2 have loaded f, and 0 now fails at g.
        pool.prepared(1, 0, ERROR)
        actions(pool)
        pool.died(2, 0)
        assert actions(pool) == kills(2) + prepares("f", 1) + prepares("g", 0)

    def test_the_excluded_try_again_when_the_last_process_that_could_serve_dies(self):
        pool = loading("f", 3)
        for worker in range(3):
            pool.prepared(worker, 0, ERROR if worker == 2 else None)
        pool.died(0, 0)
        assert actions(pool) == kills(0)
        pool.died(1, 0)
        assert actions(pool) == kills(1) + prepares("f", 2)

    def test_they_do_not_try_again_when_all_are_dismissed(self):
        pool = loading("initializer", 2)
        pool.prepared(0, 0)
        pool.prepared(1, 0, ERROR)
        pool.dismiss(0)
        assert actions(pool) == kills(0, 1)

    @pytest.mark.parametrize(("timeout", "deadline"), [(1, 70), (100, 110)])
    def test_loading_may_take_the_items_timeout_or_the_start_timeout_if_longer(self, timeout, deadline):
        pool = started(1)
        pool.require_setup("f", timeout, 10)
        assert pool.next_tick == deadline
        pool.tick(deadline)
        assert actions(pool) == prepares("f", 0) + kills(0) + failure("f", "timeout")

    def test_a_process_that_hangs_in_loading_is_only_killed_if_another_has_loaded(self):
        pool = loading("f", 2)
        pool.prepared(0, 0)
        pool.tick(60)
        assert actions(pool) == kills(1)

    def test_a_loser_that_is_killed_fails_no_setup(self):
        pool = started(1)
        load(pool, "f")
        lose(pool, *take_all(pool))
        pool.tick(5)
        assert actions(pool) == kills(0)

    def test_a_setup_fails_after_eight_more_deaths_in_a_row_than_slots(self):
        def start_one():
            pool.spawn_spare()
            worker = actions(pool)[0][1].worker
            pool.started(worker, "a", 0)
            actions(pool)
            return worker

        def deaths_until_failure(at_most=99):
            pool.require_setup("f", 0, 0)
            for deaths in range(1, at_most + 1):
                pool.died(start_one(), 0, ERROR)
                if failure("f", "deaths", ERROR)[0] in actions(pool):
                    return deaths

        pool = ProcessPool(3, 60, NOTHING)
        assert [deaths_until_failure(), deaths_until_failure(), deaths_until_failure(11)] == [12, 12, None]
        pool.prepared(start_one(), 0)
        assert deaths_until_failure() == 12
