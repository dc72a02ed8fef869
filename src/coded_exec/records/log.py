"""Writes records to a JSON Lines log, and reads them back. docs/log.md states the format."""

import contextlib
import hashlib
import logging
import os
import secrets
import threading
import warnings
from collections import deque
from dataclasses import replace
from typing import Any

import msgspec

from ..errors import CodedExecError
from .record import VERSION, Record

MAX_LINE_BYTES = 2**30  # bytes. A longer line is refused, so that a wrong file cannot fill the memory.
MAX_KEPT = 10_000  # records that a recorder holds in memory
MAX_KEPT_ATTEMPTS = (
    300_000  # in those records together. Each takes up to 230 bytes, and a sum may have one a part.
)
# A trace or a generator can be megabytes, so a writer writes such a value once, and after that only its digest.
_BULKY_FIELDS = ("stragglers", "generator")
_BULKY_BYTES = 2000
_ENCODER = msgspec.json.Encoder()


class Log:
    """Appends records to a file, each with one unbuffered write, so that a killed driver loses none."""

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
        self._digests: dict[
            str, tuple[object, str | None]
        ] = {}  # each bulky field's latest value, and its digest
        self._failing = False  # the last write failed, and the user has been warned
        self._torn = False  # the file ends in the middle of a line, so the next record must begin a new one
        with contextlib.suppress(OSError):  # empty, or not seekable
            self._file.seek(-1, os.SEEK_END)
            self._torn = self._file.read(1) != b"\n"

    def append(self, record: Record) -> None:
        """A write that fails costs the record and a warning, never the job's result."""
        with self._lock:
            digests: dict[str, str] = {}
            known: dict[str, Any] = {}
            if record.stragglers or record.generator:
                digests = {
                    field: digest for field in _BULKY_FIELDS if (digest := self._digest(record, field))
                }
                known = {f: {"same_as": d} for f, d in digests.items() if d in self._written}
            line = b"\n" * self._torn + _encode(replace(record, **known) if known else record) + b"\n"
            written = 0
            try:
                while written < len(line):
                    written += self._file.write(line[written:])
            except OSError as error:
                if written:
                    self._torn = line[written - 1] != ord("\n")
                if not self._failing:
                    self._failing = True
                    _warn(
                        f"cannot write to the log {self._path}: {error.strerror}. Jobs go on, but their records "
                        "are not stored until there is room again."
                    )
            else:
                self._torn = self._failing = False
                self._written.update(digests.values())

    def _digest(self, record: Record, field: str) -> str | None:
        value = getattr(record, field)
        if field not in self._digests or self._digests[field][0] is not value:
            self._digests[field] = value, _digest_if_bulky(_encode(value))
        return self._digests[field][1]

    def close(self) -> None:
        with self._lock:
            self._file.close()


class Recorder:
    """Where the records of one cluster or executor go: the latest stay in memory, and all go to its log."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.run = secrets.token_hex(4)  # tells this run's records from others in the same file
        self.records: deque[Record] = deque()
        self._attempts = 0  # in `records`
        self._lock = threading.Lock()  # for writers. A reader takes `records.copy()`, which is atomic.
        self._log = None if path is None else Log(path)

    def write(self, record: Record) -> None:
        """For any thread. It never raises, since no fault in logging may cost a result."""
        records = self.records
        with self._lock:
            self._attempts += len(record.attempts)
            while records and (len(records) >= MAX_KEPT or self._attempts > MAX_KEPT_ATTEMPTS):
                self._attempts -= len(records.popleft().attempts)
            records.append(record)
        if self._log:
            try:
                self._log.append(record)
            except Exception as error:
                _warn(f"a record could not be logged: {error!r}. The job itself is not affected.")

    def close(self) -> None:
        if self._log:
            self._log.close()


def _warn(message: str) -> None:
    try:
        warnings.warn(message, stacklevel=3)
    except Warning:  # warnings have been made errors
        logging.getLogger("coded_exec").warning(message)


def _encode(value: object) -> bytes:
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:
        return _ENCODER.encode(_escaped(msgspec.to_builtins(value)))


def _escaped(value: object) -> object:
    """JSON has no place for the lone surrogates in which Python keeps a file name's undecodable bytes."""
    if isinstance(value, dict):
        return {_escaped(key): _escaped(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(entry) for entry in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _digest_if_bulky(text: bytes) -> str | None:
    return hashlib.sha256(text).hexdigest()[:16] if len(text) > _BULKY_BYTES else None


def read_log(path: str | os.PathLike[str]) -> list[Record]:
    """The records of a log, in order. A line torn by a crash or a full disk is skipped with a warning."""
    records: list[Record] = []
    bulky: dict[str, object] = {}  # by digest
    with open(path, "rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            where = f"{os.fspath(path)}, line {number}"
            if len(line) == MAX_LINE_BYTES:
                raise ValueError(
                    f"{where} is longer than the limit of 1 GiB, so this is not a coded-exec log"
                )
            line = line.removeprefix(b"\xef\xbb\xbf").strip()
            if not line:
                continue
            try:
                fields = msgspec.json.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                if not b'{"version":'.startswith(line[:11]):
                    raise ValueError(f"{where} is not JSON. Give a file written by log= or --log.") from None
                warnings.warn(f"{where} is torn, as by a crash or a full disk, and was skipped", stacklevel=2)
            else:
                records.append(_record(fields, bulky, where))
    return records


def _record(fields: object, bulky: dict[str, Any], where: str) -> Record:
    if not isinstance(fields, dict) or not isinstance(fields.get("version"), int):
        raise ValueError(f"{where} is not a coded-exec record. Give a file written by log= or --log.")
    if fields["version"] != VERSION:
        raise CodedExecError(
            f"{where} has format version {fields['version']}, and this release reads version {VERSION}. "
            "Upgrade coded-exec."
        )
    shared = {}
    for field in _BULKY_FIELDS:
        value = fields.get(field)
        if isinstance(value, dict) and isinstance(value.get("same_as"), str):
            if value["same_as"] not in bulky:
                raise ValueError(
                    f"{where} takes its {field} from an earlier line that is gone or was changed. "
                    "Read the whole log, as it was written."
                )
            shared[field], fields[field] = bulky[value["same_as"]], None
        elif digest := _digest_if_bulky(msgspec.json.encode(value)):
            bulky[digest] = value
    try:
        record = msgspec.convert(fields, Record)
    except msgspec.ValidationError as error:
        raise ValueError(f"{where} is not a valid record: {error}") from None
    if min(record.n, record.k + (record.kind == "map"), record.chunks) < 1:  # a map's k may be 0
        raise ValueError(f"{where} is not a valid record: n, k and chunks must be at least 1")
    return replace(record, **shared) if shared else record
