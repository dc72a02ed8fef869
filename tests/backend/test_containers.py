"""A private Ray in the surroundings that containers, batch jobs and KubeRay's heads give it."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import python

import coded_exec as ce
from coded_exec import memory

GB = 10**9

# As on a busy machine or a slow disk, Ray's agents are later than any limit: they wait until the driver lets them go.
LATE_AGENTS = """
import os, pathlib, sys, time
if any(word.endswith(("dashboard/agent.py", "agent/main.py")) for word in sys.orig_argv):
    pathlib.Path(f"held-{os.getpid()}").touch()
    parent = os.getppid()
    while not os.path.exists("go") and os.getppid() == parent:
        time.sleep(0.05)
"""

CRAMPED = """
import glob, json, os, signal, numpy as np, psutil, ray, threadpoolctl, coded_exec as ce
from coded_exec.codes.fields import lagrange

def look(_):
    from coded_exec.codes.fields.lagrange import _weights
    threads = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return {"threads": list(threads), "home": os.environ["HOME"], "cached": sum(_weights.stats.cache_hits.values())}

signal.signal(signal.SIGTERM, lambda *_: handled.append(1))
before, handled = dict(os.environ), []
with ce.Cluster(1, address="local") as cluster:
    seen = cluster.map(look, [0], backup=None)[0]
    seen["product"] = (cluster.encode(np.eye(2), 1) @ [3, 4]).tolist()
    seen["held"] = len(glob.glob("held-*"))
    open("go", "w").close()
    late = ray.remote(runtime_env={"env_vars": {"LATE": "served"}})(lambda: os.environ["LATE"])
    seen["late"] = ray.get(late.remote())
    seen["inherited"] = psutil.Process(cluster.workers[0].pid).parent().environ()
    signal.raise_signal(signal.SIGTERM)
