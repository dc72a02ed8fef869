"""What a cluster shares with its matrices, its data and its jobs. The cluster closes once none of them is left."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..backend.lifetime import Lifetime
from ..backend.nodes import capacities, shard_room
from ..errors import CodedExecError
from ..models.stragglers import Stragglers
from ..records import Recorder
from ..scheduling.placement import Placement
from .master import Master


class Injection(NamedTuple):
    """The injected times in force. It is one value, so that other threads see both fields change together."""

    stragglers: Stragglers | None
    # Counts assignments to `Cluster.stragglers`, after each of which jobs are numbered from 0 again.
    epoch: int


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
        # By the lease of each open scattering or copy of a matrix, the bytes that it takes on each worker.
        self.held: weakref.WeakKeyDictionary[Lease, float] = weakref.WeakKeyDictionary()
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

    def placement_for(self, given_k: bool) -> Placement:
        """Where new data is to go. With a given k that includes a missing worker of a cluster of a fixed size."""
        placement, size = self.master.placement, self.master.membership.size
        if not given_k or size.least < size.most:
            return placement
        workers = [
            worker for worker in self.master.workers() if worker.index in self.master.membership.sought
        ]
        return Placement(placement.epoch, tuple(w.index for w in workers), tuple(w.node_id for w in workers))

    def homes(self, placement: Placement) -> list[str | None]:
        """For each of its workers, the node whose object store should get its data, or None if that may not last."""
        draining = self.master.membership.draining
        up = {
            w.index: w.node_id for w in self.master.workers() if w.state == "up" and w.node_id not in draining
        }
        return [up.get(worker) for worker in placement.workers]

    def fullest_host(self, placement: Placement) -> tuple[str, int]:
        """The node with the most workers, and how many it has. On one machine this is ("", 0): none can be spared."""
        by_node, names = (
            Counter(placement.hosts),
            {worker.node_id: worker.node for worker in self.master.workers()},
        )
        node, count = by_node.most_common(1)[0]
        return (names.get(node, ""), count) if len(by_node) > 1 or len(capacities()) > 1 else ("", 0)

    def room(self, placement: Placement) -> float:
        """How many more bytes each of its workers can hold."""
        return shard_room(placement.hosts, sum(self.held.copy().values()))

    def check_fit(self, bytes_each: float, what: str, remedy: str, placement: Placement) -> None:
        if bytes_each > (room := self.room(placement)):
            raise CodedExecError(
                f"the {what}, each of the {len(placement.workers)} workers would hold at least {bytes_each / 1e6:,.0f} "
                f"MB, and there is room for {max(room, 0) / 1e6:,.0f} MB each. {remedy}, close other data, or add "
                "nodes."
            )
