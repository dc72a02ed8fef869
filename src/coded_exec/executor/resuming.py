"""Joins a workload to a checkpoint. Callers' threads digest the calls, and the loop looks them up in batches."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.digests import Digest

# A stream reads ahead by its batches' size, which stays at one item while nothing runs. So while all its items are
# found, it reads further and further ahead, up to these limits.
MAX_AHEAD_ITEMS, MAX_AHEAD_BYTES = 4096, 2**24


class Resumption:
    """The calls of one workload, each named by its number."""

    def __init__(self, checkpoint: Checkpoint, function: object, name: str) -> None:
        self.checkpoint, self._name = checkpoint, name
        self.ahead = 0  # how many items a stream may read ahead
        self._function = checkpoint.function_digest(function)
        self._digests: dict[int, Digest | None] = {}  # of the calls that have not been looked up
        # Where the results of those under way are to be stored.
        self._places: dict[int, tuple[bytes, bytes]] = {}

    def note(self, number: int, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        self._digests[number] = self.checkpoint.call_digest(self._function, args, kwargs)

    def look_up(self, numbers: Sequence[int]) -> dict[int, Any]:
        """The stored results of these calls, by position."""
        found = self.checkpoint.look_up([self._digests.pop(number) for number in numbers], self._name)
        self._places.update({numbers[position]: place for position, place in found.missing.items()})
        fitting = MAX_AHEAD_BYTES * len(numbers) // max(found.size, 1)
        grown = min(2 * max(self.ahead, len(numbers)), MAX_AHEAD_ITEMS, fitting)
        self.ahead = grown if len(found.results) == len(numbers) else 0
        return found.results

    def store(self, numbers: Sequence[int], results: Sequence[object], failed: Sequence[int]) -> None:
        """`failed` has the positions of the exceptions among the results, which are never stored."""
        for position in failed:
            self._places.pop(numbers[position], None)
        pairs = [pair for pair in zip(numbers, results, strict=True) if pair[0] in self._places]
        self.checkpoint.store([(self._places.pop(number), result) for number, result in pairs])
