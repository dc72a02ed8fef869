"""A user's program on the head, which the tests steer: a call in and its answer out, each a line of JSON.

It keeps one Cluster on each transport, so that each fault is staged once and meets both.
"""

import json
import os
import socket
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import ray

import coded_exec as ce

rng = np.random.default_rng(0)


def where(seconds):
    time.sleep(seconds)
    return socket.gethostname()


class Session:
    def open(self, **options):
        self.matrices = {}
        self.cluster = ce.Cluster(address="auto", timeout=150, **options)

    def close(self):
        self.cluster.close()

    def workers(self):
        return [asdict(worker) for worker in self.cluster.workers]

    def nodes(self):
        return sorted(node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"])

    def delay(self, seconds):
        self.cluster.stragglers = ce.Stragglers.fixed(dict(enumerate(seconds))) if seconds else None

    def encode(self, name, rows, k, folder=None):
        """Returns the warnings. With `folder`, the matrix is given as row parts in it."""
        matrix = source = rng.normal(size=(rows, 2))
        if folder:
            Path(folder).mkdir()
            source = [f"{folder}/{i}.npy" for i in range(8)]
            for path, part in zip(source, np.array_split(matrix, 8), strict=True):
                np.save(path, part)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.matrices[name] = self.cluster.encode(source, k=k), matrix
        return [str(warning.message) for warning in caught if warning.category is not ResourceWarning]

    def job(self, name):
        coded, matrix = self.matrices[name]
        x = rng.normal(size=2)
        job = coded.run(x)
        np.testing.assert_allclose(job.value, matrix @ x, atol=1e-8)
        return {"seconds": job.record.elapsed, "used": job.record.used}

    def jobs(self, name, seconds):
        done, end = [], time.monotonic() + seconds
        while time.monotonic() < end or len(done) < 5:
            done.append(self.job(name))
            time.sleep(0.02)
        return done

    def map_stuck_items(self, folder):
        """For each item, the host on which its first try hung and the host on which its copy ran."""
        Path(folder).mkdir()
        # A copy waits only so long for a process on another node, so every node must have one ready.
        while len(set(self.cluster.map(where, [0.3] * 8, backup=None))) < len(self.nodes()):
            pass

        def work(item):
            marker = Path(folder, str(item))
            if not marker.exists():
                marker.write_text(socket.gethostname())
                time.sleep(600)
            return marker.read_text(), socket.gethostname()

        return self.cluster.map(work, range(4), backup=ce.After(1))


def serve():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Ray prints too
    sessions, writing = {}, threading.Lock()

    def answer(call):
        try:
            session = sessions.setdefault(call["session"], Session())
            result = {"value": getattr(session, call["method"])(*call["arguments"], **call["options"])}
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        with writing:
            print(json.dumps({"number": call["number"], **result}), file=answers)

    ray.init(address="auto")
    threads = ThreadPoolExecutor(16)
    for line in sys.stdin:
        threads.submit(answer, json.loads(line))


if __name__ == "__main__":
    serve()
