"""The worker as Ray sees it: an actor that is given data to hold, and a connection to serve."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..backend.primitives import node_address
from ..backend.ray_errors import root_cause
from ..buffers import Array
from ..channel.direct import WorkerAnswer
from ..channel.frames import Message, SlotsAddress
from ..channel.handshake import Invitation, dial
from ..channel.ports import CallPort, Port, SocketPort
from ..channel.worker_hub import WorkerHub
from ..shipping import kinds
from ..shipping.exceptions import pack_exception
from .kernel import Holdings, Recipe
from .serving import TaskServer

# Ray calls that may run at once. `watch`, two loads and a wait for replies can all block, and others need room too.
THREADS = 8
MAX_FAILURES = 64  # exceptions that are kept for the master to fetch


class Worker:
    """Ray's threads call these methods. Tasks are served on one more thread, which each connection starts."""

    def __init__(self) -> None:
        self._held = Holdings()
        self._failures: dict[int, bytes] = {}  # by job
        self._port: Port | None = None
        self._thread: threading.Thread | None = None
        atexit.register(_exit_at_once)
        # Ray answers SIGTERM by shutting Python down while our thread runs, so restore the default, a prompt death.
        # This is not the main thread, where alone `signal.signal` works.
        ctypes.CDLL(None).signal(signal.SIGTERM, None)

    def call(self, function: Callable[[], object]) -> object:
        return function()

    def watch(self) -> None:
        """Never returns, so the call fails as soon as Ray knows that this actor is dead."""
        threading.Event().wait()

    def load(
        self, key: int | None, recipe: Recipe | None, unwanted: Sequence[int]
    ) -> tuple[bytes | None, object]:
        """Drops the unwanted keys and builds the new one. Returns any packed exception, and the recipe's receipt."""
        for old in unwanted:
            self._held.pop(old, None)
        try:
            if key is not None and recipe is not None:
                built = self._held[key] = recipe.build()
                return None, recipe.receipt(built)
        except BaseException as error:
            return pack_exception(root_cause(error)), None
        return None, None

    def extract(self, key: int, function: Callable[[Any], object]) -> tuple[None, object]:
        """Gives something out of what this worker holds. The None lets a caller see success without fetching it."""
        return None, function(self._held[key])

    def failure(self, job: int) -> bytes | None:
        return self._failures.get(job)

    def connect(
        self, master_slots: SlotsAddress | None, invitation: Invitation, for_hub: Invitation | None = None
    ) -> WorkerAnswer:
        """Opens the direct channel. `master_slots` is the master's shared memory, if that is on this node."""
        self._held.signing_key, hub = invitation.signing_key, None
        try:
            hub = WorkerHub(for_hub, node_address(), kinds.add) if for_hub else None
            port = SocketPort(dial(invitation), master_slots, self._held, hub)
        except OSError as error:
            if hub:
                hub.close()
            return str(error)
        self._serve(port)
        return port.address, hub.address if hub else None

    def open(self, number: int, signing_key: bytes) -> int:
        """Opens the Ray transport's connection of this number."""
        self._held.signing_key = signing_key
        self._serve(CallPort(number))
        return number

    def exchange(
        self, number: int, call: int, frames: list[Message], x: Array | None, listen: bool
    ) -> list[Message] | None:
        """The Ray transport's call. One that belongs to an earlier connection is ignored."""
        if isinstance(port := self._port, CallPort) and port.number == number:
            return port.exchange(call, frames, x, listen)
        return None

    def _serve(self, port: Port) -> None:
        if self._port:
            self._port.close()

        def serve(before: threading.Thread | None) -> None:
            if before:
                before.join()  # the last connection's thread may still be inside a user's function
            TaskServer(port, self._held, self._keep).serve()
            port.close()

        self._port, self._thread = port, threading.Thread(target=serve, args=[self._thread], daemon=True)
        self._thread.start()

    def _keep(self, job: int, error: BaseException) -> None:
        self._failures = dict([*self._failures.items(), (job, pack_exception(error))][-MAX_FAILURES:])


def _exit_at_once() -> None:
    """Ends the process before Python can tear down the serving thread.

    Python ends a thread that is still in native code by unwinding it, which C++ frames answer with SIGABRT.
    Handlers that a user's function has registered were registered later, and so have run by now.
    """
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(0)
