"""What a client hands to the function loop."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from ..shipping.functions import SerializedFunction
from ..shipping.packing import Packer
from .record_builder import RecordBuilder
from .runner import CallStyle
from .scheduler import Workload

# Its number, its packed form, the client's own tag, and what must stay alive. A plain tuple, as there are millions.
Item = tuple[int, Any, Any, Any]


class Failure:
    """An exception in a result's place. Unless it is the item's `own`, it is why the whole call was stopped."""

    def __init__(self, error: BaseException, own: bool = True) -> None:
        self.error, self.own = error, own


@dataclass(eq=False)
class FunctionWorkload(Workload):
    """A function and its settings. A client says, by `deliver`, where the results go."""

    serialized: SerializedFunction
    kind: Hashable
    style: CallStyle
    builder: RecordBuilder | None
    injected: Callable[[int, bool, int], float] | None  # the least time of a try, by item, copy and worker
    modules: frozenset[str] | None = None  # that its first item needs
    cancelled: bool = False
    token: object = field(default_factory=object)
    closed: threading.Event = field(default_factory=threading.Event)

    def pack(self, value: Any, packer: Packer | None = None) -> tuple[Any, Packer]:
        packer = packer or Packer()
        packed = packer.pack(value, "an item")
        if self.modules is None:
            self.modules = frozenset(filter(None, packer.modules)) - {"__main__"}
        return packed, packer

    def deliver(self, items: list[Item], results: list[Any]) -> None:
        """Runs in the loop's thread. A result may be a `Failure`."""
        raise NotImplementedError

    def halt(self, error: BaseException) -> None:
        """No more items will be taken."""

    def close(self) -> None:
        """All has been delivered and recorded."""
        self.closed.set()
