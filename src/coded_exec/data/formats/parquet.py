"""Parquet files and folders of them, through PyArrow."""

import contextlib
import hashlib
import importlib
import os
import re
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...errors import CodedExecError
from ..dataframes import Columns, data_columns, frame_to_array, require_columns, require_same_columns
from .arrays import check_memory

if TYPE_CHECKING:
    import pyarrow as pa

# The magic bytes, with the first byte of the first page, since a line of text may also begin with PAR1.
PARQUET = b"PAR1\x15"
SUFFIXES = (".parquet", ".parq", ".pq")


class ParquetSegment(NamedTuple):
    """A run of a file's row groups, which one task reads.

    `keys` holds the columns that its folders' names give, as in year=2024/.
    """

    path: str
    groups: range
    rows: int
    cells: int
    keys: dict[Hashable, object]


class MissingPackage(CodedExecError, ImportError):
    """An optional package is needed, and is not installed."""


def import_optional(module: str, purpose: str = "Reading Parquet") -> ModuleType:
    """Imports a module of an optional package, or says that `purpose` needs it and how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingPackage(f"{purpose} needs {package}. Install it with: pip install {package}") from error


def is_parquet(path: str | os.PathLike[str]) -> bool:
    """Whether a path is Parquet, by its name or its content.

    A folder is Parquet if it directly holds such a file, or a key=value folder that does.
    """
    if os.fspath(path).lower().endswith(SUFFIXES):
        return True
    with contextlib.suppress(OSError, ValueError):
        if os.path.isdir(path):
            entries = [entry for entry in os.scandir(path) if _visible(entry.name)]
            return any(is_parquet(entry) for entry in entries if entry.is_file() or "=" in entry.name)
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(len(PARQUET)) == PARQUET
    return False


def _visible(name: str) -> bool:
    """Writers of Parquet folders mark their own bookkeeping, such as _SUCCESS, with these first characters."""
    return not name.startswith((".", "_"))


@contextlib.contextmanager
def _opened(path: str) -> Iterator["pa.parquet.ParquetFile"]:
    arrow, parquet = import_optional("pyarrow"), import_optional("pyarrow.parquet")
    with open(path, "rb"):  # This gives the system's own error, which PyArrow would reword.
        pass
    try:
        with parquet.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path} as Parquet: {' '.join(str(error).split())}") from None


def _files(folder: str) -> list[str]:
    """A folder's Parquet files, sorted by name. If the names differ only in numbers, part-2 comes before part-10."""
    if any(Path(folder, name).is_dir() for name in ("_delta_log", ".hoodie")):
        raise ValueError(
            f"{folder} is a Delta or Hudi table, whose files hold deleted rows too. Read it into a Ray Dataset."
        )
    paths = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = filter(_visible, folders)
        paths += [path for name in filter(_visible, names) if is_parquet(path := os.path.join(parent, name))]
    if not paths:
        raise ValueError(
            f"the folder {folder} holds no Parquet files. Give other row parts as a list of paths."
        )
    paths.sort()
    if len({re.sub(r"[0-9]+", "0", path) for path in paths}) > 1:
        return paths
    counted = sorted(paths, key=lambda path: [int(number) for number in re.findall(r"[0-9]+", path)])
    if counted != paths:
        warnings.warn(
            f"the files of {folder} are read in the order of their numbers, 2 before 10, which is not the order "
            "of pandas.read_parquet. To choose, give the list of them.",
            stacklevel=2,
        )
    return counted


def _keys(folder: str, paths: list[str]) -> list[dict[Hashable, object]]:
    """For each file, the columns and values in its Hive-style folders' names."""
    if not any("=" in os.path.relpath(os.path.dirname(path), folder) for path in paths):
        return [{}] * len(paths)
    dataset = import_optional("pyarrow.dataset")
    found = dataset.dataset(paths, partitioning="hive", partition_base_dir=folder).get_fragments()
    keys = {each.path: dataset.get_partition_keys(each.partition_expression) for each in found}
    return [keys[path] for path in paths]


def segments(path: str, cells: float = float("inf")) -> Iterator[ParquetSegment]:
    """The rows of a file or a folder in order, each file in runs of about `cells`. Only footers are read."""
    folder = os.path.isdir(path)
    paths = _files(path) if folder else [path]
    for each, keys in zip(paths, _keys(path, paths) if folder else [{}], strict=True):
        with _opened(each) as file:
            groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
            nested = any(column.max_repetition_level for column in file.schema)
        first = rows = size = 0
        for stop, group in enumerate(groups, 1):
            rows += group.num_rows
            width = range(group.num_columns)
            size += sum(group.column(j).num_values for j in width) if nested else group.num_rows * len(width)
            if size >= cells and stop < len(groups):
                yield ParquetSegment(each, range(first, stop), rows, size, keys)
                first, rows, size = stop, 0, 0
        yield ParquetSegment(each, range(first, len(groups)), rows, size, keys)


def read_segment(segment: ParquetSegment, columns: Columns = None) -> "pa.Table":
    """An Arrow table that has at least those columns, and the index that pandas saved."""
    with _opened(segment.path) as file:
        own = dict.fromkeys(file.schema_arrow.names)
        if columns is not None:
            try:
                require_columns(columns, own | segment.keys)
            except ValueError as error:
                raise ValueError(f"{segment.path}: {error}") from None
        wanted = None if columns is None else [name for name in dict.fromkeys(columns) if name in own]
        table = file.read_row_groups(segment.groups, wanted, use_threads=False, use_pandas_metadata=True)
    for name, value in segment.keys.items():
        if name not in own:
            table = table.append_column(name, import_optional("pyarrow").repeat(value, segment.rows))
    return table


def read_parquet(path: Path) -> np.ndarray:
    found = [segment for segment in segments(str(path)) if segment.rows]
    if not found:
        raise ValueError(f"{path} is empty: it has no rows")
    # Each cell is held three times on the way: in a table, in a column's array, and in the matrix.
    check_memory(path, 3 * 8 * sum(segment.cells for segment in found))
    tables = [read_segment(segment) for segment in found]
    for segment, table in zip(found, tables, strict=True):
        require_same_columns(found[0].path, data_columns(tables[0]), segment.path, data_columns(table))
    arrow = import_optional("pyarrow")
    try:
        matrix = frame_to_array(arrow.concat_tables(tables, promote_options="permissive"), str(path))
    except arrow.ArrowException as error:
        raise ValueError(f"the files of {path} hold columns of unlike types: {error}") from None
    except TypeError as error:
        raise ValueError(str(error)) from None
    if not matrix.size:
        raise ValueError(f"{path} is empty: it has no columns")
    return np.ascontiguousarray(matrix)


def segment_digest(segment: ParquetSegment) -> bytes:
    """SHA-256 of the schema and of the segment's own bytes. So a large file's segments together read it only
    once.
    """
    with _opened(segment.path) as file:
        digest = hashlib.sha256(file.schema_arrow.serialize())
        groups = [file.metadata.row_group(group) for group in segment.groups if group < file.num_row_groups]
    with open(segment.path, "rb") as raw:
        for chunk in (group.column(j) for group in groups for j in range(group.num_columns)):
            raw.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
            digest.update(raw.read(chunk.total_compressed_size))
    return digest.digest()
