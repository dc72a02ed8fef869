"""One private Ray serves all the tests. The product starts it, so it is on loopback with or without a wrapper."""

import os
import signal
from collections import defaultdict

import pytest
from hypothesis import settings

import coded_exec as ce

os.environ.pop("RAY_ADDRESS", None)  # or the tests would join the developer's own cluster
# Or Ray would look at the log of every worker that ever lived, ten times a second.
os.environ |= {"RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0", "RAY_LOG_MONITOR_MAX_OPEN_FILES": "30"}
os.environ["REPORTER_UPDATE_INTERVAL_MS"] = "600000"  # for a dashboard, which no test reads
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, on cores that the workers need
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores Ctrl-C for a job in the background
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests run in one process, and so do all that share the twelve workers.

    Each idle Ray process takes 1% of a core. So the files that need no shared Ray run first, and the twelve
    workers end with the last test that uses them.
    """
    used = defaultdict(set)
    for item in items:
        used[item.path].update(item.fixturenames)
    items.sort(key=lambda item: ("ray_session" in used[item.path], "cluster" not in used[item.path]))
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            group = "twelve" if "cluster" in used[item.path] else f"{item.path.parent.name}/{item.path.stem}"
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def ray_session():
    """Keeps Ray up, so that a test's own `Cluster` joins it and starts only its workers."""
    from coded_exec.runtime.session import connection

    with connection(None):
        yield


@pytest.fixture(scope="session")
def shared_cluster(ray_session):
    with ce.Cluster(workers=12, timeout=60) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, request):
    """Twelve workers on the direct transport, shared between tests. A test that harms workers makes its own."""
    yield shared_cluster
    shared_cluster.stragglers = None
    if request.node is [item for item in request.session.items if "cluster" in item.fixturenames][-1]:
        shared_cluster.close()
