"""Items in from an iterator and results out, with only a window of them in memory.

A thread of its own reads the items, so that a source that blocks does not hold back results that have come.
"""

import itertools
import math
import reprlib
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from ..shipping.exceptions import add_note
from ..shipping.pickling import ATOMS
from .loop import FunctionLoop
from .workload import Failure, FunctionWorkload, Item

AHEAD = 4  # batches for each slot
MAX_BYTES = 2**27  # of items in the window, if it still has two for each slot


class StreamWorkload(FunctionWorkload):
    """If `lazy`, an item leaves the window when its result is taken, and otherwise when it is over."""

    def __init__(
        self, loop: FunctionLoop, slots: int, *, lazy: bool, window: int | None = None, **fields: Any
    ) -> None:
        super().__init__(**fields)
        self._loop, self._slots, self._lazy, self._fixed = loop, slots, lazy, window
        self._results: SimpleQueue[tuple[list[int], list[Any]] | None] = SimpleQueue()
        self._gate: SimpleQueue[None] = SimpleQueue()  # unlike a lock, it is safe in a finalizer
        self._read = self._left = self._resume = self._largest = 0
        self._bytes = 1.0  # of a recent item
        self._error: BaseException | None = None  # what ended the items early
        self._started = self._exhausted = False

    def start(self, source: Iterable[Any]) -> None:
        self._started = True
        self._loop.open(self)
        threading.Thread(target=self._feed, args=(source,), name="coded-exec items", daemon=True).start()

    def arrivals(self, ordered: bool, raising: bool, deadline: float = math.inf) -> Iterator[tuple[int, Any]]:
        """Yields numbers and results. A `Failure` among them is to be raised, and the stream cancelled."""
        # The only reference to a result, so that it is freed as soon as the caller is done.
        ready: dict[int, Any] = {}
        given = 0
        while arrived := self._next(deadline):
            numbers, results = arrived
            ready.update(zip(numbers, results, strict=True))
            results.clear()
            while given in ready if ordered else ready:
                number, given = given if ordered else numbers[-len(ready)], given + 1
                if self._lazy:
                    self._leave(1)
                if not raising and type(ready[number]) is Failure and ready[number].own:
                    ready[number] = ready[number].error
                yield number, ready.pop(number)
        if self._error is not None and not (self._exhausted and given == self._read):
            yield given, Failure(self._error)

    def results(self, ordered: bool, raising: bool, deadline: float = math.inf) -> Iterator[Any]:
        """To leave it early cancels the rest."""
        try:
            yield from itertools.starmap(_unless_failure, self.arrivals(ordered, raising, deadline))
        except GeneratorExit:
            self.cancel(CancelledError("the iterator was dropped"))
            raise
        except BaseException as error:
            self.cancel(error, wait=True)
            raise

    def cancel(self, error: BaseException, wait: bool = False) -> None:
        """With `wait`, its record has been written when this returns."""
        self._loop.cancel({self}, error)
        if wait and self._started:
            self._loop.wait(self.closed)

    def stop_reading(self, error: BaseException) -> None:
        """The items that have been read go on, and then the error is raised."""
        self.halt(error)
        self._loop.seal(self)

    def halt(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
        self._gate.put(None)

    def close(self) -> None:
        super().close()
        self._results.put(None)

    def deliver(self, items: list[Item], results: list[Any]) -> None:
        if Failure in map(type, results):
            for item, result in zip(items, results, strict=True):
                if type(result) is Failure and result.own:
                    shown = item[2][0] if self.style == "spread" else item[2]
                    add_note(result.error, f"This came from item {item[0]} of map: {reprlib.repr(shown)}")
        self._results.put(([item[0] for item in items], results))
        if not self._lazy:
            self._leave(len(items))

    def _next(self, deadline: float) -> tuple[list[int], list[Any]] | None:
        try:
            return self._results.get(timeout=None if deadline == math.inf else max(0, deadline - monotonic()))
        except Empty:
            raise TimeoutError("map had not finished by its deadline. Raise its timeout=.") from None

    def _leave(self, items: int) -> None:
        self._left += items
        if self._left >= self._resume > 0 and self._gate.empty():
            self._gate.put(None)

    def _feed(self, source: Iterable[Any]) -> None:
        add, until = self._loop.add, self._room()
        try:
            for number, item in enumerate(source):
                if self._error is not None:
                    return
                self._read += 1
                if type(item) in ATOMS:
                    add(self, (number, item, item, None))
                elif self._send(number, item) > 2 * self._bytes:
                    until = 0
                if self._read >= until:
                    until = self._room()
                    if self._error is not None:
                        return
            self._exhausted = True
        except BaseException as error:
            self.halt(error)
        finally:
            self._loop.seal(self)

    def _send(self, number: int, item: Any) -> int:
        try:
            packed, packer = self.pack(item)
        except Exception as error:
            self._loop.reject(self, (number, None, item, None), error)
            return 0
        self._loop.add(self, (number, packed, item, packer.held))
        self._largest = max(self._largest, packer.size)
        return packer.size

    def _room(self) -> int:
        """Waits until the window has room for a batch, and returns how many items may have been read by then."""
        self._bytes, self._largest = max(self._largest, self._bytes / 2, 1.0), 0
        batch = self.chunk or self.history.batch
        fitting = max(2 * self._slots, int(MAX_BYTES / self._bytes))
        window = self._fixed or max(
            min(AHEAD * self._slots * batch, fitting), 2 * self._slots * (self.chunk or 1)
        )
        self._resume = self._read - window + (self.chunk or max(1, min(batch, window // AHEAD)))
        while self._left < self._resume and self._error is None:
            self._gate.get()
        self._resume = 0
        return self._left + window


def _unless_failure(number: int, result: Any) -> Any:
    if type(result) is not Failure:
        return result
    if isinstance(result.error, StopIteration):  # it would pass for the end of the results
        raise RuntimeError(f"item {number} raised StopIteration") from result.error
    raise result.error
