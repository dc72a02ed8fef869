"""The checkpoint's file: an SQLite database with a row for each result. docs/long-runs.md states the format.

A commit for each result would be a hundred times slower than the calls, so a thread commits them in batches. SQLite's
rollback journal makes each batch all or nothing, and unlike its write-ahead log it works on a network file system.
"""

import contextlib
import itertools
import logging
import os
import sqlite3
import stat
import threading
from collections.abc import Iterator, Sequence, Sized
from typing import TypeVar

from ..errors import CodedExecError

APPLICATION_ID = int.from_bytes(b"CdEx")  # SQLite's mark of whose file this is
FORMAT_VERSION = 1
COMMIT_SECONDS = 0.4  # between commits, so that a kill loses less than a second's results
MAX_PENDING_BYTES = 2**26  # With more than this unwritten, results wait for the disk.
MAX_RESULT_BYTES = 999_000_000  # SQLite's limit for a row, less the key
ROWS_PER_STATEMENT = 256  # Each step of a statement gives up the GIL, so one statement takes many rows.
# Keys are digests, and so lie all over the file. SQLite's usual 2 MB of cache would miss most of them.
_CACHE = "PRAGMA cache_size = -8000"

Row = tuple[bytes, bytes, bytes]  # a key, the digest of the code that made the result, and its pickle
T = TypeVar("T")

_open: dict[tuple[int, int], "Database"] = {}  # by device and inode
_opening = threading.RLock()


@contextlib.contextmanager
def opened(path: str) -> Iterator["Database"]:
    """The file's one `Database` in this process, which is closed with the last block that uses it."""
    with _opening:
        try:
            identity = _checked_file(path)
        except OSError as error:
            raise ValueError(
                f"cannot open the checkpoint {path}: {error.strerror}. Choose another path."
            ) from None
        if identity not in _open:
            _open[identity] = Database(path)
        database = _open[identity]
        database.users += 1
    try:
        yield database
    finally:
        with _opening:
            database.users -= 1
            database.commit() if database.users else _open.pop(identity).close()


