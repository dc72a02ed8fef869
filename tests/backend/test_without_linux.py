"""The three kinds of work, with the calls that macOS lacks taken away from the driver and the workers.

It runs on Linux, so Ray's compiled parts and psutil keep them. It shows that our code needs none, and no more.
"""

import json
import os
import sys

import pytest
from support import python

pytestmark = [pytest.mark.own_ray, pytest.mark.skipif(sys.platform != "linux", reason="it alters Linux")]

# As `sitecustomize`, this runs first in every process.
WITHOUT_LINUX = """
import importlib, os, select, selectors, socket, sys
veclib_at_start = os.environ.get("VECLIB_MAXIMUM_THREADS")
socket.TCP_KEEPALIVE = socket.TCP_KEEPIDLE  # its name on macOS
for module, prefixes in {
    select: ("epoll", "EPOLL", "POLLRDHUP"),
    socket: ("TCP_KEEPIDLE", "TCP_INFO", "TCP_USER_TIMEOUT", "TCP_QUICKACK", "TCP_CORK", "SO_PEERCRED", "MSG_MORE"),
    os: ("memfd_", "sched_getaff", "sched_setaff", "eventfd", "pidfd_", "pipe2", "O_TMPFILE", "posix_fa", "splice"),
}.items():
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
importlib.reload(selectors)  # It has chosen epoll already.

def ours():
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith("pathlib"):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("coded_exec")

def refuse(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] in ("memfd_create", "prctl"):
        raise AttributeError(arguments[1])
    if event in ("socket.bind", "socket.connect") and arguments[1][:1] in ("\\0", b"\\0"):
        raise FileNotFoundError("an abstract socket")
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm")) and ours():
        raise FileNotFoundError(arguments[0])

sys.addaudithook(refuse)
"""

DRIVER = """
import gc, json, os, signal, socket, sys, numpy as np, psutil, ray, scipy.linalg, coded_exec as ce
import ctypes.util, threadpoolctl, coded_exec.cluster  # Libraries must find their own files as on Linux.
from coded_exec.memory import free_memory
sys.platform = "darwin"  # Ray's Python code then takes its paths for macOS too.

def look(_=None):
    import select, sitecustomize
    return hasattr(select, "epoll"), sitecustomize.veclib_at_start

seen, group, free = {}, os.getpgrp(), free_memory()
matrix = np.random.default_rng(0).random((6, 2_000_000))  # x is larger than a socket's buffers
with ce.Cluster(2, timeout=60) as cluster:
    seen["same group"] = os.getpgrp() == group
    seen["store"] = ray.cluster_resources()["object_store_memory"] / free
    peers = [each for each in gc.get_objects() if type(each) is socket.socket and each.family == socket.AF_INET]
    alive = [each for each in peers if each.fileno() >= 0 and each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)]
    seen["idle"] = [each.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPALIVE) for each in alive]
    large, small = cluster.encode(matrix, 1), cluster.encode(np.eye(2), 2)
    seen["large"] = np.allclose(large @ matrix[0], matrix @ matrix[0])
    seen["small"] = [(small @ [step, 1]).tolist() for step in range(3)]
    data = cluster.scatter(np.arange(8.0), tolerate=0)
    os.kill(cluster.workers[0].pid, signal.SIGKILL)
    seen["sum"] = float(data.sum(lambda part, w: part.sum() * w[-1], np.full(50_000, 2.0)))
    seen["workers"] = data.map(look)[:1]
    threads = {"runtime_env": {"env_vars": {"OMP_NUM_THREADS": "3"}}}
    with ce.Executor(1, backup=None, ray_options=threads) as pool:
        seen["workers"].append(pool.submit(look).result())
        seen["map"] = list(pool.map(abs, range(-3, 0)))
        pool.submit(print, "printed").result()
seen["left"] = [child.name() for child in psutil.Process().children()]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(WITHOUT_LINUX)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    done = python("-c", DRIVER, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0 and all("worker 0" in line for line in done.stderr.splitlines()), done.stderr
    printed, last = done.stdout.splitlines()
    return json.loads(last) | {"printed": printed}


def test_a_product_a_sum_and_the_executor_work(seen):
    assert (seen["large"], seen["small"]) == (True, [[0, 1], [1, 1], [2, 1]])
    assert (seen["sum"], seen["map"], seen["printed"]) == (56, [3, 2, 1], "printed")


def test_the_driver_keeps_its_process_group_and_leaves_nothing(seen):
    assert (seen["same group"], seen["left"]) == (True, [])


def test_the_store_is_larger_than_rays_default(seen):
    assert seen["store"] > 0.3


def test_workers_start_with_their_limit_on_accelerates_threads(seen):
    assert seen["workers"] == [[False, "1"], [False, "3"]]


def test_idle_connections_are_probed_within_seconds(seen):
    assert seen["idle"] == [2, 2]
