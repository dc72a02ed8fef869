"""How an executor ends: when it is told to, when it is dropped, or with the program."""

import atexit
import contextlib
import sys
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import CancelledError
from typing import Any, Literal

from .loop import FunctionLoop
from .processes import forked, require_own_ray
from .streams import StreamWorkload

Reading = Literal["eager", "lazy", "endless"]


class Life:
    """It holds no reference to its executor. `undo` lets go of Ray and the log."""

    def __init__(self, loop: FunctionLoop, undo: contextlib.ExitStack) -> None:
        self.closed = self._ended = False
        self._loop, self._undo = loop, undo
        self._streams: weakref.WeakKeyDictionary[StreamWorkload, Reading] = weakref.WeakKeyDictionary()
        self._lock, self._ending = threading.RLock(), threading.Lock()
        atexit.register(self._at_exit)

    def require_open(self) -> None:
        require_own_ray()
        if self.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._loop.error:
            raise self._loop.error.with_traceback(None)

    def start(self, stream: StreamWorkload, items: Iterable[Any], reading: Reading) -> None:
        with self._lock:
            self.require_open()
            self._streams[stream] = reading
            stream.start(items)

    def close(self, cancel: bool = False) -> None:
        with self._lock:
            self.closed, streams = True, list(self._streams.items())
        early = RuntimeError(
            "the executor was shut down before all the items were read. Iterate inside its `with`."
        )
        for stream, reading in streams:
            if reading == "endless":
                stream.cancel(early)
            elif cancel or reading == "lazy":
                stream.stop_reading(CancelledError() if cancel else early)
        if cancel:
            self._loop.withdraw()
        self._loop.drain()

    def end(self) -> None:
        """Waits for the work. A Ctrl-C gives it up."""
        if forked():  # the processes, and Ray, are the parent's
            return
        try:
            self.close()
            self._loop.join()
        finally:
            self._loop.abort(CancelledError("the program was interrupted"))
            self._loop.join(5)
            with self._ending:
                self._ended = True
                self._undo.close()
            atexit.unregister(self._at_exit)

    def end_later(self) -> None:
        if not self._ended:
            with contextlib.suppress(RuntimeError):  # Python is exiting, and `_at_exit` will see to it
                threading.Thread(target=self.end, name="coded-exec shutdown", daemon=True).start()

    def _at_exit(self) -> None:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
            self._loop.abort(CancelledError("the program was interrupted"))
        self.end()
