"""Where row parts lie: in the driver, in Ray's object store, or in files. Products and sums both start here."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..backend.objects import Nodes, dataset_blocks, is_dataset, is_reference, run_each, store
from ..errors import CodedExecError
from ..progress import progress
from .formats.matrices import read_part
from .formats.parquet import ParquetSegment, is_parquet, read_segment, segment_digest, segments


@dataclass(frozen=True)
class PartFile:
    """A file from NumPy or SciPy, or a segment of a Parquet file.

    Ray rebuilds a lost object by running its task again, so that task checks that the file is still the same.
    """

    path: str
    segment: ParquetSegment | None = None
    digest: bytes | None = None

    def sealed(self) -> "PartFile":
        """Called before the first reading, so that a change during it is caught later."""
        try:
            return replace(self, digest=self._digest())
        except OSError as error:
            raise _unreadable(self.path, error) from None

    def _digest(self) -> bytes:
        if self.segment:
            return segment_digest(self.segment)
        with open(self.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def read(self, columns: list[Any] | None) -> Any:
        return read_segment(self.segment, columns) if self.segment else read_part(self.path)

    def written(self) -> int | None:
        with contextlib.suppress(OSError):
            return os.stat(self.path).st_mtime_ns
        return None

    def intact(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return self._digest() == self.digest
        return False


def checks_files(task: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    """Makes a task check the files among its arguments: in full first, then quickly, as it may yield their views."""

    @functools.wraps(task)
    def checked(*arguments: Any) -> Iterator[Any]:
        files = [(each, each.written()) for each in arguments if isinstance(each, PartFile)]
        _refuse([file for file, _ in files if not file.intact()])
        for value in task(*arguments):
            _refuse([file for file, written in files if file.written() != written])
            yield value

    return checked


def _refuse(changed: list[PartFile]) -> None:
    if changed:
        raise CodedExecError(
            f"{changed[0].path} has changed or gone since it was first read, so what was made from it cannot "
            "be built. Restore the file, and encode or scatter the data again."
        )


class PartSource(NamedTuple):
    name: str
    value: Any  # a File, an ObjectRef, or the part itself

    @property
    def local(self) -> bool:
        return not isinstance(self.value, PartFile) and not is_reference(self.value)


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def names_parquet(value: Any) -> bool:
    return is_path(value) and is_parquet(os.path.expanduser(value))


def require_order(data: Any) -> None:
    if isinstance(data, Iterator | Set):
        raise TypeError("row parts must be a list, in the order of their rows, such as sorted(paths)")


def _unreadable(path: str, error: OSError) -> ValueError:
    return ValueError(f"cannot read {path}: {error.strerror}. Every node must be able to read every part.")


def origins_of(items: Sequence[Any], timeout: float, cells: float, read: bool = True) -> list[PartSource]:
    """Each item, or what a folder or a Dataset holds. A Parquet file is cut into runs of about `cells`."""
    sources = []
    for number, item in enumerate(items):
        if read and is_path(item):
            sources += _files(os.fspath(item), cells)
        elif is_dataset(item):
            blocks = dataset_blocks(item, timeout)
            sources += [
                PartSource(f"block {index} of the Dataset", block) for index, block in enumerate(blocks)
            ]
        else:
            sources.append(PartSource(f"part {number}", item))
    return sources


def _files(given: str, cells: float) -> list[PartSource]:
    if "://" in given:
        raise ValueError(f"{given} is not a local path. Give ray.data.read_parquet({given!r}) instead.")
    path = os.path.abspath(os.path.expanduser(given))
    if not is_parquet(path) and not os.path.isdir(path):
        return [PartSource(path, PartFile(path))]
    try:
        found = list(segments(path, cells))
    except OSError as error:
        raise _unreadable(error.filename or path, error) from None
    return [
        PartSource(
            each.path + (f", from row group {each.groups.start}" if each.groups.start else ""),
            PartFile(each.path, each),
        )
        for each in found
    ]


@contextlib.contextmanager
def errors_named(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None


@dataclass(frozen=True)
class PartRunner:
    """Runs a function over parts where they lie: in Ray tasks or, if they are all `local`, in the driver."""

    timeout: float
    show: bool | None
    local: bool = False

    def __call__(
        self,
        label: str,
        function: Callable[..., Any],
        arguments: Sequence[Sequence[Any]],
        kept: int | Sequence[int] = 0,
        *,
        on: Nodes | None = None,
        to: Nodes | None = None,
    ) -> Iterator[tuple[int, Any, list[Any]]]:
        """As `run_each`, but in order."""
        with progress(label, len(arguments), self.show) as advance:
            results = (
                _in_driver(function, arguments, kept, to)
                if self.local
                else run_each(function, arguments, self.timeout, kept, on=on, to=to)
            )
            early, turn = {}, 0
            for result in results:
                early[result[0]] = result
                advance()
                while turn in early:
                    yield early.pop(turn)
                    turn += 1


def _in_driver(
    function: Callable[..., Any], arguments: Sequence[Sequence[Any]], kept: Any, to: Nodes | None
) -> Iterator[tuple[int, Any, list[Any]]]:
    for position, given in enumerate(arguments):
        values = function(*given) if kept else iter([function(*given)])
        first = next(values)
        yield position, first, [store(value, to[i] if to else None) for i, value in enumerate(values)]
