"""The same sum by each rival, with its parts resident on its workers.

Each has `pids`, `load(parts, function)` and `product(w, delays)`, and takes its turn in a `peers.Field`.
"""

import os
import sys
import time

import numpy as np
import ray
from peers import Peer


class Holder:
    def load(self, parts, function, weights=None):
        self.parts, self.function, self.weights = parts, function, weights
        return os.getpid()

    def step(self, w, delay=0):
        due, total = time.perf_counter() + delay, None
        for index, part in enumerate(self.parts):
            value = (
                self.function(part, w)
                if self.weights is None
                else self.weights[index] * self.function(part, w)
            )
            if total is None:
                total = value
            else:
                total += value
        if delay:
            time.sleep(max(0, due - time.perf_counter()))
        return total


class Scattered(Peer):
    def __init__(self, cluster, tolerate):
        self.cluster, self.tolerate = cluster, tolerate
        self.pids = self.idle_pids = [worker.pid for worker in cluster.workers]

    def load(self, parts, function):
        self.data, self.function = self.cluster.scatter(parts, tolerate=self.tolerate), function

    def product(self, w, delays):
        return self.data.sum(self.function, w)


class Actors(Peer):
    """They hold the parts in equal shares, and all are waited for. With `whole`, each share is one part."""

    def __init__(self, n, whole=False):
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        self.actors, self.whole = [ray.remote(num_cpus=0)(Holder).remote() for _ in range(n)], whole
        self.pids = self.idle_pids = ray.get([actor.load.remote(None, None) for actor in self.actors])

    def shares(self, parts):
        each = len(parts) // len(self.actors)
        shares = [parts[start : start + each] for start in range(0, len(parts), each)]
        return [[np.concatenate(share)] for share in shares] if self.whole else shares

    def load(self, parts, function):
        ray.get(
            [a.load.remote(share, function) for a, share in zip(self.actors, self.shares(parts), strict=True)]
        )

    def calls(self, w, delays):
        w = ray.put(w) if w.nbytes > 100_000 else w
        return [actor.step.remote(w, delay) for actor, delay in zip(self.actors, delays, strict=True)]

    def product(self, w, delays):
        return added(ray.get(self.calls(w, delays)))

    def close(self):
        for actor in self.actors:
            ray.kill(actor)


def added(results):
    total = results[0] + results[1]
    for result in results[2:]:
        total += result
    return total


class Compiled(Actors):
    """Ray's Compiled Graphs."""

    def load(self, parts, function):
        from ray.dag import InputNode, MultiOutputNode
        from ray.dag.context import DAGContext

        DAGContext.get_current().get_timeout = 300  # its first step imports PyTorch, where that is installed
        super().load(parts, function)
        with InputNode() as w:
            self.graph = MultiOutputNode([actor.step.bind(w) for actor in self.actors]).experimental_compile()

    def product(self, w, delays):
        return added(ray.get(self.graph.execute(w)))

    def close(self):
        self.graph.teardown()
        super().close()


class Cyclic(Actors):
    """The cyclic gradient code of Tandon, Lei, Dimakis and Karampatziakis (2017), with one spare.

    Worker i sends a mixture of shares i and i + 1, so it does twice the work, and any n − 1 mixtures give the sum.
    """

    def load(self, parts, function):
        n, shares = len(self.actors), self.shares(parts)
        check = np.random.default_rng(0).uniform(1, 2, n) * (-1) ** np.arange(n)
        check[-1] = -check[:-1].sum()  # every row is at right angles to this, as a row of ones is
        self.rows = np.eye(n) - np.roll(np.eye(n), 1, axis=1) * (check / np.roll(check, -1))[:, None]
        loads = []
        for i, actor in enumerate(self.actors):
            weights = np.repeat([1, self.rows[i, (i + 1) % n]], len(shares[i]))
            loads.append(actor.load.remote(shares[i] + shares[(i + 1) % n], function, weights))
        ray.get(loads)

    def times(self, w, jobs, delays=None):
        taken = []
        for job in range(jobs):
            start = time.perf_counter()
            calls = self.calls(w, [2 * delay for delay in delays[job]] if delays else [0] * len(self.actors))
            ready, late = ray.wait(calls, num_returns=len(calls) - 1)
            weights = np.linalg.lstsq(
                self.rows[[calls.index(call) for call in ready]].T, np.ones(len(calls))
            )[0]
            total = weights @ np.array(ray.get(ready))
            taken.append(time.perf_counter() - start)
            ray.get(late)  # off the clock, as if the straggler could be stopped
        return taken, total
