"""Real kills and pauses."""

import gc
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import ray
from support import eventually, kill, on_both_transports, paused, running, when

import coded_exec as ce

RNG = np.random.default_rng(1)
M, X = RNG.standard_normal((40, 1000)), RNG.standard_normal((8, 1000))


def check(A, x=X[0], matrix=M):
    result = A.run(x)
    np.testing.assert_allclose(result.value, matrix @ x, atol=1e-9)
    return result.record


def is_loading(cluster, worker):
    """The worker may still owe the answer to a drop of earlier data, behind which the new load waits."""
    supervisor = cluster._context.master._supervisor
    return supervisor._waits and "shard" in supervisor.members[worker].loads


@on_both_transports
def test_jobs_go_on_and_killed_workers_come_back_with_their_shards(small):
    A, pids = small.encode(M, 2), [worker.pid for worker in small.workers]
    kill(small, 0, 1)
    for x in X:
        check(A, x)
    eventually(lambda: all(w.state == "up" and w.pid not in pids for w in small.workers[:2]))
    small.stragglers = ce.Stragglers.fixed({2: 999, 3: 999})
    assert check(A).used == (0, 1)


@on_both_transports
def test_a_job_waits_for_restarts_when_too_many_die_under_it(small):
    A = small.encode(M, 3)
    small.stragglers = ce.Stragglers.fixed(dict.fromkeys(range(4), 0.5))
    future = A.submit(X[0])
    eventually(future.running)
    kill(small, 0, 1)
    np.testing.assert_allclose(future.result().value, M @ X[0], atol=1e-9)
    assert {a.worker for a in future.result().record.attempts if a.outcome == "failed"} == {0, 1}


def test_hedging_does_not_wait_for_a_dead_worker(small):
    A = small.encode(M, 3, backup=ce.After(999))
    small.stragglers = ce.Stragglers.fixed({0: 999})
    future = A.submit(X[0])
    kill(small, 0)
    assert future.result().record.used == (1, 2, 3)


def test_one_of_two_workers_that_hang_in_a_cancelled_sum_is_replaced_for_a_product(small, tmp_path):
    data, A, pids = small.scatter(list(range(8))), small.encode(M), {worker.pid for worker in small.workers}

    def hang_on_part_3(part):
        if part == 3:
            (tmp_path / str(os.getpid())).touch()
            while not (tmp_path / "over").exists():
                time.sleep(0.05)
        return part

    future = data.submit(hang_on_part_3)
    try:
        eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        hung = {int(path.name) for path in tmp_path.iterdir()}
        future.cancel()
        np.testing.assert_allclose(A.run(X[0], timeout=40).value, M @ X[0], atol=1e-9)
        (replaced,) = pids - {worker.pid for worker in small.workers}
        assert replaced in hung
    finally:
        (tmp_path / "over").touch()
    assert data.sum(abs) == 28


def test_a_worker_dies_while_loading(small):
    with paused(small, 0):
        when(lambda: is_loading(small, 0), kill, small, 0)
        A = small.encode(M, 4)
    assert check(A).used == (0, 1, 2, 3)


def test_a_hung_worker_does_not_hold_up_loading_and_gets_its_shard_later(small):
    with paused(small, 0):
        A = small.encode(M, 3)
        assert check(A).used == (1, 2, 3)
    small.stragglers = ce.Stragglers.fixed({1: 999})
    assert check(A).used == (0, 2, 3)


@on_both_transports
def test_loading_does_not_wait_for_a_worker_that_is_known_to_be_stuck(small, monkeypatch):
    monkeypatch.setattr("coded_exec.scheduling.supervisor.MIN_LOAD_GRACE", 999)
    A = small.encode(M, 3)
    with paused(small, 0):
        check(A)
        for k in 3, None:
            check(small.encode(M, k))


def test_k_auto_plans_around_a_paused_worker(small):
    with paused(small, 0):
        A = small.encode(M, "auto", probe=0.5)
        assert A.k <= 2
        check(A)


def test_closing_the_cluster_during_encode_says_closed(ray_session):
    with ce.Cluster(1) as cluster, paused(cluster, 0):
        when(lambda: is_loading(cluster, 0), cluster.close)
        with pytest.raises(ce.CodedExecError, match="cluster is closed"):
            cluster.encode(M, 1)


