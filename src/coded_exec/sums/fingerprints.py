"""Fingerprints of the files that parts name, so that `load` never makes two copies of a part from different data."""

import hashlib
import itertools
import os
from collections.abc import Iterator

from ..errors import CodedExecError

# The most that is read of a file. Of a larger one, which may only be mapped, evenly spaced blocks are read.
MAX_HASHED_BYTES = 2**30
MAX_FILES = 10_000  # of each part. A text that happens to name a huge folder must not take for ever.
_BLOCK_BYTES = 2**20

Fingerprints = dict[int, dict[str, bytes]]  # by part, and then by path


def fingerprint(part: object) -> dict[str, bytes]:
    """The SHA-256 of each file that the part names: by being a path, a folder, or a tuple, list or dict of those."""
    found = {}
    for path in itertools.islice(_files(part), MAX_FILES):
        try:
            with open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                digest = hashlib.sha256(str(size).encode())
                for start in range(0, size, max(_BLOCK_BYTES, _BLOCK_BYTES * size // MAX_HASHED_BYTES)):
                    file.seek(start)
                    digest.update(file.read(_BLOCK_BYTES))
            found[path] = digest.digest()
        except OSError:
            pass  # If `load` needs the file, it will say so itself.
    return found


def require_same(number: int, first: dict[str, bytes], now: dict[str, bytes]) -> None:
    if changed := sorted(path for path in {*first, *now} if first.get(path) != now.get(path)):
        raise CodedExecError(
            f"{changed[0]} is not as it was when part {number} was first loaded, so this copy of the part would differ "
            "from the others. Restore it on every node, or scatter the data again."
        )


def _files(part: object) -> Iterator[str]:
    if isinstance(part, tuple | list | dict):
        for entry in itertools.islice(part.values() if isinstance(part, dict) else part, MAX_FILES):
            yield from _files(entry)
    elif isinstance(part, str | os.PathLike):
        if os.path.isfile(path := os.path.expanduser(os.fsdecode(part))):
            yield path
        elif os.path.isdir(path):
            for folder, folders, files in os.walk(path):
                # As with Parquet, a name that starts with a dot or an underscore is a cache or a note, and not data.
                folders[:] = sorted(name for name in folders if name[0] not in "._")
                paths = (os.path.join(folder, name) for name in sorted(files) if name[0] not in "._")
                yield from filter(os.path.isfile, paths)
