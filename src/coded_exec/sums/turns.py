"""Keeps a worker's two threads from changing what the other's function sees.

A sum runs on the serving thread and a `load` on one of Ray's, so they may overlap. But the working directory, the
environment, the modules and a class's members belong to the whole process. So two calls run together only if they
agree on all of those. Otherwise the one that came second waits.
"""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..shipping.functions import SerializedFunction
from ..shipping.namespaces import token_of

STOP_CHECK_SECONDS = 0.005  # between two looks for a stop, while a sum waits

_changed = threading.Condition(threading.Lock())
_running: list["Needs"] = []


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
    with _changed:
        while _running and any(
            other.environment != needs.environment or other.classes & needs.classes for other in _running
        ):
            _changed.wait(STOP_CHECK_SECONDS if stopped else None)
            if stopped and stopped(0):
                return False
        _running.append(needs)
    return True


def end_turn(needs: Needs) -> None:
    with _changed:
        _running.remove(needs)
        _changed.notify_all()
