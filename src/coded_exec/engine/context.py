"""What a cluster shares with its matrices, its data and its jobs. The cluster closes once none of them is left."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from ..backend.lifetime import Lifetime
from ..backend.nodes import shard_room
from ..errors import CodedExecError
from ..models.stragglers import Stragglers
from ..records import Recorder
from .master import Master


class Injection(NamedTuple):
    """The injected times in force. It is one value, so that other threads see both fields change together."""

    stragglers: Stragglers | None
    epoch: (
        int  # counts assignments to `Cluster.stragglers`, after each of which jobs are numbered from 0 again
    )


class Lease:
    """A key under which the workers hold something. They drop it when it is released, or this object is collected."""

    def __init__(self, master: Master) -> None:
        self.key = next(master.keys)
        weakref.finalize(self, master.release, [self.key])


class Context:
    """`workers` closes the worker processes, and `session` lets go of Ray and the log."""

    def __init__(
        self,
        master: Master,
        recorder: Recorder,
        timeout: float,
        workers: contextlib.ExitStack,
        session: contextlib.ExitStack,
    ) -> None:
        self.master, self.recorder, self.timeout = master, recorder, timeout
        self.lifetime = Lifetime(self, workers.close, session)
        self.injection = Injection(None, 0)
        self.submitting = threading.RLock()  # so that jobs reach the master in the order of their numbers
        # For each open matrix or scattering, the bytes that it takes on each worker.
        self.held: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
        # The leases of the sums' functions that the workers hold, by digest, so that all data shares one copy of each.
        self.functions: weakref.WeakValueDictionary[bytes, Lease] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Keeps Ray up while the caller stores data. If the cluster is closed meanwhile, that is the error raised."""
        self.master.require_open()
        with self.lifetime.held_open():
            try:
                self.master.require_open()
                yield
                self.master.require_open()
            except CodedExecError:
                self.master.require_open()
                raise

    def homes(self) -> list[str | None]:
        """For each worker, the node whose object store should get its data, or None if the worker is not up."""
        return [worker.node_id if worker.state == "up" else None for worker in self.master.workers()]

    def room(self) -> float:
        """How many more bytes each worker can hold."""
        nodes = [worker.node_id for worker in self.master.workers()]
        return shard_room(nodes, sum(self.held.copy().values()))

    def check_fit(self, bytes_each: float, what: str, remedy: str) -> None:
        if bytes_each > (room := self.room()):
            raise CodedExecError(
                f"the {what}, each of the {self.master.n} workers would hold at least {bytes_each / 1e6:,.0f} MB, and "
                f"there is room for {max(room, 0) / 1e6:,.0f} MB each. {remedy}, close other data, or add nodes."
            )
