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
from timing import times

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
        totals = []
        seconds = times(lambda: totals.append(self.data.sum(gradient, self.w, compute / PARTS_EACH)), count)
        self.first = totals[0] if self.first is None else self.first
        assert all(np.array_equal(total, self.first) for total in totals), "the bits have changed"
        assert np.allclose(self.first, self.w * sum(number + 0.1 for number in range(len(self.data))))
        return seconds

    def traffic(self):
        return tcp_bytes().tolist()

    def products(self, count):
        matrix, products = (
            np.random.default_rng(1).standard_normal((len(self.cluster.workers), self.w.size)),
            [],
        )
        with self.cluster.encode(matrix, len(self.cluster.workers)) as coded:
            seconds = times(lambda: products.append(coded @ self.w), count)
        assert np.allclose(products, matrix @ self.w)
        return seconds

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

        def transfer():
            peer.sendall(bytes(VALUE_BYTES))
            peer.recv(1)

        print(json.dumps(times(transfer, 5)), flush=True)


def all_reduce(store, ranks, rank):
    import torch
    from torch import distributed

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["BENCH_INTERFACE"]
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", world_size=int(ranks), rank=int(rank))

    def step():
        time.sleep(compute)
        distributed.all_reduce(torch.ones(VALUE_BYTES // 8, dtype=torch.float64))

    for line in sys.stdin:
        count, compute = json.loads(line)
        distributed.barrier()
        print(json.dumps(times(step, count)), flush=True)


if __name__ == "__main__":
    {each.__name__: each for each in (driver, receive, send, all_reduce)}[sys.argv[1]](*sys.argv[2:])
