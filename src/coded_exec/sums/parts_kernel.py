"""The worker's half of a sum: it holds some parts, and calls the user's function on each."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..backend.primitives import (
    ObjectRef,
    fetch,
)
from ..buffers import Array, BufferList
from ..channel.frames import RunFrame
from ..engine.kernel import StopCheck, Work
from ..shipping import values
from ..shipping.exceptions import add_note
from ..shipping.functions import SerializedFunction

T = TypeVar("T")
_READ_ONLY = "A part and the arguments are read-only, so that the copies of a part cannot drift apart. Write to a copy."


@dataclass(frozen=True)
class FunctionRecipe:
    """A sum's function, which the workers hold under a key of its own."""

    serialized: SerializedFunction

    def build(self) -> SerializedFunction:
        """It stays pickled until a task needs it. Opening it may change the directory under a running function."""
        return self.serialized


@dataclass(frozen=True)
class PartsRecipe:
    numbers: Sequence[int]  # of the parts that this worker holds
    references: list[ObjectRef]
    load: SerializedFunction | None

    def build(self) -> "PartsKernel":
        parts = [_frozen(part) for part in fetch(self.references)]
        if self.load:
            load = _opened(self.load)
            parts = [
                _frozen(_call(load, part, (), number))
                for number, part in zip(self.numbers, parts, strict=True)
            ]
        return PartsKernel(self.numbers, parts)


# Opening a function also puts the driver's folder, environment and modules in force. Only the latest is cached, so
# that a function which comes back has its own put in force again.
@functools.lru_cache(1)
def _opened(serialized: SerializedFunction) -> Callable[..., object]:
    return serialized.open()


def _frozen(part: T) -> T:
    """Makes the arrays in a part read-only, in place."""
    if isinstance(part, np.ndarray):
        part.flags.writeable = False
    elif isinstance(part, tuple | list | dict):
        for entry in part.values() if isinstance(part, dict) else part:
            _frozen(entry)
    elif (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(part):
        _frozen(vars(part))
    return part


def _lent(part: Any) -> Any:
    """A shallow copy for one call. A frame or a container would otherwise keep whatever the call adds to it."""
    kind = type(part)
    if kind is np.ndarray:
        return part
    if kind is tuple or kind is list:
        return kind(map(_lent, part))
    if kind is dict:
        return {key: _lent(entry) for key, entry in part.items()}
    is_pandas = kind.__module__.partition(".")[0] == "pandas" and hasattr(part, "iloc")
    return part.copy(deep=False) if is_pandas else part


def _call(function: Callable[..., object], part: object, arguments: Sequence[object], number: int) -> object:
    try:
        return function(part if type(part) is np.ndarray else _lent(part), *arguments)
    except BaseException as error:
        if type(error) is ValueError and "read-only" in str(error):
            error.args = (f"{error}. {_READ_ONLY}",)
        add_note(error, f"This came from part {number}.")
        raise


@dataclass(frozen=True)
class PartsKernel:
    numbers: Sequence[int]
    parts: Sequence[object]

    def at_once(self, run: RunFrame, argument: Array) -> None:
        return None

    def start(self, run: RunFrame, argument: Array, stopped: StopCheck, held: Mapping[int, Any]) -> Work:
        # The function comes through Ray, which is slower than the channel, so its first task may have to wait for it.
        while (serialized := held.get(run.function)) is None and not stopped(0.0005):
            pass
        if run.slot >= 0:  # the shared memory will be written again, and the function may keep its argument
            argument = argument.copy()
        argument.flags.writeable = False
        adding, arguments = values.unpack(argument)
        return _PartsWork(self, serialized and _opened(serialized), arguments, adding)


class _PartsWork:
    """Each reply of a sum is its total from the task's first part on. Each reply of a map is its new results."""

    def __init__(
        self,
        kernel: PartsKernel,
        function: Callable[..., object] | None,
        arguments: Sequence[object],
        adding: bool,
    ) -> None:
        self._kernel, self._function, self._arguments, self._adding = kernel, function, arguments, adding
        self._flat = {tuple, list, dict}.isdisjoint(map(type, arguments))  # so that calls need no copies
        self._total: object = None
        self._results: list[Array] = []

    def add(self, place: int) -> bool:
        if self._function is None:  # the task was stopped before its function came
            return False
        number = self._kernel.numbers[place]
        arguments = self._arguments if self._flat else _lent(self._arguments)
        value = _call(self._function, self._kernel.parts[place], arguments, number)
        if self._adding:  # the function may return the same buffer each time, so the first result is copied
            self._total = values.accumulate(self._total, value, number, copy=True)
            return True
        try:
            self._results.append(values.pack(value))
        except (TypeError, ValueError) as error:
            raise type(error)(f"the result of part {number} cannot return: {error}.") from None
        return True

    def take(self) -> BufferList:
        results, self._results = self._results, []
        return values.pack_buffers(self._total if self._adding else results)
