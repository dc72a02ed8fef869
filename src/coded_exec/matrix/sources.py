"""Where a matrix's rows come from: the driver's memory, or files that Ray tasks read."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from ..codes.encoding import Matrix, Scheme, Survey, check_matrix, survey, symmetry
from ..errors import CodedExecError
from ..files.matrices import read_part
from ..progress import progress
from ..runtime.tasks import run_each, store

Encoding = tuple[list[Any], list[list[Any]]]  # each part's notes, and each worker's references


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


class Parts:
    """The driver sees only each part's survey and notes.

    Ray rebuilds a lost shard by running its task again, so that task checks that the file is still the same.
    """

    def __init__(self, paths: Sequence[str | os.PathLike[str]], timeout: float, show: bool | None) -> None:
        self._paths = [os.path.abspath(os.path.expanduser(path)) for path in paths]
        self._timeout, self._show = timeout, show
        found = self._run("checking parts", _survey_part, [(path,) for path in self._paths])
        self.surveys = [part for (part, _), _ in found]
        self._digests = [digest for (_, digest), _ in found]

    def symmetry(self) -> str | None:
        return None

    def transposed(self) -> "Parts":
        raise ValueError(
            "transpose=True needs the matrix in memory, not in row parts. "
            "Save the transpose as row parts too, and encode that as a second matrix."
        )

    def encode(self, scheme: Scheme, n: int) -> Encoding:
        arguments = [(path, digest, scheme) for path, digest in zip(self._paths, self._digests, strict=True)]
        encoded = self._run("encoding parts", _encode_part, arguments, kept=n)
        return [notes for notes, _ in encoded], [
            [shards[worker] for _, shards in encoded] for worker in range(n)
        ]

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
    if (
        isinstance(matrix, list | tuple)
        and matrix
        and all(isinstance(part, str | os.PathLike) for part in matrix)
    ):
        return Parts(matrix, timeout, show)
    return InMemory(matrix)


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _survey_part(path: str) -> tuple[Survey, bytes]:
    try:
        part = read_part(path)
    except OSError as error:
        raise ValueError(
            f"cannot read {path}: {error.strerror}. Every node must be able to read every part."
        ) from None
    try:
        return survey(check_matrix(part)), _digest(path)
    except (ValueError, TypeError) as error:
        raise type(error)(f"{path}: {error}") from None


def _encode_part(path: str, digest: bytes, scheme: Scheme) -> Iterator[Any]:
    changed = CodedExecError(
        f"{path} has changed or gone since it was first read, so its shards cannot be built. "
        "Restore the file, and encode the matrix again."
    )
    try:
        written = os.stat(path).st_mtime_ns
        if _digest(path) != digest:
            raise changed
    except OSError:
        raise changed from None
    notes, shards = scheme.encode(check_matrix(read_part(path)))
    yield notes
    for shard in shards:
        if os.stat(path).st_mtime_ns != written:
            raise changed
        yield shard
