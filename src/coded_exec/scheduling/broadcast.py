"""How a job's argument reaches its workers: one copy for each node, in a numbered slot of shared memory.

On the master's node the master fills the slot. On another, one worker is the relay: its task carries the argument,
it fills the slot in its own memory, and says so. Its neighbours' tasks wait for that, and then only point there.
A slot is not given to another job while a task that reads it is unanswered.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

# A task's source, unless it is a relay's number.
IN_FRAME, MASTER = -1, -2

SHARED_FROM = 2048  # bytes. Below this, a copy in each socket is as fast.
RELAYED_FROM = 65_536  # bytes. Below this, a copy for each worker takes less than the relay's round trip.
RELAY_PATIENCE = 0.02  # seconds, on top of thrice the time that the transfer should take
FIRST_GUESS = 1e-8  # seconds for each byte


@dataclass(eq=False, slots=True)
class SharedArgument:
    size: int
    slot: int
    readers: int = 1  # unanswered tasks, and the job itself
    filled: dict[str, int] = field(default_factory=dict)  # by node: the relay that has it
    filling: dict[str, float] = field(default_factory=dict)  # by node: when to try another relay
    sent: dict[int, float] = field(default_factory=dict)  # by relay: when


class Broadcast:
    def __init__(self, nodes: Sequence[str], slots: int) -> None:
        self.nodes = nodes
        # What each worker can do: MASTER, or its own number for relays.
        self.sources = [IN_FRAME] * len(nodes)
        self.free = set(range(slots))
        self._pace: dict[str, float] = {}
        self._blind: set[int] = set()  # workers that could not open a neighbour's memory

    def open(self, size: int) -> SharedArgument | None:
        """None if it travels in the frames, as it also does when hung workers have pinned every slot."""
        if size < SHARED_FROM or not self.free:
            return None
        self.free.remove(slot := min(self.free))
        return SharedArgument(size, slot)

    def release(self, argument: SharedArgument) -> None:
        argument.readers -= 1
        if not argument.readers:
            self.free.add(argument.slot)

    def route(self, argument: SharedArgument, worker: int, now: float) -> int | None:
        """The source for a task that is to be sent now, or None if it must wait for a relay."""
        source = self.sources[worker]
        if source >= 0:
            node = self.nodes[worker]
            if argument.size < RELAYED_FROM or worker in self._blind:
                return IN_FRAME
            if node in argument.filled:
                source = argument.filled[node]
            elif worker in argument.sent or argument.filling.get(node, now) > now:
                return None
            else:
                # Each further relay queues behind those before it, if the link is only slow.
                tries = 1 + sum(self.nodes[relay] == node for relay in argument.sent)
                patience = RELAY_PATIENCE + 3 * argument.size * self._pace.get(node, FIRST_GUESS)
                argument.filling[node], argument.sent[worker] = now + tries * patience, now
        argument.readers += source != IN_FRAME
        return source

    def filled(self, argument: SharedArgument, relay: int, now: float) -> None:
        node = self.nodes[relay]
        if (sent := argument.sent.pop(relay, None)) is not None and node not in argument.filled:
            argument.filled[node] = relay
            argument.filling.pop(node, None)
            pace = (now - sent) / argument.size  # a relay that was paused says little of its link
            self._pace[node] = min(pace, 2 * self._pace.get(node, 10 * FIRST_GUESS))

    def missed(self, argument: SharedArgument, worker: int, relay: int) -> None:
        """The worker could not read from the relay. Unless that turns out to be dead, it will not be asked to again."""
        if argument.filled.get(self.nodes[worker]) == relay:
            self._blind.add(worker)

    def forget(self, worker: int, arguments: Sequence[SharedArgument]) -> None:
        """The worker's link has gone, and its memory with it."""
        node, self.sources[worker] = self.nodes[worker], IN_FRAME
        self._blind = {other for other in self._blind if self.nodes[other] != node}
        for argument in arguments:
            if argument.sent.pop(worker, None) is not None:
                argument.filling.pop(node, None)
            if argument.filled.get(node) == worker:
                del argument.filled[node]

    @staticmethod
    def overdue(argument: SharedArgument, now: float) -> bool:
        """Whether some node should now get another relay."""
        late = [node for node, due in argument.filling.items() if due <= now]
        for node in late:
            del argument.filling[node]
        return bool(late)

    @staticmethod
    def next_tick(argument: SharedArgument) -> float:
        return min(argument.filling.values(), default=math.inf)
