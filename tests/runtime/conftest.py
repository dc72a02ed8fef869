import pytest

import coded_exec as ce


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
