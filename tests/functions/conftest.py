import os

import pytest

import coded_exec as ce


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
