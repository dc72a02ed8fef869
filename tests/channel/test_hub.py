"""Real hubs on loopback, with the test in the place of the master."""

import contextlib
import queue
import ssl
import threading

import numpy as np
import pytest
from support import eventually, tls_settings

from coded_exec.channel.frames import AskFrame, FreeFrame, RouteFrame
from coded_exec.channel.handshake import Acceptor, Invitation, dial
from coded_exec.channel.hub import Hub, Span
from coded_exec.scheduling.chain_plan import ARGUMENT
from coded_exec.shipping import kinds

KEY, ENTRIES = b"the cluster's key", 300_001
RNG = np.random.default_rng(0)


class Peer:
    def __init__(self, stack, key=KEY):
        invitation, self.reports = Invitation("", 0, "", 10, key), queue.SimpleQueue()
        self.hub = Hub(
            lambda address: dial(invitation.for_hub(*address)),
            kinds.add,
            lambda *news: self.reports.put(news),
        )
        acceptor = Acceptor("127.0.0.1", 0, 4, 10, key)
        acceptor.admit_hubs(self.hub.serve)
        self.address = acceptor.host, acceptor.port
        stack.callback(self.hub.close), stack.callback(acceptor.close)

    def keep(self, name, *arrays):
        ends = np.cumsum([array.nbytes for array in arrays]).tolist()
        spans = [Span(end - array.nbytes, end, array.dtype) for array, end in zip(arrays, ends, strict=True)]
        content = np.frombuffer(b"".join([*arrays, b"a list"]), np.uint8)
        self.hub.keep(1, name, content, spans)
        return content

    def route(self, size, pulls, adds=(), offset=0):
        self.hub.obey(
            1, RouteFrame(size, offset, [(name, peer.address) for name, peer in pulls.items()], adds)
        )

    def progress(self):
        while not self.reports.empty():
            self.reports.get()
        self.hub.obey(1, AskFrame())
        return self.reports.get()[1]

    def total(self):
        return self.reports.get(timeout=30)[2]


@pytest.fixture
def peers():
    with contextlib.ExitStack() as stack:
        yield lambda count, **options: [Peer(stack, **options) for _ in range(count)]


def terms():
    scale = 10.0 ** RNG.integers(-8, 8, ENTRIES)
    return (
        RNG.standard_normal(7) * 1j,
        RNG.integers(-99, 99, 3),
        (RNG.standard_normal(ENTRIES) * scale).astype("f4"),
    )


@pytest.mark.parametrize("tls", [False, True])
def test_a_chain_adds_in_order_whichever_order_its_orders_come_in(peers, tls, monkeypatch, tmp_path):
    for variable, value in tls_settings(tmp_path).items() if tls else ():
        monkeypatch.setenv(variable, value)
    (a, b, master), values = peers(3), [terms() for _ in range(4)]
    size = a.keep((0, 1), *values[0]).size
    master.route(size, {(0, 4): b})
    b.route(size, {(0, 1): a}, [((2, 4), [(2, 3), (3, 4)]), ((0, 4), [(0, 1), (1, 2), (2, 4)])])
    for part in 3, 2, 1:
        b.keep((part, part + 1), *values[part])
    expected = [(w + x) + (y + z) for w, x, y, z in zip(*values, strict=True)]
    assert master.total().tobytes() == b"".join([*expected, b"a list"])
    assert {type(peer) is ssl.SSLSocket for peer in b.hub._served} == {tls}


def test_a_pull_goes_on_from_its_offset_at_another_source(peers):
    stalled, other, master = peers(3)
    first, second = stalled.keep((0, 1), np.zeros(ENTRIES)), other.keep((0, 1), np.ones(ENTRIES))
    stalled.hub._jobs[1].values[0, 1].ready = 2**20
    master.route(first.size, {(0, 1): stalled})
    eventually(lambda: dict(master.progress().ready)[0, 1] > 2**20 - 2**16)
    master.route(first.size, {(0, 1): other}, offset=2**19)
    entries = master.total()[: 8 * ENTRIES].view(float)
    assert not entries[: 2**16].any() and entries[2**17 :].all() and second.size == first.size


def test_only_the_longest_running_total_is_kept_and_nothing_outlives_its_job(peers):
    worker, puller = peers(2)
    for name in (0, 1), (0, 3), (0, 2), (5, 6):
        size = worker.keep(name, np.ones(9)).size
    assert dict(worker.progress().ready) == {(0, 3): size, (5, 6): size}
    puller.route(size, {ARGUMENT: worker})  # which never comes
    eventually(lambda: worker.hub._served)
    for peer in worker, puller:
        peer.hub.obey(1, FreeFrame())
        assert peer.progress().ready == [] and peer.hub.argument(1) is None
    eventually(lambda: not worker.hub._served)
    eventually(lambda: "coded-exec pull" not in {thread.name for thread in threading.enumerate()})


def test_an_overflow_is_reported_and_its_bytes_are_not_sent(peers):
    worker, master = peers(2)
    for part in range(2):
        size = worker.keep((part, part + 1), np.full(9, 2**62)).size
    worker.route(size, {}, [((0, 2), [(0, 1), (1, 2)])])
    master.route(size, {(0, 2): worker})
    eventually(lambda: worker.progress().failed)
    assert master.progress().ready == [((0, 2), 0)]


def test_another_clusters_hub_is_refused(peers):
    (ours,) = peers(1)
    with pytest.raises(ConnectionError):
        dial(Invitation("", 0, "", 10, b"another key").for_hub(*ours.address))
    dial(Invitation("", 0, "", 10, KEY).for_hub(*ours.address)).close()
