"""The programs that network.py runs on its hosts. Each answers a line of JSON on standard input with one on its output.

Usage: network_host.py driver | receive | send ADDRESS | all_reduce STORE RANKS RANK
"""

import json
import math
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from traffic import tcp_bytes

VALUE_BYTES, PARTS_EACH, PORT = 4_000_000, 4, 7000
WIDTH = 932  # of the hidden layers, which gives 1,000,000 weights


def gradient(number, w, seconds):
    time.sleep(seconds)
    return w * (number + 0.1)


class Driver:
    """Each method is a command."""

    def open(self, hosts):
        import coded_exec as ce

        self.cluster = ce.Cluster(hosts, address="auto", timeout=300, start_timeout=300)
        self.data, self.first = self.cluster.scatter(list(range(PARTS_EACH * hosts))), None
        self.w = np.random.default_rng(0).standard_normal(VALUE_BYTES // 8)
        return [worker.node for worker in self.cluster.workers]

    def close(self):
        self.cluster.close()

    def star(self, only):
        self.cluster._context.master._dispatcher.network.star_until = math.inf if only else -math.inf

    def steps(self, count, compute):
        times = []
        for _ in range(count):
            began = time.perf_counter()
            total = self.data.sum(gradient, self.w, compute / PARTS_EACH)
            times.append(time.perf_counter() - began)
            self.first = total if self.first is None else self.first
            assert np.array_equal(total, self.first), "the bits have changed"
        assert np.allclose(total, self.w * sum(number + 0.1 for number in range(len(self.data))))
        return times

    def traffic(self):
        return tcp_bytes().tolist()

    def products(self, count):
        matrix, times = np.random.default_rng(1).standard_normal((len(self.cluster.workers), self.w.size)), []
        with self.cluster.encode(matrix, len(self.cluster.workers)) as coded:
            for _ in range(count):
                began = time.perf_counter()
                product = coded @ self.w
                times.append(time.perf_counter() - began)
        assert np.allclose(product, matrix @ self.w)
        return times

    def train(self, count):
        if not hasattr(self, "training"):
            import training

            self.training = training.Ours(self.cluster, WIDTH, parts=len(self.cluster.workers))
        return self.training.times(count)


def driver():
    answers, commands = os.fdopen(os.dup(1), "w"), Driver()
    os.dup2(2, 1)  # Ray prints too.
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(commands, name)(*arguments)), file=answers, flush=True)


def receive():
    with socket.create_server(("", PORT)) as listener:
        print("null", flush=True)
        with listener.accept()[0] as peer:
            while len(peer.recv(VALUE_BYTES, socket.MSG_WAITALL)) == VALUE_BYTES:
                peer.sendall(b"!")


def send(address):
    """Gives the times of a few values over a bare socket."""
    with socket.create_connection((address, PORT)) as peer:
        times = []
        for _ in range(5):
            began = time.perf_counter()
            peer.sendall(bytes(VALUE_BYTES))
            peer.recv(1)
            times.append(time.perf_counter() - began)
    print(json.dumps(times), flush=True)


def all_reduce(store, ranks, rank):
    import torch
    from torch import distributed

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["BENCH_INTERFACE"]
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", world_size=int(ranks), rank=int(rank))
    for line in sys.stdin:
        (count, compute), times = json.loads(line), []
        distributed.barrier()
        for _ in range(count):
            began = time.perf_counter()
            time.sleep(compute)
            distributed.all_reduce(torch.ones(VALUE_BYTES // 8, dtype=torch.float64))
            times.append(time.perf_counter() - began)
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    {each.__name__: each for each in (driver, receive, send, all_reduce)}[sys.argv[1]](*sys.argv[2:])
