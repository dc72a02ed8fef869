"""The same product in this library and in the peers that it is compared with: NumPy, Ray, Dask and MPI.

Each peer lists its workers in `pids`, and `load(matrix)` leaves the rows on them. `times(x, jobs, delays)` then
returns each job's time and the last result. A `Field` has the peers take turns.
"""

import contextlib
import importlib.util
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class Rows:
    def load(self, rows):
        self.rows = rows
        return os.getpid()

    def multiply(self, x, delay):
        due = time.perf_counter() + delay
        y = self.rows @ x
        if delay:
            time.sleep(max(0, due - time.perf_counter()))
        return y


class Peer:
    idle_pids = ()  # the processes that are paused while another peer has its turn

    def times(self, x, jobs, delays=None):
        taken = []
        for job in range(jobs):
            start = time.perf_counter()
            y = self.product(x, delays[job] if delays else [0] * len(self.pids))
            taken.append(time.perf_counter() - start)
        return taken, y

    def close(self):
        pass


class Coded(Peer):
    def __init__(self, cluster, k):
        self.cluster, self.k = cluster, k
        self.pids = self.idle_pids = [worker.pid for worker in cluster.workers]

    def load(self, matrix):
        self.matrix = self.cluster.encode(matrix, self.k)

    def product(self, x, delays):
        return self.matrix @ x

    def rate(self, x, jobs):
        """Returns the jobs finished per second, when all of them are submitted at once."""
        start = time.perf_counter()
        results = [future.result() for future in [self.matrix.submit(x) for _ in range(jobs)]]
        taken = time.perf_counter() - start
        assert np.allclose([result.value for result in results], self.matrix @ x)
        return jobs / taken


class NumPy(Peer):
    pids = ()

    def load(self, matrix):
        self.matrix = matrix

    def product(self, x, delays):
        return self.matrix @ x


class Ray(Peer):
    """Plain actors. They run on the Ray of an open `Cluster`, so both sides have the same Ray settings."""

    def __init__(self, n, nodes=None):
        assert ray.is_initialized()
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes or ()] or ["DEFAULT"] * n
        self.actors = [ray.remote(num_cpus=0, scheduling_strategy=place)(Rows).remote() for place in places]
        self.pids = self.idle_pids = ray.get([actor.load.remote(None) for actor in self.actors])

    def load(self, matrix):
        parts = np.array_split(matrix, len(self.actors))
        ray.get([actor.load.remote(part) for actor, part in zip(self.actors, parts, strict=True)])

    def product(self, x, delays):
        x = ray.put(x) if x.nbytes > 100_000 else x
        return np.concatenate(
            ray.get([a.multiply.remote(x, d) for a, d in zip(self.actors, delays, strict=True)])
        )

    def close(self):
        for actor in self.actors:
            ray.kill(actor)


class Dask(Peer):
    """Its client and scheduler run in a process of their own, where their threads disturb no other peer."""

    def __init__(self, n):
        self.driver = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.idle_pids = self.driver.submit(_dask, "start", n).result()
        self.pids = self.idle_pids[1:]

    def load(self, matrix):
        self.driver.submit(_dask, "load", matrix).result()

    def times(self, x, jobs, delays=None):
        return self.driver.submit(_dask, "times", x, jobs, delays).result()

    def close(self):
        self.driver.submit(_dask, "close").result()
        self.driver.shutdown()


class DaskDriver(Peer):
    def start(self, n):
        from distributed import Client

        quiet = {"dashboard_address": None, "silence_logs": logging.CRITICAL}
        self.client = Client(n_workers=n, threads_per_worker=1, host="127.0.0.1", **quiet)
        self.pids = list(self.client.run(os.getpid).values())
        self.actors = [
            self.client.submit(Rows, actor=True, workers=[worker], pure=False).result()
            for worker in self.client.nthreads()
        ]
        return [os.getpid(), *self.pids]

    def load(self, matrix):
        for actor, part in zip(self.actors, np.array_split(matrix, len(self.actors)), strict=True):
            actor.load(part).result()

    def product(self, x, delays):
        calls = [actor.multiply(x, delay) for actor, delay in zip(self.actors, delays, strict=True)]
        return np.concatenate([call.result() for call in calls])

    def close(self):
        self.client.close()


