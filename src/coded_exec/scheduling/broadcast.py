"""How a job's argument reaches its workers: one copy for each node, in a numbered slot of shared memory.

On the master's node, the master fills the slot. On each other node, the argument passes through these states:

    absent ──a task carries it to one worker, the relay──> filling ──the relay says so──> filled
       ^                                                      │                             │
       └───────────────the relay is overdue or lost───────────┴──────the relay is lost──────┘

While it is filling, the tasks of the relay's neighbours wait at the master. Once it is filled, they only point to the
relay's memory. So a large argument crosses the network once for each node, and a relay that hangs delays its
neighbours only until another is chosen. A slot is not given to another job while a task that reads it is unanswered,
even if its own job has ended.

On many nodes a large argument first comes along a chain (chain.py), to one worker on each. The node's tasks wait for
that, and the worker then becomes the relay with no need for its task to bring the argument.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

# A task's *source* says where its worker finds the argument: in the task's own frame, in the master's shared memory,
# or, for a number from 0 up, in the shared memory of that worker.
IN_FRAME, MASTER = -1, -2

MIN_SHARED_BYTES = 2048  # below this, a copy in each socket is as fast as shared memory
MIN_RELAYED_BYTES = 65_536  # below this, a copy for each worker takes less than the relay's round trip
RELAY_TIMEOUT = 0.02  # seconds that a relay is allowed, on top of three times what the transfer should take
DEFAULT_PACE = 1e-8  # seconds for each byte (100 MB/s), until a transfer to the node has been timed


@dataclass(eq=False, slots=True)
class SharedArgument:
    """One job's argument, for as long as it has a slot."""

    size: int  # in bytes
    slot: int
    readers: int = 1  # the unanswered tasks that read the slot, and the job itself while it runs
    filled: dict[str, int] = field(default_factory=dict)  # by node: the relay that has it
    filling: dict[str, float] = field(default_factory=dict)  # by node: when to try another relay
    sent: dict[int, float] = field(default_factory=dict)  # by relay that has not confirmed: when it was sent
    awaiting: set[int] = field(default_factory=set)  # the workers to whose node a chain is still bringing it
    pulled: set[int] = field(default_factory=set)  # those to which a chain has brought it

    def next_tick(self) -> float:
        return min(self.filling.values(), default=math.inf)

    def expire(self, now: float) -> bool:
        """Stops waiting for the relays that are overdue. Returns whether there was any."""
        before = len(self.filling)
        self.filling = {node: due for node, due in self.filling.items() if due > now}
        return len(self.filling) < before


class Broadcast:
    """Hands out the slots, and chooses each task's source. It is a part of the dispatcher."""

    def __init__(self, nodes: Sequence[str], slots: int) -> None:
        self.nodes = nodes  # by worker; the dispatcher keeps this current
        # By worker: MASTER if it can read the master's memory, its own number if it can be a relay, or else IN_FRAME.
        self.sources = [IN_FRAME] * len(nodes)
        self.free = set(range(slots))
        self._paces: dict[str, float] = {}  # by node: the seconds for each byte of its last transfer
        self._isolated: set[int] = set()  # the workers that could not open a neighbour's memory

    def open(self, size: int) -> SharedArgument | None:
        """Returns None if the argument travels in the frames: it is small, or hung workers have pinned every slot."""
        if size < MIN_SHARED_BYTES or not self.free:
            return None
        self.free.remove(slot := min(self.free))
        return SharedArgument(size, slot)

    def release(self, argument: SharedArgument) -> None:
        """One of the argument's readers has done with it."""
        argument.readers -= 1
        if not argument.readers:
            self.free.add(argument.slot)

    def route(self, argument: SharedArgument, worker: int, now: float) -> int | None:
        """The source for a task that is to be sent now, or None if it must wait for a relay."""
        source = self.sources[worker]
        if source >= 0:
            node = self.nodes[worker]
            if argument.size < MIN_RELAYED_BYTES or worker in self._isolated:
                return IN_FRAME
            if node in argument.filled:
                source = argument.filled[node]
            elif worker in argument.sent or argument.filling.get(node, now) > now:
                return None
            else:
                # If the link is only slow, this copy queues behind those sent before it, so it is allowed longer.
                copies = 1 + sum(self.nodes[relay] == node for relay in argument.sent)
                timeout = RELAY_TIMEOUT + 3 * argument.size * self._paces.get(node, DEFAULT_PACE)
                argument.filling[node], argument.sent[worker] = now + copies * timeout, now
        argument.readers += source != IN_FRAME
        return source

    def filled(self, argument: SharedArgument, relay: int, now: float) -> None:
        """The relay has the argument in its memory. The first on a node to say so serves that node."""
        node = self.nodes[relay]
        if (sent := argument.sent.pop(relay, None)) is not None and node not in argument.filled:
            argument.filled[node] = relay
            argument.filling.pop(node, None)
            if relay in argument.pulled:  # Its task crossed the network without the argument.
                return
            # A relay that was paused says little of its link, so a pace may at most double. The first one measured
            # may be twenty times the default.
            pace = (now - sent) / argument.size
            self._paces[node] = min(pace, 2 * self._paces.get(node, 10 * DEFAULT_PACE))

    def missed(self, argument: SharedArgument | None, worker: int, source: int) -> None:
        """The worker could not read from this source, so it gets its own copies from now on.

        A relay that is known to be lost is no fault of the worker's. If the news of that comes later, `forget`
        clears the worker.
        """
        if source < 0:
            self.sources[worker] = IN_FRAME
        elif argument and argument.filled.get(self.nodes[worker]) == source:
            self._isolated.add(worker)

    def forget(self, worker: int, arguments: Sequence[SharedArgument]) -> None:
        """The worker's link has gone, and its memory with it."""
        node = self.nodes[worker]
        self._isolated = {other for other in self._isolated if self.nodes[other] != node}
        for argument in arguments:
            argument.awaiting.discard(worker)
            argument.pulled.discard(worker)
            if argument.sent.pop(worker, None) is not None:
                argument.filling.pop(node, None)
            if argument.filled.get(node) == worker:
                del argument.filled[node]
