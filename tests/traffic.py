"""What the kernel says that this process has sent and received, as an oracle for where large values go (Linux only)."""

import contextlib
import os
import socket
import struct

import numpy as np

_COUNTS = struct.Struct(
    "120xQQ"
)  # of `struct tcp_info`: the bytes that were acknowledged, and those received


def tcp_bytes():
    """The payload sent and received so far, over all the TCP connections that are still open."""
    total = np.zeros(2)
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as copy:
                    total += _COUNTS.unpack(
                        copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTS.size)
                    )
    return total
