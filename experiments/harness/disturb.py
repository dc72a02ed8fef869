"""Real disturbances. Each is undone when its `with` block ends, however it ends."""

from __future__ import annotations  # naming ce.Cluster would import Ray, which a redraw does not need

import contextlib
import random
import subprocess
import sys
import threading
from collections.abc import Iterator

import psutil

import coded_exec as ce

# It also ends by itself once its parent has gone.
_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(10**5))"


def local_workers(cluster: ce.Cluster) -> list[psutil.Process] | None:
    """The workers' processes, or None if any is on another host, where its pid means something else."""
    here = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    if not all(worker.node in here for worker in cluster.workers):
        return None
    try:
        processes = [psutil.Process(worker.pid) for worker in cluster.workers]
        # A container can share this host's address and yet have pids of its own.
        ours = all(p.cmdline()[0].startswith("ray::") for p in processes)
    except (psutil.Error, IndexError):
        return None
    return processes if ours else None


@contextlib.contextmanager
def pauses(processes: list[psutil.Process], pause: float, gap: float, seed: int) -> Iterator[None]:
    """Stops one process at a time, chosen at random, for `pause` seconds, with `gap` on average between."""
    over, rng = threading.Event(), random.Random(seed)

    def disturb() -> None:
        while not over.is_set():
            process = rng.choice(processes)
            process.suspend()
            try:
                over.wait(pause)
            finally:
                process.resume()
            over.wait(rng.expovariate(1 / gap))

    thread = threading.Thread(target=disturb)  # no daemon, so even a second Ctrl-C lets it resume its process
    try:
        thread.start()
        yield
    finally:
        over.set()
        thread.join()


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[list[subprocess.Popen]]:
    """Runs processes that each want a whole core."""
    started = []
    try:
        for _ in range(count):
            started.append(subprocess.Popen([sys.executable, "-c", _SPIN, str(psutil.Process().pid)]))
        yield started
    finally:
        for process in started:
            process.kill()
            process.wait()
