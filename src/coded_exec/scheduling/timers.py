"""A set of timers that can be moved and cleared cheaply, for a state machine that has very many.

The timers lie in a heap. Taking one from the middle of a heap is slow, so a cleared timer's entry stays there and is
skipped when it reaches the top. An entry holds a serial number in place of its key, so a stale one keeps no key alive,
and timers that are due together come in the order in which they were set.
"""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
MAX_STALE = 64  # entries that the heap may hold, beyond one stale for each live one, before it is rebuilt


class Timers(Generic[Key]):
    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []  # times and serial numbers, stale ones included
        self._keys: dict[int, Key] = {}  # by serial number, for the live entries
        self._entries: dict[Key, tuple[float, int]] = {}  # each key's live entry
        self._serials = itertools.count()

    def set(self, key: Key, time: float) -> None:
        """Replaces the key's time. Infinity clears it."""
        self.clear(key)
        if time < math.inf:
            entry = self._entries[key] = time, next(self._serials)
            self._keys[entry[1]] = key
            heapq.heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self._entries) + MAX_STALE:
                self._heap = sorted(self._entries.values())

    def clear(self, key: Key) -> None:
        if entry := self._entries.pop(key, None):
            del self._keys[entry[1]]

    def first(self) -> tuple[float, Key | None]:
        """The earliest time and its key, or infinity and None."""
        while self._heap:
            time, serial = self._heap[0]
            if serial in self._keys:
                return time, self._keys[serial]
            heapq.heappop(self._heap)
        return math.inf, None

    def due(self, now: float) -> Iterator[Key]:
        """Yields the keys whose time has come, the earliest first, and clears each as it does."""
        while self._heap and self._heap[0][0] <= now:
            if (key := self._keys.get(heapq.heappop(self._heap)[1])) is not None:
                self.clear(key)
                yield key

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Key) -> bool:
        return key in self._entries
