"""A map: items in from an iterator and results out, with only a window of them in memory.

A thread of its own reads the items, so that a source that blocks does not hold back results that have come. That
thread pauses whenever the window is full.
"""

import itertools
import math
import reprlib
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Literal

from ..shipping.exceptions import add_note
from ..shipping.packing import Packer
from ..shipping.pickling import SCALAR_TYPES
from .loop import FunctionLoop
from .workload import Failure, FunctionWorkload, Item

# The window holds this many batches for each slot, so that no process waits for the reader.
BATCHES_AHEAD = 4
MAX_WINDOW_BYTES = 2**27  # Large items shrink the window to this, but never below two items for each slot.

# "eager" (`map`): every item runs, and leaves the window when it is over, whether or not its result is taken.
# "lazy" (`map` with a buffersize): an item leaves the window only when the caller takes its result.
# "endless" (`imap`): as "lazy", but the source may never end, so a shutdown cancels it.
Reading = Literal["eager", "lazy", "endless"]


@dataclass(eq=False)
class StreamWorkload(FunctionWorkload):
    """The items of one map. An item's tag is the item itself, to be shown if it fails."""

    def __post_init__(self) -> None:
        self._started = False
        self.count: int | None = None  # of its items, if that is known
        # Numbers and results from the loop's thread, and then None for the end.
        self._results: SimpleQueue[tuple[list[int], list[Any]] | None] = SimpleQueue()
        # Wakes the reader when the window has room. Unlike a lock, a SimpleQueue is safe to use in a finalizer.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._read = 0  # items taken from the source
        self._left = 0  # items that have left the window
        self._resume_at = 0  # the value of `_left` that the reader is waiting for, or 0
        self._item_bytes = 1.0  # the size of a recent large item, by which the window is sized
        self._largest = 0  # bytes in the largest item since the window was last sized
        self._error: BaseException | None = None  # what ended the reading early
        self._exhausted = False  # the source came to its end

    def start(
        self, loop: FunctionLoop, source: Iterable[object], reading: Reading, window: int | None
    ) -> None:
        """`window` fixes how many items may be in the window. None sizes it by the batches and the items' bytes."""
        self._loop, self._reading, self._fixed_window, self._started = loop, reading, window, True
        if self.meter:
            self.meter.start()
        loop.open(self)
        threading.Thread(target=self._feed, args=(source,), name="coded-exec items", daemon=True).start()

    def arrivals(self, ordered: bool, raising: bool, deadline: float = math.inf) -> Iterator[tuple[int, Any]]:
        """Yields each item's number and result. On a `Failure`, the caller must raise it and cancel the stream.

        Without `raising`, an item's own exception is yielded as its result.
        """
        # This holds the only reference to a result, so that it is freed as soon as the caller is done with it.
        ready: dict[int, Any] = {}
        given, lazy = 0, self._reading != "eager"
        while arrived := self._next(deadline):
            numbers, results = arrived
            ready.update(zip(numbers, results, strict=True))
            results.clear()
            while given in ready if ordered else ready:
                number = given if ordered else numbers[-len(ready)]
                given += 1
                if lazy:
                    self._leave(1)
                if not raising and type(ready[number]) is Failure and ready[number].own:
                    ready[number] = ready[number].error
                yield number, ready.pop(number)
        if self._error is not None and not (self._exhausted and given == self._read):
            yield given, Failure(self._error)

    def results(self, ordered: bool, raising: bool, deadline: float = math.inf) -> Iterator[Any]:
        """Yields the results, and raises a failure in its turn. Leaving the iterator early cancels the rest."""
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
        if self._started:
            self._loop.cancel({self}, error)
            if wait:
                self._loop.wait(self.closed)

    def shut_down(self, cancel: bool) -> None:
        """The executor is shutting down. A lazy map keeps the items that it has read, and then raises an error."""
        early = RuntimeError(
            "the executor was shut down before all the items were read. Iterate inside its `with`."
        )
        if self._reading == "endless":
            self.cancel(early)
        elif cancel or self._reading == "lazy":
            self.halt(CancelledError() if cancel else early)
            self._loop.seal(self)

    def unread(self) -> int:
        return 0 if self._error is not None else max(0, (self.count or 0) - self._read)

    def wake(self) -> None:
        self._wakeups.put(None)

    def halt(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
        self._wakeups.put(None)

    def close(self) -> None:
        super().close()
        self._results.put(None)

    def deliver(self, items: list[Item], results: list[Any]) -> None:
        if Failure in map(type, results):
            for item, result in zip(items, results, strict=True):
                if type(result) is Failure and result.own:
                    shown = item[2][0] if self.style.spread else item[2]
                    add_note(result.error, f"This came from item {item[0]} of map: {reprlib.repr(shown)}")
        self._results.put(([item[0] for item in items], results))
        if self._reading == "eager":
            self._leave(len(items))

    def _next(self, deadline: float) -> tuple[list[int], list[Any]] | None:
        try:
            return self._results.get(timeout=None if deadline == math.inf else max(0, deadline - monotonic()))
        except Empty:
            raise TimeoutError("map had not finished by its deadline. Raise its timeout=.") from None

    def _leave(self, items: int) -> None:
        self._left += items
        if self._left >= self._resume_at > 0 and self._wakeups.empty():
            self._wakeups.put(None)

    def _feed(self, source: Iterable[object]) -> None:
        """The reader's thread."""
        add, resumption, until = self._loop.add, self.resumption, self._wait_for_room()
        try:
            for number, item in enumerate(source):
                if self._error is not None:
                    return
                self._read += 1
                if resumption:
                    resumption.note(number, *(item if self.style.spread else ((item,), {})))  # type: ignore[misc]
                if type(item) in SCALAR_TYPES:
                    add(self, (number, item, item, None))
                elif self._send(number, item) > 2 * self._item_bytes:
                    until = 0  # the window was sized for much smaller items, so size it again
                if self._read >= until:
                    until = self._wait_for_room()
                    if self._error is not None:
                        return
            self._exhausted = True
        except BaseException as error:
            self.halt(error)
        finally:
            self._loop.seal(self)

    def _send(self, number: int, item: object) -> int:
        """Returns the item's size in bytes."""
        try:
            packed = self.pack(item, packer := Packer())
        except Exception as error:
            self._loop.reject(self, (number, None, item, None), error)
            return 0
        self._loop.add(self, (number, packed, item, packer.held))
        self._largest = max(self._largest, packer.size)
        return packer.size

    def _wait_for_room(self) -> int:
        """Waits until the window has room for a batch, and returns how many items may have been read by then."""
        self._item_bytes, self._largest = max(self._largest, self._item_bytes / 2, 1.0), 0
        while True:
            batch, slots = self.chunk or self.history.batch_size, self._loop.slots
            reusing = self.resumption.ahead if self.resumption else 0
            batch = max(batch, reusing // BATCHES_AHEAD)
            fitting = min(reusing or BATCHES_AHEAD * slots * batch, int(MAX_WINDOW_BYTES / self._item_bytes))
            window = self._fixed_window or max(fitting, 2 * slots * (self.chunk or 1))
            self._resume_at = wanted = (
                self._read - window + (self.chunk or max(1, min(batch, window // BATCHES_AHEAD)))
            )
            if self._left >= wanted or self._error is not None:
                break
            self._wakeups.get()
        self._resume_at = 0
        return self._left + window


def _unless_failure(number: int, result: object) -> object:
    if type(result) is not Failure:
        return result
    if isinstance(result.error, StopIteration):  # it would pass for the end of the results
        raise RuntimeError(f"item {number} raised StopIteration") from result.error
    raise result.error
