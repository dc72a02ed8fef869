"""The strategies that a plan chooses among. Each says what it stores, what it is called, and what to try.

A strategy with its arguments is a `Setting`. `candidates` predicts how long the jobs of a setting take.
"""

from typing import NamedTuple

import numpy as np

from ..scheduling.policies import Immediately, Policy
from ..theory.rules import MAX_HEDGED_TASKS, AnyChunks
from .worker_times import WorkerTimes

MAX_CHUNK_STEPS = 20_000  # the planner tries many settings, so it allows each less work than `job_time` does
_MAX_KS = 12  # how many values of k to try, where each brings several delays or numbers of chunks
_MANY_WORKERS = 200  # above this the simulator is slow, so fewer settings are given to it

Shapes = list[tuple[int, int]]  # pairs of k and the number of chunks


class SearchSpace(NamedTuple):
    """What a strategy may choose from."""

    n: int  # the number of tasks under splitting
    ks: list[int]  # the values of k that the caps allow, in order
    tolerate: int  # the number of failures to survive
    worker_times: WorkerTimes

    def thinned(self) -> list[int]:
        """A few of the ks below n. They lie closest together near n, where the best usually is."""
        ks = [k for k in self.ks if k < self.n]
        if len(ks) <= _MAX_KS:
            return ks
        return sorted({ks[-round(step)] for step in np.geomspace(1, len(ks), _MAX_KS)})

    def with_spares(self) -> list[int]:
        """The ks that leave some worker spare, and do not need the workers that never finish."""
        return [k for k in self.ks if k <= self.n - max(self.worker_times.silent, 1)]


class Strategy:
    """A way to run a job. The defaults describe an MDS code with a fixed k."""

    name = "other"  # as `strategies=` spells it
    words = "a code or policy of your own"  # as `Plan.strategy` spells it
    kind = "product"  # the kind of job that it runs
    code: str | None = None  # the `code=` that `Cluster.encode` must be given
    copies = False  # whether the redundant tasks are plain copies, and not parity
    delays = False  # whether to try starting the redundant tasks late
    takes_tolerate = False  # whether its one argument is `tolerate`, in which case k is n − tolerate
    needs_progress = False  # whether it helps only if a slow worker makes steady progress

    # Redundancy must gain enough to be worth its moving parts. So in the choice, a time is multiplied by `handicap`,
    # which grows by `storage_handicap` for each further copy of the data, and `handicap_seconds` are added.
    handicap, storage_handicap, handicap_seconds = 1.005, 0.0, 0.0

    def shapes(self, space: SearchSpace) -> Shapes:
        """The values of k and of `chunks` that are worth trying."""
        raise NotImplementedError

    def label(self, n: int, k: int, backup: Policy | None) -> str:
        return self.words

    def storage(self, n: int, k: int) -> float:
        """What the workers hold, as a multiple of the data's size."""
        return n / k

    def __reduce__(self) -> str:
        """There is one object for each strategy, so a pickle holds only the name of its constant."""
        return self.name.upper()


class _Mds(Strategy):
    """An MDS code whose tasks all start at once. k = n is splitting, and k = 1 is replication."""

    name, handicap = "mds", 1.001

    def shapes(self, space: SearchSpace) -> Shapes:
        ks = space.ks
        if space.worker_times.factors is not None:
            # Unequal workers have no formula, so each k costs a sample. About 48 are spread evenly, and those that
            # just leave out a slower group of workers are added.
            evenly = ks[:: -(len(ks) // 48 + 1)]
            ks = sorted({*space.thinned(), *evenly, *set(ks).intersection(space.worker_times.speed_gaps)})
        return [(k, 1) for k in ks]

    def label(self, n: int, k: int, backup: Policy | None) -> str:
        return "splitting" if k == n else "replication" if k == 1 else "coding"


class _Hedged(Strategy):
    """An MDS code whose parity tasks start after a delay."""

    name, words, delays = "hedged", "hedged coding", True

    def shapes(self, space: SearchSpace) -> Shapes:
        return [(k, 1) for k in space.thinned() if min(k, space.n - k) <= MAX_HEDGED_TASKS]


class _Backups(Strategy):
    """Two to four copies of each task, or as many as it takes to survive the failures."""

    name, copies, delays = "backups", True, True
    code: str | None = "repetition"

    def shapes(self, space: SearchSpace) -> Shapes:
        ks = {space.n // copies for copies in (2, 3, 4, space.tolerate + 1)}
        return [(k, 1) for k in space.ks if k in ks and k < space.n]

    def label(self, n: int, k: int, backup: Policy | None) -> str:
        return "no backups" if backup is None else "backups" if backup == Immediately() else "delayed backups"


class _Chunks(Strategy):
    """An MDS code whose tasks reply in several chunks, so that a slow worker's first chunks count too."""

    name, words, needs_progress, handicap = "chunks", "coding in chunks", True, 1.02

    def shapes(self, space: SearchSpace) -> Shapes:
        shapes = [(k, chunks) for k in space.thinned() for chunks in (2, 4, 8)]
        return [shape for shape in shapes if AnyChunks(space.n, *shape).steps <= MAX_CHUNK_STEPS]


class _Adaptive(Strategy):
    """A product with no k. Its spare pieces start only when a worker is late, so their main cost is storage."""

    name = words = "adaptive"
    takes_tolerate, needs_progress, storage_handicap = True, True, 0.02

    def shapes(self, space: SearchSpace) -> Shapes:
        ks = space.with_spares()
        rates = [0.75, 0.9, 0.5, 0.33, 0.15] if space.n <= _MANY_WORKERS else [0.75]  # values of k/n
        nearest = {min(ks, key=lambda k: abs(k - rate * space.n)) for rate in rates if ks}
        return [(k, 1) for k in sorted(nearest)]


class _Sum(Strategy):
    """A sum over parts, each of which `tolerate` + 1 workers hold."""

    name = kind = "sum"
    takes_tolerate, storage_handicap = True, 0.02

    def shapes(self, space: SearchSpace) -> Shapes:
        count = 4 if space.n <= _MANY_WORKERS else 2
        return [(k, 1) for k in space.with_spares()[-count:]]

    def label(self, n: int, k: int, backup: Policy | None) -> str:
        return "no spare parts" if k == n else "spare parts"

    def storage(self, n: int, k: int) -> float:
        return n - k + 1.0


class _Map(_Backups):
    """One backup for each of a map's last k items, or none if `backup` is None. A backup takes about 5 ms to start."""

    name = kind = "map"
    code, handicap, handicap_seconds = None, 1.02, 0.005

    def shapes(self, space: SearchSpace) -> Shapes:
        return [(space.n, 1)]

    def storage(self, n: int, k: int) -> float:
        return 1.0


PRODUCTS = MDS, HEDGED, BACKUPS, CHUNKS, ADAPTIVE = _Mds(), _Hedged(), _Backups(), _Chunks(), _Adaptive()
MAP, SUM = _Map(), _Sum()
OTHER = Strategy()  # what a log may hold and the planner cannot predict, such as a `LinearCode`
STRATEGIES = {strategy.name: strategy for strategy in (*PRODUCTS, MAP, SUM)}


class Setting(NamedTuple):
    """A strategy with its arguments."""

    strategy: Strategy
    k: int
    backup: Policy | None = Immediately()
    chunks: int = 1