DASK_DRIVER = DaskDriver()


def _dask(method, *arguments):
    return getattr(DASK_DRIVER, method)(*arguments)


class MPI(Peer):
    """n worker ranks and a root, which takes its orders through a pipe and times the jobs itself."""

    def __init__(self, n):
        mpiexec, ranks = Path(sys.executable).with_name("mpiexec"), Path(__file__).with_name("mpi_ranks.py")
        self.folder = tempfile.TemporaryDirectory()
        orders, answers = (os.path.join(self.folder.name, name) for name in ("orders", "answers"))
        os.mkfifo(orders)
        os.mkfifo(answers)
        command = [mpiexec, "-iface", "lo", "-n", str(n + 1), sys.executable, ranks, orders, answers]
        self.process = subprocess.Popen(
            command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdin=subprocess.DEVNULL
        )
        self.orders, self.answers = open(orders, "wb"), open(answers, "rb")  # noqa: SIM115
        self.idle_pids = pickle.load(self.answers)
        self.pids = self.idle_pids[1:]

    def _ask(self, *order):
        pickle.dump(order, self.orders)
        self.orders.flush()
        return pickle.load(self.answers)

    def load(self, matrix):
        self._ask("load", np.array_split(matrix, len(self.pids)))

    def times(self, x, jobs, delays=None):
        return self._ask("times", (x, jobs, delays))

    def close(self):
        self._ask("quit", None)
        self.process.wait()
        self.orders.close()
        self.answers.close()
        self.folder.cleanup()


def injecting(cluster, stragglers):
    """Returns a `during` argument for `Field.race` that injects these times into our cluster.

    The other peers get the same draws through its `delays` argument.
    """

    @contextlib.contextmanager
    def injected(peer, lap):
        cluster.stragglers = stragglers
        yield
        cluster.stragglers = None

    return injected


class Field:
    """Peers that take turns. All of them poll while idle, so each is paused outside its own turn."""

    def __init__(self):
        self.peers = {}

    def add(self, name, make, *arguments, needs=None):
        if needs and not importlib.util.find_spec(needs):
            print(f"{needs} is not installed, so {name} is left out", file=sys.stderr)
            return
        self.peers[name] = make(*arguments)
        _signal(self.peers[name], psutil.Process.suspend)

    def load(self, matrix, names=None):
        self.expected = matrix.__matmul__
        for name in names or self.peers:
            with self.turn(name) as peer:
                peer.load(matrix)

    def race(self, x, jobs, rounds, names=None, during=None, delays=None):
        """Each peer's job times, over interleaved rounds. Every round's last result is checked."""
        expected, times = self.expected(x), {name: [] for name in names or self.peers if name in self.peers}
        for lap in range(rounds):
            for name, taken in times.items():
                with self.turn(name) as peer:
                    peer.times(x, 3)
                    with during(peer, lap) if during else contextlib.nullcontext():
                        laps, y = peer.times(x, jobs(name) if callable(jobs) else jobs, delays)
                np.testing.assert_allclose(y, expected, atol=1e-7)
                taken += laps
        return times

    @contextlib.contextmanager
    def turn(self, name):
        _signal(self.peers[name], psutil.Process.resume)
        try:
            yield self.peers[name]
        finally:
            _signal(self.peers[name], psutil.Process.suspend)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for peer in self.peers.values():
            _signal(peer, psutil.Process.resume)
            peer.close()


def _signal(peer, action):
    for pid in peer.idle_pids:
        action(psutil.Process(pid))
