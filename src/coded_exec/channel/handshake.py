"""How a worker connects to the master's socket, and how each makes sure of the other.

The master sends the worker an `Invitation` through Ray, with a secret in it. Each side then proves that it holds the
secret, which never crosses the socket:

    master to worker   a nonce
    worker to master   the invitation's name, a second nonce, and an HMAC of both nonces
    master to worker   another HMAC of both nonces

No frame is read from a peer until it has passed. One hub connects to another in the same way, with a secret that
each derives from the cluster's signing key.
"""

import contextlib
import hmac
import os
import secrets
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

HANDSHAKE_TIMEOUT = 5.0  # seconds for connecting, and for each read or write of the handshake
MAX_STRANGERS = 64  # handshakes that may be under way at once, on top of the master's one for each worker
_NONCE_BYTES, _PROOF_BYTES, _NAME_BYTES = 32, 32, 16
_HUB_NAME = b"hub".ljust(_NAME_BYTES)  # of the one invitation that all hubs share


@dataclass(frozen=True)
class Invitation:
    """What one worker needs in order to connect. It is good for one connection, unless it is a hub's."""

    host: str
    port: int
    unix_path: str  # of a Unix socket, for a worker on the master's own node. It is empty for others.
    silence: float  # seconds without an acknowledgement, after which a connection counts as lost
    signing_key: bytes = field(repr=False)  # the same for all of a cluster's workers: see shipping/values.py
    name: bytes = field(default_factory=lambda: secrets.token_bytes(_NAME_BYTES))
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def for_hub(self, host: str, port: int) -> "Invitation":
        """What any of the cluster's hubs needs in order to pull from the hub at that address."""
        secret = hmac.digest(self.signing_key, _HUB_NAME, "sha256")
        return Invitation(host, port, "", self.silence, self.signing_key, _HUB_NAME, secret)

    def proof(self, role: bytes, nonces: bytes) -> bytes:
        """The role is part of the proof, so that one side's cannot be replayed as the other's."""
        return hmac.digest(self.secret, role + nonces, "sha256")


def dial(invitation: Invitation) -> socket.socket:
    """Connects a worker to the master, and returns the socket once both have passed the handshake."""
    with contextlib.ExitStack() as undo:
        peer = undo.enter_context(_connect(invitation))
        _set_options(peer, invitation.silence)
        if context := _tls_context(ssl.PROTOCOL_TLS_CLIENT):
            peer = undo.enter_context(context.wrap_socket(peer))
        ours = secrets.token_bytes(_NONCE_BYTES)
        nonces = receive_exactly(peer, _NONCE_BYTES) + ours
        peer.sendall(invitation.name + ours + invitation.proof(b"worker", nonces))
        if not hmac.compare_digest(receive_exactly(peer, _PROOF_BYTES), invitation.proof(b"master", nonces)):
            raise ConnectionError("what listens there is not this cluster's master")
        undo.pop_all()
        return peer


def _connect(invitation: Invitation) -> socket.socket:
    """Prefers the Unix socket, but falls back on TCP where that cannot be reached, as from another container."""
    if invitation.unix_path:
        near = socket.socket(socket.AF_UNIX)
        near.settimeout(HANDSHAKE_TIMEOUT)
        if near.connect_ex(invitation.unix_path) == 0:
            return near
        near.close()
    return socket.create_connection((invitation.host, invitation.port), HANDSHAKE_TIMEOUT)


