"""Chains on a virtual clock and a model network, where a value takes 0.32 s to cross a link."""

import math
import random

import pytest
from virtual.faults import soak
from virtual.hubs import fold
from virtual.world import SHARE, TracedJob, World

import coded_exec as ce
from coded_exec.codes.layout import layout
from coded_exec.scheduling import chain
from coded_exec.scheduling.broadcast import MASTER
from coded_exec.scheduling.chain_plan import plan_chain
from coded_exec.scheduling.forecast import LatencyHistory
from coded_exec.scheduling.hops import BLOCKED_AFTER

SIZE, TRANSFER = 4_000_000, 0.32
QUIET = 2 * TRANSFER + SHARE


class Hosts(World):
    """The master is alone on node 0."""

    def __init__(self, hosts=8, each=1, **options):
        super().__init__(0, hosts * each, nodes=hosts, noise=0, chains=True, first_node=1, **options)
        self.network.rate = SIZE / TRANSFER
        self.key, self.policy = self.scatter(4 * hosts * each), LatencyHistory()
        self.run(lambda: not self.waiting)
        self.step()

    def step(self, size=SIZE, result_size=SIZE, **options):
        """The job's time. `moved` is then the values that crossed each link, and `job` the job."""
        self.network.carried.clear()
        self.seen["copies"], began = 0, self.now
        options = {"timeout": 60, "runs_user_code": True, "adds": True} | options
        spec = TracedJob(
            self.key, self.codes[self.key], self.policy, size, result_size=result_size, **options
        )
        self.submit(spec)
        self.run(lambda: spec.ended)
        assert spec.ended.outcome == "done"
        self.job, self.moved = (
            spec.ended,
            {link: count / SIZE for link, count in self.network.carried.items()},
        )
        return self.now - began

    def node(self, worker):
        return self.processes[worker].node


@pytest.mark.parametrize(("hosts", "each"), [(2, 1), (8, 1), (4, 3), (30, 1)])
def test_each_value_enters_and_leaves_a_host_once(hosts, each):
    world = Hosts(hosts, each)
    for _ in range(2):
        assert QUIET < world.step() < QUIET + (2 * hosts * each + 6) * world.network.step
        assert world.moved["node 0", "in"] == world.moved["node 0", "out"] == 1
        assert max(world.moved.values()) == 2 and sum(world.moved.values()) == 4 * hosts
        assert not world.seen["copies"] and len(world.job.attempts) == hosts * each


@pytest.mark.parametrize(
    ("hosts", "size", "chained"),
    [
        (1, SIZE, False),
        (2, 2**20 - 1, False),
        (2, 2**20, True),
        (3, 2**19, True),
        (9, 2**18 - 1, False),
        (9, 2**18, True),
    ],
)
def test_the_size_and_the_hosts_choose_between_star_and_chain(hosts, size, chained):
    world = Hosts(hosts)
    for sizes, link in ((size, 8), ("node 0", "out")), ((8, size), ("node 0", "in")):
        world.step(*sizes)
        assert {each for each in world.moved if each[0] == "node 0"} == ({link} if chained else set())


def test_a_products_argument_takes_the_chain_and_a_maps_results_do_not():
    world = Hosts(4, 2)
    world.step(adds=False)
    assert ("node 0", "in") not in world.moved
    world.key, world.policy = world.load(layout(None, 8, 6)), ce.Immediately()
    world.run(lambda: not world.waiting)
    assert world.step(adds=False, runs_user_code=False) < TRANSFER + 4 * SHARE
    world.after(TRANSFER / 2, world.partition, world.node(3), 0.9)
    assert world.step(adds=False, runs_user_code=False) < 1.5 * TRANSFER
    assert world.moved["node 0", "out"] == 1 and not world.seen["copies"]


@pytest.mark.parametrize("fault", ["pause", "kill", "cut off"])
@pytest.mark.parametrize("worker", [0, 3, 7])
@pytest.mark.parametrize("moment", [0.001, 0.2, 0.33, 0.4, 0.6])
def test_a_fault_at_any_moment_is_gone_round_without_starting_over(fault, worker, moment):
    world = Hosts(restarts=0)
    faults = {
        "pause": (world.pause, worker, 50),
        "kill": (world.kill, worker),
        "cut off": (world.partition, world.node(worker), 50),
    }
    world.after(moment, *faults[fault])
    left = min(TRANSFER, QUIET - moment + 0.03)  # of the total, which crosses some links twice
    assert world.step() < QUIET + 1.1 * left + 0.17 + TRANSFER * (worker == 7) * (left / TRANSFER)
    assert world.moved["node 0", "out"] < 1.01 and world.moved["node 0", "in"] == 1
    assert world.step() < 1.65 * QUIET + TRANSFER * (worker == 7) + 0.1


def test_a_paused_relay_gives_way_to_its_neighbour_and_is_trusted_once_it_wakes():
    world = Hosts(4, 2)
    world.after(0.01, world.pause, 1, 1.5)
    assert world.step() < 2.2 * QUIET and world.dispatcher.network.silent == {1}
    assert 1 not in world.job.used and len(world.job.used) == 7 and not world.seen["copies"]
    world.wait(1)
    assert world.step() < 1.1 * QUIET and len(world.job.used) == 8


