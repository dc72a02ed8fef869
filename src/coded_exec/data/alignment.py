"""Turns the files of a Parquet table, or the blocks of a Ray Dataset, into pandas frames that agree.

Read alone, each would have its own order of columns, its own types and categories, and an index from 0. A sum
over such frames would silently add unlike things. So a task makes a `TableProfile` of each table, the driver
merges the profiles into a `FrameLayout` for each, and a task converts each table to its layout. Together the
frames are what `pandas.read_parquet` gives for the whole folder. They differ from it only where it would lose
values or labels that the files hold.
"""

import functools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .dataframes import Columns, is_tensor, is_unnamed_index, listed, require_columns
from .formats.parquet import ParquetSegment, columns_without_nulls, read_segment, segment_schema
from .notices import warn_at_users_line

# This registers pandas's periods and intervals with Arrow, which otherwise reads them as the numbers that store them.
pd.io.parquet.get_engine("pyarrow")


class TableProfile(NamedTuple):
    """What one table must tell the others."""

    # The schema is serialized, so that each process reads it with the extension types that it knows.
    serialized_schema: bytes
    rows: int
    gaps: set[str]  # The columns of integers or booleans that hold nulls, for which pandas changes the type.
    categories: dict[str, pa.Array]  # Those of each categorical column, in order.

    @property
    def schema(self) -> pa.Schema:
        return _deserialized(self.serialized_schema)


def _deserialized(schema: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(schema))


def profile(
    source: "ParquetSegment | pa.Table", columns: Columns, categorical: Collection[str] = ()
) -> TableProfile:
    """Looks at as few columns as it can. Those in `categorical` count as categorical whatever their type here."""
    schema = segment_schema(source) if isinstance(source, ParquetSegment) else source.schema
    fields = [field for field in schema if columns is None or field.name in columns]
    coded = [
        field.name for field in fields if pa.types.is_dictionary(field.type) or field.name in categorical
    ]
    exact = {field.name for field in fields if pa.types.is_integer(field.type) or field.type == pa.bool_()}
    if isinstance(source, ParquetSegment):
        exact -= columns_without_nulls(source)
        table, rows = read_segment(source, [*coded, *exact]), source.rows
    else:
        table, rows = source, len(source)
    return TableProfile(
        schema.serialize().to_pybytes(),
        rows,
        {name for name in exact if table[name].null_count},
        {name: _categories(table[name]) for name in coded},
    )


def _categories(column: pa.ChunkedArray) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = pa.chunked_array([chunk.dictionary for chunk in column.chunks], column.type.value_type)
    return column.unique().drop_null()


@dataclass(frozen=True)
class FrameLayout:
    """How one table becomes a frame. All the tables share every field but `labels`."""

    serialized_schema: bytes
    gaps: set[str]  # The columns in which any table has a null.
    categories: dict[str, pa.Array]
    labels: pd.RangeIndex | None  # The rows' labels, unless the table has a column of them.

    @property
    def columns(self) -> list[str]:
        """The columns to read, with those that hold the index."""
        return list(_deserialized(self.serialized_schema).names)

    def frame(self, table: pa.Table) -> pd.DataFrame:
        schema = _deserialized(self.serialized_schema)
        arrays = [self._column(table, field) for field in schema]
        aligned = pa.table(arrays, names=schema.names, metadata=schema.metadata)
        frame = aligned.to_pandas(use_threads=False)
        index = _saved_index(schema)
        for position, name in enumerate(name for name in schema.names if name not in index):
            # pandas keeps gaps in NumPy's integers as floats, and in its booleans as objects.
            if name in self.gaps and not pd.api.types.is_extension_array_dtype(frame.iloc[:, position]):
                column = frame.iloc[:, position]
                frame.isetitem(position, column.astype(float if column.dtype.kind in "iuf" else object))
        return frame if self.labels is None else frame.set_axis(self.labels)

    def _column(self, table: pa.Table, field: pa.Field) -> "pa.Array | pa.ChunkedArray":
        present = len(table) and table.schema.get_field_index(field.name) >= 0
        column = table[field.name] if present else pa.chunked_array([pa.nulls(len(table))])
        try:
            if (categories := self.categories.get(field.name)) is not None:
                codes = pc.index_in(column.cast(categories.type), categories).combine_chunks()
                return pa.DictionaryArray.from_arrays(codes, categories, ordered=field.type.ordered)
            if column.type == pa.null():
                return pa.nulls(len(table), field.type)
            return column if column.type == field.type or is_tensor(column.type) else column.cast(field.type)
        except pa.ArrowException as error:
            raise ValueError(
                f"column {field.name!r} holds {column.type} here, and cannot become the {field.type} of the other "
                f"parts: {error}. Give it one type in all, or leave it out with columns=."
            ) from None


