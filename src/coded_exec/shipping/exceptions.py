"""Brings an exception back from a worker with its class, text and attributes, as far as they can be pickled."""

import contextlib
import pickle
import reprlib
import traceback
from collections.abc import Iterator
from typing import Any

from ..errors import CodedExecError
from . import pickling

_READ_ONLY_HINT = (
    f"Arrays over {pickling.SHARED_ARRAY_BYTES // 10**6} MB are shared between processes, and so are read-only. "
    "Write to a copy, or to a copy of the part that you need."
)


class _ExceptionPickler(pickling.Pickler[None]):
    """If `error` is given, that one object is pickled as `reduced` says, whatever its class would do."""

    def __init__(self, error: BaseException | None = None, reduced: object = None) -> None:
        super().__init__(reply=True, references=False)
        self._error, self._reduced = error, reduced

    def reducer_override(self, value: object) -> Any:
        return self._reduced if value is self._error else super().reducer_override(value)


def pack_exception(error: BaseException) -> bytes:
    """Pickles an exception with its traceback as text. It never fails.

    An attribute that cannot be pickled is replaced by its `repr`.
    """
    if pickling.has_shared_arrays and type(error) is ValueError and "read-only" in str(error):
        error.args = (f"{error}. {_READ_ONLY_HINT}",)
    # The first frame is our own, which caught the exception. Leave it out, unless it is the only one.
    below_caller = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
    trace, text = "".join(traceback.format_exception(type(error), error, below_caller)), _text(error)
    # Take the first pickle whose copy is faithful. Failing that, take the first that gives the right class, since
    # the text may differ only by an object's address.
    best = b""
    with contextlib.suppress(Exception):
        for pickler in _picklers(error):
            with contextlib.suppress(Exception):
                data = pickler.dumps(error)
                if type(copy := pickle.loads(data)) is type(error):
                    if _text(copy) == text and vars(copy).keys() >= vars(error).keys():
                        best = data
                        break
                    best = best or data
    return pickle.dumps((best, f"{type(error).__name__}: {text}", trace.rstrip()))


def unpack_exception(data: bytes, where: str = "a worker") -> BaseException:
    """Rebuilds a packed exception, with the worker's traceback as a note."""
    pickled, summary, trace = pickle.loads(data)
    try:
        error = pickle.loads(pickled)
    except Exception:  # It could not be pickled, or its class exists only on the worker.
        error = CodedExecError(summary)
    add_note(error, f"On {where}:\n{trace}")
    return error


def add_note(error: BaseException, note: str) -> None:
    """Unlike `BaseException.add_note`, this also works on an exception that is a frozen dataclass."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def _picklers(error: BaseException) -> Iterator[_ExceptionPickler]:
    """Yields three ways to pickle the exception, the most faithful first."""
    # The usual way, which respects a `__reduce__` of the class's own.
    yield _ExceptionPickler()
    # Rebuilt from its attributes, without any code of its class.
    make, (kind, base, given), attributes, *rest = reduced = pickling.reduce_exception(error)
    yield _ExceptionPickler(error, reduced)
    # The same, with whatever cannot be pickled replaced.
    attributes = {name: _sendable(value) for name, value in attributes.items()}
    attributes["args"] = tuple(map(_sendable, error.args))
    if isinstance(error, BaseExceptionGroup):
        given = error.message, [unpack_exception(pack_exception(inner)) for inner in error.exceptions]
    yield _ExceptionPickler(error, (make, (kind, base, tuple(map(_sendable, given))), attributes, *rest))


def _sendable(value: object) -> object:
    """The value if it survives pickling, or else its `repr`."""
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
