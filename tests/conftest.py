"""The Ray, the clusters and the executor that tests share, and the order in which the tests run.

Most of the suite's time goes to starting Ray processes, about a second of a core each, and every idle one takes
1% of a core. So the tests that can share processes run one after another, and those processes end with the last.
The product starts the shared Ray, so it is on loopback with or without a wrapper.
"""

import contextlib
import gc
import os
import signal

import pytest
from hypothesis import settings
from support import eventually, running
from three_nodes import ThreeNodes

import coded_exec as ce

os.environ.pop("RAY_ADDRESS", None)  # or the tests would join the developer's own cluster
# Or Ray would look at the log of every worker that ever lived, ten times a second.
os.environ |= {"RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0", "RAY_LOG_MONITOR_MAX_OPEN_FILES": "30"}
os.environ["REPORTER_UPDATE_INTERVAL_MS"] = "600000"  # for a dashboard, which no test reads
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, on cores that the workers need
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores Ctrl-C for a job in the background
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# What a test may need, as a fixture or a marker, in the order in which such tests run. Those with a Ray of their
# own come before the shared Ray starts. Those that need nothing come last: they are short, so the processes of
# pytest-xdist finish together.
NEEDS = ["three_nodes", "own_ray", "cluster", "small", "pool", "ray_session"]
SHARED_ACROSS_FILES = {"three_nodes", "cluster", "small", "pool"}
GROUP = pytest.StashKey[str]()

_shared = {}  # what the running group of tests shares, by the name of its fixture
_closing = contextlib.ExitStack()


def pytest_configure(config):
    config.addinivalue_line("markers", "own_ray: starts a Ray of its own, in another process")


def _rank_and_group(item):
    """A test's place in the order, and the name of the group that it runs with, in one process."""
    has = {*item.fixturenames, *(mark.name for mark in item.iter_markers())}
    need = next((need for need in NEEDS if need in has), None)
    rank = NEEDS.index(need) if need else len(NEEDS)
    if need not in SHARED_ACROSS_FILES:
        return rank, f"{item.path.parent.name}/{item.path.stem}/{need or 'plain'}"
    if need == "small" and hasattr(item, "callspec") and item.callspec.params.get("transport") == "ray":
        return rank, "small/ray"
    return rank, need


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_rank_and_group)
    for item in items:
        _, item.stash[GROUP] = _rank_and_group(item)
        item.add_marker(pytest.mark.xdist_group(item.stash[GROUP]))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through every test and every library


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        if nextitem is None or nextitem.stash[GROUP] != item.stash[GROUP]:
            _end_group()


def _share(name, start):
    """The group's context manager of that name. The first test to ask for it calls `start` and enters it."""
    if name not in _shared:
        _shared[name] = _closing.enter_context(start())
    return _shared[name]


def _end_group():
    _shared.clear()
    _closing.close()


@pytest.fixture(scope="session")
def ray_session():
    """Keeps Ray up, so that a test's own `Cluster` joins it and starts only its workers."""
    from coded_exec.backend.session import connection

    with connection(None):
        yield
        _end_group()


@pytest.fixture
def cluster(ray_session):
    """Twelve shared workers on the direct transport. A test that harms workers takes `small` instead."""
    cluster = _share("cluster", lambda: ce.Cluster(workers=12, timeout=60))
    yield cluster
    cluster.stragglers = None


@pytest.fixture
def transport():
    """The transport of `small`. A test that exercises the transport replaces this by `on_both_transports`."""
    return "direct"


@pytest.fixture
def small(ray_session, transport, tmp_path_factory):
    """Four shared workers, which log to `log_path`. They restart by themselves, so tests may kill them."""

    def start():
        log = tmp_path_factory.mktemp("log") / "run.jsonl"
        cluster = ce.Cluster(4, transport=transport, log=log, timeout=60)
        cluster.log_path = log
        return cluster

    cluster = _share(f"small/{transport}", start)
    eventually(lambda: all(worker.state == "up" and running(worker.pid) for worker in cluster.workers))
    yield cluster
    cluster.stragglers = None


@pytest.fixture
def pool(ray_session, tmp_path_factory):
    """A shared executor of two slots. `logged(name)` gives the records whose names begin so."""

    def start():
        log = tmp_path_factory.mktemp("log") / "pool.jsonl"
        pool = ce.Executor(2, log=log)
        pool.logged = lambda name: [record for record in ce.read_log(log) if record.name.startswith(name)]
        return pool

    return _share("pool", start)


@pytest.fixture
def three_nodes():
    """A shared Ray of three nodes, whose `run(script, folder)` runs a script in a driver on the head."""
    return _share("three_nodes", ThreeNodes)


@pytest.fixture
def first_attempt(tmp_path):
    """A function that says whether this is an item's first attempt. Its `pid(item)` gives that attempt's process."""

    def first(item):
        try:
            with open(tmp_path / str(item), "x") as file:
                file.write(str(os.getpid()))
        except FileExistsError:
            return False
        return True

    first.pid = lambda item: int((tmp_path / str(item)).read_text())
    return first
