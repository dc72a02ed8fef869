"""Moves resident data to the workers that should hold it, while jobs on it go on.

A `Placement` names those workers and their hosts. A *layout* is one piece of data as it lies on some placement: a code,
which says who holds what, and the key under which they hold it. Resizing, healing and keeping copies on distinct hosts
are all the same thing here, a new placement, and each piece of data then goes through these states in its turn:

    settled ──a new placement──> preparing ──its new code and shards are ready──> loading ──the workers have them──┐
       ^                             │                                               │                             │
       ├─────it needs no change──────┘                                               │                             │
       ├─────it failed, and is tried again later─────────────────────────────────────┘                             │
       └─────the switch: jobs that begin from now on use the new layout────────────────────────────────────────────┘

A job runs wholly on one layout. The old layout is dropped once no job in service uses it, and one that is stuck there
for want of workers begins again on the new. Only one piece of data moves at a time, since it is held twice meanwhile.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .dispatcher import Dispatcher
from .job import Layout, PlacedData
from .members import News
from .supervisor import Supervisor, WaitEnded

# Seconds that the switch waits for the rest of the workers, once enough have the new layout. It is long because the old
# layout serves meanwhile, and a new worker may have PyTorch to import.
LOAD_GRACE = 20.0
RETRY_SECONDS = 30.0  # before a move that failed is tried again on the same placement
POLL_INTERVAL = 0.05  # between looks at whether an old layout's last job has ended


class Placement(NamedTuple):
    epoch: int  # It counts the changes.
    workers: tuple[int, ...]
    hosts: tuple[str, ...]  # of each of those workers


class PrepareLayout(NamedTuple):
    """Asks for the data's layout on this placement. The answer is `prepared` or `failed`."""

    data: PlacedData
    placement: Placement


class FreeLayout(NamedTuple):
    """The workers no longer hold this key, so the driver need not keep what they loaded it from."""

    key: int


@dataclass
class _Move:
    data: PlacedData
    placement: Placement
    layout: Layout | None = None  # once it has been prepared


class Mover:
    """Each public method is an event. What is to be done gathers in `actions`, and `tick` is due at `next_tick`."""

    def __init__(self, supervisor: Supervisor, dispatcher: Dispatcher, load_timeout: float) -> None:
        self.actions: list[PrepareLayout | FreeLayout] = []
        self.next_tick = math.inf
        self.placement = Placement(0, (), ())
        self.errors: dict[PlacedData, object] = {}  # why each could not be moved to this placement
        self._supervisor, self._dispatcher, self._load_timeout = supervisor, dispatcher, load_timeout
        self._data: dict[int, PlacedData] = {}  # by the key of each one's first layout
        self._move: _Move | None = None
        self._old: list[tuple[PlacedData, int]] = []  # the keys that jobs in service may still use
        self._retry_at = math.inf
        self._can_heal = True

    @property
    def is_busy(self) -> bool:
        return bool(self._move or self._old)

    def add(self, data: PlacedData, now: float) -> None:
        """The data has been loaded, on the placement of its `epoch`."""
        self._data[data.layout.key], data.heals = data, self._can_heal
        self.tick(now)

    def remove(self, first_key: int, now: float) -> None:
        """The data is closed, if this key is that of any. Its jobs are cancelled."""
        if (data := self._data.pop(first_key, None)) is None:
            return
        self.errors.pop(data, None)
        self._dispatcher.release(data.layout.key, now)
        self._drop(data.layout.key, now)
        if self._move and self._move.data is data and self._move.layout:
            self._abandon(now)
        self.tick(now)

    def place(self, placement: Placement, now: float) -> None:
        self.placement = placement
        if (move := self._move) and move.layout and not {*move.placement.workers} <= {*placement.workers}:
            self._abandon(now)  # It might wait for ever for a worker that has left.
        self._retry(now)

    def expect_healing(self, possible: bool, now: float) -> None:
        """Says whether others will take over a dead worker's pieces, so that jobs should wait for that."""
        if possible != self._can_heal:
            self._can_heal = possible
            self._update_healing(now)

    def prepared(self, layout: Layout | None, now: float) -> None:
        """None says that the layout which the data has is as good as a new one."""
        assert self._move
        move = self._move
        if layout is None:
            move.data.epoch, self._move = move.placement.epoch, None
        elif move.data not in self._data.values() or not {*layout.code.workers} <= {*self.placement.workers}:
            self._move = None
            self.actions.append(FreeLayout(layout.key))
        else:
            move.layout, code = layout, layout.code
            self._supervisor.want(
                layout.key, code.decodable_by, self._load_timeout, now, LOAD_GRACE, code.workers, movable=True
            )
        self.tick(now)

    def failed(self, error: object, now: float) -> None:
        assert self._move
        data, placement = self._move.data, self._move.placement
        self._abandon(now)
        if data in self._data.values() and placement == self.placement:
            self.errors[data], self._retry_at = error, min(self._retry_at, now + RETRY_SECONDS)
            self._supervisor.news.append(News("not_moved", detail=str(error), keys=(data.layout.key,)))
            self._update_healing(now)
        self.tick(now)

    def is_loading(self, key: int | None) -> bool:
        """Whether the supervisor's wait for this key is ours. This is a query, and changes nothing."""
        return bool(self._move and self._move.layout and self._move.layout.key == key)

    def load_ended(self, ended: WaitEnded, now: float) -> None:
        assert self._move and self._move.layout
        data, layout = self._move.data, self._move.layout
        errors = [
            member.failed[layout.key] for member in self._supervisor.members if layout.key in member.failed
        ]
        if errors or not ended.enough:
            self.failed(
                errors[0] if errors else f"workers {list(ended.missing)} did not load it in time", now
            )
            return
        self._old.append((data, data.layout.key))
        data.layout, data.epoch, self._move = layout, self._move.placement.epoch, None
        self._dispatcher.keys.add(layout.key)
        self._dispatcher.review(now)
        code = layout.code
        detail = f"{code.n} worker{'s' * (code.n != 1)}, of which {code.n - code.k or 'none'} may be lost"
        self._supervisor.news.append(News("data_moved", detail=detail, keys=(layout.key,)))
        self.tick(now)

    def tick(self, now: float) -> None:
        if now >= self._retry_at:
            self._retry(now)
            return
        in_use = {spec.key for spec in self._dispatcher.serving}
        unused, self._old = (
            [key for _, key in self._old if key not in in_use],
            [each for each in self._old if each[1] in in_use],
        )
        for key in unused:
            self._drop(key, now)
        behind = [
            each
            for each in self._data.values()
            if each.epoch < self.placement.epoch and each not in self.errors
        ]
        if behind and not self._move:
            # Copies move quickly, and must not wait while a large matrix is encoded again.
            data = min(behind, key=lambda data: (not data.layout.code.repeats, data.epoch))
            self._move = _Move(data, self.placement)
            self.actions.append(PrepareLayout(data, self.placement))
        self.next_tick = min(self._retry_at, now + POLL_INTERVAL if self._old else math.inf)

    def _retry(self, now: float) -> None:
        self._retry_at = math.inf
        self.errors.clear()
        self._update_healing(now)
        self.tick(now)

    def _update_healing(self, now: float) -> None:
        for data in self._data.values():
            data.heals = self._can_heal and data not in self.errors
        self._dispatcher.review(now)

    def _abandon(self, now: float) -> None:
        move, self._move = self._move, None
        if move and move.layout:
            self._drop(move.layout.key, now)

    def _drop(self, key: int, now: float) -> None:
        self._dispatcher.retire(key)
        self._supervisor.drop(key, now)
        self.actions.append(FreeLayout(key))
