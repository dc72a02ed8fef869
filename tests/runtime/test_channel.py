"""Strangers and bad frames on the direct channel of a cluster that the test starts."""

import contextlib
import os
import pickle
import socket
import struct
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import eventually

import coded_exec as ce
from coded_exec.channel import wire
from coded_exec.channel.handshake import Door, dial
from coded_exec.channel.messages import LAST

M = np.arange(12.0).reshape(4, 3)


@pytest.fixture(scope="module")
def listening(ray_session):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ce.Cluster(2, port=port, timeout=60) as cluster:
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
    for noise in (pickle.dumps(Touch()).ljust(100), b"\xff" * 5_000_000, wire.pack(LAST, 1, 0, M)[0]):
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
        assert np.array_equal(A @ np.ones(3), M.sum(axis=1))


def test_a_port_in_use_is_an_error_that_names_the_other_transport(listening):
    with pytest.raises(ce.CodedExecError, match='transport="ray"'):
        ce.Cluster(1, port=listening[1][1])


def test_an_invitation_needs_its_secret_and_works_once():
    admitted = []
    with contextlib.closing(Door("127.0.0.1", 0, room=4)) as door:
        invitation = door.invite(admitted.append)
        with pytest.raises(ConnectionError):
            dial(replace(invitation, secret=b"a guess"))
        with dial(invitation):
            eventually(lambda: admitted)
        with pytest.raises(ConnectionError):
            dial(invitation)
    admitted.pop().close()
    assert not admitted


@pytest.mark.parametrize(
    "header",
    [
        (200, 9, 1, 8, 0),
        (LAST, 99, 1, 8, 0),
        (LAST, 9, 9, 8, 0),
        (LAST, 9, 1, 2**60, 0),
        (LAST, 9, 2, 2**30, 2**30),
    ],
    ids=["kind", "dtype", "dimensions", "side", "size"],
)
def test_a_malformed_or_oversized_frame_ends_the_link(header):
    kind, dtype, dimensions, rows, columns = header
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(ConnectionError, match=r"malformed|oversized"):
        theirs.sendall(
            struct.pack("<QBBB?HHQ4Q", 1, kind, dtype, dimensions, True, 0, 0, 0, rows, columns, 0, 0)
        )
        wire.Link(ours).receive()


@given(st.lists(st.sampled_from([0, 1, 7, 8191, 8192, 30_000]), max_size=5), st.integers(1000, 90_000))
def test_frames_survive_any_cutting_of_the_stream(lengths, cut):
    arrays = [np.arange(length, dtype=float).reshape(-1, 1) for length in lengths]
    stream = b"".join(b"".join(wire.pack(LAST, job, 0, a, delays=[0.5])) for job, a in enumerate(arrays))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        link, sender, frames = wire.Link(ours), wire.Link(theirs), []
        for start in range(0, len(stream), cut):
            sender.send([stream[start : start + cut]])
            for _ in range(40):
                frames += link.receive()
                sender.send()
    assert [(job, delays) for _, job, _, _, delays, _ in frames] == [
        (job, (0.5,)) for job in range(len(arrays))
    ]
    assert all(np.array_equal(frame[-1], array) for frame, array in zip(frames, arrays, strict=True))
