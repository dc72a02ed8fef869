"""A cluster that is not ours: a head with no CPUs and a dashboard, and two nodes that join it late."""

import json
import subprocess
import sys
import textwrap

import pytest
from nodes import loopback_nodes
from support import python

pytestmark = pytest.mark.own_ray

PRELUDE = """
import json, os, sys, threading, time, warnings, numpy as np, ray, coded_exec as ce
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

def say(value):
    print("said", json.dumps(value), flush=True)

def hosts(n, **options):
    with ce.Cluster(n, ray_options=options) as cluster:
        assert (cluster.encode(np.eye(2), n) @ [3, 4]).tolist() == [3, 4]
        return sorted(worker.node_id for worker in cluster.workers)
"""

GROWING = """
from ray.autoscaler.v2.sdk import get_cluster_resource_state

def demand():
    '''As an autoscaler reads it: for each pending gang, the resources of its members, and whether they must part.'''
    state = get_cluster_resource_state(ray._raylet.GcsClient(ray.get_runtime_context().gcs_address))
    describe = lambda each: [dict(each.resources_bundle), each.placement_constraints[0].HasField("anti_affinity")]
    return [list(map(describe, gang.requests)) for gang in state.pending_gang_resource_requests]

def groups():
    return [len(group["bundles"]) for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]

def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found

ray.init()
with warnings.catch_warnings(record=True) as caught:
    seen = {"alone": hosts(1), "warnings": [str(warning.message) for warning in caught]}
try:
    ce.Cluster(1, nodes=2, start_timeout=0.5)
except ce.NotEnoughWorkers:
    seen["withdrawn after failing"] = until(lambda: not demand() and not groups())
threading.Thread(target=lambda: say(until(demand))).start()
with warnings.catch_warnings(record=True) as caught, ce.Cluster(2, nodes=3, start_timeout=200) as cluster:
    seen |= {"grown": [worker.node_id for worker in cluster.workers], "held": groups(), "later warnings": len(caught)}
say(seen | {"withdrawn": until(lambda: not demand() and not groups())})
"""


def said(lines):
    return (json.loads(line.removeprefix("said ")) for line in lines if line.startswith("said "))


@pytest.fixture(scope="module")
def nodes():
    """This fixture plays the autoscaler. `seen` is what a driver saw meanwhile."""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"], "8")
    head = {"num_cpus": 0, "labels": {"role": "head"}, "resources": {"licence": 1}}
    with loopback_nodes(head, dashboard=True, environment=threads) as nodes:
        command = [sys.executable, "-c", PRELUDE + GROWING]
        with subprocess.Popen(command, env=nodes.environment, stdout=subprocess.PIPE, text=True) as driver:
            try:
                lines = said(driver.stdout)
                demand = next(lines)
                for role, store in ("small", 100_000_000), ("large", 300_000_000):
                    nodes.add(2, labels={"role": role}, object_store_memory=store)
                nodes.seen = next(lines) | {"demand": demand}
            finally:
                driver.kill()
        yield nodes


def drive(nodes, script, *arguments):
    done = python("-c", PRELUDE + textwrap.dedent(script), *arguments, env=nodes.environment)
    assert done.returncode == 0, done.stderr
    return list(said(done.stdout.splitlines()))


def test_workers_on_a_head_with_no_cpus_come_with_a_warning(nodes):
    assert nodes.seen["alone"] == nodes.ids[:1]
    assert ["Cluster(nodes=2)" in warning for warning in nodes.seen["warnings"]] == [True]


def test_waiting_for_nodes_makes_demand_until_closing(nodes):
    assert nodes.seen["demand"] == [[[{"CPU": 0.001}, True]] * 2]
    assert sorted(nodes.seen["grown"]) == sorted(nodes.ids[1:])
    assert (nodes.seen["held"], nodes.seen["later warnings"]) == ([3], 0)
    assert nodes.seen["withdrawn"] and nodes.seen["withdrawn after failing"]


