"""Gets the finished results out of a batch whose process is held up by a slow call.

Submitted calls travel in batches, but a caller waits for each one's future. So the process writes each result to a
small file as it goes. If the batch overruns, the driver *reclaims* it: it reads those results, and tells the process
to stop after the call that it is in. That needs nothing from the process, whose call may hold the GIL.

The file starts with three numbers: the latest batch that was reclaimed, the batch being written, and where its results
end. The process writes a result and then looks at the first number, while the driver writes that number and then reads
the results. So whichever comes second sees the other, and no call is both given away and run.
"""

import contextlib
import io
import mmap
import os
import pickle
import struct
import tempfile
from typing import NamedTuple

FILE_BYTES = 2**18  # A batch whose results outgrow this ends early, and so they are sent.
_HEADER = struct.Struct("QQQ")
_RECLAIMED, _BATCH, _END = range(3)

# The packed results, the positions of those that are exceptions, and the seconds that they took.
PackedResults = tuple[list[object], list[int], float]


class ResultFile(NamedTuple):
    path: str
    name: str  # The path must lead to this name. A path under /proc may be another process's, in another container.


class ResultWriter:
    """The process's side. It raises OSError if there is no room for the file."""

    def __init__(self) -> None:
        descriptor, path = tempfile.mkstemp(prefix="coded-exec-", suffix=".results")
        self.file = ResultFile(path, os.path.basename(path))
        if os.path.exists(proc := f"/proc/{os.getpid()}/fd/{descriptor}"):
            # Then a kill leaves no file behind.
            os.unlink(path)
            self.file = self.file._replace(path=proc)
        if os.write(descriptor, bytes(FILE_BYTES)) < FILE_BYTES:
            raise OSError("the disk is full")
        self._map = mmap.mmap(descriptor, FILE_BYTES)
        self._header = memoryview(self._map)[: _HEADER.size].cast("Q")

    def begin(self, batch: int) -> None:
        self._header[_END] = _HEADER.size
        self._header[_BATCH] = batch

    def add(self, result: object, failed: bool, seconds: float) -> bool:
        """Returns whether the batch may go on to its next call."""
        header, data = self._header, pickle.dumps((result, failed, seconds))
        start = header[_END]
        if start + len(data) > FILE_BYTES:
            return False
        self._map[start : start + len(data)] = data
        header[_END] = start + len(data)
        return header[_RECLAIMED] != header[_BATCH]


def reclaim(file: ResultFile, batch: int) -> PackedResults:
    """Stops the batch after its present call, and returns the results before it. It must run on the process's node."""
    if file.name not in os.path.realpath(file.path):
        raise FileNotFoundError(file.path)
    with open(file.path, "r+b", buffering=0) as opened:
        opened.write(struct.pack("Q", batch))
        _, writing, end = _HEADER.unpack(os.pread(opened.fileno(), _HEADER.size, 0))
        data = os.pread(opened.fileno(), end - _HEADER.size, _HEADER.size) if writing == batch else b""
    results: list[object] = []
    stream, failures, seconds = io.BytesIO(data), [], 0.0
    while stream.tell() < len(data):
        result, failed, seconds = pickle.load(stream)
        failures += [len(results)] if failed else []
        results.append(result)
    return results, failures, seconds


def discard(file: ResultFile) -> None:
    """Removes the file of a process that has been killed, on a system where it needed a name."""
    if os.path.basename(file.path) == file.name:
        with contextlib.suppress(OSError):
            os.unlink(file.path)
