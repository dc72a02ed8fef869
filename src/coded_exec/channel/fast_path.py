"""The short way for a small product that is like one before it, as a solver's are.

A worker wakes with cold caches, so every line costs several times what it would in a loop. Here the frame is only
compared with bytes that are known, and the reply is put together from bytes that were kept.
"""

import select
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np

from ..buffers import Array
from .frames import ENVELOPE, LARGE, Frame, RunFrame, pack
from .link import Link

MAX_KNOWN = 16


class FastPath:
    def __init__(self, link: Link) -> None:
        self._link, self._known = link, dict[bytes, tuple[Any, ...]]()
        self._cut = 0  # where the latest task's fields end
        self._readable = select.poll()
        self._readable.register(link.socket, select.POLLIN)

    def learn(self, run: RunFrame, argument: Array, reply: Frame, value: Array) -> None:
        if value.nbytes >= LARGE or (not run.place and argument.nbytes >= LARGE // 2):
            return
        if len(self._known) >= MAX_KNOWN:
            self._known.clear()
        (asked,), (answered,) = pack(0, 0.0, run, None if run.place else argument), pack(0, 0.0, reply, value)
        self._cut = len(asked) - (0 if run.place else argument.nbytes + 15 & -16)
        start = len(answered) - (value.nbytes + 15 & -16)
        known = len(asked), run, argument, answered[ENVELOPE.size : start], answered[start + value.nbytes :]
        self._known[bytes(asked[ENVELOPE.size : self._cut])] = known

    def answer(self, held: Mapping[int, Any]) -> bytes:
        """Waits, and answers tasks for as long as they are repeats. Returns what it has read of anything else."""
        link, known, cut, wait = self._link, self._known, self._cut, self._readable.poll
        wait()
        if not known or not link.is_plain:
            return b""
        receive, send, envelope, read, skip = (
            link.socket.recv,
            link.socket.send,
            ENVELOPE.pack,
            ENVELOPE.unpack_from,
            ENVELOPE.size,
        )
        while entry := known.get((data := receive(LARGE))[skip:cut]):
            began, (size, run, x, head, padding) = perf_counter(), entry
            if len(data) != size or run.key not in held:
                break
            try:
                value = held[run.key].at_once(
                    run, x if size == cut else np.ndarray(x.shape, x.dtype, data, cut)
                )
            except Exception:  # the long way will report it
                break
            reply = envelope(read(data)[0], perf_counter() - began) + head + value.tobytes() + padding
            try:
                sent = send(reply)
            except BlockingIOError:
                sent = 0
            if sent < len(reply):
                link.queue([reply[sent:]])
                return b""
            wait()
        return data
