"""State of the whole process that we or Ray change for a while, and that the user gets back."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

# Ray's C++ sets and resets SIGTERM behind the `signal` module, which also serves the main thread alone.
_get_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


@contextlib.contextmanager
def setting(module: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets a variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """A Ctrl-C waits for the end of the block, and a second one does not.

    An interrupted `ray.init` leaves a core worker that `ray.shutdown` misses, and that crashes Python at exit.
    """
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or not _on_main_thread():
        yield
        return

    def hold(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, usual) is not hold:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def sigterm_kept() -> Iterator[None]:
    """Whatever Ray does to SIGTERM in the block is undone."""
    handler, action = signal.getsignal(signal.SIGTERM), _get_action(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and _on_main_thread() and signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)
        if _get_action(signal.SIGTERM) != action:
            _set_action(signal.SIGTERM, action)


@contextlib.contextmanager
def sigterm_exits() -> Iterator[None]:
    """Unless the user handles SIGTERM, it ends Python in good order, so that open clusters close."""
    if _on_main_thread() and signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _exit):
        signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is _exit:
            (signal.signal if _on_main_thread() else _set_action)(signal.SIGTERM, signal.SIG_DFL)


def _exit(number: int, frame: object) -> None:
    sys.exit(number)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
