"""Moves workers, one at a time, to a node that has joined or come back.

Otherwise each lost host would leave more of them on the others, until one held more than n−k.
"""

import contextlib
from collections import Counter
from typing import TYPE_CHECKING

from .nodes import candidates

if TYPE_CHECKING:
    from .pool import Pool

EVERY = 1.0  # seconds


def keep_balanced(pool: "Pool") -> None:
    sent: Counter[str] = Counter()  # bounds the moves towards a node that never takes any
    while not pool.closing.wait(EVERY):
        if any(worker.moving or worker.state == "restarting" for worker in pool.workers):
            continue
        up = [worker for worker in pool.workers if worker.state == "up"]
        load = Counter(worker.destination for worker in up)
        nodes = []
        with contextlib.suppress(Exception):  # Ray may be shutting down
            nodes = [n for n in candidates(pool.options) if n not in pool.unfit and sent[n] < len(up)]
        if nodes:
            emptiest = min(nodes, key=lambda node: load[node])
            worker = max(up, key=lambda worker: (load[worker.destination], worker.index))
            if load[worker.destination] - load[emptiest] > 1:
                sent[emptiest] += 1
                worker.moving = True
                worker.wake.set()
