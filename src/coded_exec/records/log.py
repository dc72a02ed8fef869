"""Writes a log, which is JSON Lines. docs/log.md states the format."""

import contextlib
import logging
import os
import threading
import time
import warnings
from dataclasses import replace
from typing import Any

import msgspec

from .events import Event
from .lines import BULKY_FIELDS, LATEST_VERSION, EventLine, Line, StatusLine, UnfinishedLine, digest_if_bulky
from .record import Record
from .status import Status

_ENCODER = msgspec.json.Encoder()


class Log:
    """Appends lines to a file, each with one unbuffered write, so that a killed driver loses none.

    It is for any thread. A write that fails costs the line and a warning, never a job's result.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        try:
            self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ValueError(
                f"cannot write the log {self._path}: {error.strerror}. Choose another path."
            ) from None
        self._lock = threading.Lock()
        self._written: set[str] = set()  # the digests of the bulky values that are in the file
        # Each bulky field's latest value, and its digest.
        self._digests: dict[str, tuple[object, str | None]] = {}
        self._failing = False  # the last write failed, and the user has been warned
        self._torn = False  # the file ends in the middle of a line, so the next record must begin a new one
        with contextlib.suppress(OSError):  # empty, or not seekable
            self._file.seek(-1, os.SEEK_END)
            self._torn = self._file.read(1) != b"\n"

    def append(self, record: Record, completes: int | None = None, unfinished: int | None = None) -> None:
        """Writes a job's record. One that is `unfinished` has a number, which its whole record later `completes`."""
        with self._lock:
            digests: dict[str, str] = {}
            if record.stragglers or record.generator:
                digests = {field: digest for field in BULKY_FIELDS if (digest := self._digest(record, field))}
                known: dict[str, Any] = {f: {"same_as": d} for f, d in digests.items() if d in self._written}
                record = replace(record, **known) if known else record
            if unfinished is not None:
                text = _encode_line(UnfinishedLine(record.run, unfinished, record))
            elif completes is not None:
                text = _encode(record) + b"\n" + _encode_line(UnfinishedLine(record.run, completes, None))
            else:
                text = _encode(record)
            if self._write(text) and digests:
                self._written.update(digests.values())

    def append_event(self, event: Event) -> None:
        with self._lock:
            self._write(_encode_line(EventLine(event)))

    def append_status(self, run: str, status: Status, closed: bool) -> None:
        with self._lock:
            self._write(_encode_line(StatusLine(run, time.time(), closed, status)))

    def _write(self, text: bytes) -> bool:
        line, written = b"\n" * self._torn + text + b"\n", 0
        try:
            while written < len(line) and not self._file.closed:
                written += self._file.write(line[written:])
        except OSError as error:
            if written:
                self._torn = line[written - 1] != ord("\n")
            if not self._failing:
                self._failing = True
                warn_of_logging(
                    f"cannot write to the log {self._path}: {error.strerror}. Jobs go on, but their records "
                    "are not stored until there is room again."
                )
            return False
        self._torn = self._failing = False
        return True

    def _digest(self, record: Record, field: str) -> str | None:
        value = getattr(record, field)
        if field not in self._digests or self._digests[field][0] is not value:
            self._digests[field] = value, digest_if_bulky(_encode(value))
        return self._digests[field][1]

    def close(self) -> None:
        with self._lock:
            self._file.close()


def warn_of_logging(message: str) -> None:
    try:
        warnings.warn(message, stacklevel=3)
    except Warning:  # warnings have been made errors
        logging.getLogger("coded_exec").warning(message)


def _encode(value: object) -> bytes:
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:
        return _ENCODER.encode(_escaped(msgspec.to_builtins(value)))


def _encode_line(line: Line) -> bytes:
    """The version comes first, which is how a reader knows a torn line of ours."""
    return b'{"version":%d,' % LATEST_VERSION + _encode(line)[1:]


def _escaped(value: object) -> object:
    """JSON has no place for the lone surrogates in which Python keeps a file name's undecodable bytes."""
    if isinstance(value, dict):
        return {_escaped(key): _escaped(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(entry) for entry in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
