"""Groups small neighbouring row parts, so that a matrix in very many parts costs little more than one in few.

Parts of one kind are stacked into a *batch*, which the codes take as one part. One task encodes a run of batches.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..backend.primitives import ObjectRef
from ..codes.scheme import Exponents
from ..codes.survey import Survey, stacked
from ..data.dataframes import Columns
from ..data.inputs import Matrix, check_matrix
from ..data.sources import PartFile

# An encoded matrix: the row exponents of each batch, for each worker the references to its shards, and the number of
# batches in each of those shards.
StoredShards = tuple[list[Exponents], list[list[ObjectRef]], list[int]]

# The bytes of source that a task takes for each worker. Ray sends a result under 100 kB to the driver, and does
# not leave it in the object store.
MIN_SHARD = 300_000
MAX_PARTS_PER_TASK = 250  # Each part may hold a file open.


class PartBatch(NamedTuple):
    values: list[object]  # Each is a `PartFile`, an `ObjectRef` or the part itself.
    survey: Survey  # That of the parts when stacked.


def runs(batches: Iterable[PartBatch], enough: float) -> Iterator[list[PartBatch]]:
    """Cuts the batches into runs of about `enough` bytes or more, at 8 bytes an entry."""
    run, size, parts = [], 0, 0
    for batch in batches:
        run.append(batch)
        size, parts = size + 8 * batch.survey.entries, parts + len(batch.values)
        if size >= enough or parts >= MAX_PARTS_PER_TASK:
            yield run
            run, size, parts = [], 0, 0
    if run:
        yield run


def merged(batches: list[PartBatch], enough: float) -> list[PartBatch]:
    """Joins neighbours of the same type, sparsity and field into batches of about `enough` bytes or more."""
    kinds = groupby(batches, lambda each: (each.survey.dtype, each.survey.nnz is None, each.survey.field))
    return [
        PartBatch([value for each in run for value in each.values], stacked([each.survey for each in run]))
        for _, alike in kinds
        for run in runs(alike, enough)
    ]


def task_arguments(run: list[PartBatch]) -> tuple[object, ...]:
    """How many values each batch has, and then all the values.

    They are separate arguments because Ray fetches only the references that are not inside a container.
    """
    return [len(batch.values) for batch in run], *(value for batch in run for value in batch.values)


def read_batches(columns: Columns, counts: list[int], values: Sequence[object]) -> Iterator[Matrix]:
    """In a task, the matrix of each batch that `task_arguments` gave."""
    read = (value.read(columns) if isinstance(value, PartFile) else value for value in values)
    for count in counts:
        first, *rest = (check_matrix(part, columns) for part in islice(read, count))
        stack = sparse.vstack if sparse.issparse(first) else np.concatenate
        yield stack([first, *rest]) if rest else first
