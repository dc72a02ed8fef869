"""A driver as a user runs it: a process of its own, with none of Ray's settings made for it."""

import contextlib
import ipaddress
import itertools
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import ray
from support import ROOT, eventually, python, running, tls_settings

import coded_exec as ce
from coded_exec.backend.session import connection

DRIVER = """
import ray, numpy as np, coded_exec as ce  # Ray first, so that it has read its settings already
cluster = ce.Cluster(2, stragglers=ce.Stragglers.fixed({0: 999}), log="run.jsonl")
A = cluster.encode(np.eye(2), 1)
pids = [worker.pid for worker in cluster.workers]
try:
    while True:
        print(A.run(np.ones(2)).record.job, flush=True)
except KeyboardInterrupt:  # as in a notebook, the signal goes to the whole process group
    print("\\nstill usable:", A @ [3, 4], [worker.pid for worker in cluster.workers] == pids)
    raise
"""


@pytest.fixture
def users_environment(tmp_path):
    (tmp_path / "home").mkdir()
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("RAY_") or name == "RAY_TMPDIR"
    }
    return kept | {"HOME": str(tmp_path / "home")}


@contextlib.contextmanager
def busy_driver(folder, environment):
    """DRIVER, once it has finished its first job. Its `tree` holds it and the processes that it has started."""
    options = {
        "cwd": folder,
        "env": environment,
        "start_new_session": True,
        "stderr": subprocess.DEVNULL,
    }
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER], stdout=subprocess.PIPE, text=True, **options
    ) as process:
        assert "0\n" in process.stdout  # reads past any notices from Ray
        process.tree = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        try:
            yield process
        finally:
            for member in process.tree:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


@pytest.fixture
def driver(tmp_path, users_environment):
    with busy_driver(tmp_path, users_environment) as process:
        yield process


@pytest.mark.own_ray
def test_a_private_ray_keeps_to_loopback_and_leaves_nothing_after_ctrl_c(driver, tmp_path):
    ends, homes, programs = [], set(), set()
    for process in driver.tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            ends += [end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end]
            programs |= {os.path.basename(word) for word in process.cmdline()[:3]}
            if process.name() == "gcs_server":
                homes.add(process.environ()["HOME"])
    assert len(ends) > 10
    assert [end for end in ends if not ipaddress.ip_address(end.removeprefix("::ffff:")).is_loopback] == []
    assert programs & {"log_monitor.py", "monitor.py", "dashboard.py"} == {"log_monitor.py"}
    # With this file, not even the dashboard's process would ask the cloud metadata addresses.
    assert [os.listdir(home) for home in homes] == [["ray_bootstrap_config.yaml"]]
    os.killpg(driver.pid, signal.SIGINT)
    assert "still usable: [3. 4.] True" in driver.communicate(timeout=60)[0]
    eventually(lambda: not any(running(process.pid) for process in driver.tree), 5)
    assert list((tmp_path / "home").iterdir()) == []
    assert not any(map(os.path.exists, homes))


@pytest.mark.own_ray
def test_after_ctrl_c_while_ray_starts_another_cluster_works_and_python_exits_cleanly():
    script = """
import signal, time, numpy as np, coded_exec as ce
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    ce.Cluster(1)
    time.sleep(60)
except KeyboardInterrupt:
    with ce.Cluster(1) as cluster:
        print(cluster.encode(np.eye(2), 1) @ [3, 4])
"""

    def registering():  # ray.init then waits for Ray's first worker processes
        with contextlib.suppress(psutil.Error):
            names = [" ".join(child.cmdline()[:3]) for child in driver.children(recursive=True)]
            return any("default_worker.py" in name or "ray::Worker" in name for name in names)

    with psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as driver:
        eventually(registering)
        driver.send_signal(signal.SIGINT)
        assert (driver.communicate(timeout=100)[0], driver.returncode) == ("[3. 4.]\n", 0)


