"""Carries what the actors of a private Ray print to the driver's `sys.stdout` and `sys.stderr`.

Ray's own forwarding polls log files, so it loses what is printed just before the driver exits. It also drops lines
that look alike. Instead, each actor points its two standard descriptors at pipes, and hands the reading ends to the
driver through a Unix socket. A thread of the driver copies from them. With a pipe for each writer, lines stay whole
although the actors buffer nothing, and so a killed actor loses nothing.

Ray takes some milliseconds to end an actor that we kill, and native code sometimes aborts with a message on the way.
Users can do nothing about that, so what reaches the actor's stderr after the kill is not shown.
"""

import codecs
import contextlib
import fcntl
import math
import os
import selectors
import socket
import sys
import termios
import threading
import time
from collections.abc import Iterator

SOCKET_VARIABLE = "CODED_EXEC_OUTPUT"  # It has the path of the driver's socket.
_STREAMS = {1: "stdout", 2: "stderr"}  # by descriptor
_LINE_TIMEOUT = 0.05  # seconds for which the start of a line waits for its end, before it is shown without
_READ_BYTES = 2**20  # the most that a pipe can hold
_error_pipes: dict[int, "_Pipe"] = {}  # by the pid of the actor that writes to it


def redirect_output() -> None:
    """Sends this process's output to the driver from now on. On a joined Ray, that is left to Ray."""
    if not (path := os.environ.get(SOCKET_VARIABLE)):
        return
    # If the socket has been removed, as by a cleaner of temporary files, Ray's forwarding still applies.
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as driver:
        driver.connect(path)
        # The reading ends stay open here too, since macOS may lose a descriptor that is closed while in transit.
        readers, writers = zip(*(os.pipe() for _ in _STREAMS), strict=True)
        socket.send_fds(driver, [b"%d" % os.getpid()], readers)
        for descriptor, writer in zip(_STREAMS, writers, strict=True):
            os.dup2(writer, descriptor)
            os.close(writer)


def ignore_later_errors(pid: int) -> None:
    """This actor is about to be killed. What it has written so far is still shown. It is for any thread."""
    if pipe := _error_pipes.get(pid):
        pipe.cut()


@contextlib.contextmanager
def output_copied(path: str) -> Iterator[None]:
    """Copies the output of every process that calls `redirect_output`. When the block ends, all of it is shown."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as arrivals:
        arrivals.bind(path)
        stop_reader, stop_writer = socket.socketpair()
        with stop_reader, stop_writer:
            thread = threading.Thread(
                target=_copy, args=[arrivals, stop_reader], name="coded-exec output", daemon=True
            )
            thread.start()
            try:
                yield
            finally:
                stop_writer.send(b".")
                thread.join()


class _Pipe:
    """The driver's end of one stream of one actor."""

    def __init__(self, descriptor: int, stream: str, pid: int) -> None:
        os.set_inheritable(descriptor, False)
        os.set_blocking(descriptor, False)
        self.descriptor, self._stream, self._pid = descriptor, stream, pid
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._unfinished = ""  # the text after the last newline
        self.due = math.inf  # when that is to be shown, on the monotonic clock
        self._left = sys.maxsize  # how many more bytes are to be shown
        self._lock = threading.Lock()  # keeps `cut` apart from reading and closing
        if stream == "stderr":
            _error_pipes[pid] = self

    def cut(self) -> None:
        """Nothing is to be shown beyond what the pipe holds now."""
        with self._lock:
            if self._left:
                held = fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4))
                self._left = min(self._left, int.from_bytes(held, sys.byteorder))

    def read(self) -> bool:
        """Shows the whole lines that have come, and returns whether more may come."""
        with self._lock:
            try:
                data = os.read(self.descriptor, _READ_BYTES)
            except BlockingIOError:
                return True
            wanted = data[: self._left]
            self._left -= len(wanted)
        lines, newline, self._unfinished = (self._unfinished + self._decode(wanted)).rpartition("\n")
        if newline:
            self._show(lines + newline)
            self.due = math.inf
        if self._unfinished:
            self.due = min(self.due, time.monotonic() + _LINE_TIMEOUT)
        return bool(data)

    def flush(self) -> None:
        if self._unfinished:
            self._show(self._unfinished)
        self._unfinished, self.due = "", math.inf

    def close(self) -> None:
        self.flush()
        with self._lock:
            self._left = 0
            os.close(self.descriptor)
        if _error_pipes.get(self._pid) is self:
            del _error_pipes[self._pid]

    def _show(self, text: str) -> None:
        # The stream is looked up each time, since notebooks and `redirect_stdout` replace it. If it is closed or
        # missing, the text is dropped: were this thread to end, the actors would block.
        with contextlib.suppress(Exception):
            stream = getattr(sys, self._stream)
            try:
                stream.write(text)
            except UnicodeEncodeError as error:
                stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
            stream.flush()


def _copy(arrivals: socket.socket, stop: socket.socket) -> None:
    """The thread's loop. It ends when `stop` becomes readable."""
    pipes: set[_Pipe] = set()
    with selectors.DefaultSelector() as selector:
        for each in arrivals, stop:
            selector.register(each, selectors.EVENT_READ)
        stopping = False
        while not stopping:
            due = min((pipe.due for pipe in pipes), default=math.inf)
            for key, _ in selector.select(None if due == math.inf else due - time.monotonic()):
                if key.fileobj is stop:
                    stopping = True
                elif key.fileobj is arrivals:
                    for pipe in _receive_pipes(arrivals):
                        pipes.add(pipe)
                        selector.register(pipe.descriptor, selectors.EVENT_READ, pipe)
                elif not key.data.read():
                    selector.unregister(key.fd)
                    pipes.remove(key.data)
                    key.data.close()
            now = time.monotonic()
            for pipe in pipes:
                if pipe.due <= now:
                    pipe.read()  # The line's end may have come while this thread was kept waiting.
                if pipe.due <= now:
                    pipe.flush()
    # One read empties a pipe. Its end is not awaited, since a process that a function has started may hold it open.
    for pipe in [*pipes, *_receive_pipes(arrivals)]:
        pipe.read()
        pipe.close()


def _receive_pipes(arrivals: socket.socket) -> Iterator[_Pipe]:
    """The pipes of all the processes that are waiting at the socket."""
    arrivals.setblocking(False)
    with contextlib.suppress(OSError):
        while True:
            pid, descriptors, _, _ = socket.recv_fds(arrivals, 32, len(_STREAMS))
            for descriptor, stream in zip(descriptors, _STREAMS.values(), strict=False):
                yield _Pipe(descriptor, stream, int(pid))
