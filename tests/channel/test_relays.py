"""One copy of a large argument for each node, on several Ray nodes on loopback."""

import json

DRIVER = """
import json, warnings, numpy as np, ray, coded_exec as ce
from unittest.mock import patch
from coded_exec.channel.link import Link
from support import kill, paused

sent, queue = [0], Link.queue
def counted(link, buffers):
    sent[0] += sum(map(len, buffers))
    queue(link, buffers)

def copies(job):
    before, x = sent[0], rng.standard_normal(100_000)
    np.testing.assert_allclose(job(x), M @ x, atol=1e-6)
    return round((sent[0] - before) / x.nbytes)

rng, seen = np.random.default_rng(0), {}
M = rng.standard_normal((120, 100_000))  # more than the head's store holds
with patch.object(Link, "queue", counted), ce.Cluster(4, timeout=100) as cluster:
    nodes = [worker.node_id for worker in cluster.workers]
    with warnings.catch_warnings(action="error"):
        seen["default k"] = cluster.encode(M[:4, :4]).k
    split = cluster.encode(M, 4)
    seen["quiet"] = min(copies(split.dot) for _ in range(5))
    data = cluster.scatter(M)
    seen["summed"] = min(copies(lambda x: np.concatenate(data.map(np.dot, x))) for _ in range(5))
    with paused(cluster, *[worker for worker in range(4) if nodes[worker] == nodes[0]]):
        seen["a host paused"] = data.sum(len)
    data.close(), split.close()
    with warnings.catch_warnings(action="ignore"):
        A = cluster.encode(M, 3)
    for relay in range(4):
        with paused(cluster, relay):
            copies(A.dot)
        cluster.encode(M[:4, :4], 4) @ np.ones(4)  # so that it has caught up
    kill(cluster, 0)
    for _ in range(3):
        copies(A.dot)
    head = ray.get_runtime_context().get_node_id()
print(json.dumps(seen | {"nodes": len(set(nodes) - {head})}))
"""


def test_one_copy_for_each_node_and_a_lost_relay_never_costs_the_job(three_nodes, tmp_path):
    (tmp_path / "driver.py").write_text(DRIVER)
    seen = json.loads(three_nodes.run(tmp_path / "driver.py", tmp_path)[-1])
    assert seen == {"default k": 2, "quiet": 2, "summed": 2, "a host paused": 120, "nodes": 2}
