"""Twelve workers on four Ray nodes on loopback, where memory is shared only within a node."""

import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np
from peers import Coded, Field, Ray
from rows import at_most, faster, show

import coded_exec as ce

NODES = 4


def sent_to_other_nodes(port):
    """The kernel's count of the bytes that the master's TCP sockets have had acknowledged."""
    listing = subprocess.run(["ss", "-tinH", f"sport = :{port}"], capture_output=True, text=True, check=True)
    return sum(int(word.split(":")[1]) for word in listing.stdout.split() if word.startswith("bytes_acked:"))


def measure():
    rng = np.random.default_rng(0)
    with ce.Cluster(12) as cluster, Field() as field:
        field.add("ours", Coded, cluster, 12)
        field.add("Ray", Ray, 12, [worker.node_id for worker in cluster.workers])
        field.load(rng.standard_normal((12, 1000)))
        times = field.race(rng.standard_normal(1000), lambda name: 30 if name == "Ray" else 200, 7)
        yield faster("near-empty job, four nodes", *map(median, times.values()), "Ray actors", 8)

        field.load(rng.standard_normal((12, 1_000_000)))
        x, port = rng.standard_normal(1_000_000), cluster._context.master.transport._acceptor.port
        before, (jobs, rounds) = sent_to_other_nodes(port), (15, 5)
        times = field.race(x, jobs, rounds)
        copies = (sent_to_other_nodes(port) - before) / x.nbytes / (rounds * (jobs + 3))
        yield at_most("x of 8 MB, four nodes", *map(median, times.values()), "Ray with `ray.put`", 1)
        measured = f"{copies:.3f} copies"
        yield "x of 8 MB, four nodes, bytes that leave the master", measured, "≤ 1.1", copies <= 1.1


if __name__ == "__main__":
    if sys.argv[1:]:
        show(measure())
    else:
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        from nodes import loopback_nodes

        with loopback_nodes(*[1] * NODES, store=1_000_000_000) as nodes:
            sys.exit(subprocess.call([sys.executable, __file__, "as the driver"], env=nodes.environment))
