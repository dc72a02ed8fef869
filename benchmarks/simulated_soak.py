"""1,000,000 jobs through the real dispatcher and supervisor, under simulated faults.

Usage: simulated_soak.py [JOBS] [FIRST SEED]
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rows import show

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from virtual.faults import soak

EACH = 500  # jobs for each seed


def counts(seed):
    world = soak(seed, EACH)
    return world.outcomes + world.seen


def measure(jobs=1_000_000, first=0):
    """A broken invariant raises, with its seed and its events."""
    seeds = range(int(first), int(first) + int(jobs) // EACH)
    with ProcessPoolExecutor() as pool:
        total = sum(pool.map(counts, seeds, chunksize=10), Counter())
    ended = ", ".join(
        f"{total[outcome]:,} {outcome}" for outcome in ("done", "cancelled", "timeout", "failed")
    )
    case = f"simulated soak, {len(seeds) * EACH:,} jobs, {total['kills']:,} kills, {total['hangs']:,} hung functions"
    yield case, f"no invariant broken: {ended}", "none", True


if __name__ == "__main__":
    show(measure(*sys.argv[1:]))