@pytest.mark.parametrize("ways", [["in"], ["out"], ["in", "out"]])
@pytest.mark.parametrize("worker", [0, 3, 7])
def test_a_slow_host_rests_ever_longer_and_no_other_stays_blamed(ways, worker):
    world = Hosts()
    world.network.step = 0.005
    world.step()
    world.slow_down(world.node(worker), ways, 1000)
    times = [world.step() for _ in range(14)]
    assert sum(times) / 14 < (2.4 if worker == 7 else 1.9) * QUIET and max(times) < 3.5 * QUIET
    assert world.dispatcher.network.to_avoid() == {worker} and worker not in world.job.used
    world.network.slowed.clear()
    assert [world.step() for _ in range(32)][-1] < 1.2 * QUIET and worker in world.job.used


def test_an_ended_chain_leaves_no_worker_to_be_sent_to_its_freed_argument():
    argument = Hosts(3).job.spec.argument
    assert not argument.pulled and not argument.awaiting


def test_a_slow_host_is_used_if_no_other_has_its_parts():
    world = Hosts(4)
    world.key = world.scatter(8, tolerate=0)
    world.run(lambda: not world.waiting)
    world.slow_down(world.node(1), ["in", "out"], 1000)
    assert world.step() > 10 * TRANSFER and not world.seen["blocked"]


@pytest.mark.parametrize("nodes", [[0], range(9)])
def test_nobody_stays_blamed_when_the_master_or_the_whole_network_slows_down(nodes):
    world = Hosts()
    world.step(), world.step()
    for node in nodes:
        world.slow_down(f"node {node}", ["in", "out"], 1000)
    world.step()
    # The rate is that of the best hop, and one job is enough to learn that it has fallen.
    assert (world.dispatcher.network.rate < 0.2 * SIZE / TRANSFER) == (len(nodes) > 1)
    assert [world.step() for _ in range(5)][-1] < 10.3 * QUIET
    assert not world.dispatcher.network.to_avoid()


@pytest.mark.parametrize("sizes", [(SIZE, 8), (8, SIZE)])
@pytest.mark.parametrize("adds", [False, True])
def test_behind_a_firewall_jobs_take_the_star_with_one_warning_and_try_again_later(sizes, adds):
    world = Hosts(3)
    world.wall()
    chained = adds or sizes[0] == SIZE
    for rest in 60, 120:
        assert (BLOCKED_AFTER < world.step(*sizes, adds=adds) < BLOCKED_AFTER + 0.3) == chained
        world.wait(rest - 1)
        assert world.step(*sizes, adds=adds) < 0.1
        world.wait(1)
    assert world.seen["blocked"] == chained
    world.network.is_walled = False
    world.step()
    assert world.moved["node 0", "in"] == 1


def test_results_of_two_forms_go_to_the_star_and_so_do_the_next_few():
    world, chained = Hosts(3), []
    for _ in range(80):
        world.step(8, odd_part=5)
        assert not world.moved
        chained.append(world.job.spec.job_id)
    assert chained[-1] - chained[0] == 79 + 2  # The ninth and the 73rd began twice, as the first did.


def test_a_bundle_that_spans_two_hosts_is_added_in_order():
    world = Hosts(3)
    world.add_node(), world.add_node()
    world.resize(5)
    world.run(lambda: not world.waiting)
    world.key = world.data[world.key].layout.key
    assert world.codes[world.key].bundle_starts == [0, 4, 8, 12]
    world.step()
    assert len(world.job.used) == 5 and world.moved["node 0", "in"] == 1


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_is_the_fold_of_the_bundles_and_uses_an_excluded_worker_only_if_it_must(seed):
    luck, kept = random.Random(seed), {}
    starts = [0, *sorted(luck.sample(range(1, 20), luck.randint(0, 6))), 20]
    bundles = [range(*ends) for ends in zip(starts, starts[1:], strict=False)]  # noqa: RUF007
    for bundle in bundles:
        kept[bundle.start] = {0: bundle.stop, luck.randint(1, 4): luck.choice(bundle) + 1}
        kept |= {part: {luck.randint(1, 4): part + 1} for part in bundle[1:] if luck.random() < 0.9}
    origins, segments = plan_chain(starts, kept, [{0}, ()])

    def value(worker, name):
        if (origin := origins.get(worker, {}).get(name)) is None:
            assert kept[name[0]][worker] == name[1] and (name, worker) in segments
            return fold(range(*name))
        return (
            value(origin, name) if isinstance(origin, int) else fold(value(worker, term) for term in origin)
        )

    assert value(MASTER, (0, 20)) == fold(map(fold, bundles))
    for bundle in bundles:
        reach = max(end for worker, end in kept[bundle.start].items() if worker)
        gap = any(part not in kept for part in range(reach, bundle.stop))
        assert (((bundle.start, bundle.stop), 0) in segments) == gap
    del kept[starts[-2]]
    assert plan_chain(starts, kept, [()]) is None


def bundles_are_added_backwards(patch):
    def backwards(*arguments):
        if plan := plan_chain(*arguments):
            for origins in plan.origins.values():
                for origin in origins.values():
                    isinstance(origin, list) and origin.reverse()
        return plan

    patch.setattr(chain, "plan_chain", backwards)


def nobody_is_ever_silent(patch):
    patch.setattr("coded_exec.scheduling.hops.PATIENCE", math.inf)
    patch.setattr("coded_exec.scheduling.hops.STRAINED_PATIENCE", 10**6)
    patch.setattr(chain, "PATIENCE", 2)


def values_are_never_freed(patch):
    patch.setattr(chain.Chain, "close", lambda self: None)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (bundles_are_added_backwards, "exactly once and in order|two orders"),
        (nobody_is_ever_silent, "waited for tolerable faults"),
        (values_are_never_freed, "kept an ended job's values"),
    ],
)
def test_the_soak_finds_a_planted_bug(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(2, 300, 5):
            soak(seed, 120)
