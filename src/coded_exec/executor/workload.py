"""What a front end hands to the loop: a function with its options, and its items."""

import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from ..errors import checked_int, checked_timeout
from ..models.stragglers import Stragglers, checked_stragglers
from ..progress import Meter
from ..scheduling.policies import Policy, policy
from ..shipping.functions import SerializedFunction
from ..shipping.packing import Packer
from ..shipping.pickling import SplitPickle
from .record_builder import RecordBuilder
from .resuming import Resumption
from .runner import CallStyle
from .scheduler import Workload

# One call: its number, its packed argument, a tag for the front end's own use, and whatever must stay alive on the
# driver until it is over. It is a plain tuple because there may be millions.
Item = tuple[int, object, Any, object]
# The least time in seconds that an attempt is to take, from its item's number, whether it is a backup, and its process.
InjectedTime = Callable[[int, bool, int], float]


class CallOptions(NamedTuple):
    """The public options that `Executor` and `Cluster.map` share."""

    policy: Policy | None  # None starts no backups
    timeout: float
    retries: int
    stragglers: Stragglers | None

    @classmethod
    def checked(cls, backup: object, timeout: object, retries: object, stragglers: object) -> Self:
        return cls(
            None if backup is None else policy(backup),
            math.inf if timeout is None else checked_timeout("timeout", timeout),
            checked_int("retries", retries, 0),
            checked_stragglers(stragglers),
        )


@dataclass
class Failure:
    """An exception in a result's place. If it is not the item's `own`, it is why the whole workload was stopped."""

    error: BaseException
    own: bool = True


@dataclass(eq=False)
class FunctionWorkload(Workload):
    """The scheduler's workload, with what the loop needs to run it. A subclass says where the results go."""

    serialized: SerializedFunction
    identity: Hashable  # equal for all workloads of the same code, whatever that code captures
    style: CallStyle
    builder: RecordBuilder
    injected: InjectedTime | None
    # The modules that its first item needs. Processes import them before any item's clock starts.
    modules: frozenset[str] | None = None
    resumption: Resumption | None = None  # with a checkpoint
    meter: Meter | None = None  # with progress
    cancelled: bool = False
    # Stands for this workload in caches, which must not keep the function and all that it captures alive.
    token: object = field(default_factory=object)
    closed: threading.Event = field(default_factory=threading.Event)

    def pack(self, value: object, packer: Packer) -> bytes | SplitPickle:
        packed = packer.pack(value, "an item")
        if self.modules is None:
            self.modules = packer.imports
        return packed

    def deliver(self, items: list[Item], results: list[Any]) -> None:
        """Takes one result for each item, on the loop's thread. A result may be a `Failure`."""
        raise NotImplementedError

    def unread(self) -> int:
        """How many of its items are known to be still to come. Any thread may ask."""
        return 0

    def wake(self) -> None:
        """Called when the number of slots may have changed."""

    def halt(self, error: BaseException) -> None:
        """Called when the loop will take no more of its items."""

    def close(self) -> None:
        """Called once every result has been delivered and recorded."""
        if self.meter:
            self.meter.stop()
        self.closed.set()