def layouts(
    names: Sequence[str],
    profiles: Sequence[TableProfile],
    order: Sequence[int],
    columns: Columns,
    union: bool,
) -> list[FrameLayout]:
    """A layout for each table.

    Args:
        names: What error messages call the tables.
        order: Their positions in the order in which pandas would read them, which decides that of the columns and
            categories.
        union: Whether to keep the columns of all the tables, as a Dataset does. pandas keeps those of the first.
    """
    every = [profile.schema for profile in profiles]
    # A table with no rows has no say in the types, since its writer had no values to infer them from.
    voters = [position for position in order if profiles[position].rows] or list(order[:1])
    schemas = {names[position]: every[position] for position in voters}
    first = every[voters[0]]
    chosen = _chosen_columns(schemas, every[order[0]], columns, union)
    index = _saved_index(first)
    if set(index) & set(chosen):  # An index that `columns` names becomes a column.
        index = []
    fields = [_common_field(name, schemas) for name in dict.fromkeys(chosen + index)]
    categories = {
        field.name: _merged_categories(field, {names[i]: profiles[i].categories for i in voters})
        for field in fields
        if pa.types.is_dictionary(field.type)
    }
    gaps = {
        field.name
        for field in fields
        if pa.types.is_integer(field.type) or field.type == pa.bool_()
        if any(field.name in profiles[i].gaps or _type_in(every[i], field.name) == pa.null() for i in voters)
    }
    schema = pa.schema(fields, _metadata(fields, index, list(schemas.values()))).serialize().to_pybytes()
    rows = [profile.rows for profile in profiles]
    labels: Sequence[pd.RangeIndex | None] = [None] * len(every)
    if not index:
        labels = _row_labels(every, rows)
    elif len(index) == 1:
        # pandas saves labels that happen to be evenly spaced as a range, and not as a column.
        pairs = zip(every, rows, strict=True)
        labels = [None if index[0] in each.names or not n else _saved_range(each, n) for each, n in pairs]
    return [FrameLayout(schema, gaps, categories, each) for each in labels]


def unprofiled(profiles: Sequence[TableProfile]) -> set[str]:
    """The columns that are categorical in some tables and plain in others, whose values are still to be listed."""
    categorical = {name for profile in profiles for name in profile.categories}
    return {
        name
        for profile in profiles
        if (lacking := categorical - profile.categories.keys())
        for name in lacking.intersection(profile.schema.names)
    }


def _saved_index(schema: pa.Schema) -> list[str]:
    """The columns that `to_pandas` makes into the index, by level."""
    return [
        level for level in (schema.pandas_metadata or {}).get("index_columns", ()) if level in schema.names
    ]


def _type_in(schema: pa.Schema, name: str) -> pa.DataType:
    """A column's type. One that is absent counts as all nulls."""
    position = schema.get_field_index(name)
    return schema.field(position).type if position >= 0 else pa.null()


def _chosen_columns(
    schemas: dict[str, pa.Schema], leading: pa.Schema, columns: Columns, union: bool
) -> list[str]:
    """The frames' columns, without the index. `leading` is the first table's schema, even if it has no rows."""
    owners: dict[str, str] = {}  # The first table that has each column.
    for table, schema in schemas.items():
        if len(set(names := schema.names)) < len(names):
            raise ValueError(f"{table} has several columns of one name, among {listed(names)}. Rename them.")
        owners |= {name: table for name in names if name not in owners}
    first_name, first = next(iter(schemas.items()))
    if columns is not None:
        try:
            require_columns(columns, owners)
        except ValueError as error:
            raise ValueError(f"{first_name}: {error}") from None
        return [str(name) for name in columns]
    extra = [name for name, table in owners.items() if table != first_name and not is_unnamed_index(name)]
    if extra and not union:
        warn_at_users_line(
            f"{owners[extra[0]]} has the column {listed(extra)}, which {first_name} lacks. As in pandas, the first "
            "file decides, so it is left out. To keep it, name all the columns that you want in columns=."
        )
    index = _saved_index(first)
    kept = dict.fromkeys([name for name in first.names if name not in index] + (extra if union else []))
    return list(dict.fromkeys([name for name in leading.names if name in kept]) | kept)


