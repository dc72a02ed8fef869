"""Events: what happened to a worker, a node or some data. Warnings, the log and `events` all come from this stream."""

import logging
import threading
from dataclasses import dataclass
from typing import Literal

EventKind = Literal[
    "started",  # a worker's first process is up
    "died",  # its process ended, or was killed because it hung
    "replaced",  # a new process has taken its place
    "moved",  # its process was ended, so that it starts on another node
    "slow",  # it has been stopped, stalled or much slower than the others for some seconds
    "no_room",  # Ray has no room to start it
    "node_joined",
    "node_left",
    "node_draining",  # it has been told that it will be taken away
    "resized",
    "data_moved",  # some data now lies on other workers
    "not_moved",  # it could not be moved there
    "copy_lost",  # some data has one copy fewer, or one shard
    "copy_restored",
    "blocked",  # one host cannot connect to another, so large values go through the master
]
# The kinds that are warnings.
TROUBLE = frozenset(
    {"died", "slow", "no_room", "node_left", "node_draining", "not_moved", "copy_lost", "blocked"}
)

BURST = 3  # warnings of one kind that are shown one by one, before the rest are folded
FIRST_FOLD_SECONDS = 10.0  # A storm is summed up after this long, and then after twice as long each time,
MAX_FOLD_SECONDS = 600.0  # up to this.


@dataclass(frozen=True)
class Event:
    """`time` is Unix time. `worker` and `node` are None where it concerns no single one."""

    time: float
    kind: str
    worker: int | None
    node: str | None
    message: str
    run: str = ""  # as in a `Record`


@dataclass
class _Storm:
    """The recent warnings of one kind."""

    until: float  # when to sum them up
    seconds: float = FIRST_FOLD_SECONDS
    shown: int = 0
    folded: int = 0
    latest: str = ""


class EventLogger:
    """Passes events to the `coded_exec` logger, with repeated warnings folded. It is for any thread."""

    def __init__(self) -> None:
        self._logger, self._lock = logging.getLogger("coded_exec"), threading.RLock()
        self._storms: dict[str, _Storm] = {}  # by kind

    def show(self, event: Event) -> None:
        level = logging.INFO
        if event.kind in TROUBLE:
            with self._lock:
                self.tick(event.time)
                storm = self._storms.setdefault(event.kind, _Storm(event.time + FIRST_FOLD_SECONDS))
                if storm.shown < BURST:
                    storm.shown, level = storm.shown + 1, logging.WARNING
                else:
                    storm.folded, storm.latest = storm.folded + 1, event.message
        self._logger.log(level, "%s", event.message)

    def tick(self, now: float) -> None:
        """Sums up each storm whose time has come. One that has had nothing to fold is over."""
        with self._lock:
            for kind, storm in list(self._storms.items()):
                if now < storm.until:
                    continue
                if not storm.folded:
                    del self._storms[kind]
                    continue
                self._logger.warning("%d more %r events. The latest: %s", storm.folded, kind, storm.latest)
                storm.seconds = min(2 * storm.seconds, MAX_FOLD_SECONDS)
                storm.until, storm.folded = now + storm.seconds, 0
