"""Tells what `encode` or `scatter` was given, and runs tasks over its row parts where they lie.

A part lies in the driver's memory, in Ray's object store, or in a file. Parts that are not in the driver are read
by Ray tasks, so they never pass through it, and Ray can run those tasks again to rebuild a lost shard.
"""

import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from scipy import sparse

from ..backend.objects import NodeIds, dataset_blocks, is_dataset, is_reference, run_each, store
from ..backend.primitives import ObjectRef
from ..errors import CodedExecError
from ..progress import progress
from .dataframes import Columns, is_frame, refuse_lazy
from .formats.matrices import read_part
from .formats.parquet import ParquetSegment, is_parquet, read_segment, segment_digest, segments


@dataclass(frozen=True)
class PartFile:
    """A part on disk: a file from NumPy or SciPy, or a segment of a Parquet file."""

    path: str
    segment: ParquetSegment | None = None
    digest: bytes | None = None  # The SHA-256 of the part when it was first read.

    def with_digest(self) -> "PartFile":
        """Call this before the first reading, so that even a change during that reading is caught later."""
        try:
            return replace(self, digest=self._digest())
        except OSError as error:
            raise _unreadable(self.path, error) from None

    def _digest(self) -> bytes:
        if self.segment:
            return segment_digest(self.segment)
        with open(self.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def read(self, columns: Columns) -> object:
        """An Arrow table with at least those columns, or the whole matrix."""
        return read_segment(self.segment, columns) if self.segment else read_part(self.path)

    def modified(self) -> int | None:
        """When the file was last written, in nanoseconds, or None if it is gone."""
        with contextlib.suppress(OSError):
            return os.stat(self.path).st_mtime_ns
        return None

    def intact(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return self._digest() == self.digest
        return False


def checks_files(task: Callable[..., Iterator[object]]) -> Callable[..., Iterator[object]]:
    """Makes a task fail if a `PartFile` among its arguments has changed since it was first read.

    Ray rebuilds a lost object by running its task again, and a shard made from other data would silently give
    wrong results. The digests are checked first. The task may yield views of a memory-mapped file, so the times
    of modification, which are cheap to read, are checked again before each value.
    """

    @functools.wraps(task)
    def checked(*arguments: object) -> Iterator[object]:
        files = [(each, each.modified()) for each in arguments if isinstance(each, PartFile)]
        _refuse([file for file, _ in files if not file.intact()])
        for value in task(*arguments):
            _refuse([file for file, modified in files if file.modified() != modified])
            yield value

    return checked


def _refuse(changed: list[PartFile]) -> None:
    if changed:
        raise CodedExecError(
            f"{changed[0].path} has changed or gone since it was first read, so what was made from it cannot "
            "be built. Restore the file, and encode or scatter the data again."
        )


class PartSource(NamedTuple):
    """One row part, or where to find it."""

    name: str  # What error messages call it.
    value: object  # A `PartFile`, an `ObjectRef`, or the part itself.
    # For a Parquet file or a Dataset's block, which is a run of one table's rows: its turn in deciding the order of
    # that table's columns and categories. Equal ranks go in the order of the rows. It is None for any other part.
    rank: int | None = None

    @property
    def local(self) -> bool:
        """Whether the part is in the driver's memory."""
        return not isinstance(self.value, PartFile | ObjectRef)


def locate_parts(
    data: object, timeout: float, *, matrix: bool, read: bool = True, cells: float = math.inf
) -> list[PartSource] | None:
    """The row parts that `data` lists or points to, or None if it is one whole thing in the driver's memory.

    A path, an `ObjectRef` or a Ray Dataset points to parts. What a list means depends on the caller.

    Args:
        timeout: The seconds for which a Dataset may be computed.
        matrix: True for `encode`, where a list or tuple may also be the matrix's rows of numbers. For `scatter`,
            a list is always the parts, which may be any objects, and a tuple is several things to cut alike.
        read: For `scatter`, whether Parquet paths are read. Any other path is a part, to be opened by `load=`.
        cells: A Parquet file is cut into segments of about this many cells.
    """
    if isinstance(data, Iterator | Set):
        raise TypeError("row parts must be a list, in the order of their rows, such as sorted(paths)")
    items = [data] if _points_to_parts(data) else data
    if not (isinstance(items, list) or (matrix and isinstance(items, tuple))):
        return None
    if not items:
        what = "rows or row parts" if matrix else "parts"
        raise ValueError(f"the list of {what} is empty. If it came from a pattern, no file matched.")
    if matrix and not any(_points_to_parts(item) or _is_table(item) for item in items):
        return None
    read = matrix or (read and all(is_parquet(os.path.expanduser(item)) for item in items if _is_path(item)))
    if _is_path(data):
        _check_lone_path(data, matrix, read)
    sources: list[PartSource] = []
    for number, item in enumerate(items):
        if read and _is_path(item):
            sources += _files(os.fspath(item), cells)
        elif is_dataset(item):
            blocks = enumerate(dataset_blocks(item, timeout))
            sources += [PartSource(f"block {index} of the Dataset", block, 0) for index, block in blocks]
        else:
            sources.append(PartSource(f"part {number}", item))
    return sources


def _is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)


def _points_to_parts(value: object) -> bool:
    return _is_path(value) or is_reference(value) or is_dataset(value)


def _is_table(value: object) -> bool:
    """Whether an item of a list has rows of its own, and so cannot be one row of numbers."""
    refuse_lazy(value)
    return is_frame(value) or sparse.issparse(value) or (isinstance(value, np.ndarray) and value.ndim > 1)


def _check_lone_path(given: str | os.PathLike[str], matrix: bool, read: bool) -> None:
    """Only Parquet can be cut into parts without being read whole first."""
    if not read:
        raise TypeError(
            f"scatter reads a lone path only if it is Parquet and there is no load=. Give it a list of the "
            f"files with load=, or the data itself, as from read_matrix({str(given)!r})."
        )
    if matrix and not _is_parquet_or_folder(os.path.expanduser(given)):
        raise TypeError(
            "encode reads a lone path only if it is Parquet. Give it a matrix, such as read_matrix(path), "
            "or a list of .npy or .npz row parts."
        )


def _is_parquet_or_folder(path: str) -> bool:
    return is_parquet(path) or os.path.isdir(path)


def _unreadable(path: str, error: OSError) -> ValueError:
    return ValueError(f"cannot read {path}: {error.strerror}. Every node must be able to read every part.")


def _files(given: str, cells: float) -> Iterator[PartSource]:
    """The parts under one path: a file from NumPy or SciPy, or the segments of a Parquet file or folder."""
    if "://" in given:
        raise ValueError(f"{given} is not a local path. Give ray.data.read_parquet({given!r}) instead.")
    path = os.path.abspath(os.path.expanduser(given))
    if not _is_parquet_or_folder(path):
        yield PartSource(path, PartFile(path))
        return
    try:
        for segment in segments(path, cells):
            where = f", from row group {segment.groups.start}" if segment.groups.start else ""
            yield PartSource(segment.path + where, PartFile(segment.path, segment), segment.rank)
    except OSError as error:
        raise _unreadable(error.filename or path, error) from None


@contextlib.contextmanager
def errors_named(name: str) -> Iterator[None]:
    """Puts a part's name in front of any complaint about its content."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None


@dataclass(frozen=True)
class PartRunner:
    """Runs a function over parts where they lie: in Ray tasks or, if they are all `local`, in the driver."""

    timeout: float  # The seconds that may pass with no task finishing.
    show: bool | None  # The user's `progress=`.
    local: bool = False

    def __call__(
        self,
        label: str,
        function: Callable[..., Any],
        arguments: Sequence[Sequence[object]],
        kept: int | Sequence[int] = 0,
        *,
        on: NodeIds | None = None,
        to: NodeIds | None = None,
    ) -> Iterator[tuple[Any, list[ObjectRef]]]:
        """Calls the function with each list of arguments, and yields (value, references) in the same order.

        `label` names the progress bar. `kept`, `on` and `to` are those of `backend.objects.run_each`: with `kept`,
        the function yields its value and then that many more, which stay in the object store.
        """
        with progress(label, len(arguments), self.show) as advance:
            if self.local:
                for given in arguments:
                    values = function(*given) if kept else iter([function(*given)])
                    yield (
                        next(values),
                        [store(value, to[i] if to else None) for i, value in enumerate(values)],
                    )
                    advance()
                return
            early, turn = {}, 0
            for position, value, references in run_each(
                function, arguments, self.timeout, kept, on=on, to=to
            ):
                early[position] = value, references
                advance()
                while turn in early:
                    yield early.pop(turn)
                    turn += 1
