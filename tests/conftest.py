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
    from coded_exec.backend.session import connection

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


@pytest.fixture(scope="module", params=["direct", "ray"])
def four(request, ray_session, tmp_path_factory):
    """Four workers on each transport, with a log. They restart by themselves, so tests may kill them."""
    log = tmp_path_factory.mktemp("log") / "run.jsonl"
    with ce.Cluster(4, transport=request.param, log=log, timeout=60) as cluster:
        cluster.log_path, cluster.transport_name = log, request.param
        yield cluster


@pytest.fixture
def small(four):
    from support import eventually, running

    eventually(lambda: all(worker.state == "up" and running(worker.pid) for worker in four.workers))
    yield four
    four.stragglers = None


@pytest.fixture
def first_try(tmp_path):
    """Says whether this is an item's first try, and notes the process that makes it."""

    def first(item):
        try:
            with open(tmp_path / str(item), "x") as file:
                file.write(str(os.getpid()))
        except FileExistsError:
            return False
        return True

    first.pid = lambda item: int((tmp_path / str(item)).read_text())
    return first


@pytest.fixture(scope="module")
def pool(ray_session, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "pool.jsonl"
    with ce.Executor(2, log=log) as pool:
        pool.logged = lambda name: [record for record in ce.read_log(log) if record.name.startswith(name)]
        yield pool