@pytest.mark.filterwarnings("ignore:.*is torn")
def test_a_killed_driver_loses_no_finished_job(ray_session, tmp_path):
    with busy_driver(tmp_path, os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}) as driver:
        lines = (line.strip() for line in driver.stdout)
        finished = max(map(int, itertools.islice(filter(str.isdigit, lines), 200)))
        driver.kill()
        driver.wait()
    jobs = [record.job for record in ce.read_log(tmp_path / "run.jsonl")]
    assert jobs == list(range(len(jobs))) and len(jobs) > finished


def printed(done):
    """Without Ray's notice of many workers, which every driver on the shared Ray gets."""
    return re.sub(r".*\(raylet\).*\n", "", done.stdout)


def test_a_ray_at_an_address_is_joined_and_left_running(ray_session):
    script = """
import sys, ray, numpy as np, coded_exec as ce
for _ in range(2):
    with ce.Cluster(1, address=sys.argv[1]) as cluster:
        print(cluster.encode(np.eye(2), 1) @ [3, 4], cluster.workers[0].node_id)
    assert not ray.is_initialized()
"""
    done = python("-c", script, ray.get_runtime_context().gcs_address)
    assert printed(done) == f"[3. 4.] {ray.get_runtime_context().get_node_id()}\n" * 2, done.stderr
    assert ray.get(ray.put(1)) == 1


def test_shutting_ray_down_under_a_cluster_is_an_error_and_starts_no_other_ray(ray_session):
    script = """
import sys, ray, numpy as np, coded_exec as ce
with ce.Cluster(1, address=sys.argv[1], timeout=30) as cluster:
    A = cluster.encode(np.eye(2), 1)
    ray.shutdown()
    try:
        while True:
            A @ [3, 4]
    except ce.NotEnoughWorkers:
        print(ray.is_initialized())
"""
    done = python("-c", script, ray.get_runtime_context().gcs_address)
    assert printed(done) == "False\n", done.stderr


def test_a_wrong_address_is_a_prompt_error():
    script = """
import os, sys, coded_exec as ce
for address, variable in (sys.argv[1], ""), (None, sys.argv[1]), ("auto", "http://" + sys.argv[1]):
    os.environ["RAY_ADDRESS"] = variable
    try:
        ce.Cluster(1, address=address)
    except (ce.CodedExecError, ValueError) as error:
        print(repr(error))
"""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        given, inherited, dashboard = python(
            "-c", script, f"127.0.0.1:{unused.getsockname()[1]}"
        ).stdout.splitlines()
    assert re.match("CodedExecError.*cannot join a Ray at '127", given)
    assert re.match("CodedExecError.*cannot join a Ray at RAY_ADDRESS=127.*address='local'", inherited)
    assert re.match("ValueError.*RAY_ADDRESS=http.*ray job submit", dashboard)


def test_an_address_must_be_that_of_the_ray_already_joined(ray_session):
    port = int(ray.get_runtime_context().gcs_address.rpartition(":")[2])
    with connection(f"localhost:{port}") as private:
        assert private
    for other in f"127.0.0.1:{port + 1}", "nonsense":
        with pytest.raises(ValueError, match="already connected"), connection(other):
            pass


def test_a_call_that_loses_the_race_with_shutdown_starts_no_ray(ray_session):
    script = """
import sys, ray, coded_exec as ce
from coded_exec.backend.session import connection
with connection(sys.argv[1]):
    ray.shutdown()
    try:
        exec("ray.put(1)", {"ray": ray, "__name__": "coded_exec.engine.late"})
    except ce.CodedExecError:
        print(ray.is_initialized(), end=" ")
    ray.put(1)  # the user's own call connects, as ever
    print(ray.is_initialized())
"""
    address = ray.get_runtime_context().gcs_address  # a bare ray.init() then joins, and starts nothing
    done = python("-c", script, address, env=os.environ | {"RAY_ADDRESS": address})
    assert printed(done) == "False True\n", done.stderr


def test_only_the_private_ray_touches_rays_private_modules():
    files = (ROOT / "src").rglob("*.py")
    touching = [
        file.name for file in files if re.search(r"\bray(\.\w+)*(\.| import )_[a-z]", file.read_text())
    ]
    assert touching == ["private_ray.py"]


