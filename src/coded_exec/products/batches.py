"""Row parts as tasks take them: small neighbours together."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..codes.survey import Survey, stacked
from ..data.inputs import Matrix, check_matrix
from ..data.sources import PartFile

StoredShards = tuple[list[Any], list[list[Any]]]  # each part's notes, and each worker's references

MIN_SHARD = 300_000  # bytes from one task. Ray sends a result under 100 kB to the driver, not to its store.
MAX_PARTS_PER_TASK = 250  # each holds a file open


class PartBatch(NamedTuple):
    """Neighbouring parts of one kind, which the codes take as one."""

    values: list[Any]
    survey: Survey

    @property
    def nbytes(self) -> int:
        return 8 * (math.prod(self.survey.shape) if self.survey.nnz is None else self.survey.nnz)


def runs(batches: Iterable[PartBatch], enough: float) -> Iterator[list[PartBatch]]:
    """Neighbours with about `enough` bytes or more."""
    run, size, parts = [], 0, 0
    for batch in batches:
        run.append(batch)
        size, parts = size + batch.nbytes, parts + len(batch.values)
        if size >= enough or parts >= MAX_PARTS_PER_TASK:
            yield run
            run, size, parts = [], 0, 0
    if run:
        yield run


def merged(batches: list[PartBatch], enough: float) -> list[PartBatch]:
    kinds = groupby(batches, lambda each: (each.survey.dtype, each.survey.nnz is None, each.survey.field))
    return [
        PartBatch([value for each in run for value in each.values], stacked([each.survey for each in run]))
        for _, alike in kinds
        for run in runs(alike, enough)
    ]


def spread(run: list[PartBatch]) -> tuple[Any, ...]:
    """A task's arguments: how many values each batch has, and then the values, so that Ray sees each reference."""
    return [len(batch.values) for batch in run], *(value for batch in run for value in batch.values)


def matrices(columns: list[Any] | None, counts: list[int], values: Sequence[Any]) -> Iterator[Matrix]:
    """The matrix of each batch that `spread` gave."""
    parts = (
        check_matrix(each.read(columns) if isinstance(each, PartFile) else each, columns) for each in values
    )
    for count in counts:
        first, *rest = islice(parts, count)
        stack = sparse.vstack if sparse.issparse(first) else np.concatenate
        yield stack([first, *rest]) if rest else first