def _common_field(name: str, schemas: dict[str, pa.Schema]) -> pa.Field:
    """A column in the narrowest type that holds every table's values. It is categorical if the first's is."""
    owners: dict[str, tuple[pa.DataType, str]] = {}  # By its text, each type and the first table that has it.
    for table, schema in schemas.items():
        if (kind := _type_in(schema, name)) != pa.null():
            owners.setdefault(repr(kind), (kind, table))
    kinds = [kind for kind, _ in owners.values()] or [pa.null()]
    if len(kinds) == 1 or all(map(is_tensor, kinds)):  # A Dataset's tensors may differ in shape.
        return pa.field(name, kinds[0])
    plain = [pa.schema({name: kind.value_type if pa.types.is_dictionary(kind) else kind}) for kind in kinds]
    try:
        common = pa.unify_schemas(plain, promote_options="permissive").field(0).type
    except pa.ArrowException:
        found = ", and ".join(f"{kind} in {table}" for kind, table in list(owners.values())[:3])
        raise ValueError(
            f"column {name!r} has unlike types: {found}. Give it one type in all, or leave it out with columns=."
        ) from None
    if pa.types.is_dictionary(kinds[0]):
        common = pa.dictionary(pa.int32(), common, kinds[0].ordered)
    return pa.field(name, common)


def _merged_categories(field: pa.Field, found: dict[str, dict[str, pa.Array]]) -> pa.Array:
    """A column's categories in the order in which they first appear. `found` has each table's, by column."""
    kind = field.type.value_type
    own = {table: each[field.name].cast(kind) for table, each in found.items() if field.name in each}
    merged = pa.chunked_array(list(own.values()), kind).unique()
    for table, categories in own.items() if field.type.ordered else ():
        places = pc.index_in(categories, merged).to_pylist()
        if places != sorted(places):
            raise ValueError(
                f"column {field.name!r} is ordered as {listed(categories.to_pylist())} in {table}, but as "
                f"{listed(merged.to_pylist())} over all the parts. Give it the same categories in all."
            )
    return merged


def _metadata(
    fields: list[pa.Field], index: list[str], schemas: list[pa.Schema]
) -> dict[bytes, bytes] | None:
    """The first table's notes for pandas, corrected for the columns' common types and for the index."""
    if (notes := schemas[0].pandas_metadata) is None:
        return None
    described = functools.cache(lambda position: _column_notes(schemas[position]))
    notes["index_columns"], notes["columns"] = index, []
    for field in fields:
        # A note names a pandas type, such as Int32, which suits only the Arrow type that it was written with.
        alike = (i for i, schema in enumerate(schemas) if _type_in(schema, field.name) == field.type)
        donor = None if pa.types.is_dictionary(field.type) else next(alike, None)
        if note := described(donor or 0).get(field.name) or described(0).get(field.name):
            suits = donor is not None and field.name in described(donor)
            notes["columns"].append(note if suits else note | {"numpy_type": "object"})
    return {b"pandas": json.dumps(notes).encode()}


def _column_notes(schema: pa.Schema) -> dict[str, dict[str, object]]:
    notes = (schema.pandas_metadata or {}).get("columns", ())
    return {note.get("field_name", note["name"]): note for note in notes}


def _row_labels(schemas: list[pa.Schema], rows: list[int]) -> list[pd.RangeIndex]:
    """The ranges that pandas saved, if they continue each other. Otherwise the rows are numbered through from 0."""
    saved = [_saved_range(schema, count) for schema, count in zip(schemas, rows, strict=True) if count]
    whole = pd.RangeIndex(sum(rows))
    if saved and all(a.step == b.step and a[-1] + a.step == b[0] for a, b in pairwise(saved)):
        whole = pd.RangeIndex(saved[0][0], saved[-1].stop, saved[0].step, name=saved[0].name)
    return [whole[start:stop] for start, stop in pairwise(accumulate(rows, initial=0))]


def _saved_range(schema: pa.Schema, rows: int) -> pd.RangeIndex:
    """The range that pandas saved as a table's index, or else the range from 0."""
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"start": start, "stop": stop, "step": step, "name": name}] if (
            len(range(start, stop, step)) == rows
        ):
            return pd.RangeIndex(start, stop, step, name=name)
    return pd.RangeIndex(rows)
