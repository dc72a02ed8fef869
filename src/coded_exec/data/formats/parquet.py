"""Parquet files and folders of them, through PyArrow."""

import contextlib
import hashlib
import importlib
import os
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

import numpy as np

from ...errors import CodedExecError
from ..dataframes import Columns, common_order, data_columns, frame_to_array, require_columns, select_columns
from ..notices import warn_at_users_line
from .arrays import check_memory

if TYPE_CHECKING:
    import pyarrow as pa

# The magic bytes, with the first byte of the first page, since a line of text may also begin with PAR1.
PARQUET = b"PAR1\x15"
SUFFIXES = (".parquet", ".parq", ".pq")
NULL_KEY = "__HIVE_DEFAULT_PARTITION__"  # What a folder's name says where its key has no value.


class ParquetSegment(NamedTuple):
    """A run of a file's row groups, which one task reads."""

    path: str
    groups: range
    rows: int
    cells: int
    # The one value of each column that its folders' names give, as in year=2024/.
    keys: "dict[str, pa.Array]"
    rank: int  # The file's place in the order in which pandas reads its folder.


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

    A folder is Parquet if it directly holds such a file, or a key=value folder that does. So is a table that
    `_refuse_versioned` would name.
    """
    if os.fspath(path).lower().endswith(SUFFIXES):
        return True
    with contextlib.suppress(OSError, ValueError):
        if os.path.isdir(path):
            if _table_format(Path(path)):
                return True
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


def _table_format(folder: Path) -> str | None:
    """The kind of table whose root this is, if it keeps a log that says which of its files and rows count."""
    if (folder / "_delta_log").is_dir() or (folder / ".hoodie").is_dir():
        return "a Delta or Hudi table"
    return "an Iceberg table" if any(folder.glob("metadata/*.metadata.json*")) else None


def _refuse_versioned(folder: Path) -> None:
    if kind := _table_format(folder):
        raise ValueError(
            f"{folder} is {kind}, whose files hold deleted rows too. Read it into a Ray Dataset."
        )


def _files(folder: str) -> list[str]:
    """A folder's Parquet files, sorted by name. If the names differ only in numbers, part-2 comes before part-10."""
    inner = Path(os.path.abspath(folder))
    while "=" in inner.name or inner.name == "data":
        # It may be a partition of a table, or Iceberg's data folder.
        _refuse_versioned(inner := inner.parent)
    paths = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        _refuse_versioned(Path(parent))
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
        warn_at_users_line(
            f"the files of {folder} are read in the order of their numbers, 2 before 10, which is not the order "
            "of pandas.read_parquet. To choose, give the list of them."
        )
    return counted


def _keys(folder: str, paths: list[str]) -> "dict[str, dict[str, pa.Array]]":
    """For each file, the value of every key in the folder's Hive-style names, in the order of those names.

    As in pandas, a key holds integers if all its values fit in 32 bits, and text otherwise. PyArrow's own
    discovery is not used, since it fails where the files hold a key's column too.
    """
    arrow, found = import_optional("pyarrow"), []
    for path in paths:
        pairs = (name.split("=", 1) for name in Path(path).parent.relative_to(folder).parts if "=" in name)
        found.append({unquote(key): unquote(value) for key, value in pairs})
    columns = {}
    for key in dict.fromkeys(key for each in found for key in each):
        texts = [None if each.get(key) == NULL_KEY else each.get(key) for each in found]
        columns[key] = arrow.array(texts, arrow.string())
        with contextlib.suppress(arrow.ArrowInvalid):
            columns[key] = columns[key].cast(arrow.int32())
    return {
        path: {key: values.take([i]).dictionary_encode() for key, values in columns.items()}
        for i, path in enumerate(paths)
    }


def segments(path: str, cells: float = float("inf")) -> Iterator[ParquetSegment]:
    """The rows of a file or a folder in order, each file in runs of about `cells`. Only footers are read."""
    folder = os.path.isdir(path)
    paths = _files(path) if folder else [path]
    ranks = {each: rank for rank, each in enumerate(sorted(paths))}
    keys = _keys(path, list(ranks)) if folder else {path: {}}
    for each in paths:
        with _opened(each) as file:
            groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
            nested = any(column.max_repetition_level for column in file.schema)
        first = rows = size = 0
        for stop, group in enumerate(groups, 1):
            rows += group.num_rows
            width = range(group.num_columns)
            size += sum(group.column(j).num_values for j in width) if nested else group.num_rows * len(width)
            if size >= cells and stop < len(groups):
                yield ParquetSegment(each, range(first, stop), rows, size, keys[each], ranks[each])
                first, rows, size = stop, 0, 0
        yield ParquetSegment(each, range(first, len(groups)), rows, size, keys[each], ranks[each])


