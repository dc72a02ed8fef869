"""Resizing and healing on real processes, on one node and on several."""

import itertools
import os
import threading

import numpy as np
import pytest
from support import eventually, kill, paused, running

import coded_exec as ce

RNG = np.random.default_rng(0)
M, X = RNG.standard_normal((576, 200)) * 10.0 ** RNG.integers(-6, 6, (576, 1)), RNG.standard_normal(200)


def terms(part, x):
    return part.T @ (part @ x)


def by_hand(parts, bundles):
    """The sum of `terms` in the order that docs/sums.md states."""
    results = [terms(part, X) for part in np.array_split(M, parts)]
    return sum(sum(results[part] for part in bundle) for bundle in np.array_split(np.arange(parts), bundles))


def is_product(value, matrix=M, x=X):
    return (abs(value - matrix @ x) <= 1e-10 * np.linalg.norm(matrix, axis=1) * np.linalg.norm(x)).all()


def test_jobs_go_on_with_the_same_bits_through_resizes_and_healing(ray_session, tmp_path):
    def note(part):
        with (tmp_path / "loads").open("a") as loads:
            print(ce.this_part().index, os.getpid(), file=loads)
        return part

    (files := tmp_path / "files").mkdir()
    for number, part in enumerate(np.array_split(M, 3)):
        np.save(files / f"{number}.npy", part)
    with ce.Cluster(3, restarts=1, in_flight=2, log=tmp_path / "log") as cluster:
        data, A = (
            cluster.scatter(M, parts=12, load=note),
            cluster.encode(sorted(files.iterdir()), transpose=True),
        )
        words, given_k = data.transform(lambda _: [ce.this_part().index]), cluster.encode(M, 2)
        for file in files.iterdir():
            file.unlink()
        expected, over, wrong = by_hand(12, 3), threading.Event(), []
        assert not np.array_equal(expected, by_hand(12, 4))

        def check():
            sums, nested = (
                [data.submit(terms, X) for _ in range(5)],
                words.reduce(lambda part: part[0], lambda *pair: pair),
            )
            assert nested == (((((0, 1), 2), 3), (((4, 5), 6), 7)), (((8, 9), 10), 11))
            assert is_product(A @ X) and is_product(A.T @ M[:, 0], M.T, M[:, 0])
            assert all(np.array_equal(future.result().value, expected) for future in sums)

        def work():
            try:
                while not over.is_set():
                    check()
            except BaseException as error:
                wrong.append(error)

        (thread := threading.Thread(target=work)).start()
        try:
            cluster.resize(5)
            assert (len(cluster.workers), A.k, data.run(len).record.n, given_k.run(X).record.n) == (
                5,
                3,
                5,
                3,
            )
            loads = (tmp_path / "loads").read_text().splitlines()
            assert 24 < len(loads) == len(set(loads)) <= 38  # What a worker keeps is not loaded again.
            with paused(cluster, 2):
                check()
            with pytest.raises(ValueError, match="given k"):
                cluster.resize(2)
            given_k.close()
            pids = [worker.pid for worker in cluster.workers]
            cluster.resize(2)
            assert [worker.pid for worker in cluster.workers] == pids[:2]
            eventually(lambda: not any(map(running, pids[2:])))
            kill(cluster, 0)
            eventually(lambda: cluster.workers[0].state == "up" and cluster.workers[0].pid != pids[0])
            kill(cluster, 0)
            eventually(lambda: A.run(X).record.n == A.T.run(M[:, 0]).record.n == words.run(len).record.n == 1)
            assert [worker.state for worker in cluster.workers] == ["dead", "up"]
            check()
        finally:
            over.set()
            thread.join()
        assert not wrong and np.array_equal(cluster.scatter(M, parts=12).sum(terms, X), by_hand(12, 2))
        assert [event.kind for event in cluster.events].count("resized") == 2
    records = [record for record in ce.read_log(tmp_path / "log") if record.name == "data 1"]
    assert [n for n, _ in itertools.groupby(record.n for record in records) if n == 5]
    assert ce.plan(records, workers=4).workers == 4 and ce.plan(records).workers == 1