def test_workers_keep_off_the_head_unless_only_it_will_do(nodes):
    head, small, large = nodes.ids
    *away, selected, licensed, chosen, whole = drive(
        nodes,
        """
        ray.init()
        say(hosts(3, memory=1000))
        say(hosts(3, scheduling_strategy="SPREAD"))
        say(hosts(2, label_selector={"role": "!small"}))
        say(hosts(1, resources={"licence": 1}))
        say(hosts(1, label_selector={"role": "in(head,absent)"}))
        with ce.Cluster(4, nodes=3, ray_options={"num_cpus": 1}) as cluster:  # our demand takes none of their CPUs
            say(sorted(worker.node_id for worker in cluster.workers))
        """,
    )
    assert [head in hosts for hosts in away] == [False, False]
    assert (selected, licensed, chosen, whole) == ([large] * 2, [head], [head], sorted([small, large] * 2))


def test_a_placement_group_of_cpu_bundles(nodes):
    claiming, free, older, refusal = drive(
        nodes,
        """
        ray.init()
        group = ray.util.placement_group([{"CPU": 1}] * 2, strategy="STRICT_SPREAD")
        ray.get(group.ready())
        strategy = PlacementGroupSchedulingStrategy(group)
        say(hosts(2, num_cpus=1, scheduling_strategy=strategy))
        say(hosts(4, scheduling_strategy=strategy))
        say(hosts(2, placement_group=group))
        try:
            hosts(3, num_cpus=1, scheduling_strategy=strategy)
        except ce.NotEnoughWorkers as error:
            say(str(error))
        """,
    )
    assert claiming == older == sorted(nodes.ids[1:])
    assert free == sorted(nodes.ids[1:] * 2)
    assert "placement group has room for 2" in refusal


def test_each_node_has_room_for_the_shards_of_its_own_workers(nodes):
    script = """
        from coded_exec.backend.nodes import shard_room
        ray.init()
        head, small, large = sys.argv[1:]
        say([shard_room(ids, 10e6) for ids in ([large] * 2, [small, large, large], [large] * 6 + [small], [head])])
    """
    assert drive(nodes, script, *nodes.ids) == [[140e6, 90e6, 40e6, 190e6]]


def test_a_ray_job_joins_its_cluster_imports_its_folder_and_keeps_to_its_threads(nodes, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "beside.py").write_text(
        textwrap.dedent("""
        import os, numpy, ray, threadpoolctl

        def look(_=None):
            import scipy.linalg  # another BLAS, which is loaded only now
            threads = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
            return [ray.get_runtime_context().get_node_id(), *threads | {int(os.environ["NUMBA_NUM_THREADS"])}]
        """)
    )
    script = """
        from beside import look
        from coded_exec.backend.worker_setup import prepared_task
        with ce.Cluster(2) as cluster:
            seen = [sorted(worker.node_id for worker in cluster.workers)]
            seen += cluster.scatter([0], tolerate=0).map(look)
            for options in {}, {"num_cpus": 2}, {"runtime_env": {"env_vars": {"OMP_NUM_THREADS": "2"}}}:
                seen += cluster.map(look, [0], backup=None, ray_options=options)
            seen.append(ray.get(ray.remote(prepared_task(look)).remote()))
        json.dump(seen, open(sys.argv[1], "w"))
    """
    (tmp_path / "job" / "main.py").write_text(PRELUDE + textwrap.dedent(script))
    done = python(
        *["-m", "ray.scripts.scripts", "job", "submit", "--working-dir", tmp_path / "job"],
        *["--", sys.executable, "main.py", tmp_path / "seen"],
        env=nodes.environment | {"RAY_ADDRESS": nodes.dashboard},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    workers, *looks = json.loads((tmp_path / "seen").read_text())
    assert workers == sorted(nodes.ids[1:])
    assert all(node in nodes.ids[1:] for node, *_ in looks)
    assert [threads for _, *threads in looks] == [[1], [1], [2], [2], [1]]
