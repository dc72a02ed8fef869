"""One private Ray serves all the tests. The product starts it, so it is on loopback with or without a wrapper."""

import os
import signal

import pytest
from hypothesis import settings

import coded_exec as ce

os.environ.pop("RAY_ADDRESS", None)  # or the tests would join the developer's own cluster
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores Ctrl-C for a job in the background
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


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
def cluster(shared_cluster):
    """Twelve workers on the direct transport, shared between tests. A test that harms workers makes its own."""
    yield shared_cluster
    shared_cluster.stragglers = None
