"""The watch on a chain's hops, one round at a time. Each worker is a host of its own."""

import pytest

from coded_exec.scheduling.chain_plan import ARGUMENT
from coded_exec.scheduling.hops import PATIENCE, STRAINED_PATIENCE, HopWatch


def watching():
    """Worker 1 pulls the argument from worker 0."""
    watch = HopWatch(str, usual_rate=1e6)
    watch.begin(1, {ARGUMENT: 0}, 10**6, 0, 0.0)
    return watch


@pytest.mark.parametrize(("jobs", "rounds"), [(1, PATIENCE), (2, STRAINED_PATIENCE)])
def test_a_worker_may_be_silent_for_longer_while_jobs_share_the_network(jobs, rounds):
    watch, silent = watching(), []
    for _ in range(rounds + 1):
        silent.append(watch.tick(now := watch.next_tick, (), (), jobs).silent)
        watch.answered(0, {ARGUMENT: 10**6}, now)
    assert silent == [[]] * rounds + [[1]]


def test_a_worker_has_no_bytes_until_it_says_so_and_none_once_its_link_has_gone():
    watch = watching()
    assert watch.has(1, ARGUMENT) == 0
    watch.answered(1, {ARGUMENT: 5000}, 0.1)
    assert watch.has(1, ARGUMENT) == 5000
    watch.forget(1)
    assert watch.has(1, ARGUMENT) == 0
