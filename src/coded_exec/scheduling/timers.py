"""Times by key, the earliest first."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Timers(Generic[Key]):
    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        self._keys: dict[int, Key] = {}
        self._entries: dict[Key, tuple[float, int]] = {}
        self._order = itertools.count()

    def set(self, key: Key, time: float) -> None:
        """Replaces the key's time. Infinity removes it."""
        self.clear(key)
        if time < math.inf:
            entry = self._entries[key] = time, next(self._order)
            self._keys[entry[1]] = key
            heapq.heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self._entries) + 64:
                self._heap = sorted(self._entries.values())

    def clear(self, key: Key) -> None:
        if entry := self._entries.pop(key, None):
            del self._keys[entry[1]]

    def first(self) -> tuple[float, Key | None]:
        while self._heap:
            time, order = self._heap[0]
            if order in self._keys:
                return time, self._keys[order]
            heapq.heappop(self._heap)
        return math.inf, None

    def due(self, now: float) -> Iterator[Key]:
        """Removes each key as it yields it."""
        while self._heap and self._heap[0][0] <= now:
            if (key := self._keys.get(heapq.heappop(self._heap)[1])) is not None:
                self.clear(key)
                yield key

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Key) -> bool:
        return key in self._entries
