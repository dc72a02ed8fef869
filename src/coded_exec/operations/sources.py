"""Where a matrix's rows come from: the driver's memory, or files that Ray tasks read."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

from ..codes.encoding import Matrix, Scheme, Survey, check_matrix, survey, symmetry
from ..codes.shard import assemble
from ..errors import CodedExecError
from ..files.matrices import read_part
from ..progress import progress
from ..runtime.objects import run_each, store

Encoding = tuple[list[Any], list[list[Any]]]  # each part's notes, and each worker's references

# Ray sends a result under 100 kB to the driver, not to the object store. So one task takes several small parts.
LEAST_SHARD = 1_000_000  # bytes
MOST_PARTS_A_TASK = 250  # each holds a file open


class InMemory:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = check_matrix(matrix)
        self.surveys = [survey(self._matrix)]

    def symmetry(self) -> str | None:
        return symmetry(self._matrix)

    def transposed(self) -> "InMemory":
        return InMemory(self._matrix.T)

    def encode(self, scheme: Scheme, n: int) -> Encoding:
        notes, shards = scheme.encode(self._matrix)
        return [notes], [[store(shard)] for shard in shards]


class Part(NamedTuple):
    path: str
    survey: Survey
    digest: bytes


class Parts:
    """The driver sees only each part's survey and notes.

    Ray rebuilds a lost shard by running its task again, so that task checks that the file is still the same.
    """

    def __init__(self, paths: Sequence[str | os.PathLike[str]], timeout: float, show: bool | None) -> None:
        self._timeout, self._show = timeout, show
        arguments = [(os.path.abspath(os.path.expanduser(path)),) for path in paths]
        self._parts: list[Part] = [part for part, _ in self._run("checking parts", _survey_part, arguments)]
        self.surveys = [part.survey for part in self._parts]
        first = self._parts[0]
        for path, found, _ in self._parts:
            if found.shape[1] != first.survey.shape[1]:
                raise ValueError(
                    f"row parts must have the same number of columns, but {first.path} has "
                    f"{first.survey.shape[1]} and {path} has {found.shape[1]}"
                )

    def symmetry(self) -> str | None:
        return None

    def transposed(self) -> "Parts":
        raise ValueError(
            "transpose=True needs the matrix in memory, not in row parts. "
            "Save the transpose as row parts too, and encode that as a second matrix."
        )

    def encode(self, scheme: Scheme, n: int) -> Encoding:
        arguments = [(batch, scheme) for batch in _batches(self._parts, n * LEAST_SHARD)]
        encoded = self._run("encoding parts", _encode_parts, arguments, kept=n)
        notes = [part for batch, _ in encoded for part in batch]
        return notes, [[shards[worker] for _, shards in encoded] for worker in range(n)]

    def _run(
        self, label: str, function: Any, arguments: list[Any], kept: int = 0
    ) -> list[tuple[Any, list[Any]]]:
        results = {}
        with progress(label, len(arguments), self._show) as advance:
            for position, value, references in run_each(function, arguments, self._timeout, kept):
                results[position] = value, references
                advance()
        return [results[position] for position in range(len(arguments))]


Source = InMemory | Parts


def source_of(matrix: Any, timeout: float, show: bool | None) -> Source:
    if isinstance(matrix, str | os.PathLike):
        raise TypeError(
            "encode takes a matrix, such as read_matrix(path), or a list of .npy or .npz row parts"
        )
    if isinstance(matrix, Iterator | Set):
        raise TypeError("row parts must be a list, in the order of their rows, such as sorted(paths)")
    if not isinstance(matrix, list | tuple):
        return InMemory(matrix)
    if not matrix:
        raise ValueError(
            "the list of rows or row parts is empty. If it came from a pattern, no file matched."
        )
    files = [isinstance(part, str | os.PathLike) for part in matrix]
    if any(files) and not all(files):
        raise TypeError("row parts must all be paths. Save the others with numpy.save or save_npz.")
    return Parts(matrix, timeout, show) if all(files) else InMemory(matrix)


def _batches(parts: list[Part], enough: int) -> Iterator[list[Part]]:
    """Runs of parts with about `enough` bytes or more."""
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += 8 * (math.prod(part.survey.shape) if part.survey.stored is None else part.survey.stored)
        if size >= enough or len(batch) == MOST_PARTS_A_TASK:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _survey_part(path: str) -> Part:
    try:
        rows = read_part(path)
        digest = _digest(path)  # before the survey, so that a change during it is caught later
    except OSError as error:
        raise ValueError(
            f"cannot read {path}: {error.strerror}. Every node must be able to read every part."
        ) from None
    try:
        return Part(path, survey(check_matrix(rows)), digest)
    except (ValueError, TypeError) as error:
        raise type(error)(f"{path}: {error}") from None


def _encode_parts(parts: list[Part], scheme: Scheme) -> Iterator[Any]:
    """Yields the parts' notes, and then each worker's shard of them all."""
    written = {part.path: _written(part.path) for part in parts}
    for path, _, digest in parts:
        if written[path] is None or _digest(path) != digest:
            raise _changed(path)
    encoded = [scheme.encode(check_matrix(read_part(part.path))) for part in parts]
    yield [notes for notes, _ in encoded]
    for shards in zip(*(shards for _, shards in encoded), strict=True):
        for path, before in written.items():  # a shard may be a view of the file
            if _written(path) != before:
                raise _changed(path)
        yield assemble(shards)


def _written(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


def _changed(path: str) -> CodedExecError:
    return CodedExecError(
        f"{path} has changed or gone since it was first read, so its shards cannot be built. "
        "Restore the file, and encode the matrix again."
    )
