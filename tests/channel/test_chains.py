"""Large values from host to host, on several Ray nodes on loopback. The file is also the driver's script."""

import dataclasses
import gc
import importlib.util
import os
import signal
import socket
import threading
import time
from collections import Counter

import numpy as np
import psutil
import pytest
from support import eventually, kill, paused
from traffic import tcp_bytes

import coded_exec as ce
from coded_exec.channel.hub import Hub

SIZE = 200_003  # entries of 8 bytes, which no chunk divides
W = np.random.default_rng(0).standard_normal(SIZE)


def test_chains_on_three_hosts(three_nodes, tmp_path):
    assert three_nodes.run(__file__, tmp_path)[-1] == "done"


def term(number, w, seconds=0):
    time.sleep(seconds)
    return w * 10.0 ** np.random.default_rng(number).integers(-8, 8, w.size)


def by_hand(parts, bundles, w=W):
    """In the order that docs/sums.md states."""
    return sum(sum(term(part, w) for part in bundle) for bundle in np.array_split(range(parts), bundles))


def numbered(cluster, parts):
    return cluster.scatter(list(range(parts)))


def on_workers(cluster, function):
    return cluster.scatter(list(range(len(cluster.workers))), tolerate=0).map(lambda _: function())


def hubs():
    return [each for each in gc.get_objects() if Hub in type(each).__mro__ and not each._closed]


def values_moved(job, count=tcp_bytes):
    """The least of a few jobs, since on a busy machine a chain may go round a worker that is only late."""
    moved = []
    for _ in range(6):
        before = np.array(count())
        job()
        moved.append(np.round((count() - before) / W.nbytes, 1).tolist())
    return moved


def each_value_crosses_each_link_once(cluster):
    data = numbered(cluster, 12)
    assert not np.array_equal(by_hand(12, 3), by_hand(12, 4))

    def step():
        assert np.array_equal(data.sum(term, W), by_hand(12, 3))

    assert [1, 1] in values_moved(step)
    # In the order of the hosts: the last passes the argument to nobody, and the first is sent no total.
    for moved in values_moved(step, lambda: on_workers(cluster, tcp_bytes)):
        if np.max(moved) == 2 and np.sum(moved, axis=0).tolist() == [5, 5]:
            break
    else:
        pytest.fail(f"the hosts sent and received {moved}")
    matrix = np.random.default_rng(1).standard_normal((6, SIZE))
    with cluster.encode(matrix, 3) as A:
        assert [1, 0] in values_moved(lambda: np.testing.assert_allclose(A @ W, matrix @ W))
    assert [1, 12] in values_moved(lambda: data.map(term, W))


@dataclasses.dataclass
class Moments:
    first: object
    rows: int


def structured(number, w):
    entries = [
        ("single", w.astype("f4") * number),
        ("counts", np.arange(5, dtype="i4") + number),
        (3, 1j * w[:3]),
    ]
    tensors = []
    if importlib.util.find_spec("torch"):
        import torch

        tensors = [torch.tensor(term(number, w)).float(), torch.ones(2, 3, dtype=torch.bfloat16)]
    odd = number % 2
    return (
        dict(entries[:: -1 if odd else 1]),
        Moments(term(number, w), 1),
        Counter({odd: 1}),
        tensors,
        0.1 * number,
    )


def structures_and_errors_are_as_on_the_star(cluster):
    data, network = numbered(cluster, 12), cluster._context.master._dispatcher.network
    assert min(received for _, received in values_moved(lambda: data.sum(structured, W))) <= 2
    ours = data.sum(structured, W)
    network.star_until = np.inf
    assert min(received for _, received in values_moved(lambda: data.sum(structured, W))) >= 4.5
    theirs, network.star_until = data.sum(structured, W), -np.inf
    assert repr(ours) == repr(theirs) and ours[1].first.flags.writeable
    for pair in (
        (ours[0]["single"], theirs[0]["single"]),
        (ours[1].first, theirs[1].first),
        *zip(ours[3], theirs[3], strict=True),
    ):
        assert type(pair[0]) is type(pair[1]) and (pair[0] == pair[1]).all()

    with pytest.raises(ValueError, match=r"part 4 cannot be added.*shape"):
        data.sum(lambda number, w: w[number >= 4 :], W)
    with pytest.raises(ValueError, match=r"part 8 cannot be added.*shape"):
        data.sum(lambda number, w: w[: 1 if number >= 8 else None], W)
    with pytest.raises(ZeroDivisionError) as raised:
        data.sum(lambda number, w: w * (1 / (number - 7)), W)
    assert "part 7" in str(raised.value.__notes__)
    with pytest.raises(OverflowError, match="overflows int64"):
        data.sum(lambda _: np.full(SIZE, 2**60))
    assert np.array_equal(
        data.sum(lambda number, w: w.astype("f4" if number < 4 else "f8") * 0 + 1, W), [12] * SIZE
    )


