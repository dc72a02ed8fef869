import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from harness import disturb


def soon(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_ctrl_c_resumes_the_paused_and_ends_the_busy():
    with pytest.raises(KeyboardInterrupt), disturb.busy_processes(1) as (busy,):
        process = psutil.Process(busy.pid)
        with pytest.raises(KeyboardInterrupt), disturb.pauses([process], pause=60, gap=1, seed=0):
            soon(lambda: process.status() == psutil.STATUS_STOPPED)
            raise KeyboardInterrupt
        soon(lambda: process.status() == psutil.STATUS_RUNNING)
        raise KeyboardInterrupt
    assert not process.is_running()


def test_only_ray_workers_on_this_host_may_be_paused(cluster):
    first, *others = cluster.workers
    assert [process.pid for process in disturb.local_workers(cluster)] == [w.pid for w in cluster.workers]
    for stranger in replace(first, node="another host"), replace(first, pid=psutil.Process().pid):
        assert disturb.local_workers(SimpleNamespace(workers=[stranger, *others])) is None
