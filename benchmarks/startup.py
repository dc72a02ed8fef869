"""Importing, `--help`, and starting twelve workers, each in a new process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from rows import at_most, show

OURS = """
import time; start = time.perf_counter()
import coded_exec as ce
with ce.Cluster(12):
    print(time.perf_counter() - start)
"""
BARE = """
import time; start = time.perf_counter()
import ray
@ray.remote(num_cpus=0)
class Worker:
    def ready(self):
        import numpy
ray.init(address="local", include_dashboard=False)
workers = [Worker.remote() for _ in range(12)]
ray.get([worker.ready.remote() for worker in workers])
print(time.perf_counter() - start)
"""


def wall_time(*command):
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def own_time(script):
    """Bare Ray is kept to loopback, and from asking which cloud it is on, as `Cluster` keeps its own."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        quiet = {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        output = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | quiet, stderr=subprocess.DEVNULL
        )
    return next(float(line) for line in output.decode().splitlines() if line[:1].isdigit())


def measure():
    commands = [(sys.executable, "-c", f"import {module}") for module in ("numpy", "coded_exec")]
    commands.append((Path(sys.executable).with_name("coded-exec"), "--help"))
    laps = [[wall_time(*command) for command in commands] for _ in range(11)]
    numpy, ours, usage = map(median, zip(*laps, strict=True))
    yield at_most("`import coded_exec`", ours, numpy, "`import numpy`", 2)
    yield at_most("`coded-exec --help`", usage, numpy, "`import numpy`", 4)
    laps = [[own_time(OURS), own_time(BARE)] for _ in range(3)]
    yield at_most("starting 12 workers", *map(median, zip(*laps, strict=True)), "bare Ray", 1.3)


if __name__ == "__main__":
    show(measure())