def _checked_file(path: str) -> tuple[int, int]:
    """Makes the file if there is none. It opens no other, since closing any descriptor of a file drops our lock."""
    with contextlib.suppress(FileExistsError):
        os.close(os.open(os.path.realpath(path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"the checkpoint {path} is not a file. Give a file's path, such as results.db.")
    # SQLite copies what it finds in the other two into the database.
    for file in path, f"{os.path.realpath(path)}-journal", f"{os.path.realpath(path)}-wal":
        with contextlib.suppress(FileNotFoundError):
            if (found := os.stat(file)).st_uid != os.geteuid() or (found.st_size and found.st_mode & 0o022):
                raise CodedExecError(
                    f"another user may have written {file}, and opening a checkpoint runs the pickles in it. If you "
                    "trust it, make it yours alone with `chown` and `chmod 600`. Otherwise choose another path."
                )
    if not status.st_size:
        os.chmod(path, 0o600)
    return status.st_dev, status.st_ino


class Database:
    """For any thread. A fault after opening gives one warning and no error, since it must not cost the run."""

    def __init__(self, path: str) -> None:
        self.path, self.users = path, 0
        self._file = _connect(path)
        # How many calls with each digest this run has made. A million would not fit in memory, so this is a file too.
        self._counts = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._counts.executescript(
            f"PRAGMA journal_mode = OFF; {_CACHE}; BEGIN;"
            "CREATE TABLE counts (digest BLOB PRIMARY KEY, calls INTEGER) WITHOUT ROWID;"
        )
        self._counting, self._using_file = threading.Lock(), threading.Lock()  # one for each connection
        self._can_count = True
        # This run's own results have other keys than its later calls, so a file that began empty need not be read.
        self._began_empty = not self._file.execute("SELECT 1 FROM results LIMIT 1").fetchone()
        self._pending: list[Row] = []
        self._pending_bytes = 0
        self._warned = False
        self._closed = threading.Event()
        threading.Thread(target=self._commit_often, name="coded-exec checkpoint", daemon=True).start()

    def keys(self, digests: Sequence[bytes]) -> list[bytes] | None:
        """Counts these calls, and gives each its digest followed by the number of equal calls before it."""
        keys = []
        with self._counting:
            try:
                for some in _batches(digests if self._can_count else ()):
                    query = f"SELECT digest, calls FROM counts WHERE digest IN ({_marks(some, '?')})"
                    counts = dict(self._counts.execute(query, some))
                    for digest in some:
                        counts[digest] = (before := counts.get(digest, 0)) + 1
                        keys.append(b"%b%d" % (digest, before))
                    statement = f"REPLACE INTO counts VALUES {_marks(counts, '(?,?)')}"
                    self._counts.execute(statement, [*itertools.chain(*counts.items())])
            except sqlite3.Error as error:
                self._can_count = False
                self._warn(
                    f"calls cannot be counted in the temporary folder ({error}), so no more are stored in"
                )
            return keys if self._can_count else None

    def find(self, keys: Sequence[bytes]) -> dict[bytes, Row]:
        found: dict[bytes, Row] = {}
        if not self._began_empty:
            with self._using_file:
                try:
                    for some in _batches(sorted(keys)):
                        query = f"SELECT key, code, value FROM results WHERE key IN ({_marks(some, '?')})"
                        found |= {row[0]: row for row in self._file.execute(query, some)}
                except sqlite3.Error as error:
                    self._warn(f"results are computed again, since they cannot be read ({error}) from")
        return found

    def add(self, rows: Sequence[Row]) -> None:
        self._pending += rows
        self._pending_bytes += sum([len(row[2]) for row in rows])
        if self._pending_bytes > MAX_PENDING_BYTES:
            self.commit()

    def commit(self) -> None:
        with self._using_file:
            # Other threads only append, so this takes exactly the rows that it removes.
            rows, self._pending_bytes = self._pending[:], 0
            del self._pending[: len(rows)]
            try:
                if rows:
                    with self._file:
                        for some in _batches(sorted(rows)):
                            statement = f"REPLACE INTO results VALUES {_marks(some, '(?,?,?)')}"
                            self._file.execute(statement, [*itertools.chain(*some)])
            except sqlite3.Error as error:
                self._warn(f"the run goes on, but results cannot be written ({error}) to")

    def close(self) -> None:
        self._closed.set()
        self.commit()
        with self._using_file, self._counting:
            self._file.close()
            self._counts.close()

    def _commit_often(self) -> None:
        while not self._closed.wait(COMMIT_SECONDS):
            self.commit()

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            logging.getLogger("coded_exec").warning(f"{problem} the checkpoint {self.path}. Check its disk.")


def _connect(path: str) -> sqlite3.Connection:
    """Opens the file, and keeps its lock until it is closed or this process ends."""
    foreign = CodedExecError(
        f"{path} is not a coded-exec checkpoint. It was left as it is: choose another path."
    )
    with contextlib.ExitStack() as undo:
        try:
            file = sqlite3.connect(path, timeout=0, check_same_thread=False)
            undo.callback(file.close)
            file.executescript(
                f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA trusted_schema = OFF; {_CACHE}; BEGIN EXCLUSIVE;"
            )
            (owner,), (version,), tables = (
                file.execute(query).fetchone()
                for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT 1 FROM sqlite_master")
            )
            if not (owner or version or tables):
                file.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                file.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                file.execute(
                    "CREATE TABLE results (key BLOB PRIMARY KEY, code BLOB NOT NULL, value BLOB NOT NULL)"
                )
            elif owner != APPLICATION_ID:
                raise foreign
            elif version != FORMAT_VERSION:
                raise CodedExecError(
                    f"the checkpoint {path} has format version {version}, and this release reads version "
                    f"{FORMAT_VERSION}. Upgrade coded-exec."
                )
            file.execute("SELECT key, code, value FROM results LIMIT 0")
            file.execute("SELECT 1 FROM results LIMIT 1").fetchall()
            file.commit()
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise foreign from None
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise CodedExecError(
                    f"another program is using the checkpoint {path}. Wait for it to end, or choose another path."
                ) from None
            raise CodedExecError(
                f"cannot open the checkpoint {path}: {error}. Check its disk, or choose another path."
            ) from None
        undo.pop_all()
    return file


def _batches(rows: Sequence[T]) -> Iterator[Sequence[T]]:
    return (rows[first : first + ROWS_PER_STATEMENT] for first in range(0, len(rows), ROWS_PER_STATEMENT))


def _marks(rows: Sized, mark: str) -> str:
    return ",".join([mark] * len(rows))
