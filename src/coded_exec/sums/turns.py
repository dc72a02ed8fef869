"""Keeps a worker's two threads from changing what the other's function sees.

A sum runs on the serving thread and a `load` on one of Ray's, so they may overlap. But the working directory, the
environment, the modules and a class's members belong to the whole process. So two calls run together only if they
agree on all of those. Otherwise the one that came second waits.
"""

import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..shipping.functions import SerializedFunction
from ..shipping.namespaces import token_of

# Between two looks at whether a call may run. Waiting is rare, and a condition would cost every part of every sum.
POLL_SECONDS = 0.002

_lock = threading.Lock()
_running: list["Needs"] = []
_waiting: list["Needs"] = []


class Needs(NamedTuple):
    """What a call needs of its process."""

    environment: bytes  # the digest of the driver's
    classes: frozenset[str]  # the tokens of the classes that it brings by value

    @classmethod
    def of(cls, function: SerializedFunction, more: Iterable[type] = ()) -> "Needs":
        return cls(function.driver.digest, frozenset(map(token_of, [*classes_of(function), *more])))


def classes_of(function: SerializedFunction) -> list[type]:
    """The classes that go by value with a function. Only the driver knows them."""
    return [each for each in function.held if isinstance(each, type)]


def take_turn(needs: Needs, stopped: Callable[[float], bool] | None = None) -> bool:
    """Waits until the call may run, after which `end_turn` must follow. Returns False if it is stopped first."""
    if stopped:  # A sum takes its next turn within microseconds, so it must let a load that waits go first.
        while _waiting and not _running:
            time.sleep(POLL_SECONDS)
    with _lock:
        if not _running or _agrees(needs):
            _running.append(needs)
            return True
        _waiting.append(needs)
    try:
        while not (stopped or _sleep)(POLL_SECONDS):
            with _lock:
                if _agrees(needs):
                    _running.append(needs)
                    return True
        return False
    finally:
        _waiting.remove(needs)


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return False


def _agrees(needs: Needs) -> bool:
    return all(
        other.environment == needs.environment and not other.classes & needs.classes for other in _running[:]
    )


end_turn = _running.remove