@on_both_transports
def test_too_many_hung_workers_are_named_and_the_cluster_works_afterwards(small):
    A = small.encode(M, 3)
    with (
        paused(small, 0, 2),
        pytest.raises(ce.JobTimeout, match=r"worker 0 on 127.0.0.1, worker 2 on 127.0.0.1"),
    ):
        A.run(X[0], timeout=0.5)
    check(A, X[1])


@pytest.mark.parametrize(("transport", "jobs", "columns"), [("direct", 2000, 1), ("ray", 250, 8)])
def test_a_worker_paused_for_many_jobs_costs_no_memory_and_then_serves_the_newest(small, jobs, columns):
    """Ray's calls are slower, so its transport gets the same bytes in fewer jobs."""
    A = small.encode(M, 1, backup=ce.Immediately())
    vectors = [np.tile(x, (columns, 1)).T for x in X]
    with paused(small, 0, 1, 2):
        for _ in range(100):
            check(A, vectors[0])
        before = psutil.Process().memory_info().rss
        for job in range(jobs):
            check(A, vectors[job % 8])
        assert psutil.Process().memory_info().rss - before < 8e6  # the three backlogs would be 48 MB
        small.stragglers = ce.Stragglers.fixed({3: 999})
        newest = A.submit(X[3])
    np.testing.assert_allclose(newest.result().value, M @ X[3], atol=1e-9)


def test_the_cluster_is_usable_after_ctrl_c_in_a_job(small):
    A = small.encode(M, 4)
    small.stragglers = ce.Stragglers.fixed({0: 999})
    serving = small._context.master._dispatcher.serving
    when(lambda: serving, signal.pthread_kill, threading.main_thread().ident, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        A @ X[0]
    small.stragglers = None
    check(A, X[1])
    assert [record.outcome for record in ce.read_log(small.log_path)[-2:]] == ["cancelled", "done"]


def test_200_matrices_leave_nothing_behind(small):
    def held():
        gc.collect()
        return len(ray._private.worker.global_worker.core_worker.get_all_reference_counts())

    kept, references, files = small.encode(M, 3), held(), psutil.Process().num_fds()
    worker = psutil.Process(small.workers[0].pid)
    memory = worker.memory_full_info().uss
    for number in range(200):
        matrix = np.full((100, 1000), float(number))
        A = small.encode(matrix, 1 + number % 4)
        check(A, matrix=matrix)
        if number % 2:
            A.close()  # the others go when nothing refers to them
    eventually(lambda: held() <= references)
    assert psutil.Process().num_fds() <= files + 2
    assert worker.memory_full_info().uss - memory < 30e6  # its shards came to 83 MB
    check(kept)


def test_without_restarts_too_many_deaths_are_an_error_at_once(small):
    """It runs beside the shared cluster, so it also shows that two clusters keep apart."""
    other = small.encode(-M, 2)
    with ce.Cluster(3, restarts=0) as cluster:
        A, pids = cluster.encode(M, 2), [worker.pid for worker in cluster.workers]
        kill(cluster, 0)
        assert check(A).used == (1, 2)
        check(other, matrix=-M)
        kill(cluster, 1)
        with pytest.raises(ce.NotEnoughWorkers, match=r"worker 0 on .*worker 1 on"):
            A.run(X[0], timeout=30)
        with pytest.raises(ce.NotEnoughWorkers, match="too few"):
            cluster.encode(M, 2)
        assert [worker.state for worker in cluster.workers] == ["dead", "dead", "up"]
        cluster.stragglers = ce.Stragglers.fixed({2: 999})
        unfinished = cluster.encode(M, 1).submit(X[0])
    assert "closed" in str(unfinished.exception(0))
    eventually(lambda: not any(map(running, pids)))
    with pytest.raises(ce.CodedExecError, match="closed"):
        A @ X[0]
    check(other, matrix=-M)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_does_not_cost_the_result(ray_session):
    with (
        pytest.warns(UserWarning, match="No space left") as caught,
        ce.Cluster(1, log="/dev/full") as cluster,
    ):
        A = cluster.encode(M, 1)
        check(A)
        check(A)
    assert sum("No space left" in str(warning.message) for warning in caught) == 1
