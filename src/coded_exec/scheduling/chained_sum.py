"""A sum whose workers may keep their large results, to be added along a chain (chain.py).

Each worker decides by the size of its result. If they all send theirs, this is an ordinary `AdaptiveJob`. If they keep
them, a piece can be lost again after it has come. So a piece counts only while a worker that the chain trusts has it,
and is wanted from other holders as soon as that ceases. The job is then done only when the chain says so.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from ..codes.code import Code
from .adaptive import AdaptiveJob
from .chain_plan import ValueName
from .forecast import LatencyHistory
from .job import WorkerView


class ChainedSum(AdaptiveJob):
    form: bytes | None = None  # a digest of the kept arrays' places, dtypes and shapes, once any are kept
    is_mixed = False  # whether the results differ in form, so that they cannot be added as bytes
    avoided: Collection[int] = ()  # the workers whose kept pieces do not count; the chain keeps this current
    _has_plain = False  # whether some worker has sent its result

    def __init__(self, history: LatencyHistory, code: Code, workers: WorkerView, now: float) -> None:
        super().__init__(history, code, workers, now)
        self.segments: defaultdict[int, dict[int, int]] = defaultdict(dict)  # see `KeptSegments`
        self._kept: defaultdict[int, set[int]] = defaultdict(set)  # by worker: the parts in its segments
        self.covered: set[int] = set()  # the parts that any worker has kept, trusted or not

    @property
    def is_settled(self) -> bool:
        """Whether every part is kept by a trusted worker."""
        return self._needed <= 0

    def keep(self, worker: int, names: Iterable[ValueName], form: bytes, slack: float) -> bool:
        """Comes before `result`. Returns whether a segment has taken the place of a shorter one.

        A spare splits a bundle, which lengthens the chain. So an owner is not late until it lags by `slack` seconds.
        """
        self.is_mixed |= self._has_plain or self.form not in (None, form)
        self.form, self._slack, replaced = form, slack, False
        for start, end in names:
            before = self.segments[start].get(worker, start)
            self.segments[start][worker], replaced = max(before, end), replaced or before > start
            self._kept[worker].update(range(before, end))
            self.covered.update(range(before, end))
        return replaced

    def recount(self, now: float) -> None:
        """Finds afresh which pieces count, and wants those that no longer do."""
        if self.form is None or self.outcome:
            return
        assert self._counts is not None
        counted = {
            part: worker
            for worker, parts in self._kept.items()
            if worker not in self.avoided
            for part in parts
        }
        self._want(self.pieces.keys() - counted.keys())
        self.pieces, self._needed = counted, len(self._counts) - len(counted)
        self._counts = [int(part in counted) for part in range(len(self._counts))]
        self.covered = set().union(*self._kept.values())
        for task in self.running.values():
            task.needless_until = 0
        self._offer_all(now)

    def lost(self, worker: int, now: float, *, for_good: bool = False, crashed: bool = False) -> None:
        if parts := self._kept.pop(worker, None):
            for part in parts:
                self.segments[part].pop(worker, None)
            self._idle.pop(worker, None)
            self._want(parts)
            self.recount(now)
        super().lost(worker, now, for_good=for_good, crashed=crashed)

    def finish_on_star(self) -> None:
        """This job is to begin again on the star. Those like it will stay there for a while."""
        self._history.learn_mixed()

    def _tally(self, counts: list[int], pieces: Iterable[int], worker: int, now: float) -> None:
        if self.form is None:
            self._has_plain = True
        elif not self._kept[worker].issuperset(pieces):
            self.is_mixed = True
        if self.form is None or not (self.is_mixed or worker in self.avoided):
            super()._tally(counts, pieces, worker, now)
        else:
            self._want(pieces)
            self._offer_all(now)

    def _is_needless_on(self, worker: int, piece: int) -> bool:
        return piece in self.pieces or piece in self._kept.get(worker, ())

    def _finish_or_check(self, now: float) -> None:
        if self.form is None:
            super()._finish_or_check(now)