def segment_schema(segment: ParquetSegment) -> "pa.Schema":
    """The schema of the table that `read_segment` gives for all the columns."""
    with _opened(segment.path) as file:
        schema = file.schema_arrow
    for name, value in segment.keys.items():
        if name not in schema.names:
            schema = schema.append(import_optional("pyarrow").field(name, value.type))
    return schema


def columns_without_nulls(segment: ParquetSegment) -> set[str]:
    """The columns that hold no nulls according to the footer, which need not say."""
    with _opened(segment.path) as file:
        groups = [file.metadata.row_group(group) for group in segment.groups]
        names = set(file.schema_arrow.names)
    for chunk in (group.column(j) for group in groups for j in range(group.num_columns)):
        if chunk.statistics is None or chunk.statistics.null_count != 0:
            names.discard(chunk.path_in_schema)
    return names


def read_segment(segment: ParquetSegment, columns: Columns = None) -> "pa.Table":
    """An Arrow table that has at least those columns, and the index that pandas saved."""
    with _opened(segment.path) as file:
        own: dict[Hashable, None] = dict.fromkeys(file.schema_arrow.names)
        if columns is not None:
            try:
                require_columns(columns, [*own, *segment.keys])
            except ValueError as error:
                raise ValueError(f"{segment.path}: {error}") from None
        wanted = None if columns is None else [name for name in dict.fromkeys(columns) if name in own]
        table = file.read_row_groups(segment.groups, wanted, use_threads=False, use_pandas_metadata=True)
    for name, value in segment.keys.items():
        if name not in own and (columns is None or name in columns):
            table = table.append_column(name, value.take(np.zeros(segment.rows, np.int32)))
    return table


def read_parquet(path: Path) -> np.ndarray:
    found = [segment for segment in segments(str(path)) if segment.rows]
    if not found:
        raise ValueError(f"{path} is empty: it has no rows")
    # Each cell is held three times on the way: in a table, in a column's array, and in the matrix.
    check_memory(path, 3 * 8 * sum(segment.cells for segment in found))
    tables = [read_segment(segment) for segment in found]
    labels = [(segment.path, data_columns(table)) for segment, table in zip(found, tables, strict=True)]
    if order := common_order(labels, [segment.rank for segment in found]):
        tables = [select_columns(table, order) for table in tables]
    arrow = import_optional("pyarrow")
    try:
        tables = [_without_dictionaries(table) for table in tables]
        matrix = frame_to_array(arrow.concat_tables(tables, promote_options="permissive"), str(path))
    except arrow.ArrowException as error:
        raise ValueError(f"the files of {path} hold columns of unlike types: {error}") from None
    except TypeError as error:
        raise ValueError(str(error)) from None
    if not matrix.size:
        raise ValueError(f"{path} is empty: it has no columns")
    return np.ascontiguousarray(matrix)


def _without_dictionaries(table: "pa.Table") -> "pa.Table":
    """Categorical columns as their values, so that they can be joined to plain ones."""
    for position, field in enumerate(table.schema):
        if import_optional("pyarrow").types.is_dictionary(field.type):
            kind = field.type.value_type
            table = table.set_column(position, field.with_type(kind), table.column(position).cast(kind))
    return table


def segment_digest(segment: ParquetSegment) -> bytes:
    """SHA-256 of the schema and of the segment's own bytes, so that a file's segments read it only once in all."""
    with _opened(segment.path) as file:
        digest = hashlib.sha256(file.schema_arrow.serialize())
        groups = [file.metadata.row_group(group) for group in segment.groups if group < file.num_row_groups]
    with open(segment.path, "rb") as raw:
        for chunk in (group.column(j) for group in groups for j in range(group.num_columns)):
            raw.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
            digest.update(raw.read(chunk.total_compressed_size))
    return digest.digest()
