"""How an exception returns from a worker, with its class, its text and its attributes."""

import contextlib
import pickle
import reprlib
import traceback
from collections.abc import Iterator
from typing import Any

from ..errors import CodedExecError
from . import pickling

_SHARED = (
    f"Arrays over {pickling.SHARED // 10**6} MB are shared between processes, and so are read-only. "
    "Write to a copy, or to a copy of the part that you need."
)


class _ExceptionPickler(pickling.Pickler):
    def __init__(self, error: BaseException | None = None, reduced: Any = None) -> None:
        super().__init__(reply=True)
        self._error, self._reduced = error, reduced

    def reducer_override(self, value: Any) -> Any:
        if value is self._error:
            return self._reduced
        reduced = super().reducer_override(value)
        return NotImplemented if self.references and self.references.pop() else reduced  # only bytes return


def pack_exception(error: BaseException) -> bytes:
    """Never fails. An attribute that cannot be pickled is replaced by its `repr`."""
    if pickling.has_shared and type(error) is ValueError and "read-only" in str(error):
        error.args = (f"{error}. {_SHARED}",)
    below_caller = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
    trace, text = "".join(traceback.format_exception(type(error), error, below_caller)), _text(error)
    best = b""
    with contextlib.suppress(Exception):
        for pickler in _ways(error):
            with contextlib.suppress(Exception):
                data = pickler.dumps(error)
                if type(copy := pickle.loads(data)) is type(error):
                    if _text(copy) == text and vars(copy).keys() >= vars(error).keys():
                        best = data
                        break
                    best = best or data  # its text may hold an address
    return pickle.dumps((best, f"{type(error).__name__}: {text}", trace.rstrip()))


def unpack_exception(data: bytes, where: str = "a worker") -> BaseException:
    """The exception, with the worker's traceback as a note."""
    pickled, summary, trace = pickle.loads(data)
    try:
        error = pickle.loads(pickled)
    except Exception:  # its class may exist only on the worker
        error = CodedExecError(summary)
    add_note(error, f"On {where}:\n{trace}")
    return error


def add_note(error: BaseException, note: str) -> None:
    """Unlike the method, this works on a frozen dataclass."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def _ways(error: BaseException) -> Iterator[_ExceptionPickler]:
    """By the class's own way, then without its `__init__`, then also without what cannot travel."""
    yield _ExceptionPickler()
    make, (kind, base, given), attributes, *rest = reduced = pickling.reduce_exception(error)
    yield _ExceptionPickler(error, reduced)
    attributes = {name: _portable(value) for name, value in attributes.items()}
    attributes["args"] = tuple(map(_portable, error.args))
    if isinstance(error, BaseExceptionGroup):
        given = error.message, [unpack_exception(pack_exception(inner)) for inner in error.exceptions]
    yield _ExceptionPickler(error, (make, (kind, base, tuple(map(_portable, given))), attributes, *rest))


def _portable(value: Any) -> Any:
    try:
        pickle.loads(_ExceptionPickler().dumps(value))
    except Exception:
        with contextlib.suppress(Exception):
            return repr(value)
        return reprlib.repr(value)
    return value


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<no text>"
