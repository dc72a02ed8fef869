"""The kernel of scattered data: a user's function over the parts that this worker holds."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend.primitives import (
    fetch,
)
from ..buffers import Array, BufferList
from ..channel.frames import RunFrame
from ..engine.kernel import StopCheck, Work
from ..shipping import values
from ..shipping.exceptions import add_note
from ..shipping.functions import SerializedFunction

GRAM_BLOCK = 1 << 18  # bytes of rows that stay in the cache between their two products
_READ_ONLY = "A part and the arguments are read-only, so that the copies of a part cannot drift apart. Write to a copy."


@dataclass(frozen=True)
class FunctionRecipe:
    serialized: SerializedFunction

    def build(self) -> SerializedFunction:
        """It is opened on the serving thread, since that may change the directory and reload modules."""
        return self.serialized


@dataclass(frozen=True)
class PartsRecipe:
    numbers: Sequence[int]
    references: list[Any]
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


# Functions of the main script share their globals, so only the latest opened is sound.
@functools.lru_cache(1)
def _opened(serialized: SerializedFunction) -> Callable[..., Any]:
    return serialized.open()


def _frozen(part: Any) -> Any:
    if isinstance(part, np.ndarray):
        part.flags.writeable = False
    elif isinstance(part, tuple | list | dict):
        for entry in part.values() if isinstance(part, dict) else part:
            _frozen(entry)
    elif (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(part):
        _frozen(vars(part))
    return part


def _lent(part: Any) -> Any:
    """What a call gets. A frame or a container would otherwise keep the columns or entries that a call adds."""
    kind = type(part)
    if kind is np.ndarray:
        return part
    if kind is tuple or kind is list:
        return kind(map(_lent, part))
    if kind is dict:
        return {key: _lent(entry) for key, entry in part.items()}
    return (
        part.copy(deep=False)
        if kind.__module__.partition(".")[0] == "pandas" and hasattr(part, "iloc")
        else part
    )


def _call(function: Callable[..., Any], part: Any, arguments: Sequence[Any], number: int) -> Any:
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
    parts: Sequence[Any]

    def at_once(self, run: RunFrame, argument: Array) -> None:
        return None

    def start(self, run: RunFrame, argument: Array, stopped: StopCheck, held: Mapping[int, Any]) -> Work:
        # The function comes through Ray, which is slower than the channel.
        while (serialized := held.get(run.function)) is None and not stopped(0.0005):
            pass
        if run.slot >= 0:  # a function may keep its argument, and the slot will be written again
            argument = argument.copy()
        argument.flags.writeable = False
        adding, arguments = values.unpack(argument)
        return _PartsWork(self, serialized and _opened(serialized), arguments, adding)


class _PartsWork:
    """A sum replies with its total from the task's first part on. A map replies with the results since its last."""

    def __init__(self, kernel: PartsKernel, function: Any, arguments: Sequence[Any], adding: bool) -> None:
        self._kernel, self._function, self._arguments, self._adding = kernel, function, arguments, adding
        self._flat = {tuple, list, dict}.isdisjoint(map(type, arguments))
        self._total: Any = None
        self._results: list[Array] = []

    def add(self, place: int) -> bool:
        if self._function is None:
            return False
        number = self._kernel.numbers[place]
        value = _call(
            self._function,
            self._kernel.parts[place],
            self._arguments if self._flat else _lent(self._arguments),
            number,
        )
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
        return values.lay_out(self._total if self._adding else results)


def describe(part: Any) -> tuple[int, bool, list[Any] | None]:
    """For `gram`: a part's number of columns, whether it is complex, and a frame's labels."""
    rows = _rows(part)
    labels = None
    with contextlib.suppress(AttributeError, TypeError):
        labels = values.unpack(values.pack(part.columns.tolist()))
    return rows.shape[1], rows.dtype.kind == "c", labels


def _rows(part: Any) -> Any:
    rows = part
    if hasattr(part, "iloc"):
        rows = part.to_numpy()
        if rows.dtype == object:  # as with booleans beside numbers
            from ..data.inputs import check_matrix

            rows = check_matrix(part) if len(part) else np.empty(part.shape)
    plain = type(rows) in (np.ndarray, np.memmap) or hasattr(rows, "tocsr")
    if not plain or rows.ndim != 2 or rows.dtype.kind not in "biufc":
        found = (
            f"{type(part).__name__} of shape {part.shape}" if hasattr(part, "shape") else type(part).__name__
        )
        raise TypeError(
            f"gram needs parts that are matrices of numbers, not a {found}. Scatter the matrix alone."
        )
    return rows


def gram(part: Any, x: Array) -> Array:
    """AᴴA·x, as the conjugate of Aᵀ·conj(A·x), so that A is neither conjugated nor transposed in memory."""
    rows = _rows(part)
    if not isinstance(rows, np.ndarray):
        return (rows.T @ (rows @ x).conj()).conj()
    total = np.zeros(x.shape, np.result_type(rows.dtype, x.dtype))
    step = max(GRAM_BLOCK // max(rows[:1].nbytes, 1), min(2 * x[:1].size, 128))
    for start in range(0, len(rows), step):
        block = rows[start : start + step].astype(total.dtype, copy=False)
        total += block.T.dot(block.dot(x).conj())
    return total.conj()
