"""Reads measured task times from a table or a bare list of numbers. Columns are recognised by the words in their
names.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .tables import Table, read_table

# The seconds in each unit that a column's name may give.
_UNITS = {
    word: seconds
    for seconds, words in {
        1e-9: "ns nsec nanos nanosecond nanoseconds",
        1e-6: "us μs usec usecs micros microsecond microseconds",
        1e-3: "ms msec msecs millis millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "min mins minute minutes",
        3600.0: "h hr hrs hour hours",
    }.items()
    for word in words.split()
}
# The times are in the column whose name has a unit or a word for a duration, and no word for an instant.
_DURATION = {"duration", "durations", "elapsed", "latency", "runtime", "time", "times", "walltime"}
_INSTANT = {"start", "end", "begin", "finish", "launch", "submit", "arrival", "timestamp", "date", "at"}
# The names of the optional columns. Words in _FILLERS are ignored, so worker_id is as good as worker.
_ROLES = {
    "workers": {"worker", "executor"},
    "nodes": {"node", "host", "hostname", "machine"},
    "sizes": {"size"},
    "censored": {"censored"},
}
_FILLERS = {"id", "name", "task", "is"}
_TRUE, _FALSE = ("1", "1.0", "true", "t", "yes", "y"), ("0", "0.0", "false", "f", "no", "n")


@dataclass(frozen=True, eq=False)
class Trace:
    """Measured tasks, with an entry for each in every array. A censored task was stopped, so its time is a lower
    bound.
    """

    seconds: NDArray[np.float64]
    workers: NDArray[np.str_] | None = None
    nodes: NDArray[np.str_] | None = None
    sizes: NDArray[np.float64] | None = None
    censored: NDArray[np.bool_] | None = None


def read_trace(path: str | os.PathLike[str], column: str | None = None) -> Trace:
    """Read task times. `column` is the name of their column, or its position counted from 1."""
    table = read_table(Path(path))
    rows, columns = table.cells.shape
    if table.names is None and rows == 1 and column is None:  # It is a list on one line.
        table = Table(table.path, table.separator, None, table.cells.T, table.lines * columns)
    words = [_words(name) for name in table.names or [""] * table.cells.shape[1]]
    workers, nodes, sizes, censored = (_find_role(table, words, role) for role in _ROLES)
    times = _guess_column(table, words) if column is None else _named_column(table, words, column)
    return Trace(
        seconds=_amounts(table, times, "a time") * _unit(words[times]),
        workers=None if workers is None else table.labels(workers),
        nodes=None if nodes is None else table.labels(nodes),
        sizes=None if sizes is None else _amounts(table, sizes, "a size", positive=True),
        censored=None if censored is None else _flags(table, censored),
    )


def _words(name: str) -> list[str]:
    """`durationMs`, `DURATION_MS` and `Duration (ms)` all give the same words."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).casefold())


def _unit(words: list[str]) -> float:
    """Seconds in the unit that the name ends with. In `min_time` and `time_ms_min`, `min` is no unit."""
    units = [word for word in words if word in _UNITS and word not in ("min", "h")] or words[-1:]
    return _UNITS.get(units[-1], 1.0) if units else 1.0


def _find_role(table: Table, words: list[list[str]], role: str) -> int | None:
    """The first column that has this role and is not empty."""
    found = [
        j for j, name in enumerate(words) if len(rest := set(name) - _FILLERS) == 1 and rest <= _ROLES[role]
    ]
    if len(found) > 1 and role in ("sizes", "censored"):
        raise ValueError(f"{table.path} has {len(found)} columns for {role}. Keep one.")
    return next((j for j in found if any(map(str.strip, table.cells[:, j]))), None)


def _guess_column(table: Table, words: list[list[str]]) -> int:
    if len(words) == 1:
        return 0
    found = [
        j
        for j, name in enumerate(words)
        if (_DURATION.intersection(name) or (name and name[-1] in _UNITS)) and not _INSTANT.intersection(name)
    ]
    if len(found) != 1:
        comma = " If its commas are decimal marks, write points instead." * table.may_be_decimal_commas
        raise ValueError(
            f"cannot tell which column of {table.path} holds the times. {_choices(table)}{comma}"
        )
    return found[0]


def _named_column(table: Table, words: list[list[str]], column: str) -> int:
    found = [j for j, name in enumerate(table.names or []) if name == column]
    found = found or [j for j, name in enumerate(words) if name and "".join(name) == "".join(_words(column))]
    if not found and column.isdecimal() and 1 <= int(column) <= len(words):
        return int(column) - 1
    if len(found) != 1:
        count = "several columns" if found else "no column"
        raise ValueError(f"{table.path} has {count} named {column!r}. {_choices(table)}")
    return found[0]


def _choices(table: Table) -> str:
    positions = f"a position from 1 to {table.cells.shape[1]}"
    if table.names is None:
        return f"No header names its columns, so give --column {positions}."
    return f"Give --column one of {', '.join(map(repr, table.names[:30]))}, or {positions}."


def _amounts(table: Table, column: int, what: str, positive: bool = False) -> NDArray[np.float64]:
    values = table.numbers(range(column, column + 1))[:, 0]
    bad = np.flatnonzero((values.imag != 0) | (values.real <= 0 if positive else values.real < 0))
    if bad.size:
        least = "above 0" if positive else "at least 0"
        raise table.error(bad[0], column, f"{what} must be {least}, not {values[bad[0]]}")
    return values.real.astype(float)


def _flags(table: Table, column: int) -> NDArray[np.bool_]:
    for row, cell in enumerate(cells := table.cells[:, column]):
        if cell.strip().lower() not in _TRUE + _FALSE:
            raise table.error(row, column, f"write true or false, or 1 or 0, not {cell[:40]!r}")
    return np.array([cell.strip().lower() in _TRUE for cell in cells])
