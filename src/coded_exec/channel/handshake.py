"""Admission to the direct channel. Each side proves that it holds a secret which never crosses the channel."""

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

PATIENCE = 5.0  # seconds for each step
_NONCE, _PROOF, _NAME = 32, 32, 16


@dataclass(frozen=True)
class Invitation:
    """Handed to one worker through Ray, and good for one connection."""

    host: str
    port: int
    local: str  # a Unix socket, for a worker on the master's own node
    silence: float  # seconds after which a connection counts as lost
    name: bytes = field(default_factory=lambda: secrets.token_bytes(_NAME))
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def proof(self, role: bytes, nonces: bytes) -> bytes:
        return hmac.digest(self.secret, role + nonces, "sha256")


def dial(invitation: Invitation) -> socket.socket:
    """The worker's side."""
    with contextlib.ExitStack() as undo:
        peer = undo.enter_context(_reach(invitation))
        _tune(peer, invitation.silence)
        if context := _tls(ssl.PROTOCOL_TLS_CLIENT):
            peer = undo.enter_context(context.wrap_socket(peer))
        ours = secrets.token_bytes(_NONCE)
        nonces = _exactly(peer, _NONCE) + ours
        peer.sendall(invitation.name + ours + invitation.proof(b"worker", nonces))
        if not hmac.compare_digest(_exactly(peer, _PROOF), invitation.proof(b"master", nonces)):
            raise ConnectionError("what listens there is not this cluster's master")
        undo.pop_all()
        return peer


def _reach(invitation: Invitation) -> socket.socket:
    if invitation.local:
        near = socket.socket(socket.AF_UNIX)
        near.settimeout(PATIENCE)
        if near.connect_ex(invitation.local) == 0:
            return near
        near.close()
    return socket.create_connection((invitation.host, invitation.port), PATIENCE)


def _tune(peer: socket.socket, silence: float) -> None:
    if peer.family == socket.AF_UNIX:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)  # unlike TCP's, it does not grow
    else:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        step = max(1, int(silence / 4))
        for name, value in ("TCP_KEEPIDLE", step), ("TCP_KEEPINTVL", step), ("TCP_KEEPCNT", 3):
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Acceptor:
    """The master's listening sockets. Handshakes run on threads of their own, so no stranger delays a job."""

    def __init__(self, host: str, port: int, room: int, silence: float) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._context = _tls(ssl.PROTOCOL_TLS_SERVER)
        self._listeners = [socket.create_server((host, port), family=family, backlog=1024)]
        self.host, self.port, self._local = host, self._listeners[0].getsockname()[1], ""
        if sys.platform == "linux" and not port:  # a port that the user chose is the only way in
            self._local = f"\0coded-exec-{secrets.token_hex(16)}"
            self._listeners.append(socket.create_server(self._local, family=socket.AF_UNIX, backlog=1024))
        self._room, self._silence = room, silence
        self._lock = threading.Lock()
        self._invited: dict[bytes, tuple[Invitation, Callable[[socket.socket], None]]] = {}
        self._waiting: dict[socket.socket, None] = {}
        for listener in self._listeners:
            listener.settimeout(1)  # on some systems, closing a socket does not wake its accept()
            threading.Thread(
                target=self._accept, args=[listener], name="coded-exec acceptor", daemon=True
            ).start()

    def invite(self, admitted: Callable[[socket.socket], None], near: bool) -> Invitation:
        invitation = Invitation(self.host, self.port, self._local if near else "", self._silence)
        self._invited[invitation.name] = invitation, admitted
        return invitation

    def withdraw(self, invitation: Invitation) -> None:
        self._invited.pop(invitation.name, None)

    def close(self) -> None:
        for listener in self._listeners:
            _hang_up(listener)
            listener.close()

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                peer, _ = listener.accept()
                with self._lock:
                    self._waiting[peer] = None
                    if len(self._waiting) > self._room:  # silent strangers must not crowd out a worker
                        oldest = next(iter(self._waiting))
                        del self._waiting[oldest]
                        _hang_up(oldest)
                threading.Thread(
                    target=self._greet, args=[peer], name="coded-exec greeting", daemon=True
                ).start()

    def _greet(self, arrival: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo, arrival:
            try:
                peer = undo.enter_context(arrival.dup())  # TLS takes over the socket that it is given
                peer.settimeout(PATIENCE)
                _tune(peer, self._silence)
                if self._context:
                    peer = undo.enter_context(self._context.wrap_socket(peer, server_side=True))
                ours = secrets.token_bytes(_NONCE)
                peer.sendall(ours)
                reply = _exactly(peer, _NAME + _NONCE + _PROOF)
            finally:
                with self._lock:
                    self._waiting.pop(arrival, None)
            nonces = ours + reply[_NAME:-_PROOF]
            if entry := self._invited.get(reply[:_NAME]):
                invitation, admitted = entry
                if hmac.compare_digest(reply[-_PROOF:], invitation.proof(b"worker", nonces)):
                    self.withdraw(invitation)
                    peer.sendall(invitation.proof(b"master", nonces))
                    undo.pop_all()
                    admitted(peer)


def _tls(protocol: int) -> ssl.SSLContext | None:
    """Where Ray uses TLS, the channel does too, with the same certificates on both sides."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(protocol)
    context.check_hostname = False  # the secret says who the peer is
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    return context


def _exactly(peer: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := peer.recv(count - len(data))):
            raise ConnectionError("the peer hung up")
        data += more
    return data


def _hang_up(peer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)
