"""What the state machines know of each of a cluster's workers, and tell each other and the user."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..records.events import EventKind
from .broadcast import IN_FRAME

WorkerState = Literal["starting", "up", "restarting", "dead", "retired"]
# A worker loads one thing of each kind at a time, so something small, such as a function, never waits behind a shard.
LoadKind = Literal["small", "shard"]


class WorkerStatus(NamedTuple):
    """What the dispatcher knows of a worker."""

    worker: int
    link: int = 0  # a new number for each connection, or 0 for none
    source: int = IN_FRAME  # how it can be given an argument: see broadcast.py
    node: str = ""  # its node's address
    loaded: frozenset[int] = frozenset()  # the keys of the data that it holds
    failed: Mapping[int, BaseException | str] = {}  # by key: why it could not load that data
    dead: bool = False  # whether it will never come back
    dismissed: bool = False  # whether we have just killed it ourselves, so that no task is to blame

    def serves(self, key: int) -> bool:
        return bool(self.link) and key in self.loaded


class LoadData(NamedTuple):
    """Has a worker drop the `unwanted` keys, and then load `key` if there is one. The answer is `loaded`."""

    worker: int
    incarnation: int
    key: int | None
    unwanted: tuple[int, ...]


class News(NamedTuple):
    """Something that users are to hear of, as an `Event`."""

    kind: EventKind
    worker: int | None = None
    pid: int = 0  # of the worker's process, if that had started
    node: str = ""
    detail: str = ""
    keys: tuple[int, ...] = ()  # of the data that it concerns


@dataclass(eq=False)
class SupervisedWorker:
    """One of the cluster's workers, through all of its incarnations."""

    index: int
    incarnations_left: int  # the present one, and one for each restart that it may still have
    incarnation: int = 0
    state: WorkerState = "starting"
    pid: int = 0
    node: str = ""  # its node's address
    node_id: str = ""  # Ray's name for that node
    problem: str = ""  # what last went wrong with it, for error messages, until it recovers
    running: bool = False  # whether this incarnation's process has started
    connecting: bool = False  # whether a `ConnectWorker` is unanswered
    link: int = 0  # this and the next three are as in `WorkerStatus`
    source: int = IN_FRAME
    loaded: frozenset[int] = frozenset()
    failed: Mapping[int, BaseException | str] = field(default_factory=dict)
    # Its unanswered loads. There is at most one of each kind, so nothing piles up for a paused worker.
    loads: dict[LoadKind, LoadData] = field(default_factory=dict)
    crashes: Counter[int] = field(default_factory=Counter)  # by key: its deaths in a row while loading that
    restarts: int = 0  # how many of its processes have died or been replaced, and been followed by another
    last_exit: str | None = None  # why the last of those ended
    lost: frozenset[int] = frozenset()  # the keys of the shards that it has had, and has not got back
    asked_at: float | None = None  # when this incarnation's process was asked for, while it has not started
    has_no_room: bool = False  # whether that is pending because Ray is full
    unresponsive: bool = False  # it let a whole grace pass, so no load waits for it until it answers one

    @property
    def is_gone(self) -> bool:
        """Whether no process of it is running or sought."""
        return self.state in ("dead", "retired")