def _set_options(peer: socket.socket, silence: float) -> None:
    if peer.family == socket.AF_UNIX:
        # Unlike TCP's, this send buffer does not grow by itself, so ask for 4 MiB.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
    else:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # One idle step and three unanswered probes, a step apart, add up to about `silence`.
        step = max(1, int(silence / 4))
        idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"  # macOS has the second.
        for name, value in (idle, step), ("TCP_KEEPINTVL", step), ("TCP_KEEPCNT", 3):
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Acceptor:
    """Listens for the master or a hub. Each handshake has a thread of its own, so a stranger cannot delay a job."""

    def __init__(self, host: str, port: int, room: int, silence: float, signing_key: bytes = b"") -> None:
        """`room` is how many handshakes may be under way at once. With port 0, the system picks a port.

        The master's acceptor makes the cluster's signing key, and a worker's is given it.
        """
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._tls = _tls_context(ssl.PROTOCOL_TLS_SERVER)
        self._listeners = [socket.create_server((host, port), family=family, backlog=1024)]
        self.host, self.port, self._unix_path = host, self._listeners[0].getsockname()[1], ""
        # If the user chose a port, that is to be the only way in.
        if sys.platform == "linux" and not port and not signing_key:
            self._unix_path = f"\0coded-exec-{secrets.token_hex(16)}"  # an abstract socket, which has no file
            self._listeners.append(socket.create_server(self._unix_path, family=socket.AF_UNIX, backlog=1024))
        self._room, self._silence = room, silence
        self._lock = threading.Lock()  # guards `_pending`
        self.signing_key = signing_key or secrets.token_bytes(32)
        # The open invitations by name, each with the function to call with the socket of the worker that uses it.
        self._invited: dict[bytes, tuple[Invitation, Callable[[socket.socket], None]]] = {}
        self._pending: dict[socket.socket, None] = {}  # sockets in mid-handshake, oldest first
        for listener in self._listeners:
            listener.settimeout(1)  # On some systems, closing a socket does not wake its accept().
            _start_thread("acceptor", self._accept, listener)

    def invite(self, admitted: Callable[[socket.socket], None], near: bool) -> Invitation:
        """`admitted` will be called with the socket, on another thread. `near` offers the Unix socket too."""
        invitation = Invitation(
            self.host, self.port, self._unix_path if near else "", self._silence, self.signing_key
        )
        self._invited[invitation.name] = invitation, admitted
        return invitation

    def admit_hubs(self, serve: Callable[[socket.socket], None]) -> Invitation:
        """`serve` will be called with each hub's socket, on a thread that it may keep."""
        own = Invitation(self.host, self.port, "", self._silence, self.signing_key)
        self._invited[_HUB_NAME] = own.for_hub(self.host, self.port), serve
        return own

    def withdraw(self, invitation: Invitation) -> None:
        self._invited.pop(invitation.name, None)

    def close(self) -> None:
        for listener in self._listeners:
            hang_up(listener)
            listener.close()

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                peer, _ = listener.accept()
                with self._lock:
                    self._pending[peer] = None
                    if len(self._pending) > self._room:  # Idle strangers must not keep a worker out.
                        oldest = next(iter(self._pending))
                        del self._pending[oldest]
                        hang_up(oldest)
                _start_thread("greeting", self._greet, peer)

    def _greet(self, arrival: socket.socket) -> None:
        """The master's side of the handshake. A peer that fails it is disconnected, and told nothing."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo, arrival:
            try:
                # TLS takes over the socket that it is given, and `_accept` must still be able to hang up.
                peer = undo.enter_context(arrival.dup())
                peer.settimeout(HANDSHAKE_TIMEOUT)
                _set_options(peer, self._silence)
                if self._tls:
                    peer = undo.enter_context(self._tls.wrap_socket(peer, server_side=True))
                ours = secrets.token_bytes(_NONCE_BYTES)
                peer.sendall(ours)
                reply = receive_exactly(peer, _NAME_BYTES + _NONCE_BYTES + _PROOF_BYTES)
            finally:
                with self._lock:
                    self._pending.pop(arrival, None)
            name, proof = reply[:_NAME_BYTES], reply[-_PROOF_BYTES:]
            nonces = ours + reply[_NAME_BYTES:-_PROOF_BYTES]
            if entry := self._invited.get(name):
                invitation, admitted = entry
                if hmac.compare_digest(proof, invitation.proof(b"worker", nonces)):
                    if name != _HUB_NAME:
                        self.withdraw(invitation)
                    peer.sendall(invitation.proof(b"master", nonces))
                    undo.pop_all()
                    arrival.close()  # or the connection would outlive the closing of `peer`
                    admitted(peer)


def _start_thread(name: str, serve: Callable[[socket.socket], None], served: socket.socket) -> None:
    threading.Thread(target=serve, args=[served], name=f"coded-exec {name}", daemon=True).start()


def _tls_context(protocol: int) -> ssl.SSLContext | None:
    """Where Ray uses TLS, the channel does too, with the same certificates on both sides."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(protocol)
    context.check_hostname = False  # The handshake's secret establishes who the peer is.
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    return context


def receive_exactly(peer: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := peer.recv(count - len(data))):
            raise ConnectionError("the peer hung up")
        data += more
    return data


def hang_up(peer: socket.socket) -> None:
    """Ends a connection from any thread. Unlike closing the socket, this wakes a thread that is waiting on it."""
    with contextlib.suppress(OSError):
        # TLS's own `shutdown` would first switch encryption off under a thread that is still writing.
        socket.socket.shutdown(peer, socket.SHUT_RDWR)
