"""How a cluster or an executor ends, and what becomes of it in a forked child.

Both own worker processes, a connection to Ray and perhaps a log. They end in one of three ways: the user closes
them, the last reference to them goes, or Python exits.
"""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator

from ..errors import CodedExecError
from .primitives import is_up

_open: weakref.WeakSet["Lifetime"] = weakref.WeakSet()
_forked = False


class Lifetime:
    """Closes its owner's resources once, whichever of the three ways comes first. It does not keep the owner alive.

    Args:
        owner: The object whose collection starts the closing.
        stop: Ends the worker processes.
        session: Lets go of Ray and the log. It is closed after `stop`, once no thread is in `held_open`.
        drain: Waits for unfinished work before `stop`. A Ctrl-C gives up that wait, and closing goes on.
    """

    def __init__(
        self,
        owner: object,
        stop: Callable[[], object],
        session: contextlib.ExitStack,
        drain: Callable[[], object] = lambda: None,
    ) -> None:
        self._stop, self._session, self._drain = stop, session, drain
        self._lock = threading.RLock()
        self._users = 1  # the owner until it is closed, and each thread in `held_open`
        _open.add(self)
        atexit.register(self.close)
        weakref.finalize(owner, self.close_soon).atexit = False

    def close(self) -> None:
        if _forked:  # the processes, and Ray, are the parent's
            return
        try:
            self._drain()
        finally:
            with self._lock:
                if self in _open:
                    self._stop()
                    _open.discard(self)
                    self._leave()

    def close_soon(self) -> None:
        """Closes on a new thread. A finalizer may run on any thread, even one that closing has to wait for."""
        if self in _open:
            with contextlib.suppress(RuntimeError):  # Python is exiting, and will call `close`
                threading.Thread(target=self.close, name="coded-exec closing", daemon=True).start()

    @contextlib.contextmanager
    def held_open(self) -> Iterator[None]:
        """Keeps Ray up during the block. A call to Ray while it shuts down can end the whole process."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            self._leave()

    def _leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._session.close()
                atexit.unregister(self.close)


def forked() -> bool:
    """Whether this process was forked from one that was using Ray, and so has Ray's state without its threads."""
    return _forked


def require_not_forked() -> None:
    if _forked:
        raise CodedExecError(
            "this process was forked from one that uses Ray, and a fork gets none of its threads. Use the cluster or "
            "executor in the parent, or start the child with multiprocessing's 'spawn' method and make a new one there."
        )


def _note_fork() -> None:
    global _forked
    _forked = _forked or bool(_open) or is_up()


os.register_at_fork(after_in_child=_note_fork)
