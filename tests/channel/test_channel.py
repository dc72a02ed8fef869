"""Strangers and bad frames on the direct channel of a cluster that the test starts."""

import contextlib
import ctypes
import gc
import os
import pickle
import socket
import struct
import sys
from dataclasses import replace

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import eventually

import coded_exec as ce
from coded_exec.backend.private_ray import reserved_port
from coded_exec.channel import frames
from coded_exec.channel.handshake import Acceptor, dial
from coded_exec.channel.slots import Slots

M = np.arange(12.0).reshape(4, 3)


@pytest.fixture(scope="module")
def listening(ray_session):
    """A connection counts as lost after a fifth of the timeout."""
    port = reserved_port()
    with ce.Cluster(2, port=port, timeout=20) as cluster:
        yield cluster, ("127.0.0.1", port)


def is_refused(peer):
    """The master sends its challenge, and nothing more."""
    received = b""
    with contextlib.suppress(ConnectionError):
        while more := peer.recv(1000):
            received += more
    return len(received) <= 32


def test_strangers_are_refused_and_nothing_is_unpickled(listening, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    cluster, address = listening
    A = cluster.encode(M, 2)
    for noise in (
        pickle.dumps(Touch()).ljust(100),
        b"\xff" * 5_000_000,
        frames.pack(1, 0.0, frames.PiecesFrame(0, 1, 9, M.shape), M)[0],
    ):
        with socket.create_connection(address, 30) as peer:
            with contextlib.suppress(ConnectionError):
                peer.sendall(noise)
            assert is_refused(peer)
        assert np.array_equal(A @ np.ones(3), M.sum(axis=1))
    assert not (tmp_path / "unpickled").exists()


def test_silent_strangers_do_not_crowd_out_a_restarting_worker(listening):
    cluster, address = listening
    A = cluster.encode(M, 2)
    with contextlib.ExitStack() as strangers:
        for _ in range(150):
            strangers.enter_context(socket.create_connection(address))
        os.kill(cluster.workers[0].pid, 9)
        assert np.array_equal(A.run(np.ones(3), timeout=60).value, M.sum(axis=1))


def test_a_port_in_use_is_an_error_that_names_the_other_transport(listening):
    with pytest.raises(ce.CodedExecError, match='transport="ray"'):
        ce.Cluster(1, port=listening[1][1])


def test_an_invitation_needs_its_secret_and_works_once():
    admitted = []
    with contextlib.closing(Acceptor("127.0.0.1", 0, room=4, silence=10)) as acceptor:
        invitation = acceptor.invite(admitted.append, near=True)
        with pytest.raises(ConnectionError):
            dial(replace(invitation, secret=b"a guess"))
        with dial(invitation):
            eventually(lambda: admitted)
        with pytest.raises(ConnectionError):
            dial(invitation)
    admitted.pop().close()
    assert not admitted


def socket_to(pid, port):
    """The master's end of its connection with the worker in that process."""
    theirs = {link.laddr.port for link in psutil.Process(pid).net_connections() if link.raddr[1:] == (port,)}
    for each in gc.get_objects():
        if type(each) is socket.socket and each.family == socket.AF_INET:
            with contextlib.suppress(OSError):  # it is closed, or it only listens
                if each.getsockname()[1] == port and each.getpeername()[1] in theirs:
                    return each
    raise AssertionError("the worker is not connected")


def discard_arrivals(connection):
    """Has the kernel drop every packet that comes in, as a firewall would."""
    program = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))  # BPF: return 0
    connection.setsockopt(socket.SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(program)))


def unacknowledged(connection):
    return struct.unpack_from("24xI", connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 28))[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs socket filters")
def test_connections_that_a_firewall_drops_are_made_again_within_the_timeout(listening):
    """Worker 0 is cut off before its task is sent, and worker 1 between its task and its reply."""
    cluster, (_, port) = listening
    A, pids = cluster.encode(M, 2), [worker.pid for worker in cluster.workers]
    before_the_task, before_the_reply = (socket_to(pid, port) for pid in pids)
    discard_arrivals(before_the_task)
    cluster.stragglers = ce.Stragglers.fixed({1: 2})
    future = A.submit(np.ones(3))
    cluster.stragglers = None
    eventually(lambda: future.running() and not unacknowledged(before_the_reply))
    discard_arrivals(before_the_reply)
    result = future.result()
    assert np.array_equal(result.value, M.sum(axis=1))
    for worker in 0, 1:
        outcomes = [attempt.outcome for attempt in result.record.attempts if attempt.worker == worker]
        assert outcomes == ["failed", "done"]
    assert [worker.pid for worker in cluster.workers] == pids


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ([200, 1], 0),
        ([2, 0, 1, 99, [1]], 8),
        ([2, 0, 1, 9, [1] * 99], 8),
        ([2, 0, 1, 9, [2]], 8),
        ([2, 0, 1, 9, [2**30, 2**30]], 2**20),
        ([2, 0, 1, 9, [2**57]], 2**60),
        ([3, 0], 8),
        ("text", 0),
    ],
    ids=["kind", "dtype", "dimensions", "short", "shape", "size", "body", "no frame"],
)
def test_a_malformed_or_oversized_frame_ends_the_link(fields, size):
    encoded = msgspec.msgpack.encode(fields)
    with pytest.raises(ConnectionError, match=r"malformed|oversized"):
        frames.FrameParser().feed(struct.pack("<QdQQ", 1, 0.0, len(encoded), size) + encoded + bytes(40))


@given(st.lists(st.sampled_from([0, 1, 7, 8191, 8192, 8193, 30_000]), max_size=5), st.integers(50, 90_000))
def test_frames_survive_any_cutting_of_the_stream(lengths, cut):
    sent = [
        (
            job,
            0.25,
            frames.RunFrame(0, 1, 5, 9, (length, 1), delays=(0.5,)),
            np.arange(length, dtype=float).reshape(-1, 1),
        )
        if length
        else (job, 0.0, frames.StopFrame(3), None)
        for job, length in enumerate(lengths)
    ]
    stream, parser, got = (
        memoryview(b"".join(b"".join(frames.pack(*each)) for each in sent)),
        frames.FrameParser(),
        [],
    )
    while stream:
        count = min(cut, len(stream), len(parser.gap or stream))
        if parser.gap is None:
            got += parser.feed(bytes(stream[:count]))
        else:
            parser.gap[:count] = stream[:count]
            got += parser.filled(count)
        stream = stream[count:]
    assert [message[:3] for message in got] == [message[:3] for message in sent]
    for (*_, array), (*_, original) in zip(got, sent, strict=True):
        assert np.array_equal(array, original) and (array is None or array.flags.aligned)


def test_memory_is_shared_on_a_python_that_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    slots = Slots.create()
    slots.array(3, 0, (2,))[:] = 7, 9
    assert Slots.find(slots.address).array(3, 0, (2,)).tolist() == [7, 9]
    assert not os.get_inheritable(int(slots.address[0].rpartition("/")[2]))
