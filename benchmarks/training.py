"""`DataParallel` against DistributedDataParallel over gloo, and what `transform` costs the driver.

Usage: training.py [CASE...]
"""

import contextlib
import importlib.util
import itertools
import subprocess
import sys
import tempfile
import threading
import time
from statistics import median

import numpy as np
import psutil
from rows import at_most, faster, show
from timing import times

import coded_exec as ce

RANKS, PAUSE, PAIRS = 3, 0.3, 10
SMALL, LARGE = 256, 2170  # the hidden layers' widths that give 100,000 and 5,000,000 weights


class Ours:
    def __init__(self, cluster, width, frozen=0, parts=RANKS):
        import torch
        import training_task as task

        from coded_exec.torch import DataParallel

        model = task.network(width)
        self.optimizer, self.steps = torch.optim.Adam(model.parameters()), itertools.count()
        if frozen:
            model.unused = torch.nn.Parameter(torch.randn(frozen // 4), requires_grad=False)
        data = cluster.scatter(task.samples(), parts=parts)
        self.parallel = DataParallel(model, data, task.loss, batch_size=task.BATCH_SIZE)
        self.model, self.pids = model, [worker.pid for worker in cluster.workers]
        self.times(5)

    def step(self):
        self.optimizer.zero_grad()
        self.parallel.backward(next(self.steps))
        self.optimizer.step()

    def times(self, steps):
        return times(self.step, steps)


class Distributed:
    """The ranks are training_task.py, run as a script. They sleep on their standard input between turns."""

    def __init__(self, stack, width):
        import training_task

        meeting = stack.enter_context(tempfile.TemporaryDirectory())
        command = [sys.executable, training_task.__file__, f"{meeting}/store", str(width), str(RANKS)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.ranks = [
            stack.enter_context(subprocess.Popen([*command, str(rank)], **pipes)) for rank in range(RANKS)
        ]
        stack.callback(lambda: [rank.stdin.close() for rank in self.ranks])  # None ends until they all do.
        self.pids = [rank.pid for rank in self.ranks]
        self.times(5)

    def times(self, steps):
        for rank in self.ranks:
            print(steps, file=rank.stdin, flush=True)
        answers = [rank.stdout.readline() for rank in self.ranks]
        return [float(seconds) for seconds in answers[0].split()]


def paired(peers, turn):
    """Each peer's median, over turns that alternate."""
    return map(median, zip(*([turn(peer) for peer in peers] for _ in range(PAIRS)), strict=True))


def paused_step(peer):
    peer.times(5)
    (victim := psutil.Process(peer.pids[1])).suspend()
    (timer := threading.Timer(PAUSE, victim.resume)).start()
    (seconds,) = peer.times(1)
    timer.join()
    return seconds


def against_ddp(cluster):
    for width, weights, steps, target in (SMALL, "100,000", 60, 1.2), (LARGE, "5,000,000", 5, 1):
        with contextlib.ExitStack() as stack:
            peers = Ours(cluster, width), Distributed(stack, width)
            quiet = paired(peers, lambda peer, steps=steps: median(peer.times(steps)))
            yield at_most(f"a quiet step, {weights} weights", *quiet, "DDP", target)
            case = f"a step in which a worker pauses for 300 ms, {weights} weights"
            yield faster(case, *paired(peers, paused_step), "DDP", 12 if width == SMALL else None)


def frozen(cluster):
    peers = Ours(cluster, SMALL, frozen=20_000_000), Ours(cluster, SMALL)
    pair = paired(peers, lambda peer: median(peer.times(60)))
    yield at_most("20 MB of frozen weights that the loss does not touch", *pair, "the step without them", 1.1)


def kills(cluster):
    import torch

    ours, steps, began = Ours(cluster, SMALL), 0, time.perf_counter()
    for kill in range(6):
        psutil.Process(cluster.workers[kill % RANKS].pid).kill()
        while time.perf_counter() < began + 10 * (kill + 1):
            steps += len(ours.times(1))
    rate = steps / (time.perf_counter() - began)
    undisturbed = Ours(cluster, SMALL)
    quiet = steps / sum(undisturbed.times(steps))
    same = all(map(torch.equal, ours.model.parameters(), undisturbed.model.parameters()))
    case = "a worker killed every 10 s for a minute"
    yield (
        case,
        f"{rate / quiet:.3g}× the quiet rate ({rate:.0f} steps a second against {quiet:.0f})",
        "≥ 0.6×",
        rate >= 0.6 * quiet,
    )
    yield (
        case,
        f"{'the same' if same else 'OTHER'} weights as undisturbed, after {steps:,} steps",
        "the same",
        same,
    )


def transform(cluster):
    seeds, driver, sizes = cluster.scatter(list(range(16))), psutil.Process(), []
    seeds.transform(lambda seed: seed).close()
    before, done = driver.memory_info().rss, threading.Event()

    def watch():
        while not done.wait(0.001):
            sizes.append(driver.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    with seeds.transform(lambda seed: np.random.default_rng(seed).random(1_000_000)) as made:
        assert made.sum(lambda part: part.nbytes) == 128e6
    done.set()
    watcher.join()
    growth = (max(sizes) - before) / 1e6
    yield "`transform` of 128 MB: the driver's peak growth", f"{growth:.2g} MB", "≤ 20 MB", growth <= 20


def measure(names):
    cases = [transform, against_ddp, frozen, kills] if importlib.util.find_spec("torch") else [transform]
    with ce.Cluster(RANKS) as cluster:
        for case in cases:
            if case.__name__ in names or not names:
                yield from case(cluster)


if __name__ == "__main__":
    show(measure(sys.argv[1:]))
