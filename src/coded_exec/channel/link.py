"""Sends and receives frames on a connected socket. The master and the worker each have one end."""

import socket
import ssl
import struct
import sys
from collections import deque
from collections.abc import Sequence

from .frames import LARGE_BYTES, Buffer, FrameParser, Message

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
# Three fields of Linux's `struct tcp_info`: retransmissions, unanswered probes, and milliseconds since the last ACK.
_TCP_INFO = struct.Struct("2xBB52xI")


class Link:
    """No method blocks. A peer that has gone, or that sends a malformed frame, causes an OSError."""

    def __init__(self, connected: socket.socket, parser: FrameParser | None = None) -> None:
        connected.setblocking(False)
        self.socket = connected
        self._unsent: deque[Buffer] = deque()  # what has been queued, and not yet taken by the socket
        self._tls = connected if isinstance(connected, ssl.SSLSocket) else None
        self.parser = parser or FrameParser()
        # Whether the last send would have blocked. TLS must then be offered the same bytes again, so `queue` may
        # not add to a buffer.
        self._blocked = False

    @property
    def can_bypass(self) -> bool:
        """Whether the socket may be used directly: it has no TLS, and no frame is partly sent or partly received."""
        return self._tls is None and not self._unsent and self.parser.is_between_frames

    def queue(self, buffers: Sequence[Buffer]) -> None:
        """Keeps a packed frame for `flush`. Small ones are joined, so that they cost one system call and wake-up."""
        unsent = self._unsent
        if unsent and not self._blocked and type(last := unsent[-1]) is bytes and len(last) < LARGE_BYTES:
            unsent[-1] = last + buffers[0]
            buffers = buffers[1:]
        unsent.extend(buffers)

    def flush(self) -> bool:
        """Writes what the socket takes, and says whether nothing is left."""
        unsent = self._unsent
        try:
            while unsent:
                sent = self.socket.send(unsent[0])
                if sent == len(unsent[0]):
                    unsent.popleft()
                else:
                    unsent[0] = memoryview(unsent[0])[sent:]
        except _WOULD_BLOCK:
            self._blocked = True
            return False
        self._blocked = False
        return True

    def receive(self) -> list[Message]:
        """Reads from the socket, and returns the messages that this completes."""
        parser, messages = self.parser, []
        try:
            # In the usual case, with no TLS and no large array under way, one read is enough.
            if parser.gap is None and self._tls is None and (data := self.socket.recv(LARGE_BYTES)):
                return parser.feed(data)
            while True:
                if parser.gap is None:
                    count = len(data := self.socket.recv(LARGE_BYTES))
                    messages += parser.feed(data)
                else:
                    count = self.socket.recv_into(parser.gap)
                    messages += parser.filled(count)
                if not count:
                    raise ConnectionError("the peer closed the channel")
                # Bytes that TLS has decrypted already must be read now, since polling would not report them.
                if (messages or parser.gap is None) and (self._tls is None or not self._tls.pending()):
                    return messages
        except _WOULD_BLOCK:
            return messages

    def is_unresponsive(self, seconds: float) -> bool:
        """Whether the peer's kernel has acknowledged none of our data for that long, though it was sent again.

        Keep-alives cover only an idle connection, and TCP_USER_TIMEOUT would also drop a peer that is merely busy.
        Only Linux tells. On macOS, Ray keeps to one machine, where no peer falls silent in this way.
        """
        if sys.platform != "linux" or self.socket.family == socket.AF_UNIX:
            return False
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmissions, probes, silent_ms = _TCP_INFO.unpack(info)
        return (retransmissions >= 2 or probes >= 3) and silent_ms >= 1000 * seconds