def test_a_ray_whose_private_parts_have_changed_is_not_started():
    script = """
import os, pathlib, ray, coded_exec as ce
from pytest import MonkeyPatch
from ray._private import ray_constants
read, before = pathlib.Path.read_text, dict(os.environ)
ray.init = lambda **options: print("started") or os._exit(0)  # so that a missed change starts nothing either
for change in [
    lambda patch: patch.delattr(ray_constants, "ENABLE_RAY_CLUSTER"),
    lambda patch: patch.delattr(ray._raylet, "AuthenticationTokenLoader"),
    lambda patch: patch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1"),
    lambda patch: patch.setattr(pathlib.Path, "read_text", lambda *given: read(*given).replace("bootstrap", "")),
]:
    with MonkeyPatch.context() as patch:
        change(patch)
        try:
            ce.Cluster(1)
        except ce.CodedExecError as error:
            print(f"Ray {ray.__version__} has changed" in str(error), dict(os.environ) == before)
"""
    done = python("-c", script)
    assert printed(done) == "True True\n" * 4, done.stderr


def test_sigterm_is_the_users_again_on_whichever_thread_a_connection_ends(ray_session):
    script = """
import signal, sys, threading
from coded_exec.backend.session import connection

def elsewhere(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    thread.join()

def here(function, *arguments):
    function(*arguments)

signal.signal(signal.SIGTERM, lambda *_: print("mine", end=" ", flush=True))
for begin, end in (here, here), (here, elsewhere), (elsewhere, here):
    begin((held := connection(sys.argv[1])).__enter__)
    signal.raise_signal(signal.SIGTERM)
    end(held.__exit__, None, None, None)
    signal.raise_signal(signal.SIGTERM)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
try:
    with connection(sys.argv[1]):
        signal.raise_signal(signal.SIGTERM)
except SystemExit:
    print("closed", signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, flush=True)
(held := connection(sys.argv[1])).__enter__()
elsewhere(held.__exit__, None, None, None)
signal.raise_signal(signal.SIGTERM)
"""
    done = python("-c", script, ray.get_runtime_context().gcs_address)
    assert (printed(done), done.returncode) == ("mine " * 6 + "closed True\n", -signal.SIGTERM), done.stderr


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ray_options": {"num_gpus": 1000}}, ce.NotEnoughWorkers, "room for 0 workers"),
        (
            {"ray_options": {"resources": {"absent": 1}}, "start_timeout": 1},
            ce.NotEnoughWorkers,
            "only 0 of 1",
        ),
        ({"ray_options": {"max_restarts": 1}}, ValueError, "max_restarts"),
        ({"ray_options": {"cpus": 1}}, ValueError, "cpus"),
        ({"nodes": 2}, ValueError, "address="),
        ({"transport": "pigeon"}, ValueError, "transport"),
        ({"log": "/absent/run.jsonl"}, ValueError, "cannot write the log"),
        ({"stragglers": ce.Exponential(1)}, TypeError, "Stragglers"),
        ({"workers": 0}, ValueError, "workers"),
    ],
)
def test_workers_that_cannot_start(ray_session, options, error, message):
    with pytest.raises(error, match=message):
        ce.Cluster(**{"workers": 1, **options})


@pytest.mark.own_ray
def test_where_ray_uses_tls_the_channel_does_too(tmp_path, users_environment):
    script = """
import gc, ssl, numpy as np, coded_exec as ce
M = np.random.default_rng(0).random((300_000, 4))
with ce.Cluster(2) as cluster:
    A = cluster.encode(M, 2, transpose=True)
    assert all(np.allclose(A @ x, M @ x) for x in M[:5]) and np.allclose(M[:, 0] @ A, M[:, 0] @ M)
    print([s.version() for s in gc.get_objects() if type(s) is ssl.SSLSocket])
"""
    done = python("-c", script, env=users_environment | tls_settings(tmp_path))
    assert done.stdout == "['TLSv1.3', 'TLSv1.3']\n", done.stderr
