"""A worker's hub (hub.py), with the socket on which it listens for other hubs and its own link to the master.

The worker's first link is read only between pieces. This second one has a thread of its own, so that a chain can be
routed round a fault while the worker is inside a user's function.
"""

import contextlib
import select
import threading

from ..buffers import Array
from .frames import HubAddress, ProgressFrame, pack
from .handshake import MAX_STRANGERS, Acceptor, Invitation, dial, hang_up
from .hub import Adder, Hub
from .link import Link


class WorkerHub(Hub):
    def __init__(self, invitation: Invitation, host: str, add: Adder) -> None:
        """It listens on `host` alone, which is the address that Ray uses for this node."""
        super().__init__(lambda address: dial(invitation.for_hub(*address)), add, self._send_progress)
        self._link, self._using_link = Link(dial(invitation)), threading.Lock()
        self._acceptor = Acceptor(host, 0, MAX_STRANGERS, invitation.silence, invitation.signing_key)
        self._acceptor.admit_hubs(self.serve)
        self.address: HubAddress = host, self._acceptor.port
        threading.Thread(target=self._listen, name="coded-exec hub", daemon=True).start()

    def close(self) -> None:
        super().close()
        self._acceptor.close()
        hang_up(self._link.socket)

    def _listen(self) -> None:
        readable = select.poll()
        readable.register(self._link.socket, select.POLLIN)
        try:
            with contextlib.suppress(OSError):
                while readable.poll():
                    with self._using_link:
                        messages = self._link.receive()
                    for job, _, frame, _ in messages:
                        self.obey(job, frame)
        finally:  # The master then drops the worker's other link too, and connects afresh.
            self.close()

    def _send_progress(self, job: int, frame: ProgressFrame, total: Array | None) -> None:
        with self._using_link, contextlib.suppress(OSError):
            self._link.queue(pack(job, 0.0, frame))
            while not self._link.flush():
                select.select((), [self._link.socket], ())
