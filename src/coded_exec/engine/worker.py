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

from ..backend.ray_errors import root_cause
from ..channel.frames import Message, SlotsAddress
from ..channel.handshake import Invitation, dial
from ..channel.ports import CallPort, Port, SocketPort
from ..shipping.exceptions import pack_exception
from .kernel import Recipe
from .serving import Server

THREADS = 8  # watch, two loads, a wait for replies, and calls that return at once
MAX_FAILURES = 64  # that wait to be fetched


class Worker:
    def __init__(self) -> None:
        self._held: dict[int, Any] = {}
        self._failures: dict[int, bytes] = {}
        self._port: Port | None = None
        self._thread: threading.Thread | None = None
        atexit.register(_leave)
        # Ray answers SIGTERM by dismantling the process around our threads. `signal` works only on the main one.
        ctypes.CDLL(None).signal(signal.SIGTERM, None)

    def call(self, function: Callable[[], Any]) -> Any:
        return function()

    def watch(self) -> None:
        """Never returns, so the call fails as soon as Ray knows that this actor is dead."""
        threading.Event().wait()

    def load(self, key: int | None, recipe: Recipe | None, unwanted: Sequence[int]) -> bytes | None:
        """Returns the exception, if there is one, whole."""
        for old in unwanted:
            self._held.pop(old, None)
        try:
            if key is not None and recipe is not None:
                self._held[key] = recipe.build()
        except BaseException as error:
            return pack_exception(root_cause(error))
        return None

    def failure(self, job: int) -> bytes | None:
        return self._failures.get(job)

    def connect(self, invitation: Invitation, masters: SlotsAddress | None) -> SlotsAddress | str | None:
        """Opens the direct channel. Returns the shared memory that it reads or fills, or else what went wrong."""
        try:
            port = SocketPort(dial(invitation), masters, self._held)
        except OSError as error:
            return str(error)
        self._serve(port)
        return port.place

    def open(self, number: int) -> int:
        """Opens the Ray transport."""
        self._serve(CallPort(number))
        return number

    def exchange(
        self, number: int, call: int, frames: list[Message], x: Any, listen: bool
    ) -> list[Message] | None:
        port = self._port
        return (
            port.exchange(call, frames, x, listen)
            if isinstance(port, CallPort) and port.number == number
            else None
        )

    def _serve(self, port: Port) -> None:
        if self._port:
            self._port.close()

        def serve(before: threading.Thread | None) -> None:
            if before:
                before.join()  # it may still be inside a user's function
            Server(port, self._held, self._keep).serve()
            port.close()

        self._port, self._thread = port, threading.Thread(target=serve, args=[self._thread], daemon=True)
        self._thread.start()

    def _keep(self, job: int, error: BaseException) -> None:
        self._failures = dict([*self._failures.items(), (job, pack_exception(error))][-MAX_FAILURES:])


def _leave() -> None:
    """Ends the process before Python does.

    Python ends a thread that is still in native code by unwinding it, which C++ frames answer with SIGABRT.
    Handlers that a user's function has registered come later, and so have run by now.
    """
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(0)
