"""Context managers for process-wide state that we or Ray change, and that the user must get back unchanged."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from ctypes import PYFUNCTYPE, c_int, c_void_p, pythonapi

from ..errors import Terminated

_terminated = threading.Event()  # SIGTERM has come.
# These get and set a signal's handler in the operating system. The `signal` module is not enough: it does not see
# what Ray's C++ code does to SIGTERM, and it works only on the main thread.
_get_os_handler = PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", pythonapi))
_set_os_handler = PYFUNCTYPE(c_void_p, c_int, c_void_p)(("PyOS_setsig", pythonapi))


@contextlib.contextmanager
def setting(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute of a module or class until the block ends."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def set_variables(values: Mapping[str, str | None]) -> None:
    """Sets environment variables, and unsets those whose value is None."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Applies `set_variables` until the block ends."""
    before = {name: os.environ.get(name) for name in values}
    set_variables(values)
    try:
        yield
    finally:
        set_variables(before)


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Puts off a Ctrl-C until the block ends. A second Ctrl-C takes effect at once.

    An interrupted `ray.init` leaves a core worker that `ray.shutdown` misses, and that crashes Python at exit.
    """
    original = signal.getsignal(signal.SIGINT)
    if not callable(original) or not _on_main_thread():
        yield
        return

    def defer(*_: object) -> None:
        signal.signal(signal.SIGINT, original)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, original) is not defer:  # It has removed itself, so a Ctrl-C came.
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def sigterm_kept() -> Iterator[None]:
    """Undoes whatever Ray does to the handler of SIGTERM within the block."""
    handler, os_handler = signal.getsignal(signal.SIGTERM), _get_os_handler(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and _on_main_thread() and signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)
        if _get_os_handler(signal.SIGTERM) != os_handler:
            _set_os_handler(signal.SIGTERM, os_handler)


@contextlib.contextmanager
def sigterm_exits() -> Iterator[None]:
    """Makes SIGTERM raise `Terminated`, so that open clusters get closed. A handler of the user's is left alone.

    The one that a user's `ray.init` sets is replaced too, since after its plain SystemExit an executor runs its queue.
    """
    before = signal.getsignal(signal.SIGTERM)
    is_rays = getattr(before, "__module__", "").startswith("ray.")
    if _on_main_thread() and (before in (signal.SIG_DFL, _exit) or is_rays):
        signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is _exit:
            if _on_main_thread():
                signal.signal(signal.SIGTERM, before if is_rays else signal.SIG_DFL)
            elif not is_rays:
                _set_os_handler(signal.SIGTERM, signal.SIG_DFL)


def is_interrupted() -> bool:
    """Whether a Ctrl-C or SIGTERM is ending the program."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        return True
    exiting = not threading.main_thread().is_alive()
    return isinstance(sys.exception(), Terminated) or (exiting and _terminated.is_set())


def _exit(number: int, frame: object) -> None:
    _terminated.set()
    raise Terminated(number)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
