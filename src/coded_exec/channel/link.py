"""One end of an authenticated connection."""

import socket
import ssl
import struct
import sys
from collections import deque
from collections.abc import Sequence

from .frames import LARGE, Buffer, FrameParser, Message

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_TCP_INFO = struct.Struct("2xBB52xI")  # Linux's: retransmissions, unanswered probes, ms since the last ACK


class Link:
    """No call blocks. A dead or garbled peer raises OSError."""

    def __init__(self, connected: socket.socket, parser: FrameParser | None = None) -> None:
        connected.setblocking(False)
        self.socket = connected
        self.unsent: deque[Buffer] = deque()
        self._tls = connected if isinstance(connected, ssl.SSLSocket) else None
        self.parser = parser or FrameParser()
        self._blocked = False

    @property
    def is_plain(self) -> bool:
        """Whether the socket's next bytes begin a frame, and may be read and written past this object."""
        return self._tls is None and not self.unsent and self.parser.is_between_frames

    def queue(self, buffers: Sequence[Buffer]) -> None:
        """Small frames are joined, so that they cost one system call and one wake-up."""
        unsent = self.unsent
        if unsent and not self._blocked and type(last := unsent[-1]) is bytes and len(last) < LARGE:
            unsent[-1] = last + buffers[0]
            buffers = buffers[1:]
        unsent.extend(buffers)

    def flush(self) -> bool:
        """Writes what the socket takes, and says whether nothing is left."""
        unsent = self.unsent
        try:
            while unsent:
                sent = self.socket.send(unsent[0])
                if sent == len(unsent[0]):
                    unsent.popleft()
                else:
                    unsent[0] = memoryview(unsent[0])[sent:]
        except _WOULD_BLOCK:
            self._blocked = True  # TLS must be offered the same bytes again
            return False
        self._blocked = False
        return True

    def receive(self) -> list[Message]:
        """The messages that are now whole."""
        parser, messages = self.parser, []
        try:
            if parser.gap is None and self._tls is None and (data := self.socket.recv(LARGE)):
                return parser.feed(data)
            while True:
                if parser.gap is None:
                    count = len(data := self.socket.recv(LARGE))
                    messages += parser.feed(data)
                else:
                    count = self.socket.recv_into(parser.gap)
                    messages += parser.filled(count)
                if not count:
                    raise ConnectionError("the peer closed the channel")
                # Decrypted bytes do not make the socket readable.
                if (messages or parser.gap is None) and (self._tls is None or not self._tls.pending()):
                    return messages
        except _WOULD_BLOCK:
            return messages

    def is_cut(self, seconds: float) -> bool:
        """Whether the peer's kernel has ignored our data for that long.

        Keep-alives cover only an idle connection, and TCP_USER_TIMEOUT would also drop a peer that is merely busy.
        """
        if sys.platform != "linux" or self.socket.family == socket.AF_UNIX:
            return False
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        resent, probes, silence = _TCP_INFO.unpack(info)
        return (resent >= 2 or probes >= 3) and silence >= 1000 * seconds
