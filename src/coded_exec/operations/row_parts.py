"""A matrix in row parts. Of parts on disk or on the cluster, the driver sees only surveys and notes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..codes.encoding import Matrix, Scheme, Survey, check_matrix, survey
from ..codes.frames import Labels, column_labels, is_frame, pick, require_same_columns, row_labels
from ..codes.inputs import stacked
from ..codes.shard import assemble
from ..runtime.objects import Nodes, store
from .origins import File, Origin, Runner, naming, unchanged

Encoding = tuple[list[Any], list[list[Any]]]  # each part's notes, and each worker's references

LEAST_BATCH = 12_000_000  # bytes. Small parts are stacked, since each is padded to a whole number of blocks.
LEAST_SHARD = 300_000  # bytes from one task. Ray sends a result under 100 kB to the driver, not to its store.
MOST_PARTS_A_TASK = 250  # each holds a file open


class Batch(NamedTuple):
    """Neighbouring parts of one kind, which the codes take as one."""

    values: list[Any]
    survey: Survey

    @property
    def nbytes(self) -> int:
        return 8 * (math.prod(self.survey.shape) if self.survey.stored is None else self.survey.stored)


class RowParts:
    def __init__(
        self, origins: list[Origin], columns: list[Any] | None, timeout: float, show: bool | None
    ) -> None:
        local = all(origin.local for origin in origins)
        self._run, self._columns = Runner(timeout, show, local), columns
        self._index = _joined_index(origins)
        if not local:
            origins = [Origin(each.name, store(each.value)) if each.local else each for each in origins]
        self.labels: Labels = None
        parts: list[Batch] = []
        first = labelled = ""
        arguments = [(*origin, columns) for origin in origins]
        for position, (file, found, labels), _ in self._run("checking parts", _survey_part, arguments):
            name, value = origins[position]
            if found is None:
                continue
            if self.labels is None:
                self.labels, labelled = labels, name
            elif labels is not None:
                require_same_columns(labelled, self.labels, name, labels)
            if parts and found.shape[1] != parts[0].survey.shape[1]:
                raise ValueError(
                    f"row parts must have the same number of columns, but {first} has "
                    f"{parts[0].survey.shape[1]} and {name} has {found.shape[1]}"
                )
            first = first or name
            parts.append(Batch([file or value], found))
        if not parts:
            raise ValueError("the matrix is empty: none of its row parts has any rows")
        kinds = groupby(
            parts, lambda part: (part.survey.dtype, part.survey.stored is None, part.survey.field)
        )
        self._batches = [merged(run) for _, alike in kinds for run in runs(alike, LEAST_BATCH)]
        self.surveys = [batch.survey for batch in self._batches]

    def symmetry(self) -> str | None:
        return None

    def transposed(self) -> Any:
        raise ValueError(
            "transpose=True needs the matrix in memory, not in row parts. "
            "Save the transpose as row parts too, and encode that as a second matrix."
        )

    def encode(self, scheme: Scheme, n: int, nodes: Nodes | None = None) -> Encoding:
        tasks = runs(self._batches, 0 if self._run.local else n * LEAST_SHARD)
        arguments = [(scheme, self._columns, *spread(task)) for task in tasks]
        encoded = list(self._run("encoding parts", _encode_batches, arguments, n, to=nodes))
        notes = [each for _, several, _ in encoded for each in several]
        return notes, [[shards[worker] for _, _, shards in encoded] for worker in range(n)]


def _joined_index(origins: list[Origin]) -> Labels:
    first, *rest = indexes = [row_labels(origin.value) for origin in origins] or [None]
    return None if any(index is None for index in indexes) else first.append(rest)


def runs(batches: Iterable[Batch], enough: float) -> Iterator[list[Batch]]:
    """Neighbours with about `enough` bytes or more."""
    run: list[Batch] = []
    for batch in batches:
        run.append(batch)
        if (
            sum(each.nbytes for each in run) >= enough
            or sum(len(each.values) for each in run) >= MOST_PARTS_A_TASK
        ):
            yield run
            run = []
    if run:
        yield run


def merged(run: list[Batch]) -> Batch:
    return Batch([value for batch in run for value in batch.values], stacked([batch.survey for batch in run]))


def spread(run: list[Batch]) -> tuple[Any, ...]:
    """A task's arguments: how many values each batch has, and then the values, so that Ray sees each reference."""
    return [len(batch.values) for batch in run], *(value for batch in run for value in batch.values)


def _survey_part(
    name: str, value: Any, columns: list[Any] | None
) -> tuple[File | None, Survey | None, Labels]:
    file = value.sealed() if isinstance(value, File) else None
    rows = file.read(columns) if file else value
    if getattr(rows, "shape", ())[:1] == (0,):  # as filters leave them
        return file, None, None
    with naming(name):
        if is_frame(rows):
            rows, columns = pick(rows, columns), None
        found, labels = survey(check_matrix(rows, columns)), column_labels(rows)
    return file, found, None if labels is None else list(labels)


def matrices(columns: list[Any] | None, counts: list[int], values: Sequence[Any]) -> Iterator[Matrix]:
    """The matrix of each batch that `spread` gave."""
    parts = (check_matrix(each.read(columns) if isinstance(each, File) else each, columns) for each in values)
    return (_stack(list(islice(parts, count))) for count in counts)


def _stack(parts: list[Matrix]) -> Matrix:
    return (
        parts[0]
        if len(parts) == 1
        else (sparse.vstack if sparse.issparse(parts[0]) else np.concatenate)(parts)
    )


@unchanged
def _encode_batches(
    scheme: Scheme, columns: list[Any] | None, counts: list[int], *values: Any
) -> Iterator[Any]:
    """Yields the batches' notes, and then each worker's shard of them all."""
    notes, shards = zip(*map(scheme.encode, matrices(columns, counts, values)), strict=True)
    yield notes
    yield from map(assemble, zip(*shards, strict=True))