signal.raise_signal(signal.SIGTERM)
restored = before.items() <= os.environ.items() and "RAY_AUTH_TOKEN" not in os.environ
print(json.dumps(seen | {"handled": len(handled), "restored": restored}))
"""


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    """What one driver saw, with all of these settings at once."""
    top = tmp_path_factory.mktemp("cramped")
    install = shutil.copytree(
        Path(ce.__file__).parent, top / "site" / "coded_exec", ignore=shutil.ignore_patterns("__pycache__")
    )
    (install / "codes" / "fields" / "__pycache__").touch()  # not even root can write into a file
    (install.parent / "sitecustomize.py").write_text(LATE_AGENTS)
    home, long = top / "home", top / ("long" * 30)
    home.mkdir()
    long.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        outside = f"127.0.0.1:{listener.getsockname()[1]}"
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "XDG_", "NUMBA_"))
        }
        settings = {
            "HOME": str(home),
            "TMPDIR": str(long),
            "PYTHONPATH": str(install.parent),
            **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "2"),
            **dict.fromkeys(["RAY_ADDRESS", "RAY_REDIS_ADDRESS"], outside),
            "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR": f"http://{outside}",
            "RAY_object_spilling_config": json.dumps(
                {"type": "smart_open", "params": {"uri": f"http://{outside}"}}
            ),
            "RAY_gcs_storage": "redis",
            "RAY_DEDUP_LOGS": "0",
        }
        done = python("-c", CRAMPED, env=kept | settings, cwd=top)
        assert done.returncode == 0, done.stderr
        yield json.loads(done.stdout) | {"top": top, "long": long, "listener": listener, "outside": outside}


@pytest.mark.own_ray
def test_it_inherits_nothing_that_points_outside(cramped):
    cramped["listener"].setblocking(False)
    with pytest.raises(BlockingIOError):
        cramped["listener"].accept()
    assert [name for name, value in cramped["inherited"].items() if cramped["outside"] in value] == []
    assert cramped["inherited"]["RAY_DEDUP_LOGS"] == "0"
    assert cramped["restored"]


@pytest.mark.own_ray
def test_it_starts_however_late_rays_agents_are_and_they_serve_afterwards(cramped):
    assert (cramped["held"], cramped["product"], cramped["late"]) == (2, [3, 4], "served")


@pytest.mark.own_ray
def test_a_long_tmpdir_works_and_still_gets_rays_files(cramped):
    assert cramped["product"] == [3, 4]
    assert list(cramped["long"].glob("ray/session_*/logs/raylet.out"))


@pytest.mark.own_ray
def test_a_read_only_install_keeps_its_kernels_in_the_users_cache(cramped):
    assert (cramped["cached"], cramped["home"]) == (1, str(cramped["top"] / "home"))
    assert cramped["inherited"]["XDG_CACHE_HOME"] == str(cramped["top"] / "home" / ".cache")
    assert list(cramped["top"].glob("home/.cache/numba/*/lagrange._weights*.nbi"))


@pytest.mark.own_ray
def test_thread_counts_in_the_environment_do_not_lift_the_limit(cramped):
    assert cramped["threads"] == [1]


@pytest.mark.own_ray
def test_the_users_sigterm_handler_stays(cramped):
    assert cramped["handled"] == 2


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


def version_2(limit, used, cached=0):
    stat = f"anon {used - cached}\nactive_file {cached // 2}\ninactive_file {cached // 2}"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def version_1(limit, used, cached=0):
    stat = f"active_file 0\ntotal_active_file {cached // 2}\ntotal_inactive_file {cached // 2}"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


@pytest.mark.parametrize(
    ("own", "groups"),
    [
        ("0::/", {"": version_2(1000, 700, 300)}),
        ("4:memory:/docker/unseen\n0::/", {"memory": version_1(1000, 700, 300)}),
        ("0::/job/step", {"job": version_2(1000, 400), "job/step": version_2("max", 100)}),
        ("4:memory:/job", {"memory": version_1(2**63 - 4096, GB), "memory/job": version_1(1000, 400)}),
    ],
)
def test_the_tightest_control_group_counts_and_cached_files_are_free(tmp_path, monkeypatch, own, groups):
    write(tmp_path, {"own": own})
    for name, files in groups.items():
        write(tmp_path / name, files)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert (memory.total_memory(), memory.free_memory()) == (1000, 600)


@pytest.mark.own_ray
def test_a_container_with_much_of_its_limit_in_use_and_a_small_dev_shm(tmp_path):
    """In a mount namespace, Ray and we read the same limit. Nothing enforces it."""
    script = """
import pathlib, sys, warnings, numpy as np, ray, coded_exec as ce

def refusal(call):
    try:
        call()
    except ce.CodedExecError as error:
        return error

with warnings.catch_warnings(record=True) as caught, ce.Cluster(1) as cluster:
    print(*[warning.message for warning in caught])
    print(cluster.encode(np.eye(2), 1) @ [3, 4], 0 < ray.cluster_resources()["object_store_memory"] < 1.1e9)
    print(refusal(lambda: ce.Cluster(30)))
    pathlib.Path(sys.argv[1], "memory.current").write_text("1900000000")
    print(refusal(lambda: cluster.encode(np.ones((4000, 4000)), 1)))
print(refusal(lambda: ce.Cluster(1)))
"""
    write(tmp_path, version_2(2 * GB, 8 * GB // 10))
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("this user may not make a mount namespace")

    def run(shared, *arguments):
        mounts = (
            f'mount --bind "$0" /sys/fs/cgroup && mount -t tmpfs -o size={shared} shm /dev/shm && exec "$@"'
        )
        command = [*unshare, "sh", "-c", mounts, tmp_path, sys.executable, "-c", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    roomy = "import ray, coded_exec as ce\nwith ce.Cluster(1): print(ray.cluster_resources()['object_store_memory'])"
    assert 0.6 * GB < float(*run("8g", roomy)) < 1.1 * GB
    warning, product, workers, shards, ray_itself = run("64m", script, tmp_path)
    assert "/dev/shm has only 67 MB" in warning and "--shm-size" in warning
    assert product == "[3. 4.] True"
    assert "has 1.2 GB free" in workers
    assert "room for 100 MB" in shards
    assert "100 MB of memory that are free, of 2,000 MB" in ray_itself