def training_has_the_bits_of_the_star(cluster):
    import torch

    from coded_exec.torch import DataParallel

    torch.manual_seed(0)
    data, network = (
        cluster.scatter(torch.randn(60, 400), parts=3),
        cluster._context.master._dispatcher.network,
    )
    model = torch.nn.Sequential(torch.nn.Linear(400, 1000), torch.nn.BatchNorm1d(1000), torch.nn.Dropout())
    parallel = DataParallel(model, data, lambda model, batch: model(batch).sin().mean(), batch_size=30)

    def gradient():
        model.zero_grad()
        parallel.backward(0)
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    assert [1, 1] in values_moved(gradient)  # The weights have as many bytes as W.
    on_chain, network.star_until = gradient(), np.inf
    assert min(received for _, received in values_moved(gradient)) >= 2
    on_star, network.star_until = gradient(), -np.inf
    assert on_chain.any() and torch.equal(on_chain, on_star)


def faults_and_resizes_keep_the_bits(cluster):
    data, expected = numbered(cluster, 12), by_hand(12, 3)

    def check(jobs=1):
        for future in [data.submit(term, W, 0.002, timeout=60) for _ in range(jobs)]:
            assert np.array_equal(future.result().value, expected)

    for n in 3, 5:
        cluster.resize(n)
        check(4)
        for moment in range(12):
            pid = cluster.workers[moment % n].pid
            (timer := threading.Timer(moment * 0.005, os.kill, [pid, signal.SIGSTOP])).start()
            try:
                check()
                timer.join()
                check()
            finally:
                os.kill(pid, signal.SIGCONT)
    threading.Timer(0.02, kill, [cluster, 1]).start()
    check(8)
    eventually(lambda: cluster.workers[1].restarts and cluster.workers[1].state == "up")
    with paused(cluster, 2):
        cancelled = data.submit(term, W, 0.05)
        time.sleep(0.1)
        cancelled.cancel()
    check()
    eventually(lambda: not any(on_workers(cluster, lambda: [job for hub in hubs() for job in hub._jobs])))
    assert not any(hub._jobs for hub in hubs())


def strangers_are_refused(cluster):
    for address in on_workers(cluster, lambda: hubs()[0].address):
        with socket.create_connection(address, 10) as stranger:
            stranger.sendall(b"hub".ljust(16) + bytes(64))
            assert len(b"".join(iter(lambda: stranger.recv(4096), b""))) == 32  # the nonce, and no proof
    listening = [each for worker in cluster.workers for each in psutil.Process(worker.pid).net_connections()]
    assert {each.laddr.ip for each in listening if each.status == "LISTEN"} <= {
        "127.0.0.1",
        "::ffff:127.0.0.1",
    }


def a_firewall_leaves_the_star(cluster):
    def wall_off():
        (hub,) = hubs()
        hub._acceptor.close()

    data = numbered(cluster, 12)
    on_workers(cluster, wall_off)
    for _ in range(3):
        assert np.array_equal(data.sum(term, W), by_hand(12, 3))
    (warning,) = [event.message for event in cluster.events if event.kind == "blocked"]
    assert "cannot reach" in warning


if __name__ == "__main__":
    extra = (nodes := globals()["nodes"]).add(1)
    try:
        with ce.Cluster(3, in_flight=2, timeout=100) as cluster:
            assert len({worker.node for worker in cluster.workers}) == 3
            each_value_crosses_each_link_once(cluster)
            structures_and_errors_are_as_on_the_star(cluster)
            if importlib.util.find_spec("torch"):
                training_has_the_bits_of_the_star(cluster)
            strangers_are_refused(cluster)
            faults_and_resizes_keep_the_bits(cluster)
            assert "blocked" not in {event.kind for event in cluster.events}
        with ce.Cluster(3, timeout=100) as cluster:
            a_firewall_leaves_the_star(cluster)
    finally:
        import ray

        nodes.kill(extra)
        eventually(lambda: not any(node["Alive"] for node in ray.nodes() if node["NodeID"] == extra))
    print("done")
