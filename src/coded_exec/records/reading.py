"""Reads a log, whole or as it grows."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import msgspec

from ..errors import CodedExecError
from .events import Event
from .lines import BULKY_FIELDS, LATEST_VERSION, EventLine, Line, StatusLine, UnfinishedLine, digest_if_bulky
from .record import VERSION, Record

MAX_LINE_BYTES = 2**30  # bytes. A longer line is refused, so that a wrong file cannot fill the memory.
UNFINISHED = "the log ends before this call did: it is still running, or its driver was killed"


def read_log(path: str | os.PathLike[str]) -> list[Record]:
    """The jobs' records in a log, in order. A line torn by a crash or a full disk is skipped with a warning."""
    return read_whole(path)[0]


def read_events(path: str | os.PathLike[str]) -> list[Event]:
    """The events in a log, in order."""
    with open(path, "rb") as file:
        return [entry for entry in LogReader(file, os.fspath(path)).entries() if isinstance(entry, Event)]


def read_whole(path: str | os.PathLike[str]) -> tuple[list[Record], list[Event]]:
    """The records end with those of the calls that the log's last line left unfinished."""
    with open(path, "rb") as file:
        entries = list((reader := LogReader(file, os.fspath(path))).entries())
    records = [entry for entry in entries if isinstance(entry, Record)]
    return records + reader.unfinished(), [entry for entry in entries if isinstance(entry, Event)]


class LogReader:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name, self._number = file, name, 0
        self._bulky: dict[str, object] = {}  # by digest
        self._unfinished: dict[tuple[str, int], list[Record]] = {}  # by run and number

    def entries(self, growing: bool = False) -> Iterator[Record | Event | StatusLine]:
        """Those that it has not given yet. In a `growing` file, a last line with no end is left for the next call."""
        while line := self._file.readline(MAX_LINE_BYTES):
            where = f"{self._name}, line {self._number + 1}"
            if len(line) == MAX_LINE_BYTES:
                raise ValueError(
                    f"{where} is longer than the limit of 1 GiB, so this is not a coded-exec log"
                )
            if growing and not line.endswith(b"\n"):
                self._file.seek(-len(line), os.SEEK_CUR)
                return
            self._number += 1
            match entry := self._parse(line.removeprefix(b"\xef\xbb\xbf").strip(), where):
                case EventLine(event):
                    yield event
                case UnfinishedLine(run, number, None):
                    self._unfinished.pop((run, number), None)
                case UnfinishedLine(run, number, Record() as record):
                    self._unfinished.setdefault((run, number), []).append(record)
                case Record() | StatusLine():
                    yield entry

    def unfinished(self) -> list[Record]:
        return [_joined(pieces) for pieces in self._unfinished.values()]

    def _parse(self, line: bytes, where: str) -> Record | Line | None:
        if not line:
            return None
        try:
            fields = msgspec.json.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if not b'{"version":'.startswith(line[:11]):
                raise ValueError(f"{where} is not JSON. Give a file written by log= or --log.") from None
            warnings.warn(f"{where} is torn, as by a crash or a full disk, and was skipped", stacklevel=1)
            return None
        if not isinstance(fields, dict) or not isinstance(fields.get("version"), int):
            raise ValueError(f"{where} is not a coded-exec record. Give a file written by log= or --log.")
        if fields["version"] not in (VERSION, LATEST_VERSION):
            raise CodedExecError(
                f"{where} has format version {fields['version']}, and this release reads versions {VERSION} and "
                f"{LATEST_VERSION}. Upgrade coded-exec."
            )
        try:
            if fields["version"] == VERSION:
                return self._record(fields, where)
            inner = fields.get("record") and self._record(fields["record"], where)
            entry: Line = msgspec.convert(fields | {"record": None}, Line)
        except msgspec.ValidationError as error:
            raise ValueError(f"{where} is not a valid record: {error}") from None
        return (
            msgspec.structs.replace(entry, record=inner)
            if inner and isinstance(entry, UnfinishedLine)
            else entry
        )

    def _record(self, fields: Any, where: str) -> Record:
        shared: dict[str, Any] = {}
        for field in BULKY_FIELDS if isinstance(fields, dict) else ():
            value = fields.get(field)
            if isinstance(value, dict) and isinstance(value.get("same_as"), str):
                if value["same_as"] not in self._bulky:
                    raise ValueError(
                        f"{where} takes its {field} from an earlier line that is gone or was changed. "
                        "Read the whole log, as it was written."
                    )
                shared[field], fields[field] = self._bulky[value["same_as"]], None
            elif digest := digest_if_bulky(msgspec.json.encode(value)):
                self._bulky[digest] = value
        record = msgspec.convert(fields, Record)
        if min(record.n, record.k + (record.kind == "map"), record.chunks) < 1:  # a map's k may be 0
            raise ValueError(f"{where} is not a valid record: n, k and chunks must be at least 1")
        return replace(record, **shared) if shared else record


def _joined(pieces: list[Record]) -> Record:
    """One record from the pieces of an unfinished call, each of which counts its times from its own `arrived`."""
    began, last = min(piece.arrived for piece in pieces), pieces[-1]
    attempts = tuple(
        msgspec.structs.replace(
            each, start=each.start + piece.arrived - began, end=each.end + piece.arrived - began
        )
        for piece in pieces
        for each in piece.attempts
    )
    return replace(
        last,
        arrived=began,
        elapsed=last.arrived + last.elapsed - began,
        outcome="cancelled",
        error=UNFINISHED,
        used=tuple(sorted({worker for piece in pieces for worker in piece.used})),
        attempts=attempts,
    )
