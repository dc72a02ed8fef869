"""A worker's shortcut for a small product that has the same form as an earlier one, as a solver's products do.

A worker wakes with cold caches, so every line of Python costs several times what it would in a loop. This path
therefore decodes and encodes nothing. It compares the request's bytes with those of requests that it has seen, and
builds the reply from the bytes of the earlier reply. Anything else is left to the worker's ordinary loop.
"""

import select
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np

from ..buffers import Array
from .frames import ALIGNMENT, ENVELOPE, ENVELOPE_BYTES, LARGE_BYTES, Buffer, Frame, RunFrame, pack
from .link import Link

MAX_TEMPLATES = 16  # When a worker has this many, it forgets them all and starts again.

# What is kept of a task: the size of its request in bytes, its frame, its argument, and the bytes of its reply that
# come before and after the result's, without the envelope. It is a plain tuple, since those unpack fastest.
ReplyTemplate = tuple[int, RunFrame, Array, Buffer, Buffer]


class FastPath:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._templates: dict[bytes, ReplyTemplate] = {}  # by the request's bytes between envelope and array
        self._frame_end = 0  # the offset at which those bytes end, in the request that was learned last
        self._readable = select.poll()
        self._readable.register(link.socket, select.POLLIN)

    def learn(self, run: RunFrame, argument: Array, reply: Frame, value: Array) -> None:
        """Keeps a template of a task that was answered with `value`, if its request and reply are small enough."""
        inline = None if run.address else argument
        argument_size, value_size = 0 if run.address else argument.nbytes, value.nbytes
        # The whole request must come in one read, with its frame, and the reply must pack into one buffer.
        if argument_size >= LARGE_BYTES // 2 or value_size >= LARGE_BYTES:
            return
        if len(self._templates) >= MAX_TEMPLATES:
            self._templates.clear()
        (request,), (answer,) = pack(0, 0.0, run, inline), pack(0, 0.0, reply, value)
        # Each array comes last in its message, followed only by its padding.
        self._frame_end = len(request) - (argument_size + -argument_size % ALIGNMENT)
        value_start = len(answer) - (value_size + -value_size % ALIGNMENT)
        head, padding = answer[ENVELOPE_BYTES:value_start], answer[value_start + value_size :]
        signature = bytes(request[ENVELOPE_BYTES : self._frame_end])
        self._templates[signature] = len(request), run, argument, head, padding

    def answer(self, held: Mapping[int, Any]) -> bytes:
        """Waits for tasks, and answers them for as long as they match a template. `held` has the kernels, by key.

        Returns the bytes that it has read but not answered, which the caller must parse. There may be none.
        """
        link, templates, frame_end, wait = self._link, self._templates, self._frame_end, self._readable.poll
        wait()
        if not templates or not link.can_bypass:
            return b""
        receive, send = link.socket.recv, link.socket.send
        pack_envelope, unpack_envelope = ENVELOPE.pack, ENVELOPE.unpack_from
        while template := templates.get((data := receive(LARGE_BYTES))[ENVELOPE_BYTES:frame_end]):
            began, (size, run, argument, head, padding) = perf_counter(), template
            if len(data) != size or run.key not in held:
                break
            try:
                # If nothing follows the frame, the kept argument is a view of a slot, which has the new values.
                if size != frame_end:
                    argument = np.ndarray(argument.shape, argument.dtype, data, frame_end)
                value = held[run.key].at_once(run, argument)
            except Exception:  # The ordinary loop will run the task again, and report the error.
                break
            job = unpack_envelope(data)[0]
            reply = pack_envelope(job, perf_counter() - began) + head + value.tobytes() + padding
            try:
                sent = send(reply)
            except BlockingIOError:
                sent = 0
            if sent < len(reply):
                link.queue([reply[sent:]])
                return b""
            wait()
        return data
