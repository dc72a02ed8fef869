"""The MPI peer's ranks: broadcast x, multiply, gather. peers.py starts this and sends its orders."""

import os
import pickle
import sys
import time

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
root = world.rank == 0
pids = world.gather(os.getpid())
if root:
    orders, answers = open(sys.argv[1], "rb"), open(sys.argv[2], "wb")  # noqa: SIM115


def answer(value):
    if root:
        pickle.dump(value, answers)
        answers.flush()


def times(x, jobs, delays):
    taken = []
    for job in range(jobs):
        start = time.perf_counter()
        world.Bcast(x)
        due = time.perf_counter() + (delays[job][world.rank - 1] if delays and not root else 0)
        part = rows @ x
        if delays:
            time.sleep(max(0, due - time.perf_counter()))
        y = np.empty(sum(counts)) if root else None
        world.Gatherv(part, (y, counts) if root else None)
        taken.append(time.perf_counter() - start)
    return taken, y


answer(pids)
while True:
    order, data = pickle.load(orders) if root else (None, None)
    order = world.bcast(order)
    if order == "load":
        rows = world.scatter([data[0][:0], *data] if root else None)
        counts = world.allgather(len(rows))
        answer(None)
    elif order == "times":
        answer(times(*world.bcast(data)))
    else:
        answer(None)
        break