def test_a_resize_that_cannot_be_met_changes_nothing(ray_session, tmp_path):
    with ce.Cluster(1, ray_options={"num_cpus": 0.01}) as cluster:
        first = cluster.workers
        data = cluster.scatter([1, 2], load=lambda part: part / (os.getpid() == first[0].pid))
        with pytest.raises(ce.NotEnoughWorkers, match="room for"):
            cluster._options["num_cpus"], before = 999, cluster._options["num_cpus"]
            cluster.resize(2)
        cluster._options["num_cpus"] = before
        with pytest.raises(ce.CodedExecError, match=r"keeps its size.*division by zero"):
            cluster.resize(2)
        eventually(lambda: cluster.workers == first)
        assert data.sum(abs) == 3
        for bad in 0, (3, 2), (1, 2, 3):
            with pytest.raises(ValueError):
                cluster.resize(bad)


@pytest.mark.own_ray
def test_a_range_and_an_executor_follow_nodes_that_join_drain_and_die():
    from support import ROOT, python

    path = os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")])
    ran = python(__file__, env=os.environ | {"PYTHONPATH": path}, timeout=280)
    assert ran.returncode == 0, ran.stderr


def follow_nodes():
    import time

    from nodes import join_new_nodes

    nodes = join_new_nodes({"num_cpus": 0}, environment={"RAY_health_check_period_ms": "300"})
    import ray

    first, second, go = nodes.add(2), nodes.add(1), os.path.join(os.environ["HOME"], "go")
    with ce.Cluster((1, 4)) as cluster, ce.Executor() as pool:
        data, A, expected = cluster.scatter(M), cluster.encode(M, tolerate=0), by_hand(16, 4)
        made = cluster.scatter(list(range(4)), tolerate=0).transform(lambda seed: np.full(50_000, seed))

        def runs_on(n):
            sums, products = data.run(terms, X), A.run(X)
            assert np.array_equal(sums.value, expected) and is_product(products.value)
            return sums.record.n == products.record.n == made.run(len).record.n == n

        def node_unless_on(doomed):
            while not os.path.exists(go):
                time.sleep(0.1)
            while (here := ray.get_runtime_context().get_node_id()) == doomed:
                time.sleep(0.1)
            return here

        assert runs_on(3) and pool._max_workers == 3
        eventually(lambda: any(demand.get("CPU") == 1 for demand in pending_demands()))
        calls = [pool.submit(node_unless_on, first) for _ in range(3)]
        eventually(lambda: pool.status().running == 3)
        open(go, "w").close()
        nodes.drain(first, 60)
        eventually(lambda: runs_on(1) and [worker.node_id for worker in cluster.workers] == [second])
        assert [call.result(8) for call in calls] == [second] * 3
        nodes.kill(first)
        third = nodes.add(3)
        eventually(lambda: runs_on(4) and pool._max_workers == 4)
        assert made.sum(np.sum) == 300_000 and "died" not in [event.kind for event in cluster.events]
        assert third in pool.map(lambda _: (time.sleep(2), node_unless_on(None))[1], range(4))
        made.close()
        made = data
        # The matrix has no redundancy, so its jobs wait until its lost shard has been rebuilt for the others.
        nodes.kill(second)
        eventually(lambda: runs_on(3))
        kinds = {event.kind for event in cluster.events}
        assert kinds >= {"node_draining", "node_joined", "node_left", "no_room", "data_moved"}, kinds


def pending_demands():
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    return [
        count.bundle
        for demand in status.resource_demands.ray_task_actor_demand
        for count in demand.bundles_by_count
    ]


def test_without_rays_private_call_there_are_no_notices(ray_session, monkeypatch):
    from coded_exec.backend import nodes

    monkeypatch.delattr("ray._private.state.GlobalState.get_draining_nodes")
    assert nodes.draining_nodes() == frozenset() and nodes.lasting_nodes() == nodes.live_nodes()


if __name__ == "__main__":
    follow_nodes()
